"""Decides whether a job's ranks began at one place. If not, they would lose and repeat samples.

Nothing here is stored: ranks that began before a restart of the coordinator are not compared.
"""

from __future__ import annotations

from feedline.errors import JobError
from feedline.v1 import coordinator_pb2 as pb
from feedline_server.coordinator.records import Job, State

# A rank can be one batch ahead of another that it trains with, so one batch proves nothing.
_FEWEST_BATCHES = 2


def seat_newcomer(job: Job, rank: int, replaces: bool) -> None:
    """Tells a rank of a new launch from one that replaces a rank in a running job."""
    seat = job.seats[rank]
    others = [each for each in job.seats.values() if each is not seat]
    running = [each for each in others if each.connection is not None and not each.record.left]
    if replaces and not running:
        job.launch += 1
    is_replacement = replaces and running and seat.launch in (None, job.launch)
    seat.launch, seat.start, seat.conflict = None if is_replacement else job.launch, None, ""


def check(state: State, start: pb.Start) -> None:
    job = state.jobs.get(start.job)
    seat = job.seats.get(start.rank) if job else None
    if job is None or seat is None or seat.record.session != start.session or seat.launch is None:
        return
    seat.start = start
    peers = [each for each in job.seats.values() if each.launch == seat.launch]
    for other in (each.start for each in peers if each.start and not seat.conflict):
        if _has_parted(start, other) and _has_parted(other, start):
            for each in peers:
                each.conflict = _explained(*sorted((start, other), key=lambda one: one.rank))
            state.tell_job(job)
    if seat.conflict:
        raise JobError(seat.conflict)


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
