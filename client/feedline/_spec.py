"""Checks of specs. The client makes them early; the server makes them again, trusting nobody."""

from __future__ import annotations

from feedline._builder import check_member
from feedline._declarations import check_declarations
from feedline.errors import SpecError
from feedline.ops import Normalize
from feedline.ops._base import flattened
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
    for wrapper in (pipeline.source, *pipeline.ops):
        check_member(member_of(wrapper))
    check_declarations(pipeline.source.declared)
    for op in pipeline.ops:
        check_units(op, pipeline)


def check_units(op: pb.Op, pipeline: pb.Pipeline) -> None:
    """Where no field is a raster, a Normalize is for images. So it can be checked with no data."""
    declared = [*pipeline.source.declared, *(d for each in pipeline.ops for d in each.map.kinds)]
    if any(each.kind == pb.KIND_RASTER for each in declared):
        return
    for each in flattened([op]):
        if each.HasField("normalize"):
            try:
                Normalize._check_for_images(each.normalize)
            except SpecError as error:
                raise SpecError(f"Normalize: {error}") from None


def check_job(job: coordinator_pb2.JobSpec) -> None:
    check_range("world_size", job.world_size, 1, limits.WORLD_SIZE)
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
        raise SpecError('bucket_by rearranges the samples, so it cannot go with "contiguous"')
    check_pipeline(job.pipeline)
