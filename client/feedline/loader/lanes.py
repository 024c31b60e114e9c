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


class LaneState(State):
    # There is no stream. One is opened once `retry_at` has come.
    DOWN = enum.auto()
    OPENING = enum.auto()
    OPEN = enum.auto()
    # The worker is no longer assigned. It gets no more requests, and is closed once it has
    # answered.
    DRAINING = enum.auto()


LANE = Transitions(
    {
        LaneState.DOWN: {"connect": LaneState.OPENING, "close": LaneState.DOWN},
        LaneState.OPENING: {"opened": LaneState.OPEN, "close": LaneState.DOWN},
        LaneState.OPEN: {"unassign": LaneState.DRAINING, "close": LaneState.DOWN},
        LaneState.DRAINING: {"assign": LaneState.OPEN, "close": LaneState.DOWN},
    }
)


class Connect(NamedTuple):
    lane: Lane


class Disconnect(NamedTuple):
    lane: Lane


@dataclass(eq=False)
class Lane:
    """What a rank knows of one worker."""

    worker: Endpoint
    state: LaneState = LaneState.DOWN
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
        self.state = LANE.after(self.state, event)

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


class Lanes:
    def __init__(self, host: str, command: Callable[[Connect | Disconnect], None]) -> None:
        # The names of those that have opened a stream for this Loader.
        self._proven: set[str] = set()
        self._host = host
        self._command = command
        self._lanes: dict[tuple[str, str], Lane] = {}
        self._usable: list[Lane] = []
        # The list of workers that are all open, with no other lane beside them.
        self._settled_on: Sequence[Endpoint] | None = None
        # The workers among which batches are divided, if they are.
        self.homes: list[str] = []

    def __iter__(self) -> Iterator[Lane]:
        return iter(self._lanes.values())

    def opened(self, lane: Lane) -> None:
        lane.on("opened")
        lane.failure = None
        self._proven.add(lane.worker.name)

    def follow(self, workers: Sequence[Endpoint], standby: Sequence[Endpoint], now: float) -> None:
        """Opens the assigned workers, and closes the others once they have answered."""
        if workers is self._settled_on:
            return
        wanted = {(worker.name, worker.address): worker for worker in workers}
        if all(key in self._lanes and self._lanes[key].failure for key in wanted):
            wanted |= {(worker.name, worker.address): worker for worker in standby}
        for key, worker in wanted.items():
            lane = self._lanes.get(key) or self._lanes.setdefault(key, Lane(worker))
            if lane.state is LaneState.DRAINING:
                lane.on("assign")
            elif lane.state is LaneState.DOWN and now >= lane.retry_at:
                lane.on("connect")
                self._command(Connect(lane))
        for key, lane in list(self._lanes.items()):
            if key not in wanted and not lane.sent:
                self._close(self._lanes.pop(key))
            elif key not in wanted and lane.state is LaneState.OPEN:
                lane.on("unassign")
        self._usable = [lane for lane in self if lane.state is LaneState.OPEN]
        settled = len(self._usable) == len(self._lanes) == len(workers)
        self._settled_on = workers if settled else None

    @property
    def calm(self) -> bool:
        """Whether only an answer can give anything to do: one worker, with no retry to come."""
        return self._settled_on is not None and len(self._usable) == 1

    @property
    def any_open(self) -> bool:
        return bool(self._usable)

    def fail(self, lane: Lane, failure: FeedlineError, now: float) -> None:
        self._close(lane)
        lane.failure = failure
        lane.retry_at = now + (_REFUSED_SECONDS if lane.refuses else lane.retry_seconds)
        lane.retry_seconds = min(2 * lane.retry_seconds, _LONGEST_RETRY_SECONDS)
        self._usable, self._settled_on = [each for each in self._usable if each is not lane], None

    def window(self) -> int:
        """How many requests may be unanswered or unconsumed."""
        credits = [lane.credit for lane in self._usable]
        # With several workers, a fast one needs room to run ahead of a slow one.
        return sum(credits) * min(len(credits), 2)

    def choose(self, now: float, avoid: int = 0) -> Lane | None:
        """The worker for the next request: this host's first, and never one that has `avoid`."""
        if len(self._usable) == 1:
            (lane,) = self._usable
            return lane if lane.has_room and avoid not in lane.sent else None
        slow = self.overdue_after()
        free = [
            lane
            for lane in self._usable
            if lane.has_room
            and avoid not in lane.sent
            and (
                lane.lateness(now) <= slow
                or (not lane.sent and now - lane.last_sent > _PROBE_SECONDS)
                or all(other.lateness(now) > slow for other in self._usable)
            )
        ]
        return min(free, key=self._preference, default=None)

    def home_of(self, number: int, now: float) -> Lane | None:
        """Where workers keep steps, the one that all jobs and epochs ask for this run of them."""
        if len(self._usable) < 2 or not self._keep:
            return None
        home = sorted(self._usable, key=lambda lane: lane.worker.name)[number % len(self._usable)]
        return home if home.lateness(now) <= self.overdue_after() else None

    def choose_homes(self, workers: Sequence[Endpoint]) -> None:
        """Divides shuffled batches if the workers' caches hold much more together than apart.

        A worker that is out of reach stays a home while it is assigned, so that all ranks agree.
        """
        self.homes = []
        if not 1 < len(workers) <= min(limits.PARTS, 2 * len(self._usable) - 1):
            return
        # This host's workers, which go first, are faster to reach than any other's cache.
        alike = len({worker.host == self._host for worker in workers}) == 1
        known = [each.cacheable_share for each in self._usable if each.cacheable_share is not None]
        if alike and known and all(worker.has_cache for worker in workers):
            together = sum(min(share * len(workers), 1.0) for share in known) / len(known)
            if together - max(known) >= _LEAST_GAIN:
                self.homes = sorted(worker.name for worker in workers)

    def prompt(self, now: float) -> dict[str, Lane]:
        """By name, the workers that are open and not late."""
        slow = self.overdue_after()
        return {lane.worker.name: lane for lane in self._usable if lane.lateness(now) <= slow}

    def overdue_after(self) -> float:
        best = min((lane.round_trip for lane in self._usable), default=math.inf)
        margin = _KEEPING_MARGIN_SECONDS if self._keep else _SLOW_MARGIN_SECONDS
        return (_HOME_SLOW_FACTOR if self.homes else _SLOW_FACTOR) * best + margin

    @property
    def _keep(self) -> bool:
        return any(lane.keeps_steps for lane in self._usable)

    def refusal(self, workers: Sequence[Endpoint], is_last_chance: bool) -> FeedlineError | None:
        """Why none of these will serve, if so. It is raised once, and they are then tried afresh.

        Strangers that refuse are not believed at once, as the one that served may be restarting.
        """
        lanes = [self._lanes.get((worker.name, worker.address)) for worker in workers]
        refusing = [lane for lane in lanes if lane and lane.refuses]
        if self._usable or not refusing or len(refusing) < len(lanes):
            return None
        proven = [lane for lane in refusing if lane.worker.name in self._proven]
        if self._proven and not (proven or is_last_chance):
            return None
        failure = (proven or refusing)[0].failure
        for lane in refusing:
            lane.failure, lane.retry_at = None, 0.0
        return failure

    def has_other_than(self, lane: Lane) -> bool:
        return any(each is not lane for each in self._usable)

    def trouble(self) -> str:
        states = [
            f"worker {lane.worker.name} at {lane.worker.address}: "
            + (str(lane.failure) if lane.failure else "it has not answered")
            for lane in self._lanes.values()
        ]
        return "; ".join(states) or "the coordinator has no worker for this rank"

    def close(self) -> None:
        self._usable, self._settled_on = [], None
        while self._lanes:
            self._close(self._lanes.popitem()[1])

    def _close(self, lane: Lane) -> None:
        if lane.state is not LaneState.DOWN:
            self._command(Disconnect(lane))
        lane.on("close")
        lane.sent.clear()
        lane.credit, lane.round_trip = 1, math.inf

    def _preference(self, lane: Lane) -> tuple[bool, float, float]:
        return lane.worker.host != self._host, len(lane.sent) / lane.credit, lane.last_sent
