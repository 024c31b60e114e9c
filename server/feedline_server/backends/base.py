"""What a backend is given, and what it must do."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from feedline.fields import Array
from feedline_server.backends.headers import Encoded
from feedline_server.geometry.scene import Scene
from feedline_server.readers.base import Run as Run


@dataclass
class Rendering:
    """The images of one batch, and the place where their pixels go."""

    # None for a sample that is not to be made. Its part of `out` may be left holding anything.
    images: Sequence[Encoded | None]
    scene: Scene
    # Bytes. Image i goes to out[offsets[i]:offsets[i + 1]].
    out: Array
    offsets: Array
    # The backend adds to these.
    failures: dict[int, str] = field(default_factory=dict)
    decode_seconds: float = field(default=0.0, init=False)
    augment_seconds: float = field(default=0.0, init=False)
    _counting: threading.Lock = field(default_factory=threading.Lock)

    @property
    def rows(self) -> list[int]:
        return [row for row, image in enumerate(self.images) if image is not None]

    def count_time(self, decode: float, augment: float) -> None:
        with self._counting:
            self.decode_seconds += decode
            self.augment_seconds += augment


class Backend(Protocol):
    # As `--device` spells it.
    device: str

    def render(self, work: Rendering, run: Run) -> None:
        """Writes each image, or records why it failed. Any number of threads may call this."""

    def batches_to_fill(self, threads: int, samples: int) -> int:
        """How many batches of this size keep it busy."""
