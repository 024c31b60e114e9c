"""The tables and launches of a pass, for kernels/warp.cu."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.kernels import warp
from feedline_server.kernels.cuda.program import Program
from feedline_server.kernels.pixel_plan import Finish, PixelPlan

# An image's row of the table is its row of the warp's, and then:
REGION = warp.COLUMNS  # The corner of the part of the input that is in memory,
REGION_SIZE = REGION + 2  # its size,
INPUT = REGION + 4  # the offset of that corner,
STEPS = INPUT + 1  # and the bytes to the next pixel along x and along y.
MOST_TAPS = STEPS + 2  # For one output, along x and y.
TAPS = MOST_TAPS + 2  # Offsets of room for those.
OUTPUT, VALUES, NOISE, ITEM_SIZE, PLANAR, COLUMNS = range(TAPS + 2, TAPS + 8)

# One thread sums all of a pixel's inputs. With more than this, the CPU is sooner.
_INPUTS_PER_PIXEL = 1 << 16


def shrinks_too_far(plans: Sequence[PixelPlan]) -> Array:
    """For each image, whether some pass is no work for a GPU."""
    inputs = [_most_taps(each.table).prod(axis=1) for plan in plans for each in plan.passes]
    too_far: Array = np.max(inputs, axis=0) > _INPUTS_PER_PIXEL
    return too_far


def add_warp(
    program: Program,
    one_pass: warp.Warp,
    rows: Array,
    inputs: Array,
    outputs: Array,
    finish: Finish,
) -> None:
    """`inputs` has the columns from REGION up to MOST_TAPS."""
    warps, table = one_pass.table[rows], np.empty((len(rows), COLUMNS), np.int64)
    windows, most = warps[:, warp.WINDOW_SIZE : warp.WINDOW_SIZE + 2], _most_taps(warps)
    values = np.column_stack([finish.values, finish.fill_for(one_pass)])
    table[:, :REGION], table[:, REGION:MOST_TAPS], table[:, MOST_TAPS:TAPS] = warps, inputs, most
    table[:, TAPS:OUTPUT] = program.scratch((4 * windows * (2 + most)).ravel()).reshape(-1, 2)
    table[:, OUTPUT] = outputs
    table[:, VALUES] = program.table(_as_words(values))
    is_noisy = warps[:, warp.NOISE_SEED].any()
    table[:, NOISE] = program.table(_as_words(finish.noise_for(one_pass))) if is_noisy else 0
    table[:, ITEM_SIZE:] = finish.dtype.itemsize, finish.planar
    at = program.table(table)
    program.launch("find_taps", at, windows.sum(axis=1))
    program.launch("warp_pixels", at, warps[:, warp.SIZE] * warps[:, warp.SIZE + 1], 4)


def _as_words(values: Array) -> Array:
    return values.view(f"u{values.itemsize}").astype(np.uint32)


def _most_taps(warps: Array) -> Array:
    sources = warps[:, warp.SOURCE_SIZE : warp.SOURCE_SIZE + 2]
    steps = sources / warps[:, warp.SCALED_SIZE : warp.SCALED_SIZE + 2].clip(1)
    spans = np.ceil(2 * np.maximum(steps, 1) * (1 + warps[:, warp.FILTER, None]))
    most: Array = np.where(steps == 1, 1, np.minimum(spans, sources)).astype(np.int64)
    return most
