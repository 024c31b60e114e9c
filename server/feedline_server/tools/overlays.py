"""Draws a sample's masks, boxes and keypoints over a tile of a contact sheet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from feedline.errors import printable
from feedline.fields import Array
from feedline_server.engine.compile import Program
from feedline_server.types.base import Schema, of_type
from feedline_server.types.boxes import Boxes
from feedline_server.types.classes import Class, classes_of
from feedline_server.types.keypoints import Keypoints
from feedline_server.types.masks import InstanceMasks, Mask

_POINT_RADIUS = 3


def tint_masks(tile: Image.Image, sample: Mapping[str, Array], schema: Schema) -> Image.Image:
    """Class 0 is left clear, and ignored pixels are white. Each instance has its own colour."""
    pixels = np.array(tile)
    for name, field in schema.items():
        mask = sample.get(name)
        if isinstance(field.type, InstanceMasks) and mask is not None and mask.size:
            _tint(pixels, (np.argmax(mask != 0, axis=0) + 1) * mask.any(axis=0), None)
        elif (
            (isinstance(field.type, Mask) or name == "mask") and mask is not None and mask.ndim == 2
        ):
            _tint(pixels, np.nan_to_num(mask).astype(np.int64), field.fill or None)
    return Image.fromarray(pixels)


def _tint(pixels: Array, mask: Array, ignored: float | None) -> None:
    down, across = (
        ((np.arange(shown) + 0.5) * own / shown).astype(int)
        for shown, own in zip(pixels.shape, mask.shape, strict=False)
    )
    mask = mask[np.ix_(down, across)]
    values, places = np.unique(mask, return_inverse=True)
    colours = np.array([(255, 255, 255) if v == ignored else _colour(int(v)) for v in values])
    tinted = (pixels + colours[places.reshape(mask.shape)]) // 2
    pixels[mask != 0] = tinted[mask != 0]


def draw_annotations(
    tile: Image.Image,
    frame: Sequence[int],
    sample: Mapping[str, Array],
    program: Program,
    font: Any,
) -> None:
    """`frame` is the width and height that the sample's coordinates refer to."""
    draw, scale, schema = ImageDraw.Draw(tile), np.divide(tile.size, frame), program.schema
    for name in of_type(schema, Boxes):
        labels = [
            field
            for field in schema.values()
            if field.follows == name and len(field.shape) == 1
            if isinstance(field.type, Class)
            or field.name.removeprefix(f"{program.views.get(field.name)}_") in ("classes", "labels")
        ]
        for number, box in enumerate(np.nan_to_num(sample[name]) * np.tile(scale, 2)):
            (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
            label = sample[labels[0].name][number] if labels else 0
            draw.rectangle((left, top, right, bottom), outline=_colour(int(label)), width=2)
            if labels:
                text = names_of(np.array(label), classes_of(labels[0]) or program.label_names)
                draw.rectangle(draw.textbbox((left + 1, top), text, font), _colour(int(label)))
                draw.text((left + 1, top), text, "black", font)
    for name in of_type(schema, Keypoints):
        for points in np.nan_to_num(sample[name]):
            for joint in np.flatnonzero(points[:, 2] > 0).tolist():
                centre = (points[joint, :2] * scale).tolist()
                draw.circle(centre, _POINT_RADIUS, _colour(joint), "black")


def names_of(labels: Array, classes: Sequence[str]) -> str:
    return ", ".join(
        printable(classes[n]) if isinstance(n, int) and 0 <= n < len(classes) else f"{n:g}"
        for n in np.ravel(labels)[:16].tolist()
    )


def _colour(number: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsl({number * 137 % 360}, 95%, 60%)")
