"""Decodes a file to the values that it stores, in their own type and with all their channels."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image, UnidentifiedImageError

from feedline.errors import FeedlineError, UnavailableError, needed
from feedline.fields import Array
from feedline.wire import limits
from feedline_server.codecs.libraries import (
    NPY_MAGIC,
    TIFF_MAGICS,
    BadImageError,
    has_deep_values,
    open_with_pillow,
    orientation_of,
)

_MAGICS = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF8", *TIFF_MAGICS)
# For each EXIF orientation: whether the stored rows, and the stored columns, are reversed.
REVERSED = {2: (0, 1), 3: (1, 1), 4: (1, 0), 5: (0, 0), 6: (1, 0), 7: (1, 1), 8: (0, 1)}
# The channels of a 16-bit PNG that Pillow would cut to 8 bits, by its name for their layout.
_DEEP_PNGS = {"LA;16B": 2, "RGB;16B": 3, "RGBA;16B": 4}
# NumPy reads a header with the `ast` module, which fails at random on two threads of Python 3.11.
_PARSING = threading.Lock()


def is_image_file(start: bytes) -> bool:
    """Whether a file that begins with these bytes is an image."""
    return start.startswith(_MAGICS) or (start[:4], start[8:12]) == (b"RIFF", b"WEBP")


def decode_array(
    data: bytes, exif: bool = True, *, header_only: bool = False, all_bands: bool = True
) -> Array:
    """With `header_only`, the array has its shape and type, but no values.

    Without `all_bands`, a TIFF is read by Pillow, which needs no extra but knows few layouts.
    """
    if not data:
        raise BadImageError("it is empty")
    with _as_bad_image():
        if data.startswith(NPY_MAGIC):
            return _from_npy(data)
        read = _from_tiff if all_bands and data.startswith(TIFF_MAGICS) else _from_pillow
        values, orientation = read(data, exif, header_only)
    rows, columns = REVERSED.get(orientation, (0, 0))
    values = values[:: 1 - 2 * rows, :: 1 - 2 * columns]
    return values.swapaxes(0, 1) if orientation > 4 else values


@contextlib.contextmanager
def _as_bad_image() -> Iterator[None]:
    try:
        yield
    except (MemoryError, FeedlineError, BadImageError):
        raise
    except SystemError as error:  # The interpreter's fault, for which no sample may be skipped.
        raise UnavailableError(f"a decoder failed ({error})") from None
    except UnidentifiedImageError:
        raise BadImageError("it is not an image or a .npy array, or its header is cut") from None
    except Exception as error:  # The libraries raise many kinds.
        raise BadImageError(f"it cannot be decoded ({error})") from None


def _checked(shape: tuple[int, ...], dtype: Any) -> Array:
    if np.dtype(dtype).kind not in "biuf":
        raise BadImageError(f"it holds {dtype}, which is not a type of real number")
    if math.prod(shape) > limits.RASTER_VALUES:
        raise BadImageError(f"its shape is {shape}, and the limit is {limits.RASTER_VALUES} values")
    return hollow(shape, dtype)


def _from_npy(data: bytes) -> Array:
    """A view of the file's bytes. It never loads a pickle."""
    npy, file = np.lib.format, io.BytesIO(data)
    read = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    with _PARSING:
        shape, is_fortran, dtype = read(file)
    _checked(shape, dtype)
    values = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    return values.reshape(shape, order="F" if is_fortran else "C")


def _from_tiff(data: bytes, exif: bool, header_only: bool) -> tuple[Array, int]:
    with needed("tifffile", "tiff", "a TIFF raster").TiffFile(io.BytesIO(data)) as file:
        series = file.series[0]
        values, axes = _checked(series.shape, series.dtype), series.axes
        if not header_only:
            values = series.asarray(maxworkers=1)
        orientation = series.keyframe.tags.valueof("Orientation", 1) if exif else 1
    # An array that was saved with no layout is a stack of pages, whichever way round it was.
    is_unlabelled_hwc = axes == "QYX" and values.shape[2] < values.shape[0]
    if values.ndim > 2 and not is_unlabelled_hwc:
        values = np.moveaxis(values, (axes.index("Y"), axes.index("X")), (0, 1))
        values = values.reshape(*values.shape[:2], -1)
    return values, int(orientation) if orientation in range(1, 9) else 1


def _from_pillow(data: bytes, exif: bool, header_only: bool) -> tuple[Array, int]:
    with open_with_pillow(data) as image:
        layout = image.tile[0].args if image.format == "PNG" else ""
        if channels := _DEEP_PNGS.get(str(layout)):
            values = _checked((image.height, image.width, channels), np.uint16)
        else:
            pixel = _pixel_of(image.mode)
            if pixel.dtype == np.uint8 and image.format != "TIFF" and has_deep_values(image, data):
                raise BadImageError("it would be cut to 8 bits; save it as PNG, TIFF or .npy")
            values = _checked((image.height, image.width, *pixel.shape[2:]), pixel.dtype)
        orientation = orientation_of(image, data, exif)
        if not header_only:
            shape = values.shape
            values = _deep_png(data, channels) if channels else np.asarray(image)
            if values.shape != shape:
                raise BadImageError("its size is not the one in its header")
    if values.dtype == bool and not header_only:
        values = values.view(np.uint8) != 0  # Pillow keeps a set bit as 255, even as a bool.
    return values, orientation


@functools.cache
def _pixel_of(mode: str) -> Array:
    return np.asarray(Image.new(mode, (1, 1)))


def _deep_png(data: bytes, channels: int) -> Array:
    """Pillow keeps one byte of each value, and can be told which. So this decodes twice."""

    def decoded_as(layout: str) -> Array:
        with open_with_pillow(data) as image:
            image.tile = [tile._replace(args=layout) for tile in image.tile]
            return np.asarray(image)

    if channels == 2:  # Its four bytes a pixel fit into RGBA as they are.
        return decoded_as("RGBA").view(">u2")
    high, low = (decoded_as(f"{'RGBA'[:channels]};16{end}") for end in "BL")
    values: Array = high.astype(np.uint16) << 8 | low
    return values


def hollow(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """An array that has a shape and a type, and takes no memory."""
    return np.ndarray(shape, dtype, bytes(np.dtype(dtype).itemsize), 0, (0,) * len(shape))
