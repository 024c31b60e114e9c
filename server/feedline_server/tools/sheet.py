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
from feedline_server.ops.spectra import LOG_MEL
from feedline_server.schema import RGB_KINDS, Field, Schema, of_kind
from feedline_server.tools.overlays import draw_annotations, names_of, tint_masks
from feedline_server.tools.waveforms import picture_of_sound

_GAP, _CAPTION, _FONT_SIZE = 6, 20, 13
_PAPER, _INK = (32, 32, 32), (235, 235, 235)
_LONGEST_TEXT, _FRAMES_SHOWN = 200, 4


def contact_sheet(program: Program, columns: Mapping[str, Any], side: int) -> Image.Image:
    """One tile for each image, raster or sound of each sample, and a few for each video."""
    schema, font = program.schema, ImageFont.load_default(_FONT_SIZE)
    names, tiles = _shown_fields(schema), []
    for row, sample_id in enumerate(columns[layout.IDS]):
        sample = {n: columns[n][row] for n in schema if not hasattr(columns[n], "indptr")}
        for name in names:
            caption = f"#{sample_id} {name + ' ' if len(names) > 1 else ''}"
            for tile, remark in _tiles_of(name, names, sample, program, side):
                tiles.append((tile, caption + remark + _caption(sample, program)))
    each = len(tiles) // len(columns[layout.IDS])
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


def _tiles_of(
    name: str, names: list[str], sample: dict[str, Array], program: Program, side: int
) -> Iterator[tuple[Image.Image, str]]:
    """Each with what its caption is to say of it."""
    schema, values = program.schema, sample[name]
    field = schema[name]
    if _is_sound(field):
        rate = sample.get(field.rate_field)
        length = f"{len(values) / rate:.2f} s" if rate else f"{len(values)} long"
        yield picture_of_sound(values, side), f"({length}) "
        return
    own = {n: each for n, each in schema.items() if each.view == field.view and not _is_sound(each)}
    first = next(filter(own.__contains__, names))
    frame = _rgb(_stills(sample[first], schema[first])[0][0], schema[first]).shape[1::-1]
    for still, remark in _stills(values, field):
        tile = tint_masks(_scaled(_rgb(still, field), side), sample, own)
        font = ImageFont.load_default(_FONT_SIZE)
        draw_annotations(tile, frame, sample, replace(program, schema=own), font)
        yield tile, remark


def _stills(values: Array, field: Field) -> list[tuple[Array, str]]:
    if field.kind != "video":
        return [(values, "")]
    numbers = np.rint(np.linspace(0, len(values) - 1, _FRAMES_SHOWN)).astype(int)
    return [(values[number], f"({number + 1}/{len(values)}) ") for number in numbers]


def _is_sound(field: Field) -> bool:
    return field.kind == "audio" or field.unit == LOG_MEL


def _shown_fields(schema: Schema) -> list[str]:
    """A Map may have made the image into something that is of no kind, such as CHW floats."""
    former = [
        name
        for name, field in schema.items()
        if field.kind == "plain" and len(field.shape) in (2, 3)
        if name == "image" or (field.must_follow and field.looks_like in ("image", "raster"))
    ]
    names = of_kind(schema, *RGB_KINDS, "raster") + former or of_kind(schema, "mask")[:1]
    names += [name for name, field in schema.items() if _is_sound(field)]
    if not names:
        raise SpecError(
            f"there is no image to show among the fields {', '.join(schema)}; if one holds paths, "
            'declare it as an "image" in a pipeline file'
        )
    return names


def _rgb(values: Array, field: Field) -> Array:
    if field.kind == "mask":  # It is drawn over this.
        return np.zeros((*values.shape, 3), np.uint8)
    normalization = field.normalization
    is_planar = field.kind == "plain" and values.ndim == 3 and values.shape[0] in (1, 3)
    if is_planar or (normalization and normalization.planar):
        values = np.moveaxis(values, 0, 2)
    values = np.atleast_3d(values)
    shown = values[:, :, [0, 1, 2] if values.shape[2] >= 3 else [0, 0, 0]]
    if normalization and field.kind in RGB_KINDS:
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
        if field.kind == "text":
            parts.append(printable(sample[name].tobytes().decode()[:_LONGEST_TEXT]))
        elif field.kind == "class" and not field.follows:
            parts.append(names_of(sample[name], field.classes))
        elif name == "label" and field.kind == "plain" and name in sample:
            parts.append(names_of(sample[name], program.label_names))
    return "; ".join(parts)
