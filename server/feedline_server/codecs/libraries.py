"""Decodes any image by libjpeg-turbo or Pillow. It loads no compiled code of ours."""

from __future__ import annotations

import contextlib
import io
import logging
import struct
import threading

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from feedline.fields import Array
from feedline.wire import limits
from feedline_server.system.refusing import Unsuited

Image.MAX_IMAGE_PIXELS = None  # Feedline has its own limit.
logging.getLogger("PIL").setLevel(logging.CRITICAL)  # What it logs, it raises too.
# Not all that Pillow knows: some of its readers run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
# A thread keeps a buffer of this size. Fresh pages would add a tenth to the cost of decoding.
_SCRATCH_BYTES = 16 << 20
NPY_MAGIC, TIFF_MAGICS = b"\x93NUMPY", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# The keywords of the text chunks in which a PNG can state its orientation.
_PNG_ORIENTATIONS = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")

# x, y, width and height.
Region = tuple[int, int, int, int]


class BadImageError(Exception):
    """The sample's fault, and the same on every attempt."""


class WrongKindError(BadImageError):
    """The file is sound, and its field is declared as what cannot hold it."""


def reason_of(error: BadImageError, prefix: str = "") -> str:
    return (Unsuited if isinstance(error, WrongKindError) else str)(f"{prefix}{error}")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.scratch = np.empty(_SCRATCH_BYTES, np.uint8)


_state = _ThreadState()


def scratch(size: int) -> Array:
    """At least `size` bytes, which hold until this thread's next call."""
    return _state.scratch if size <= _SCRATCH_BYTES else np.empty(size, np.uint8)


def decode_by_library(data: bytes, size: tuple[int, int], region: Region) -> Array:
    """A region of the stored image, as RGB that holds until this thread next uses its scratch."""
    x, y, width, height = region
    whole = decode_sound_jpeg(data)
    if whole is not None and whole.shape[1::-1] == size:
        return whole[y : y + height, x : x + width]
    try:
        with open_with_pillow(data) as image:
            if image.size == size:
                image.load()
            if image.size != size:
                raise ValueError("its size is not the one in its header")
            return rgb_of(image.crop((x, y, x + width, y + height)))
    except MemoryError:
        raise
    except UnidentifiedImageError:  # Its own message is the address of an object.
        raise BadImageError("it cannot be decoded (its header is damaged)") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadImageError(f"it cannot be decoded ({error})") from None


def decode_sound_jpeg(data: bytes) -> Array | None:
    """Pillow's pixels, sooner. Any complaint gives None, as the scratch may be partly unwritten."""
    if not data.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours in ("CMYK", "YCCK") or width * height > limits.PIXELS:
            return None
        pixels: Array = simplejpeg.decode_jpeg(data, buffer=scratch(3 * width * height))
    except (ValueError, KeyError):  # The second is for a subsampling that it has no name for.
        return None
    return pixels


