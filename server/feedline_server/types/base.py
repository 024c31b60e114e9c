"""A field is a name and a type. A type has only its own parameters, and converts its columns."""

from __future__ import annotations

import copy
import dataclasses
import enum
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from feedline.errors import DataError, printable
from feedline.fields import Array, Column, Csr, Ragged, offsets_of
from feedline.v1.worker_pb2 import Lookup, Timing
from feedline.wire.layout import Blank, Listed
from feedline_server.kernels.backend import Backend, RunTasks
from feedline_server.storage.blobs import Blobs
from feedline_server.system.context import Context
from feedline_server.system.refusing import refuse
from feedline_server.transforms.base import Geometric, Transform
from feedline_server.transforms.plan import TransformPlan

# A column as a source holds it: as it is delivered, or as one file or one array for each row.
Stored: TypeAlias = Column | Sequence[bytes] | Sequence[Array]
_Type = TypeVar("_Type", bound="FieldType")
# By the name that users declare.
TYPES: dict[str, type[FieldType]] = {}


class Encoding(enum.IntEnum):
    """How a source holds a column that its type has yet to convert."""

    NONE = 0
    FILE = enum.auto()  # The bytes of a PNG, a JPEG or the like.
    NAMES = enum.auto()  # Classes as text.
    NUMBERS = enum.auto()  # The bytes of a .npy file, or of a JSON list.
    SHARES = enum.auto()  # Boxes in shares of the image's sides.
    ANNOTATED = enum.auto()  # Boxes as an annotation file states them.
    MIXED = enum.auto()  # Boxes from several sources, each in its own way.


@dataclass(frozen=True)
class Field:
    name: str
    type: FieldType
    dtype: np.dtype[Any]
    # The shape of one sample, with -1 where it varies.
    shape: tuple[int, ...] = ()
    # What it is padded with. None leaves that to its type.
    fill: float | None = None
    encoding: Encoding = Encoding.NONE
    # Whether its type was stated, and not inferred. Then it keeps that type through a Map.
    is_declared: bool = False

    @property
    def is_ragged(self) -> bool:
        return -1 in self.shape

    @property
    def follows(self) -> str | None:
        return self.type.follows if isinstance(self.type, BoxAligned) else None

    @property
    def is_moved(self) -> bool:
        """Whether a crop, a resize or a flip may change it."""
        return self.type.has_place or self.follows is not None

    @property
    def item(self) -> Field:
        """One item of a list. Any other field is its own item."""
        return replace(self, type=self.type.item) if isinstance(self.type, List) else self

    def type_as(self, cls: Callable[..., _Type]) -> _Type:
        """Its type, where that is known to be of this class."""
        assert isinstance(self.type, cast(type, cls)), self
        return cast(_Type, self.type)

    def with_type(self, **parameters: Any) -> Field:
        return replace(self, type=replace(self.type, **parameters))

    def __str__(self) -> str:
        form = "files" if self.encoding == Encoding.FILE else f"{self.dtype} of shape {self.shape}"
        parts = ["text"] if self.type.kind == "text" else [self.type.kind, form]
        return f"{self.name!r} ({', '.join(filter(None, parts))})"


# A sample's fields by name, in the order in which they are delivered.
Schema: TypeAlias = dict[str, Field]


class Declared(NamedTuple):
    """What `declare` or `Map(kinds=)` says of a field."""

    kind: str
    classes: tuple[str, ...] = ()
    flip_pairs: tuple[tuple[int, int], ...] | None = ()
    follows: str = ""
    ignore: float | None = None
    channels: int | None = None
    # Whether it only carries a field's type over a Map, which may have made it something else.
    is_carried: bool = False


class MisfitError(Exception):
    """A field cannot be of a type. The message says what that type takes."""


