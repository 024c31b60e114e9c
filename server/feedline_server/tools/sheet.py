"""A contact sheet of a batch: its images as the model gets them, with what annotates them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

from feedline.errors import SpecError, printable
from feedline.fields import Array
from feedline.wire import layout
from feedline_server.engine.compile import Program
from feedline_server.types.audio import Audio, Spectrogram, rate_field_of
from feedline_server.types.base import (
    Ambiguous,
    Field,
    List,
    Plain,
    Schema,
    lists_by_leader,
    of_type,
)
from feedline_server.types.boxes import Boxes
from feedline_server.types.classes import Class, classes_of
from feedline_server.types.keypoints import Keypoints
from feedline_server.types.masks import InstanceMasks, Mask
from feedline_server.types.spatial import Picture, Rgb, normalization_of
from feedline_server.types.text import Text
from feedline_server.types.video import Video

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


_GAP, _CAPTION, _FONT_SIZE = 6, 20, 13
_PAPER, _INK = (32, 32, 32), (235, 235, 235)
_LONGEST_TEXT, _FRAMES_SHOWN = 200, 4


def contact_sheet(program: Program, columns: Mapping[str, Any], side: int) -> Image.Image:
    """One tile for each image, raster or sound of each sample, and a few for each video."""
    schema, font = program.schema, ImageFont.load_default(_FONT_SIZE)
    tiles = []
    for row, sample_id in enumerate(columns[layout.IDS]):
        sample = {n: columns[n][row] for n in schema if not hasattr(columns[n], "indptr")}
        for place, own, part in _pictures_in(sample, schema):
            names = _shown_fields(own)
            for name in names:
                caption = f"#{sample_id}{place} {name + ' ' if len(names) > 1 else ''}"
                for tile, remark in _tiles_of(
                    name, names, part, replace(program, schema=own), side
                ):
                    tiles.append((tile, caption + remark + _caption(sample, program)))
    if not tiles:
        raise SpecError(
            f"there is no image to show among the fields {', '.join(schema)}; if one holds paths, "
            'declare it as an "image" in a pipeline file'
        )
    each = max(1, len(tiles) // len(columns[layout.IDS]))
    across = math.ceil(math.sqrt(len(tiles)) / each) * each
    width, height = side + _GAP, max(tile.height for tile, _ in tiles) + _CAPTION + _GAP
    size = (across * width + _GAP, math.ceil(len(tiles) / across) * height + _GAP)
    sheet = Image.new("RGB", size, _PAPER)
    for number, (tile, caption) in enumerate(tiles):
        cell = Image.new("RGB", (side, height - _GAP), _PAPER)  # It cuts a long caption.
        cell.paste(tile)
        ImageDraw.Draw(cell).text((2, tile.height + 2), caption, _INK, font)
        sheet.paste(cell, (_GAP + number % across * width, _GAP + number // across * height))
    return sheet


def _pictures_in(
    sample: dict[str, Any], schema: Schema
) -> Iterator[tuple[str, Schema, dict[str, Any]]]:
    """The sample itself, and then each item of its lists, with what its caption begins with."""
    yield "", {n: f for n, f in schema.items() if not isinstance(f.type, List)}, sample
    for names in lists_by_leader(schema):
        own = {name: schema[name].item for name in names}
        for number, values in enumerate(zip(*(sample[name] for name in own), strict=True)):
            yield f".{number}", own, dict(zip(own, values, strict=True))


def _tiles_of(
    name: str, names: list[str], sample: dict[str, Array], program: Program, side: int
) -> Iterator[tuple[Image.Image, str]]:
    """Each with what its caption is to say of it."""
    schema, values = program.schema, sample[name]
    field = schema[name]
    if _is_sound(field):
        rate = sample.get(rate_field_of(field))
        length = f"{len(values) / rate:.2f} s" if rate else f"{len(values)} long"
        yield picture_of_sound(values, side), f"({length}) "
        return
    view = program.views.get(name)
    own = {n: f for n, f in schema.items() if program.views.get(n) == view and not _is_sound(f)}
    first = next(filter(own.__contains__, names))
    frame = _rgb(_stills(sample[first], schema[first])[0][0], schema[first]).shape[1::-1]
    for still, remark in _stills(values, field):
        tile = tint_masks(_scaled(_rgb(still, field), side), sample, own)
        font = ImageFont.load_default(_FONT_SIZE)
        draw_annotations(tile, frame, sample, replace(program, schema=own), font)
        yield tile, remark


def _stills(values: Array, field: Field) -> list[tuple[Array, str]]:
    if not isinstance(field.type, Video):
        return [(values, "")]
    numbers = np.rint(np.linspace(0, len(values) - 1, _FRAMES_SHOWN)).astype(int)
    return [(values[number], f"({number + 1}/{len(values)}) ") for number in numbers]


def _is_sound(field: Field) -> bool:
    return isinstance(field.type, Audio | Spectrogram)


def _shown_fields(schema: Schema) -> list[str]:
    """A Map may have made the image into something that is of no kind, such as CHW floats."""
    former = [
        name
        for name, field in schema.items()
        if isinstance(field.type, Plain) and len(field.shape) in (2, 3)
        if name == "image"
        or (isinstance(field.type, Ambiguous) and field.type.looks_like in ("image", "raster"))
    ]
    names = of_type(schema, Picture) + former or of_type(schema, Mask)[:1]
    names += [name for name, field in schema.items() if _is_sound(field)]
    return names


def _rgb(values: Array, field: Field) -> Array:
    if isinstance(field.type, Mask):  # It is drawn over this.
        return np.zeros((*values.shape, 3), np.uint8)
    normalization = normalization_of(field)
    is_planar = isinstance(field.type, Plain) and values.ndim == 3 and values.shape[0] in (1, 3)
    if is_planar or (normalization and normalization.planar):
        values = np.moveaxis(values, 0, 2)
    values = np.atleast_3d(values)
    shown = values[:, :, [0, 1, 2] if values.shape[2] >= 3 else [0, 0, 0]]
    if normalization and isinstance(field.type, Rgb):
        shown = (shown * np.array(normalization.std) + normalization.mean) * 255
    elif values.dtype != np.uint8:  # Its units are its own, so its range is stretched.
        shown = np.nan_to_num(shown.astype(np.float64), posinf=0, neginf=0)
        shown = (shown - shown.min()) * 255 / (np.ptp(shown) or 1)
    levels: Array = np.rint(shown).clip(0, 255).astype(np.uint8)
    return levels


def _scaled(pixels: Array, side: int) -> Image.Image:
    scale = side / max(pixels.shape[:2])
    width, height = (max(1, round(length * scale)) for length in pixels.shape[1::-1])
    # Enlarged pixels stay square, so that the sheet shows no detail that the model lacks.
    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
    return Image.fromarray(pixels).resize((width, height), method)


def _caption(sample: Mapping[str, Array], program: Program) -> str:
    parts = []
    for name, field in program.schema.items():
        if isinstance(field.type, Text) and field.is_declared:
            parts.append(printable(sample[name].tobytes().decode()[:_LONGEST_TEXT]))
        elif isinstance(field.type, Class) and not field.follows:
            parts.append(names_of(sample[name], field.type.names))
        elif name == "label" and isinstance(field.type, Plain) and name in sample:
            parts.append(names_of(sample[name], program.label_names))
    return "; ".join(parts)
