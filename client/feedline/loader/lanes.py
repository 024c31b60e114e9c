"""The workers that a rank draws on: which are open, how fast each is, and whom to ask next."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from feedline.errors import FeedlineError, LimitError, UnavailableError
from feedline.loader.link import Link
from feedline.v1.coordinator_pb2 import Endpoint
from feedline.wire.channel import host_name

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.02, 0.25
# A worker this much slower than the best gets only an occasional Ask, to see if it has recovered.
_SLOW_FACTOR, _SLOW_MARGIN_SECONDS, _PROBE_SECONDS = 3.0, 0.1, 3.0


@dataclass(eq=False)
class Lane:
    worker: Endpoint
    link: Link | None = None
    is_open: bool = False
    wanted: bool = True
    credit: int = 1
    # When each unanswered Ask was sent, oldest first.
    sent: dict[int, float] = field(default_factory=dict)
    last_sent: float = 0.0
    round_trip: float = math.inf
    failure: FeedlineError | None = None
    retry_at: float = 0.0
    retry_seconds: float = _FIRST_RETRY_SECONDS

    def lateness(self, now: float) -> float:
        oldest = now - next(iter(self.sent.values()), now)
        return max(oldest, self.round_trip if self.round_trip < math.inf else 0.0)

    def answered(self, ask_id: int, credit: int, now: float) -> float:
        """Returns the Ask's round trip."""
        seconds = now - self.sent.pop(ask_id, now)
        known = self.round_trip < math.inf
        self.round_trip = (self.round_trip + seconds) / 2 if known else seconds
        self.credit = credit or self.credit
        self.retry_seconds = _FIRST_RETRY_SECONDS
        return seconds

    def close(self) -> None:
        link, self.link, self.is_open = self.link, None, False
        self.sent.clear()
        self.credit, self.round_trip = 1, math.inf
        if link is not None:
            link.close()

    def fail(self, failure: FeedlineError, now: float) -> None:
        self.close()
        self.failure = failure
        self.retry_at = now + self.retry_seconds
        self.retry_seconds = min(2 * self.retry_seconds, _LONGEST_RETRY_SECONDS)


class Lanes:
    def __init__(self, open_link: Callable[[Endpoint], Link]) -> None:
        self._open_link = open_link
        self._host = host_name()
        self._lanes: dict[tuple[str, str], Lane] = {}

    def __iter__(self) -> Iterator[Lane]:
        return iter(list(self._lanes.values()))

    def of(self, link: Link) -> Lane | None:
        lane = self._lanes.get((link.worker.name, link.worker.address))
        return lane if lane is not None and lane.link is link else None

    def follow(self, workers: Sequence[Endpoint], standby: Sequence[Endpoint], now: float) -> None:
        """Opens the assigned workers, and closes the others once they have answered."""
        wanted = {(worker.name, worker.address): worker for worker in workers}
        if all(key in self._lanes and self._lanes[key].failure for key in wanted):
            wanted |= {(worker.name, worker.address): worker for worker in standby}
        for key, worker in wanted.items():
            lane = self._lanes.get(key) or self._lanes.setdefault(key, Lane(worker))
            if lane.link is None and now >= lane.retry_at:
                lane.link = self._open_link(worker)
        for key, lane in list(self._lanes.items()):
            lane.wanted = key in wanted
            if not lane.wanted and not lane.sent:
                self._lanes.pop(key).close()

    def window(self) -> int:
        """How many Asks may be unanswered or unconsumed."""
        credits = [lane.credit for lane in self._usable()]
        # With several workers, a fast one needs room to run ahead of a slow one.
        return sum(credits) * min(len(credits), 2)

    def choose(self, now: float, avoid: int = 0) -> Lane | None:
        """The worker for the next Ask: this host's first. Never one that has Ask `avoid`."""
        slow = self.overdue_after()
        free = [
            lane
            for lane in self._usable()
            if len(lane.sent) < lane.credit
            and avoid not in lane.sent
            and (
                lane.lateness(now) <= slow
                or (not lane.sent and now - lane.last_sent > _PROBE_SECONDS)
                or all(other.lateness(now) > slow for other in self._usable())
            )
        ]
        return min(free, key=self._preference, default=None)

    def overdue_after(self) -> float:
        best = min((lane.round_trip for lane in self._usable()), default=math.inf)
        return _SLOW_FACTOR * best + _SLOW_MARGIN_SECONDS

    def lasting_failure(self) -> FeedlineError | None:
        """A refusal that waiting will not mend. It is raised once, and then tried afresh."""
        for lane in self._lanes.values():
            failure = lane.failure
            if failure is None or isinstance(failure, UnavailableError):
                continue
            if not (isinstance(failure, LimitError) and self._usable()):
                lane.failure = None
                return failure
        return None

    def trouble(self) -> str:
        states = [
            f"worker {lane.worker.name} at {lane.worker.address}: "
            + (str(lane.failure) if lane.failure else "it has not answered")
            for lane in self._lanes.values()
        ]
        return "; ".join(states) or "the coordinator has no worker for this rank"

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].close()

    def _usable(self) -> list[Lane]:
        return [lane for lane in self._lanes.values() if lane.is_open and lane.wanted]

    def _preference(self, lane: Lane) -> tuple[bool, float, float]:
        return lane.worker.host != self._host, len(lane.sent) / lane.credit, lane.last_sent