@dataclass(frozen=True)
class FieldType:
    """Defining a subclass registers it under its `name`."""

    name: ClassVar[str]
    # Whether its values depend on the picture's size and position.
    has_place: ClassVar[bool] = False
    # Whether a sample takes far longer to make than to copy.
    is_costly: ClassVar[bool] = False
    # Whether its length varies by its nature, whatever the samples tried at the start have.
    varies: ClassVar[bool] = False
    # Whether it can come as a .npy file or a JSON list, as it does from a tar.
    takes_number_files: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TYPES[cls.name] = cls

    @classmethod
    def from_declaration(cls, declared: Declared, stored: Field) -> FieldType:
        return cls()

    @property
    def kind(self) -> str:
        """As users spell it."""
        return self.name

    @property
    def python_form(self) -> str:
        """How a sample's bytes are decoded for users' code: "json", or the name of a codec."""
        return ""

    def declaration(self, field: Field) -> Declared:
        """The one that gives this type again."""
        return Declared(self.kind, follows=field.follows or "")

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        """Returns the field as it is delivered if no op changes it, or raises MisfitError.

        `probes` have the shapes and types of a few samples, but not their values.
        """
        return field

    def outline(self, data: bytes, exif: bool) -> Array | None:
        """The shape and type that a file decodes to. None if that is not looked at."""
        return None

    def outlasts_a_map(self, field: Field) -> bool:
        """Whether what a Map gives under a declared field's name may keep that field's type."""
        return True

    def default_fill(self, dtype: np.dtype[Any]) -> float:
        return 0

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        """Converts a batch's column from what its source holds. It may add failures."""
        return collated(field, column)

    def companions(self, field: Field, schema: Schema, is_item: bool) -> list[Field]:
        """If it has an `open`: the field as that leaves it, and the fields that it adds."""
        return []

    def open(self, field: Field, schema: Schema, batch: BatchView) -> None:
        """Reads the headers of a column that has no place in the picture, and makes it lazy."""

    def attach(self, field: Field, column: Stored, scope: Scope) -> SpatialColumn | Stored:
        """For a batch that has pictures: the column that follows their transforms from now on."""
        return column


@dataclass(frozen=True, kw_only=True)
class BoxAligned(FieldType):
    """It can have one entry for each box, which is then dropped with that box."""

    # Whether it looks for its boxes unasked: "always", or only "if it fits".
    finds_boxes: ClassVar[str] = ""
    # The field of those boxes. Empty while that is being chosen.
    follows: str | None = None


@dataclass(frozen=True)
class Untyped(FieldType):
    """As a source stores it. A declaration, or else its name and shape, will give it a type."""

    name = ""
    # What its numbers count in, where the source says, such as a unit of time.
    unit: str = ""
    # Whether its bytes are a whole file, which as text may begin with a byte-order mark.
    is_file: bool = False
    # Whether the files' names say that they are images.
    holds_images: bool = False


@dataclass(frozen=True)
class Plain(FieldType):
    """Anything that no op looks into."""

    name = "plain"
    is_file: bool = False

    @classmethod
    def from_declaration(cls, declared: Declared, stored: Field) -> Plain:
        return cls(is_file(stored))


@dataclass(frozen=True, kw_only=True)
class Ambiguous(Plain):
    """It is not declared, and looks as if it belongs to the picture. No op may leave it behind."""

    looks_like: str


@dataclass(frozen=True)
class Sparse(Plain):
    """Rows of a Csr."""

    # The stored index of its first column, if the user has not stated that.
    guessed_first_index: int | None = None


@dataclass(frozen=True)
class List(FieldType):
    """Any number of items for each sample. The rest of its Field describes one item."""

    item: FieldType
    # Whether each sample's items are stored as one JSON array.
    is_json: bool = False
    # The first of the lists whose items it shares a geometry with, one by one.
    leader: str = ""

    @property
    def kind(self) -> str:
        return f"list[{self.item.kind}]"

    @property
    def python_form(self) -> str:
        return self.item.python_form

    def declaration(self, field: Field) -> Declared:
        return self.item.declaration(field.item)._replace(kind=self.kind)


class Decoders(Protocol):
    """The job's own processes, for decoders that may crash or hang."""

    def call(
        self, function: Callable[..., Any], name: str, arguments: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, dict[str, Array]]:
        """Calls it for each of these rows of the field `name`. One that fails has no result."""

    def expect(self, size: int) -> None:
        """The batch is about to hold this many bytes. It may be begun again in slices."""


class BatchView(Protocol):
    """What a type or an op sees of a batch."""

    columns: dict[str, Any]
    failures: dict[int, str]
    context: Context
    timing: Timing

    @property
    def decoders(self) -> Decoders: ...

    def name_of(self, row: int) -> str:
        """Its file or record, for messages."""


