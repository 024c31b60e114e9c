"""The jobs on a worker. Each has an equal share of its time and its memory."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from feedline.errors import LimitError
from feedline.v1 import pipeline_pb2
from feedline.v1.worker_pb2 import Caller
from feedline.wire import limits
from feedline.wire.names import parse_unnamed
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.engine import opening
from feedline_server.engine.measures import Shared
from feedline_server.sources.base import Reader
from feedline_server.system.context import POLL_SECONDS, CancelledError, Context
from feedline_server.usercode.runner import Runner
from feedline_server.worker.pool import Account, FairPool
from feedline_server.worker.settings import WorkerSettings


class Budgets(NamedTuple):
    """Together they are `--buffer-bytes`, and half of the 1 GiB that the stated bound adds."""

    outgoing: int
    in_hand: int
    scratch: int

    @classmethod
    def of(cls, buffer_bytes: int) -> Budgets:
        eighth = buffer_bytes // 8
        return cls(buffer_bytes - 2 * eighth, (320 << 20) + eighth, (192 << 20) + eighth)


class WorkingMemory:
    """A job may have as much as is left free. So jobs that hang with their part never take it all.

    A job waits only for its own earlier batches. With nothing in hand, it always gets the least.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._changed = threading.Condition()
        self._held: collections.Counter[Hashable] = collections.Counter()
        self._waiting: list[tuple[Hashable, int]] = []
        self.bytes = 0

    @contextlib.contextmanager
    def lease(
        self, job: Hashable, turn: int, wanted: int, least: int, cancelled: threading.Event
    ) -> Iterator[int]:
        with self._changed:
            self._waiting.append((job, turn))
            try:
                while (granted := self._offer(job, turn, wanted, least)) is None:
                    self._changed.wait(POLL_SECONDS)
                    if cancelled.is_set():
                        raise CancelledError
                self._count(job, granted)
            finally:
                self._waiting.remove((job, turn))
                self._changed.notify_all()
        try:
            yield granted
        finally:
            with self._changed:
                self._count(job, -granted)
                self._changed.notify_all()

    def _offer(self, job: Hashable, turn: int, wanted: int, least: int) -> int | None:
        if any(other == job and earlier < turn for other, earlier in self._waiting):
            return None
        allowed = (self._capacity - self.bytes - self._held[job]) // 2
        if self._held[job] and wanted > allowed:
            return None
        return max(least, min(wanted, allowed))

    def _count(self, job: Hashable, change: int) -> None:
        self.bytes += change
        self._held[job] += change
        if not self._held[job]:
            del self._held[job]


# For each thread, the processes that all the jobs' own code may have. Each job may always have one.
_CODE_PROCESSES_PER_THREAD = 4
_SHORTEST_DEADLINE_SECONDS = 30.0


class Tenant:
    """A job's ranks on this worker."""

    def __init__(self, runner: Runner, sandbox: Sandbox, runs_code: bool) -> None:
        self.runner = runner
        self.sandbox = sandbox
        self.runs_code = runs_code
        self.account = Account()
        self.holders = self.streams = 0
        # For a job with no name, the name that each of its ranks made up.
        self.names: dict[int, str] = {}
        # Its source, if that runs code, and the session of each rank that was told of that opening.
        self.reader: Reader | None = None
        self.sessions: dict[int, str] = {}
        self.compiled: dict[Hashable, Shared] = {}
        self._opening = threading.Lock()

    @contextlib.contextmanager
    def opening(self, context: Context) -> Iterator[None]:
        """One of its ranks at a time opens or compiles, and the others use what that one made."""
        while not self._opening.acquire(timeout=POLL_SECONDS):
            context.check()
        try:
            yield
        finally:
            self._opening.release()


