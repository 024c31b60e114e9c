"""Collects what a GPU needs of each JPEG: its codes, and the bits under its crop.

A run is the MCUs from one mark to the next. A JPEG is sent as its components' codes, then the runs
that touch its box of MCUs, and then those runs' bits. kernels/jpeg.cu has the structures.
"""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.images import (
    BASELINE,
    FORM,
    ORIENTATION,
    file_of,
    marks_in,
)
from feedline_server.codecs.jpeg import frame as f
from feedline_server.codecs.jpeg.scan import FIRST_MARK, Room, find_box, open_scan, position_of
from feedline_server.codecs.orientation import upright_steps
from feedline_server.jit.compiled import compiled, inlined, lean, signed
from feedline_server.jit.native import copy

# The columns of the decoding kernels' table. The first are the frame's, up to IS_RGB. Then:
BOX = f.IS_RGB + 1  # Of MCUs: left, top, right and bottom.
REGION = BOX + 4  # As stored: x, y, width and height.
STRIDE = REGION + 4  # MCUs to a run.
RUNS = STRIDE + 1  # How many are sent. With none, the image is not the GPU's to decode.
WORDS = RUNS + 1  # Room for their bits, in units of four bytes.
SENT, PLANES, RGB = WORDS + 1, WORDS + 2, WORDS + 3  # Offsets.
FAULT = RGB + 1  # Set by the host or a kernel, if the CPU must make the image after all.
COLUMNS = FAULT + 1

_HUFFMAN_BYTES, _SYMBOLS_AT = 384, 128
COMPONENT_BYTES = 2 * _HUFFMAN_BYTES + 4 * 64
CODES_BYTES = 3 * COMPONENT_BYTES
RUN_BYTES = 16


def measure(images: Array, regions: Array) -> tuple[Array, Array]:
    """For each row of a table of images, a row of the kernels' table, without its offsets.

    Also gives how to walk each stored region upright, once it has no gap between its rows.
    """
    jpegs, walks = np.zeros((len(images), COLUMNS), np.int64), np.zeros((len(images), 3), np.int64)
    _measure_each(images, regions, jpegs, walks, np.empty(f.FRAME_SIZE, np.int64))
    return jpegs, walks


