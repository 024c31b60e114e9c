"""One pass over the pixels: crop, resize, crop again, flip and pad, for each image of a batch."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline.wire import limits
from feedline_server.kernels.step import Step
from feedline_server.transforms import filters
from feedline_server.transforms.affine import PLACES
from feedline_server.transforms.base import Erase, Fill

# The columns of a warp's table, each a pair for x and y:
SOURCE = 0  # The corner of the rectangle that is resized. No pixel outside it is used.
SOURCE_SIZE = 2
SCALED_SIZE = 4  # What that rectangle is resized to.
WINDOW = 6  # The corner of the part of the resized rectangle that is kept.
WINDOW_SIZE = 8
AT = 10  # Where the window lands in the output. The rest is fill.
SIZE = 12  # Of the output.
FLIP = 14  # Whether the window is mirrored.
FILTER = 16  # Alone: one of those in transforms/filters.py.
# For a zoom or a continued edge, with `affine.PLACES` binary places: where in the rectangle the
# first resized pixel's centre lies, and how far the next one is.
ORIGIN, STRIDE = 17, 19
HOLES = 21  # Alone: how many times the rest is repeated.
HOLE = 22  # The corner of a rectangle of the output that is fill, whatever is under it.
HOLE_SIZE = 24
NOISE_SEED = 26  # Alone. Unless it is 0, the hole is noise in place of fill.
NOISE_VARIES = 27  # Alone: whether each pixel has noise of its own.
HOLE_COLUMNS = 6
COLUMNS = HOLE + limits.ERASED_RECTANGLES * HOLE_COLUMNS


class Warp:
    """Starts as the identity. Every method takes pairs for x and y, one for all or one each."""

    def __init__(self, sizes: Array) -> None:
        self.table = np.zeros((len(sizes), COLUMNS), np.int64)
        for column in (SOURCE_SIZE, SCALED_SIZE, WINDOW_SIZE, SIZE):
            self[column][:] = sizes
        # These three follow from the pipeline alone. If a batch's other images could decide where a
        # pass ends, they would change a sample's rounding.
        self.resized = self.flipped = False
        self.fill: Fill | None = None
        # Whether `fill` is in the units that Normalize gives, in place of levels.
        self.fill_is_normalized = False
        self.erased = self.noise_is_normalized = False
        # Whether it is still the identity, by the pipeline alone.
        self.is_new = True
        # Done to the output, which is then never the last pass's.
        self.steps: list[Step] = []
        # The part of each input that is in memory: x, y, width and height. Its plan sets this.
        self.regions = np.empty((0, 4), np.int64)

    def __getitem__(self, column: int) -> Array:
        return self.table[:, column : column + 2]

    def resize(self, sizes: Array, kinds: Array | int) -> None:
        """Only as a pass's first resize, and before any fill."""
        self[SOURCE][:] += self[WINDOW]
        self[SOURCE_SIZE][:] = self[WINDOW_SIZE]
        self[WINDOW][:] = 0
        for column in (SCALED_SIZE, WINDOW_SIZE, SIZE):
            self[column][:] = sizes
        self.table[:, FILTER], self.resized = kinds, True

    def zoom(self, sizes: Array, origins: Array, strides: Array) -> None:
        """As `resize`, and also before any flip. A pixel whose centre is outside is fill."""
        self.resize(sizes, filters.ZOOM)
        self[ORIGIN][:], self[STRIDE][:] = origins, strides
        low = np.clip(-(origins // strides), 0, sizes)
        high = np.clip(-((origins - (self[SOURCE_SIZE] << PLACES)) // strides), 0, sizes)
        self.crop_or_pad(low, high - low)
        self.crop_or_pad(-low, sizes)

    def continue_edges(self, corners: Array, sizes: Array, kind: int) -> None:
        """As `crop_or_pad` with no fill, where a zoom could stand."""
        self.resize(sizes, kind)
        self[ORIGIN][:], self[STRIDE][:] = corners << PLACES, 1 << PLACES

    def crop_or_pad(self, corners: Array, sizes: Array) -> None:
        """Keeps a rectangle of the output, which may reach outside it."""
        at, end = self[AT], self[AT] + self[WINDOW_SIZE]
        low, high = np.maximum(at, corners), np.minimum(end, corners + sizes)
        visible = (high > low).all(axis=1, keepdims=True)
        self[WINDOW][:] += np.where(self[FLIP], end - high, low - at) * visible
        self[WINDOW_SIZE][:] = (high - low) * visible
        self[AT][:] = (low - corners) * visible
        self[SIZE][:] = sizes

    def erase(self, hole: Erase) -> None:
        own = self.table[:, HOLE_COLUMNS * hole.number :]
        own[:, HOLE:HOLE_SIZE], own[:, HOLE_SIZE:NOISE_SEED] = hole.corners, hole.sizes
        own[:, NOISE_SEED] = 0 if hole.seeds is None else hole.seeds
        own[:, NOISE_VARIES] = not hole.is_flat
        self.table[:, HOLES], self.erased = hole.number + 1, True

    def narrow(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Makes only this part of the output, or all of one with a hole. Gives the corners."""
        if self.erased:
            return np.zeros_like(low), self[SIZE]
        self.crop_or_pad(low, high - low)
        return low, high

    def flip(self, mirrored: Array) -> None:
        self[AT][:] = np.where(mirrored, self[SIZE] - self[AT] - self[WINDOW_SIZE], self[AT])
        self[FLIP][:] ^= mirrored
        self.flipped = True

    def needed(self) -> tuple[Array, Array]:
        """The corners of the part of each input that the output needs, which is never empty."""
        kinds, scale = self.table[:, FILTER, None], self[SOURCE_SIZE] / self[SCALED_SIZE]
        radius = np.where(kinds <= filters.LANCZOS, 1 + kinds, 1)
        reach = np.where(scale == 1, 0, np.maximum(scale, 1)) * radius
        low = np.floor(self[WINDOW] * scale - reach)
        high = np.ceil((self[WINDOW] + self[WINDOW_SIZE]) * scale + reach)
        if self[STRIDE].any():  # Then all the images have one filter.
            first = self[ORIGIN] + self[STRIDE] * self[WINDOW]
            last = first + self[STRIDE] * (self[WINDOW_SIZE] - 1)
            low, high = (first >> PLACES) - 1, (last >> PLACES) + 2
            if kinds[0] != filters.ZOOM:  # What lies past an edge comes from before it.
                low, high = np.minimum(low, 2 * self[SOURCE_SIZE] - high), np.maximum(high, -low)
        low = np.clip(low, 0, self[SOURCE_SIZE] - 1)
        high = np.clip(high, low + 1, self[SOURCE_SIZE])
        return self[SOURCE] + low.astype(np.int64), self[SOURCE] + high.astype(np.int64)
