"""What the backend needs of a device. Addresses are plain numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from feedline.fields import Array


class DeviceFailedError(Exception):
    """The device can no longer be trusted, and only a new process can use it again."""


class Memory(Protocol):
    """Device memory, for as long as this object lives."""

    @property
    def ptr(self) -> int: ...


class Target(NamedTuple):
    """Room for a decoded RGB image, with no gap between its rows."""

    address: int
    width: int
    height: int

    @property
    def interface(self) -> dict[str, Any]:
        """In the form that NumPy's array interface and CUDA's share."""
        shape = (self.height, self.width, 3)
        return {"shape": shape, "typestr": "|u1", "data": (self.address, False), "version": 3}


class Lane(Protocol):
    """A stream with its own decoder, for one thread. Its work happens in the order given.

    Every buffer that was passed to it must be kept until `wait` returns.
    """

    def allocate(self, size: int) -> Memory:
        """Raises MemoryError if the pool or the card is full."""

    def decode(self, streams: Sequence[Any], targets: Sequence[Target]) -> list[bool]:
        """Returns whether each could be decoded."""

    def upload(self, address: int, array: Array) -> None: ...

    def launch(self, kernel: str, blocks: int, *arguments: int) -> None: ...

    def download(self, array: Array, address: int) -> None: ...

    def wait(self) -> None: ...
