"""What every reader offers."""

from __future__ import annotations

import abc
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from feedline.errors import SpecError
from feedline.fields import Array, Column, Ragged, offsets_of
from feedline.v1.worker_pb2 import Timing
from feedline_server.storage.blobs import Blobs
from feedline_server.system.context import Context

if TYPE_CHECKING:
    from feedline_server.storage.seeks import Marks, SeekIndex


@dataclass
class Samples:
    """What was read for some ids, a row for each."""

    # Encoded or as RGB pixels, where the source has them. A row that failed is empty.
    images: Sequence[bytes | Array] | None
    columns: dict[str, Column]
    masks: Sequence[bytes | Array] | None = None
    # From the seek index.
    marks: Marks | None = None
    # The width and height that all the images are known to have.
    fixed_size: tuple[int, int] | None = None
    # The width and height of the image that the boxes describe. 0: whatever it has.
    frames: Array | None = None
    mask_dtype: str = "uint8"
    # Whether the boxes are in shares of the image's sides, in place of pixels.
    relative_boxes: bool = False
    # Faults of the sample itself. A fault that may pass is raised instead.
    failures: dict[int, str] = field(default_factory=dict)


class Reader(abc.ABC):
    """A data set as it was when opened. Any number of threads may read from it."""

    size: int
    # The same for a copy of the data set.
    fingerprint: str
    # Differs once any file's time does.
    stamp: str
    # Differs for each opening of a source whose changes the fingerprint and stamp cannot show.
    opening = ""
    classes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    # For the fields that are not plain, and those that are padded with other than 0.
    kinds: Mapping[str, str] = {}
    fills: Mapping[str, float] = {}
    image_field = "image"
    seeks: SeekIndex | None = None

    @abc.abstractmethod
    def read(self, ids: Array) -> Samples:
        """Raises DataChangedError rather than give other data than was opened."""

    @abc.abstractmethod
    def name(self, sample_id: int) -> str:
        """The file or record, for messages."""

    def draw(self, ids: Array, seeds: Array, context: Context, timing: Timing) -> Samples:
        """Reads for a batch. A source that runs users' code uses the seeds and the context."""
        began, samples = time.perf_counter(), self.read(ids)
        timing.read += time.perf_counter() - began
        if self.seeks is not None and isinstance(samples.images, Blobs):
            samples.marks = self.seeks.marks_for(ids, samples.images)
        return samples

    def bytes_in_hand(self, ids: Array) -> Array:
        """The memory that reading each sample takes, where the source has images."""
        return np.zeros(len(ids), np.int64)

    def lengths(self, name: str, ids: Array) -> Array:
        """The first dimension of a ragged field other than an image, without reading it."""
        raise SpecError(f"this source cannot be bucketed by {name!r}")

    def known_sizes(self) -> Array | None:
        """Each upright image's width and height, if the source states them."""
        return None


def typed_labels(labels: Array) -> Array:
    """int64 if all of a source's labels are whole numbers, else float32."""
    whole = (np.abs(labels) < 2.0**63).all() and (labels == np.rint(labels)).all()
    return labels.astype(np.int64 if whole else np.float32)


def ragged_of(arrays: Sequence[Array], dtype: DTypeLike, ndim: int) -> Ragged:
    """There may be no arrays, hence `dtype` and `ndim`."""
    shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), ndim)
    flat = [np.empty(0, dtype), *(array.ravel() for array in arrays)]
    return Ragged(np.concatenate(flat, dtype=dtype, casting="unsafe"), shapes)


def run_lengths(offsets: Array, ids: Array) -> Array:
    lengths: Array = offsets[ids + 1] - offsets[ids]
    return lengths


def runs(offsets: Array, ids: Array) -> tuple[Array, Array]:
    """The indices of the chosen runs, one run after another, and the length of each."""
    lengths = run_lengths(offsets, ids)
    starts = offsets_of(lengths)
    return np.arange(starts[-1]) + np.repeat(offsets[ids] - starts[:-1], lengths), lengths
