"""The fused kernel: antialiased resize, flip, pad, normalize and layout, in one pass.

It makes a few output rows at a time, so that all between the decoded region and the outgoing
buffer stays in the first-level cache. The filter is Pillow's.
"""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.jit.compiled import inlined, inner, signed
from feedline_server.jit.native import copy
from feedline_server.kernels.cpu.vectors import (
    ROWS,
    RUN,
    SPAN,
    add,
    load_normalized,
    load_pixels,
    load_run,
    prefetch,
    scale,
    store_pixels,
    store_run,
)
from feedline_server.kernels.warp import (
    AT,
    CUBIC,
    FLIP,
    HOLE,
    HOLE_SIZE,
    NOISE_SEED,
    SCALED_SIZE,
    SIZE,
    SOURCE,
    SOURCE_SIZE,
    WINDOW,
    WINDOW_SIZE,
)
from feedline_server.plan.keys import GOLDEN, mix
from feedline_server.plan.noise import NOISE_BITS, NOISE_VALUES

_X, _Y = 0, 1
_LAST_VALUE = NOISE_VALUES - 1
_mix = inlined(mix)


@inner
def warp_image(
    pixels: Array,
    pitch: int,
    region: Array,
    warp: Array,
    values: Array,
    moments: Array,
    fill: Array,
    planar: bool,
    out: Array,
) -> None:
    """Writes one image.

    `pixels` is the input's `region` as RGB, with `pitch` bytes to a row. `warp` is a row of a
    warp's table. `values` (each channel's item for each level), `fill` and `out` are the bytes of
    items of size 1, 2 or 4. `moments` has the means and deviations that `values` came from, if any.
    """
    fits = 3 * region[2] <= pitch and (region[3] - 1) * pitch + 3 * region[2] <= len(pixels)
    item = len(fill) // 3
    width, height = warp[WINDOW_SIZE + _X], warp[WINDOW_SIZE + _Y]
    area = warp[SIZE + _X] * warp[SIZE + _Y]
    if len(out) != 3 * area * item or not fits:
        raise ValueError("a buffer does not have its image's size")
    if width * height < area:
        _paint(out, fill, planar)
    if width * height == 0:
        return
    lefts, _, across = _taps(warp, region, _X)
    tops, counts, down = _taps(warp, region, _Y)
    resizes = across.shape[1] > 1 or down.shape[1] > 1
    calculates = planar and item == 4 and len(moments) > 0 and width >= SPAN
    # Both have slack, as loads and stores reach a lane or two past the last pixel.
    blended_stride, levels_stride = 3 * region[2] + 1, 3 * width + 2
    blended = np.zeros(ROWS * blended_stride if resizes else 0, np.float32)
    levels = np.empty(ROWS * levels_stride, np.uint8)
    for first in range(0, height, ROWS):
        rows = min(ROWS, height - first)
        for row in range(rows):
            y = first + row
            if resizes:
                _blend_rows(
                    pixels,
                    pitch,
                    3 * region[2],
                    tops[y],
                    counts[y],
                    down,
                    y,
                    blended,
                    row * blended_stride,
                )
            else:
                _pick_pixels(pixels, pitch * tops[y], lefts, levels, row * levels_stride)
        if resizes:
            _blend_columns(blended, blended_stride, lefts, across, levels, levels_stride)
        for row in range(rows):
            start = row * levels_stride
            at = (warp[AT + _Y] + first + row) * warp[SIZE + _X] + warp[AT + _X]
            if item == 1:
                copy(out, 3 * at, levels, start, 3 * width)
            elif calculates:
                _normalize(levels, start, width, moments, out.view(np.float32), at)
            elif item == 2:
                line = levels[start : start + 3 * width]
                _look_up(line, values.view(np.uint16), planar, out.view(np.uint16), at)
            else:
                line = levels[start : start + 3 * width]
                _look_up(line, values.view(np.uint32), planar, out.view(np.uint32), at)


