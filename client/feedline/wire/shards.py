"""A shard is the positions with one value of `position % num_shards`."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import ArrayLike

from feedline.fields import Array


def shard_size(size: int, num_shards: int, shard: int) -> int:
    return size // num_shards + (shard < size % num_shards)


def count_before(bounds: ArrayLike, shards: ArrayLike, num_shards: int) -> Array:
    """How many positions of these sorted shards lie before each bound."""
    owned = np.asarray(shards, np.int64)
    rounds, rest = np.divmod(np.asarray(bounds, np.int64), num_shards)
    counts: Array = rounds * len(owned) + np.searchsorted(owned, rest)
    return counts


def positions_in(bounds: Sequence[int], shards: Sequence[int], num_shards: int) -> Array:
    """The shards' positions from the first bound up to the last, ascending."""
    owned = np.array(shards, np.int64)
    first, stop = count_before([bounds[0], bounds[-1]], owned, num_shards)
    rounds, index = np.divmod(np.arange(first, stop), max(len(owned), 1))
    positions: Array = rounds * num_shards + owned[index]
    return positions


def largest_batch(shards: Collection[int], num_shards: int, global_batch_size: int) -> int:
    """The most that these shards hold of one step, wherever it begins."""
    owned = np.array(sorted(shards), np.int64)
    # The fullest step begins on one of the shards.
    within = count_before(owned + global_batch_size, owned, num_shards) - np.arange(len(owned))
    return int(within.max(initial=0))


def in_blocks(positions: Array, bounds: Sequence[int], num_shards: int) -> Array:
    """Rearranges each step, so that a shard's positions stand for consecutive ones."""
    edges = np.array(bounds, np.int64)
    steps, shards = np.searchsorted(edges, positions, "right") - 1, positions % num_shards
    starts, stops = edges[steps], edges[steps + 1]

    def of_earlier_shards(before: Array) -> Array:
        counts: Array = before // num_shards * shards + np.minimum(before % num_shards, shards)
        return counts

    first = starts + of_earlier_shards(stops) - of_earlier_shards(starts)
    places: Array = first + (positions - starts) // num_shards
    return places
