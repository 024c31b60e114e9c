"""The stages that a pipeline is compiled into. A batch runs them in turn, and decides nothing."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from feedline.fields import Array
from feedline.wire import layout
from feedline_server.engine.draft import Draft
from feedline_server.kinds.base import KINDS, Follower, Scope
from feedline_server.kinds.number_files import decoded_rows
from feedline_server.kinds.per_box import PerBoxFollower
from feedline_server.kinds.spatial import spatial_fields
from feedline_server.ops.base import ColumnOp, PlannedOp
from feedline_server.schema import NUMBERS, Field, Schema, Stored
from feedline_server.sources.base import read_with_marks
from feedline_server.storage.storage import as_data_errors
from feedline_server.usercode.forms import Forms
from feedline_server.usercode.policy import Call
from feedline_server.usercode.runner import Outcome, bytes_of

# Where an op stands among the pipeline's, and among those of any op that holds it. It keys draws.
Place = tuple[int, ...]


class Stage(Protocol):
    def run(self, draft: Draft) -> None: ...


@dataclass(frozen=True)
class Read:
    exif: bool = True

    def run(self, draft: Draft) -> None:
        reader, began = draft.reader, time.perf_counter()
        with as_data_errors():
            samples = read_with_marks(reader, draft.records, draft.reading._replace(exif=self.exif))
        draft.timing.decode += samples.code_seconds
        draft.timing.read += 0 if reader.runs_code else time.perf_counter() - began
        draft.columns, draft.failures = samples.columns, samples.failures


@dataclass(frozen=True)
class Adapt:
    """Has each kind convert what a source or a Map gave."""

    fields: tuple[Field, ...]

    def run(self, draft: Draft) -> None:
        for field in self.fields:
            draft.columns[field.name] = adapted(field, draft.columns[field.name], draft.failures)


def adapted(field: Field, column: Stored, failures: dict[int, str]) -> Stored:
    if field.encoding == NUMBERS:
        column = decoded_rows(field, column, failures)
    return KINDS[field.kind].adapt(field, column, failures)


@dataclass(frozen=True)
class Open:
    """Has a kind read the headers of a field that has no place in the picture."""

    field: Field
    schema: Schema

    def run(self, draft: Draft) -> None:
        KINDS[self.field.kind].open(self.field, self.schema, draft)


@dataclass(frozen=True)
class Settle:
    """Decodes a Pending column."""

    field: Field

    def run(self, draft: Draft) -> None:
        name = self.field.name
        draft.columns[name] = draft.columns[name].settled(self.field, draft)


class Attach:
    """Reads the headers of these fields, and from here on has them follow the geometry.

    With `is_fresh` that is a new geometry. Otherwise they must fit the one that other fields have.
    """

    def __init__(self, schema: Schema, names: Sequence[str], exif: bool, is_fresh: bool) -> None:
        self._schema, self._exif, self._is_fresh = schema, exif, is_fresh
        # The first spatial field starts the geometry, which all the others need.
        self.names = [n for n in dict.fromkeys([*spatial_fields(schema), *names]) if n in names]

    def run(self, draft: Draft) -> None:
        began, decoding = time.perf_counter(), draft.timing.decode
        if self._is_fresh or draft.scope is None:
            draft.scope = Scope({}, self._exif, draft.failures)
        scope = draft.scope
        scope.schema, scope.decoders = self._schema, draft.decoders
        reader, records = draft.reader, draft.records  # The draft itself would make a cycle.
        scope.name_of = lambda row: reader.name(int(records[row]))
        for name in self.names:
            field = self._schema[name]
            kind = KINDS[field.kind]
            follower = (kind.follower or PerBoxFollower)(field, draft.columns[name], scope)
            scope.followers[name] = follower
            draft.columns[name] = follower if kind.follows_moves else follower.lay_out()
        if draft.timing.decode == decoding:  # Otherwise it has only waited for the decoders.
            draft.timing.augment += time.perf_counter() - began


@dataclass(frozen=True)
class Plan:
    """Draws a run of ops. It touches no pixel, so they are fused when their fields are rendered."""

    ops: tuple[tuple[PlannedOp[Any], Place], ...]

    def run(self, draft: Draft) -> None:
        began = time.perf_counter()
        assert draft.scope is not None and draft.scope.geometry is not None
        for op, place in self.ops:
            op.apply(draft.scope.geometry, draft.draws.at(*place))
        draft.timing.augment += time.perf_counter() - began


@dataclass(frozen=True)
class ForbidPadding:
    """For a mask whose default fill is its foreground."""

    name: str

    def run(self, draft: Draft) -> None:
        draft.columns[self.name].may_be_padded = False


@dataclass(frozen=True)
class Convert:
    op: ColumnOp[Any]
    place: Place

    def run(self, draft: Draft) -> None:
        began = time.perf_counter()
        self.op.convert(draft, draft.draws.at(*self.place))
        draft.timing.augment += time.perf_counter() - began


@dataclass(frozen=True)
class Render:
    """Makes these fields in memory, for a stage that needs their values."""

    names: tuple[str, ...]

    def run(self, draft: Draft) -> None:
        def allocate(size: int) -> Array:
            draft.footprint.expect(size, len(draft.draws.ids))
            return np.empty(size, np.uint8)

        draft.columns |= layout.unpack(*draft.render(self.names, allocate))
        if scope := draft.scope:
            for name in self.names:
                scope.followers.pop(name, None)


@dataclass(frozen=True)
class CallMap:
    """Gives `names` to a user's function, and takes what it returns in their place."""

    call: Call
    names: tuple[str, ...]
    place: Place
    # What it returns, and the order of all the fields then. Neither is known while it is tried.
    forms: Forms | None = None
    order: tuple[str, ...] = ()

    def run(self, draft: Draft) -> None:
        assert self.forms is not None
        columns = draft.columns | self.forms.collate(self.outcomes(draft), draft.failures).columns
        draft.columns = {name: columns[name] for name in self.order}

    def outcomes(self, draft: Draft) -> list[Outcome]:
        def name_of(number: int) -> str:
            row = rows[number]
            return f"{draft.reader.name(int(draft.records[row]))} (sample {ids[row]})"

        ids = draft.draws.ids
        rows = [row for row in range(len(ids)) if row not in draft.failures]
        items = [{name: draft.columns[name][row] for name in self.names} for row in rows]
        seeds = draft.draws.at(*self.place).words(1)[rows, 0]
        made, seconds = draft.tools.runner.map(self.call, items, seeds, name_of, draft.context)
        draft.timing.augment += seconds
        draft.footprint.note(bytes_of(made), len(made))
        by_row = {**draft.failures, **dict(zip(rows, made, strict=True))}
        return [by_row[row] for row in range(len(ids))]


@dataclass(frozen=True)
class Branch:
    """Replaces the fields that ops move with views of them. It touches no pixel."""

    # For each view: the name that each of those fields has in it, and its stages.
    views: tuple[tuple[Mapping[str, str], Sequence[Stage]], ...]

    def run(self, draft: Draft) -> None:
        shared, made = followers_in(draft), dict[str, Any]()
        for follower in shared.values():
            follower.has_views = True
            follower.lay_out()  # The ops so far may already have failed a sample.
        for names, stages in self.views:
            view = forked(draft)
            for stage in stages:
                stage.run(view)
            made |= {new: view.columns[old] for old, new in names.items()}
        draft.columns = made | {n: each for n, each in draft.columns.items() if n not in shared}


def forked(draft: Draft) -> Draft:
    """A draft of only the fields that ops move, which from here on have a geometry of their own."""
    assert draft.scope is not None
    scope = draft.scope.fork()
    columns = {name: each.fork(scope) for name, each in followers_in(draft).items()}
    return replace(draft, scope=scope, columns=columns)


def followers_in(draft: Draft) -> dict[str, Follower]:
    return {name: each for name, each in draft.columns.items() if isinstance(each, Follower)}
