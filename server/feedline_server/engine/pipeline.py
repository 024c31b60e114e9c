"""An open data set with its compiled stages, and the tools that run them."""

from __future__ import annotations

import dataclasses
import itertools
import math
import threading
from dataclasses import dataclass
from functools import partial

import numpy as np

from feedline.errors import SpecError, printable, printable_lines
from feedline.fields import Array
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range
from feedline_server.engine.budgeting import Budgeting
from feedline_server.engine.compile import Program, compile_pipeline
from feedline_server.engine.draft import Draft, Tools
from feedline_server.engine.lengths import Lengths
from feedline_server.engine.named_numbers import numberings_of
from feedline_server.engine.slices import Footprint
from feedline_server.kinds.base import KINDS, is_costly
from feedline_server.kinds.spatial import spatial_fields
from feedline_server.plan.buckets import Buckets
from feedline_server.plan.draws import Draws
from feedline_server.plan.order import ids_at
from feedline_server.schema import SPARSE, Field, listed, of_kind
from feedline_server.sources.base import Reader, Reading
from feedline_server.storage import index
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context, on_own_thread
from feedline_server.usercode.policy import CodeFault

_HEADERS_AT_ONCE, _BYTES_AT_ONCE = 64, 16 << 20
# Of the bad samples that a scan has met. The rest are only counted.
_MOST_NAMED = 100


@dataclass
class Shared:
    """What a job's ranks have in common on a worker."""

    program: Program
    # By field, once its lengths have been asked for.
    lengths: dict[str, Lengths] = dataclasses.field(default_factory=dict)
    budgetings: dict[str, Budgeting] = dataclasses.field(default_factory=dict)
    measuring: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    activity: Activity = dataclasses.field(default_factory=Activity)


