"""Why a trainer waits, and what to change."""

from __future__ import annotations

from typing import NamedTuple

from feedline.v1.worker_pb2 import Timing

STAGES = ("storage", "decode", "augment", "transport")
# A trainer that waits less than either is not starved.
_LEAST_SHARE, _LEAST_SECONDS = 0.05, 0.5
_REMEDIES = {
    "outage": "no worker was in reach; see the workers' logs, or run a second",
    "storage": "use a faster disk or more workers, pack small files with `feedline pack`, or for "
    "object storage set shuffle_block= and --disk-cache-bytes",
    "decode": "add workers or cores. For images, run `feedline index`, set --cache-bytes, or store "
    "smaller ones, and for video, store more key frames; a Dataset's own code counts here",
    "augment": "add workers or cores, resize before the other ops, or speed up Map functions",
    "transport": "run a worker on the trainer's host, for shared memory, or send uint8 and "
    "normalize on the GPU",
}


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

    @property
    def verdict(self) -> str | None:
        if (stage := self.bottleneck) is None:
            return None
        return (
            f"the trainer waited {self.waited:.1f} s of {self.elapsed:.1f} s "
            f"({self.waiting_share:.0%}) for data. The cause is {stage}: {_REMEDIES[stage]}"
        )
