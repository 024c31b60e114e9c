"""Draws SSD's crops, which takes too many attempts for whole arrays at a time."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.draws import GOLDEN, mix
from feedline_server.jit.compiled import compiled, inlined, inner

_mix = inlined(mix)
# torchvision tries for ever, which need not end if no option leaves the image as it is.
_CROP_ROUNDS = 100


def draw_crops(
    corners: Array,
    counts: Array,
    sizes: Array,
    seeds: Array,
    bounds: Array,
    options: Array,
    trials: int,
) -> Array:
    """Returns each image's crop as x0, y0, x1, y1. Image i has `counts[i]` of the boxes.

    `bounds` is the least and the most of the scale, and then of the aspect ratio.
    """
    crops = np.hstack([np.zeros_like(sizes), sizes])
    boxes = np.ascontiguousarray(corners.reshape(-1, 4))
    _draw_crops(boxes, offsets_of(counts), seeds, bounds, options, trials, crops)
    return crops


@inner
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


@inner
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
