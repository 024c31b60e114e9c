"""Compiles a pipeline into stages. Whatever is wrong with it fails here, before any batch.

Each stage is run on a batch of no samples as it is added. That gives the schema after it from the
same code that will make the batches, so the two cannot disagree.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from feedline._parts import declarations_of
from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Lookup, Timing
from feedline_server.engine.draft import Draft, Tools
from feedline_server.engine.map_fields import MapTrial, declared_by, fields_to_render, schema_after
from feedline_server.engine.slices import Footprint, in_slices
from feedline_server.engine.source_fields import source_schema
from feedline_server.engine.stages import (
    Adapt,
    Attach,
    Branch,
    CallMap,
    Convert,
    ForbidPadding,
    Open,
    Place,
    Plan,
    Read,
    Render,
    Settle,
    Stage,
    followers_in,
    forked,
)
from feedline_server.engine.timelines import timeline_checks
from feedline_server.engine.views import for_view, names_in_views, renamed
from feedline_server.kinds.base import KINDS, Pending, has_a_place, is_moved
from feedline_server.kinds.mask import MaskFollower, are_binary, fills_with_255
from feedline_server.kinds.spatial import RgbFollower, spatial_fields
from feedline_server.kinds.typing import declared_in
from feedline_server.ops.base import ColumnOp, Objections, PlannedOp, op_of, type_of
from feedline_server.plan.draws import Draws
from feedline_server.schema import (
    FILE,
    MIXED,
    RGB_KINDS,
    SHARES,
    SPARSE,
    Schema,
    listed,
    of_kind,
    probe_ids,
    schema_of,
)
from feedline_server.sources.base import Reader, Reading
from feedline_server.storage.digest import digest
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.context import Context
from feedline_server.system.refusing import refuse
from feedline_server.usercode.forms import Forms, call_of, try_samples


@dataclass(frozen=True)
class Program:
    """All that is the same for every batch. It holds nothing of a job or of a backend."""

    # The first of them read the samples and their headers.
    stages: tuple[Stage, ...]
    reading_stages: int
    source_schema: Schema
    schema: Schema
    classes: Sequence[str]
    # The same, as far as each label is its name's place. Labels may count from above 0.
    label_names: Sequence[str]
    vocabulary: Sequence[str]
    # Of the files that the ops have read, if any.
    ops_digest: str
    warnings: tuple[str, ...]
    runs_code: bool
    # Whether the images that are decoded from files come out alike in every epoch.
    is_fixed: bool
    # For each field that a trainer can normalize by itself.
    lookups: Mapping[str, Lookup]


def compile_pipeline(
    pipeline: pb.Pipeline, reader: Reader, tools: Tools, context: Context
) -> Program:
    if of_kind(reader.schema, *RGB_KINDS):
        tools.backend.prepare()
    stored = source_schema(
        _as_ops_imply(pipeline, reader), reader, context, not pipeline.ignore_exif
    )
    compiler = _reading(stored, reader, tools, context, not pipeline.ignore_exif)
    reading_stages = len(compiler.stages)
    compiler.add_ops([(op, (place,)) for place, op in enumerate(pipeline.ops)])
    compiler.settle(compiler.schema)
    compiler.verify(compiler.schema)
    for topic, fault in compiler.objections.items():
        refuse(fault, topic)
    fields = [*stored.values(), *compiler.schema.values()]
    classes = next((field.classes for field in fields if field.classes), reader.classes)
    return Program(
        tuple(compiler.stages),
        reading_stages,
        stored,
        compiler.schema,
        classes,
        max(classes, reader.classes_of("classes"), key=len),
        compiler.vocabulary or reader.vocabulary,
        digest(*compiler.digests) if any(compiler.digests) else "",
        tuple(reader.warnings),
        reader.runs_code or any(isinstance(stage, CallMap) for stage in compiler.stages),
        compiler.is_fixed,
        compiler.lookups(),
    )


def _as_ops_imply(pipeline: pb.Pipeline, reader: Reader) -> pb.Source:
    """Undeclared files of sound and video are delivered as bytes, unless an op needs them."""
    source = copy.deepcopy(pipeline.source)
    declared = declared_in(declarations_of(source))
    known = {each.kind for each in declared.values()} | {f.kind for f in reader.schema.values()}
    first = list(itertools.takewhile(lambda op: not op.HasField("map"), pipeline.ops))
    for op in *first, *(inner for each in first for view in each.views.views for inner in view.ops):
        kind = "" if op.HasField("views") else type_of(op).implied_kind
        if kind and kind in reader.schema.keys() - declared.keys() - known:
            source.declared.add(field=kind, kind=f"KIND_{kind.upper()}")
            known.add(kind)
    return source


def compile_fields(
    source: pb.Source, names: Sequence[str], reader: Reader, tools: Tools, context: Context
) -> tuple[list[Stage], Schema]:
    """The stages that make only these fields of a source, and the fields that they must read."""
    schema = source_schema(source, reader, context)
    # A stack of masks may have no size but its image's.
    frame = spatial_fields(schema)[:1] if set(of_kind(schema, "instance-masks")) & {*names} else []
    stored = {name: field for name, field in schema.items() if name in (*names, *frame)}
    compiler = _reading(stored, reader, tools, context, True)
    compiler.render([name for name in stored if name in names])
    return compiler.stages, stored


def _reading(
    stored: Schema, reader: Reader, tools: Tools, context: Context, exif: bool
) -> _Compiler:
    """A compiler that has the stages which read these fields."""

    def draft_of(ids: Array) -> Draft:
        records, reading = reader.records_at(ids, 0), Reading(context=context)
        return Draft(
            reader, records, tools, context, footprint, Draws(0, 0, ids), reading, Timing()
        )

    footprint = Footprint()
    compiler = _Compiler(draft_of, draft_of(np.empty(0, np.int64)), exif, {})
    compiler.add(Read(exif))
    compiler.take(stored, list(stored))
    return compiler


class _Compiler:
    def __init__(
        self, draft_of: Callable[[Array], Draft], trial: Draft, exif: bool, objections: Objections
    ) -> None:
        self._draft_of, self._trial, self._exif = draft_of, trial, exif
        self.stages: list[Stage] = []
        self.schema: Schema = {}
        self.objections = objections
        self.is_fixed = True
        self.vocabulary: Sequence[str] = ()
        self.digests: list[bytes] = []
        # The images that are still files.
        self._encoded: set[str] = set()

    def add(self, stage: Stage) -> None:
        stage.run(self._trial)
        last = self.stages[-1] if self.stages else None
        if isinstance(stage, Plan) and isinstance(last, Plan):
            self.stages[-1] = Plan(last.ops + stage.ops)
        else:
            self.stages.append(stage)

    def take(self, schema: Schema, new: Sequence[str], keeps_geometry: bool = False) -> None:
        """Takes over the `new` fields from a source or a Map, and has all that can follow do so."""
        self.add(Adapt(tuple(schema[name] for name in new)))
        schema = self._open(schema, new)
        self._encoded |= {n for n in of_kind(schema, "image") if schema[n].encoding == FILE}
        following = followers_in(self._trial)
        names = [
            name
            for name, field in schema.items()
            if name not in following
            if is_moved(field) or (name in new and KINDS[field.kind].follower)
        ]
        if spatial_fields(schema):
            self.add(Attach(schema, names, self._exif, not keeps_geometry))
        elif stranded := [name for name in schema if schema[name].encoding in (SHARES, MIXED)]:
            raise SpecError(f"{stranded[0]!r} needs the size of an image, among {listed(schema)}")
        self.schema = {
            name: field if field.encoding == SPARSE else replace(field, encoding="")
            for name, field in schema.items()
        }
        self._update_schema(list(followers_in(self._trial)))

    def _open(self, schema: Schema, names: Sequence[str]) -> Schema:
        """Gives the schema with the fields that opening these adds, each after its own."""
        stored, opened = schema, []
        for name in names:
            if made := schema_of(KINDS[schema[name].kind].companions(schema[name], schema)):
                opened.append(made[name])
                order = list(schema)
                order[order.index(name) + 1 : 0] = [each for each in made if each not in schema]
                schema = {each: made.get(each) or schema[each] for each in order}
        # Files come last, as their rates may replace the one that is stated for arrays.
        for field in sorted(opened, key=lambda field: field.encoding == FILE):
            self.add(Open(field, stored))
        return schema

    def add_ops(self, ops: Sequence[tuple[pb.Op, Place]]) -> None:
        for number, (message, place) in enumerate(ops):
            self.stages += timeline_checks(message, self.schema, self.stages, self._draft_of)
            if message.HasField("views"):
                self._add_views(message.views, place, ops[number + 1 :])
                return
            if message.HasField("map"):
                self._add_map(message.map, place)
                continue
            op = op_of(message, self.schema, self.objections)
            self.is_fixed &= not (op.is_random and self._encoded.intersection(op.fields))
            if isinstance(op, ColumnOp):
                self._add_conversion(op, place)
            elif isinstance(op, PlannedOp) and op.fields:
                self.add(Plan(((op, place),)))
                self._update_schema(op.fields)

    def _add_conversion(self, op: ColumnOp[Any], place: Place) -> None:
        with as_data_errors():
            self.digests.append(op.open(self._trial.tools.storage).encode())
        self.settle(() if op.takes_pending else op.fields)
        self.add(Convert(op, place))
        self.schema = self.schema | schema_of(op.fields_after(self.schema))
        self.vocabulary = self.vocabulary or op.vocabulary

    def _update_schema(self, names: Sequence[str]) -> None:
        followers = followers_in(self._trial)
        self.schema = self.schema | {name: followers[name].field_after() for name in names}

    def lookups(self) -> dict[str, Lookup]:
        """A field that a Map has been given is no longer a follower, and so has none."""
        plans = {
            name: follower.plan_of(follower.moves)
            for name, follower in followers_in(self._trial).items()
            if isinstance(follower, RgbFollower)
        }
        return {
            name: Lookup(table=plan.finish.values.tobytes(), planar=plan.finish.planar)
            for name, plan in plans.items()
            if plan.is_looked_up
        }

    def settle(self, names: Iterable[str]) -> None:
        for name in names:
            if isinstance(self._trial.columns.get(name), Pending):
                self.add(Settle(self.schema[name]))

    def verify(self, names: Iterable[str]) -> None:
        """Tries a few samples where the ops may not suit a field's values, to refuse them early."""
        followers, size = followers_in(self._trial), self._trial.reader.size
        for name in filter(followers.__contains__, names):
            field, is_in_doubt = self.schema[name], followers[name].is_in_doubt
            if isinstance(followers[name], MaskFollower):
                # The Loader may pad a ragged one too.
                may_be_padded = is_in_doubt or (field.is_ragged and fills_with_255(field))
                if not (may_be_padded and are_binary(partial(self._followers_at, name), size)):
                    continue
                self.schema = self.schema | {name: replace(field, fill_is_foreground=True)}
                if is_in_doubt:
                    self.add(ForbidPadding(name))
            for follower in self._followers_at(name, probe_ids(size)) if is_in_doubt else ():
                follower.verify()

    def _followers_at(self, name: str, ids: Array) -> Iterator[Any]:
        """One sample at a time, as it may be large. Those that fail are left out."""
        for one in ids[:, None]:
            self._trial.context.check()
            if not (draft := self._after_stages(one)).failures:
                yield draft.columns[name]

    def _after_stages(self, ids: Array) -> Draft:
        draft = self._draft_of(ids)
        for stage in self.stages:
            stage.run(draft)
        return draft

    def render(self, names: Sequence[str]) -> None:
        self.settle(names)
        self.verify(names)
        self.add(Render(tuple(names)))
        self._encoded -= set(names)

    def _add_map(self, op: pb.Map, place: Place) -> None:
        before, reader = self.schema, self._trial.reader
        given = list(op.fields.names) if op.HasField("fields") else list(before)
        rendered = fields_to_render(op, given, before)
        self.render(rendered)
        declared = declared_by(op, given, before)
        call = CallMap(call_of(op, declared), tuple(given), place)
        # The picture must keep its size if a field that the Map is not given has a place in it.
        placed = [name for name in before if name not in given and has_a_place(before[name])]
        keeps_geometry = bool(placed) and bool(spatial_fields(before) or followers_in(self._trial))
        trial = MapTrial(call, rendered, declared, self._exif, keeps_geometry)
        outcomes = try_samples(reader.size, partial(self._try, trial), known=given)
        forms = Forms(op.function, outcomes, [*op.ragged, *trial.still_ragged], declared)
        schema = schema_after(op, trial, forms, outcomes, before, reader)
        self.add(replace(call, forms=forms, order=tuple(schema)))
        self.take(schema, list(forms.schema), keeps_geometry)

    def _try(self, trial: MapTrial, ids: Array) -> list[Any]:
        def try_slice(rows: slice) -> None:
            outcomes.extend(trial.outcomes(self._after_stages(ids[rows])))

        outcomes: list[Any] = []
        reader, footprint = self._trial.reader, self._trial.footprint
        in_slices(reader, footprint, reader.records_at(ids, 0), self._trial.context, try_slice)
        return outcomes

    def _add_views(self, op: pb.Views, place: Place, later: Sequence[tuple[pb.Op, Place]]) -> None:
        """Ops before it are shared. Those after it that act on pixels apply to each view."""
        if any(each.HasField("map") or each.HasField("views") for each, _ in later):
            raise SpecError("Map and Views cannot follow Views")
        names = names_in_views(op, self.schema)
        every = {name for own in names.values() for name in own.values()}
        on_columns = [each for each in later if issubclass(type_of(each[0]), ColumnOp)]
        views, fields = [], Schema()
        for number, view in enumerate(op.views):
            branch = _Compiler(self._draft_of, forked(self._trial), self._exif, self.objections)
            branch.schema, own = self.schema, names[view.name]
            ops = [(each, (*place, number, n)) for n, each in enumerate(view.ops)]
            ops += [(each, (*at, number)) for each, at in later if (each, at) not in on_columns]
            branch.add_ops([(o, at) for each, at in ops if (o := for_view(each, own, every))])
            views.append((own, branch.stages))
            fields |= renamed(branch.schema, view.name, own)
        self.add(Branch(tuple(views)))
        self.is_fixed &= not self._encoded
        self.schema = fields | {n: f for n, f in self.schema.items() if not is_moved(f)}
        self.add_ops(on_columns)
