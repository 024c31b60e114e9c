"""Sends a child's reply with its large arrays beside the pickle, which would copy them."""

from __future__ import annotations

import os
import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from feedline_server.storage.blocks import reused

_LARGE_BYTES = 1 << 18


def send(connection: Connection[Any, Any], reply: object) -> None:
    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) >= _LARGE_BYTES:
            large.append(raw)
        return len(raw) < _LARGE_BYTES

    large: list[memoryview] = []
    pickled = pickle.dumps(reply, 5, buffer_callback=is_small)
    connection.send((pickled, list(map(len, large))))
    for rest in large:
        while rest:
            rest = rest[os.write(connection.fileno(), rest) :]


def receive(connection: Connection[Any, Any]) -> Any:
    pickled, sizes = connection.recv()
    large = [reused(size, np.uint8).data for size in sizes]
    for rest in large:
        while rest:
            if not (count := os.readv(connection.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
    return pickle.loads(pickled, buffers=large)
