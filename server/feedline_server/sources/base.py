"""What every reader offers, and what only some do."""

from __future__ import annotations

import abc
import copy
import itertools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from google.protobuf.message import Message

from feedline.errors import DataError, SpecError
from feedline.fields import Array, indices_in_runs
from feedline.spec.declarations import KIND_NAMES
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.layout import Blank
from feedline_server.digest import digest
from feedline_server.ordering.records import IdMap
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.filesystem import Traffic
from feedline_server.storage.seeks import SeekIndex
from feedline_server.storage.storage import Storage
from feedline_server.system.context import Context
from feedline_server.types.base import Encoding, Schema, of_type
from feedline_server.types.image import Image


@dataclass
class Samples:
    """What was read for some ids: a row of each column for each. A row that failed is empty."""

    # Each is Stored, or a Listed of that.
    columns: dict[str, Any]
    # Faults of the sample itself. A fault that may pass is raised instead.
    failures: dict[int, str] = field(default_factory=dict)
    # The time that users' code took over them.
    code_seconds: float = 0.0


class ReadOptions(NamedTuple):
    """Options for one call of `read`."""

    # For users' code: a seed for each sample, and the context that it runs in.
    seeds: Array | None = None
    context: Context | None = None
    # The fields that are wanted, if not all are. A reader may give others too.
    only: Collection[str] | None = None
    # For one of the `span_fields`: the first token, and the count, that are wanted of each.
    spans: Array | None = None
    # Whether the images will be turned upright, so that their annotations must be too.
    exif: bool = True
    # Whether they are a part of a pass over the source, which no cache is to keep.
    is_scan: bool = False
    # If set, only this many first bytes of each image's file are wanted. A reader may give more.
    first_bytes: int | None = None

    def wants(self, name: str) -> bool:
        return self.only is None or name in self.only


DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class Placement:
    """How a source's records lie in its files, and so what order reads them cheaply."""

    # The first record of each block and then the count, if records are stored together.
    blocks: Array | None = None
    # Of all the records, as stated.
    size: int = 0
    is_remote: bool = False
    # Whether it gains from being told what will be read, through `hold`.
    reads_ahead: bool = False
    # Whether it is too large to read at random.
    prefers_blocks: bool = False
    # Whether its layout has made it differ from what LAYOUT_WHOLE gives.
    is_relaid: bool = False
    # If not 0, the samples that are tried at the start are among this many first ones.
    probed: int = 0
    traffic: tuple[Traffic, ...] = ()


@dataclass(frozen=True)
class SourceInfo:
    """What is known of a data set once it has been opened."""

    ids: IdMap
    # Its fields as they are stored.
    schema: Schema
    # The same for a copy of the data set. Checkpoints hold it, so it must never change.
    fingerprint: str
    # Differs once any file's time does.
    stamp: str
    # A digest of its source's arguments, which may choose other fields from the same files.
    arguments: str = ""
    # Set if a read runs users' code, which may change unseen. It differs for each opening.
    instance: str = ""

    classes: Sequence[str] = ()
    # For each field whose numbers have names. None gives `classes` to "label" and "classes".
    classes_by_field: Mapping[str, Sequence[str]] | None = None
    # The word of each token.
    vocabulary: Sequence[str] = ()

    # The name and the fault of what it leaves out as bad, so that no sample has those faults.
    left_out: Sequence[Sequence[str]] = ()
    # How many more it leaves out than it names.
    more_left_out: int = 0
    # How many documents Packed was told to skip, as they are longer than a row.
    too_long: int = 0
    # The same for bad samples that it has met in a scan, and keeps. Each fails at its own step.
    unreadable: Sequence[Sequence[str]] = ()
    warnings: Sequence[str] = ()

    placement: Placement = Placement()
    # What it was opened with, which a later pass over it needs for the index.
    storage: Storage = field(default_factory=lambda: Storage([]))
    # The declarations that `prepare` has used up, each as a field's name and its kind.
    applied: frozenset[tuple[str, str]] = frozenset()
    # The fields of which it can read a part of a sample. That may come in a narrower type.
    span_fields: frozenset[str] = frozenset()
    # For packed rows: how many tokens one has, on average.
    tokens_per_sample: float = 0.0
    # Each upright image's width and height, if the source states them.
    image_sizes: Array | None = None
    # For a format's first field of encoded images.
    seeks: SeekIndex | None = None

    @property
    def size(self) -> int:
        return self.ids.size

    @property
    def probed(self) -> int:
        """The samples that are tried at the start are among this many first ones."""
        return min(self.size, self.placement.probed or self.size)

    @property
    def runs_code(self) -> bool:
        return bool(self.instance)

    def classes_of(self, name: str) -> Sequence[str]:
        if self.classes_by_field is None:
            return self.classes if name in ("label", "classes") else ()
        return self.classes_by_field.get(name, ())


