"""What every reader offers."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline_server.schema import FILE, Schema, Stored, of_kind
from feedline_server.storage.blobs import Blobs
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
    # The fields that are wanted, if not all are. A reader may give others too.
    only: Collection[str] | None = None
    # For a reader that `reads_spans`: the first token, and the count, that are wanted of each.
    spans: Array | None = None
    # Whether the images will be turned upright, so that their annotations must be too.
    exif: bool = True

    def wants(self, name: str) -> bool:
        return self.only is None or name in self.only


ONE_OFF = Reading()


class Reader(abc.ABC):
    """A data set as it was when opened. Any number of threads may read from it.

    It reads records, each of which is one stored sample. A format's records are its ids. A source
    that chooses among other sources' samples says which record each of its own ids stands for.
    """

    size: int
    # Its fields as they are stored.
    schema: Schema
    # The same for a copy of the data set.
    fingerprint: str
    # Differs once any file's time does.
    stamp: str
    # A digest of its source's arguments, which may choose other fields from the same files.
    arguments = ""
    # The name and the fault of what it leaves out as bad, so that no sample has those faults.
    left_out: Sequence[Sequence[str]] = ()
    # The same for bad samples that it has met in a scan, and keeps. Each fails at its own step.
    unreadable: Sequence[Sequence[str]] = ()
    # Differs for each opening of a source whose changes the fingerprint and stamp cannot show.
    opening = ""
    # Whether a read runs users' code. Then it is slow, and its sizes are only estimates.
    runs_code = False
    # Whether it can read a part of a sample's tokens. Those may come in a narrower type.
    reads_spans = False
    # For packed rows: how many tokens one has, on average.
    tokens_per_sample = 0.0
    classes: Sequence[str] = ()
    # The word of each token.
    vocabulary: Sequence[str] = ()
    warnings: Sequence[str] = ()
    # What an earlier version got wrong, if it took these files for other samples.
    correction = ""
    # Whether it has the field that a Mix adds.
    names_its_sources = False
    # For a format's first field of encoded images.
    seeks: SeekIndex | None = None

    @property
    def parts(self) -> Sequence[Reader]:
        return ()

    @property
    def record_count(self) -> int:
        return self.size

    def records_at(self, ids: Array, epoch: int) -> Array:
        return ids

    def records_of(self, ids: Array | None) -> Array:
        """In ascending order, all that these ids may stand for in any epoch. None means all ids."""
        return np.arange(self.size) if ids is None else np.unique(ids)

    @abc.abstractmethod
    def read(self, records: Array, reading: Reading = ONE_OFF) -> Samples:
        """Raises DataChangedError rather than give other data than was opened."""

    @abc.abstractmethod
    def name(self, record: int) -> str:
        """The file or record, for messages."""

    def examples(self) -> Sequence[Mapping[str, Array]]:
        """A few samples that show what its fields look like, if there is any doubt of that."""
        return ()

    def classes_of(self, name: str) -> Sequence[str]:
        """The names that a field's numbers stand for, if the source states them."""
        return self.classes if name in ("label", "classes") else ()

    def for_job(self, runner: Any) -> Reader:
        """The same opening of a source that runs users' code, in another job's processes."""
        return self

    def bytes_in_hand(self, records: Array) -> Array:
        """The memory that reading each sample takes, where that is much."""
        return np.zeros(len(records), np.int64)

    def lengths(self, name: str, records: Array) -> Array:
        """The first dimension of a ragged field other than an image, without reading it."""
        raise SpecError(f"this source cannot be bucketed by {name!r}")

    def lengths_to_bucket(self, name: str, records: Array) -> Array:
        """The same, unless checkpoints of an earlier version hold an order by other lengths."""
        return self.lengths(name, records)

    def known_sizes(self) -> Array | None:
        """Each upright image's width and height, if the source states them."""
        return None


def seekable_field(reader: Reader) -> str | None:
    """The field that a seek index is for: the source's own first field of encoded images."""
    images = of_kind(reader.schema, "image")
    return next((name for name in images if reader.schema[name].encoding == FILE), None)


def read_with_marks(reader: Reader, records: Array, reading: Reading) -> Samples:
    """The images have their marks from the seek index, if there is one."""
    samples = reader.read(records, reading)
    if reader.seeks is not None and reading.wants(name := seekable_field(reader) or ""):
        files = samples.columns[name]
        assert isinstance(files, Blobs)
        files.marks = reader.seeks.marks_for(records, files)
    return samples


def formats_in(reader: Reader) -> list[Reader]:
    """The readers in it that have no parts, each once."""
    found = [each for part in reader.parts for each in formats_in(part)] or [reader]
    return list({id(each): each for each in found}.values())


class Opening(NamedTuple):
    """What a source is opened with."""

    storage: Storage
    # For users' code: the job's Runner, and the context that it runs in.
    runner: Any
    context: Context
    # The long lists of ids, by digest.
    attached: Mapping[str, Array]
    # Random, and the same for all the parts of one opening.
    token: str
    declared: list[pb.Declaration]
    # Takes a part, and the declarations that it inherits.
    open_part: Callable[[pb.Source, list[pb.Declaration]], Reader]

    def part(self, source: pb.Source) -> Reader:
        return self.open_part(source, self.declared)

    def part_as_written(self, source: pb.Source, part: Reader) -> Reader:
        """For choosing samples by their fields, which a later `declare` must not affect."""
        if (reader := self.open_part(source, [])).size != part.size:
            raise SpecError(
                f"declaring its fields gives {part.name(0)}'s source other samples; call `declare` "
                "before split, filter or balance"
            )
        return reader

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


def check_class_names(field: str, names: Collection[str]) -> None:
    if sum(map(len, names)) > limits.CLASS_NAME_BYTES:
        raise SpecError(
            f"the names in the class field {field!r} take over {limits.CLASS_NAME_BYTES} bytes; "
            'declare it as "text"'
        )
