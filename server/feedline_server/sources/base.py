"""What every reader offers."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.schema import Schema, Stored
from feedline_server.storage.seeks import SeekIndex
from feedline_server.storage.storage import Storage
from feedline_server.system.context import Context


@dataclass
class Samples:
    """What was read for some ids: a row of each column for each. A row that failed is empty."""

    columns: dict[str, Stored]
    # Faults of the sample itself. A fault that may pass is raised instead.
    failures: dict[int, str] = field(default_factory=dict)
    # The time that users' code took over them.
    code_seconds: float = 0.0


class Reading(NamedTuple):
    """The circumstances of one read."""

    # Whether what lies near these samples will be wanted soon.
    ahead: bool = False
    # For users' code: a seed for each sample, and the context that it runs in.
    seeds: Array | None = None
    context: Context | None = None


ONE_OFF = Reading()


class Reader(abc.ABC):
    """A data set as it was when opened. Any number of threads may read from it."""

    size: int
    # Its fields as they are stored.
    schema: Schema
    # The same for a copy of the data set.
    fingerprint: str
    # Differs once any file's time does.
    stamp: str
    # Differs for each opening of a source whose changes the fingerprint and stamp cannot show.
    opening = ""
    # Whether a read runs users' code. Then it is slow, and its sizes are only estimates.
    runs_code = False
    classes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    # For the first field of encoded images.
    seeks: SeekIndex | None = None

    @abc.abstractmethod
    def read(self, ids: Array, reading: Reading = ONE_OFF) -> Samples:
        """Raises DataChangedError rather than give other data than was opened."""

    @abc.abstractmethod
    def name(self, sample_id: int) -> str:
        """The file or record, for messages."""

    def read_field(self, name: str, ids: Array, reading: Reading) -> Samples:
        """As `read`, but it may leave the other fields out."""
        return self.read(ids, reading)

    def examples(self) -> Sequence[Mapping[str, Array]]:
        """A few samples that show what its fields look like, if there is any doubt of that."""
        return ()

    def classes_of(self, name: str) -> Sequence[str]:
        """The names that a field's numbers stand for, if the source states them."""
        return self.classes if name in ("label", "classes") else ()

    def for_job(self, runner: Any) -> Reader:
        """The same opening of a source that runs users' code, in another job's processes."""
        return self

    def bytes_in_hand(self, ids: Array) -> Array:
        """The memory that reading each sample takes, where that is much."""
        return np.zeros(len(ids), np.int64)

    def lengths(self, name: str, ids: Array) -> Array:
        """The first dimension of a ragged field other than an image, without reading it."""
        raise SpecError(f"this source cannot be bucketed by {name!r}")

    def known_sizes(self) -> Array | None:
        """Each upright image's width and height, if the source states them."""
        return None


class Opening(NamedTuple):
    """What a source is opened with."""

    storage: Storage
    declared: Sequence[pb.Declaration] = ()
    # For users' code: the job's Runner, and the context that it runs in.
    runner: Any = None
    context: Context | None = None

    def is_declared(self, name: str, *kinds: pb.Kind.ValueType) -> bool:
        return any(each.field == name and each.kind in kinds for each in self.declared)


_Opener = TypeVar("_Opener", bound=Callable[[Any, Opening], Reader])
# By the type of a source's message.
OPENERS: dict[type, Callable[[Any, Opening], Reader]] = {}


def opens(message: type) -> Callable[[_Opener], _Opener]:
    """Registers a Reader, or a function that returns one, for a source's message."""

    def register(opener: _Opener) -> _Opener:
        OPENERS[message] = opener
        return opener

    return register


def typed_labels(labels: Array) -> Array:
    """int64 if all of a source's labels are whole numbers, else float32."""
    whole = (np.abs(labels) < 2.0**63).all() and (labels == np.rint(labels)).all()
    return labels.astype(np.int64 if whole else np.float32)


def run_lengths(offsets: Array, ids: Array) -> Array:
    lengths: Array = offsets[ids + 1] - offsets[ids]
    return lengths


def runs(offsets: Array, ids: Array) -> tuple[Array, Array]:
    """The indices of the chosen runs, one run after another, and the length of each."""
    lengths = run_lengths(offsets, ids)
    starts = offsets_of(lengths)
    return np.arange(starts[-1]) + np.repeat(offsets[ids] - starts[:-1], lengths), lengths
