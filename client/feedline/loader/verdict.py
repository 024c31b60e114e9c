"""Why a trainer waits, and what to change."""

from __future__ import annotations

from typing import NamedTuple

from feedline.v1.worker_pb2 import Timing

STAGES = ("storage", "decode", "augment", "transport")
# A trainer that waits less than either is not starved.
_LEAST_SHARE, _LEAST_SECONDS = 0.05, 0.5
_REMEDIES = {
    "storage": "put the data on a faster disk, pack small files with `feedline pack`, or for "
    "object storage set shuffle_block= and --disk-cache-bytes",
    "decode": "add workers or cores, run `feedline index`, set --cache-bytes, or store smaller "
    "images; a Dataset's own code counts here",
    "augment": "add workers or cores, resize before the other ops, or speed up Map functions",
    "transport": "run a worker on the trainer's host, for shared memory, or send uint8 and "
    "normalize on the GPU",
}


def delays_of(timing: Timing, round_trip: float) -> tuple[float, ...]:
    """Each stage's part of one Ask's round trip.

    Only so many Asks are in work at once, and they queue at the slowest stage. The wait for a
    thread goes to decoding and augmenting, as they share the threads' time.
    """
    working = timing.decode + timing.augment
    after_reading = max(timing.elapsed - timing.read, 0.0)
    decode = after_reading * timing.decode / working if working else 0.0
    return timing.read, decode, after_reading - decode, max(round_trip - timing.elapsed, 0.0)


class Spell(NamedTuple):
    """Seconds of a stretch of training. The wait for the very first batch is left out."""

    elapsed: float = 0.0
    waited: float = 0.0
    delays: tuple[float, ...] = (0.0,) * len(STAGES)

    def since(self, earlier: Spell) -> Spell:
        delays = tuple(a - b for a, b in zip(self.delays, earlier.delays, strict=True))
        return Spell(self.elapsed - earlier.elapsed, self.waited - earlier.waited, delays)

    @property
    def waiting_share(self) -> float:
        return min(self.waited / self.elapsed, 1.0) if self.elapsed else 0.0

    @property
    def bottleneck(self) -> str | None:
        """None unless the trainer was starved."""
        if self.waited < _LEAST_SECONDS or self.waiting_share < _LEAST_SHARE:
            return None
        return STAGES[self.delays.index(max(self.delays))] if any(self.delays) else None

    @property
    def verdict(self) -> str | None:
        if (stage := self.bottleneck) is None:
            return None
        return (
            f"the trainer waited {self.waited:.1f} s of {self.elapsed:.1f} s "
            f"({self.waiting_share:.0%}) for data. The cause is {stage}: {_REMEDIES[stage]}"
        )
