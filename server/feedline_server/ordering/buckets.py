"""The bucketed order: steps of like samples, in shuffled order, shared evenly among the ranks.

It only rearranges the plain order within windows of whole steps. What is left after the last whole
step is the plain order's own random remainder, so "drop" favours no length.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from feedline.fields import Array
from feedline.v1.worker_pb2 import Order
from feedline_server.draws import key_of
from feedline_server.ordering.order import ids_at, permute

# More steps to a window give less padding, and less chance in who shares a step.
_WINDOW_STEPS, _WINDOW_SAMPLES = 128, 1 << 20

# Takes ids and their epoch, and gives what to sort them by and what to balance.
Measure = Callable[[Array, int], tuple[Array, Array]]


class Buckets:
    def __init__(self, order: Order, size: int, measure: Measure) -> None:
        self._order = order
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
        ids = ids_at(order, epoch, self._size, positions)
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
