"""Which workers serve each shard: a pure function of the state, so nothing needs storing."""

from __future__ import annotations

from collections.abc import Iterable

from feedline.v1.coordinator_pb2 import Endpoint
from feedline_server.coordinator.records import Job, State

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
    seat = job.seats.get(rank + replica)
    own = [worker for worker in workers if seat and worker.host == seat.record.host]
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
