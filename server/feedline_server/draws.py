"""Randomness as a function of coordinates. Checkpoints depend on these exact values."""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from feedline.fields import Array, indices_in_runs

_Words = TypeVar("_Words", np.uint64, Array)
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def key_of(purpose: bytes, *coordinates: int) -> np.uint64:
    """Hashes the coordinates as separate inputs, so that no two combinations share a stream."""
    packed = struct.pack(f"<{len(coordinates)}Q", *coordinates)
    digest = hashlib.blake2b(packed, digest_size=8, person=purpose).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def mix(words: _Words) -> _Words:
    """SplitMix64's finalizer: a one-to-one map in which each bit affects all."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Draws:
    """A sample's numbers depend on the seed, the epoch, its id and the op's place alone."""

    seed: int
    epoch: int
    ids: Array
    place: tuple[int, ...] = ()

    def at(self, *place: int) -> Draws:
        return Draws(self.seed, self.epoch, self.ids, (*self.place, *place))

    def of_items(self, counts: Array) -> Draws:
        """For lists with these many items. An item's depend on its place in its list too."""
        places = indices_in_runs(np.ones_like(counts), counts).astype(np.uint64)
        ids = mix(mix(self.ids.repeat(counts).astype(np.uint64)) + places * GOLDEN)
        return Draws(self.seed, self.epoch, ids, self.place)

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


def window_starts(spare: Array, uniform: Array | None) -> Array:
    """`spare` is how much is left out, by field and sample. With no draws it takes the middle.

    The window lies within the shortest field, so the fields stay aligned from their starts.
    """
    least = spare.min(axis=0).clip(0)
    starts: Array = least // 2 if uniform is None else below(uniform, least + 1)
    return starts
