"""Decodes a region of any image on the CPU, to RGB."""

from __future__ import annotations

import threading

import numpy as np

from feedline.fields import Array
from feedline_server.backends import codec
from feedline_server.backends.headers import BadImageError, Encoded, open_with_pillow, rgb_of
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


def decode_upright(image: Encoded, region: Region) -> Array:
    """A region of the upright image. The result holds until this thread's next call."""
    pixels = decode_stored(image, stored_region(image, region))
    if image.orientation == 1:
        return pixels
    height, width, _ = pixels.shape
    start, step_x, step_y = upright_steps(image.orientation, width, height, 3 * width)
    # As items of three bytes, which NumPy copies several times faster than three items.
    turned = np.ndarray((region[3], region[2]), "V3", pixels, start, (step_y, step_x))
    return turned.copy().view(np.uint8).reshape(region[3], region[2], 3)


def decode_stored(image: Encoded, region: Region) -> Array:
    """A region of the image as stored. The result holds until this thread's next call."""
    library = codec.library()
    x, y, width, height = region
    if isinstance(image.data, np.ndarray):
        return np.require(image.data[y : y + height, x : x + width], np.uint8, ["C", "W"])
    suits = library and image.is_plain_jpeg and width >= _NARROWEST_REGION
    if suits and (stream := codec.region_stream(image.data, region)):
        size = 3 * width * height
        memory = _state.scratch[:size] if size <= _SCRATCH_BYTES else np.empty(size, np.uint8)
        pixels = memory.reshape(height, width, 3)
        decoder = _state.decoder = _state.decoder or codec.cpu_decoder()
        target = library.as_image(pixels, sample_format=library.SampleFormat.I_RGB)
        if decoder.decode(stream, image=target, params=codec.parameters()) is not None:
            return pixels
    return decode_with_pillow(image, region)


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
