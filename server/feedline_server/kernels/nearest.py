"""The geometry of a mask: for each output row and column, the input's that is nearest.

It follows the ops one by one, since a fused flip and resize would break ties the other way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.fields import Array

OUTSIDE = -1


class Step(NamedTuple):
    """One op, with a row for each image. With no corners, it is a resize."""

    sizes: Array
    corners: Array | None = None
    flipped: Array | None = None


def picks(steps: Sequence[Step], row: int, axis: int, size: int) -> Array:
    """Along x (axis 0) or y, the input index of each output index, or OUTSIDE."""
    # From the output backwards, so that no size in between costs memory.
    sizes = [size, *(int(step.sizes[row, axis]) for step in steps)]
    index, inside = np.arange(sizes[-1]), np.ones(sizes[-1], bool)
    for step, before, after in reversed(list(zip(steps, sizes, sizes[1:], strict=False))):
        if step.flipped is not None:
            index = before - 1 - index if axis == 0 and step.flipped[row] else index
        elif step.corners is not None:
            index = index + step.corners[row, axis]
            inside &= (index >= 0) & (index < before)
        else:
            index = ((index + 0.5) * before / after).astype(np.int64)
    return np.where(inside, index, OUTSIDE)
