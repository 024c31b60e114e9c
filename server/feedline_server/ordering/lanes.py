"""The order by blocks: each lane has whole blocks of its own, and mixes a window of them.

The shuffled blocks lie end to end, and are cut into equal lanes. Position p is in lane
`p % lanes`. So with a lane for each rank no two ranks read one block, but for those at the cuts.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from feedline.fields import Array, offsets_of
from feedline.v1.worker_pb2 import Order
from feedline_server.draws import key_of, mix
from feedline_server.ordering.order import permute, unpermute

# What a format's blocks are cut to, where it has none of its own.
BLOCK_BYTES = 2 << 20
# A window has as many blocks as take this much, within the two counts.
_WINDOW_BYTES, _FEWEST, _MOST = 256 << 20, 4, 128
# Past this, the first window has two blocks and not four. Each after it has twice as many.
_FIRST_WINDOW_BYTES = 128 << 20
# Past this many, neighbours are joined.
_MOST_BLOCKS = 1 << 18


def spread(count: int, key: np.uint64) -> Array:
    """A random order of `range(count)` in which any stretch covers the whole range evenly.

    So a window holds every class of data that is stored by class. It is the van der Corput
    sequence, with Owen's scrambling.
    """
    bits = max(count - 1, 1).bit_length()
    places = (np.arange(count) * (1 << bits) // count).astype(np.uint64)
    ranks = np.zeros(count, np.uint64)
    for level in range(bits):
        rest = np.uint64(bits - level)
        flips = mix(key ^ mix(places >> rest | np.uint64(1 << level)))
        ranks |= ((places >> rest - np.uint64(1) ^ flips) & np.uint64(1)) << np.uint64(level)
    return np.argsort(ranks)


class Lanes:
    """`starts` has the first id of each block and then the size. They take `size` bytes."""

    def __init__(self, order: Order, starts: Array, size: int) -> None:
        self._order, self._size = order, int(starts[-1])
        self.count = order.contiguous_shards or order.lanes
        starts = np.union1d(starts[:: math.ceil(len(starts) / _MOST_BLOCKS)], [self._size])
        each, longer = divmod(self._size, self.count)
        lanes = np.arange(self.count + 1)
        self._firsts = lanes * each + np.minimum(lanes, longer)
        # Where each window begins, in every lane.
        self.windows = _windows(each, self._size / (len(starts) - 1), size / (len(starts) - 1))
        self._starts = np.union1d(starts, self._firsts) if order.contiguous_shards else starts
        self._blocks = functools.lru_cache(2)(self._deal)

    def ids_at(self, epoch: int, positions: Array) -> Array:
        index, lanes = np.divmod(positions % self._size, self.count)
        index = self._in_windows(permute, epoch, lanes, index)
        firsts, offsets = self._blocks(epoch)
        blocks = np.searchsorted(offsets, places := self._firsts[lanes] + index, "right") - 1
        ids: Array = firsts[blocks] + places - offsets[blocks]
        return ids

    def positions_of(self, epoch: int, ids: Array) -> Array:
        firsts, offsets = self._blocks(epoch)
        blocks = (order := np.argsort(firsts))[np.searchsorted(firsts[order], ids, "right") - 1]
        places = offsets[blocks] + ids - firsts[blocks]
        lanes = np.searchsorted(self._firsts, places, "right") - 1
        index = self._in_windows(unpermute, epoch, lanes, places - self._firsts[lanes])
        positions: Array = index * self.count + lanes
        return positions

    def _in_windows(
        self, shuffle: Callable[..., Array], epoch: int, lanes: Array, index: Array
    ) -> Array:
        if not self._order.shuffle:
            return index
        windows = np.searchsorted(self.windows, index, "right") - 1
        starts, sizes = self.windows[windows], np.diff(self._firsts)[lanes]
        stops = np.minimum(np.append(self.windows[1:], self._size)[windows], sizes)
        key = key_of(b"windows", self._order.seed, epoch)
        keys = mix(mix(key ^ lanes.astype(np.uint64)) ^ windows.astype(np.uint64))
        shuffled: Array = starts + shuffle(index - starts, stops - starts, keys)
        return shuffled

    def _deal(self, epoch: int) -> tuple[Array, Array]:
        """Each block's first id and its first place, in the epoch's order."""
        order, numbers = self._order, np.arange(len(self._starts) - 1)
        if order.shuffle:
            numbers = spread(len(numbers), key_of(b"blocks", order.seed, epoch))
        if order.contiguous_shards:
            lanes = np.searchsorted(self._firsts, self._starts[numbers], "right")
            numbers = numbers[np.argsort(lanes, kind="stable")]
        return self._starts[numbers], offsets_of(np.diff(self._starts)[numbers])


def _windows(length: int, samples: float, size: float) -> Array:
    """For a lane of this length, whose blocks have this many samples and bytes on average.

    The first are short, so that a job starts soon. The last is never short, as a model remembers
    its last steps best.
    """
    most = min(max(_WINDOW_BYTES // max(size, 1), _FEWEST), _MOST)
    blocks, starts = _FEWEST if _FEWEST * size <= _FIRST_WINDOW_BYTES else 2, [0]
    while blocks < most and length - starts[-1] >= 3 * blocks * samples:
        starts.append(starts[-1] + math.ceil(blocks * samples))
        blocks *= 2
    rest = length - starts[-1]
    count = max(1, round(rest / (most * samples)))
    return np.append(starts[:-1], starts[-1] + np.arange(count) * (rest // count)).astype(np.int64)
