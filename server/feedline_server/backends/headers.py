"""What can be known of an image without decoding it."""

from __future__ import annotations

import io
import struct
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from feedline.fields import Array
from feedline.wire import limits

Image.MAX_IMAGE_PIXELS = None  # Feedline has its own limit.
# Not all that Pillow knows: some of its readers run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")

_PROGRESSIVE = 0xC2
_HUFFMAN_FRAMES = (0xC0, 0xC1, _PROGRESSIVE)
_START_OF_SCAN, _APP1, _ORIENTATION_TAG = 0xDA, 0xE1, 0x0112
_EXIF = b"Exif\0\0"


class BadImageError(Exception):
    """The sample's fault, and the same on every attempt."""


class Encoded(NamedTuple):
    # A file's bytes, or RGB pixels that an earlier stage made.
    data: Any
    # As stored, before the orientation is applied.
    width: int
    height: int
    orientation: int
    # An 8-bit grey or colour JPEG, of which a region can be decoded.
    is_plain_jpeg: bool
    # From the seek index.
    marks: Array | None = None
    is_progressive: bool = False

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)


def inspect(data: bytes | Array, marks: Array | None = None) -> Encoded:
    """Goes by content, never by name."""
    if not isinstance(data, bytes):
        if not data.size or data.shape[2:] != (3,):
            raise BadImageError(f"its image has the shape {data.shape}, not (height, width, 3)")
        if not (data.flags.carray and data.dtype == np.uint8):
            data = data.astype(np.uint8, "C")
        return Encoded(data, data.shape[1], data.shape[0], 1, False)
    if not data:
        raise BadImageError("it is empty")
    image = _inspect_jpeg(data, marks) or _inspect_other(data)
    if not 0 < image.width * image.height <= limits.PIXELS:
        raise BadImageError(
            f"it is {image.width} by {image.height}, and the limit is {limits.PIXELS} pixels"
        )
    return image


def open_with_pillow(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


def rgb_of(image: Image.Image) -> Array:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
        grey = ((np.asarray(image, np.int64) + 128) // 257).clip(0, 255).astype(np.uint8)
        return np.repeat(grey[:, :, None], 3, axis=2)
    # By way of RGBA, or Pillow warns of a palette's transparency.
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))


def _inspect_jpeg(data: bytes, marks: Array | None) -> Encoded | None:
    """None for anything unusual, which Pillow then judges."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame, orientation, progressive = 2, None, 0, False
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in _HUFFMAN_FRAMES and frame is None:
            frame, progressive = struct.unpack_from(">BHHB", data, at + 4), marker == _PROGRESSIVE
        elif marker == _APP1 and not orientation and data.startswith(_EXIF, at + 4):
            orientation = _orientation(data[at + 4 : end])
        elif marker == 0xFF or marker in _HUFFMAN_FRAMES:
            return None
        elif marker == _START_OF_SCAN:
            # A region above the cut would decode, and so fail in some epochs only.
            if data.rfind(b"\xff\xd9", at) < 0:
                raise BadImageError("the JPEG is truncated")
            if frame is None or frame[0] != 8 or frame[3] not in (1, 3):
                return None
            return Encoded(data, frame[2], frame[1], orientation or 1, True, marks, progressive)
        at = end
    return None


def _inspect_other(data: bytes) -> Encoded:
    try:
        with open_with_pillow(data) as image:
            # Pillow turns a TIFF upright by itself.
            exif = b"" if image.format == "TIFF" else image.info.get("exif", b"")
            return Encoded(data, *image.size, _orientation(exif), False)
    except UnidentifiedImageError:
        raise BadImageError("it is not an image of a known format, or its header is cut") from None
    except Exception as error:  # Pillow's readers raise many kinds.
        raise BadImageError(f"its header is damaged ({error})") from None


def _orientation(exif: bytes) -> int:
    # Pillow's Exif reads every tag, which costs a tenth as much as decoding a photograph.
    tiff = exif.removeprefix(_EXIF)
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (entries,) = struct.unpack_from(f"{order}H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, entry)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        return 1
    return 1
