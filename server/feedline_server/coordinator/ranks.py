"""Decisions about ranks: who may join, what a restart means, and whether all began at one place.

Like moves.py and workers.py, this has no I/O and no clock: time arrives as an argument.
"""

from __future__ import annotations

from collections.abc import Sequence

from google.protobuf import text_format
from google.protobuf.message import Message

from feedline import validation
from feedline.errors import JobError, LimitError, SpecError, UnavailableError
from feedline.v1 import coordinator_pb2 as pb
from feedline.v1.state_pb2 import JobRecord, Record, SeatRecord
from feedline.wire import limits
from feedline.wire.arguments import check_name, check_range
from feedline_server.coordinator import moves, workers
from feedline_server.coordinator.records import (
    Fact,
    Job,
    Member,
    State,
    rank_count,
    removal,
    revised,
)

# Decides whether a job's ranks began at one place. If not, they would lose and repeat samples.
# Nothing here is stored: ranks that began before a restart of the coordinator are not compared.

# A rank can be one batch ahead of another that it trains with, so one batch proves nothing.
_FEWEST_BATCHES = 2


def seat_newcomer(job: Job, rank: int, replaces: bool) -> None:
    """Tells a rank of a new launch from one that replaces a rank in a running job."""
    member = job.members[rank]
    others = [each for each in job.members.values() if each is not member]
    running = [each for each in others if each.connection is not None and not each.record.left]
    if replaces and not running:
        job.launch += 1
    is_replacement = replaces and running and member.launch in (None, job.launch)
    member.launch, member.start, member.conflict = None if is_replacement else job.launch, None, ""


def check(state: State, start: pb.Start) -> None:
    job = state.jobs.get(start.job)
    member = job.members.get(start.rank) if job else None
    if (
        job is None
        or member is None
        or member.record.session != start.session
        or member.launch is None
    ):
        return
    member.start = start
    peers = [each for each in job.members.values() if each.launch == member.launch]
    for other in (each.start for each in peers if each.start and not member.conflict):
        if _has_parted(start, other) and _has_parted(other, start):
            for each in peers:
                each.conflict = _explained(*sorted((start, other), key=lambda one: one.rank))
            state.tell_job(job)
    if member.conflict:
        raise JobError(member.conflict)


def _has_parted(start: pb.Start, other: pb.Start) -> bool:
    """Whether it goes on from a place where the other is not, and is not merely behind that."""
    if _where(start) == _where(other):
        return False
    taken_there = (each.batches for each in other.earlier if _where(each) == _where(start))
    return start.batches >= max(taken_there, default=0) + _FEWEST_BATCHES


def _where(start: pb.Start) -> tuple[int, int, str]:
    return start.place.epoch, start.place.position, start.order


def _explained(first: pb.Start, second: pb.Start) -> str:
    places = [f"epoch {each.place.epoch}, step {each.place.step}" for each in (first, second)]
    other = places[1] if places[0] != places[1] else "the same step of another order"
    return (
        f"rank {first.rank} of the job {first.job!r} began at {places[0]}, and rank {second.rank} "
        f"at {other}, which would lose and repeat samples. Call load_state_dict() and set_epoch() "
        "on every rank, with the same arguments"
    )


# How long a job outlives its last rank. A silent rank may only be cut off, and still training.
_KEPT_SECONDS = {"left": 0.0, "gone": 10.0, "silent": 300.0, "live": 300.0}
# A rank whose stream broke, but which is alive, is back within this.
_RECONNECT_SECONDS = 1.0


