"""Decisions about moving shards between ranks: ask for fences, store at the highest, announce."""

from __future__ import annotations

from feedline.errors import LimitError, NotFoundError, RefusedError
from feedline.v1 import coordinator_pb2 as pb
from feedline.v1.state_pb2 import Record
from feedline.wire import limits
from feedline.wire.buckets import ranks_differ_in_buckets
from feedline.wire.shards import largest_batch
from feedline_server.coordinator.records import Fact, Job, PendingMove, State, revised

FENCE_SECONDS = 5.0


def find_job(state: State, name: str) -> Job:
    if name not in state.jobs:
        known = ", ".join(sorted(state.jobs)[:10]) or "none"
        raise NotFoundError(f"there is no job {name!r}; the jobs are: {known}")
    return state.jobs[name]


def check_shard(job: Job, shard: int) -> None:
    if shard >= len(job.owners):
        raise RefusedError(f"there is no shard {shard}; they go from 0 to {len(job.owners) - 1}")


def begin(
    state: State, job: Job, wanted: dict[int, int], unpin: bool, fence_id: str, now: float
) -> PendingMove | None:
    """Starts to move shards to ranks. None if they are already there. `fence_id` must be unique."""
    for shard, rank in wanted.items():
        check_shard(job, shard)
        if rank >= job.rank_count:
            raise RefusedError(f"there is no rank {rank}; they go from 0 to {job.rank_count - 1}")
    wanted = {shard: job.replicas_of(rank)[0] for shard, rank in wanted.items()}
    if job.pending is not None:
        raise RefusedError("another move of this job is under way; try again")
    ranks = {shard: rank for shard, rank in wanted.items() if job.owners[shard] != rank}
    if not ranks:
        if unpin and job.record.pins:
            record = revised(job)
            record.pins.clear()
            state.commit([Fact(Record(job=record))], now)
            state.tell_job(job)
        return None
    owners = sorted({*ranks.values(), *(job.owners[shard] for shard in ranks)})
    affected = [rank for owner in owners for rank in job.replicas_of(owner)]
    _check_headroom(job, ranks)
    _check_ranks(job, affected, now)
    fence = pb.Fence(id=fence_id, ranks=affected)
    job.pending = PendingMove(fence, ranks, unpin, now + FENCE_SECONDS)
    state.to_tell.update((job.record.name, rank) for rank in affected)
    return job.pending


def fenced(state: State, job: Job, rank: int, fence: pb.Fence, now: float) -> None:
    pending = job.pending
    if pending is None or pending.fence.id != fence.id or rank not in pending.fence.ranks:
        return
    pending.places[rank] = fence.place
    if len(pending.places) < len(pending.fence.ranks):
        return
    record = revised(job)
    earlier = [move.start for move in record.moves[-1:]]
    move = pb.Move(start=start_of([*pending.places.values(), *earlier]), ranks=pending.ranks)
    record.moves.append(move)
    if pending.unpin:
        record.pins.clear()
    try:
        state.commit([Fact(Record(job=record))], now)
    except LimitError as error:  # The operator's to hear of, and not this rank's.
        abort(state, job, str(error))
        return
    job.pending, pending.outcome = None, move
    state.tell_job(job)


def is_settled(job: Job, pending: PendingMove, now: float) -> bool:
    """Whether the move has an outcome, and every live rank that it fenced has heard of that."""
    return pending.outcome is not None and not any(
        member.fence_id == pending.fence.id and member.state(now) == "live"
        for member in job.members.values()
    )


def start_of(places: list[pb.Place]) -> pb.Place:
    return max(places, key=lambda place: (place.epoch, place.position))


def abort(state: State, job: Job, reason: str) -> None:
    if job.pending is not None:
        state.to_tell.update((job.record.name, rank) for rank in job.pending.fence.ranks)
        job.pending.outcome, job.pending = reason, None


def rank_lost(state: State, job: Job, rank: int) -> None:
    if job.pending is not None and rank in job.pending.fence.ranks:
        abort(state, job, f"rank {rank} went away meanwhile")


def _check_headroom(job: Job, ranks: dict[int, int]) -> None:
    spec = job.record.spec
    if ranks and ranks_differ_in_buckets(spec):
        raise RefusedError(
            "the ranks have different buckets at an epoch's last steps, so shards can move only "
            'between workers. With last_batch="pad" or "drop" they can move between ranks too'
        )
    after = {rank: {s for s in job.shards[rank] if s not in ranks} for rank in ranks.values()}
    for shard, rank in ranks.items():
        after[rank].add(shard)
    for rank, shards in after.items():
        largest = largest_batch(shards, spec.num_shards, spec.global_batch_size)
        if largest > spec.max_batch_size and spec.batch_budget:
            raise RefusedError(
                f"rank {rank} would get more than the job's batch_budget at a step. Under a "
                "budget, shards can move only between workers"
            )
        if largest > spec.max_batch_size:
            raise RefusedError(
                f"rank {rank} would get batches of {largest}, over the job's max_batch_size of "
                f"{spec.max_batch_size}; a job gives headroom for moves between ranks with "
                f"Loader(max_batch_size={largest})"
            )


def _check_ranks(job: Job, affected: list[int], now: float) -> None:
    if len(job.record.moves) >= limits.MOVES_PER_JOB:
        raise RefusedError(f"the job has had its limit of {limits.MOVES_PER_JOB} moves")
    # After a loss of the store, a rank that is not back may know of moves that nobody else does.
    for rank in range(job.rank_count):
        if rank not in job.members:
            raise RefusedError(
                f"rank {rank} has not joined; ranks are one job only if they pass the same job="
            )
    for rank in affected:
        if (condition := job.members[rank].state(now)) != "live":
            raise RefusedError(f"rank {rank} cannot answer, as its state is {condition!r}")
