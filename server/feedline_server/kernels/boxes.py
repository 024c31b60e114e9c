"""The boxes of a batch, which follow its images through every op."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.jit.compiled import compiled
from feedline_server.plan.keys import GOLDEN, mix

_mix = compiled(mix)
# torchvision tries for ever, which need not end if no option leaves the image as it is.
_CROP_ROUNDS = 100


class Boxes:
    def __init__(self, corners: Array, counts: Array) -> None:
        # Shape (boxes, 2, 2): x0, y0, then x1, y1.
        self.corners = corners.astype(np.float64).reshape(-1, 2, 2)
        self.first_counts = counts
        # Each box's row in the batch, and its place among the boxes that were read.
        self.rows = np.repeat(np.arange(len(counts)), counts)
        self.kept = np.arange(len(self.rows))

    @property
    def counts(self) -> Array:
        return np.bincount(self.rows, minlength=len(self.first_counts))

    def each(self, pairs: Array) -> Array:
        """A pair for all the images, or one for each, made to fit `corners`."""
        return pairs if pairs.ndim == 1 else pairs[self.rows, None]

    def scale(self, factors: Array) -> None:
        self.corners *= self.each(factors)

    def reframe(self, corners: Array, sizes: Array) -> None:
        self.corners = np.clip(self.corners - self.each(corners), 0, self.each(sizes))
        delivered = self.corners.astype(np.float32)
        self.keep((delivered[:, 1] - delivered[:, 0]).min(axis=1) > 0)

    def flip(self, chosen: Array, widths: Array) -> None:
        mirrored = widths[self.rows, None] - self.corners[:, ::-1, 0]
        self.corners[:, :, 0] = np.where(chosen[self.rows, None], mirrored, self.corners[:, :, 0])

    def keep(self, chosen: Array) -> None:
        self.corners, self.rows, self.kept = (
            self.corners[chosen],
            self.rows[chosen],
            self.kept[chosen],
        )

    def draw_crops(
        self, sizes: Array, seeds: Array, bounds: Array, options: Array, trials: int, active: Array
    ) -> Array:
        """SSD's crop of each image, as x0, y0, x1, y1. Drops the boxes whose centre it misses.

        `bounds` is the least and the most of the scale, and then of the aspect ratio.
        """
        crops = np.hstack([np.zeros_like(sizes), sizes])
        corners = np.ascontiguousarray(self.corners.reshape(-1, 4))
        drawn = crops.copy()
        _draw_crops(corners, offsets_of(self.counts), seeds, bounds, options, trials, drawn)
        crops[active] = drawn[active]
        centres, around = self.corners.mean(axis=1), crops[self.rows]
        self.keep(((around[:, :2] < centres) & (centres < around[:, 2:])).all(axis=1))
        return crops


@compiled
def _uniform(state: Array) -> float:
    state[0] += GOLDEN
    return float(_mix(state[0]) >> np.uint64(11)) * 2.0**-53


@compiled
def _draw_crops(
    boxes: Array,
    offsets: Array,
    seeds: Array,
    bounds: Array,
    options: Array,
    trials: int,
    crops: Array,
) -> None:
    for row in range(len(crops)):
        state, own = seeds[row : row + 1].copy(), boxes[offsets[row] : offsets[row + 1]]
        for _ in range(_CROP_ROUNDS if len(own) else 0):
            least_overlap = options[int(_uniform(state) * len(options))]
            if least_overlap >= 1 or _try_crops(
                own, state, bounds, least_overlap, trials, crops[row]
            ):
                break


@compiled
def _try_crops(
    boxes: Array, state: Array, bounds: Array, least_overlap: float, trials: int, crop: Array
) -> bool:
    """`crop` comes as the whole image, and is changed only on success."""
    for _ in range(trials):
        width = int(crop[2] * (bounds[0] + (bounds[1] - bounds[0]) * _uniform(state)))
        height = int(crop[3] * (bounds[0] + (bounds[1] - bounds[0]) * _uniform(state)))
        if width == 0 or height == 0 or not bounds[2] <= width / height <= bounds[3]:
            continue
        left, top = (
            int((crop[2] - width) * _uniform(state)),
            int((crop[3] - height) * _uniform(state)),
        )
        right, bottom = left + width, top + height
        for x0, y0, x1, y1 in boxes:
            if left < (x0 + x1) / 2 < right and top < (y0 + y1) / 2 < bottom:
                shared = (min(x1, right) - max(x0, left)) * (min(y1, bottom) - max(y0, top))
                if shared / ((x1 - x0) * (y1 - y0) + width * height - shared) >= least_overlap:
                    crop[0], crop[1], crop[2], crop[3] = left, top, right, bottom
                    return True
    return False
