"""Which sample of which source each id of a mixture stands for in an epoch.

It is arithmetic, whose cost depends on neither the sizes nor the epoch. Each source is an endless
run of passes, and each epoch takes the next stretch of that run.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.draws import key_of, mix
from feedline_server.jit.compiled import compiled, lean, signed
from feedline_server.ordering.order import permute

# A share that is not a whole number is rounded up in some of each this many epochs.
_PERIOD_BITS = 12
_PERIOD = 1 << _PERIOD_BITS
# For each epoch of a period, the part of a sample that rounding adds. Any run is spread evenly.
_NUDGES = np.array([int(f"{n:0{_PERIOD_BITS}b}"[::-1], 2) ^ _PERIOD // 2 for n in range(_PERIOD)])
# A source is cut into strata, from each of which an epoch takes about this many samples. So an
# epoch covers a source that is sorted by class evenly, and ids that are near are stored near.
_PER_STRATUM = 32


class Drawn(NamedTuple):
    """For each id: its source, the number of the pass over that, and its id there."""

    sources: Array
    passes: Array
    ids: Array


class Mixture:
    def __init__(self, sizes: Sequence[int], weights: Sequence[float], size: int) -> None:
        sums = [Fraction(), *itertools.accumulate(map(Fraction, weights))]
        # Where each source's share of an epoch begins. These are Python's integers, as an epoch's
        # number times a size may overflow NumPy's.
        bounds = [int(size * _PERIOD * each / sums[-1] + Fraction(1, 2)) for each in sums]
        self._bounds = np.array(bounds, object)
        self._sizes = np.array(sizes, np.int64)
        shares = (np.diff(self._bounds) // _PERIOD).astype(np.int64)
        self._strata = np.maximum(np.minimum(self._sizes, shares) // _PER_STRATUM, 1)
        # All that decides the draws, but for the sources' sizes.
        self.identity = repr(bounds).encode()
        self._plan = functools.lru_cache(8)(self._plan_epoch)

    def draw(self, ids: Array, epoch: int) -> Drawn:
        starts, first_passes, used = self._plan(epoch)
        found = np.empty((5, len(ids)), np.int64)
        _locate(np.array(ids, np.int64), starts, used, self._sizes, self._strata, found)
        sources, passes, firsts, lengths, ranks = found
        passes += first_passes[sources]
        keys = mix(mix(key_of(b"mixture") ^ sources.astype(np.uint64)) ^ passes.astype(np.uint64))
        within = permute(ranks, lengths, mix(keys ^ firsts.astype(np.uint64)))
        return Drawn(sources, passes, firsts + within)

    def _plan_epoch(self, epoch: int) -> tuple[Array, Array, Array]:
        """The offsets of the sources' counts, and each one's pass and how much of that is used."""
        before, after = self._taken_before(epoch), self._taken_before(epoch + 1)
        sizes = self._sizes.astype(object)
        counts, passes, used = after - before, before // sizes % (1 << 62), before % sizes
        return offsets_of(counts.astype(np.int64)), passes.astype(np.int64), used.astype(np.int64)

    def _taken_before(self, epoch: int) -> Array:
        periods, rest = divmod(epoch, _PERIOD)
        whole, parts = self._bounds // _PERIOD, self._bounds % _PERIOD
        short = np.searchsorted(np.sort(_NUDGES[:rest]), _PERIOD - parts.astype(np.int64))
        taken: Array = np.diff(epoch * whole + periods * parts + (rest - short).astype(object))
        return taken


@compiled
def _locate(
    ids: Array, starts: Array, used: Array, sizes: Array, strata: Array, found: Array
) -> None:
    """Finds each id's source and pass, its stratum's start and length, and its rank in that."""
    for row, place in enumerate(ids):
        # Two halves of the sources take turns by their counts, and so on within each half.
        source, stop = 0, len(sizes)
        while stop - source > 1:
            middle = (source + stop) // 2
            left, total = starts[middle] - starts[source], starts[stop] - starts[source]
            on_right = _scaled(place, total - left, total)
            if _scaled(place + 1, total - left, total) > on_right:
                source, place = middle, on_right
            else:
                stop, place = middle, place - on_right
        size, count = sizes[source], strata[source]
        passes, place = divmod(used[source] + place, size)
        # The epoch has the draws of this pass from `low` up to `high`.
        low = 0 if passes else used[source]
        high = min(size, used[source] + starts[source + 1] - starts[source] - passes * size)
        found[0, row], found[1, row] = source, passes
        if high - low == size:  # A whole pass is in the source's own order.
            found[2, row], found[3, row], found[4, row] = place, 1, 0
            continue
        # Draws go to the strata in turn, and the epoch lists its own by stratum.
        stratum, stop = 0, count
        while stop - stratum > 1:
            middle = (stratum + stop) // 2
            if _dealt(high, middle, count) - _dealt(low, middle, count) <= place - low:
                stratum = middle
            else:
                stop = middle
        earlier = _dealt(high, stratum, count) - _dealt(low, stratum, count)
        found[2, row] = _dealt(size, stratum, count)
        found[3, row] = size // count + (stratum < size % count)
        found[4, row] = low // count + (stratum < low % count) + place - low - earlier


@lean
def _dealt(draws: int, strata: int, count: int) -> int:
    """How many of a pass's first draws go to its first strata, out of `count`."""
    return draws // count * strata + min(draws % count, strata)


@lean
def _scaled(value: int, times: int, over: int) -> int:
    """`value * times // over`. The products may wrap around, but their difference is small."""
    guess = signed(float(value) * times / over)
    excess = np.uint64(value) * np.uint64(times) - np.uint64(guess) * np.uint64(over)
    return guess + signed(excess) // over
