"""The tables and launches of a change of colours, for kernels/colour_ops.cu."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.kernels.colour_op import BLUR, CONTRAST, NOTHING, ColourOp
from feedline_server.kernels.cpu.colour_ops import gaussians
from feedline_server.kernels.cuda.program import Program

# The table's columns. SIZE, BLUR_SIZE and WEIGHTS are pairs for x and y, and AMOUNT is a double.
SIZE, PIXELS, KIND, AMOUNT, SUM_OF_GREYS, BLURRED, BLUR_SIZE, WEIGHTS = 0, 2, 3, 4, 5, 6, 7, 9
COLUMNS = 11


def add_colour_op(
    program: Program, colour_op: ColourOp, rows: Array, sizes: Array, pixels: Array
) -> None:
    """Changes the RGB at each offset of `pixels` in place."""
    chosen = colour_op.changes[rows] != NOTHING
    changes, amounts = (
        colour_op.changes[rows[chosen]],
        colour_op.amounts[rows[chosen]].astype(np.float64),
    )
    table, areas = np.zeros((len(changes), COLUMNS), np.int64), sizes[chosen].prod(axis=1)
    table[:, :SUM_OF_GREYS] = np.column_stack(
        [sizes[chosen], pixels[chosen], changes, amounts.view(np.int64)]
    )
    at = program.table(table)
    if (changes == CONTRAST).any():
        program.launch("sum_greys", at, areas, 64)
    if (blurs := changes == BLUR).any():
        table[blurs, BLURRED] = program.scratch(12 * areas[blurs])
        for axis, size in enumerate(colour_op.size):
            first = program.table(gaussians(size, amounts[blurs]))
            table[blurs, BLUR_SIZE + axis] = size
            table[blurs, WEIGHTS + axis] = first + 4 * size * np.arange(blurs.sum())
        program.launch("blur_down", at, areas, 2)
    program.launch("recolour_pixels", at, areas, 4)
