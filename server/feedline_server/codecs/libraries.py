"""Decodes any image by libjpeg-turbo or Pillow. It loads no compiled code of ours."""

from __future__ import annotations

import io
import threading

import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from feedline.fields import Array
from feedline.wire import limits

Image.MAX_IMAGE_PIXELS = None  # Feedline has its own limit.
# Not all that Pillow knows: some of its readers run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
# A thread keeps a buffer of this size. Fresh pages would add a tenth to the cost of decoding.
_SCRATCH_BYTES = 16 << 20

# x, y, width and height.
Region = tuple[int, int, int, int]


class BadImageError(Exception):
    """The sample's fault, and the same on every attempt."""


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


def open_with_pillow(data: bytes) -> Image.Image:
    Image.init()
    image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    if image.format in ("JPEG", "MPO"):
        # libjpeg cannot pause arithmetic decoding to wait for the rest of a file.
        image.decodermaxblock = len(data)
    return image


def rgb_of(image: Image.Image) -> Array:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
        grey = ((np.asarray(image, np.int64) + 128) // 257).clip(0, 255).astype(np.uint8)
        return np.repeat(grey[:, :, None], 3, axis=2)
    # By way of RGBA, or Pillow warns of a palette's transparency.
    return np.array((image.convert("RGBA") if image.mode == "P" else image).convert("RGB"))
