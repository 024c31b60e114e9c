"""The gRPC transport: a response, then its bytes in frames.

Each frame is a valid ReadResponse, but is written and read here by hand, because protobuf would
copy its bytes once more at each end.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from feedline.errors import UnavailableError
from feedline.fields import Array
from feedline.v1 import worker_pb2 as pb

READ_METHOD = "/feedline.v1.Worker/Read"
FRAME_BYTES = 1 << 21
_DATA_TAG = 0x0A  # Field 1, with a length.


def write(response: pb.BatchResponse, buffer: Array | None) -> Iterator[bytes]:
    yield pb.ReadResponse(response=response).SerializeToString()
    if buffer is not None:
        for start in range(0, len(buffer), FRAME_BYTES):
            part = buffer[start : start + FRAME_BYTES].data
            yield b"".join((_prefix(len(part)), part))


def read_into(buffer: Array, messages: Iterator[bytes]) -> None:
    """Fills the buffer from the frames that follow a response."""
    for start in range(0, len(buffer), FRAME_BYTES):
        size = min(FRAME_BYTES, len(buffer) - start)
        prefix, frame = _prefix(size), next(messages, b"")
        if not frame.startswith(prefix) or len(frame) != len(prefix) + size:
            raise UnavailableError("the stream ended in the middle of a batch")
        # NumPy copies without the GIL, which the trainer needs.
        buffer[start : start + size] = np.frombuffer(frame, np.uint8, size, len(prefix))


def _prefix(size: int) -> bytes:
    prefix = bytearray([_DATA_TAG])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)