class Reader(abc.ABC):
    """A data set as it was when opened. Any number of threads may read from it.

    What only some readers can do is in the protocols below, each with a function that calls it.
    """

    info: SourceInfo

    @abc.abstractmethod
    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        """Raises DataChangedError rather than give other data than was opened."""

    @abc.abstractmethod
    def name(self, record: int) -> str:
        """The file or record, for messages."""

    def path(self, record: int) -> str:
        """Of a sample that has a file of its own."""
        return self.name(record)


@runtime_checkable
class HasLengths(Protocol):
    def lengths(self, name: str, records: Array) -> Array:
        """The first dimension of a ragged field other than an image, without reading it."""


def lengths_in(reader: Reader, name: str, records: Array) -> Array:
    if not isinstance(reader, HasLengths):
        raise SpecError(f"this source cannot be bucketed by {name!r}")
    return reader.lengths(name, records)


@runtime_checkable
class HasEndings(Protocol):
    def last_tokens(self, name: str, records: Array) -> Array:
        """For one of the `span_fields`, and samples that are not empty."""


def last_tokens_in(reader: Reader, name: str, records: Array) -> Array:
    assert isinstance(reader, HasEndings)
    return reader.last_tokens(name, records)


@runtime_checkable
class ReadsAhead(Protocol):
    def hold(self, records: Array, options: ReadOptions) -> object:
        """Begins to fetch what such a `read` will need, and keeps it while the result lives."""


def hold(reader: Reader, records: Array, options: ReadOptions) -> object:
    if len(records) and reader.info.placement.reads_ahead and isinstance(reader, ReadsAhead):
        return reader.hold(records, options)
    return None


class Unit(NamedTuple):
    """A run of records that a piece of an index is made for: a file, or a part of a large one."""

    first: int
    stop: int
    # All that some fields of these records depend on. If it is empty, no piece is kept.
    key: str
    size: int

    def with_work(self, *work: object) -> Unit:
        return self._replace(key=self.key and digest(json.dumps([self.key, *work]).encode()))


@runtime_checkable
class HasUnits(Protocol):
    def units(self, fields: Collection[str]) -> list[Unit]:
        """All its records, in order. The cuts are the same whatever the fields."""


# For a source with no files of many samples: the records of a unit, and a guess at their size.
_UNIT_RECORDS, _RECORD_BYTES = 1 << 14, 1 << 10


def units_in(reader: Reader, fields: Collection[str]) -> list[Unit]:
    if isinstance(reader, HasUnits):
        return reader.units(fields)
    info = reader.info
    # What users' code gives may change unseen, so it is not kept.
    whole = "" if info.runs_code else f"{info.arguments} {info.fingerprint} {info.stamp}"
    cuts = [*range(0, info.ids.record_count, _UNIT_RECORDS), info.ids.record_count]
    return [
        Unit(first, stop, whole, _RECORD_BYTES * (stop - first)).with_work(first)
        for first, stop in itertools.pairwise(cuts)
    ]


@runtime_checkable
class HasExamples(Protocol):
    def examples(self) -> Sequence[Mapping[str, Any]]:
        """A few samples that show what its fields look like, if there is any doubt of that."""


def examples_of(reader: Reader) -> Sequence[Mapping[str, Any]]:
    return reader.examples() if isinstance(reader, HasExamples) else ()


@runtime_checkable
class HasLargeSamples(Protocol):
    def read_sizes(self, records: Array) -> Array:
        """The memory that reading each sample takes, in bytes."""


def read_sizes(reader: Reader, records: Array) -> Array:
    if isinstance(reader, HasLargeSamples):
        return reader.read_sizes(records)
    return np.zeros(len(records), np.int64)


@runtime_checkable
class MayRunCode(Protocol):
    def for_job(self, runner: Any) -> Reader:
        """The same opening, with users' code running in another job's processes."""


def for_job(reader: Reader, runner: Any) -> Reader:
    return reader.for_job(runner) if isinstance(reader, MayRunCode) else reader


@runtime_checkable
class HasParts(Protocol):
    def parts(self) -> Sequence[Reader]:
        """The readers whose records, end to end, are this one's."""


def readers_in(reader: Reader) -> Sequence[Reader]:
    return reader.parts() if isinstance(reader, HasParts) else ()


