"""Where a Loader's time went, why its trainer waits, and what to change."""

from __future__ import annotations

import collections
import itertools
import operator
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from feedline.loader.cursor import Cursor, Order
from feedline.v1 import coordinator_pb2, worker_pb2
from feedline.v1.worker_pb2 import Timing
from feedline.wire import limits

STAGES = ("storage", "decode", "augment", "transport")
# A trainer that waits less than either is not starved.
_LEAST_SHARE, _LEAST_SECONDS = 0.05, 0.5
_REMEDIES = {
    "outage": "no worker was in reach; see the workers' logs, or run a second",
    "storage": "use a faster disk or more workers, or pack small files with `feedline pack`",
    "decode": "add workers or cores. For images, run `feedline index`, set --cache-bytes, or store "
    "smaller ones, and for video, store more key frames; a Dataset's own code counts here",
    "augment": "add workers or cores, resize before the other ops, or speed up Map functions",
    "transport": "run a worker on the trainer's host, for shared memory, or send uint8 and "
    "normalize on the GPU",
}


# A worker that fetches this many times what it uses is wasting its connection.
_WASTEFUL = 2
# This much may have been fetched ahead, and so is not yet waste.
_AHEAD_BYTES = 512 << 20


def _remedy_for_store(data: worker_pb2.Description, order: Order, waste: float) -> str:
    if not data.has_blocks:
        return (
            "each sample takes a request; pack the files into tars or Parquet, or raise "
            "--disk-cache-bytes to hold them all"
        )
    if not order.lanes:
        return 'pass shuffle_block="auto", so that each rank fetches long runs of its own'
    if waste >= _WASTEFUL:
        return (
            f"the workers fetch {waste:.1f} times what they use; give each rank workers on one "
            "host, with a --disk-cache-bytes of 1GiB or more for each rank there"
        )
    return "the store or the network is at its limit; use more hosts, or a store that is nearer"


def delays_of(timing: Timing, round_trip: float) -> tuple[float, ...]:
    """Each stage's part of one request's round trip.

    Only so many requests are in work at once, and they queue at the slowest stage. So the time that
    is not reading, which is mostly a wait for a thread, is shared as the work is.
    """
    work = timing.read + timing.decode + timing.augment
    share = max(timing.elapsed - timing.read, 0.0) / work if work else 0.0
    storage, transport = timing.read * (1 + share), max(round_trip - timing.elapsed, 0.0)
    return storage, timing.decode * share, timing.augment * share, transport


class TimingWindow(NamedTuple):
    """Seconds of a stretch of training. The wait for the very first batch is left out."""

    elapsed: float = 0.0
    waited: float = 0.0
    delays: tuple[float, ...] = (0.0,) * len(STAGES)
    # Of the wait, that with no worker in reach.
    unserved: float = 0.0

    def since(self, earlier: TimingWindow) -> TimingWindow:
        delays = tuple(a - b for a, b in zip(self.delays, earlier.delays, strict=True))
        elapsed, waited = self.elapsed - earlier.elapsed, self.waited - earlier.waited
        return TimingWindow(elapsed, waited, delays, self.unserved - earlier.unserved)

    @property
    def waiting_share(self) -> float:
        return min(self.waited / self.elapsed, 1.0) if self.elapsed else 0.0

    @property
    def bottleneck(self) -> str | None:
        """None unless the trainer was starved."""
        if self.waited < _LEAST_SECONDS or self.waiting_share < _LEAST_SHARE:
            return None
        if self.unserved > self.waited / 3:
            return "outage"
        return STAGES[self.delays.index(max(self.delays))] if any(self.delays) else None

    def verdict(self, remedies: Mapping[str, str]) -> str | None:
        if (stage := self.bottleneck) is None:
            return None
        return (
            f"the trainer waited {self.waited:.1f} s of {self.elapsed:.1f} s "
            f"({self.waiting_share:.0%}) for data. The cause is {stage}: {remedies[stage]}"
        )


_RECENT_SECONDS = 5.0


