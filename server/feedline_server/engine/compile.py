"""Compiles a pipeline into stages. Whatever is wrong with it fails here, before any batch.

Each stage is run on a batch of no samples as it is added. That gives the schema after it from the
same code that will make the batches, so the two cannot disagree.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.ops._base import flattened
from feedline.spec.parts import declarations_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Lookup, Timing
from feedline_server.digest import digest
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState, Footprint, Tools, in_slices
from feedline_server.engine.lists import ForItems, ListColumn, SplitLists
from feedline_server.engine.map_fields import (
    MapTrial,
    declared_by,
    fields_given,
    fields_to_render,
    schema_after,
    with_inputs,
)
from feedline_server.engine.mosaic import PlanMosaic
from feedline_server.engine.source_fields import source_schema
from feedline_server.engine.stages import (
    Adapt,
    Attach,
    Branch,
    CallMap,
    Convert,
    Open,
    Place,
    Plan,
    Read,
    Render,
    Retype,
    Stage,
    StartGeometry,
    forked,
    spatial_columns,
)
from feedline_server.engine.views import for_view, names_in_views, renamed
from feedline_server.ops.base import (
    ColumnOp,
    NothingToActOnError,
    Objections,
    Op,
    PlannedOp,
    fields_named_by,
    limited_to,
    op_of,
    type_of,
)
from feedline_server.ops.chat import Chat
from feedline_server.ops.nesting import mosaics_in
from feedline_server.ops.timelines import timeline_checks
from feedline_server.sources.base import Reader, ReadOptions
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.context import Context
from feedline_server.system.refusing import refuse
from feedline_server.types.base import (
    BatchView,
    Encoding,
    Field,
    LazyColumn,
    List,
    Schema,
    Sparse,
    field_of,
    items_of,
    listed,
    lists_by_leader,
    of_type,
    probe_ids,
    schema_of,
)
from feedline_server.types.boxes import Boxes
from feedline_server.types.classes import classes_of
from feedline_server.types.geometry import Matrix, OriginalSize
from feedline_server.types.image import Image
from feedline_server.types.inference import declared_in
from feedline_server.types.masks import InstanceMasks, Mask
from feedline_server.types.spatial import Rgb, spatial_fields
from feedline_server.usercode.forms import Forms, call_of, try_samples

# The second number applies if none of the first can be read.
_SAMPLES_TRIED = 16, 256
# Of the ops that hold a Mosaic. Each may have a sample read four times as many others.
_MOST_MOSAICS = 3


@dataclass(frozen=True)
class Program:
    """All that is the same for every batch. It holds nothing of a job or of a backend."""

    # The first of them read the samples and their headers.
    stages: tuple[Stage, ...]
    reading_stages: int
    source_schema: Schema
    schema: Schema
    # For each field that Views has made, its view.
    views: Mapping[str, str]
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
    ops: Sequence[pb.Op]


def compile_pipeline(
    pipeline: pb.Pipeline, reader: Reader, tools: Tools, context: Context
) -> Program:
    if of_type(reader.info.schema, Rgb):
        tools.backend.prepare()
    exif = not pipeline.ignore_exif
    stored = source_schema(_as_ops_imply(pipeline, reader), reader, context, exif)
    compiler = _reading(stored, reader, tools, context, exif, pipeline.geometry)
    reading_stages = len(compiler.stages)
    compiler.is_stream = pipeline.source.HasField("stream")
    if compiler.is_stream and any(op.random_apply.epochs for op in flattened(pipeline.ops)):
        raise SpecError(
            "a Stream has no epochs, so RandomApply cannot take epochs=. Give the ops to a "
            "pipeline whose source has an end, such as a Mix"
        )
    compiler.add_ops([(op, (place,)) for place, op in enumerate(pipeline.ops)])
    compiler.verify(compiler.schema)
    for topic, fault in compiler.objections.items():
        refuse(fault, topic)
    fields = [*stored.values(), *compiler.schema.values()]
    classes = next(filter(None, map(classes_of, fields)), reader.info.classes)
    lookups = {name: each.lookup() for name, each in spatial_columns(compiler.trial).items()}
    return Program(
        tuple(compiler.stages),
        reading_stages,
        stored,
        compiler.schema,
        compiler.views,
        classes,
        max(classes, reader.info.classes_of("classes"), key=len),
        compiler.vocabulary or reader.info.vocabulary,
        digest(*compiler.digests) if any(compiler.digests) else "",
        tuple(reader.info.warnings),
        reader.info.runs_code or any(isinstance(stage, CallMap) for stage in compiler.stages),
        compiler.is_fixed,
        {name: lookup for name, lookup in lookups.items() if lookup is not None},
        list(pipeline.ops),
    )


def _as_ops_imply(pipeline: pb.Pipeline, reader: Reader) -> pb.Source:
    """Undeclared files of sound and video are delivered as bytes, unless an op needs them."""
    source = copy.deepcopy(pipeline.source)
    declared = declared_in(declarations_of(source))
    known = {each.kind for each in declared.values()} | {
        f.type.kind for f in reader.info.schema.values()
    }
    first = list(itertools.takewhile(lambda op: not op.HasField("map"), pipeline.ops))
    for op in *first, *(inner for each in first for view in each.views.views for inner in view.ops):
        kind = (
            "" if op.WhichOneof("kind") in ("views", "random_items") else type_of(op).implied_kind
        )
        if kind and kind in reader.info.schema.keys() - declared.keys() - known:
            source.declared.add(field=kind, kind=f"KIND_{kind.upper()}")
            known.add(kind)
    return source


class Partial(NamedTuple):
    """The stages that make some of a source's fields, for a pass over it."""

    stages: list[Stage]
    # The fields that they read, and those that there are after them.
    read: Schema
    schema: Schema
    # Of the files that the ops have read.
    digests: list[bytes]
    vocabulary: Sequence[str]


