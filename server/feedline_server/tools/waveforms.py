"""Pictures of sound, for a contact sheet."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageOps

from feedline.fields import Array

_QUIET, _MIDDLE, _LOUD = (10, 10, 40), (190, 55, 120), (255, 240, 170)


def picture_of_sound(values: Array, width: int) -> Image.Image:
    """A waveform from -1 to 1, or a spectrum with its low bands at the bottom."""
    height = width // 2
    if not values.size:
        levels: Array = np.zeros((1, 1))
    elif values.ndim == 1:
        starts = np.arange(width) * len(values) // width
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        rows = np.linspace(1, -1, height)[:, None]
        levels = 1.0 * ((low - 1 / height <= rows) & (rows <= high + 1 / height))
    else:
        levels = ((values - values.min()) / (np.ptp(values) or 1)).T[::-1]
    grey = Image.fromarray((255 * levels).astype(np.uint8)).resize(
        (width, height), Image.Resampling.BOX
    )
    return ImageOps.colorize(grey, _QUIET, _LOUD, _MIDDLE)
