"""Decisions about workers: registration, pins and drains."""

from __future__ import annotations

from feedline.errors import LimitError, NotFoundError, RefusedError, UnavailableError
from feedline.v1 import coordinator_pb2 as pb
from feedline.v1.state_pb2 import Record, WorkerRecord
from feedline.wire import limits
from feedline.wire.arguments import check_name
from feedline_server.coordinator.moves import check_shard
from feedline_server.coordinator.records import LEASE_SECONDS, Fact, Job, State, Worker, revised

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
    running = any(s.state(now) == "live" for job in state.jobs.values() for s in job.seats.values())
    if drained and is_last and running and not force:
        raise RefusedError(
            f"{name!r} is the last worker, so the running jobs would stall; "
            "start another first, or force the drain"
        )
    record = WorkerRecord(endpoint=worker.record.endpoint, drained=drained)
    forgotten = not drained and worker.connection is None
    state.commit([Fact(Record(worker=record), deleted=forgotten)], now)
    state.tell_everyone()
