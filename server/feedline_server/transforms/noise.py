"""The noise that fills an erased rectangle. Every backend takes it from one table, by one hash."""

from __future__ import annotations

from functools import cache
from statistics import NormalDist

import numpy as np

from feedline.fields import Array
from feedline_server.draws import GOLDEN, mix

# Each value is one of 2**NOISE_BITS, all equally likely.
NOISE_BITS = 12
NOISE_VALUES = 1 << NOISE_BITS
SHARES = (np.arange(NOISE_VALUES) + 0.5) / NOISE_VALUES


@cache
def normal_values() -> Array:
    """The standard normal distribution's quantiles."""
    return np.array(list(map(NormalDist().inv_cdf, SHARES.tolist())), np.float32)


def noise_like(values: Array, seed: np.int64) -> Array:
    """Normal for floats, and uniform over the type's range for whole numbers."""
    words = mix(seed.astype(np.uint64) + np.arange(values.size, dtype=np.uint64) * GOLDEN)
    picks = (words % np.uint64(NOISE_VALUES)).astype(np.intp).reshape(values.shape)
    if values.dtype.kind == "f":
        return normal_values()[picks]
    limits = np.iinfo(values.dtype)
    whole: Array = np.floor(limits.min + SHARES[picks] * (limits.max + 1 - limits.min))
    return whole