class Stats:
    """The trainer's thread counts. The membership's thread only reads, through `report`."""

    def __init__(self) -> None:
        self.batches = 0
        self.samples = 0
        self.skipped = 0
        self.waited = 0.0
        self.bytes = 0
        self._traffic = dict.fromkeys(("requests", "fetched", "used"), 0)
        self._store: tuple[worker_pb2.Description, Order] | None = None
        self.stages = dict.fromkeys(STAGES, 0.0)
        # All of the training so far, and as it stood when the last epoch ended.
        self._window = self._at_epoch_end = TimingWindow()
        self._last_batch: float | None = None
        self._waiting_since: float | None = None
        self._steps_by_worker: collections.Counter[str] = collections.Counter()
        self._transports: dict[str, str] = {}
        self._started = time.monotonic()
        # For a Stream: gives what it has had of each part.
        self.parts: Callable[[], Mapping[str, Mapping[str, Any]]] = dict
        # The time, samples, wait and window at recent reports.
        self._recent = collections.deque([(self._started, 0, 0.0, self._window)], maxlen=64)

    def advise_for(self, data: worker_pb2.Description, order: Order) -> None:
        self._store = (data, order) if data.is_remote else None

    @property
    def _remedies(self) -> Mapping[str, str]:
        if self._store is None:
            return _REMEDIES
        waste = (self._traffic["fetched"] - _AHEAD_BYTES) / max(self._traffic["used"], 1)
        return _REMEDIES | {"storage": _remedy_for_store(*self._store, waste)}

    def begin_wait(self) -> None:
        self._waiting_since = time.monotonic()

    def end_wait(self) -> None:
        now = time.monotonic()
        (waited, window), self._waiting_since = self._as_of(now), None
        self.waited, self._window, self._last_batch = waited, window, now

    def count_unserved(self, seconds: float) -> None:
        if self.batches:
            self._window = self._window._replace(unserved=self._window.unserved + seconds)

    def _as_of(self, now: float) -> tuple[float, TimingWindow]:
        """The wait and the window, with any wait that is still going on."""
        waited, window, began = self.waited, self._window, self._waiting_since
        if began is None:
            return waited, window
        # The first batch has nothing to overlap with, and between epochs a trainer does other work.
        if self.batches:
            elapsed = window.elapsed + now - (self._last_batch or began)
            window = window._replace(elapsed=elapsed, waited=window.waited + now - began)
        return waited + now - began, window

    def end_epoch(self) -> str | None:
        """The verdict on it, if the trainer was starved."""
        before, self._at_epoch_end, self._last_batch = self._at_epoch_end, self._window, None
        return self._window.since(before).verdict(self._remedies)

    def count_response(self, response: worker_pb2.BatchResponse, round_trip: float) -> None:
        timing, stages = response.timing, self.stages
        self.bytes += response.size
        if response.HasField("traffic"):
            for name in self._traffic:
                self._traffic[name] += getattr(response.traffic, name)
        stages["storage"] += timing.read
        stages["decode"] += timing.decode
        stages["augment"] += timing.augment
        stages["transport"] += (own := delays_of(timing, round_trip))[-1]
        if self.batches:  # The first request also starts whatever the workers start lazily.
            delays = map(operator.add, self._window.delays, own)
            self._window = self._window._replace(delays=tuple(delays))

    def count_steps(self, worker: str, transport: str, count: int) -> None:
        self._steps_by_worker[worker] += count
        self._transports[worker] = transport

    def as_dict(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "samples": self.samples,
            "skipped": self.skipped,
            "bytes": self.bytes,
            "fetched_bytes": self._traffic["fetched"],
            "used_bytes": self._traffic["used"],
            "store_requests": self._traffic["requests"],
            "elapsed_seconds": time.monotonic() - self._started,
            "waited_seconds": self.waited,
            "stage_seconds": dict(self.stages),
            "waiting_share": self._window.waiting_share,
            "bottleneck": self._window.bottleneck,
            "verdict": self._window.verdict(self._remedies),
            "workers": {
                name: {"steps": steps, "transport": self._transports[name]}
                for name, steps in self._steps_by_worker.items()
            },
            "parts": self.parts(),
        }

    def report(self, cursor: Cursor) -> coordinator_pb2.Progress:
        now = time.monotonic()
        while len(self._recent) > 1 and now - self._recent[0][0] > _RECENT_SECONDS:
            self._recent.popleft()
        then, samples, waited, window = self._recent[0]
        waited_now, window_now = self._as_of(now)
        self._recent.append((now, self.samples, waited_now, window_now))
        seconds = max(now - then, 1e-3)
        progress = coordinator_pb2.Progress(
            samples=self.samples,
            skipped=self.skipped,
            waited_seconds=waited_now,
            samples_per_second=(self.samples - samples) / seconds,
            waiting_share=max(0.0, min(1.0, (waited_now - waited) / seconds)),
            steps_by_worker=dict(self._steps_by_worker),
            bottleneck=window_now.since(window).bottleneck or "",
        )
        for name, counts in itertools.islice(self.parts().items(), limits.REPORTED_PARTS):
            progress.parts.add(name=name, **counts)
        place = progress.next
        place.epoch, place.position, place.step = cursor.epoch, cursor.position, cursor.step
        return progress
