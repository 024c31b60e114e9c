"""The workers that a rank draws on: which are open, how fast each is, and whom to ask next."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.errors import FeedlineError, UnavailableError
from feedline.loader.machine import State, Transitions
from feedline.v1.coordinator_pb2 import Endpoint
from feedline.v1.worker_pb2 import BatchResponse
from feedline.wire import limits

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.02, 0.25
# A worker this much slower than the best gets only an occasional request, to see if it has
# recovered.
_SLOW_FACTOR, _SLOW_MARGIN_SECONDS, _PROBE_SECONDS = 3.0, 0.1, 3.0
# Cached steps return at once. Without this margin, uncached steps would all look late.
_KEEPING_MARGIN_SECONDS = 2.0
# Away from its home a part costs several times the work, which would make others late in turn.
_HOME_SLOW_FACTOR = 10.0
# Parts cost the trainer a copy, so they must promise this much more of the data set from caches.
_LEAST_GAIN = 0.1
_MOST_EXCUSED = 0.9
# Trying again may cost a worker that has refused a scan of the data set.
_REFUSED_SECONDS = 10.0


class WorkerPhase(State):
    # There is no stream. One is opened once `retry_at` has come.
    DOWN = enum.auto()
    OPENING = enum.auto()
    OPEN = enum.auto()
    # The worker is no longer assigned. It gets no more requests, and is closed once it has
    # answered.
    DRAINING = enum.auto()


WORKER = Transitions(
    {
        WorkerPhase.DOWN: {"connect": WorkerPhase.OPENING, "close": WorkerPhase.DOWN},
        WorkerPhase.OPENING: {"opened": WorkerPhase.OPEN, "close": WorkerPhase.DOWN},
        WorkerPhase.OPEN: {"unassign": WorkerPhase.DRAINING, "close": WorkerPhase.DOWN},
        WorkerPhase.DRAINING: {"assign": WorkerPhase.OPEN, "close": WorkerPhase.DOWN},
    }
)


class Connect(NamedTuple):
    worker: WorkerState


class Disconnect(NamedTuple):
    worker: WorkerState


@dataclass(eq=False)
class WorkerState:
    """What a rank knows of one worker."""

    endpoint: Endpoint
    state: WorkerPhase = WorkerPhase.DOWN
    credit: int = 1
    # When each unanswered request was sent, oldest first.
    sent: dict[int, float] = field(default_factory=dict)
    last_sent: float = 0.0
    round_trip: float = math.inf
    keeps_steps: bool = False
    cacheable_share: float | None = None
    # The share of its time that counts as lateness. A worker that fills its cache is slow to
    # decode, and would never finish if it lost its parts for that.
    unexcused: float = 1.0
    failure: FeedlineError | None = None
    retry_at: float = 0.0
    retry_seconds: float = _FIRST_RETRY_SECONDS

    def on(self, event: str) -> None:
        self.state = WORKER.after(self.state, event)

    @property
    def refuses(self) -> bool:
        """Whether it has failed in a way that waiting will not mend."""
        return self.failure is not None and not isinstance(self.failure, UnavailableError)

    @property
    def has_room(self) -> bool:
        return len(self.sent) < self.credit

    def lateness(self, now: float) -> float:
        oldest = now - next(iter(self.sent.values()), now)
        return self.unexcused * max(oldest, self.round_trip if self.round_trip < math.inf else 0.0)

    def answered(self, response: BatchResponse, arrived: float | None) -> float:
        """Returns the request's round trip."""
        sent = self.sent.pop(response.request_id)
        seconds = response.timing.elapsed if arrived is None else arrived - sent
        timing, self.credit = response.timing, response.credit
        if response.HasField("error"):  # As for a cancelled request, whose time says nothing.
            return seconds
        decoding = timing.decode / (timing.read + timing.decode + timing.augment or 1.0)
        self.unexcused = 1 - min(decoding, _MOST_EXCUSED) if response.fills_cache else 1.0
        known = self.round_trip < math.inf
        self.round_trip = (self.round_trip + seconds) / 2 if known else seconds
        self.keeps_steps, self.cacheable_share = response.keeps_steps, response.cacheable_share
        self.retry_seconds = _FIRST_RETRY_SECONDS
        return seconds


