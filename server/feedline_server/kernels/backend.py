"""What a backend is given, and what it must do."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol

from feedline.fields import Array
from feedline_server.codecs.images import FILES, PIXELS, Images
from feedline_server.kernels.pixel_plan import PixelPlan
from feedline_server.system.context import LargeTask

_LARGE_BYTES = 12 << 20
# Runs tasks on the worker's threads, and returns once all have ended.
RunTasks = Callable[[Sequence[Callable[[], None]]], None]


class Transient(mmap.mmap):
    """Memory for an Output that serves one batch only, so a backend should not prepare it."""


class Output(NamedTuple):
    """One field that is made of the images, and the place where its pixels go."""

    plan: PixelPlan
    # Bytes. Image i goes to data[offsets[i]:offsets[i + 1]].
    data: Array
    offsets: Array

    def bytes_of(self, row: int) -> Array:
        return self.data[self.offsets[row] : self.offsets[row + 1]]


@dataclass
class Rendering:
    """The images of one batch, each of which is decoded once."""

    # An absent image's part of an output may be left holding anything. No backend changes these.
    images: Images
    outputs: Sequence[Output]
    # What the images go through first, if the outputs are views. Otherwise there is one output.
    shared: PixelPlan | None = None
    # The backend adds to these.
    failures: dict[int, str] = field(default_factory=dict)
    decode_seconds: float = field(default=0.0, init=False)
    augment_seconds: float = field(default=0.0, init=False)
    _counting: threading.Lock = field(default_factory=threading.Lock)

    @property
    def plans(self) -> list[PixelPlan]:
        """The first is the one that takes the decoded images."""
        return [*filter(None, [self.shared]), *(output.plan for output in self.outputs)]

    @property
    def rows(self) -> Array:
        return self.images.rows_of(PIXELS, *FILES)

    def render_by(self, backend: Backend, images: Images, run: RunTasks) -> None:
        """Has a backend make these in place of its own images."""
        backend.render(part := replace(self, images=images), run)
        self.count_time(part.decode_seconds, part.augment_seconds)

    def count_time(self, decode: float, augment: float) -> None:
        with self._counting:
            self.decode_seconds += decode
            self.augment_seconds += augment


def in_tasks(work: Callable[[Array], None], rows: Array, count: int) -> list[Callable[[], None]]:
    """A task for each `count` rows."""
    return [partial(work, rows[first : first + count]) for first in range(0, len(rows), count)]


def in_decoding_tasks(
    work: Callable[[Array], None], rows: Array, scratch_bytes: Array, count: int
) -> list[Callable[[], None]]:
    """As `in_tasks`, but a large image has a task to itself, which states its scratch.

    So no task keeps a thread from other jobs for long, and the pool can bound the scratch in use.
    """
    is_large = scratch_bytes > _LARGE_BYTES
    large = zip(rows[is_large, None], scratch_bytes[is_large].tolist(), strict=True)
    tasks: list[Callable[[], None]] = [LargeTask(partial(work, row), size) for row, size in large]
    return tasks + in_tasks(work, rows[~is_large], count)


class Backend(Protocol):
    @property
    def device(self) -> str:
        """As `--device` spells it."""

    def prepare(self) -> None:
        """Images are to come, so it begins to compile what all of them need. It does not wait."""

    def render(self, work: Rendering, run: RunTasks) -> None:
        """Writes each image, or records why it failed. Any number of threads may call this."""

    def batches_to_fill(self, threads: int, samples: int) -> int:
        """How many batches of this size keep it busy."""
