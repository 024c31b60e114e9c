"""Reads a progressive JPEG's scans, each only as far down as the region reaches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.jpeg import frame as f
from feedline_server.codecs.jpeg.blocks import put_steps
from feedline_server.codecs.jpeg.huffman import LARGEST_AC, build_singles, symbol_at, unstuff
from feedline_server.codecs.jpeg.scan import (
    MARGIN,
    POSITION,
    PREDICTOR_RANGE,
    Room,
    Scan,
    dc_at,
    limit_of,
    restart,
    value_of,
)
from feedline_server.codecs.jpeg.transform import GROUP, PLACES, inverse_dct, start_of
from feedline_server.codecs.words import count_ones, lowest_one, peek
from feedline_server.jit.compiled import inlined, lean, signed

# Reads one block's share of a progressive JPEG's scan of AC coefficients. Each block has a mask,
# with a bit for each coefficient that is not zero so far, in the file's order. That alone tells how
# many bits a later scan spends on it, so a block outside the region keeps no coefficients.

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
        block[PLACES[_U(index)]] = value_of(word, length, size) << band.shift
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
                block[PLACES[_U(place)]] = value_of(word, length, size) * step
            mask |= _U(size) << _U(place)
            zeros, index, position = zeros & zeros - _ONE, place + 1, position + passed
    passed = count_ones(old >> _ONE >> _U(index - 1))
    if is_kept:
        corrections = corrections << _U(passed) | _bits_at(band.bits, position, passed)
        corrections = corrections << _ONE << _U(63 - count_ones(old))
        while corrections:
            at = PLACES[_U(lowest_one(old))]
            block[at] += (signed(block[at]) >> 15 | 1) * step & signed(corrections) >> 63
            old, corrections = old & old - _ONE, corrections << _ONE
    return position + passed, mask, ended


_UNREAD, _HIGHEST_SHIFT = 0xFF, 13
# Each scan goes over every block, so a file of very many would take long. Encoders write about ten.
_MOST_SCANS = 256


class _Blocks(NamedTuple):
    """A component's blocks. Sizes and places count in blocks."""

    # Of an MCU.
    across: int
    down: int
    # The box. Only its blocks have coefficients, while all down to its bottom have a mask.
    left: int
    top: int
    right: int
    bottom: int
    # The coefficients of a row, which is whole groups.
    pitch: int
    coefficients: Array
    masks: Array
    # For each coefficient, the lowest bit that has been read.
    shifts: Array