class Workers:
    def __init__(self, host: str, command: Callable[[Connect | Disconnect], None]) -> None:
        # The names of those that have opened a stream for this Loader.
        self._proven: set[str] = set()
        self._host = host
        self._command = command
        self._workers: dict[tuple[str, str], WorkerState] = {}
        self._usable: list[WorkerState] = []
        # The list of workers that are all open, with no other worker beside them.
        self._settled_on: Sequence[Endpoint] | None = None
        # The workers among which batches are divided, if they are.
        self.homes: list[str] = []

    def __iter__(self) -> Iterator[WorkerState]:
        return iter(self._workers.values())

    def opened(self, worker: WorkerState) -> None:
        worker.on("opened")
        worker.failure = None
        self._proven.add(worker.endpoint.name)

    def follow(
        self, endpoints: Sequence[Endpoint], standby: Sequence[Endpoint], now: float
    ) -> None:
        """Opens the assigned workers, and closes the others once they have answered."""
        if endpoints is self._settled_on:
            return
        wanted = {(endpoint.name, endpoint.address): endpoint for endpoint in endpoints}
        if all(key in self._workers and self._workers[key].failure for key in wanted):
            wanted |= {(endpoint.name, endpoint.address): endpoint for endpoint in standby}
        for key, endpoint in wanted.items():
            worker = self._workers.get(key) or self._workers.setdefault(key, WorkerState(endpoint))
            if worker.state is WorkerPhase.DRAINING:
                worker.on("assign")
            elif worker.state is WorkerPhase.DOWN and now >= worker.retry_at:
                worker.on("connect")
                self._command(Connect(worker))
        for key, worker in list(self._workers.items()):
            if key not in wanted and not worker.sent:
                self._close(self._workers.pop(key))
            elif key not in wanted and worker.state is WorkerPhase.OPEN:
                worker.on("unassign")
        self._usable = [worker for worker in self if worker.state is WorkerPhase.OPEN]
        settled = len(self._usable) == len(self._workers) == len(endpoints)
        self._settled_on = endpoints if settled else None

    @property
    def calm(self) -> bool:
        """Whether only an answer can give anything to do: one worker, with no retry to come."""
        return self._settled_on is not None and len(self._usable) == 1

    @property
    def any_open(self) -> bool:
        return bool(self._usable)

    def fail(self, worker: WorkerState, failure: FeedlineError, now: float) -> None:
        self._close(worker)
        worker.failure = failure
        worker.retry_at = now + (_REFUSED_SECONDS if worker.refuses else worker.retry_seconds)
        worker.retry_seconds = min(2 * worker.retry_seconds, _LONGEST_RETRY_SECONDS)
        self._usable, self._settled_on = [each for each in self._usable if each is not worker], None

    def window(self) -> int:
        """How many requests may be unanswered or unconsumed."""
        credits = [worker.credit for worker in self._usable]
        # With several workers, a fast one needs room to run ahead of a slow one.
        return sum(credits) * min(len(credits), 2)

    def choose(self, now: float, avoid: int = 0) -> WorkerState | None:
        """The worker for the next request: this host's first, and never one that has `avoid`."""
        if len(self._usable) == 1:
            (worker,) = self._usable
            return worker if worker.has_room and avoid not in worker.sent else None
        slow = self.overdue_after()
        free = [
            worker
            for worker in self._usable
            if worker.has_room
            and avoid not in worker.sent
            and (
                worker.lateness(now) <= slow
                or (not worker.sent and now - worker.last_sent > _PROBE_SECONDS)
                or all(other.lateness(now) > slow for other in self._usable)
            )
        ]
        return min(free, key=self._preference, default=None)

    def home_of(self, number: int, now: float) -> WorkerState | None:
        """Where workers keep steps, the one that all jobs and epochs ask for this run of them."""
        if len(self._usable) < 2 or not self._keep:
            return None
        home = sorted(self._usable, key=lambda worker: worker.endpoint.name)[
            number % len(self._usable)
        ]
        return home if home.lateness(now) <= self.overdue_after() else None

    def choose_homes(self, endpoints: Sequence[Endpoint]) -> None:
        """Divides shuffled batches if the workers' caches hold much more together than apart.

        A worker that is out of reach stays a home while it is assigned, so that all ranks agree.
        """
        self.homes = []
        if not 1 < len(endpoints) <= min(limits.PARTS, 2 * len(self._usable) - 1):
            return
        # This host's workers, which go first, are faster to reach than any other's cache.
        alike = len({endpoint.host == self._host for endpoint in endpoints}) == 1
        known = [each.cacheable_share for each in self._usable if each.cacheable_share is not None]
        if alike and known and all(endpoint.has_cache for endpoint in endpoints):
            together = sum(min(share * len(endpoints), 1.0) for share in known) / len(known)
            if together - max(known) >= _LEAST_GAIN:
                self.homes = sorted(endpoint.name for endpoint in endpoints)

    def prompt(self, now: float) -> dict[str, WorkerState]:
        """By name, the workers that are open and not late."""
        slow = self.overdue_after()
        return {
            worker.endpoint.name: worker for worker in self._usable if worker.lateness(now) <= slow
        }

    def overdue_after(self) -> float:
        best = min((worker.round_trip for worker in self._usable), default=math.inf)
        margin = _KEEPING_MARGIN_SECONDS if self._keep else _SLOW_MARGIN_SECONDS
        return (_HOME_SLOW_FACTOR if self.homes else _SLOW_FACTOR) * best + margin

    @property
    def _keep(self) -> bool:
        return any(worker.keeps_steps for worker in self._usable)

    def refusal(self, endpoints: Sequence[Endpoint], is_last_chance: bool) -> FeedlineError | None:
        """Why none of these will serve, if so. It is raised once, and they are then tried afresh.

        Strangers that refuse are not believed at once, as the one that served may be restarting.
        """
        workers = [self._workers.get((endpoint.name, endpoint.address)) for endpoint in endpoints]
        refusing = [worker for worker in workers if worker and worker.refuses]
        if self._usable or not refusing or len(refusing) < len(endpoints):
            return None
        proven = [worker for worker in refusing if worker.endpoint.name in self._proven]
        if self._proven and not (proven or is_last_chance):
            return None
        failure = (proven or refusing)[0].failure
        for worker in refusing:
            worker.failure, worker.retry_at = None, 0.0
        return failure

    def has_other_than(self, worker: WorkerState) -> bool:
        return any(each is not worker for each in self._usable)

    def trouble(self) -> str:
        states = [
            f"worker {worker.endpoint.name} at {worker.endpoint.address}: "
            + (str(worker.failure) if worker.failure else "it has not answered")
            for worker in self._workers.values()
        ]
        return "; ".join(states) or "the coordinator has no endpoint for this rank"

    def close(self) -> None:
        self._usable, self._settled_on = [], None
        while self._workers:
            self._close(self._workers.popitem()[1])

    def _close(self, worker: WorkerState) -> None:
        if worker.state is not WorkerPhase.DOWN:
            self._command(Disconnect(worker))
        worker.on("close")
        worker.sent.clear()
        worker.credit, worker.round_trip = 1, math.inf

    def _preference(self, worker: WorkerState) -> tuple[bool, float, float]:
        return (
            worker.endpoint.host != self._host,
            len(worker.sent) / worker.credit,
            worker.last_sent,
        )
