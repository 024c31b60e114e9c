"""Randomness as a function of coordinates. Checkpoints depend on these exact values."""

from __future__ import annotations

import hashlib
import struct
from typing import TypeVar

import numpy as np

from feedline.fields import Array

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
