"""The ways that an output pixel is made from the input's pixels around its place."""

from __future__ import annotations

from typing import Any

import numpy as np

# Pillow's filters, which a resize widens against aliasing. Each reaches a pixel further.
BILINEAR, BICUBIC, LANCZOS = range(3)
# Bilinear with no widening, at any scale and shift.
ZOOM = 3
# The rest copy one pixel. These take the one under the output's centre, and differ in their
# rounding where that lies on an edge: the first is Pillow's, and the second torch's.
NEAREST, NEAREST_EXACT = 4, 5
# torch's "nearest", which takes the one under the output's corner.
NEAREST_FLOOR = 6
# These only shift, and continue the input past its edges as NumPy's `pad` does.
EDGE, REFLECT, SYMMETRIC = range(7, 10)


def continued(index: Any, size: int, kind: int) -> Any:
    """The index within `size` that stands for one, or an array of them, that may be outside."""
    if kind == EDGE:
        return np.minimum(np.maximum(index, 0), size - 1)
    repeats = int(kind == SYMMETRIC)
    period = max(2 * (size - 1 + repeats), 1)
    return np.minimum(index % period, period - repeats - index % period)
