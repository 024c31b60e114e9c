"""A small real batch, which shows whether a backend works."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from feedline.fields import Array
from feedline_server.codecs.images import Images, inspect
from feedline_server.kernels import changes
from feedline_server.kernels.backend import Backend, Output, Rendering
from feedline_server.kernels.pixel_plan import PixelPlan
from feedline_server.transforms import affine
from feedline_server.transforms.plan import TransformPlan

_SIDE = 48
# The first two are JPEGs, with and without chroma subsampling.
PROBED_JPEGS = 2


def run_in_turn(tasks: Sequence[Callable[[], None]]) -> None:
    for task in tasks:
        task()


def probe_images() -> Images:
    y, x = np.mgrid[:160, :200]
    waves = [np.sin(x / 9), np.cos(y / 7), np.sin((x + y) / 13)]
    pixels = (127 + 100 * np.stack(waves, axis=2)).astype(np.uint8)
    files = []
    for subsampling in ("4:4:4", "4:2:0"):
        Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG", subsampling=subsampling)
        files.append(stream.getvalue())
    return inspect([*files, pixels])[0]


def render_probe(backend: Backend) -> Array:
    """Crops, resizes, flips, recolours and turns, so that every kernel has a part in it."""
    images = probe_images()
    geometry = TransformPlan(images.upright_sizes)
    geometry.crop_or_pad(np.array([37, 21]), np.array([131, 101]))
    geometry.resize(np.array([_SIDE, _SIDE]))
    geometry.flip(np.array([False, True, False]), axis=0)
    amounts, centres = np.array([1.2, 0.8, 0.1]), geometry.sizes / 2
    geometry.recolour(np.array([changes.CONTRAST, changes.BLUR, changes.HUE]), amounts, (3, 3))
    geometry.recolour(np.array([changes.EQUALIZE, changes.SHARPNESS, changes.GREY]), amounts)
    maps = affine.maps_of(10 * amounts, np.zeros((3, 2)), 1, centres, centres)
    geometry.map(amounts > 0.5, maps, True, None)
    plan = PixelPlan(images.upright_sizes, geometry.transforms)
    out = np.zeros((len(amounts), _SIDE, _SIDE, 3), np.uint8)
    offsets = np.arange(len(amounts) + 1) * out[0].size
    backend.render(Rendering(images, [Output(plan, out.ravel(), offsets)]), run_in_turn)
    return out
