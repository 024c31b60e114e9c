"""A contact sheet of a batch: its images as the model gets them, with what annotates them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from feedline.errors import SpecError, printable
from feedline.fields import Array
from feedline.wire import layout
from feedline_server.engine.compile import Program
from feedline_server.schema import Field, Schema, of_kind
from feedline_server.tools.overlays import draw_annotations, names_of, tint_masks

_GAP, _CAPTION, _FONT_SIZE = 6, 20, 13
_PAPER, _INK = (32, 32, 32), (235, 235, 235)
_LONGEST_TEXT = 200


def contact_sheet(program: Program, columns: Mapping[str, Any], side: int) -> Image.Image:
    """One tile for each image or raster of each sample."""
    schema, font = program.schema, ImageFont.load_default(_FONT_SIZE)
    names, tiles = _shown_fields(schema), []
    for row, sample_id in enumerate(columns[layout.IDS]):
        sample = {n: columns[n][row] for n in schema if not hasattr(columns[n], "indptr")}
        for name in names:
            own = {n: field for n, field in schema.items() if field.view == schema[name].view}
            first = next(filter(own.__contains__, names))
            frame = _rgb(sample[first], schema[first]).shape[1::-1]
            tile = tint_masks(_scaled(_rgb(sample[name], schema[name]), side), sample, own)
            draw_annotations(tile, frame, sample, replace(program, schema=own), font)
            caption = f"#{sample_id} {name + ' ' if len(names) > 1 else ''}"
            tiles.append((tile, caption + _caption(sample, program)))
    across = math.ceil(math.sqrt(len(tiles)) / len(names)) * len(names)
    width, height = side + _GAP, max(tile.height for tile, _ in tiles) + _CAPTION + _GAP
    size = (across * width + _GAP, math.ceil(len(tiles) / across) * height + _GAP)
    sheet = Image.new("RGB", size, _PAPER)
    for number, (tile, caption) in enumerate(tiles):
        cell = Image.new("RGB", (side, height - _GAP), _PAPER)  # It cuts a long caption.
        cell.paste(tile)
        ImageDraw.Draw(cell).text((2, tile.height + 2), caption, _INK, font)
        sheet.paste(cell, (_GAP + number % across * width, _GAP + number // across * height))
    return sheet


def _shown_fields(schema: Schema) -> list[str]:
    """A Map may have made the image into something that is of no kind, such as CHW floats."""
    former = [
        name
        for name, field in schema.items()
        if field.kind == "plain" and len(field.shape) in (2, 3)
        if name == "image" or (field.must_follow and field.looks_like in ("image", "raster"))
    ]
    names = of_kind(schema, "image", "raster") + former or of_kind(schema, "mask")[:1]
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
    if normalization and field.kind == "image":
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
