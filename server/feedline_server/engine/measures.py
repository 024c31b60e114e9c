"""The lengths and sizes that a budget or bucketing orders the samples by."""

from __future__ import annotations

import dataclasses
import threading
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import worker_pb2 as pb
from feedline.v1.pipeline_pb2 import Op
from feedline.wire.arguments import member_of
from feedline_server.digest import digest
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState, Footprint, Tools
from feedline_server.engine.buckets import BucketPath, is_bucketed
from feedline_server.engine.compile import Program
from feedline_server.engine.image_sizes import ImageSizes
from feedline_server.engine.passes import Scan, each_unit
from feedline_server.engine.prepare import Keeps, Prepared, counted
from feedline_server.engine.stages import Adapt, CallMap, Convert, Open, Read
from feedline_server.ops.base import OPS, ColumnOp, GeometricOp
from feedline_server.ops.chat import Chat
from feedline_server.ops.sequences import Tokenize
from feedline_server.ops.sound import LogMel, SoundOp
from feedline_server.ops.timelines import OneRate
from feedline_server.ordering.buckets import Bucketing
from feedline_server.ordering.budgets import Budgeting
from feedline_server.ordering.order import Measure
from feedline_server.ordering.records import IdMap
from feedline_server.sources.base import Reader, ReadOptions, Unit, lengths_in, read_sizes
from feedline_server.sources.compose.spans import stated_seconds
from feedline_server.sources.formats.text_lines import TextLinesReader
from feedline_server.storage import index
from feedline_server.storage.arrays import arrays_of
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context, on_own_thread
from feedline_server.types.audio import rate_field_of, rate_names
from feedline_server.types.base import Encoding, Field, List, Schema, Sparse, listed
from feedline_server.types.image import Image
from feedline_server.types.spatial import PixelType, spatial_fields

_MICROSECONDS = 10**6
# No field of a source has this name.
_COUNTED = ".tokens"
_SIDES = ("chosen_tokens", "rejected_tokens")


class _Durations:
    """`field` is as it is opened, and `schema` is the source's."""

    def __init__(
        self, reader: Reader, field: Field, schema: Schema, tools: Tools, context: Context
    ) -> None:
        def build(unit: Unit, records: Array) -> index.Index:
            def take(batch: BatchState) -> None:
                sounds, rows = batch.columns[field.name], batch.records - unit.first
                headers[rows] = np.column_stack([sounds.rates, sounds.lengths])
                headers[rows[list(batch.failures)]] = 1, 0

            headers = np.zeros((unit.stop - unit.first, 2), np.int64)
            stated = stated_seconds(reader, field.name, records)
            is_stated = ~np.isnan(stated)
            headers[records[is_stated] - unit.first] = np.column_stack(
                np.broadcast_arrays(_MICROSECONDS, np.rint(stated[is_stated] * _MICROSECONDS))
            )
            scan.batches(unit, records[~is_stated], take)
            return {"headers": headers}

        own = {n: f for n, f in schema.items() if n in (field.name, *rate_names(field.name))}
        stages = Read(), Adapt(tuple(own.values())), Open(field, own)
        scan = Scan(reader, stages, own, tools, context, is_costly=True)
        doing = f"measuring sounds, from {reader.name(0)}"
        self._done = each_unit(reader, own, "durations", repr(own), build, tools.storage, doing)
        scan.finish()
        self._headers = arrays_of(tools.storage, self._done.pieces)["headers"]

    def rates_and_lengths(self, records: Array) -> tuple[Array, Array]:
        """A bad sample has no length."""
        rates, lengths = self._headers.take(*self._done.places(records)).T
        return rates, lengths


