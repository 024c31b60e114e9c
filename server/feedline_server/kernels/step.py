"""What is done to each image between two passes: a change of colours, or a map."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from feedline.fields import Array
from feedline_server.kernels import changes
from feedline_server.transforms import affine, filters
from feedline_server.transforms.base import BLACK, Affine, Recolour

# The columns of a step's table:
CHANGE = 0
AMOUNT = 1  # The bits of up to three float64: factors, a turn, a sigma, a threshold or bits.
SIZE = 4  # The width and height of the part of the image that it is given,
MADE_SIZE = 6  # and of the part that it makes.
BLUR_SIZE = 8
BEGINS_TABLE, ENDS_TABLE = 10, 11  # Whether it is the first, and the last, of a run of lookups.
LOOKUP = 12  # Six numbers, as `affine.lookups_of` gives them. For a projective map, only a shift.
FILTER = 18
HAS_HARD_EDGE = 19
FADES = 20  # If not, whether the edge is blended with the fill.
FILL = 21  # Three levels.
IS_PROJECTIVE = 24
INVERSE = 25  # The bits of nine float64: that map's inverse,
MADE_AT = 34  # and the corner of the part that it makes.
COLUMNS = 36


class Step:
    def __init__(self, transform: Recolour | Affine, sizes: Array) -> None:
        """`sizes` are those of the images before it."""
        self.table = table = np.zeros((len(sizes), COLUMNS), np.int64)
        self._sizes, self._is_affine = sizes, isinstance(transform, Affine)
        self._inverses: Array | None = None
        if isinstance(transform, Recolour):
            amounts = np.atleast_2d(transform.amounts.T).T
            table[:, CHANGE], table[:, BLUR_SIZE:BEGINS_TABLE] = transform.changes, transform.size
            table.view(np.float64)[:, AMOUNT : AMOUNT + amounts.shape[1]] = amounts
            return
        is_other = transform.is_projective or transform.has_hard_edge
        table[:, CHANGE] = (changes.OTHER_MAP if is_other else changes.AFFINE) * transform.chosen
        table[:, FILTER] = transform.filters
        table[:, HAS_HARD_EDGE:INVERSE] = (
            transform.has_hard_edge,
            transform.fill is not None,
            *(transform.fill or BLACK),
            transform.is_projective,
        )
        if transform.is_projective:
            self._inverses = affine.inverses_of(transform.maps)
            table.view(np.float64)[:, INVERSE:MADE_AT] = self._inverses.reshape(-1, 9)
        else:
            table[:, LOOKUP:FILTER] = affine.lookups_of(transform.maps).reshape(-1, 6)

    def narrow(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The corners of the part of each input that it needs, to make this part of its output."""
        change = self.table[:, CHANGE, None]
        if self._is_affine:
            sources = self._sources_of(affine.corners_of(low, high - 1))
            reach = 1 + (self.table[:, FILTER, None] == filters.BICUBIC)
            low = np.where(change, sources.min(axis=1) - reach, low)
            high = np.where(change, sources.max(axis=1) + reach + 1, high)
        else:
            margins = self.table[:, BLUR_SIZE : BLUR_SIZE + 2] // 2 * (change == changes.BLUR)
            margins += change == changes.SHARPNESS
            margins += self._sizes * ((change >= changes.CONTRAST) & (change <= changes.EQUALIZE))
            low, high = low - margins, high + margins
        low = np.minimum(np.maximum(low, 0), self._sizes - 1)
        return low, np.maximum(np.minimum(high, self._sizes), low + 1)

    def place(self, low: Array, high: Array, wanted: tuple[Array, Array]) -> tuple[Array, Array]:
        """Takes the part of each input that will be in memory. Gives that of each output.

        A change of colours is made in place, so only a map makes just the `wanted` part.
        """
        self.table[:, SIZE:MADE_SIZE] = high - low
        if self._is_affine:
            lookups = self.table[:, LOOKUP:FILTER].reshape(-1, 2, 3)
            first = affine.mapped(lookups, wanted[0][:, None])[:, 0] - (low << affine.PLACES)
            self.table[:, [LOOKUP + 2, LOOKUP + 5]], self.table[:, MADE_AT:] = first, wanted[0]
            is_moved = self.table[:, CHANGE, None]
            low, high = np.where(is_moved, wanted[0], low), np.where(is_moved, wanted[1], high)
        self.table[:, MADE_SIZE:BLUR_SIZE] = high - low
        return low, high

    def _sources_of(self, corners: Array) -> Array:
        """Input pixels that surround all those under a rectangle with these corner pixels."""
        if self._inverses is None:
            lookups = self.table[:, LOOKUP:FILTER].reshape(-1, 2, 3)
            return affine.mapped(lookups, corners) >> affine.PLACES
        depths = affine.mapped(self._inverses, corners + 0.5)[..., 2:]
        sources = affine.projected(self._inverses, corners + 0.5).clip(-affine.FAR, affine.FAR)
        whole = affine.corners_of(np.zeros_like(self._sizes), self._sizes)
        is_in_sight = (depths > affine.HORIZON).all(axis=1, keepdims=True)
        return np.where(is_in_sight, np.floor(sources).astype(np.int64), whole)


def join_tables(steps: Sequence[Step]) -> None:
    """Marks where each image's runs of lookups begin and end, passing over steps that skip it."""
    for column, ordered in ((BEGINS_TABLE, steps), (ENDS_TABLE, steps[::-1])):
        is_in_run = np.zeros(1, bool)
        for step in ordered:
            change = step.table[:, CHANGE]
            is_lookup = (change >= changes.BRIGHTNESS) & (change <= changes.EQUALIZE)
            step.table[:, column] = is_lookup & ~is_in_run
            is_in_run = np.where(change == changes.NOTHING, is_in_run, is_lookup)