class Tenants:
    def __init__(self, settings: WorkerSettings, budgets: Budgets, sandbox: Sandbox) -> None:
        """`sandbox` goes to the first job, and may have been started already."""
        self._settings = settings
        self._sandboxes = itertools.chain([sandbox], iter(Sandbox, None))
        self.pool = FairPool(settings.threads, budgets.scratch)
        self.memory = WorkingMemory(budgets.in_hand)
        self._lock = threading.Lock()
        self._by_key: dict[Hashable, list[Tenant]] = {}
        self.all: frozenset[Tenant] = frozenset()
        self._turns = itertools.count()
        # How many have gone.
        self.departures = 0

    @contextlib.contextmanager
    def holding(self, job: str, pipeline: pipeline_pb2.Pipeline) -> Iterator[Tenant]:
        """The ranks of a job with no name never meet, so they are known by script and pipeline."""
        script, rank = parse_unnamed(job) or (job, -1)
        key = script, rank < 0, pipeline.SerializeToString(deterministic=True)
        with self._lock:
            alike = self._by_key.get(key, [])
            known = (each for each in alike if each.names.get(rank) == job)
            lacking = (each for each in reversed(alike) if rank not in each.names)
            if (tenant := next(itertools.chain(known, lacking), None)) is None:
                self._by_key[key] = [*alike, tenant := self._new(pipeline)]
            tenant.names[rank] = job
            tenant.holders += 1
        try:
            yield tenant
        finally:
            self._release(key, tenant)

    def context(self, tenant: Tenant, caller: Caller) -> JobContext:
        context = JobContext(self, tenant, next(self._turns))
        if caller.timeout > 0:
            context.deadline_seconds = max(caller.timeout, _SHORTEST_DEADLINE_SECONDS)
        return context

    def _new(self, pipeline: pipeline_pb2.Pipeline) -> Tenant:
        runs_code = opening.runs_code(pipeline.source) or any(
            op.HasField("map") for op in pipeline.ops
        )
        if runs_code and self._running_code() >= limits.JOBS_WITH_CODE:
            raise LimitError(
                f"a worker takes {limits.JOBS_WITH_CODE} jobs with code of their own; add workers"
            )
        runner = Runner(self._settings.code, self._settings.threads, self._code_allowance)
        self.all |= {tenant := Tenant(runner, next(self._sandboxes), runs_code)}
        return tenant

    def _release(self, key: Hashable, tenant: Tenant) -> None:
        with self._lock:
            tenant.holders -= 1
            if tenant.holders:
                return
            self.all -= {tenant}
            self._by_key[key].remove(tenant)
            if not self._by_key[key]:
                del self._by_key[key]
            self.departures += 1
        tenant.runner.close()
        tenant.sandbox.close()

    def _running_code(self) -> int:
        return sum(each.runs_code for each in self.all)

    def _code_allowance(self) -> int:
        total = _CODE_PROCESSES_PER_THREAD * self._settings.threads
        # Jobs with sound or video have such processes too, for their decoders.
        having = sum(each.runs_code or each.runner.process_count > 0 for each in self.all)
        return max(1, total // max(having, 1))


class JobContext(Context):
    """For one request of a job. Those with an earlier turn go first."""

    def __init__(self, tenants: Tenants, tenant: Tenant, turn: int) -> None:
        super().__init__()
        self._pool, self._memory = tenants.pool, tenants.memory
        self._account, self._turn = tenant.account, turn

    def cancel(self) -> None:
        super().cancel()
        self._pool.drop(self._account, self._turn)

    def run(self, tasks: Sequence[Callable[[], None]]) -> None:
        self._pool.run(self._account, self._turn, tasks, self.cancelled)

    def charge(self, cpu_seconds: float) -> None:
        self._pool.charge(self._account, cpu_seconds)

    def is_ahead(self) -> bool:
        return self._pool.is_ahead(self._account)

    def memory(self, wanted: int, least: int) -> contextlib.AbstractContextManager[int]:
        return self._memory.lease(self._account, self._turn, wanted, least, self.cancelled)
