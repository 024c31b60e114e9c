"""The state as operators see it."""

from __future__ import annotations

from feedline.v1 import admin_pb2 as pb
from feedline.wire.shards import shard_size
from feedline_server.coordinator import workers
from feedline_server.coordinator.records import Job, State, Worker


def of_job(job: Job, now: float) -> pb.JobStatus:
    spec = job.record.spec
    return pb.JobStatus(
        name=job.record.name,
        generation=job.record.generation,
        world_size=job.rank_count,
        num_shards=spec.num_shards,
        size=spec.size,
        global_batch_size=spec.global_batch_size,
        max_batch_size=spec.max_batch_size,
        ranks=[
            pb.RankStatus(
                rank=rank,
                host=member.record.host,
                state=member.state(now),
                progress=member.progress,
            )
            for rank, member in sorted(job.members.items())
        ],
    )


def of_worker(worker: Worker) -> pb.WorkerStatus:
    if worker.connection is None:
        state = "away"
    elif worker.report.draining and not worker.report.streams:
        state = "drained"
    else:
        state = "serving" if worker.serves else "draining"
    status = pb.WorkerStatus(name=worker.record.endpoint.name, state=state, report=worker.report)
    status.report.endpoint.CopyFrom(worker.record.endpoint)
    return status


def assignment(state: State, job: Job) -> pb.Assignment:
    record, serving = job.record, workers.serving(state)
    shards = [
        pb.ShardStatus(
            shard=shard,
            samples=shard_size(record.spec.size, record.spec.num_shards, shard),
            rank=rank,
            workers=[worker.name for worker in workers.for_shard(job, shard, serving)],
            pinned=shard in record.pins,
        )
        for shard, rank in enumerate(job.owners)
    ]
    return pb.Assignment(job=record.name, version=record.version, shards=shards, moves=record.moves)
