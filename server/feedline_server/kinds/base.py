"""What every kind offers."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import DTypeLike

from feedline.errors import DataError, printable
from feedline.fields import Array, Column, Csr, Ragged
from feedline.v1.worker_pb2 import Timing
from feedline.wire.layout import Blank
from feedline_server.kernels.backend import Backend, RunTasks
from feedline_server.plan.geometry import GeometryPlan, Move
from feedline_server.schema import Field, Schema, Stored
from feedline_server.storage.blobs import Blobs
from feedline_server.system.context import Context
from feedline_server.system.refusing import refuse

KINDS: dict[str, Kind] = {}


class MisfitError(Exception):
    """A field cannot be of a kind. The message says what that kind takes."""


class Kind:
    """Defining a subclass registers it under its `name`."""

    name: ClassVar[str]
    # Whether its samples have a width and a height.
    is_spatial: ClassVar[bool] = False
    # Whether a sample takes far longer to make than to copy.
    is_costly: ClassVar[bool] = False
    # Whether its length varies by its nature, whatever the samples tried at the start have.
    varies: ClassVar[bool] = False
    # Whether it has one entry for each box: "always", "if it fits", or "" for never.
    of_boxes: ClassVar[str] = ""
    # Whether it can come as a .npy file or a JSON list, as it does from a tar.
    takes_number_files: ClassVar[bool] = False
    # What takes its column through the moves. None if they leave it alone.
    follower: ClassVar[type[Follower] | None] = None
    # Whether its follower has work to do after the ops, and not only when the headers are read.
    follows_moves: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KINDS[cls.name] = cls()

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        """Returns the field as it is delivered if no op changes it, or raises MisfitError."""
        return field

    def outline(self, data: bytes, exif: bool) -> Array | None:
        """The shape and type that a file decodes to. None if this kind is not decoded."""
        return None

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        """Converts a batch's column from what its source holds. It may add failures."""
        return collated(field, column)

    def outlasts_a_map(self, field: Field) -> bool:
        """Whether what a Map gives under a declared field's name may keep that field's kind."""
        return True

    def companions(self, field: Field, schema: Schema) -> list[Field]:
        """If it has an `open`: the field as that leaves it, and the fields that it adds."""
        return []

    def open(self, field: Field, schema: Schema, batch: Columns) -> None:
        """Reads the headers of a batch's column, which it may replace with a Pending one."""

    def default_fill(self, dtype: np.dtype[Any]) -> float:
        return 0


class Decoders(Protocol):
    """The job's own processes, for decoders that may crash or hang."""

    def call(
        self, function: Callable[..., Any], name: str, arguments: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, dict[str, Array]]:
        """Calls it for each of these rows of the field `name`. One that fails has no result."""

    def expect(self, size: int) -> None:
        """The batch is about to hold this many bytes. It may be begun again in slices."""


class Columns(Protocol):
    """What a kind or a ColumnOp sees of a batch."""

    columns: dict[str, Any]
    failures: dict[int, str]
    context: Context
    timing: Timing

    @property
    def decoders(self) -> Decoders: ...


class Pending:
    """A column that has no place in the picture, and is decoded only when its values are needed."""

    def settled(self, field: Field, batch: Columns) -> Column:
        """`field` is as the ops so far have left it."""
        raise NotImplementedError


@dataclass
class Scope:
    """The fields of one batch that get one geometry."""

    schema: Schema
    exif: bool
    failures: dict[int, str]
    # The first spatial field starts it.
    geometry: GeometryPlan | None = None
    decoders: Decoders | None = None
    # Weak, since a cycle would keep a batch's files in memory until the next collection.
    followers: MutableMapping[str, Follower] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )
    # A row's file or record, for messages.
    name_of: Callable[[int], str] = str

    def refuse(self, row: int, topic: str, text: str) -> None:
        """For what one sample shows to be wrong with the whole field, so that no skip can help."""
        if row not in self.failures:
            refuse(DataError(f"{printable(self.name_of(row))}: {text}"), topic)

    def fork(self) -> Scope:
        """For a view. It has the moves so far, and no followers yet."""
        assert self.geometry is not None
        return replace(self, geometry=self.geometry.fork(), followers=weakref.WeakValueDictionary())


@dataclass(frozen=True)
class Renderer:
    backend: Backend
    run: RunTasks
    timing: Timing


class Follower:
    """One field of one batch. It follows the moves that are planned after it was made."""

    # The follower that it is a view of, if any.
    trunk: Follower | None = None
    has_views = False

    def __init__(self, field: Field, column: Stored, scope: Scope) -> None:
        assert scope.geometry is not None
        self.field, self.column, self.scope, self.geometry = field, column, scope, scope.geometry
        self._first_move = len(self.geometry.moves)

    @property
    def moves(self) -> list[Move]:
        later = self.geometry.moves[self._first_move :]
        return [move for move in later if self.field.name in move.origin.fields]

    def field_after(self) -> Field:
        """Its field after the moves so far. It raises SpecError if it cannot follow them."""
        return replace(self.field, encoding="")

    def lay_out(self) -> Column | Blank:
        """Returns its column, or blanks of the right shapes for `render` to fill."""
        raise NotImplementedError

    @property
    def is_in_doubt(self) -> bool:
        """Whether its moves are wrong for some values. If so, some samples are tried first."""
        return False

    def verify(self) -> None:
        """Refuses what making it would refuse, at less cost."""
        self.lay_out()

    def render(self, out: Any, renderer: Renderer) -> None:
        """Fills what `lay_out` left blank, which now lies in a batch's buffer."""

    def fork(self, scope: Scope) -> Follower:
        """A view of it, which follows the moves of a forked scope from here on."""
        assert scope.geometry is not None
        scope.followers[self.field.name] = view = copy.copy(self)
        view.trunk, view.scope, view.geometry = self, scope, scope.geometry
        view.has_views = False
        return view

    def render_views(self, views: Sequence[tuple[Any, Any]], renderer: Renderer) -> None:
        """Renders its forks, each into its `out`. A kind that decodes does so once for them all."""
        for view, out in views:
            view.render(out, renderer)


def is_costly(schema: Schema) -> bool:
    return any(KINDS[field.kind].is_costly for field in schema.values())


def is_moved(field: Field) -> bool:
    """Whether a crop, a resize or a flip changes it."""
    kind = KINDS[field.kind]
    return field.follows is not None or (kind.follower is not None and kind.follows_moves)


def has_a_place(field: Field) -> bool:
    """Whether its values depend on the picture's size, as those of a per-box field do not."""
    kind = KINDS[field.kind]
    return kind.follower is not None and kind.follows_moves and kind.of_boxes != "always"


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
    field: Field, column: Stored, failures: dict[int, str], convert: Callable[[Array], Array]
) -> Ragged:
    """Converts each sample. One for which `convert` raises ValueError fails, and is left empty."""
    rows, empty = [], np.empty(np.maximum(field.shape, 0), field.dtype)
    for row, values in enumerate(rows_of(column)):
        try:
            rows.append(convert(values) if values.size else empty)
        except ValueError as error:
            failures.setdefault(row, f"its {field.name} {error}")
            rows.append(empty)
    return ragged_of(rows, field.dtype, len(field.shape))


def holds_bytes(field: Field | Array) -> bool:
    """Text and files are both lists of uint8."""
    return field.dtype == np.uint8 and len(field.shape) == 1
