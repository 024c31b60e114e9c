"""Checks of specs. The client makes them early; the server makes them again, trusting nobody."""

from __future__ import annotations

from collections.abc import Sequence

from feedline.errors import SpecError
from feedline.v1 import coordinator_pb2
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_member, check_range, member_of


def check_pipeline(pipeline: pb.Pipeline) -> None:
    if pipeline.ByteSize() > limits.SPEC_BYTES:
        raise SpecError(
            f"the pipeline takes {pipeline.ByteSize()} bytes; the limit is {limits.SPEC_BYTES}"
        )
    if (count := _count(pipeline.ops, 0)) > limits.OPS:
        raise SpecError(f"the pipeline has {count} ops; the limit is {limits.OPS}")
    for wrapper in (pipeline.source, *pipeline.ops):
        check_member(member_of(wrapper))


def check_nesting(ops: Sequence[pb.Op]) -> None:
    """Of those that are about to go inside another op. Protobuf cannot copy any depth."""
    _count(ops, 1)


def _count(ops: Sequence[pb.Op], depth: int) -> int:
    if ops and depth > limits.NESTING:
        raise SpecError(f"the ops are nested over {limits.NESTING} deep")
    inner = [op.random_apply.ops for op in ops] + [v.ops for op in ops for v in op.views.views]
    return len(ops) + sum(_count(each, depth + 1) for each in inner if each)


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
