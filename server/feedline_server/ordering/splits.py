"""Which samples belong to each part of a split.

Checkpoints and held-out sets depend on these exact values: they must never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.draws import key_of, mix
from feedline_server.ordering.order import permute

_AT_ONCE = 1 << 20


def ids_of_part(
    counts: Array, members: Array | None, fractions: Sequence[float], part: int, seed: int
) -> Array:
    """In ascending order. `members` has the ids, group after group. None: they are in order."""
    starts, shares = offsets_of(counts), _shares(counts, fractions)
    low = shares[:, :part].sum(axis=1)
    high = low + shares[:, part]
    chosen = []
    for first in range(0, starts[-1], _AT_ONCE):
        places = np.arange(first, min(first + _AT_ONCE, starts[-1]))
        groups = np.searchsorted(starts, places, "right") - 1
        keys = mix(key_of(b"split", seed) ^ mix(groups.astype(np.uint64)))
        ranks = permute(places - starts[groups], counts[groups], keys)
        chosen.append(places[(low[groups] <= ranks) & (ranks < high[groups])])
    ids = np.concatenate(chosen)
    return ids if members is None else np.sort(members[ids])


def _shares(counts: Array, fractions: Sequence[float]) -> Array:
    """How many of each group go to each part. Each is within 1 of its fraction.

    What is left of a group after rounding down goes to the parts that are furthest behind, so
    their totals stay right too.
    """
    exact = [Fraction(each).limit_denominator(10**9) for each in fractions]
    scale = 1 << 60
    weights = [int(each * scale / sum(exact)) + 1 for each in exact]
    shares, owed = np.empty((len(counts), len(weights)), np.int64), [0] * len(weights)
    for group, count in enumerate(counts.tolist()):
        whole, rests = zip(*(divmod(count * each, scale) for each in weights), strict=True)
        owed = [before + rest for before, rest in zip(owed, rests, strict=True)]
        # A part whose share is a whole number gets no more.
        neediest = sorted(range(len(owed)), key=lambda part: (rests[part] <= count, -owed[part]))
        shares[group] = whole
        for part in neediest[: count - sum(whole)]:
            shares[group, part] += 1
            owed[part] -= scale
    return shares
