"""nvImageCodec, which decodes regions of JPEGs on the CPU and on the GPU."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import sys
import tempfile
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