class Lengths:
    """Of one field, in its items, or for sound in microseconds. Call `prepare` first."""

    def __init__(self, program: Program, reader: Reader, name: str) -> None:
        self._reader, self._later, self._name = reader, list[ColumnOp[Any]](), name
        self.tokenize: Tokenize | None = None
        # Those that must be run in full to tell the lengths, if any must.
        self._ops: list[Op] = []
        self._sound: Field | None = None
        # The rate that all the sounds are stored at, where an op needs them to have one.
        checks = (each for each in program.stages if isinstance(each, OneRate))
        self._rate = next((each.rate for each in checks if each.field.name == name), 0)
        for stage in reversed(program.stages):
            if isinstance(stage, CallMap) and stage.forms and name in stage.forms.schema:
                raise SpecError(
                    f"a Map gives {name!r}, so its lengths are not known ahead: after a Map, only "
                    "images can be bucketed. Leave it out of the Map's fields="
                )
            if isinstance(stage, Open) and stage.field.name == name and rate_field_of(stage.field):
                self._sound = stage.field
            if isinstance(stage, Convert) and name in stage.op.outputs and _is_intricate(stage.op):
                self._ops = _ops_to_count(program, stage.place[0] + 1)
                break
            if isinstance(stage, Convert) and name in stage.op.outputs:
                if self.tokenize is not None:
                    raise SpecError(f"{stage.op.name} changes {name!r} before it is tokenized")
                # A spectrum counts for as long as its sound was.
                self._later = [] if isinstance(stage.op, LogMel) else [stage.op, *self._later]
                if isinstance(stage.op, Tokenize):
                    self.tokenize, name = stage.op, stage.op.arguments.field
        self._schema = program.source_schema
        self._field = program.schema[name] if self._ops else program.source_schema[name]
        self.is_tokenized = bool(self.tokenize or self._ops)
        self.is_of_sound = self._sound is not None
        self._counted: Prepared | None = None

    def prepare(self, activity: Activity, context: Context, tools: Tools) -> None:
        """It reads the whole source, if nothing less tells the lengths."""
        reader, name = self._reader, self._field.name
        tools = dataclasses.replace(tools, storage=tools.storage.for_source(activity))
        if self._sound is not None:
            self._durations = _Durations(reader, self._sound, self._schema, tools, context)
        elif self._ops:
            self._counted = counted(reader, self._schema, self._ops, tools, context)
        elif self.tokenize:
            given = self.tokenize.arguments
            op = Op(tokenize=type(given)(tokenizer=given.tokenizer, field=name, output=_COUNTED))
            self._counted = Prepared(
                reader, self._schema, [name], [], [op], tools, context, keeps=Keeps.LENGTHS
            )
        elif reader.info.runs_code or self._field.encoding == Encoding.NUMBERS:
            self._counted = counted(reader, self._schema, [], tools, context, [name])

    @property
    def faults(self) -> list[list[str]]:
        """The name and the fault of the first bad sample whose tokens it tried to count."""
        if self._counted is None:
            return []
        found = self._counted.faults(records := self._reader.info.ids.records_of(None))
        return [[self._reader.name(int(records[row])), found[row]] for row in sorted(found)[:1]]

    @property
    def change(self) -> str:
        """As a Tokenizer's."""
        return self._counted.change if self._counted else ""

    @cached_property
    def digest(self) -> int:
        """Of the lengths before the ops. It is never 0, and JSON holds it exactly."""
        return 1 + int(digest(self.before_ops(self._reader.info.ids.records_of(None)))[:13], 16)

    def before_ops(self, records: Array) -> Array:
        if self.is_of_sound:
            return _microseconds(*self._durations.rates_and_lengths(records))
        if self._counted is not None:
            return self._counted.lengths(_COUNTED if self.tokenize else self._field.name, records)
        if (
            not self._field.is_ragged
            and not self._field.encoding
            and not isinstance(self._field.type, Sparse)
        ):
            return np.full_like(records, self._field.shape[0])
        return lengths_in(self._reader, self._field.name, records)

    def delivered(self, records: Array) -> Array:
        if self.is_of_sound:
            rates, lengths = self._durations.rates_and_lengths(records)
            if self._rate:  # A stated duration is in microseconds, and such an op counts samples.
                rates, lengths = np.full_like(rates, self._rate), -(-lengths * self._rate // rates)
        else:
            rates, lengths = records[:0], self.before_ops(records)
        if self._counted and self.tokenize and self.tokenize.arguments.HasField("eos"):
            lasts = self._counted.last_tokens(_COUNTED, records)
            lengths = lengths - ((lasts == self.tokenize.arguments.eos) & (lengths > 0))
        for op in self._later:
            if isinstance(op, SoundOp):
                rates, lengths = op.rates_and_lengths(self._name, rates, lengths)
            else:
                lengths = op.lengths_after(lengths)
        return _microseconds(rates, lengths) if self.is_of_sound else lengths

    def units(self, budget: float) -> int:
        return round(budget * _MICROSECONDS) if self.is_of_sound else int(budget)

    def over(self, length: int, budget: float) -> str:
        """Why a sample that is over the budget is bad."""
        size = f"lasts {length / _MICROSECONDS:g} s" if self.is_of_sound else f"are {length}"
        cutter = "AudioCrop(pad=False)" if self.is_of_sound else "Truncate"
        return (
            f"its {self._name} {size}, over the batch_budget of {budget:.10g}; raise that, or put "
            f"{cutter} in the ops"
        )


class PairLengths(Lengths):
    """A model takes a pair as two rows, which are both padded to the longer."""

    def __init__(self, program: Program, reader: Reader, name: str) -> None:
        super().__init__(program, reader, _SIDES[0])
        self._other, self._name = Lengths(program, reader, _SIDES[1]), "two padded rows"

    def prepare(self, activity: Activity, context: Context, tools: Tools) -> None:
        super().prepare(activity, context, tools)
        if self._ops and self._ops == self._other._ops:
            self._other._counted = self._counted
        else:
            self._other.prepare(activity, context, tools)

    def delivered(self, records: Array) -> Array:
        longer: Array = np.maximum(super().delivered(records), self._other.delivered(records))
        return 2 * longer


def is_of_pairs(name: str, schema: Schema) -> bool:
    has_pairs = all(side in schema for side in _SIDES)
    return has_pairs and (name in _SIDES or (name == "tokens" and name not in schema))


def _is_intricate(op: ColumnOp[Any]) -> bool:
    """Whether its lengths do not follow from those of one plain tokenizing."""
    if isinstance(op, Tokenize):
        given = {field.name for field, _ in op.arguments.ListFields()}
        return not given.isdisjoint(["pair", "max_length", "special_tokens"])
    return isinstance(op, Chat)


def _ops_to_count(program: Program, stop: int) -> list[Op]:
    """Of the pipeline's first ones, those that the last of them depends on for its lengths."""
    *earlier, last = program.ops[:stop]
    if any(op.HasField("map") for op in earlier):
        raise SpecError(
            "a Map comes before the tokens are made, so their lengths are not known ahead; give "
            "both ops to source.prepare"
        )
    moving = [
        op
        for op in earlier
        if issubclass(OPS.get(member_of(op).DESCRIPTOR.name, object), GeometricOp)
    ]
    return [*moving * bool(last.chat.image_patch), last]


def _microseconds(rates: Array, lengths: Array) -> Array:
    rounded_up: Array = -(-lengths * _MICROSECONDS // rates)
    return rounded_up


_HEADERS_AT_ONCE, _BYTES_AT_ONCE = 64, 16 << 20


@dataclass
class Shared:
    """What a job's ranks have in common on a worker."""

    program: Program
    # By field, once its lengths have been asked for.
    lengths: dict[str, Lengths] = dataclasses.field(default_factory=dict)
    # By field and by the part of a Stream.
    budgetings: dict[tuple[str, int], Budgeting] = dataclasses.field(default_factory=dict)
    # Once batches of one bucket have been asked for.
    bucketing: Bucketing | None = None
    # It has each sample's count of learnt tokens, once those have been asked for.
    learnt: Prepared | None = None
    # A Stream's online parts, by number and seed.
    online: dict[tuple[int, int | None], Any] = dataclasses.field(default_factory=dict)
    measuring: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    activity: Activity = dataclasses.field(default_factory=Activity)


class Measures:
    def __init__(self, shared: Shared, reader: Reader, tools: Tools, ignores_exif: bool) -> None:
        self.shared, self.program, self.schema = shared, shared.program, shared.program.schema
        self.reader, self.tools, self._ignores_exif = reader, tools, ignores_exif
        # The records that the source can give, in order, and the size of each one's image.
        self._image_sizes: tuple[Array, Array] | None = None
        self._has_chat = any(op.HasField("chat") for op in self.program.ops)
        self._measuring, self._measured = shared.measuring, shared.activity

    def lengths_of(self, name: str, context: Context) -> Lengths:
        """It may read the whole data set. That goes on, and is kept, after a cancellation."""

        def prepare() -> None:
            with self._measuring, as_data_errors():
                if name not in self.shared.lengths:
                    kind = PairLengths if is_of_pairs(name, self.schema) else Lengths
                    lengths = kind(self.program, self.reader, name)
                    # A job's own processes work only while it does.
                    is_apart = self.reader.info.runs_code or lengths.is_of_sound or self._has_chat
                    lengths.prepare(self._measured, context if is_apart else Context(), self.tools)
                    self.shared.lengths[name] = lengths

        if name not in self.shared.lengths:
            context.result_of(on_own_thread(prepare), self._measured)
        return self.shared.lengths[name]

    def learnt(self, records: Array, context: Context) -> Array:
        """The tokens that each has to learn. The first call may read the whole data set."""

        def prepare() -> None:
            with self._measuring, as_data_errors():
                if self.shared.learnt is None:
                    tools = dataclasses.replace(self.tools, storage=storage)
                    given = self.reader, stored, self._ops_on_labels(), tools, context
                    self.shared.learnt = counted(*given, stored.keys() & {"labels"})

        if self.shared.learnt is None:
            stored, storage = (
                self.program.source_schema,
                self.tools.storage.for_source(self._measured),
            )
            context.result_of(on_own_thread(prepare), self._measured)
        assert self.shared.learnt is not None
        return self.shared.learnt.learnt("labels", records)

    def _ops_on_labels(self) -> list[Op]:
        ops = list[Op]()
        for stage in self.program.stages:
            if isinstance(stage, CallMap) and stage.forms and "labels" in stage.forms.schema:
                raise SpecError(
                    "a Map gives the labels, so the other ranks' cannot be counted ahead for "
                    "token_weight; give that Map to source.prepare"
                )
            if isinstance(stage, Convert) and "labels" in stage.op.outputs:
                number, is_chat = stage.place[0], isinstance(stage.op, Chat)
                ops += (
                    _ops_to_count(self.program, number + 1)
                    if is_chat
                    else [self.program.ops[number]]
                )
        return ops

    def measured_lengths(self, name: str, context: Context) -> Lengths | None:
        """Those of a ragged field that only a tokenizer or a decoder of sound can tell."""
        field = self.schema.get(name)
        if field is None or not field.is_ragged or isinstance(field.type, PixelType | List):
            return None
        own = Lengths(self.program, self.reader, name)
        return self.lengths_of(name, context) if own.is_tokenized or own.is_of_sound else None

    def budgeting(
        self, name: str, context: Context, part: int = -1, ids: IdMap | None = None
    ) -> Budgeting:
        """Of the whole source, or of a part that has these ids."""
        if (name, part) not in self.shared.budgetings:
            field = self.schema.get(_SIDES[0] if is_of_pairs(name, self.schema) else name)
            if (
                field is None
                or field.shape[:1] != (-1,)
                or isinstance(field.type, PixelType | List)
            ):
                is_packed = "segments" in self.schema
                raise SpecError(
                    f"batch_budget needs bucket_by={name!r} to be a list whose length varies, such "
                    f"as tokens or audio, among {listed(self.schema)}; name one with bucket_by="
                    + ". Packed rows have one length, so give them a batch size" * is_packed
                    + ". With ResizeToBucket, give a batch size" * is_bucketed(self.program, name)
                )
            ids, lengths = ids or self.reader.info.ids, self.lengths_of(name, context)
            self.shared.budgetings.setdefault(
                (name, part), Budgeting(ids, self.reader.name, lengths)
            )
        return self.shared.budgetings[name, part]

    def bucketing(self, name: str, context: Context) -> Bucketing:
        """The first call may read every image's header, which goes on after a cancellation."""

        def prepare() -> None:
            with self._measuring, as_data_errors():
                if self.shared.bucketing is None:
                    self.shared.bucketing = self._bucketing(context)

        if not is_bucketed(self.program, name):
            raise SpecError(f"this pipeline has no ResizeToBucket that acts on {name!r}")
        if self.shared.bucketing is None:
            context.result_of(on_own_thread(prepare), self._measured)
        assert self.shared.bucketing is not None
        return self.shared.bucketing

    def _bucketing(self, context: Context) -> Bucketing:
        path = BucketPath(self.program, self.reader, self.tools, context)
        sizes = self.image_sizes(context) if path.needs_sizes else None
        return Bucketing(self.reader.info.ids, partial(path.buckets_of, stored=sizes), path.sizes)

    def image_sizes(self, context: Context) -> ImageSizes | None:
        """Of the source's first spatial field, if it has one. It may read every header."""
        stored, storage = self.program.source_schema, self.tools.storage.for_source(self._measured)
        if not (spatial := spatial_fields(stored)):
            return None
        # A job's own processes work only while it does.
        is_apart = self.reader.info.runs_code or not isinstance(stored[spatial[0]].type, Image)
        given = dataclasses.replace(self.tools, storage=storage), context if is_apart else Context()
        with as_data_errors():
            return ImageSizes(self.reader, stored[spatial[0]], not self._ignores_exif, *given)

    def to_bucket(self, name: str, context: Context) -> Measure:
        field = self.schema.get(name)
        if (
            field is None
            or isinstance(field.type, List)
            or not (field.is_ragged or isinstance(field.type, Sparse))
        ):
            raise SpecError(f"this pipeline has no ragged field {name!r} to bucket by")
        if isinstance(field.type, PixelType):
            self._measure_images(context)
        self.measured_lengths(name, context)
        return partial(self._measure, field)

    def _measure(self, field: Field, ids: Array, epoch: int) -> tuple[Array, Array]:
        records = self.reader.info.ids.records_at(ids, epoch)
        # As stored, so that changing the ops cannot change the order under a checkpoint.
        if isinstance(field.type, PixelType):
            assert self._image_sizes is not None
            measured, sizes = self._image_sizes
            width, height = sizes[np.searchsorted(measured, records)].T
            return width / height, np.maximum(width / height, height / width)
        if (ahead := self.shared.lengths.get(field.name)) and (
            ahead.is_tokenized or ahead.is_of_sound
        ):
            lengths = ahead.before_ops(records)
        elif isinstance(self.reader, TextLinesReader):
            lengths = self.reader.stripped_lengths(records)
        else:
            lengths = lengths_in(self.reader, field.name, records)
        return lengths, lengths

    def _measure_images(self, context: Context) -> None:
        """It may read the whole data set. That goes on, and is kept, after a cancellation."""
        reader, activity, stored = self.reader, self._measured, self.program.source_schema
        if not (spatial := spatial_fields(stored)):
            raise SpecError("the source has no images, so those of a Map cannot be bucketed")
        identity = ["image sizes", reader.info.arguments, reader.info.fingerprint]
        if self._ignores_exif or stored[spatial[0]].is_declared:
            identity += [repr((self._ignores_exif, spatial[0], stored[spatial[0]].type.kind))]

        def measure() -> None:
            with self._measuring, as_data_errors():
                if self._image_sizes is not None:
                    return
                records, known = reader.info.ids.records_of(None), reader.info.image_sizes
                if known is None:
                    read = partial(self._sizes_from_headers, records)
                    sizes = index.cached(identity, reader.info.stamp, read, activity)["sizes"]
                self._image_sizes = records, sizes if known is None else known[records]

        context.result_of(on_own_thread(measure), activity)

    def _sizes_from_headers(self, every: Array) -> index.Index:
        reader, sizes, first = self.reader, np.ones((len(every), 2), np.int64), 0
        with self._measured.stage("measuring the images, to bucket them", len(every), "images"):
            while len(records := every[first : first + _HEADERS_AT_ONCE]):
                read_bytes = np.cumsum(read_sizes(reader, records))
                records = records[: 1 + np.searchsorted(read_bytes, _BYTES_AT_ONCE)]
                given = reader, records, self.tools, Context(), Footprint()
                batch = BatchState(*given, Draws(0, 0, records), ReadOptions(), pb.Timing())
                # A bad image will be reported at its own step.
                for stage in self.program.stages[: self.program.reading_stages]:
                    stage.run(batch)
                assert batch.scope is not None and batch.scope.geometry is not None
                sizes[first : first + len(records)] = batch.scope.geometry.sizes
                self._measured.advance(len(records), "images")
                first += len(records)
        return {"sizes": sizes}
