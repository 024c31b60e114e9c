"""Checks of specs. The client makes them early; the server makes them again, trusting nobody."""

from __future__ import annotations

from feedline.errors import SpecError
from feedline.ops._base import flattened
from feedline.ops._colour import Normalize
from feedline.spec.builder import check_member
from feedline.spec.declarations import check_declarations
from feedline.spec.parts import attachments_in, check_streams, declarations_of, sources_in
from feedline.v1 import coordinator_pb2
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range, member_of


def check_pipeline(pipeline: pb.Pipeline) -> None:
    if pipeline.ByteSize() > limits.SPEC_BYTES:
        raise SpecError(
            f"the pipeline takes {pipeline.ByteSize()} bytes; the limit is {limits.SPEC_BYTES}"
        )
    if (count := sum(1 for _ in flattened(pipeline.ops))) > limits.OPS:
        raise SpecError(f"the pipeline has {count} ops; the limit is {limits.OPS}")
    sources = list(sources_in(pipeline.source))
    for wrapper in (*sources, *pipeline.ops):
        check_member(member_of(wrapper))
    for source in sources:
        check_declarations(source.declared)
        check_streams(source)
    if pipeline.source.packed.online:
        raise SpecError("Packed with online=True must be a part of a Stream")
    declarations_of(pipeline.source)
    if (size := sum(each.size for each in attachments_in(pipeline.source))) > limits.ATTACHED_BYTES:
        raise SpecError(
            f"the pipeline selects {size // 8} ids; the limit is {limits.ATTACHED_BYTES // 8}. "
            "Use take, split or filter, which need no list"
        )
    for op in pipeline.ops:
        check_units(op, pipeline)


def check_units(op: pb.Op, pipeline: pb.Pipeline) -> None:
    """Where no field is a raster, a Normalize is for images. So it can be checked with no data."""
    for each in flattened([op]):
        if each.HasField("normalize") and not _has_rasters(pipeline):
            try:
                Normalize._check_for_images(each.normalize)
            except SpecError as error:
                raise SpecError(f"Normalize: {error}") from None


def _has_rasters(pipeline: pb.Pipeline) -> bool:
    of_maps = (each for op in pipeline.ops for each in op.map.kinds)
    return any(d.kind == pb.KIND_RASTER for d in (*declarations_of(pipeline.source), *of_maps))


def check_job(job: coordinator_pb2.JobSpec) -> None:
    check_range("world_size", job.world_size, 1, limits.WORLD_SIZE)
    check_range("the number of ranks", job.world_size * job.replicas, 0, limits.WORLD_SIZE)
    check_range("num_shards", job.num_shards, 1, limits.SHARDS)
    if job.num_shards % job.world_size:
        raise SpecError(
            f"num_shards={job.num_shards} cannot be shared equally by {job.world_size} ranks; "
            f"{job.num_shards + -job.num_shards % job.world_size} is the next count that can"
        )
    if job.global_batch_size < job.world_size:
        raise SpecError(
            f"global_batch_size={job.global_batch_size} leaves some of the {job.world_size} ranks "
            "with nothing; make it at least the world size"
        )
    largest = -(-job.global_batch_size // job.world_size)
    check_range("batch_size", largest, 1, limits.BATCH_SIZE)
    check_range("max_batch_size", job.max_batch_size, largest, limits.BATCH_SIZE)
    if job.bucket_by and job.sharding == "contiguous":
        cause = "batch_budget" if job.batch_budget else "bucket_by"
        raise SpecError(f'{cause} rearranges the samples, so it cannot go with "contiguous"')
    if job.pipeline.source.HasField("stream"):
        if job.sharding == "contiguous":
            raise SpecError('a Stream has no end to cut "contiguous" shards from; use "blocked"')
        if job.bucket_by and not job.batch_budget:
            raise SpecError(
                "bucket_by would rearrange a Stream by the number of ranks; for batches of like "
                "lengths, give it a batch_budget in place of the batch size. For ResizeToBucket, "
                "use a Mix and loader.stream()"
            )
    check_pipeline(job.pipeline)
