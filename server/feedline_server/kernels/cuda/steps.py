"""The tables and launches of the steps between two passes, for kernels/steps.cu."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.kernels import changes, step, warp
from feedline_server.kernels.cpu.colour import TABLE_SIZE, gaussians
from feedline_server.kernels.cuda.program import Program
from feedline_server.kernels.pixel_plan import PixelPlan
from feedline_server.transforms import filters

# An image's row of the table is its row of the step's, and then:
SUM_OF_GREYS = step.COLUMNS
# The offsets of its pixels, of where the step puts them, and of its table of levels,
PIXELS, MADE, LEVELS = SUM_OF_GREYS + 1, SUM_OF_GREYS + 2, SUM_OF_GREYS + 3
COUNTS = LEVELS + 1  # of a count for each entry of that,
BLURRED = COUNTS + 1  # of a blur's first half,
WEIGHTS = BLURRED + 1  # and of its weights along x and y.
COLUMNS = WEIGHTS + 2
# The kernels make the changes up to this one.
LAST_CHANGE = changes.AFFINE


def lacks_a_kernel(plans: Sequence[PixelPlan]) -> Array:
    """For each image, whether it has a step or a filter that only the CPU backend has."""
    lacks = np.zeros(len(plans[0].regions), bool)
    for one_pass in (each for plan in plans for each in plan.passes):
        lacks |= one_pass.table[:, warp.FILTER] > filters.BICUBIC
        for each in one_pass.steps:
            lacks |= each.table[:, step.CHANGE] > LAST_CHANGE
    return lacks


def add_steps(program: Program, steps: Sequence[step.Step], rows: Array, pixels: Array) -> Array:
    """Takes the offset of each image's RGB, and gives that after the steps."""
    pixels, levels = pixels.copy(), np.zeros_like(pixels)
    for each in steps:
        chosen = np.flatnonzero(each.table[rows, step.CHANGE] != changes.NOTHING)
        table = np.zeros((len(chosen), COLUMNS), np.int64)
        table[:, : step.COLUMNS] = each.table[rows[chosen]]
        change, areas = (
            table[:, step.CHANGE],
            table[:, step.MADE_SIZE : step.BLUR_SIZE].prod(axis=1),
        )
        table[:, PIXELS] = pixels[chosen]
        # Only these cannot work in place.
        moves = change >= changes.SHARPNESS
        pixels[chosen[moves]] = program.scratch(3 * areas[moves])
        begun = chosen[table[:, step.BEGINS_TABLE] != 0]
        levels[begun] = program.scratch(np.full(len(begun), TABLE_SIZE))
        table[:, MADE], table[:, LEVELS] = pixels[chosen], levels[chosen]
        at = program.table(table)
        _add_lookups(program, table, at, areas)
        _add_blurs(program, table, at, areas)
        if ((change > changes.EQUALIZE) | (table[:, step.ENDS_TABLE] != 0)).any():
            program.launch("change_pixels", at, areas, 4)
    return pixels


def _add_lookups(program: Program, table: Array, at: int, areas: Array) -> None:
    change = table[:, step.CHANGE]
    if (counts := (change == changes.AUTOCONTRAST) | (change == changes.EQUALIZE)).any():
        first = program.table(np.zeros((counts.sum(), TABLE_SIZE), np.uint32))
        table[counts, COUNTS] = first + 4 * TABLE_SIZE * np.arange(counts.sum())
    if (counts | (change == changes.CONTRAST)).any():
        program.launch("count_levels", at, areas, 64)
    if (change <= changes.EQUALIZE).any():
        program.launch("fill_levels", at, np.full(len(table), TABLE_SIZE))


def _add_blurs(program: Program, table: Array, at: int, areas: Array) -> None:
    if (blurs := table[:, step.CHANGE] == changes.BLUR).any():
        table[blurs, BLURRED] = program.scratch(12 * areas[blurs])
        sigmas = table[blurs, step.AMOUNT].view(np.float64)
        for axis, size in enumerate(table[0, step.BLUR_SIZE :][:2].tolist()):
            first = program.table(gaussians(size, sigmas))
            table[blurs, WEIGHTS + axis] = first + 4 * size * np.arange(blurs.sum())
        program.launch("blur_down", at, areas, 2)
