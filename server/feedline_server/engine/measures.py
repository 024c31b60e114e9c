"""The lengths and sizes that a budget or bucketing orders the samples by."""

from __future__ import annotations

import dataclasses
import threading
from dataclasses import dataclass
from functools import partial

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import worker_pb2 as pb
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState, Footprint, Tools
from feedline_server.engine.compile import Program
from feedline_server.engine.lengths import Lengths
from feedline_server.ordering.buckets import Measure
from feedline_server.ordering.budgets import Budgeting
from feedline_server.sources.base import Reader, ReadOptions, lengths_in, read_sizes
from feedline_server.sources.text_lines import TextLinesReader
from feedline_server.storage import index
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context, on_own_thread
from feedline_server.types.base import Field, List, Sparse, listed
from feedline_server.types.spatial import PixelType, spatial_fields

_HEADERS_AT_ONCE, _BYTES_AT_ONCE = 64, 16 << 20


@dataclass
class Shared:
    """What a job's ranks have in common on a worker."""

    program: Program
    # By field, once its lengths have been asked for.
    lengths: dict[str, Lengths] = dataclasses.field(default_factory=dict)
    budgetings: dict[str, Budgeting] = dataclasses.field(default_factory=dict)
    measuring: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    activity: Activity = dataclasses.field(default_factory=Activity)


class Measures:
    def __init__(self, shared: Shared, reader: Reader, tools: Tools, ignores_exif: bool) -> None:
        self.shared, self.program, self.schema = shared, shared.program, shared.program.schema
        self.reader, self.tools, self._ignores_exif = reader, tools, ignores_exif
        # The records that the source can give, in order, and the size of each one's image.
        self._image_sizes: tuple[Array, Array] | None = None
        self._measuring, self._measured = shared.measuring, shared.activity

    def lengths_of(self, name: str, context: Context) -> Lengths:
        """It may read the whole data set. That goes on, and is kept, after a cancellation."""

        def prepare() -> None:
            with self._measuring, as_data_errors():
                if name not in self.shared.lengths:
                    lengths = Lengths(self.program, self.reader, name)
                    # A job's own processes work only while it does.
                    is_apart = self.reader.info.runs_code or lengths.is_of_sound
                    lengths.prepare(self._measured, context if is_apart else Context(), self.tools)
                    self.shared.lengths[name] = lengths

        if name not in self.shared.lengths:
            context.result_of(on_own_thread(prepare), self._measured)
        return self.shared.lengths[name]

    def measured_lengths(self, name: str, context: Context) -> Lengths | None:
        """Those of a ragged field that only a tokenizer or a decoder of sound can tell."""
        field = self.schema.get(name)
        if field is None or not field.is_ragged or isinstance(field.type, PixelType | List):
            return None
        own = Lengths(self.program, self.reader, name)
        return self.lengths_of(name, context) if own.tokenize or own.is_of_sound else None

    def budgeting(self, name: str, context: Context) -> Budgeting:
        if name not in self.shared.budgetings:
            field = self.schema.get(name)
            if (
                field is None
                or field.shape[:1] != (-1,)
                or isinstance(field.type, PixelType | List)
            ):
                raise SpecError(
                    f"batch_budget needs bucket_by={name!r} to be a list whose length varies, such "
                    f"as tokens or audio, among {listed(self.schema)}; name one with bucket_by="
                )
            made = Budgeting(self.reader.info.ids, self.reader.name, self.lengths_of(name, context))
            self.shared.budgetings.setdefault(name, made)
        return self.shared.budgetings[name]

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
        if (ahead := self.shared.lengths.get(field.name)) and (ahead.tokenize or ahead.is_of_sound):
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