def complaint_about(jpeg: bytes) -> str | None:
    """What libjpeg finds wrong with it, even if it would go on and decode it."""
    try:
        simplejpeg.decode_jpeg(jpeg, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return None


def open_with_pillow(data: bytes) -> ImageFile:
    Image.init()
    image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    if image.format in ("JPEG", "MPO"):
        # libjpeg cannot pause arithmetic decoding to wait for the rest of a file.
        image.decodermaxblock = len(data)
    return image


def header_by_pillow(data: bytes, exif: bool = True) -> tuple[int, int, int, bool]:
    """Any image's width, height and orientation, and whether it holds more than 8-bit RGB can."""
    if not data:
        raise BadImageError("it is empty")
    try:
        with open_with_pillow(data) as image:
            is_deep = (
                image.mode[0] in "IF" or has_deep_values(image, data) or _has_fourth_band(image)
            )
            return *image.size, orientation_of(image, data, exif), is_deep
    except UnidentifiedImageError:
        if data.startswith((NPY_MAGIC, *TIFF_MAGICS)):
            raise WrongKindError(
                'its bands or values are not those of an RGB image; `declare` it as a "raster"'
            ) from None
        raise BadImageError("it is not an image of a known format, or its header is cut") from None
    except Exception as error:  # Pillow's readers raise many kinds.
        raise BadImageError(f"its header is damaged ({error})") from None


def orientation_of(image: Image.Image, data: bytes, exif: bool) -> int:
    """The EXIF orientation to apply to what Pillow decodes of this file."""
    is_turned_by_pillow = image.format == "TIFF"
    if exif == is_turned_by_pillow:
        return 1
    # A PNG may state it after its pixels, so Pillow would decode them all to look for it.
    if image.format == "PNG" and not _may_state_orientation(data):
        return 1
    stated = 1
    with contextlib.suppress(Exception):  # Damaged metadata does not make the pixels bad.
        if image.format != "PNG" or image.width * image.height <= limits.PIXELS:
            stated = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    if is_turned_by_pillow:
        stated = {6: 8, 8: 6}.get(stated, stated)  # Each of the others undoes itself.
    return stated if 1 <= stated <= 8 else 1


def _may_state_orientation(png: bytes) -> bool:
    at = 8
    while at + 8 <= len(png):
        length, name = struct.unpack_from(">I4s", png, at)
        if name == b"eXIf" or (name != b"IDAT" and png.startswith(_PNG_ORIENTATIONS, at + 8)):
            return True
        if name == b"IEND" or not name.isalpha():
            break
        at += length + 12
    return False


def loss_as_rgb(data: bytes, may_drop_a_band: bool) -> str | None:
    """Says so if little of a deep image survives as 8-bit RGB. It decodes the image."""
    # A damaged file is reported by its decoder.
    with contextlib.suppress(Exception), open_with_pillow(data) as image:
        is_deep = has_deep_values(image, data)  # First, as it cannot be told once it is decoded.
        if _has_fourth_band(image) and not (may_drop_a_band or _is_opaque(image)):
            return 'has a fourth band, which is dropped only if the field is declared as "image"'
        if image.mode[0] in "IF":
            return loss_in_range(np.asarray(image))
        if is_deep:  # Pillow gives only the high byte of a colour, and the low one may hold it all.
            return loss_in_range(np.array(int(rgb_of(image).max()) << 8 | 255))
    return None


def on_white(data: bytes) -> Array | None:
    """The stored pixels of a file with transparency. What cannot be read is left to its decoder."""
    with contextlib.suppress(Exception):
        image = Image.open(io.BytesIO(data), formats=("PNG", "WEBP", "GIF"))
        if image.has_transparency_data and not image.mode.startswith("I"):
            white = Image.new("RGBA", image.size, "white")
            return rgb_of(Image.alpha_composite(white, image.convert("RGBA")))
    return None


def _is_opaque(image: Image.Image) -> bool:
    return image.mode == "RGBA" and image.getchannel("A").getextrema() == (255, 255)


def loss_in_range(values: Array) -> str | None:
    """Says so if these values would be clipped, or would be nearly black, as 8-bit levels."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    white, what = (255, "floats") if values.dtype.kind == "f" else (65535, "16-bit values")
    if low < 0 or high > white or 0 < high < white / 4:
        span = f"from {low:g} to {high:g}" if low < high else f"of up to {high:g}"
        return f"holds {what} {span}, and 0 to {white} become its 256 levels"
    return None


def has_deep_values(image: ImageFile, data: bytes) -> bool:
    """Whether the file has over 8 bits a value. Pillow does not say so of colour images."""
    arguments = image.tile[0].args if image.tile else None
    if image.format == "JPEG2000":  # The first component's depth, less one, is in the SIZ marker.
        return data[data.find(b"\xff\x4f\xff\x51") + 42] & 0x7F > 7
    if image.format == "PPM" and isinstance(arguments, tuple):
        return isinstance(arguments[-1], int) and arguments[-1] > 255
    return image.format != "BMP" and ";16" in str(arguments)


def _has_fourth_band(image: Image.Image) -> bool:
    bands = getattr(image, "tag_v2", {}).get(ExifTags.Base.SamplesPerPixel, 1)
    return image.mode != "CMYK" and bool(bands > 3)


def rgb_of(image: Image.Image) -> Array:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
        grey = ((np.asarray(image, np.int64) + 128) // 257).clip(0, 255).astype(np.uint8)
        return np.repeat(grey[:, :, None], 3, axis=2)
    # By way of RGBA, or Pillow warns of a palette's transparency.
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))
