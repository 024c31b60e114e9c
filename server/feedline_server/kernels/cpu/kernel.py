"""The fused kernel: antialiased resize, flip, pad, normalize and layout, in one pass.

It makes a few output rows at a time, so that all between the decoded region and the outgoing
buffer stays in the first-level cache. The filter is Pillow's.
"""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.draws import GOLDEN, mix
from feedline_server.jit.compiled import inlined, inner, lean, signed, spliced
from feedline_server.jit.native import LINE_BYTES, copy, prefetch
from feedline_server.kernels.cpu.vectors import (
    LINE,
    PIXELS,
    ROWS,
    RUN,
    SPAN,
    add,
    add_each,
    copy_reversed,
    load_line,
    load_normalized,
    scale,
    store_columns,
    store_levels,
    store_run,
    store_tile,
    weigh_pixels,
    weigh_rows,
)
from feedline_server.kernels.warp import (
    AT,
    FILTER,
    FLIP,
    HOLE,
    HOLE_COLUMNS,
    HOLE_SIZE,
    HOLES,
    NOISE_SEED,
    NOISE_VARIES,
    ORIGIN,
    SCALED_SIZE,
    SIZE,
    SOURCE,
    SOURCE_SIZE,
    STRIDE,
    WINDOW,
    WINDOW_SIZE,
)
from feedline_server.transforms import filters
from feedline_server.transforms.affine import PLACES
from feedline_server.transforms.noise import NOISE_BITS, NOISE_VALUES

_X, _Y = 0, 1
_LAST_VALUE = NOISE_VALUES - 1
_mix, _continued = inlined(mix), inlined(filters.continued)


@spliced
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
    lefts, _, across = taps_of(warp, region, _X)
    tops, counts, down = taps_of(warp, region, _Y)
    resizes = len(across) > 1
    # The blends take each first input as its place in their memory.
    for y in range(len(tops)):
        tops[y] *= pitch
    for x in range(len(lefts) if resizes else 0):
        lefts[x] *= 3 * ROWS
    # For each byte of the region's rows: a vector of its values in ROWS output rows.
    blended = np.empty(ROWS * 3 * region[2] if resizes else 0, np.float32)
    line = np.empty(0 if resizes or len(down) == 1 else 3 * region[2], np.uint8)
    levels_stride = 3 * len(lefts) + 4  # A tile's store reaches past its last pixel.
    levels = np.empty(ROWS * levels_stride, np.uint8)
    along_y, finish = (pitch, tops, counts, down), (values, moments, item, planar)
    size, picks = warp[SIZE + _X], lefts[:width]
    for first in range(0, height, ROWS):
        rows = min(ROWS, height - first)
        at = (warp[AT + _Y] + first) * size + warp[AT + _X]
        if resizes:
            _blend_rows(pixels, pitch, 3 * region[2], tops, counts, down, first, blended)
            _blend_columns(blended, lefts, across, levels, levels_stride)
        elif item == 1 and not planar:  # Then the levels are the output.
            _pick_rows(pixels, along_y, picks, first, rows, line, out[3 * at :], 3 * size)
            continue
        else:
            _pick_rows(pixels, along_y, picks, first, rows, line, levels, levels_stride)
        _finish_rows(levels, levels_stride, width, rows, finish, out, at, size)


@lean
def _pick_rows(
    pixels: Array,
    along_y: tuple[int, Array, Array, Array],
    lefts: Array,
    first: int,
    rows: int,
    line: Array,
    out: Array,
    stride: int,
) -> None:
    """For a pass that does not blend along x. `along_y` is the input's pitch, and its taps."""
    pitch, tops, counts, weights = along_y
    for y in range(first, first + rows):
        if len(line):
            _blend_line(pixels, pitch, tops[y], counts[y], weights, y, line)
            _pick_pixels(line, 0, lefts, out, (y - first) * stride)
        else:
            _pick_pixels(pixels, tops[y], lefts, out, (y - first) * stride)


