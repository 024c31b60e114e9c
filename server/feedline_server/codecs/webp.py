"""Decodes a region of a still WebP, by the libwebp that Pillow has loaded.

It always goes on to the last row. A WebP has no checksum, so damage shows only when its data ends
too soon, and a crop that stopped above that would deliver what another crop refuses.
"""

from __future__ import annotations

import numpy as np
from numba import types

from feedline.fields import Array
from feedline_server.codecs.headers import UNUSUAL
from feedline_server.codecs.jpeg.frame import begins_with
from feedline_server.jit.compiled import lean, signed
from feedline_server.jit.native import c_function, library_of

_LIBRARY, _INT, _WORD = library_of("PIL._webp"), types.intc, types.intp
IS_AVAILABLE = hasattr(_LIBRARY, "WebPDecode")
# Without the library they are never called, but the code that names them must still compile.
_features, _configure, _decode = (
    c_function(_LIBRARY, [name], signature, is_optional=True)
    for name, signature in {
        "WebPGetFeaturesInternal": _INT(_WORD, _WORD, _WORD, _INT),
        "WebPInitDecoderConfigInternal": _INT(_WORD, _INT),
        "WebPDecode": _INT(_WORD, _WORD, _WORD),
    }.items()
)
# The library refuses this version unless its structures have the layout below.
_ABI, _CONFIG_BYTES = 0x0209, 256
# The fields of WebPDecoderConfig. The last two count in words of 8 bytes, and the rest of 4.
_WIDTH, _HEIGHT, _IS_ANIMATED, _IS_EXTERNAL, _STRIDE, _CROPS, _PIXELS, _SIZE = (
    *(0, 1, 3, 13, 16, 42),
    *(7, 9),
)
_RIFF, _WEBP, _EXTENDED = (int.from_bytes(name, "big") for name in (b"RIFF", b"WEBP", b"VP8X"))
_HAS_EXIF_OR_XMP = 0x0C
# Chroma is upsampled in another way along a crop's edge.
_MARGIN = 2


def memory_for(regions: Array, heights: Array) -> Array:
    """The bytes that suffice to decode each region, besides those that the library takes."""
    rows = heights - regions[:, 1] + 2 * _MARGIN
    sizes: Array = _CONFIG_BYTES + 3 * (regions[:, 2] + 3 * _MARGIN) * rows
    return sizes


@lean
def webp_header(data: Array, spare: Array) -> tuple[int, int, int]:
    """As `png_header`. `spare` has room for ten int32."""
    if len(data) < 30 or not (begins_with(data, 0, 4, _RIFF) and begins_with(data, 8, 4, _WEBP)):
        return 0, 0, UNUSUAL
    features = spare.view(np.int32)
    if _features(data.ctypes.data, len(data), features.ctypes.data, _ABI) or features[_IS_ANIMATED]:
        return 0, 0, UNUSUAL
    length = 0
    for at in range(7, 3, -1):
        length = length << 8 | signed(data[at])
    if 8 + length > len(data):
        return 0, 0, UNUSUAL
    may_turn = begins_with(data, 12, 4, _EXTENDED) and data[20] & _HAS_EXIF_OR_XMP != 0
    return signed(features[_WIDTH]), signed(features[_HEIGHT]), UNUSUAL if may_turn else 1


@lean
def decode_webp(
    data: Array, width: int, height: int, region: Array, memory: Array
) -> tuple[int, int]:
    """As `decode_baseline`, for a file of this size that `webp_header` has taken."""
    left, top = max(region[0] - _MARGIN, 0) & -2, max(region[1] - _MARGIN, 0) & -2
    across, down = min(region[0] + region[2] + _MARGIN, width) - left, height - top
    if len(memory) < _CONFIG_BYTES + 3 * across * down or not _configure(memory.ctypes.data, _ABI):
        return -1, 0
    numbers, words = memory[:_CONFIG_BYTES].view(np.int32), memory[:_CONFIG_BYTES].view(np.int64)
    words[_PIXELS], words[_SIZE] = memory[_CONFIG_BYTES:].ctypes.data, 3 * across * down
    numbers[_IS_EXTERNAL], numbers[_STRIDE], numbers[_CROPS] = 1, 3 * across, 1
    numbers[_CROPS + 1], numbers[_CROPS + 2] = left, top
    numbers[_CROPS + 3], numbers[_CROPS + 4] = across, down
    if _decode(data.ctypes.data, len(data), memory.ctypes.data):
        return -1, 0
    return _CONFIG_BYTES + 3 * ((region[1] - top) * across + region[0] - left), 3 * across
