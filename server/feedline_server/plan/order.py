"""An epoch's permutation of the sample ids, computed on demand and never stored.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline.v1.worker_pb2 import Order
from feedline_server.compiled import compiled
from feedline_server.plan.keys import GOLDEN, key_of, mix

_ROUNDS = 8
# Narrower halves leave a small data set's orders measurably uneven.
_FEWEST_HALF_BITS = 4
_mix = compiled(mix)


def ids_at(order: Order, epoch: int, size: int, positions: Array) -> Array:
    """The sample at each position. Positions past the end, which pad a step, wrap around."""
    runs = order.contiguous_shards or 1
    index, run = np.divmod(positions % size, runs)
    each, longer = divmod(size, runs)
    if order.shuffle:
        key = key_of(b"order", order.seed, epoch)
        index = permute(index, each + (run < longer), key ^ mix(run.astype(np.uint64)))
    ids: Array = run * each + np.minimum(run, longer) + index
    return ids


@compiled
def permute(indices: Array, sizes: Array, keys: Array) -> Array:
    """Maps each index through the permutation of `range(size)` that its key selects."""
    permuted = np.empty(len(indices), np.int64)
    for row in range(len(indices)):
        half_bits = _FEWEST_HALF_BITS
        while 1 << (2 * half_bits) < sizes[row]:
            half_bits += 1
        shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
        value = np.uint64(indices[row])
        # A Feistel network permutes a power of four. Repeating it until the value is back in
        # range permutes the range.
        while True:
            left, right, round_key = value >> shift, value & mask, keys[row]
            for _ in range(_ROUNDS):
                round_key += GOLDEN
                left, right = right, left ^ (_mix(_mix(round_key) ^ right) & mask)
            value = (left << shift) | right
            if value < np.uint64(sizes[row]):
                break
        permuted[row] = value
    return permuted
