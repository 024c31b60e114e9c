"""nvImageCodec, which decodes regions of JPEGs on the CPU and on the GPU."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from feedline_server.backends.orientation import Region

_log = logging.getLogger(__name__)
# libjpeg's own way to upsample chroma, and so Pillow's.
OPTIONS = ":fancy_upsampling=1"


@functools.cache
def library() -> Any:
    """The module, or None on a system that it has no build for."""
    if sys.platform != "linux":
        return None
    # Importing it complains on descriptor 2 of every optional codec that is absent.
    with tempfile.TemporaryFile() as noise:
        stderr = os.dup(2)
        os.dup2(noise.fileno(), 2)
        try:
            return importlib.import_module("nvidia.nvimgcodec")
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            noise.seek(0)
            _log.debug("nvImageCodec said: %s", noise.read().decode(errors="replace"))


def cpu_decoder() -> Any:
    """For one thread only: a shared decoder crashes the process."""
    codec = library()
    return codec.Decoder(
        device_id=codec.NVIMGCODEC_DEVICE_CPU_ONLY,
        max_num_cpu_threads=1,
        backends=[codec.Backend(codec.BackendKind.CPU_ONLY)],
        options=OPTIONS,
    )


@functools.cache
def parameters() -> Any:
    codec = library()
    return codec.DecodeParams(apply_exif_orientation=False, color_spec=codec.ColorSpec.SRGB)


def region_stream(data: bytes, region: Region) -> Any:
    """What to decode, or None if the library cannot parse the data."""
    codec = library()
    x, y, width, height = region
    try:
        whole = codec.CodeStream(data)
        return whole.get_sub_code_stream(region=codec.Region(y, x, y + height, x + width))
    except RuntimeError:
        return None


def decode_into(
    decoder: Any, streams: Sequence[Any], rooms: Iterable[Any], cuda_stream: int = 0
) -> list[bool]:
    """Decodes each stream into a buffer of its exact shape. Returns whether each succeeded."""
    if not streams:
        return []
    codec = library()
    rgb = codec.SampleFormat.I_RGB
    images = [codec.as_image(room, cuda_stream, sample_format=rgb) for room in rooms]
    shapes = [image.shape for image in images]
    results = decoder.decode(streams, images=images, params=parameters(), cuda_stream=cuda_stream)
    # Another shape means that the library read the header otherwise than we did.
    return [
        result is not None and result.shape == shape
        for result, shape in zip(results, shapes, strict=True)
    ]
