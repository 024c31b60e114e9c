"""The coordinator's state. Stored records change it through `apply`, live and on replay alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.v1 import coordinator_pb2 as pb
from feedline.v1.state_pb2 import JobRecord, Record, SeatRecord, WorkerRecord

# A rank or a worker that has not reported for this long is frozen, cut off or dead.
LEASE_SECONDS = 6.0


class Fact(NamedTuple):
    """A record to store, or to delete."""

    record: Record
    deleted: bool = False

    @property
    def key(self) -> str:
        record = self.record
        if record.HasField("seat"):
            return f"seat/{record.seat.rank}/{record.seat.job}"
        if record.HasField("job"):
            return f"job/{record.job.name}"
        return f"worker/{record.worker.endpoint.name}"


# Stores all the facts or none. If it raises other than a LimitError, the state must be thrown away
# and read again.
Journal = Callable[[list[Fact]], None]


@dataclass
class Member:
    record: SeatRecord
    heard: float
    # The stream that the rank is on; None once that has closed. One restored from the store has a
    # stand-in, as its rank may be alive.
    connection: object | None = field(default_factory=object)
    progress: pb.Progress = field(default_factory=pb.Progress)
    # Ranks that were launched together have the same. None for one that joined a running job.
    launch: int | None = None
    start: pb.Start | None = None
    # Why the rank must stop, if it began elsewhere than another.
    conflict: str = ""
    # The id of the fence that it last said it holds.
    fence_id: str = ""

    def state(self, now: float) -> str:
        if self.record.left:
            return "left"
        if self.connection is None:
            return "gone"
        return "live" if now - self.heard < LEASE_SECONDS else "silent"


@dataclass
class PendingMove:
    """A move that waits for its ranks' fences. It is never stored, so a restart aborts it."""

    fence: pb.Fence
    ranks: dict[int, int]
    unpin: bool
    deadline: float
    places: dict[int, pb.Place] = field(default_factory=dict)
    # How it ended: the stored move, or why there is none.
    outcome: pb.Move | str | None = None


@dataclass
class Job:
    record: JobRecord
    members: dict[int, Member] = field(default_factory=dict)
    pending: PendingMove | None = None
    crashing_ids: set[int] = field(default_factory=set)
    # Each shard's rank once all the moves have started, and each rank's shards.
    owners: list[int] = field(default_factory=list)
    shards: list[list[int]] = field(default_factory=list)
    hosts: set[str] = field(default_factory=set)
    launch: int = 0

    @property
    def rank_count(self) -> int:
        return rank_count(self.record.spec)

    def replicas_of(self, rank: int) -> range:
        """The ranks that get this one's batches. Shards belong to the first of them."""
        count = self.record.spec.replicas or 1
        return range(first := rank - rank % count, first + count)

    def first_owner(self, shard: int) -> int:
        spec = self.record.spec
        return shard % spec.world_size * (spec.replicas or 1)


def rank_count(spec: pb.JobSpec) -> int:
    return spec.world_size * (spec.replicas or 1)


@dataclass
class Worker:
    record: WorkerRecord
    heard: float
    connection: object | None = field(default_factory=object)
    report: pb.WorkerReport = field(default_factory=pb.WorkerReport)

    @property
    def serves(self) -> bool:
        return self.connection is not None and not (self.record.drained or self.report.draining)


class State:
    def __init__(self, records: Iterable[Record], journal: Journal, now: float) -> None:
        self._journal = journal
        self.jobs: dict[str, Job] = {}
        self.workers: dict[str, Worker] = {}
        # Ranks whose view may have changed in a way that should not wait for their next report.
        self.to_tell: set[tuple[str, int]] = set()
        for record in sorted(records, key=lambda record: record.HasField("seat")):
            self._apply(Fact(record), now)

    def commit(self, facts: list[Fact], now: float) -> None:
        """The only way that stored state changes: on disk first, and only then in memory."""
        self._journal(facts)
        for fact in facts:
            self._apply(fact, now)

    def tell_job(self, job: Job) -> None:
        self.to_tell.update((job.record.name, rank) for rank in job.members)

    def tell_everyone(self) -> None:
        for job in self.jobs.values():
            self.tell_job(job)

    def _apply(self, fact: Fact, now: float) -> None:
        record = fact.record
        if record.HasField("job"):
            self._apply_job(record.job, fact.deleted)
        elif record.HasField("seat"):
            job = self.jobs[record.seat.job]
            if fact.deleted:
                del job.members[record.seat.rank]
            else:
                job.members.setdefault(
                    record.seat.rank, Member(record.seat, now)
                ).record = record.seat
                job.hosts.add(record.seat.host)
        elif fact.deleted:
            del self.workers[record.worker.endpoint.name]
        else:
            name = record.worker.endpoint.name
            self.workers.setdefault(name, Worker(record.worker, now)).record = record.worker

    def _apply_job(self, record: JobRecord, deleted: bool) -> None:
        if deleted:
            del self.jobs[record.name]
            return
        job = self.jobs.setdefault(record.name, Job(record))
        job.record = record
        spec = record.spec
        job.owners = [job.first_owner(shard) for shard in range(spec.num_shards)]
        for move in record.moves:
            for shard, rank in move.ranks.items():
                job.owners[shard] = rank
        job.shards = [[] for _ in range(job.rank_count)]
        for shard, rank in enumerate(job.owners):
            job.shards[rank].append(shard)


def revised(job: Job) -> JobRecord:
    """A copy of the job's record, with the next version, to change and commit."""
    record = JobRecord()
    record.CopyFrom(job.record)
    record.version += 1
    return record


def removal(job: Job) -> list[Fact]:
    members = [Fact(Record(seat=member.record), deleted=True) for member in job.members.values()]
    return [*members, Fact(Record(job=job.record), deleted=True)]
