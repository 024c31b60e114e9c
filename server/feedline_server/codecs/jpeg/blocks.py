"""Reads the coefficients of a baseline JPEG's blocks, most of them two at a look."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg import frame as f
from feedline_server.codecs.jpeg.huffman import LARGEST_AC, SINGLE_BITS, symbol_at
from feedline_server.codecs.jpeg.scan import (
    LOOK_BITS,
    LOOK_SIZE,
    MCUS_AT_ONCE,
    POSITION,
    PREDICTOR_RANGE,
    Scan,
    value_of,
)
from feedline_server.codecs.jpeg.transform import PLACES, put_step, start_of
from feedline_server.codecs.words import peek
from feedline_server.jit.compiled import inlined, lean, signed

_U = np.uint64
# A look's entry stands for two coefficients. The first lies wholly within the look. Of the second,
# only the code and the sign must. If just one fits, it is the second, and the first is a zero in
# the same place. An entry has, from bit 0 and then from these bits on:
# - the bits that both take, and how many places further on the second is;
# - the same of the first;
# - the first's value, and what turns all the entry's bits into the second's, in 16 bits each.
_RUN, _FIRST_BITS, _FIRST_RUN, _FIRST_VALUE, _TO_VALUE = 8, 16, 24, 32, 48
# In place of the second's run: the block ends there, or its code is too long to be here.
_ENDS, _LONG = 64, 128
# The last of the looks is scratch. The columns of a plan:
_COMPONENT, _DC, _LOOK, _START = range(4)


@lean
def put_steps(data: Array, frame: Array, component: int, steps: Array) -> None:
    for index in range(64):
        put_step(steps, index, f.step_of(data, frame, component, index))


@lean
def build_looks(data: Array, frame: Array, looks: Array) -> None:
    """The Huffman tables must be sound."""
    for component in range(frame[f.COMPONENTS]):
        if _look_of(frame, component) == component:
            _build_singles(data, frame[f.TABLE_AT + frame[f.AC_OF + component]], looks[3])
            _build_pairs(looks[3], looks[component])


@inlined
def _look_of(frame: Array, component: int) -> int:
    """The two components of chroma nearly always share one."""
    return component - int((component == 2) & (frame[f.AC_OF + 2] == frame[f.AC_OF + 1]))


@lean
def _build_singles(data: Array, at: int, singles: Array) -> None:
    """As a look of one coefficient. For the first's bits it has those that must show."""
    index, place = 0, at + 16
    for length in range(1, LOOK_BITS):
        half = 1 << (LOOK_BITS - length - 1)
        for _ in range(data[at + length - 1]):
            run, size = signed(data[place]) >> 4, signed(data[place]) & 15
            entry = length + size | (run + 1) << _RUN | length + (size > 0) << _FIRST_BITS
            if size > LARGEST_AC:
                entry = _LONG << _RUN | LOOK_BITS << _FIRST_BITS
            elif size == 0 and run != 15:
                entry = length | _ENDS << _RUN | length << _FIRST_BITS
            positive = entry - (index >> (LOOK_BITS - length) << size << _TO_VALUE)
            for each in range(_U(index), _U(index + half)):
                singles[each] = positive - ((1 << size) - 1 << _TO_VALUE)
                singles[each + _U(half)] = positive
            index, place = index + 2 * half, place + 1
    for each in range(_U(index), _U(LOOK_SIZE)):
        singles[each] = _LONG << _RUN | LOOK_BITS << _FIRST_BITS


@lean
def _build_pairs(singles: Array, look: Array) -> None:
    index = 0
    while index < LOOK_SIZE:
        first = singles[_U(index)]
        bits, run = first & 63, first >> _RUN & 255
        alone = first & ~(255 << _FIRST_BITS) | (run if run != _ENDS else 0) << _FIRST_RUN
        left = max(LOOK_BITS - bits, 0) if bits else 0
        if run >= _ENDS:
            for each in range(_U(index), _U(index + (1 << left))):
                look[each] = alone
        else:
            code = index >> left
            value = code + (first >> _TO_VALUE) & 0xFFFF
            both = first & 0xFFFF | (first & 0xFFFF) << _FIRST_BITS | value << _FIRST_VALUE
            for rest in range(1 << left):
                second = singles[_U(rest << bits)]
                pair = both + (second & ~(255 << _FIRST_BITS))
                pair -= code << (second & 63) << _TO_VALUE
                look[_U(index + rest)] = pair if second >> _FIRST_BITS & 255 <= left else alone
        index += 1 << left


