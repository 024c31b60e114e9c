"""An open data set with its ops: all that is the same for every batch."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from feedline.errors import SpecError, printable
from feedline.fields import Array, Csr, Ragged
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range
from feedline.wire.layout import check_size
from feedline_server.codecs.images import inspect
from feedline_server.engine.stages import (
    SLICE_BYTES,
    MapForms,
    Plan,
    Stages,
    TooLargeError,
    Tools,
)
from feedline_server.plan.buckets import Buckets
from feedline_server.plan.draws import Draws
from feedline_server.plan.order import ids_at
from feedline_server.sources.base import Reader
from feedline_server.storage import index
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context, on_own_thread
from feedline_server.usercode.dataset import DatasetReader
from feedline_server.usercode.forms import probe_ids

_HEADERS_AT_ONCE, _BYTES_AT_ONCE = 64, 16 << 20


class CompiledPipeline:
    """`forms` are those of an earlier compilation, which spares trying its Maps."""

    def __init__(
        self,
        pipeline: pipeline_pb2.Pipeline,
        reader: Reader,
        tools: Tools,
        context: Context,
        forms: MapForms | None = None,
    ) -> None:
        self.reader = reader
        self.tools = tools
        self.stages = Stages(pipeline.ops, reader, tools)
        self._buckets: dict[bytes, Buckets] = {}
        self._image_sizes: Array | None = None
        self._measuring = threading.Lock()
        self._measured = Activity()
        if forms:
            self.stages.forms = forms
        else:
            self.stages.learn_forms(partial(self._on_probes, context), context)
        # Even a batch of no samples has every field's form, and meets any error of the ops' order.
        ids = np.empty(0, np.int64)
        with as_data_errors():
            samples = reader.read(ids)
        plan = self.stages.plan(samples, Draws(0, 0, ids), context, pb.Timing())
        self.has_images = samples.images is not None
        # Whether a sample takes far longer to make than to copy.
        self.is_costly = (
            self.has_images or self.stages.runs_users_code or isinstance(reader, DatasetReader)
        )
        self.finishes = {each.name: each.geometry.finish for each in plan.pictures}
        self.fields = {name: self._field(name, plan) for name in plan.columns}

    def describe(self) -> pb.Description:
        reader = self.reader
        return pb.Description(
            size=reader.size,
            fields=self.fields.values(),
            classes=reader.classes,
            fingerprint=reader.fingerprint,
            stamp=reader.stamp,
            warnings=map(printable, reader.warnings),
        )

    def in_slices(self, ids: Array, context: Context, work: Callable[[slice], None]) -> None:
        """Calls `work` for runs of these samples in turn, each within the context's memory."""
        stored, first = self.reader.bytes_in_hand(ids), 0
        if not isinstance(self.reader, DatasetReader):  # Its sizes are only estimates.
            check_size(int(stored.sum()))
        while True:
            needs = np.cumsum(stored[first:] + self.stages.held_bytes)
            least, whole = needs[[0, -1]].tolist() if len(needs) else (0, 0)
            with context.memory(max(least, min(whole, SLICE_BYTES)), least) as granted:
                stop = first + int(np.searchsorted(needs, granted, "right"))
                with contextlib.suppress(TooLargeError):
                    work(slice(first, stop))
                    first = stop
            if first == len(ids):
                return

    def ids_at(
        self, order: pb.Order, epoch: int, positions: Array, context: Context | None = None
    ) -> Array:
        if not order.bucket_by:
            return ids_at(order, epoch, self.reader.size, positions)
        key = order.SerializeToString()
        if (buckets := self._buckets.get(key)) is None:
            check_range("bucket_ranks", order.bucket_ranks, 1, limits.WORLD_SIZE)
            check_range("a bucketed step", order.bucket_step, order.bucket_ranks, limits.BATCH_SIZE)
            field = self.fields.get(order.bucket_by)
            if field is None or field.form == pb.FORM_DENSE:
                raise SpecError(
                    f"this pipeline has no ragged field {order.bucket_by!r} to bucket by"
                )
            buckets = Buckets(order, self.reader.size, partial(self._measure, field))
            if field.kind in ("image", "mask"):
                self._measure_images(context or Context())
            # A resumed epoch and the next may differ, so two are enough.
            self._buckets = dict([*list(self._buckets.items())[-1:], (key, buckets)])
        return buckets.ids_at(epoch, positions)

    def _on_probes(self, context: Context, work: Callable[[Array], None]) -> None:
        ids = probe_ids(self.reader.size)
        self.in_slices(ids, context, lambda rows: work(ids[rows]))

    def _measure(self, field: pb.Field, ids: Array) -> tuple[Array, Array]:
        # As stored, so that changing the ops cannot change the order under a checkpoint.
        if field.kind in ("image", "mask"):
            assert self._image_sizes is not None
            width, height = self._image_sizes[ids].T
            return width / height, np.maximum(width / height, height / width)
        if self.stages.runs_users_code:
            raise SpecError("after a Map, only images can be bucketed")
        lengths = self.reader.lengths(field.name, ids)
        return lengths, lengths

    def _measure_images(self, context: Context) -> None:
        """It may read the whole data set. That goes on, and is kept, after a cancellation."""
        reader, activity = self.reader, self._measured

        def measure() -> None:
            with self._measuring, as_data_errors():
                if self._image_sizes is None:
                    self._image_sizes = reader.known_sizes()
                if self._image_sizes is None:
                    identity = ["image sizes", reader.name(0), reader.fingerprint]
                    build = partial(_read_sizes, reader, activity)
                    self._image_sizes = index.cached(identity, reader.stamp, build, activity)[
                        "sizes"
                    ]

        context.result_of(on_own_thread(measure), activity)

    def _field(self, name: str, plan: Plan) -> pb.Field:
        column, form = plan.columns[name], pb.FORM_DENSE
        pictures = next((each for each in plan.pictures if each.name == name), None)
        kind = self.stages.kinds.get(name, "plain") if "boxes" in plan.columns else "plain"
        if pictures is not None:
            kind = "image"
        elif name == "tokens" or (name == "mask" and plan.pictures):
            kind = name
        shape: tuple[int, ...]
        if isinstance(column, Csr):
            form, dtype, shape = pb.FORM_CSR, column.data.dtype, column.shape[1:]
        elif isinstance(column, Ragged):
            form, dtype, shape = pb.FORM_RAGGED, column.values.dtype, (-1,) * column.shapes.shape[1]
        else:
            dtype, shape = column.dtype, column.shape[1:]
        if form == pb.FORM_RAGGED and kind == "boxes":
            shape = (-1, 4)
        elif form == pb.FORM_RAGGED and pictures is not None:
            shape = pictures.geometry.finish.shapes(np.array([[-1, -1]]))[0].tolist()
        spare = -1 if kind in ("boxes", "per-box") and dtype.kind in "if" else 0
        fill = self.reader.fills.get(name, 255 if kind == "mask" and dtype.kind in "iu" else spare)
        return pb.Field(name=name, kind=kind, form=form, dtype=dtype.name, shape=shape, fill=fill)


def _read_sizes(reader: Reader, activity: Activity) -> index.Index:
    sizes, first = np.ones((reader.size, 2), np.int64), 0
    with activity.stage("measuring the images, to bucket them", reader.size, "images"):
        while len(ids := np.arange(first, min(first + _HEADERS_AT_ONCE, reader.size))):
            ids = ids[: 1 + np.searchsorted(np.cumsum(reader.bytes_in_hand(ids)), _BYTES_AT_ONCE)]
            # A bad image will be reported at its own step.
            sizes[ids] = inspect(reader.read(ids).images or ())[0].upright_sizes
            activity.advance(len(ids), "images")
            first += len(ids)
    return {"sizes": sizes}
