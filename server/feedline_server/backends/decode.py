"""Decodes a region of any image on the CPU, to RGB."""

from __future__ import annotations

import threading

import numpy as np
import simplejpeg

from feedline.fields import Array
from feedline_server.backends import codec
from feedline_server.backends.headers import BadImageError, Encoded, open_with_pillow, rgb_of
from feedline_server.backends.jpeg.decoder import decode_region
from feedline_server.backends.orientation import Region, stored_region, upright_steps

# A thread keeps a buffer of this size. Fresh pages would add a tenth to the cost of decoding.
_SCRATCH_BYTES = 16 << 20
# For a region of a few pixels, libjpeg-turbo upsamples chroma otherwise than in a whole decode.
_NARROWEST_REGION = 5


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.decoder = None
        self.scratch = np.empty(_SCRATCH_BYTES, np.uint8)


_state = _ThreadState()


def decode_around(image: Encoded, region: Region) -> tuple[Array, int, int]:
    """Upright pixels that hold a region of the upright image, and its corner in them.

    Like those of the next two, they hold until this thread's next call.
    """
    if image.orientation == 1:
        return _around_stored(image, region)
    return _turned(decode_stored(image, stored_region(image, region)), image.orientation), 0, 0


def decode_upright(image: Encoded, region: Region) -> Array:
    pixels, x, y = decode_around(image, region)
    return pixels[y : y + region[3], x : x + region[2]]


def decode_stored(image: Encoded, region: Region) -> Array:
    pixels, x, y = _around_stored(image, region)
    return pixels[y : y + region[3], x : x + region[2]]


def _around_stored(image: Encoded, region: Region) -> tuple[Array, int, int]:
    """Every way to a region gives the same pixels."""
    x, y, width, height = region
    if isinstance(image.data, np.ndarray):
        return image.data, x, y
    if image.is_progressive:
        # Where scans are missing libjpeg smooths across blocks, and otherwise at a region's edge.
        whole = (0, 0, image.width, image.height)
        if _decode_by_library(image, whole, pixels := _scratch(image.width, image.height)):
            return pixels, x, y
    elif image.is_plain_jpeg:
        if rows := decode_region(image.data, region, image.marks):
            return *rows, 0
        if _decode_by_library(image, region, pixels := _scratch(width, height)):
            return pixels, 0, 0
    return decode_with_pillow(image, region), 0, 0


def decode_to_keep(image: Encoded) -> Array | None:
    """The whole upright image, in memory of its own. None if it is damaged, as a region of it
    might then decode to something else."""
    whole = (0, 0, image.width, image.height)
    if image.is_plain_jpeg and (rows := decode_region(image.data, whole, None)):
        pixels = rows[0][:, : image.width]
    elif image.is_plain_jpeg and not image.is_progressive and complaint_about(image.data):
        return None
    else:
        try:
            pixels = decode_stored(image, whole)
        except BadImageError:
            return None
    return pixels.copy() if image.orientation == 1 else _turned(pixels, image.orientation)


def complaint_about(jpeg: bytes) -> str | None:
    """What libjpeg finds wrong with it, even if it would go on and decode it."""
    try:
        simplejpeg.decode_jpeg(jpeg, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return None


def _scratch(width: int, height: int) -> Array:
    size = 3 * width * height
    memory = _state.scratch[:size] if size <= _SCRATCH_BYTES else np.empty(size, np.uint8)
    return memory.reshape(height, width, 3)


def _decode_by_library(image: Encoded, region: Region, room: Array) -> bool:
    library = codec.library()
    suits = library and region[2] >= _NARROWEST_REGION
    if not (suits and (stream := codec.region_stream(image.data, region))):
        return False
    decoder = _state.decoder = _state.decoder or codec.cpu_decoder()
    target = library.as_image(room, sample_format=library.SampleFormat.I_RGB)
    return decoder.decode(stream, image=target, params=codec.parameters()) is not None


def _turned(pixels: Array, orientation: int) -> Array:
    height, width, _ = pixels.shape
    start, step_x, step_y = upright_steps(orientation, width, height, 3 * width)
    shape = (width, height) if orientation > 4 else (height, width)
    # As items of three bytes, which NumPy copies several times faster than three items.
    turned = np.ndarray(shape, "V3", np.ascontiguousarray(pixels), start, (step_y, step_x))
    return turned.copy().view(np.uint8).reshape(*shape, 3)


def decode_with_pillow(image: Encoded, region: Region) -> Array:
    x, y, width, height = region
    try:
        with open_with_pillow(image.data) as whole:
            whole.load()
            if whole.size != (image.width, image.height):
                raise ValueError("its size is not the one in its header")
            return rgb_of(whole.crop((x, y, x + width, y + height)))
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise BadImageError(f"it cannot be decoded ({error})") from None
