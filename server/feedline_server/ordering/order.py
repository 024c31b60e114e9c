"""An epoch's permutation of the sample ids, computed on demand and never stored.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from feedline.fields import Array
from feedline.v1.worker_pb2 import Order
from feedline_server.draws import GOLDEN, key_of, mix
from feedline_server.jit.compiled import compiled, inlined, inner

# An even number, so that the halves end where they began.
_ROUNDS = 8
_ONE, _AT_ONCE = np.uint64(1), 512
BLOCKS_MIXED = 16
# Narrower halves leave a small data set's orders measurably uneven.
_FEWEST_HALF_BITS = 4
_mix = inlined(mix)


def ids_at(order: Order, epoch: int, size: int, positions: Array) -> Array:
    """The sample at each position. Positions past the end, which pad a step, wrap around."""
    runs = order.contiguous_shards or 1
    index, run = np.divmod(positions % size, runs)
    each, longer = divmod(size, runs)
    if order.shuffle:
        key = key_of(b"order", order.seed, epoch)
        sizes, keys = each + (run < longer), key ^ mix(run.astype(np.uint64))
        block = min(order.shuffle_block, size)
        index = _by_blocks(index, sizes, keys, block) if block else permute(index, sizes, keys)
    ids: Array = run * each + np.minimum(run, longer) + index
    return ids


def positions_of(order: Order, epoch: int, size: int, ids: Array) -> Array:
    """The inverse of `ids_at`, for an order with no contiguous shards and no `shuffle_block`."""
    keys = key_of(b"order", order.seed, epoch) ^ mix(np.zeros(len(ids), np.uint64))
    return unpermute(ids, np.full(len(ids), size), keys) if order.shuffle else ids


def _by_blocks(indices: Array, sizes: Array, keys: Array, block: int) -> Array:
    """Shuffles whole blocks, and then the samples of each few blocks that follow one another."""
    window = block * BLOCKS_MIXED
    number, within = np.divmod(indices, window)
    lengths = np.minimum(window, sizes - number * window)
    mixed = number * window + permute(
        within, lengths, mix(keys ^ mix((number + 1).astype(np.uint64)))
    )
    blocks, within = np.divmod(mixed, block)
    whole = blocks < sizes // block
    blocks[whole] = permute(blocks[whole], (sizes // block)[whole], keys[whole])
    # The short last block stays last. Turning all the ids moves it, so "drop" favours none.
    turn = (mix(~keys) % sizes.astype(np.uint64)).astype(np.int64)
    turned: Array = (blocks * block + within + turn) % sizes
    return turned


def permute(indices: Array, sizes: Array, keys: Array) -> Array:
    """Maps each index through the permutation of `range(size)` that its key selects."""
    return _feistel(indices, sizes, keys, False)


def shuffled(indices: Array, size: int, key: np.uint64) -> Array:
    """Through one permutation."""
    return permute(indices, np.full(len(indices), size), np.full(len(indices), key))


def unpermute(values: Array, sizes: Array, keys: Array) -> Array:
    """The index that `permute` maps to each value."""
    return _feistel(values, sizes, keys, True)


@compiled
def _feistel(indices: Array, sizes: Array, keys: Array, is_inverse: bool) -> Array:
    permuted = np.empty(len(indices), np.int64)
    for first in range(0, len(indices), _AT_ONCE):
        own = slice(first, first + _AT_ONCE)
        _permute_some(indices[own], sizes[own], keys[own], is_inverse, permuted[own])
    return permuted


@inner
def _permute_some(indices: Array, sizes: Array, keys: Array, is_inverse: bool, out: Array) -> None:
    """A Feistel network permutes a power of four, so a value goes through it until it is in range.

    The rounds are the outer loop, so that many values are mixed at once.
    """
    count = len(indices)
    rows, state = np.empty(count, np.int64), np.empty((4, count), np.uint64)
    left, right, own_keys, shifts = state[0], state[1], state[2], state[3]
    for row in range(count):
        half_bits = _FEWEST_HALF_BITS
        while 1 << (2 * half_bits) < sizes[row]:
            half_bits += 1
        rows[row], own_keys[row], shifts[row] = row, keys[row], half_bits
        value = np.uint64(indices[row])
        left[row], right[row] = value >> shifts[row], value & (_ONE << shifts[row]) - _ONE
    while count:
        for number in range(_ROUNDS):
            changed, other = (left, right) if (number + is_inverse) % 2 == 0 else (right, left)
            step = GOLDEN * np.uint64(_ROUNDS - number if is_inverse else number + 1)
            for n in range(count):
                changed[n] ^= _mix(_mix(own_keys[n] + step) ^ other[n]) & (_ONE << shifts[n]) - _ONE
        pending = 0
        for n in range(count):
            row, value = rows[n], left[n] << shifts[n] | right[n]
            out[row] = value
            rows[pending], own_keys[pending], shifts[pending] = row, own_keys[n], shifts[n]
            left[pending], right[pending] = left[n], right[n]
            pending += value >= np.uint64(sizes[row])
        count = pending


# The bucketed order: steps of like samples, in shuffled order, shared evenly among the ranks. It
# only rearranges the plain order within windows of whole steps. What is left after the last whole
# step is the plain order's own random remainder, so "drop" favours no length. Checkpoints depend on
# these exact values: a change needs a new checkpoint version.

# More steps to a window give less padding, and less chance in who shares a step.
_WINDOW_STEPS, _WINDOW_SAMPLES = 128, 1 << 20

# Takes ids and their epoch, and gives what to sort them by and what to balance.
Measure = Callable[[Array, int], tuple[Array, Array]]


class Buckets:
    """`plain` takes an epoch and positions, and gives the ids before they are bucketed."""

    def __init__(
        self, order: Order, size: int, measure: Measure, plain: Callable[[int, Array], Array]
    ) -> None:
        self._order, self._plain = order, plain
        self._size = size
        self._measure = measure
        steps = size // order.bucket_step
        most = max(1, min(_WINDOW_STEPS, _WINDOW_SAMPLES // order.bucket_step))
        # Windows of nearly one length, so that none is left too short to sort well.
        self._steps, self._windows = steps, -(-steps // most)
        self._window = functools.lru_cache(4)(self._arrange)

    def ids_at(self, epoch: int, positions: Array) -> Array:
        positions = positions % self._size
        steps = positions // self._order.bucket_step
        # The remainder is one more window.
        windows = np.where(
            steps < self._steps, steps * self._windows // max(self._steps, 1), self._windows
        )
        ids = np.empty(len(positions), np.int64)
        for window in np.unique(windows).tolist():
            here = windows == window
            ids[here] = self._window(epoch, window)[positions[here] - self._start(window)]
        return ids

    def _start(self, window: int) -> int:
        if window > self._windows:
            return self._size
        return -(-window * self._steps // max(self._windows, 1)) * self._order.bucket_step

    def _arrange(self, epoch: int, window: int) -> Array:
        order = self._order
        positions = np.arange(self._start(window), self._start(window + 1))
        ids = self._plain(epoch, positions)
        keys, weights = self._measure(ids, epoch)
        steps = np.argsort(keys, kind="stable").reshape(-1, min(order.bucket_step, len(ids)))
        if order.shuffle:
            count, key = len(steps), key_of(b"buckets", order.seed, epoch, window)
            steps = steps[permute(np.arange(count), np.full(count, count), np.full(count, key))]
        balanced = np.take_along_axis(steps, _balance(weights[steps], order.bucket_ranks), axis=1)
        arranged: Array = ids[balanced.ravel()]
        return arranged


def _balance(weights: Array, ranks: int) -> Array:
    """For each row, an order in which the places with one value of `place % ranks` weigh alike."""
    steps, length = weights.shape
    heaviest = np.argsort(-weights, axis=1, kind="stable")
    dealt, totals = np.empty_like(heaviest), np.zeros((steps, ranks), weights.dtype)
    rows, whole = np.arange(steps)[:, None], length - length % ranks
    # Ranks that get one more sample get the lightest, and start with that much.
    dealt[:, whole:] = heaviest[:, whole:]
    totals[:, : length - whole] = weights[rows, heaviest[:, whole:]]
    for first in range(0, whole, ranks):
        # Each round gives its heaviest sample to the rank that has least.
        lightest, chosen = (
            np.argsort(totals, axis=1, kind="stable"),
            heaviest[:, first : first + ranks],
        )
        dealt[rows, first + lightest] = chosen
        totals[rows, lightest] += weights[rows, chosen]
    return dealt
