"""A contact sheet of a batch: its images as the model gets them, with what annotates them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from feedline.errors import SpecError, printable
from feedline.fields import Array
from feedline.wire import layout
from feedline_server.engine.compile import CompiledPipeline
from feedline_server.kernels.geometry import Finish

_GAP, _CAPTION, _FONT_SIZE = 6, 20, 13
_PAPER, _INK = (32, 32, 32), (235, 235, 235)


def contact_sheet(compiled: CompiledPipeline, columns: Mapping[str, Any], side: int) -> Image.Image:
    """One tile for each image field of each sample."""
    names = list(compiled.finishes) or [compiled.reader.image_field]
    if names[0] not in columns or len(compiled.fields[names[0]].shape) not in (2, 3):
        raise SpecError(f"there is no image to show among the fields {', '.join(compiled.fields)}")
    tiles = []
    for row, sample_id in enumerate(columns[layout.IDS]):
        sample = {
            name: columns[name][row] for name in ("mask", "boxes", "classes") if name in columns
        }
        label = _names(columns["label"][row], compiled.reader.classes) if "label" in columns else ""
        for name in names:
            tile = _tile(
                _rgb(columns[name][row], compiled.finishes.get(name)), sample, compiled, side
            )
            tiles.append((tile, f"#{sample_id} {name + ' ' if len(names) > 1 else ''}{label}"))
    across = math.ceil(math.sqrt(len(tiles)) / len(names)) * len(names)
    width, height = side + _GAP, max(tile.height for tile, _ in tiles) + _CAPTION + _GAP
    size = (across * width + _GAP, math.ceil(len(tiles) / across) * height + _GAP)
    sheet = Image.new("RGB", size, _PAPER)
    for number, (tile, caption) in enumerate(tiles):
        cell = Image.new("RGB", (side, height - _GAP), _PAPER)  # It cuts a long caption.
        cell.paste(tile)
        ImageDraw.Draw(cell).text((2, tile.height + 2), caption, _INK, _font())
        sheet.paste(cell, (_GAP + number % across * width, _GAP + number // across * height))
    return sheet


def _rgb(image: Array, finish: Finish | None) -> Array:
    planar = finish.planar if finish else image.ndim == 3 and image.shape[0] in (1, 3)
    image = np.atleast_3d(np.moveaxis(image, 0, 2) if planar else image)
    if finish is not None and finish.mean is not None:
        image = (image * np.array(finish.std) + finish.mean) * 255
    elif image.dtype != np.uint8:  # A user's function made it, in units of its own.
        image = np.nan_to_num(image.astype(np.float64))
        image = (image - image.min()) * 255 / (np.ptp(image) or 1)
    channels = [0, 1, 2] if image.shape[2] >= 3 else [0, 0, 0]
    levels: Array = np.rint(image[:, :, channels]).clip(0, 255).astype(np.uint8)
    return levels


def _tile(
    pixels: Array, sample: Mapping[str, Array], compiled: CompiledPipeline, side: int
) -> Image.Image:
    if "mask" in sample and sample["mask"].shape == pixels.shape[:2]:
        _tint(pixels, sample["mask"], compiled.fields["mask"].fill)
    scale = side / max(pixels.shape[:2])
    size = [max(1, round(length * scale)) for length in pixels.shape[1::-1]]
    # Enlarged pixels stay square, so that the sheet shows no detail that the model lacks.
    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
    tile = Image.fromarray(pixels).resize((size[0], size[1]), method)
    draw, boxes = ImageDraw.Draw(tile), sample.get("boxes", np.empty((0, 4)))
    classes = np.ravel(sample.get("classes", ()))
    for number, box in enumerate(boxes * scale if boxes.shape[1:] == (4,) else ()):
        (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
        named = len(classes) == len(boxes)
        colour = _colour(int(classes[number]) if named else 0)
        draw.rectangle((left, top, right, bottom), outline=colour, width=2)
        if named:
            text = _names(classes[number], compiled.reader.classes)
            draw.rectangle(draw.textbbox((left + 1, top), text, _font()), colour)
            draw.text((left + 1, top), text, "black", _font())
    return tile


def _tint(pixels: Array, mask: Array, ignored: float) -> None:
    """Class 0 is left clear, and ignored pixels are white."""
    values, places = np.unique(mask, return_inverse=True)
    colours = np.array([(255, 255, 255) if v == ignored else _colour(int(v)) for v in values])
    tinted = (pixels + colours[places.reshape(mask.shape)]) // 2
    pixels[mask != 0] = tinted[mask != 0]


def _colour(number: int) -> tuple[int, ...]:
    return ImageColor.getrgb(f"hsl({number * 137 % 360}, 95%, 60%)")


def _names(labels: Array, classes: Sequence[str]) -> str:
    return ", ".join(
        printable(classes[n]) if isinstance(n, int) and 0 <= n < len(classes) else f"{n:g}"
        for n in np.ravel(labels)[:16].tolist()
    )


def _font() -> Any:
    return ImageFont.load_default(_FONT_SIZE)
