"""A change of colours, which is made to a pass's whole output before the next pass."""

from __future__ import annotations

from typing import NamedTuple

from feedline.fields import Array

NOTHING, BRIGHTNESS, CONTRAST, SATURATION, HUE, GREY, BLUR, SOLARIZE = range(8)


class ColourOp(NamedTuple):
    # For each image: what is done, and its factor, turn, sigma or threshold.
    changes: Array
    amounts: Array
    # Of a blur, along x and y.
    size: tuple[int, int] = (1, 1)