def join(
    state: State, request: pb.Join, connection: object, waiting_since: float, now: float
) -> None:
    """Seats a rank. UnavailableError means that it is too early to tell: call again."""
    _check(request)
    job = state.jobs.get(request.job)
    facts: list[Fact] = []
    if job is None or (not request.generation and _is_restart(job, request, waiting_since, now)):
        if job is None and len(state.jobs) >= limits.JOBS:
            raise LimitError(f"the coordinator already has its limit of {limits.JOBS} jobs")
        generation = request.generation or (job.record.generation + 1 if job else 1)
        record = JobRecord(
            name=request.job,
            spec=request.spec,
            generation=generation,
            version=1 + len(request.moves),
            moves=request.moves,
        )
        facts = [*(removal(job) if job else ()), Fact(Record(job=record))]
    elif request.generation:
        facts = _returned(job, request)
    if job is not None:
        moves.abort(state, job, f"rank {request.rank} joined meanwhile; try again")
    member = SeatRecord(
        job=request.job, rank=request.rank, session=request.session, host=request.host
    )
    before = job.members.get(request.rank) if job and not any(f.deleted for f in facts) else None
    if before is not None:
        member.takeovers = before.record.takeovers + (before.record.session != request.session)
    is_newcomer = before is None or before.record.session != request.session
    state.commit([*facts, Fact(Record(seat=member))], now)
    if is_newcomer and not request.generation:
        seat_newcomer(state.jobs[request.job], request.rank, replaces=before is not None)
    members = state.jobs[request.job].members
    members[request.rank].connection, members[request.rank].heard = connection, now
    state.to_tell.add((request.job, request.rank))
    if job is not None and facts:
        state.tell_job(job)


def report(
    state: State, request: pb.Join, connection: object, news: pb.RankReport, now: float
) -> None:
    job, member = _member_of(state, request, connection)
    member.heard, member.progress, member.fence_id = now, news.progress, news.fence.id
    room = limits.CRASHING_IDS - len(job.crashing_ids)
    if found := sorted(set(news.crashing_ids) - job.crashing_ids)[:room]:
        job.crashing_ids.update(found)
        state.tell_job(job)
    if news.leaving:
        moves.rank_lost(state, job, request.rank)
        left = SeatRecord(left=True)
        left.MergeFrom(member.record)
        state.commit([Fact(Record(seat=left))], now)
        if all(each.record.left for each in job.members.values()) and not _is_owed(job):
            state.commit(removal(job), now)
    elif news.fence.HasField("place"):
        moves.fenced(state, job, request.rank, news.fence, now)


def disconnect(state: State, request: pb.Join, connection: object, now: float) -> None:
    job = state.jobs.get(request.job)
    member = job.members.get(request.rank) if job else None
    if job and member and member.connection is connection:
        member.connection, member.heard = None, now
        moves.rank_lost(state, job, request.rank)


def view(state: State, request: pb.Join, connection: object, held: pb.Fence) -> pb.RankView:
    """`held` is the fence that the rank had when it joined."""
    job, member = _member_of(state, request, connection)
    if member.conflict:
        raise JobError(member.conflict)
    fence = None
    if job.pending and request.rank in job.pending.fence.ranks:
        fence = job.pending.fence
    elif held.id and len(job.members) < job.rank_count:
        # The store was lost. Any rank that is not back yet may have heard that the move was made.
        fence = pb.Fence(id=held.id, ranks=held.ranks)
    serving, standby = workers.for_rank(state, job, request.rank)
    return pb.RankView(
        generation=job.record.generation,
        moves=job.record.moves,
        fence=fence,
        workers=serving,
        standby=standby,
        crashing_ids=sorted(job.crashing_ids),
    )


def expire(state: State, now: float) -> None:
    for job in list(state.jobs.values()):
        if job.pending and now >= job.pending.deadline:
            silent = sorted(set(job.pending.fence.ranks) - set(job.pending.places))
            moves.abort(state, job, f"rank {silent[0]} did not answer in time")
        if all(
            now - member.heard >= _KEPT_SECONDS[member.state(now)]
            for member in job.members.values()
        ):
            waited = now - max((member.heard for member in job.members.values()), default=0.0)
            if not _is_owed(job) or waited >= _KEPT_SECONDS["silent"]:
                state.commit(removal(job), now)


