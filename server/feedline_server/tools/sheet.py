"""A contact sheet of a batch: its images as the model gets them, with what annotates them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feedline.errors import SpecError, printable
from feedline.fields import Array
from feedline.wire import layout
from feedline_server.engine.compile import Program
from feedline_server.tools.overlays import draw_annotations, names_of, tint_masks
from feedline_server.tools.waveforms import picture_of_sound
from feedline_server.types.audio import Audio, Spectrogram, rate_field_of
from feedline_server.types.base import Ambiguous, Field, List, Plain, Schema, of_type
from feedline_server.types.classes import Class
from feedline_server.types.masks import Mask
from feedline_server.types.spatial import Picture, Rgb, normalization_of
from feedline_server.types.text import Text
from feedline_server.types.video import Video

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
    leaders = {name: schema[name].type_as(List).leader for name in of_type(schema, List)}
    yield "", {name: field for name, field in schema.items() if name not in leaders}, sample
    for leader in dict.fromkeys(leaders.values()):
        own = {name: schema[name].item for name in leaders if leaders[name] == leader}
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
