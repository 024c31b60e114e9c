"""Reads one block's share of a progressive JPEG's scan of AC coefficients.

Each block has a mask, with a bit for each coefficient that is not zero so far, in the file's order.
That alone tells how many bits a later scan spends on it, so a block outside the region keeps no
coefficients.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg.frame import ZIGZAG
from feedline_server.codecs.jpeg.huffman import LARGEST_AC, symbol_at
from feedline_server.codecs.jpeg.walk import value_of
from feedline_server.codecs.words import count_ones, lowest_one, peek
from feedline_server.jit.compiled import inlined, signed

_U = np.uint64
_ONE = _U(1)


class Band(NamedTuple):
    """What a scan holds of each block: these coefficients, down to bit `shift`."""

    first: int
    last: int
    shift: int
    # The scan's bits, and its Huffman codes as the file and as a table have them.
    bits: Array
    codes: Array
    table: Array


@inlined
def _ended_blocks(word: np.uint64, length: int, run: int) -> int:
    """How many blocks have no more in this band, after the present one."""
    return (1 << run) - 1 + signed(word << _U(length) >> _ONE >> _U(63 - run))


@inlined
def read_first(
    band: Band, position: int, mask: np.uint64, block: Array
) -> tuple[int, np.uint64, int]:
    """Gives the position after it, or -1, its new mask, and how many empty blocks follow."""
    index = band.first
    word = ahead = peek(band.bits, position)
    while index <= band.last:
        entry = symbol_at(band.codes, 0, band.table, ahead)
        length, run, size = entry >> 8, entry >> 4 & 15, entry & 15
        if size == 0 and run != 15:
            after = position + length + run if entry else -1
            return after, mask, _ended_blocks(word, length, run)
        index += run
        if index > band.last or size + band.shift > LARGEST_AC:
            return -1, mask, 0
        block[ZIGZAG[_U(index)]] = value_of(word, length, size) << band.shift
        mask |= _U(size != 0) << _U(index)
        index, position = index + 1, position + length + size
        # By the word before, so that loading the next is not waited for.
        word, ahead = peek(band.bits, position), word << _U(length + size)
    return position, mask, 0


@inlined
def _bits_at(bits: Array, position: int, count: int) -> np.uint64:
    """Up to 63 of them, the last lowest."""
    word: np.uint64 = peek(bits, position) | _U(bits[_U((position >> 3) + 8)]) >> _U(
        8 - (position & 7)
    )
    return word >> _ONE >> _U(63 - count)


@inlined
def read_refinement(
    band: Band, position: int, mask: np.uint64, ended: int, block: Array, is_kept: bool
) -> tuple[int, np.uint64, int]:
    """As `read_first`. `ended` blocks, from this one on, have no new coefficients."""
    within = ~_U(0) >> _U(63 - band.last) & ~_U(0) << _U(band.first)
    # `corrections` gets a bit for each of the old coefficients, and `zeros` is the places left.
    old, zeros, corrections, index = mask & within, ~mask & within, _U(0), band.first
    step = 1 << band.shift
    if ended:
        ended -= 1
    else:
        while index <= band.last:
            word = peek(band.bits, position)
            entry = symbol_at(band.codes, 0, band.table, word)
            length, run, size = entry >> 8, entry >> 4 & 15, entry & 15
            if size == 0 and run != 15:
                if not entry:
                    return -1, mask, 0
                position, ended = position + length + run, _ended_blocks(word, length, run)
                break
            # Most runs are short, and a loop over them would be mispredicted.
            zeros &= zeros - _U(run > 0)
            zeros &= zeros - _U(run > 1)
            zeros &= zeros - _U(run > 2)
            for _ in range(3, run):
                zeros &= zeros - _ONE
            if size > 1 or not zeros:
                return -1, mask, 0
            place = lowest_one(zeros)
            passed = place - index - run
            position += length + size
            if is_kept:
                corrections = corrections << _U(passed) | _bits_at(band.bits, position, passed)
                block[ZIGZAG[_U(place)]] = value_of(word, length, size) * step
            mask |= _U(size) << _U(place)
            zeros, index, position = zeros & zeros - _ONE, place + 1, position + passed
    passed = count_ones(old >> _ONE >> _U(index - 1))
    if is_kept:
        corrections = corrections << _U(passed) | _bits_at(band.bits, position, passed)
        corrections = corrections << _ONE << _U(63 - count_ones(old))
        while corrections:
            at = ZIGZAG[_U(lowest_one(old))]
            block[at] += (signed(block[at]) >> 15 | 1) * step & signed(corrections) >> 63
            old, corrections = old & old - _ONE, corrections << _ONE
    return position + passed, mask, ended
