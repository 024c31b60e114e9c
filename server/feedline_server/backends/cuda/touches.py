"""The tables and launches of a change of colours, for kernels/touch.cu."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline_server.backends.cpu.touch import gaussians
from feedline_server.backends.cuda.program import Program
from feedline_server.geometry.touch import BLUR, CONTRAST, NOTHING, Touch

# The table's columns. SIZE, BLUR_SIZE and WEIGHTS are pairs for x and y, and AMOUNT is a double.
SIZE, PIXELS, KIND, AMOUNT, SUM_OF_GREYS, BLURRED, BLUR_SIZE, WEIGHTS = 0, 2, 3, 4, 5, 6, 7, 9
COLUMNS = 11


def add_touch(program: Program, touch: Touch, rows: Array, sizes: Array, pixels: Array) -> None:
    """Changes the RGB at each offset of `pixels` in place."""
    chosen = touch.kinds[rows] != NOTHING
    kinds, amounts = touch.kinds[rows[chosen]], touch.amounts[rows[chosen]].astype(np.float64)
    table, areas = np.zeros((len(kinds), COLUMNS), np.int64), sizes[chosen].prod(axis=1)
    table[:, :SUM_OF_GREYS] = np.column_stack(
        [sizes[chosen], pixels[chosen], kinds, amounts.view(np.int64)]
    )
    at = program.table(table)
    if (kinds == CONTRAST).any():
        program.launch("sum_greys", at, areas, 64)
    if (blurs := kinds == BLUR).any():
        table[blurs, BLURRED] = program.scratch(12 * areas[blurs])
        for axis, size in enumerate(touch.size):
            first = program.table(gaussians(size, amounts[blurs]))
            table[blurs, BLUR_SIZE + axis] = size
            table[blurs, WEIGHTS + axis] = first + 4 * size * np.arange(blurs.sum())
        program.launch("blur_down", at, areas, 2)
    program.launch("touch_pixels", at, areas, 4)