@inlined
def _grouped_columns(box: Array) -> int:
    return int(-(-(box[2] - box[0]) // GROUP) * GROUP)


@inlined
def _bytes_for(frame: Array, box: Array, blocks: int) -> tuple[int, int]:
    """Of the coefficients and of the masks, for a component with this many blocks in an MCU."""
    coefficients = 128 * blocks * _grouped_columns(box) * (box[3] - box[1])
    return coefficients, 8 * blocks * frame[f.ACROSS] * box[3]


@inlined
def _start_of(frame: Array, box: Array, component: int) -> int:
    blocks = frame[f.LUMA_BLOCKS] + (component - 1) * frame[f.CHROMA_BLOCKS] if component else 0
    coefficients, masks = _bytes_for(frame, box, blocks)
    return coefficients + masks + 64 * component


@lean
def _blocks_of(frame: Array, box: Array, component: int, memory: Array) -> _Blocks:
    across, down = f.blocks_in_mcu(frame, component)
    coefficients, masks = _bytes_for(frame, box, across * down)
    own = memory[_start_of(frame, box, component) :]
    return _Blocks(
        across,
        down,
        box[0] * across,
        box[1] * down,
        box[2] * across,
        box[3] * down,
        64 * across * _grouped_columns(box),
        own[:coefficients].view(np.int16),
        own[coefficients : coefficients + masks].view(np.uint64),
        own[coefficients + masks :][:64],
    )


@inlined
def _place_of(blocks: _Blocks, x: int, y: int) -> int:
    """Of a block's first coefficient, or -1 if it is outside the box."""
    is_inside = (y >= blocks.top) & (blocks.left <= x) & (x < blocks.right)
    place = (y - blocks.top) * blocks.pitch + start_of(x - blocks.left)
    return place if is_inside else -1


@lean
def fill_planes(data: Array, room: Room, planes: Array, stride: int, plane: int) -> bool:
    """As the baseline decoder's. The memory after the planes and their spare rows is scratch."""
    frame, box, memory = room.frame, room.box, planes[3 * (plane + stride) :]
    size = _start_of(frame, box, frame[f.COMPONENTS])
    if len(memory) < size or len(data) + MARGIN > len(room.bits):
        return False
    for at in range(size):
        memory[at] = 0
    for component in range(frame[f.COMPONENTS]):
        if not f.has_steps(data, frame, component):
            return False
        put_steps(data, frame, component, room.steps[component])
        shifts = _blocks_of(frame, box, component, memory).shifts
        for index in range(64):
            shifts[index] = _UNREAD
    for _ in range(_MOST_SCANS):
        size, count, end = unstuff(data, frame[f.SCAN_AT], len(data), room.bits, room.restarts)
        scan = Scan(data, frame, room.tables, room.bits, 8 * size, room.restarts[:count])
        if size < 0 or not _read_scan(scan, room, memory):
            return False
        if data[end + 1] == f.END_OF_IMAGE:
            return _transform(room, memory, planes, stride, plane)
        if not f.read_segments(data, end, frame):
            return False
    return False


@lean
def _read_scan(scan: Scan, room: Room, memory: Array) -> bool:
    """False unless it takes up each coefficient where the scans before it have left off."""
    frame, header = scan.frame, scan.data[scan.frame[f.HEADER_AT] : scan.frame[f.SCAN_AT]]
    count = (len(header) - 4) // 2
    if not 1 <= count <= frame[f.COMPONENTS] or len(header) % 2 or header[0] != count:
        return False
    first, last = signed(header[-3]), signed(header[-2])
    before, shift = signed(header[-1]) >> 4, signed(header[-1]) & 15
    if not (last == 0 if first == 0 else first <= last < 64 and count == 1):
        return False
    if shift > _HIGHEST_SHIFT or before not in (0, shift + 1):
        return False
    components = component = number = 0
    for place in range(count):
        component, tables = _named(scan, header[1 + 2 * place]), signed(header[2 + 2 * place])
        if component < 0 or components >> component or tables & 0xCC:
            return False
        components |= 1 << component
        shifts = _blocks_of(frame, room.box, component, memory).shifts
        for index in range(first, last + 1):
            if shifts[index] != (before or _UNREAD):
                return False
            shifts[index] = shift
        frame[f.DC_OF + component] = number = 4 + (tables & 3) if first else tables >> 4
        at = frame[f.TABLE_AT + number]
        if (first or not before) and not (
            at and build_singles(scan.data, at, scan.tables[number], first == 0)
        ):
            return False
    room.place[0], room.place[1], room.place[2], room.place[POSITION] = 0, 0, 0, 0
    if first == 0:
        return _read_dc(scan, room, memory, components, shift, before != 0)
    codes = scan.data[frame[f.TABLE_AT + number] :]
    band = Band(first, last, shift, scan.bits, codes, scan.tables[number])
    return _read_ac(scan, room, _blocks_of(frame, room.box, component, memory), band, before != 0)


@inlined
def _named(scan: Scan, name: int) -> int:
    for component in range(scan.frame[f.COMPONENTS]):
        if scan.data[scan.frame[f.FRAME_AT] + 6 + 3 * component] == name:
            return component
    return -1


@inlined
def _alone(frame: Array, blocks: _Blocks) -> tuple[int, int]:
    """The columns of a scan of one component, which has no blocks that only pad, and the rows."""
    columns = -(-frame[f.WIDTH] * blocks.across // frame[f.MCU_WIDTH])
    return columns, min(-(-frame[f.HEIGHT] * blocks.down // frame[f.MCU_HEIGHT]), blocks.bottom)


@lean
def _read_dc(
    scan: Scan, room: Room, memory: Array, components: int, shift: int, refines: bool
) -> bool:
    """`components` has a bit for each that the scan holds."""
    frame, box, place, last = scan.frame, room.box, room.place, scan.frame[f.COMPONENTS] - 1
    every = (
        _blocks_of(frame, box, 0, memory),
        _blocks_of(frame, box, min(1, last), memory),
        _blocks_of(frame, box, last, memory),
    )
    is_alone = components & components - 1 == 0
    columns, rows = _alone(frame, every[components >> 1]) if is_alone else (frame[f.ACROSS], box[3])
    for row in range(rows):
        for column in range(columns):
            if frame[f.INTERVAL] and not restart(scan, row * columns + column, place):
                return False
            for component in range(3):
                if components >> component & 1 and not _read_unit(
                    scan, place, component, every[component], column, row, is_alone, shift, refines
                ):
                    return False
            if place[POSITION] > limit_of(scan, row * columns + column):
                return False
    return True


@inlined
def _read_unit(
    scan: Scan,
    place: Array,
    component: int,
    blocks: _Blocks,
    column: int,
    row: int,
    is_alone: bool,
    shift: int,
    refines: bool,
) -> bool:
    """The DC coefficients that a component has in one MCU."""
    across, down = (1, 1) if is_alone else (blocks.across, blocks.down)
    for y in range(row * down, (row + 1) * down):
        for x in range(column * across, (column + 1) * across):
            if refines:
                value = signed(peek(scan.bits, place[POSITION]) >> np.uint64(63))
                place[POSITION] += 1
            else:
                difference, place[POSITION] = dc_at(scan, component, place[POSITION])
                place[component] = value = place[component] + difference
                if place[POSITION] < 0 or not -PREDICTOR_RANGE <= value << shift < PREDICTOR_RANGE:
                    return False
            at = _place_of(blocks, x, y)
            if at >= 0:
                blocks.coefficients[at] |= value << shift
    return True


@lean
def _read_ac(scan: Scan, room: Room, blocks: _Blocks, band: Band, refines: bool) -> bool:
    frame, place, masks = scan.frame, room.place, blocks.masks
    columns, rows = _alone(frame, blocks)
    position, ended, interval, limit = 0, 0, frame[f.INTERVAL], limit_of(scan, 0)
    for y in range(rows):
        for x in range(columns):
            number = np.uintp(y * columns + x)
            if interval and signed(number) % interval == 0:
                place[POSITION] = position
                if not restart(scan, signed(number), place):
                    return False
                position, ended, limit = place[POSITION], 0, limit_of(scan, signed(number))
            if ended and not refines:
                ended -= 1
                continue
            at = _place_of(blocks, x, y)
            block = blocks.coefficients[at:] if at >= 0 else room.groups
            if refines:
                read = read_refinement(band, position, masks[number], ended, block, at >= 0)
            else:
                read = read_first(band, position, masks[number], block)
            position, masks[number], ended = read
            if not 0 <= position <= limit:
                return False
    return True


@lean
def _transform(room: Room, memory: Array, planes: Array, stride: int, plane: int) -> bool:
    for component in range(room.frame[f.COMPONENTS]):
        blocks = _blocks_of(room.frame, room.box, component, memory)
        # libjpeg guesses at what the scans have left out, from the blocks around.
        for shift in blocks.shifts:
            if shift:
                return False
        steps = room.steps[component]
        for y in range(blocks.bottom - blocks.top):
            for x in range(0, blocks.right - blocks.left, GROUP):
                at, corner = y * blocks.pitch + 64 * x, component * plane + (1 + 8 * y) * stride
                if not inverse_dct(blocks.coefficients, at, steps, planes, corner + 8 * x, stride):
                    return False
    return True
