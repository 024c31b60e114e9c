"""The stages that a pipeline is compiled into. A batch runs them in turn, and decides nothing."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from feedline.fields import Array
from feedline.wire import layout
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState
from feedline_server.ops.base import ColumnOp, PlannedOp
from feedline_server.sources.base import read_with_marks
from feedline_server.storage.blocks import reused
from feedline_server.storage.storage import as_data_errors
from feedline_server.types.base import Field, Schema, Scope, SpatialColumn
from feedline_server.types.json_arrays import adapted
from feedline_server.types.spatial import spatial_fields
from feedline_server.usercode.forms import Forms
from feedline_server.usercode.policy import Call
from feedline_server.usercode.runner import Outcome, bytes_of

# Where an op stands among the pipeline's, and among those of any op that holds it. It keys draws.
Place = tuple[int, ...]


class Stage(Protocol):
    def run(self, batch: BatchState) -> None: ...


@dataclass(frozen=True)
class Read:
    exif: bool = True

    def run(self, batch: BatchState) -> None:
        reader, began = batch.reader, time.perf_counter()
        with as_data_errors():
            samples = read_with_marks(reader, batch.records, batch.options._replace(exif=self.exif))
        batch.timing.decode += samples.code_seconds
        batch.timing.read += 0 if reader.info.runs_code else time.perf_counter() - began
        batch.columns, batch.failures = samples.columns, samples.failures


@dataclass(frozen=True)
class Adapt:
    """Has each type convert what a source or a Map gave."""

    fields: tuple[Field, ...]

    def run(self, batch: BatchState) -> None:
        for field in self.fields:
            batch.columns[field.name] = adapted(field, batch.columns[field.name], batch.failures)


@dataclass(frozen=True)
class Open:
    """Has a type read the headers of a field that has no place in the picture."""

    field: Field
    schema: Schema

    def run(self, batch: BatchState) -> None:
        self.field.type.open(self.field, self.schema, batch)


@dataclass(frozen=True)
class StartGeometry:
    """Adds the columns of `geometry=True`, as they are before any op."""

    def run(self, batch: BatchState) -> None:
        count = len(batch.records)
        batch.columns.setdefault("original_size", np.zeros((count, 2), np.int64))
        batch.columns["transform"] = np.tile(np.eye(3, dtype=np.float32), (count, 1, 1))


class Attach:
    """Reads the headers of these fields, and from here on has them follow the geometry.

    With `is_fresh` that is a new geometry. Otherwise they must fit the one that other fields have.
    """

    def __init__(self, schema: Schema, names: Sequence[str], exif: bool, is_fresh: bool) -> None:
        self._schema, self._exif, self._is_fresh = schema, exif, is_fresh
        # The first spatial field starts the geometry, which all the others need.
        self.names = [n for n in dict.fromkeys([*spatial_fields(schema), *names]) if n in names]

    def run(self, batch: BatchState) -> None:
        began, decoding = time.perf_counter(), batch.timing.decode
        if self._is_fresh or batch.scope is None:
            batch.scope = Scope({}, self._exif, batch.failures)
        scope = batch.scope
        scope.schema, scope.decoders = self._schema, batch.decoders
        reader, records = batch.reader, batch.records  # The batch itself would make a cycle.
        scope.name_of = lambda row: reader.name(int(records[row]))
        for name in self.names:
            field = self._schema[name]
            batch.columns[name] = column = field.type.attach(field, batch.columns[name], scope)
            if isinstance(column, SpatialColumn):
                scope.columns[name] = column
        if batch.timing.decode == decoding:  # Otherwise it has only waited for the decoders.
            batch.timing.augment += time.perf_counter() - began


@dataclass
class PlanScene:
    """A batch as a planned op may see it."""

    batch: BatchState

    @property
    def columns(self) -> dict[str, Any]:
        return self.batch.columns

    def make_mosaic(self, op: Any, draws: Draws) -> None:
        raise TypeError("a Mosaic needs a stage of its own")


@dataclass(frozen=True)
class Plan:
    """Draws a run of ops. It touches no pixel, so they are fused when their fields are rendered."""

    ops: tuple[tuple[PlannedOp[Any], Place], ...]

    def run(self, batch: BatchState) -> None:
        began = time.perf_counter()
        assert batch.scope is not None and batch.scope.geometry is not None
        for op, place in self.ops:
            op.apply(batch.scope.geometry, batch.draws.at(*place), PlanScene(batch))
        batch.timing.augment += time.perf_counter() - began


@dataclass(frozen=True)
class Retype:
    """Tells a lazy column what trying some samples has shown of its type."""

    field: Field

    def run(self, batch: BatchState) -> None:
        column = batch.columns[self.field.name]
        column.field = replace(column.field, type=self.field.type)


@dataclass(frozen=True)
class Convert:
    op: ColumnOp[Any]
    place: Place

    def run(self, batch: BatchState) -> None:
        began = time.perf_counter()
        self.op.convert(batch, batch.draws.at(*self.place))
        batch.timing.augment += time.perf_counter() - began


@dataclass(frozen=True)
class Render:
    """Makes these fields in memory, for a stage that needs their values."""

    names: tuple[str, ...]

    def run(self, batch: BatchState) -> None:
        def allocate(size: int) -> Array:
            batch.footprint.expect(
                size, len(batch.records if batch.counts is None else batch.counts)
            )
            return reused(size, np.uint8)

        batch.columns |= layout.unpack(*batch.render(self.names, allocate))
        if scope := batch.scope:
            for name in self.names:
                scope.columns.pop(name, None)


@dataclass(frozen=True)
class CallMap:
    """Gives `names` to a user's function, and takes what it returns in their place."""

    call: Call
    names: tuple[str, ...]
    place: Place
    # What it returns, and the order of all the fields then. Neither is known while it is tried.
    forms: Forms | None = None
    order: tuple[str, ...] = ()

    def run(self, batch: BatchState) -> None:
        assert self.forms is not None
        columns = batch.columns | self.forms.collate(self.outcomes(batch), batch.failures).columns
        batch.columns = {name: columns[name] for name in self.order}

    def outcomes(self, batch: BatchState) -> list[Outcome]:
        def name_of(number: int) -> str:
            return f"{batch.name_of(rows[number])} (sample {ids[rows[number]]})"

        ids = batch.draws.ids
        rows = [row for row in range(len(ids)) if row not in batch.failures]
        items = [{name: batch.columns[name][row] for name in self.names} for row in rows]
        seeds = batch.draws.at(*self.place).words(1)[rows, 0]
        made, seconds = batch.tools.runner.map(self.call, items, seeds, name_of, batch.context)
        batch.timing.augment += seconds
        batch.footprint.note(bytes_of(made), len(made))
        by_row = {**batch.failures, **dict(zip(rows, made, strict=True))}
        return [by_row[row] for row in range(len(ids))]


@dataclass(frozen=True)
class Branch:
    """Replaces the fields that ops move with views of them. It touches no pixel."""

    # For each view: the name that each of those fields has in it, and its stages.
    views: tuple[tuple[Mapping[str, str], Sequence[Stage]], ...]

    def run(self, batch: BatchState) -> None:
        shared, made = spatial_columns(batch), dict[str, Any]()
        for column in shared.values():
            column.has_views = True
            column.lay_out()  # The ops so far may already have failed a sample.
        for names, stages in self.views:
            view = forked(batch)
            for stage in stages:
                stage.run(view)
            made |= {new: view.columns[old] for old, new in names.items()}
        batch.columns = made | {n: each for n, each in batch.columns.items() if n not in shared}


def forked(batch: BatchState) -> BatchState:
    """A batch of only the fields that ops move, which from here on have a geometry of their own."""
    assert batch.scope is not None
    scope = batch.scope.fork()
    columns = {name: each.fork(scope) for name, each in spatial_columns(batch).items()}
    return replace(batch, scope=scope, columns=columns)


def spatial_columns(batch: BatchState) -> dict[str, SpatialColumn]:
    return {name: each for name, each in batch.columns.items() if isinstance(each, SpatialColumn)}
