"""Reads a block's coefficients."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg import frame as f
from feedline_server.codecs.jpeg.frame import ZIGZAG
from feedline_server.codecs.jpeg.huffman import LARGEST_AC, symbol_at
from feedline_server.codecs.jpeg.walk import POSITION, PREDICTOR_RANGE, Scan, dc_at, value_of
from feedline_server.codecs.words import peek
from feedline_server.jit.compiled import inlined, lean, signed

_U = np.uint64
# For each value of this many bits, an AC table has: the bits of the first code and its
# coefficient | how many coefficients on that is << 8 | what turns those bits into its value << 16.
_LOOK = 11
LOOK_SIZE = 1 << _LOOK
# In place of the number of coefficients: the block ends, or the code is too long to be here.
_ENDS, _LONG = 64, 65


@lean
def build_looks(data: Array, frame: Array, looks: Array) -> None:
    """For each component, with its steps of quantization. The Huffman tables must be sound."""
    for component in range(frame[f.COMPONENTS]):
        put_steps(data, frame, component, looks[component])
        _build_look(data, frame[f.TABLE_AT + frame[f.AC_OF + component]], looks[component])


@lean
def put_steps(data: Array, frame: Array, component: int, look: Array) -> None:
    for index in range(64):
        look[LOOK_SIZE + signed(ZIGZAG[index])] = f.step_of(data, frame, component, index)


@lean
def _build_look(data: Array, at: int, look: Array) -> None:
    index, place = 0, at + 16
    for length in range(1, _LOOK):  # The first bit after the code, which is the sign, must show.
        half = 1 << (_LOOK - length - 1)
        for _ in range(data[at + length - 1]):
            run, size = signed(data[place]) >> 4, signed(data[place]) & 15
            entry = length + size | (run + 1) << 8
            if size > LARGEST_AC:
                entry = _LONG << 8
            elif size == 0 and run != 15:
                entry = length | _ENDS << 8
            positive = entry - (index >> (_LOOK - length) << size << 16)
            for each in range(_U(index), _U(index + half)):
                look[each] = positive - ((1 << size) - 1 << 16)
                look[each + _U(half)] = positive
            index, place = index + 2 * half, place + 1
    for each in range(_U(index), _U(LOOK_SIZE)):
        look[each] = _LONG << 8


@inlined
def read_block(scan: Scan, component: int, look: Array, place: Array, block: Array) -> bool:
    """Into a clear block, and moves `place` past it."""
    difference, position = dc_at(scan, component, place[POSITION])
    predictor, last = place[component] + difference, 0
    if position < 0 or not -PREDICTOR_RANGE <= predictor < PREDICTOR_RANGE:
        return False
    block[0] = place[component] = predictor
    while last < 63:
        word = peek(scan.bits, position)
        entry = signed(look[word >> _U(64 - _LOOK)])
        while last + (entry >> 8 & 255) < 63:
            last, position = last + (entry >> 8 & 255), position + (entry & 63)
            block[ZIGZAG[_U(last)]] = signed(word >> _U(-entry & 63)) + (entry >> 16)
            # By the word before, so that loading the next is not waited for.
            entry = signed(look[word << _U(entry & 63) >> _U(64 - _LOOK)])
            word = peek(scan.bits, position)
        if entry >> 8 & 255 == _ENDS:
            position += entry & 63
            break
        number = scan.frame[f.AC_OF + component]
        entry = symbol_at(scan.data, scan.frame[f.TABLE_AT + number], scan.tables[number], word)
        run, size = entry >> 4 & 15, entry & 15
        position, last = position + (entry >> 8) + size, last + run + 1
        if entry and size == 0 and run != 15:
            break
        if not entry or size > LARGEST_AC or last > 63:
            return False
        block[ZIGZAG[last]] = value_of(word, entry >> 8, size)
    place[POSITION] = position
    return True