@compiled
def _measure_each(images: Array, regions: Array, jpegs: Array, walks: Array, frame: Array) -> None:
    for row in range(len(images)):
        image, region, jpeg = images[row], regions[row], jpegs[row]
        steps = upright_steps(max(image[ORIENTATION], 1), region, 3 * region[2])
        walks[row, 0], walks[row, 1], walks[row, 2] = steps
        if image[FORM] != BASELINE:
            continue
        data, marks = file_of(image), marks_in(image)
        if not (len(marks) and f.read_frame(data, frame) and find_box(frame, region, jpeg[BOX:])):
            continue
        mcus = frame[f.ACROSS] * frame[f.DOWN]
        if not (1 <= marks[0] <= mcus and len(marks) == 1 + mcus // marks[0]):
            continue
        for column in range(BOX):
            jpeg[column] = frame[column]
        for column in range(4):
            jpeg[REGION + column] = region[column]
        jpeg[STRIDE] = marks[0]
        runs, size = _count_runs(jpeg, marks, 8 * (len(data) - frame[f.SCAN_AT]))
        jpeg[RUNS], jpeg[WORDS] = runs, size // 4 + 1


@inlined
def _runs_of_row(jpeg: Array, row: int, taken: int) -> tuple[int, int]:
    """The range of the runs that touch a row of the box, without those before `taken`."""
    start, stride = row * jpeg[f.ACROSS], jpeg[STRIDE]
    return max((start + jpeg[BOX]) // stride, taken), (start + jpeg[BOX + 2] - 1) // stride + 1


@inlined
def _mark_at(marks: Array, run: int) -> int:
    return signed(marks[run]) if run else FIRST_MARK


@inlined
def _position_at(marks: Array, run: int, end: int) -> int:
    return position_of(_mark_at(marks, run)) if run < len(marks) else end


@lean
def _count_runs(jpeg: Array, marks: Array, end: int) -> tuple[int, int]:
    """And their bytes, at the most. No runs if the rows' bits do not follow each other."""
    runs = size = stop = reached = 0
    for row in range(jpeg[BOX + 1], jpeg[BOX + 3]):
        first, stop = _runs_of_row(jpeg, row, stop)
        if first < stop:
            start, finish = _position_at(marks, first, end), _position_at(marks, stop, end)
            if not reached <= start <= finish <= end:
                return 0, 0
            runs, size, reached = runs + stop - first, size + (finish + 7) // 8 - start // 8, finish
    return runs, size


@compiled
def gather_jpegs(images: Array, jpegs: Array, staging: Array, *scratch: Array) -> None:
    """The two tables have a row for each JPEG."""
    room = Room(*scratch)
    for row in range(len(jpegs)):
        jpeg = jpegs[row]
        runs_at = jpeg[SENT] + CODES_BYTES
        bits_at = runs_at + RUN_BYTES * jpeg[RUNS]
        data, marks = file_of(images[row]), marks_in(images[row])
        f.read_frame(data, room.frame)
        _write_codes(data, room.frame, staging[jpeg[SENT] : runs_at])
        end, _ = open_scan(data, (jpeg[BOX + 3] - 1) * jpeg[f.ACROSS] + jpeg[BOX + 2], marks, room)
        runs, bits = staging[runs_at:bits_at].view(np.int64), staging[bits_at:][: 4 * jpeg[WORDS]]
        jpeg[FAULT] = not _write_runs(jpeg, marks, room.bits, end, runs, bits)


@lean
def _write_codes(data: Array, frame: Array, out: Array) -> None:
    for component in range(frame[f.COMPONENTS]):
        own = out[component * COMPONENT_BYTES : (component + 1) * COMPONENT_BYTES]
        _write_huffman(data, frame[f.TABLE_AT + frame[f.DC_OF + component]], own)
        _write_huffman(data, frame[f.TABLE_AT + frame[f.AC_OF + component]], own[_HUFFMAN_BYTES:])
        steps = own[2 * _HUFFMAN_BYTES :].view(np.int32)
        for index in range(64):
            steps[index] = f.step_of(data, frame, component, index) << 8 | signed(f.ZIGZAG[index])


@lean
def _write_huffman(data: Array, at: int, out: Array) -> None:
    numbers, code, symbols = out[:_SYMBOLS_AT].view(np.int32), 0, 0
    for shorter in range(16):
        count = signed(data[at + shorter])
        numbers[shorter], numbers[16 + shorter] = code + count << 15 - shorter, symbols - code
        code, symbols = code + count << 1, symbols + count
    copy(out, _SYMBOLS_AT, data, at + 16, symbols)


@lean
def _write_runs(jpeg: Array, marks: Array, scan: Array, end: int, runs: Array, bits: Array) -> bool:
    """`scan` has `end` bits. Each row's are copied as whole bytes, so restarts stay aligned."""
    count = size = stop = 0
    for row in range(jpeg[BOX + 1], jpeg[BOX + 3]):
        first, stop = _runs_of_row(jpeg, row, stop)
        if first >= stop:
            continue
        start, finish = _position_at(marks, first, end), _position_at(marks, stop, end)
        length, shift = (finish + 7) // 8 - start // 8, 8 * (size - start // 8)
        if not start <= finish <= end or size + length > len(bits):
            return False
        copy(bits, size, scan, start // 8, length)
        for run in range(first, stop):
            runs[count] = _mark_at(marks, run) + (shift << 36)
            runs[count + 1] = _position_at(marks, run + 1, end) + shift << 32 | run * jpeg[STRIDE]
            count += 2
        size += length
    return True
