"""Decodes a region of any image by nvImageCodec or Pillow. It loads no compiled code of ours."""

from __future__ import annotations

import threading

import numpy as np
import simplejpeg

from feedline.fields import Array
from feedline_server.backends import codec
from feedline_server.backends.headers import BadImageError, Encoded, open_with_pillow, rgb_of
from feedline_server.backends.orientation import Region

# A thread keeps a buffer of this size. Fresh pages would add a tenth to the cost of decoding.
_SCRATCH_BYTES = 16 << 20
# For a region of a few pixels, libjpeg-turbo upsamples chroma otherwise than in a whole decode.
_NARROWEST_REGION = 5


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.decoder = None
        self.scratch = np.empty(_SCRATCH_BYTES, np.uint8)


_state = _ThreadState()


def decode_by_library(image: Encoded, region: Region) -> tuple[Array, int, int]:
    """Stored pixels that hold a region, until this thread's next call, and its corner in them."""
    x, y, width, height = region
    if image.is_progressive:
        # Where scans are missing libjpeg smooths across blocks, and otherwise at a region's edge.
        whole = (0, 0, image.width, image.height)
        if _decode_by_codec(image, whole, pixels := _scratch(image.width, image.height)):
            return pixels, x, y
    elif image.is_plain_jpeg and _decode_by_codec(image, region, pixels := _scratch(width, height)):
        return pixels, 0, 0
    return decode_with_pillow(image, region), 0, 0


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


def _decode_by_codec(image: Encoded, region: Region, room: Array) -> bool:
    library = codec.library()
    suits = library and region[2] >= _NARROWEST_REGION
    if not (suits and (stream := codec.region_stream(image.data, region))):
        return False
    decoder = _state.decoder = _state.decoder or codec.cpu_decoder()
    target = library.as_image(room, sample_format=library.SampleFormat.I_RGB)
    return decoder.decode(stream, image=target, params=codec.parameters()) is not None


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
