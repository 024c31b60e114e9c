"""The gRPC transport: a response, then its bytes in frames.

Each frame is a valid ReadResponse, but is written and read here by hand, because protobuf would
copy its bytes once more at each end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.errors import FeedlineError, UnavailableError
from feedline.fields import Array
from feedline.v1 import worker_pb2 as pb

READ_METHOD = "/feedline.v1.Worker/Read"
FRAME_BYTES = 1 << 21
_DATA_TAG = 0x0A  # Field 1, with a length.
# A frame costs as much as this many bytes do.
_LEAST_NARROWED = 1 << 18
_NARROW = [np.iinfo(each) for each in ("u1", "i1", "u2", "i2", "i4")]


def narrow(response: pb.BatchResponse, buffer: Array) -> None:
    """Chooses narrower types for its arrays to travel in. Tokens may then take a quarter."""
    for array in (each for column in response.columns for each in column.arrays):
        dtype, count = np.dtype(array.dtype), math.prod(array.shape)
        if dtype.kind == "i" and dtype.itemsize > 2 and count * dtype.itemsize >= _LEAST_NARROWED:
            values = np.frombuffer(buffer, dtype, count, array.offset)
            least, most = int(values.min()), int(values.max())
            fits = (each for each in _NARROW if each.min <= least and most <= each.max)
            if (found := next(fits, None)) and found.dtype.itemsize < dtype.itemsize:
                array.sent_as = found.dtype.str


def _parts(response: pb.BatchResponse, buffer: Array) -> Iterator[tuple[Array, np.dtype[Any]]]:
    """What each frame holds, and the type that it travels in."""
    arrays = (each for column in response.columns for each in column.arrays if each.sent_as)
    sections, done = [], 0
    for array in sorted(arrays, key=lambda each: each.offset):
        if {np.dtype(array.dtype).kind, np.dtype(array.sent_as).kind} - {"i", "u"}:
            raise FeedlineError("a worker has narrowed an array that is not of whole numbers")
        values = np.frombuffer(buffer, array.dtype, math.prod(array.shape), array.offset)
        sections += [(buffer[done : array.offset], buffer.dtype), (values, np.dtype(array.sent_as))]
        done = array.offset + values.nbytes
    for values, dtype in [*sections, (buffer[done:], buffer.dtype)]:
        for start in range(0, len(values), count := FRAME_BYTES // dtype.itemsize):
            yield values[start : start + count], dtype


def write(response: pb.BatchResponse, buffer: Array | None) -> Iterator[bytes]:
    yield pb.ReadResponse(response=response).SerializeToString()
    for values, dtype in _parts(response, buffer) if buffer is not None else ():
        part = values.astype(dtype, copy=False)
        yield b"".join((_prefix(part.nbytes), part.data))


def read_into(response: pb.BatchResponse, buffer: Array, messages: Iterator[bytes]) -> None:
    """Fills the buffer from the frames that follow a response."""
    for values, dtype in _parts(response, buffer):
        prefix, frame = _prefix(size := len(values) * dtype.itemsize), next(messages, b"")
        if not frame.startswith(prefix) or len(frame) != len(prefix) + size:
            raise UnavailableError("the stream ended in the middle of a batch")
        # NumPy copies without the GIL, which the trainer needs.
        values[:] = np.frombuffer(frame, dtype, len(values), len(prefix))


def _prefix(size: int) -> bytes:
    prefix = bytearray([_DATA_TAG])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)
