"""The random numbers of one op, for each sample of a batch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from feedline.fields import Array
from feedline_server.plan.keys import GOLDEN, key_of, mix


@dataclass(frozen=True)
class Draws:
    """A sample's numbers depend on the seed, the epoch, its id and the op's place alone."""

    seed: int
    epoch: int
    ids: Array
    place: tuple[int, ...] = ()

    def at(self, *place: int) -> Draws:
        return Draws(self.seed, self.epoch, self.ids, (*self.place, *place))

    def words(self, count: int) -> Array:
        """Shape `(samples, count)`, of 64 random bits each."""
        key = key_of(b"augment", self.seed, self.epoch, *self.place)
        streams = mix(key ^ mix(self.ids.astype(np.uint64)))
        counters: Array = streams[:, None] + np.arange(1, count + 1, dtype=np.uint64) * GOLDEN
        return mix(counters)

    def uniform(self, count: int) -> Array:
        """Shape `(samples, count)`, from 0 up to 1."""
        return (self.words(count) >> np.uint64(11)) * 2.0**-53


def below(uniform: Array, stop: Array | int) -> Array:
    """Whole numbers from 0 up to `stop`."""
    return (uniform * stop).astype(np.int64)