def _is_owed(job: Job) -> bool:
    """Whether some rank's new Loader took over the job's moves, and another's has yet to."""
    return bool(job.record.moves) and len({s.record.takeovers for s in job.members.values()}) > 1


def _member_of(state: State, request: pb.Join, connection: object) -> tuple[Job, Member]:
    job = state.jobs.get(request.job)
    member = job.members.get(request.rank) if job else None
    if job is None or member is None or member.connection is not connection:
        # Joining again will tell whether it was replaced or only forgotten.
        raise UnavailableError("this rank must join again")
    return job, member


def _check(request: pb.Join) -> None:
    for what in ("job", "session", "host"):
        check_name(what, getattr(request, what))
    job = request.spec
    validation.check_job(job)
    check_range("rank", request.rank, 0, rank_count(job) - 1)
    check_range("the number of moves", len(request.moves), 0, limits.MOVES_PER_JOB)
    starts = [(move.start.epoch, move.start.position) for move in request.moves]
    in_range = all(
        shard < job.num_shards and rank in range(0, rank_count(job), job.replicas or 1)
        for move in request.moves
        for shard, rank in move.ranks.items()
    )
    if not in_range or starts != sorted(starts):
        raise SpecError("the moves of a Join must be in order, and name the job's shards and ranks")


def _is_restart(job: Job, request: pb.Join, waiting_since: float, now: float) -> bool:
    """Whether a newcomer begins a new generation. If not, it takes a seat in this one."""
    members = job.members.values()
    if job.record.spec == request.spec:
        before = job.members.get(request.rank)
        if before is None or before.record.session == request.session or _is_owed(job):
            return False
        # While any rank may be training under the job's moves, a newcomer must follow them too.
        return all(
            member.record.left
            or (member.connection is None and now - member.heard >= _RECONNECT_SECONDS)
            for member in members
        )
    live = [member for member in members if member.state(now) == "live"]
    if speaking := [member for member in live if member.heard > waiting_since]:
        raise JobError(
            f"rank {request.rank} disagrees with rank {speaking[0].record.rank} of the running job "
            f"{request.job!r} on {_difference(request.spec, job.record.spec)}. Give all its ranks "
            "the same arguments, or use another job name"
        )
    if live:
        raise UnavailableError(f"the job {request.job!r} has other ranks that may be running")
    return True


def _returned(job: Job, request: pb.Join) -> list[Fact]:
    """Admits a rank that was in the job before, and learns any moves that the store lost."""
    member, record = job.members.get(request.rank), job.record
    if member is not None:
        current = member.record.session == request.session
    else:
        current = record.generation <= request.generation and record.spec == request.spec
    if not current or not _agree(record.moves, request.moves):
        raise JobError(
            f"another process has taken over as rank {request.rank} of the job {request.job!r}, "
            "or the job was restarted. If this one should run too, give it its own rank or job name"
        )
    if len(request.moves) <= len(record.moves):
        return []
    learned = revised(job)
    learned.moves.extend(request.moves[len(record.moves) :])
    return [Fact(Record(job=learned))]


def _agree(first: Sequence[pb.Move], second: Sequence[pb.Move]) -> bool:
    return all(one == other for one, other in zip(first, second, strict=False))


def _difference(ours: pb.JobSpec, theirs: pb.JobSpec) -> str:
    def shown(spec: pb.JobSpec, name: str) -> str:
        value = getattr(spec, name)
        if isinstance(value, Message):
            return text_format.MessageToString(value, as_one_line=True)[:400]
        if name == "global_batch_size":
            return f"{value} (batch_size {value / spec.world_size:g})"
        return repr(value)

    name = next(
        (
            name
            for name in ours.DESCRIPTOR.fields_by_name
            if getattr(ours, name) != getattr(theirs, name)
        ),
        "pipeline",
    )
    return f"{name}: {shown(ours, name)} against {shown(theirs, name)}"