def compile_fields(
    schema: Schema,
    names: Collection[str],
    ops: Sequence[pb.Op],
    reader: Reader,
    tools: Tools,
    context: Context,
) -> Partial:
    """`schema` is the source's. With no ops the fields are made as a Map would get them."""
    # A stack of masks may have no size but its image's.
    frame = spatial_fields(schema)[:1] if set(of_type(schema, InstanceMasks)) & {*names} else []
    stored = {name: field for name, field in schema.items() if name in (*names, *frame)}
    compiler = _reading(stored, reader, tools, context, only=tuple(stored))
    compiler.add_ops([(op, (place,)) for place, op in enumerate(ops)])
    columns = compiler.trial.columns
    made = [name for name in compiler.schema if name not in frame or name in names]
    # Media that ops have only looked at stay in their files.
    unmade = [name for name in made if ops and stored.get(name) and is_media(compiler.schema[name])]
    lazy = [name for name in made if not ops or isinstance(columns[name], LazyColumn)]
    if lazy := [name for name in lazy if name not in unmade]:
        compiler.render(lazy)
    after = {name: compiler.schema[name] for name in made}
    return Partial(compiler.stages, stored, after, compiler.digests, compiler.vocabulary)


def is_media(field: Field) -> bool:
    return field.item.type.is_costly or field.item.is_moved or isinstance(field.type, Sparse)


def _reading(
    stored: Schema,
    reader: Reader,
    tools: Tools,
    context: Context,
    exif: bool = True,
    geometry: bool = False,
    only: Collection[str] | None = None,
) -> _Compiler:
    """A compiler that has the stages which read these fields."""

    def batch_of(ids: Array) -> BatchState:
        records, options = (
            reader.info.ids.records_at(ids, 0),
            ReadOptions(context=context, only=only),
        )
        draws = Draws(0, 0, ids)
        return BatchState(reader, records, tools, context, footprint, draws, options, Timing())

    footprint = Footprint()
    compiler = _Compiler(batch_of, batch_of(np.empty(0, np.int64)), exif, {})
    compiler.add(Read(exif))
    if geometry:
        stored = _with_geometry(stored)
        compiler.add(StartGeometry())
    compiler.take(stored, list(stored))
    return compiler


