"""An epoch's permutation of the sample ids, computed on demand and never stored.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline.v1.worker_pb2 import Order
from feedline_server.draws import GOLDEN, key_of, mix
from feedline_server.jit.compiled import compiled, inlined

_ROUNDS = 8
_BLOCKS_MIXED = 16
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


def _by_blocks(indices: Array, sizes: Array, keys: Array, block: int) -> Array:
    """Shuffles whole blocks, and then the samples of each few blocks that follow one another."""
    window = block * _BLOCKS_MIXED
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
