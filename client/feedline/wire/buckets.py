"""What the Loader, the coordinator and the workers agree on about batches of one bucket."""

from __future__ import annotations

from collections.abc import Iterable

from feedline.v1.coordinator_pb2 import JobSpec
from feedline.v1.pipeline_pb2 import Op

# What becomes of the samples that fill no step. `Order.earlier` numbers them in this order.
LAST_BATCHES = ("partial", "pad", "drop")


def has_buckets(ops: Iterable[Op]) -> bool:
    """Only a worker can tell that a job uses them, since `bucket_by` may name a field of tokens."""
    return any(op.HasField("resize_to_bucket") for op in ops)


def ranks_differ_in_buckets(job: JobSpec) -> bool:
    """Whether an epoch's last steps have a bucket for each rank, and positions with no sample."""
    return job.last_batch == "partial" and bool(job.bucket_by) and has_buckets(job.pipeline.ops)
