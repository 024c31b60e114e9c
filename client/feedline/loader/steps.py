"""How an epoch's positions are cut into steps. Pure arithmetic, in constant time and space."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Steps:
    """The steps that cover the positions from `origin` to `size`, numbered from `first`."""

    size: int
    global_batch_size: int
    world_size: int
    last_batch: str
    origin: int = 0
    first: int = 0

    @cached_property
    def stop(self) -> int:
        """One past the last step's number."""
        full, remainder = divmod(self.size - self.origin, self.global_batch_size)
        return self.first + full + (remainder > 0 and self.last_batch != "drop")

    @cached_property
    def _evened(self) -> int:
        """How many last steps share their samples, so that each has one for every rank."""
        count = self.stop - self.first
        missing = self.world_size - (self.size - self.origin) % self.global_batch_size
        if self.last_batch != "partial" or count < 2 or not 0 < missing < self.world_size:
            return 0
        if self.size - self.origin < self.world_size * count:
            return 2
        # More than two only if a step has under two samples for each rank.
        return 1 + -(-missing // (self.global_batch_size - self.world_size))

    def gives_empty_batches(self, world_size: int) -> bool:
        # No step is shorter than the last.
        last = self.stop - 1
        return last >= self.first and self.start_of(last + 1) - self.start_of(last) < world_size

    def start_of(self, step: int) -> int:
        """A step's first position; for `stop`, the end of the last. Padding lies past `size`."""
        even_from = self.stop - self._evened
        start = self.origin + (min(step, even_from) - self.first) * self.global_batch_size
        if step > even_from:
            each, larger = divmod(self.size - start, self._evened)
            start += (step - even_from) * each + min(step - even_from, larger)
        return min(start, self.size) if self.last_batch == "partial" else start