@lean
def _finish_rows(
    levels: Array,
    stride: int,
    width: int,
    rows: int,
    finish: tuple[Array, Array, int, bool],
    out: Array,
    corner: int,
    pitch: int,
) -> None:
    """Writes rows of levels as the output's items. `corner` and `pitch` count its pixels."""
    values, moments, item, planar = finish
    for row in range(rows):
        start, at = row * stride, corner + row * pitch
        if item == 1 and not planar:
            copy(out, 3 * at, levels, start, 3 * width)
        elif item == 1:
            _split(levels[start : start + 3 * width], out, at)
        elif planar and item == 4 and len(moments) > 0 and width >= SPAN:
            _normalize(levels, start, width, moments, out, at)
        else:
            _look_up(levels[start : start + 3 * width], values, item, planar, out, at)


@lean
def corner_if_crop(warp: Array, region: Array, pitch: int) -> int:
    """Where its output begins in the region's pixels, if it is a part of them. Otherwise -1."""
    corner = 0
    for axis in (_X, _Y):
        start, size = warp[SOURCE + axis] + warp[WINDOW + axis] - region[axis], warp[SIZE + axis]
        if warp[SOURCE_SIZE + axis] != warp[SCALED_SIZE + axis] or warp[FLIP + axis]:
            return -1
        if warp[WINDOW_SIZE + axis] != size or not 0 <= start <= region[2 + axis] - size:
            return -1
        corner += start * (pitch if axis == _Y else 3)
    return corner if warp[FILTER] <= filters.LANCZOS and not warp[HOLES] else -1


@lean
def erase(out: Array, warp: Array, fill: Array, noise: Array, planar: bool) -> None:
    """Fills the holes in what `warp_image` wrote. `noise` is the bytes of items, as `fill` is."""
    for number in range(warp[HOLES]):
        _fill_hole(out, warp[SIZE + _X], warp[HOLE_COLUMNS * number :], fill, noise, planar)


