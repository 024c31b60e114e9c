"""What is done to each image between two passes: a change of colours, or an affine map."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.kernels import changes
from feedline_server.transforms import affine
from feedline_server.transforms.base import BLACK, Affine, Recolour

# The columns of a step's table:
CHANGE = 0
AMOUNT = 1  # The bits of a float64: a factor, a turn, a sigma, a threshold or a count of bits.
SIZE = 2  # The width and height of the part of the image that it is given,
MADE_SIZE = 4  # and of the part that it makes.
BLUR_SIZE = 6
BEGINS_TABLE, ENDS_TABLE = 8, 9  # Whether it is the first, and the last, of a run of lookups.
LOOKUP = 10  # Six numbers, as `affine.lookups_of` gives them.
IS_BILINEAR = 16
FADES = 17  # Whether the edge is blended with the fill.
FILL = 18  # Three levels.
COLUMNS = 21


class Step:
    def __init__(self, transform: Recolour | Affine, sizes: Array) -> None:
        """`sizes` are those of the images before it."""
        self.table = table = np.zeros((len(sizes), COLUMNS), np.int64)
        self._sizes, self._is_affine = sizes, isinstance(transform, Affine)
        if isinstance(transform, Affine):
            table[:, CHANGE] = changes.AFFINE * transform.chosen
            table[:, LOOKUP:IS_BILINEAR] = affine.lookups_of(transform.maps).reshape(-1, 6)
            table[:, IS_BILINEAR:] = (
                transform.is_bilinear,
                transform.fill is not None,
                *(transform.fill or BLACK),
            )
        else:
            table[:, CHANGE] = transform.changes
            table[:, AMOUNT] = transform.amounts.astype(np.float64).view(np.int64)
            table[:, BLUR_SIZE : BLUR_SIZE + 2] = transform.size

    def narrow(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The corners of the part of each input that it needs, to make this part of its output."""
        change = self.table[:, CHANGE, None]
        if self._is_affine:
            lookups = self.table[:, LOOKUP:IS_BILINEAR].reshape(-1, 2, 3)
            sources = affine.mapped(lookups, affine.corners_of(low, high - 1)) >> affine.PLACES
            low = np.where(change, sources.min(axis=1) - 1, low)
            high = np.where(change, sources.max(axis=1) + 2, high)
        else:
            margins = self.table[:, BLUR_SIZE : BLUR_SIZE + 2] // 2 * (change == changes.BLUR)
            margins += change == changes.SHARPNESS
            margins += self._sizes * ((change >= changes.CONTRAST) & (change <= changes.EQUALIZE))
            low, high = low - margins, high + margins
        low = np.minimum(np.maximum(low, 0), self._sizes - 1)
        return low, np.maximum(np.minimum(high, self._sizes), low + 1)

    def place(self, low: Array, high: Array, wanted: tuple[Array, Array]) -> tuple[Array, Array]:
        """Takes the part of each input that will be in memory. Gives that of each output.

        A change of colours is made in place, so only an affine map makes just the `wanted` part.
        """
        self.table[:, SIZE:MADE_SIZE] = high - low
        if self._is_affine:
            lookups = self.table[:, LOOKUP:IS_BILINEAR].reshape(-1, 2, 3)
            first = affine.mapped(lookups, wanted[0][:, None])[:, 0] - (low << affine.PLACES)
            self.table[:, [LOOKUP + 2, LOOKUP + 5]] = first
            is_moved = self.table[:, CHANGE, None]
            low, high = np.where(is_moved, wanted[0], low), np.where(is_moved, wanted[1], high)
        self.table[:, MADE_SIZE:BLUR_SIZE] = high - low
        return low, high


def join_tables(steps: Sequence[Step]) -> None:
    """Marks where each image's runs of lookups begin and end, passing over steps that skip it."""
    for column, ordered in ((BEGINS_TABLE, steps), (ENDS_TABLE, steps[::-1])):
        is_in_run = np.zeros(1, bool)
        for step in ordered:
            change = step.table[:, CHANGE]
            is_lookup = (change >= changes.BRIGHTNESS) & (change <= changes.EQUALIZE)
            step.table[:, column] = is_lookup & ~is_in_run
            is_in_run = np.where(change == changes.NOTHING, is_in_run, is_lookup)
