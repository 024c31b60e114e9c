"""Gives each sample a home among some workers, so that their caches hold different samples."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.draws import key_of, mix


def homes_of(ids: Array, names: Sequence[str]) -> Array:
    """By rendezvous hashing: a worker that comes or goes moves no sample between two others."""
    words = mix(ids.astype(np.uint64))
    homes, best = np.zeros(len(ids), np.int64), np.zeros(len(ids), np.uint64)
    for index, name in enumerate(names):
        scores = mix(words ^ key_of(b"home", zlib.crc32(name.encode())))
        homes[scores > best] = index
        np.maximum(best, scores, out=best)
    return homes