@dataclass(frozen=True)
class Renderer:
    backend: Backend
    run: RunTasks
    timing: Timing


class LazyColumn:
    """A column that is decoded only when its values are needed, and only as far as they are."""

    # The column that it is a view of, if any. That one renders all its views at once.
    trunk: LazyColumn | None = None

    def lay_out(self) -> Column | Listed | Blank:
        """Returns its column, or blanks of the right shapes for `render` to fill."""
        raise NotImplementedError

    def render(self, out: Any, renderer: Renderer) -> None:
        """Fills what `lay_out` left blank, which now lies in a batch's buffer."""

    def render_views(self, views: Sequence[tuple[Any, Any]], renderer: Renderer) -> None:
        """Renders its views, each into its `out`. One that decodes does so once for them all."""
        for view, out in views:
            view.render(out, renderer)


@dataclass
class Scope:
    """The fields of one batch that get one geometry."""

    schema: Schema
    exif: bool
    failures: dict[int, str]
    # The first field of pixels starts it.
    geometry: TransformPlan | None = None
    decoders: Decoders | None = None
    # Weak, since a cycle would keep a batch's files in memory until the next collection.
    columns: MutableMapping[str, SpatialColumn] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )
    # A row's file or record, for messages.
    name_of: Callable[[int], str] = str

    def refuse(self, row: int, topic: str, text: str) -> None:
        """For what one sample shows to be wrong with the whole field, so that no skip can help."""
        if row not in self.failures:
            refuse(DataError(f"{printable(self.name_of(row))}: {text}"), topic)

    def fork(self) -> Scope:
        """For a view. It has the transforms so far, and no columns yet."""
        assert self.geometry is not None
        return replace(self, geometry=self.geometry.fork(), columns=weakref.WeakValueDictionary())


# Gives a field's column for each of these ids in turn, and leaves out those that fail.
TryIds: TypeAlias = Callable[[Array], Iterable[Any]]


class SpatialColumn(LazyColumn):
    """It follows the transforms that are planned after it was made."""

    trunk: SpatialColumn | None = None
    has_views = False

    def __init__(self, field: Field, column: Stored, scope: Scope) -> None:
        assert scope.geometry is not None
        self.field, self.column, self.scope, self.geometry = field, column, scope, scope.geometry
        self._first_transform = len(self.geometry.transforms)

    @property
    def transforms(self) -> list[Transform]:
        later = self.geometry.transforms[self._first_transform :]
        return [transform for transform in later if self.field.name in transform.origin.fields]

    def field_after(self) -> Field:
        """Its field after the transforms so far. It raises SpecError if it cannot follow them."""
        return replace(self.field, encoding=Encoding.NONE)

    def verified(self, field: Field, try_ids: TryIds, size: int) -> Field:
        """Tries a few samples if the transforms may not suit their values, to refuse them early.

        It returns the field with anything that this has shown.
        """
        return field

    def lookup(self) -> Lookup | None:
        """The table with which a trainer can normalize it, if there is one."""
        return None

    def fork(self, scope: Scope) -> SpatialColumn:
        """A view of it, which follows the transforms of a forked scope from here on."""
        assert scope.geometry is not None
        scope.columns[self.field.name] = view = copy.copy(self)
        view.trunk, view.scope, view.geometry = self, scope, scope.geometry
        view.has_views = False
        return view


def geometric_among(transforms: Sequence[Transform]) -> list[Geometric]:
    return [each for each in transforms if isinstance(each, Geometric)]


def schema_of(fields: Iterable[Field]) -> Schema:
    return {field.name: field for field in fields}


def field_of(
    name: str,
    dtype: DTypeLike,
    shape: Sequence[int] = (),
    type: FieldType | None = None,
    **more: Any,
) -> Field:
    return Field(name, type or Untyped(), np.dtype(dtype), tuple(shape), **more)


def file_field(name: str, type: FieldType | None = None, **more: Any) -> Field:
    return field_of(name, np.uint8, (-1,), type, encoding=Encoding.FILE, **more)