@lean
def plan_blocks(frame: Array, plan: Array, groups: Array) -> None:
    """Lays out MCUS_AT_ONCE in `groups`, by component and then by row of blocks, and clears them.

    With it one loop reads all the blocks. The ends of nested loops would be mispredicted.
    """
    blocks, before = frame[f.LUMA_BLOCKS] + 2 * frame[f.CHROMA_BLOCKS], 0
    for component in range(frame[f.COMPONENTS]):
        across, down = f.blocks_in_mcu(frame, component)
        look = _look_of(frame, component)
        for mcu in range(MCUS_AT_ONCE):
            for y in range(down):
                for x in range(across):
                    row = mcu * blocks + before + y * across + x
                    block = MCUS_AT_ONCE * (before + y * across) + mcu * across + x
                    plan[row, _COMPONENT], plan[row, _START] = component, start_of(block)
                    plan[row, _DC], plan[row, _LOOK] = frame[f.DC_OF + component], look
        before += across * down
    for index in range(64 * MCUS_AT_ONCE * blocks):
        groups[_U(index)] = 0


@lean
def read_blocks(
    scan: Scan, looks: Array, plan: Array, limit: int, place: Array, groups: Array
) -> bool:
    """Into clear blocks, and moves `place` past them. None may end after the position `limit`."""
    position, frame = place[POSITION], scan.frame
    ahead = peek(scan.bits, position)
    for row in range(len(plan)):
        component, number = _U(plan[row, _COMPONENT]), plan[row, _DC]
        word = peek(scan.bits, position)
        entry = signed(scan.tables[_U(number), ahead >> _U(64 - SINGLE_BITS)])
        if not entry:
            entry = symbol_at(scan.data, frame[f.TABLE_AT + number], scan.tables[number], word)
        length, size = entry >> 8, entry & 15
        predictor = place[component] + value_of(word, length, size)
        if not entry or not -PREDICTOR_RANGE <= predictor < PREDICTOR_RANGE:
            return False
        start, look = _U(plan[row, _START]), looks[_U(plan[row, _LOOK])]
        groups[start] = place[component] = predictor
        position, word = position + length + size, word << _U(length + size)
        position, ahead = _read_ac(scan, signed(component), look, position, word, groups, start)
        if _U(position) > _U(limit):
            return False
    place[POSITION] = position
    return True


@inlined
def _read_ac(
    scan: Scan,
    component: int,
    look: Array,
    position: int,
    ahead: np.uint64,
    groups: Array,
    start: np.uint64,
) -> tuple[int, np.uint64]:
    """Gives the position after the block, or -1. `ahead` has a look's bits, before and after."""
    last, bits = 0, scan.bits
    while True:
        entry, word = look[ahead >> _U(64 - LOOK_BITS)], peek(bits, position)
        while last + (entry >> _RUN & 255) <= 63:
            # Each load is from an earlier word or position, so that it waits for one other only.
            following = look[word << _U(entry & 63) >> _U(64 - LOOK_BITS)]
            after = peek(bits, position) << _U(entry & 63)
            first, last = last + (entry >> _FIRST_RUN & 255), last + (entry >> _RUN & 255)
            first_at, last_at = start + PLACES[_U(first)], start + PLACES[_U(last)]
            groups[first_at] = entry >> _FIRST_VALUE
            groups[last_at] = signed(word >> _U(-entry & 63)) + (entry >> _TO_VALUE)
            position, entry, word = position + (entry & 63), following, after
        # A block that is full has no code for its end. Branches here would be mispredicted.
        entry &= last - 63 >> 63
        first = last + (entry >> _FIRST_RUN & 255)
        if first + (~entry >> _RUN & _ENDS) * (first != 63) <= 63:
            groups[start + PLACES[_U(first)]] += entry >> _FIRST_VALUE
            taken = entry >> _FIRST_BITS * (first == 63) & 63
            return position + taken, word << _U(taken)
        number, word = scan.frame[f.AC_OF + component], peek(bits, position)
        entry = symbol_at(scan.data, scan.frame[f.TABLE_AT + number], scan.tables[number], word)
        length, run, size = entry >> 8, entry >> 4 & 15, entry & 15
        position, last, ahead = position + length + size, last + run + 1, word << _U(length + size)
        if entry and size == 0 and run != 15:
            return position, ahead
        if not entry or size > LARGEST_AC or last > 63:
            return -1, ahead
        groups[start + PLACES[_U(last)]] = value_of(word, length, size)
