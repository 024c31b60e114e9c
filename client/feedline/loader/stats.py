"""Where a Loader's time went."""

from __future__ import annotations

import collections
import operator
import time
from typing import Any

from feedline.loader.cursor import Cursor
from feedline.loader.verdict import STAGES, TimingWindow, delays_of
from feedline.v1 import coordinator_pb2, worker_pb2

_RECENT_SECONDS = 5.0


class Stats:
    """The trainer's thread counts. The membership's thread only reads, through `report`."""

    def __init__(self) -> None:
        self.batches = 0
        self.samples = 0
        self.skipped = 0
        self.waited = 0.0
        self.bytes = 0
        self.stages = dict.fromkeys(STAGES, 0.0)
        # All of the training so far, and as it stood when the last epoch ended.
        self._window = self._at_epoch_end = TimingWindow()
        self._last_batch: float | None = None
        self._waiting_since: float | None = None
        self._steps_by_worker: collections.Counter[str] = collections.Counter()
        self._transports: dict[str, str] = {}
        self._started = time.monotonic()
        # The time, samples, wait and window at recent reports.
        self._recent = collections.deque([(self._started, 0, 0.0, self._window)], maxlen=64)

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
        return self._window.since(before).verdict

    def count_response(self, response: worker_pb2.BatchResponse, round_trip: float) -> None:
        timing, stages = response.timing, self.stages
        self.bytes += response.size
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
            "elapsed_seconds": time.monotonic() - self._started,
            "waited_seconds": self.waited,
            "stage_seconds": dict(self.stages),
            "waiting_share": self._window.waiting_share,
            "bottleneck": self._window.bottleneck,
            "verdict": self._window.verdict,
            "workers": {
                name: {"steps": steps, "transport": self._transports[name]}
                for name, steps in self._steps_by_worker.items()
            },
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
        place = progress.next
        place.epoch, place.position, place.step = cursor.epoch, cursor.position, cursor.step
        return progress