class CompiledPipeline:
    """`shared` is from an earlier compilation of the same pipeline, which spares another."""

    def __init__(
        self,
        pipeline: pipeline_pb2.Pipeline,
        reader: Reader,
        tools: Tools,
        context: Context,
        shared: Shared | None = None,
        as_levels: bool = False,
    ) -> None:
        self.reader, self.tools, self.footprint = reader, tools, Footprint()
        self.shared = shared or Shared(compile_pipeline(pipeline, reader, tools, context))
        self.program = self.shared.program
        self.schema = self.program.schema
        # The fields that the trainer normalizes.
        self.as_levels = tuple(self.program.lookups if as_levels else ())
        self.has_images = bool(of_kind(self.program.source_schema, "image"))
        # Whether a sample takes far longer to make than to copy.
        self.is_costly = is_costly(self.program.source_schema) or self.program.runs_code
        self.is_as_read = not pipeline.ops and not any(f.is_declared for f in self.schema.values())
        # What each sample takes at least.
        dense = [f for f in self.schema.values() if not f.is_ragged and f.encoding != SPARSE]
        self.dense_bytes = sum(
            math.prod(field.shape) * (1 if field.name in self.as_levels else field.dtype.itemsize)
            for field in dense
        )
        self._source, self._ignores_exif = pipeline.source, pipeline.ignore_exif
        self._buckets: dict[bytes, Buckets] = {}
        # The records that the source can give, in order, and the size of each one's image.
        self._image_sizes: tuple[Array, Array] | None = None
        self._measuring, self._measured = self.shared.measuring, self.shared.activity

    def describe(self) -> pb.Description:
        faults = itertools.chain(self.reader.left_out, self.reader.unreadable)
        return pb.Description(
            size=self.reader.size,
            fields=[_described(f, self.program.lookups.get(f.name)) for f in self.schema.values()],
            classes=self.program.classes,
            vocabulary=()
            if self.program.vocabulary == self.program.classes
            else self.program.vocabulary,
            ops_digest=self.program.ops_digest,
            fingerprint=self.reader.fingerprint,
            stamp=self.reader.stamp,
            correction=self.reader.correction,
            warnings=map(printable, self.program.warnings),
            unreadable=[_failure(*each) for each in itertools.islice(faults, _MOST_NAMED)],
            left_out=len(self.reader.left_out),
            numberings=numberings_of(self._source, self.reader, self.program),
        )

    def lengths_of(self, name: str, context: Context) -> Lengths:
        """It may read the whole data set. That goes on, and is kept, after a cancellation."""

        def prepare() -> None:
            with self._measuring, as_data_errors():
                if name not in self.shared.lengths:
                    lengths = Lengths(self.program, self.reader, name)
                    # A job's own processes work only while it does.
                    is_apart = self.reader.runs_code or lengths.is_of_sound
                    lengths.prepare(self._measured, context if is_apart else Context(), self.tools)
                    self.shared.lengths[name] = lengths

        if name not in self.shared.lengths:
            context.result_of(on_own_thread(prepare), self._measured)
        return self.shared.lengths[name]

    def measured_lengths(self, name: str, context: Context) -> Lengths | None:
        """Those of a ragged field that only a tokenizer or a decoder of sound can tell."""
        field = self.schema.get(name)
        if field is None or not field.is_ragged or KINDS[field.kind].is_spatial:
            return None
        own = Lengths(self.program, self.reader, name)
        return self.lengths_of(name, context) if own.tokenize or own.is_of_sound else None

    def budgeting(self, name: str, context: Context) -> Budgeting:
        if name not in self.shared.budgetings:
            field = self.schema.get(name)
            if field is None or field.shape[:1] != (-1,) or KINDS[field.kind].is_spatial:
                raise SpecError(
                    f"batch_budget needs bucket_by={name!r} to be a list whose length varies, such "
                    f"as tokens or audio, among {listed(self.schema)}; name one with bucket_by="
                )
            made = Budgeting(self.reader, self.lengths_of(name, context))
            self.shared.budgetings.setdefault(name, made)
        return self.shared.budgetings[name]

    def ids_at(
        self, order: pb.Order, epoch: int, positions: Array, context: Context | None = None
    ) -> Array:
        if not order.bucket_by:
            return ids_at(order, epoch, self.reader.size, positions)
        key = order.SerializeToString()
        if (buckets := self._buckets.get(key)) is None:
            check_range("bucket_ranks", order.bucket_ranks, 1, limits.WORLD_SIZE)
            check_range("a bucketed step", order.bucket_step, order.bucket_ranks, limits.BATCH_SIZE)
            field = self.schema.get(order.bucket_by)
            if field is None or not (field.is_ragged or field.encoding == SPARSE):
                raise SpecError(
                    f"this pipeline has no ragged field {order.bucket_by!r} to bucket by"
                )
            buckets = Buckets(order, self.reader.size, partial(self._measure, field))
            if KINDS[field.kind].is_spatial:
                self._measure_images(context or Context())
            self.measured_lengths(field.name, context or Context())
            # A resumed epoch and the next may differ, so two are enough.
            self._buckets = dict([*list(self._buckets.items())[-1:], (key, buckets)])
        return buckets.ids_at(epoch, positions)

    def _measure(self, field: Field, ids: Array, epoch: int) -> tuple[Array, Array]:
        records = self.reader.records_at(ids, epoch)
        # As stored, so that changing the ops cannot change the order under a checkpoint.
        if KINDS[field.kind].is_spatial:
            assert self._image_sizes is not None
            measured, sizes = self._image_sizes
            width, height = sizes[np.searchsorted(measured, records)].T
            return width / height, np.maximum(width / height, height / width)
        if (ahead := self.shared.lengths.get(field.name)) and (ahead.tokenize or ahead.is_of_sound):
            lengths = ahead.before_ops(records)
        else:
            lengths = self.reader.lengths_to_bucket(field.name, records)
        return lengths, lengths

    def _measure_images(self, context: Context) -> None:
        """It may read the whole data set. That goes on, and is kept, after a cancellation."""
        reader, activity, stored = self.reader, self._measured, self.program.source_schema
        if not (spatial := spatial_fields(stored)):
            raise SpecError("the source has no images, so those of a Map cannot be bucketed")
        identity = ["image sizes", reader.arguments, reader.fingerprint]
        if self._ignores_exif or stored[spatial[0]].is_declared:
            identity += [repr((self._ignores_exif, spatial[0], stored[spatial[0]].kind))]

        def measure() -> None:
            with self._measuring, as_data_errors():
                if self._image_sizes is not None:
                    return
                records, known = reader.records_of(None), reader.known_sizes()
                if known is None:
                    read = partial(self._read_sizes, records)
                    sizes = index.cached(identity, reader.stamp, read, activity)["sizes"]
                self._image_sizes = records, sizes if known is None else known[records]

        context.result_of(on_own_thread(measure), activity)

    def _read_sizes(self, every: Array) -> index.Index:
        reader, sizes, first = self.reader, np.ones((len(every), 2), np.int64), 0
        with self._measured.stage("measuring the images, to bucket them", len(every), "images"):
            while len(records := every[first : first + _HEADERS_AT_ONCE]):
                read_bytes = np.cumsum(reader.bytes_in_hand(records))
                records = records[: 1 + np.searchsorted(read_bytes, _BYTES_AT_ONCE)]
                given = reader, records, self.tools, Context(), Footprint()
                draft = Draft(*given, Draws(0, 0, records), Reading(), pb.Timing())
                # A bad image will be reported at its own step.
                for stage in self.program.stages[: self.program.reading_stages]:
                    stage.run(draft)
                assert draft.scope is not None and draft.scope.geometry is not None
                sizes[first : first + len(records)] = draft.scope.geometry.sizes
                self._measured.advance(len(records), "images")
                first += len(records)
        return {"sizes": sizes}


def _failure(name: str, reason: str) -> pb.Failure:
    in_code = isinstance(reason, CodeFault)
    return pb.Failure(sample=printable(name), reason=printable_lines(reason), in_code=in_code)


def _described(field: Field, lookup: pb.Lookup | None) -> pb.Field:
    form = pb.FORM_RAGGED if field.is_ragged else pb.FORM_DENSE
    return pb.Field(
        name=field.name,
        kind=field.kind,
        form=pb.FORM_CSR if field.encoding == SPARSE else form,
        dtype=field.dtype.name,
        shape=field.shape,
        fill=field.fill or 0,
        fill_is_foreground=field.fill_is_foreground,
        is_text=len(field.shape) == 1 and (field.is_text or field.kind == "text"),
        lookup=lookup,
    )
