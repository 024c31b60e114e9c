"""A small real batch, which warms a backend up and shows whether it works."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from feedline.fields import Array
from feedline_server.backends.base import Backend, Rendering
from feedline_server.backends.headers import inspect
from feedline_server.backends.jpeg.marks import marks_of
from feedline_server.geometry.scene import Scene

_SIDE = 48


def run_in_turn(tasks: Sequence[Callable[[], None]]) -> None:
    for task in tasks:
        task()


def render_probe(backend: Backend, indexed: bool = False) -> Array:
    """Crops, resizes and flips a JPEG with and without chroma subsampling."""
    y, x = np.mgrid[:160, :200]
    waves = [np.sin(x / 9), np.cos(y / 7), np.sin((x + y) / 13)]
    picture = Image.fromarray((127 + 100 * np.stack(waves, axis=2)).astype(np.uint8))
    images = []
    for subsampling in ("4:4:4", "4:2:0"):
        picture.save(stream := io.BytesIO(), "JPEG", quality=90, subsampling=subsampling)
        data = stream.getvalue()
        images.append(inspect(data, marks_of(data) if indexed else None))
    scene = Scene(np.array([image.upright_size for image in images]))
    scene.reframe(np.array([37, 21]), np.array([131, 101]))
    scene.resize(np.array([_SIDE, _SIDE]))
    scene.flip(np.array([False, True]))
    out = np.zeros((len(images), _SIDE, _SIDE, 3), np.uint8)
    offsets = np.arange(len(images) + 1) * out[0].size
    backend.render(Rendering(images, scene, out.ravel(), offsets), run_in_turn)
    return out
