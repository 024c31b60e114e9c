"""Sends a child's reply with its large arrays beside the pickle, which would copy them."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from feedline_server.storage.blocks import reused

_LARGE_BYTES = 1 << 15
_PARTS_AT_ONCE = 256


class Collated(NamedTuple):
    """The bytes of its steps follow it."""

    sizes: list[int]
    # By row of the request.
    failures: dict[int, str]
    seconds: float


def send(connection: Connection[Any, Any], reply: object) -> None:
    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) >= _LARGE_BYTES:
            large.append(raw)
        return len(raw) < _LARGE_BYTES

    large: list[memoryview] = []
    pickled = pickle.dumps(reply, 5, buffer_callback=is_small)
    connection.send((pickled, list(map(len, large))))
    send_parts(connection, large)


def send_parts(connection: Connection[Any, Any], parts: Sequence[Any]) -> None:
    left = [each for each in reversed(parts) if len(each)]
    while left:
        written = os.writev(connection.fileno(), left[: -_PARTS_AT_ONCE - 1 : -1])
        while left and written >= len(left[-1]):
            written -= len(left.pop())
        if written:
            left[-1] = memoryview(left[-1])[written:]


def receive(connection: Connection[Any, Any]) -> Any:
    pickled, sizes = connection.recv()
    large = [reused(size, np.uint8).data for size in sizes]
    for each in large:
        receive_into(connection, each)
    return pickle.loads(pickled, buffers=large)


def receive_into(connection: Connection[Any, Any], rest: memoryview) -> None:
    while rest:
        if not (count := os.readv(connection.fileno(), [rest])):
            raise EOFError
        rest = rest[count:]
