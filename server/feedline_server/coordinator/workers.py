"""Decisions about workers: registration, pins, drains, and which serve each shard."""

from __future__ import annotations

from collections.abc import Iterable

from feedline.errors import LimitError, NotFoundError, RefusedError, UnavailableError
from feedline.v1 import coordinator_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint
from feedline.v1.state_pb2 import Record, WorkerRecord
from feedline.wire import limits
from feedline.wire.arguments import check_name
from feedline_server.coordinator.moves import check_shard
from feedline_server.coordinator.records import LEASE_SECONDS, Fact, Job, State, Worker, revised

# Where there are that many, a shard has at least this many workers of each kind, so that their
# loads even out.
_SPREAD = 4
_STANDBY = 4
# Workers with caches serve in teams. A larger team holds more, but has more streams to each worker.
_TEAM_WORKERS, _TEAM_SHARDS = 16, 128


def serving(state: State) -> list[Endpoint]:
    return [worker.record.endpoint for _, worker in sorted(state.workers.items()) if worker.serves]


def for_shard(job: Job, shard: int, workers: list[Endpoint], replica: int = 0) -> list[Endpoint]:
    """Its rank's own host first, then hosts with none of the job's ranks.

    Another rank's host serves it only if there is nothing else.
    """
    # A batch is not divided by shard, so a pin takes the rank's other shards with it.
    pins, rank = job.record.pins, job.owners[shard]
    names = {name for other, name in pins.items() if job.owners[other] == rank}
    if pinned := [worker for worker in workers if worker.name in names]:
        return [worker for worker in pinned if worker.name == pins.get(shard)] or pinned
    member = job.members.get(rank + replica)
    own = [worker for worker in workers if member and worker.host == member.record.host]
    spare = [worker for worker in workers if worker.host not in job.hosts]
    shards = len(job.owners)
    # A host's own workers serve no other host's shards, so none of them may be left out.
    return [*own, *_serving(spare, shard, shards)] or _serving(workers, shard, shards)


def for_rank(state: State, job: Job, rank: int) -> tuple[list[Endpoint], list[Endpoint]]:
    """The workers of the rank's shards, and others to fall back on."""
    workers = serving(state)
    # A rank with no shards still gets its steps, empty, from a worker.
    replicas = job.replicas_of(rank)
    shards, replica = job.shards[replicas[0]] or [rank // len(replicas)], replicas.index(rank)
    chosen = _distinct(each for shard in shards for each in for_shard(job, shard, workers, replica))
    others = [worker for worker in workers if worker.name not in chosen]
    return list(chosen.values()), _share(others, rank, len(job.shards))[:_STANDBY]


def _serving(workers: list[Endpoint], shard: int, shards: int) -> list[Endpoint]:
    """Shards with the very same workers agree on each sample's home, so caches add up."""
    teams = shards
    if workers and all(worker.has_cache for worker in workers):
        least = max(-(-len(workers) // _TEAM_WORKERS), -(-shards // _TEAM_SHARDS))
        teams = next((n for n in range(least, len(workers)) if shards % n == 0), shards)
    return _share(workers, shard % teams, teams)


def _share(workers: list[Endpoint], index: int, count: int) -> list[Endpoint]:
    """The `index`-th of `count` arcs of a ring of the workers, which together cover it evenly."""
    length = min(len(workers), max(_SPREAD, -(-len(workers) // count)))
    first = index * len(workers) // count
    return [workers[(first + step) % len(workers)] for step in range(length)]


def _distinct(workers: Iterable[Endpoint]) -> dict[str, Endpoint]:
    return {worker.name: worker for worker in workers}


# How long a drained worker that has gone away stays drained, should it come back.
_DRAINED_SECONDS = 24 * 3600.0


def find_worker(state: State, name: str) -> Worker:
    if name not in state.workers:
        known = ", ".join(sorted(state.workers)[:10]) or "none"
        raise NotFoundError(f"there is no worker {name!r}; the workers are: {known}")
    return state.workers[name]


def register(state: State, endpoint: pb.Endpoint, connection: object, now: float) -> None:
    for what in ("name", "address", "host"):
        check_name(f"a worker's {what}", getattr(endpoint, what))
    known = state.workers.get(endpoint.name)
    if known is None and len(state.workers) >= limits.WORKERS:
        raise LimitError(f"the coordinator already has its limit of {limits.WORKERS} workers")
    # One that is only known from the store has not reported, and may have died with the last run.
    in_use = known and known.connection is not None and known.report.HasField("endpoint")
    if known and in_use and known.record.endpoint != endpoint:
        raise RefusedError(
            f"a worker at {known.record.endpoint.address} has the name {endpoint.name!r}; "
            "choose another --name"
        )
    record = WorkerRecord(endpoint=endpoint, drained=known is not None and known.record.drained)
    state.commit([Fact(Record(worker=record))], now)
    worker = state.workers[endpoint.name]
    worker.connection, worker.heard, worker.report = connection, now, pb.WorkerReport()
    state.tell_everyone()


def report(state: State, name: str, connection: object, news: pb.WorkerReport, now: float) -> None:
    worker = state.workers.get(name)
    if worker is None or worker.connection is not connection:
        raise UnavailableError("this worker must register again")
    if news.draining != worker.report.draining:
        state.tell_everyone()
    worker.heard, worker.report = now, news


def disconnect(state: State, name: str, connection: object, now: float) -> None:
    worker = state.workers.get(name)
    if worker is not None and worker.connection is connection:
        worker.connection, worker.heard = None, now
        if not worker.record.drained:
            state.commit([Fact(Record(worker=worker.record), deleted=True)], now)
        state.tell_everyone()


def expire(state: State, now: float) -> None:
    for name, worker in list(state.workers.items()):
        if worker.connection is not None and now - worker.heard >= LEASE_SECONDS:
            disconnect(state, name, worker.connection, now)
        elif now - worker.heard >= _DRAINED_SECONDS:
            state.commit([Fact(Record(worker=worker.record), deleted=True)], now)


def pin(state: State, job: Job, shard: int, name: str, now: float) -> bool:
    """Returns whether that changed anything."""
    check_shard(job, shard)
    if not find_worker(state, name).serves:
        raise RefusedError(f"the worker {name!r} is drained or stopping; undrain it first")
    if job.record.pins.get(shard) == name:
        return False
    record = revised(job)
    record.pins[shard] = name
    state.commit([Fact(Record(job=record))], now)
    state.tell_job(job)
    return True


def set_drained(state: State, name: str, drained: bool, force: bool, now: float) -> None:
    worker = find_worker(state, name)
    if worker.record.drained == drained:
        return
    is_last = [each for each in state.workers.values() if each.serves] == [worker]
    running = any(
        s.state(now) == "live" for job in state.jobs.values() for s in job.members.values()
    )
    if drained and is_last and running and not force:
        raise RefusedError(
            f"{name!r} is the last worker, so the running jobs would stall; "
            "start another first, or force the drain"
        )
    record = WorkerRecord(endpoint=worker.record.endpoint, drained=drained)
    forgotten = not drained and worker.connection is None
    state.commit([Fact(Record(worker=record), deleted=forgotten)], now)
    state.tell_everyone()