def of_type(schema: Schema, *types: type[FieldType]) -> list[str]:
    return [name for name, field in schema.items() if isinstance(field.type, types)]


def lists_by_leader(schema: Schema) -> list[list[str]]:
    """The names of the lists that go together, with each group's leader first."""
    groups: dict[str, list[str]] = {}
    for name in of_type(schema, List):
        groups.setdefault(schema[name].type_as(List).leader, []).append(name)
    return [sorted(names, key=leader.__ne__) for leader, names in groups.items()]


def items_of(schema: Schema) -> Schema:
    """With each list's item in its place."""
    return {name: field.item for name, field in schema.items()}


def is_costly(schema: Schema) -> bool:
    return any(field.item.type.is_costly for field in schema.values())


def is_file(field: Field) -> bool:
    return bool(getattr(field.type, "is_file", False))


def listed(schema: Schema) -> str:
    return ", ".join(map(str, schema.values())) or "no fields"


def holds_bytes(field: Field | Array) -> bool:
    """Text and files are both lists of uint8."""
    return field.dtype == np.uint8 and len(field.shape) == 1


def probe_ids(size: int, count: int = 16) -> Array:
    """The samples that are tried at the start. They are fixed, so every worker learns the same."""
    return np.unique(np.linspace(0, size - 1, count).astype(np.int64))


def collated(field: Field, column: Stored) -> Column:
    """The column in one piece, whether it came so or a row at a time."""
    if isinstance(column, np.ndarray | Ragged | Csr):
        return column
    if isinstance(column, Blobs):
        return Ragged(column.joined(), column.sizes[:, None])
    rows: Any = column
    if field.is_ragged:
        return ragged_of(rows, field.dtype, len(field.shape))
    return np.array(rows, field.dtype).reshape(len(rows), *field.shape)


def as_ragged(column: Array | Ragged) -> Ragged:
    """A list that happens to have one length in every sample may be dense."""
    if isinstance(column, Ragged):
        return column
    return Ragged(
        column.reshape(-1), np.tile(np.array(column.shape[1:], np.int64), (len(column), 1))
    )


def ragged_of(arrays: Sequence[Array], dtype: DTypeLike, ndim: int) -> Ragged:
    """There may be no arrays, hence `dtype` and `ndim`."""
    shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), ndim)
    flat = [np.empty(0, dtype), *(array.ravel() for array in arrays)]
    return Ragged(np.concatenate(flat, dtype=dtype, casting="unsafe"), shapes)


def rows_of(column: Stored) -> list[Array]:
    """An array for each sample. A file is an array of its bytes."""
    rows: Any = column
    return [np.frombuffer(r, np.uint8) if isinstance(r, bytes) else np.asarray(r) for r in rows]


def converted_rows(
    field: Field,
    column: Stored,
    failures: dict[int, str],
    convert: Callable[[Array], Array],
    converts_empty: bool = False,
) -> Ragged:
    """Converts each sample. One for which `convert` raises ValueError fails, and is left empty."""
    rows, empty = [], np.empty(np.maximum(field.shape, 0), field.dtype)
    for row, values in enumerate(rows_of(column)):
        try:
            rows.append(convert(values) if values.size or converts_empty else empty)
        except ValueError as error:
            failures.setdefault(row, f"its {field.name} {error}")
            rows.append(empty)
    return ragged_of(rows, field.dtype, len(field.shape))


def failures_of_owners(failures: Mapping[int, str], counts: Array) -> dict[int, str]:
    """From the failures of a list's items to those of their samples, each with its first reason."""
    offsets, found = offsets_of(counts), dict[int, str]()
    for item, reason in sorted(failures.items()):
        row = int(np.searchsorted(offsets, item, "right")) - 1
        found.setdefault(row, type(reason)(f"in item {item - offsets[row]}, {reason}"))
    return found


def for_items(
    column: Any, failures: dict[int, str], convert: Callable[[Any, dict[int, str]], Any]
) -> Any:
    """Converts a column, or the items of a list. `convert` may add to the failures it is given."""
    if not isinstance(column, Listed):
        return convert(column, failures)
    items = convert(column.items, of_items := dict[int, str]())
    failures |= failures_of_owners(of_items, column.counts) | failures
    return Listed(items, column.counts)
