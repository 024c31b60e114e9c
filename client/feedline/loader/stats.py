"""Where a Loader's time went."""

from __future__ import annotations

import collections
import time
from typing import Any

from feedline.loader.cursor import Cursor
from feedline.loader.link import Link
from feedline.v1 import coordinator_pb2, worker_pb2

_RECENT_SECONDS = 5.0


class Stats:
    """The trainer's thread counts. The membership's thread only reads, through `progress`."""

    def __init__(self) -> None:
        self.cursor: Cursor | None = None
        self.batches = 0
        self.samples = 0
        self.skipped = 0
        self.waited = 0.0
        self.bytes = 0
        self.stages = dict.fromkeys(("storage", "decode", "augment", "transport"), 0.0)
        self._steps_by_worker: collections.Counter[str] = collections.Counter()
        self._transports: dict[str, str] = {}
        self._started = time.monotonic()
        # The time, samples and wait at recent reports.
        self._recent = collections.deque([(self._started, 0, 0.0)], maxlen=64)

    def count_answer(self, answer: worker_pb2.Answer, round_trip: float) -> float:
        """Returns the seconds of work in it."""
        timing, stages = answer.timing, self.stages
        self.bytes += answer.size
        stages["storage"] += timing.read
        stages["decode"] += timing.decode
        stages["augment"] += timing.augment
        stages["transport"] += max(0.0, round_trip - timing.elapsed)
        return timing.read + timing.decode + timing.augment

    def count_steps(self, link: Link, count: int) -> None:
        self._steps_by_worker[link.worker.name] += count
        self._transports[link.worker.name] = link.transport

    def as_dict(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "samples": self.samples,
            "skipped": self.skipped,
            "bytes": self.bytes,
            "elapsed_seconds": time.monotonic() - self._started,
            "waited_seconds": self.waited,
            "stage_seconds": dict(self.stages),
            "workers": {
                name: {"steps": steps, "transport": self._transports[name]}
                for name, steps in self._steps_by_worker.items()
            },
        }

    def progress(self) -> coordinator_pb2.Progress:
        now, cursor = time.monotonic(), self.cursor
        while len(self._recent) > 1 and now - self._recent[0][0] > _RECENT_SECONDS:
            self._recent.popleft()
        then, samples, waited = self._recent[0]
        self._recent.append((now, self.samples, self.waited))
        seconds = max(now - then, 1e-3)
        progress = coordinator_pb2.Progress(
            samples=self.samples,
            skipped=self.skipped,
            waited_seconds=self.waited,
            samples_per_second=(self.samples - samples) / seconds,
            waiting_share=min(1.0, (self.waited - waited) / seconds),
            steps_by_worker=dict(self._steps_by_worker),
        )
        if cursor is not None:
            place = progress.next
            place.epoch, place.position, place.step = cursor.epoch, cursor.position, cursor.step
        return progress