def _with_geometry(stored: Schema) -> Schema:
    if not spatial_fields(stored):
        raise SpecError(f"geometry=True needs one image for each sample, not {listed(stored)}")
    added = [
        field_of("original_size", np.int64, (2,), OriginalSize(), fill=0),
        field_of("transform", np.float32, (3, 3), Matrix(), fill=0, is_declared=True),
    ]
    for field in added:
        if stored.get(field.name, field).type != field.type:
            raise SpecError(f"geometry=True adds the field {field.name!r}; rename the source's")
    return stored | schema_of(added) | stored


class _Compiler:
    """`batch_of` gives a batch of some ids as it is before this compiler's stages."""

    def __init__(
        self,
        batch_of: Callable[[Array], BatchState] | None,
        trial: BatchState,
        exif: bool,
        objections: Objections,
    ) -> None:
        self._batch_of, self.trial, self._exif = batch_of, trial, exif
        self.stages: list[Stage] = []
        self.schema: Schema = {}
        # For each field that Views has made, its view.
        self.views: dict[str, str] = {}
        self.objections = objections
        self.is_fixed, self.is_stream = True, False
        self.vocabulary: Sequence[str] = ()
        self.digests: list[bytes] = []
        # The images that are still files.
        self._encoded: set[str] = set()

    def add(self, stage: Stage) -> None:
        stage.run(self.trial)
        last = self.stages[-1] if self.stages else None
        if isinstance(stage, Plan) and isinstance(last, Plan):
            self.stages[-1] = Plan(last.ops + stage.ops)
        else:
            self.stages.append(stage)

    def take(self, schema: Schema, new: Sequence[str], keeps_geometry: bool = False) -> None:
        """Takes over the `new` fields from a source or a Map, and has all that can follow do so."""
        lists = [name for name in new if isinstance(schema[name].type, List)]
        new = [name for name in new if name not in lists]
        self.add(Adapt(tuple(schema[name] for name in new)))
        schema = self._open(schema, new)
        self._encoded |= {
            n for n in of_type(items_of(schema), Image) if schema[n].encoding == Encoding.FILE
        }
        following = spatial_columns(self.trial)
        names = [n for n, f in schema.items() if n not in following and (f.is_moved or n in new)]
        if spatial_fields(schema):
            self.add(Attach(schema, names, self._exif, not keeps_geometry))
        elif stranded := [
            name for name in schema if schema[name].encoding in (Encoding.SHARES, Encoding.MIXED)
        ]:
            raise SpecError(f"{stranded[0]!r} needs the size of an image, among {listed(schema)}")
        self.schema = {name: replace(f, encoding=Encoding.NONE) for name, f in schema.items()}
        self._update_schema(list(spatial_columns(self.trial)))
        for names in lists_by_leader({name: schema[name] for name in lists}):
            self.add(SplitLists(tuple(schema[name] for name in names)))
            with self._for_items(names) as items:
                items.take({name: schema[name].item for name in names}, names)

    def _open(self, schema: Schema, names: Sequence[str]) -> Schema:
        """Gives the schema with the fields that opening these adds, each after its own."""
        stored, opened, is_item = schema, [], self.trial.counts is not None
        for name in names:
            if made := schema_of(schema[name].type.companions(schema[name], schema, is_item)):
                opened.append(made[name])
                order = list(schema)
                order[order.index(name) + 1 : 0] = [each for each in made if each not in schema]
                schema = {each: made.get(each) or schema[each] for each in order}
        # Files come last, as their rates may replace the one that is stated for arrays.
        for field in sorted(opened, key=lambda field: field.encoding == Encoding.FILE):
            self.add(Open(field, stored))
        return schema

    def _groups(self) -> list[list[str]]:
        """The names of the lists that share each batch of items, of those not yet rendered."""
        groups: dict[int, list[str]] = {}
        for name in of_type(self.schema, List):
            if isinstance(column := self.trial.columns[name], ListColumn):
                groups.setdefault(id(column.items), []).append(name)
        leaders = {self.schema[name].type_as(List).leader for name in of_type(self.schema, List)}
        return [sorted(names, key=lambda name: name not in leaders) for names in groups.values()]

    @contextlib.contextmanager
    def _for_items(self, names: Sequence[str]) -> Iterator[_Compiler]:
        """A compiler for the items of these lists. What is added to it becomes one stage here."""

        def batch_of(ids: Array) -> BatchState:
            column: ListColumn = self._after_stages(ids).columns[names[0]]
            return column.items

        leader = self.schema[names[0]].type_as(List).leader
        items = _Compiler(batch_of, self.trial.columns[names[0]].items, self._exif, self.objections)
        items.schema, items._encoded = {n: self.schema[n].item for n in names}, self._encoded
        yield items
        added = tuple(name for name in items.schema if name not in names)
        for name in (*added, *(f"{each}_counts" for each in added)):
            if name in self.schema:
                raise SpecError(f"the ops on {names[0]!r} would replace the field {name!r}")
        ForItems(names[0], (), added).run(self.trial)
        self.stages += [ForItems(names[0], tuple(items.stages), added)] * bool(items.stages)
        self.schema = self.schema | {
            name: replace(item, type=List(item.type, leader=leader), is_declared=True)
            for name, item in items.schema.items()
        }
        self.is_fixed &= items.is_fixed
        self.vocabulary = self.vocabulary or items.vocabulary
        self.digests += items.digests

    def add_ops(self, ops: Sequence[tuple[pb.Op, Place]]) -> None:
        for number, (message, place) in enumerate(ops):
            if message.HasField("views"):
                self.stages += timeline_checks(message, self.schema, self._try_samples)
                self._add_views(message.views, place, ops[number + 1 :])
                return
            if message.HasField("map"):
                self._add_map(message.map, place)
            elif message.HasField("random_items"):
                self._add_choice(message.random_items, place)
            elif message.HasField("chat"):
                self._add_chat(op_of(message, self.schema, self.objections), place)
            else:
                self._add_to_samples_and_items(message, place)

    def _add_choice(self, op: pb.RandomItems, place: Place) -> None:
        groups = [names for names in self._groups() if set(names) & set(op.fields)]
        if others := [name for name in op.fields if not any(name in each for each in groups)]:
            raise SpecError(
                f"RandomItems needs {others[0]!r} to be a list, among {listed(self.schema)}; "
                'declare it as one, such as "list[text]"'
            )
        for names in groups:
            number, split = [
                (number, stage)
                for number, stage in enumerate(self.stages)
                if isinstance(stage, SplitLists) and stage.fields[0].name == names[0]
            ][-1]
            if any(isinstance(getattr(each, "op", None), Chat) for each in self.stages[number:]):
                raise SpecError("RandomItems cannot follow Chat, which has counted the images")
            self.stages[number] = replace(split, choices=(*split.choices, (op.count, place)))
            self.is_fixed &= not self._encoded.intersection(names)

    def _add_chat(self, op: Op[Any], place: Place) -> None:
        """It acts on a sample and on its list of images together."""
        assert isinstance(op, Chat)
        self._add_conversion(op, place)
        self.schema = {name: field for name, field in self.schema.items() if name not in op.dropped}
        self._update_schema(list(spatial_columns(self.trial)))
        for names in self._groups():
            with self._for_items(names) as items:
                items._update_schema(list(spatial_columns(items.trial)))

    def _add_to_samples_and_items(self, message: pb.Op, place: Place) -> None:
        """An op that names its fields acts on those. Any other acts wherever it can."""
        groups, idle = self._groups(), list[SpecError]()
        in_lists = {name for names in groups for name in names}
        others = [name for name in fields_named_by(message) if name not in in_lists]
        ops = [(names, limited_to(message, names)) for names in (others, *groups)]
        chosen = [(names, op) for names, op in ops if op is not None]
        for names, op in chosen:
            try:
                if names is others:
                    self._add_op(op, place)
                else:
                    with self._for_items(names) as items:
                        items._add_op(op, place)
            except NothingToActOnError as error:
                idle.append(error)
        if len(idle) == len(chosen) or (idle and fields_named_by(message)):
            raise SpecError(str(idle[0]))

    def _add_op(self, message: pb.Op, place: Place) -> None:
        schema = {n: f for n, f in self.schema.items() if not isinstance(f.type, List)}
        self.stages += timeline_checks(message, schema, self._try_samples)
        op = op_of(message, schema, self.objections)
        self.is_fixed &= not (op.is_random and self._encoded.intersection(op.fields))
        if isinstance(op, ColumnOp):
            self._add_conversion(op, place)
        elif isinstance(op, PlannedOp) and op.fields:
            self.add(self._mosaic(op, place) if mosaics_in(op) else Plan(((op, place),)))
            self._update_schema(op.fields)

    def _mosaic(self, op: PlannedOp[Any], place: Place) -> PlanMosaic:
        if self._batch_of is None:
            raise SpecError("Mosaic must come before Views")
        if self.trial.counts is not None:
            raise SpecError(f"Mosaic cannot act on the list {op.fields[0]!r}")
        if sum(isinstance(stage, PlanMosaic) for stage in self.stages) >= _MOST_MOSAICS:
            raise SpecError(f"at most {_MOST_MOSAICS} ops can be or hold a Mosaic")
        # It pads these before any later check. As ragged fields, they are checked for padding now.
        masks = of_type(self.schema, Mask)
        self.schema = self.schema | {n: replace(self.schema[n], shape=(-1, -1)) for n in masks}
        self.verify([*masks, *of_type(self.schema, Boxes)])
        return PlanMosaic(op, place, tuple(self.stages), self.is_stream)

    def _add_conversion(self, op: ColumnOp[Any], place: Place) -> None:
        with as_data_errors():
            self.digests.append(op.open(self.trial.tools.storage).encode())
        lazy = [name for name in op.fields if isinstance(self.trial.columns[name], LazyColumn)]
        if lazy and not op.takes_lazy_columns:
            self.add(Render(tuple(lazy)))
        self.add(Convert(op, place))
        after = schema_of(op.fields_after(self.schema))
        if clashes := [name for name in of_type(self.schema, List) if name in after]:
            raise SpecError(f"{op.name} would replace the list {clashes[0]!r}")
        self.schema = self.schema | after
        self.vocabulary = self.vocabulary or op.vocabulary

    def _update_schema(self, names: Sequence[str]) -> None:
        columns = spatial_columns(self.trial)
        self.schema = self.schema | {name: columns[name].field_after() for name in names}

    def verify(self, names: Collection[str]) -> None:
        """Tries a few samples where the ops may not suit a field's values, to refuse them early."""
        columns, size = spatial_columns(self.trial), self.trial.reader.info.probed
        for name in filter(columns.__contains__, names):
            field = columns[name].verified(self.schema[name], partial(self._columns_at, name), size)
            if field != self.schema[name]:
                self.schema = self.schema | {name: field}
                self.add(Retype(field))
        for group in self._groups():
            with self._for_items(group) as items:
                items.verify([name for name in group if name in names])

    def _columns_at(self, name: str, ids: Array) -> Iterator[Any]:
        """One sample at a time, as it may be large. Those that fail are left out."""
        for one in ids[:, None]:
            self.trial.context.check()
            if not (batch := self._after_stages(one)).failures:
                yield batch.columns[name]

    def _try_samples(self, look: Callable[[BatchView, list[int]], None]) -> None:
        def try_slice(ids: Array, rows: slice) -> None:
            batch = self._after_stages(ids[rows])
            if good := [row for row in range(len(batch.records)) if row not in batch.failures]:
                look(batch, good)
                found.extend(good)

        trial, found = self.trial, list[int]()
        # A view's stages read nothing. Its ops were tried when `Views` itself was added.
        for count in _SAMPLES_TRIED if self._batch_of else ():
            if not found:
                records = trial.reader.info.ids.records_at(
                    ids := probe_ids(trial.reader.info.probed, count), 0
                )
                work = partial(try_slice, ids)
                in_slices(trial.reader, trial.footprint, records, trial.context, work)

    def _after_stages(self, ids: Array) -> BatchState:
        assert self._batch_of is not None
        batch = self._batch_of(ids)
        for stage in self.stages:
            stage.run(batch)
        return batch

    def render(self, names: Sequence[str]) -> None:
        self.verify(names)
        self.add(Render(tuple(names)))
        self._encoded -= set(names)

    def _add_map(self, op: pb.Map, place: Place) -> None:
        before, reader = self.schema, self.trial.reader
        given = fields_given(op, before)
        rendered = fields_to_render(op, given, before)
        self.render(rendered)
        declared = declared_by(op, given, before)
        call = CallMap(with_inputs(call_of(op, declared), before, given), tuple(given), place)
        # The picture must keep its size if a field that the Map is not given has a place in it.
        placed = [name for name in before if name not in given and before[name].type.has_place]
        keeps_geometry = bool(placed) and bool(
            spatial_fields(before) or spatial_columns(self.trial)
        )
        trial = MapTrial(call, rendered, declared, self._exif, keeps_geometry)
        outcomes = try_samples(reader.info.probed, partial(self._try, trial), known=given)
        forms = Forms(op.function, outcomes, [*op.ragged, *trial.still_ragged], declared)
        schema = schema_after(op, trial, forms, outcomes, before, reader)
        self.add(replace(call, forms=forms, order=tuple(schema)))
        self.take(schema, list(forms.schema), keeps_geometry)

    def _try(self, trial: MapTrial, ids: Array) -> list[Any]:
        def try_slice(rows: slice) -> None:
            outcomes.extend(trial.outcomes(self._after_stages(ids[rows])))

        outcomes: list[Any] = []
        reader, footprint = self.trial.reader, self.trial.footprint
        in_slices(
            reader, footprint, reader.info.ids.records_at(ids, 0), self.trial.context, try_slice
        )
        return outcomes

    def _add_views(self, op: pb.Views, place: Place, later: Sequence[tuple[pb.Op, Place]]) -> None:
        """Ops before it are shared. Those after it that act on pixels apply to each view."""
        if any(each.WhichOneof("kind") in ("map", "views", "random_items") for each, _ in later):
            raise SpecError("Map, RandomItems and Views cannot follow Views")
        names = names_in_views(op, self.schema)
        every = {name for own in names.values() for name in own.values()}
        on_columns = [each for each in later if issubclass(type_of(each[0]), ColumnOp)]
        views, fields, lists = [], Schema(), of_type(self.schema, List)
        for number, view in enumerate(op.views):
            branch = _Compiler(None, forked(self.trial), self._exif, self.objections)
            branch.schema = {n: f for n, f in self.schema.items() if n not in lists}
            own = names[view.name]
            ops = [(each, (*place, number, n)) for n, each in enumerate(view.ops)]
            ops += [(each, (*at, number)) for each, at in later if (each, at) not in on_columns]
            branch.add_ops([(o, at) for each, at in ops if (o := for_view(each, own, every))])
            views.append((own, branch.stages))
            fields |= renamed(branch.schema, own)
            self.views |= dict.fromkeys(own.values(), view.name)
        self.add(Branch(tuple(views)))
        self.is_fixed &= not self._encoded
        self.schema = fields | {n: f for n, f in self.schema.items() if not f.is_moved}
        self.add_ops(on_columns)