@inner
def erase(out: Array, warp: Array, fill: Array, noise: Array, planar: bool) -> None:
    """Fills the hole in what `warp_image` wrote. `noise` is the bytes of items, as `fill` is."""
    item, seed = len(fill) // 3, np.uint64(warp[NOISE_SEED])
    plane, step = (len(out) // 3, item) if planar else (item, 3 * item)
    for y in range(warp[HOLE + _Y], warp[HOLE + _Y] + warp[HOLE_SIZE + _Y]):
        first = y * warp[SIZE + _X] + warp[HOLE + _X]
        for pixel in range(first, first + warp[HOLE_SIZE + _X]):
            picks = signed(_mix(seed + np.uint64(pixel) * GOLDEN))
            for channel in range(3):
                at = pixel * step + channel * plane
                if seed:
                    pick = NOISE_VALUES * channel + (picks >> NOISE_BITS * channel & _LAST_VALUE)
                    _copy_item(out, at, noise, pick, item)
                else:
                    _copy_item(out, at, fill, channel, item)


@inlined
def _copy_item(out: Array, at: int, items: Array, number: int, size: int) -> None:
    """A copy of a constant size needs no call."""
    if size == 4:
        copy(out, at, items, 4 * number, 4)
    elif size == 2:
        copy(out, at, items, 2 * number, 2)
    else:
        copy(out, at, items, number, 1)


@inner
def _taps(warp: Array, region: Array, axis: int) -> tuple[Array, Array, Array]:
    """For each output along an axis: its first input, how many it uses, and their weights.

    All the rows of weights have one length, and even so reach no input outside the region.
    """
    size, outputs = warp[SOURCE_SIZE + axis], warp[WINDOW_SIZE + axis]
    offset, available = warp[SOURCE + axis] - region[axis], region[2 + axis]
    step = size / warp[SCALED_SIZE + axis]
    unit, cubic = max(step, 1.0), warp[CUBIC] != 0 and step != 1
    reach = 2 * unit if cubic else unit
    length = 1 if step == 1 else min(int(np.ceil(2 * reach)), available)
    starts, counts = np.empty(outputs, np.int64), np.empty(outputs, np.int64)
    weights = np.zeros((outputs, length), np.float32)
    for output in range(outputs):
        index = outputs - 1 - output if warp[FLIP + axis] else output
        centre = (warp[WINDOW + axis] + index + 0.5) * step - 0.5
        low = max(int(np.floor(centre - reach)) + 1, 0, -offset)
        high = min(int(np.ceil(centre + reach)), size, available - offset, low + length)
        start = max(min(low + offset, available - length), 0)
        total = 0.0
        for tap in range(low, high):
            total += _filter(abs(tap - centre) / unit, cubic)
        for tap in range(low, high):
            weights[output, tap + offset - start] = _filter(abs(tap - centre) / unit, cubic) / total
        starts[output], counts[output] = start, high + offset - start
    return starts, counts, weights


@inner
def _filter(distance: float, cubic: bool) -> float:
    if not cubic:
        return 1 - distance
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2


@inner
def _blend_rows(
    pixels: Array,
    pitch: int,
    length: int,
    top: int,
    count: int,
    weights: Array,
    y: int,
    out: Array,
    at: int,
) -> None:
    if length < RUN:
        for x in range(length):
            level = np.float32(0)
            for tap in range(count):
                level += np.float32(pixels[(top + tap) * pitch + x]) * weights[y, tap]
            out[at + x] = level
        return
    for begin in range(0, length, RUN):
        x = min(begin, length - RUN)  # The last run overlaps the one before.
        index = top * pitch + x
        run = scale(load_run(pixels, index), weights[np.uintp(y), 0])
        for tap in range(1, count):
            index += pitch
            run = add(run, scale(load_run(pixels, index), weights[np.uintp(y), np.uintp(tap)]))
        store_run(out, at + x, run)
        # A cached image comes from main memory, in rows too short for the processor to foresee.
        prefetch(pixels, index + 4 * pitch)
        prefetch(pixels, index + 5 * pitch)


@inner
def _blend_columns(
    rows: Array, stride: int, lefts: Array, weights: Array, out: Array, out_stride: int
) -> None:
    for x in range(len(lefts)):
        index = 3 * lefts[x]
        total = scale(load_pixels(rows, index, stride), weights[x, 0])
        for tap in range(1, weights.shape[1]):
            index += 3
            total = add(total, scale(load_pixels(rows, index, stride), weights[x, np.uintp(tap)]))
        store_pixels(out, 3 * x, out_stride, total)


@inner
def _pick_pixels(pixels: Array, start: int, lefts: Array, out: Array, at: int) -> None:
    if lefts[-1] - lefts[0] == len(lefts) - 1 and (len(lefts) < 2 or lefts[1] > lefts[0]):
        copy(out, at, pixels, start + 3 * lefts[0], 3 * len(lefts))
        return
    for x in range(len(lefts)):
        copy(out, at + 3 * x, pixels, start + 3 * lefts[x], 3)


@inner
def _normalize(levels: Array, start: int, width: int, moments: Array, out: Array, at: int) -> None:
    """Gives what `_look_up` would for planar float32, and sooner."""
    for channel in range(3):
        mean, std, line = moments[0, channel], moments[1, channel], channel * (len(out) // 3) + at
        for begin in range(0, width, SPAN):
            x = min(begin, width - SPAN)
            store_run(out, line + x, load_normalized(levels, start + 3 * x + channel, mean, std))


@inner
def _look_up(line: Array, values: Array, planar: bool, out: Array, at: int) -> None:
    # Unsigned indices spare Numba's test for negative ones.
    plane, step = (len(out) // 3, 1) if planar else (1, 3)
    for x in range(len(line) // 3):
        for channel in range(3):
            level = line[np.uintp(3 * x + channel)]
            out[np.uintp((at + x) * step + channel * plane)] = values[
                np.uintp(256 * channel + level)
            ]


@inner
def _paint(out: Array, fill: Array, planar: bool) -> None:
    parts = 3 if planar else 1
    length, seed = len(out) // parts, len(fill) // parts
    for part in range(parts):
        copy(out, part * length, fill, part * seed, seed)
        done = seed
        while done < length:
            count = min(done, length - done)
            copy(out, part * length + done, out, part * length, count)
            done += count