@lean
def _fill_hole(
    out: Array, width: int, hole: Array, fill: Array, noise: Array, planar: bool
) -> None:
    item, seed, varies = len(fill) // 3, np.uint64(hole[NOISE_SEED]), hole[NOISE_VARIES]
    plane, step = (len(out) // 3, item) if planar else (item, 3 * item)
    for y in range(hole[HOLE + _Y], hole[HOLE + _Y] + hole[HOLE_SIZE + _Y]):
        first = y * width + hole[HOLE + _X]
        for pixel in range(first, first + hole[HOLE_SIZE + _X]):
            picks = signed(_mix(seed + np.uint64(pixel * varies) * GOLDEN))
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
def taps_of(warp: Array, region: Array, axis: int) -> tuple[Array, Array, Array]:
    """For each output along an axis: its first input, how many it uses, and their weights.

    The weights go by tap, and then by output. All outputs have as many, and even so reach no input
    outside the region. The last output is repeated up to a multiple of ROWS.
    """
    size, wanted = warp[SOURCE_SIZE + axis], warp[WINDOW_SIZE + axis]
    offset, available = warp[SOURCE + axis] - region[axis], region[2 + axis]
    step, outputs = size / warp[SCALED_SIZE + axis], wanted + -wanted % ROWS
    kind, zooms = warp[FILTER], warp[FILTER] == filters.ZOOM
    starts, counts = np.empty(outputs, np.int64), np.empty(outputs, np.int64)
    if kind >= filters.NEAREST:
        weights = np.empty((1, outputs), np.float32)
        _find_picks(warp, axis, starts)
        for output in range(outputs):
            starts[output] = starts[output] + offset if output < wanted else starts[wanted - 1]
            counts[output], weights[0, output] = 1, 1
        return starts, counts, weights
    kind = filters.BILINEAR if zooms or step == 1 else kind
    unit = 1.0 if zooms else max(step, 1.0)
    reach = (1 + kind) * unit
    length = 1 if step == 1 and not zooms else min(int(np.ceil(2 * reach)), available)
    # As floats, so that the loops over the outputs are vectorized.
    centres, firsts = np.empty(outputs, np.float64), np.empty(outputs, np.float64)
    lows, highs = np.empty(outputs, np.float64), np.empty(outputs, np.float64)
    totals, shares = np.empty(outputs, np.float64), np.empty(length * outputs, np.float64)
    for output in range(outputs):
        index = min(output, wanted - 1)
        index = warp[WINDOW + axis] + (wanted - 1 - index if warp[FLIP + axis] else index)
        centre = (index + 0.5) * step - 0.5
        if zooms:
            centre = (warp[ORIGIN + axis] + warp[STRIDE + axis] * index) / (1 << PLACES) - 0.5
        low = max(int(np.floor(centre - reach)) + 1, max(0, -offset))
        high = min(min(int(np.ceil(centre + reach)), size), min(available - offset, low + length))
        start = max(min(low + offset, available - length), 0)
        starts[output], counts[output] = start, high + offset - start
        centres[output], firsts[output], totals[output] = centre, start - offset, 0
        lows[output], highs[output] = low, high
    weights = np.empty((length, outputs), np.float32)
    for tap in range(length):
        own = shares[tap * outputs :]
        for output in range(outputs):
            own[output] = abs(firsts[output] + tap - centres[output]) / unit
        for output in range(outputs if kind == filters.LANCZOS else 0):
            own[output] = _lanczos(own[output])
        for output in range(0 if kind == filters.LANCZOS else outputs):
            own[output] = _filter(own[output], kind == filters.BICUBIC)
        for output in range(outputs):
            place = firsts[output] + tap
            own[output] = own[output] if (lows[output] <= place) & (place < highs[output]) else 0.0
            totals[output] += own[output]
    for tap in range(length):
        own = shares[tap * outputs :]
        for output in range(outputs):
            weights[tap, output] = own[output] / totals[output]
    return starts, counts, weights


@lean
def _find_picks(warp: Array, axis: int, out: Array) -> None:
    """For a filter that copies pixels: the input of each output in the window."""
    kind, size, wanted = warp[FILTER], warp[SOURCE_SIZE + axis], warp[WINDOW_SIZE + axis]
    first, step = warp[WINDOW + axis], size / warp[SCALED_SIZE + axis]
    rough = np.float32(size) / np.float32(warp[SCALED_SIZE + axis])
    # Pillow adds up its steps, and their rounding decides a centre that lies on an edge.
    centre = step / 2
    for _ in range(first if kind == filters.NEAREST else 0):
        centre += step
    for index in range(first, first + wanted):
        if kind == filters.NEAREST:
            pick, centre = int(centre), centre + step
        elif kind == filters.NEAREST_EXACT:
            pick = int(np.float32(index + 0.5) * rough)
        elif kind == filters.NEAREST_FLOOR:
            pick = int(np.float32(index) * rough)
        else:
            pick = _continued(index + (warp[ORIGIN + axis] >> PLACES), size, kind)
        out[first + wanted - 1 - index if warp[FLIP + axis] else index - first] = min(
            pick, size - 1
        )


@inlined
def _lanczos(distance: float) -> float:
    angle = np.pi * distance
    return float(3 * np.sin(angle) * np.sin(angle / 3) / (angle * angle)) if angle > 1e-9 else 1.0


@inlined
def _filter(distance: float, cubic: bool) -> float:
    if not cubic:
        return 1 - distance
    if distance < 1:
        return (1.5 * distance - 2.5) * distance * distance + 1
    return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2


@lean
def _blend_rows(
    pixels: Array,
    pitch: int,
    length: int,
    tops: Array,
    counts: Array,
    weights: Array,
    y: int,
    out: Array,
) -> None:
    """For ROWS output rows from `y` on. A tap that a row does not use has a weight of 0."""
    places, taps = tops[y:], 0
    for row in range(ROWS):
        taps = max(taps, counts[y + row])
    if length < ROWS:
        for index in range(ROWS * length):
            x, row, level = index // ROWS, index % ROWS, np.float32(0)
            for tap in range(taps):
                level += np.float32(pixels[places[row] + tap * pitch + x]) * weights[tap, y + row]
            out[index] = level
        return
    ahead = places[ROWS - 1] - places[0] + taps * pitch
    for begin in range(0, length, ROWS):
        x = min(begin, length - ROWS)  # The last square overlaps the one before.
        square = weigh_rows(pixels, places, x, weights, y)
        for tap in range(1, taps):
            square = add_each(
                square, weigh_rows(pixels, places, tap * pitch + x, weights, tap * len(tops) + y)
            )
        store_columns(out, ROWS * x, square)
        # A cached image comes from main memory, in rows too short for the processor to foresee.
        for turn in range(ROWS * ROWS // LINE_BYTES):
            start = places[np.uintp(begin * ROWS // LINE_BYTES + turn) % np.uintp(ROWS)]
            prefetch(pixels, start + ahead + x)
            prefetch(pixels, start + ahead + x + pitch)


@lean
def _blend_line(
    pixels: Array, pitch: int, top: int, taps: int, weights: Array, y: int, out: Array
) -> None:
    """Makes one row of levels, for a pass that resizes only along y. That needs no transposing."""
    for x in range(len(out) if len(out) < LINE else 0):
        level = np.float32(0)
        for tap in range(taps):
            level += np.float32(pixels[top + tap * pitch + x]) * weights[tap, y]
        out[x] = min(max(int(level + np.float32(0.5)), 0), 255)
    for begin in range(0, 0 if len(out) < LINE else len(out), LINE):
        x = min(begin, len(out) - LINE)
        total = scale(load_line(pixels, top + x), weights[0, y])
        for tap in range(1, taps):
            total = add(total, scale(load_line(pixels, top + tap * pitch + x), weights[tap, y]))
        store_levels(out, x, total)


@lean
def _blend_columns(columns: Array, lefts: Array, weights: Array, out: Array, stride: int) -> None:
    size = 3 * ROWS
    for x in range(0, len(lefts), PIXELS):
        places = lefts[np.uintp(x) :]
        tile = weigh_pixels(columns, places, 0, weights, x)
        for tap in range(1, len(weights)):
            tile = add_each(
                tile, weigh_pixels(columns, places, size * tap, weights, tap * len(lefts) + x)
            )
        store_tile(out, 3 * x, stride, tile)


@lean
def _pick_pixels(pixels: Array, start: int, lefts: Array, out: Array, at: int) -> None:
    if lefts[-1] - lefts[0] == len(lefts) - 1 and (len(lefts) < 2 or lefts[1] > lefts[0]):
        copy(out, at, pixels, start + 3 * lefts[0], 3 * len(lefts))
        return
    if lefts[0] - lefts[-1] == len(lefts) - 1 >= RUN and lefts[1] < lefts[0]:
        for begin in range(0, len(lefts), RUN):
            x = min(begin, len(lefts) - RUN)
            copy_reversed(out, at + 3 * x, pixels, start + 3 * (lefts[0] - x - RUN + 1))
        return
    for x in range(len(lefts)):
        copy(out, at + 3 * x, pixels, start + 3 * lefts[x], 3)


@lean
def _normalize(levels: Array, start: int, width: int, moments: Array, out: Array, at: int) -> None:
    """Gives what `_look_up` would for planar float32, and sooner."""
    for channel in range(3):
        mean, std, line = (
            moments[0, channel],
            moments[1, channel],
            channel * (len(out) // 3) + 4 * at,
        )
        for begin in range(0, width, SPAN):
            x = min(begin, width - SPAN)
            store_run(
                out, line + 4 * x, load_normalized(levels, start + 3 * x + channel, mean, std)
            )


@lean
def _split(line: Array, out: Array, at: int) -> None:
    plane = len(out) // 3
    red, green, blue = out[at:], out[at + plane :], out[at + 2 * plane :]
    for x in range(len(line) // 3):
        red[x], green[x], blue[x] = line[3 * x], line[3 * x + 1], line[3 * x + 2]


@lean
def _look_up(line: Array, values: Array, item: int, planar: bool, out: Array, at: int) -> None:
    plane, step = (len(out) // 3, item) if planar else (item, 3 * item)
    for x in range(len(line) // 3):
        for channel in range(3):
            # Unsigned indices spare Numba's test for negative ones.
            number = 256 * channel + signed(line[np.uintp(3 * x + channel)])
            _copy_item(out, (at + x) * step + channel * plane, values, number, item)


@lean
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