@runtime_checkable
class WritesInPlace(Protocol):
    """For samples that cost as much to copy as to make, and cannot fail."""

    def blanks(self, records: Array) -> dict[str, Blank]: ...

    def read_into(
        self, columns: Mapping[str, Any], rows: Array, records: Array, options: ReadOptions
    ) -> None:
        """Fills these rows of the arrays that stand in the place of `blanks`."""


def seekable_field(reader: Reader) -> str | None:
    """The field that a seek index is for: the source's own first field of encoded images."""
    images = of_type(reader.info.schema, Image)
    return next(
        (name for name in images if reader.info.schema[name].encoding == Encoding.FILE), None
    )


def read_with_marks(reader: Reader, records: Array, options: ReadOptions) -> Samples:
    """The images have their marks from the seek index, if there is one."""
    samples = reader.read(records, options)
    if reader.info.seeks is None or options.first_bytes is not None:
        return samples
    if options.wants(name := seekable_field(reader) or ""):
        files = samples.columns[name]
        assert isinstance(files, Blobs)
        files.marks = reader.info.seeks.marks_for(records, files)
    return samples


def formats_in(reader: Reader) -> list[Reader]:
    """The readers in it that have no parts, each once."""
    found = [each for part in readers_in(reader) for each in formats_in(part)] or [reader]
    return list({id(each): each for each in found}.values())


class SourceFile(NamedTuple):
    path: str
    # What its format learns from the list, such as the columns that its folders give.
    more: Any = None


@dataclass
class FileChoice:
    """The files of the formats in an opening. A command that indexes takes a few at a time."""

    # By each source's arguments.
    listed: dict[bytes, list[SourceFile]] = field(default_factory=dict)
    only: slice = field(default_factory=lambda: slice(None))


class OpenContext(NamedTuple):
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
    # Takes a part with its layout, and the declarations that it inherits.
    open_laid_out: Callable[[pb.Source, list[pb.Declaration]], Reader]
    layout: pb.Layout.ValueType
    is_scanned: bool
    choice: FileChoice

    def open_part(self, source: pb.Source, declared: list[pb.Declaration]) -> Reader:
        source = copy.deepcopy(source)
        source.layout, source.is_scanned = self.layout, self.is_scanned
        return self.open_laid_out(source, declared)

    def part(self, source: pb.Source) -> Reader:
        return self.open_part(source, self.declared)

    def files(self, source: Message) -> list[SourceFile]:
        """Of a format that has one of the LISTERS."""
        choice, written = self.choice, (source, *self.declared)
        key = b"".join(each.SerializeToString(deterministic=True) for each in written)
        if key not in choice.listed:
            choice.listed[key] = LISTERS[type(source)](source, self)
        return choice.listed[key][choice.only]

    def part_as_written(self, source: pb.Source, part: Reader) -> Reader:
        """For choosing samples by their fields, which a later `declare` must not affect."""
        if (reader := self.open_part(source, [])).info.size != part.info.size:
            raise SpecError(
                f"declaring its fields gives {part.name(0)}'s source other samples; call `declare` "
                "before split, filter or balance"
            )
        return reader

    def declared_lists(self) -> dict[str, str]:
        """The kind of each declared list's items, by the list's name."""
        return {each.field: KIND_NAMES[each.kind] for each in self.declared if each.is_list}

    def is_declared(self, name: str, *kinds: pb.Kind.ValueType) -> bool:
        return any(each.field == name and each.kind in kinds for each in self.declared)


_Opener = TypeVar("_Opener", bound=Callable[[Any, OpenContext], Reader])
# By the type of a source's message.
OPENERS: dict[type, Callable[[Any, OpenContext], Reader]] = {}


def opens(message: type) -> Callable[[_Opener], _Opener]:
    """Registers a Reader, or a function that returns one, for a source's message."""

    def register(opener: _Opener) -> _Opener:
        OPENERS[message] = opener
        return opener

    return register


_Lister = TypeVar("_Lister", bound=Callable[[Any, OpenContext], list[SourceFile]])
# For the formats whose files can each be indexed alone.
LISTERS: dict[type, Callable[[Any, OpenContext], list[SourceFile]]] = {}


def lists(message: type) -> Callable[[_Lister], _Lister]:
    def register(lister: _Lister) -> _Lister:
        LISTERS[message] = lister
        return lister

    return register


class NoSamplesError(DataError):
    """It is no fault in one file of several."""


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
    return indices_in_runs(offsets[ids], lengths), lengths


def check_class_names(field: str, names: Collection[str]) -> None:
    if sum(map(len, names)) > limits.CLASS_NAME_BYTES:
        raise SpecError(
            f"the names in the class field {field!r} take over {limits.CLASS_NAME_BYTES} bytes; "
            'declare it as "text"'
        )
