"""An open data set with its ops: all that is the same for every batch."""

from __future__ import annotations

import functools
from functools import partial

import numpy as np

from feedline.errors import SpecError, printable
from feedline.fields import Array, Csr, Ragged
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range
from feedline_server.backends.images import inspect
from feedline_server.batching.stages import Plan, Stages, Tools
from feedline_server.geometry.draws import Draws
from feedline_server.plan.buckets import Buckets
from feedline_server.plan.order import ids_at
from feedline_server.readers import index, open_reader
from feedline_server.readers.base import Reader
from feedline_server.readers.storage import Storage, as_data_errors
from feedline_server.usercode.dataset import DatasetReader
from feedline_server.usercode.forms import probe_ids
from feedline_server.usercode.runner import Runner

_HEADERS_AT_ONCE = 64


def open_source(source: pipeline_pb2.Source, storage: Storage, runner: Runner) -> Reader:
    if source.HasField("dataset"):
        return DatasetReader(source.dataset, runner)
    return open_reader(source, storage)


class Recipe:
    def __init__(self, pipeline: pipeline_pb2.Pipeline, reader: Reader, tools: Tools) -> None:
        self.reader = reader
        self.tools = tools
        self.stages = Stages(pipeline.ops, reader, tools)
        self._buckets: dict[bytes, Buckets] = {}
        # Even a batch of no samples has every field's form, and meets every error of the ops'
        # order. Only users' functions have to be tried.
        ids = probe_ids(reader.size) if self.stages.runs_users_code else np.empty(0, np.int64)
        with as_data_errors():
            samples = reader.read(ids)
            plan = self.stages.plan(samples, Draws(0, 0, ids), pb.Timing())
        self.has_images = samples.images is not None
        # Whether a sample takes far longer to make than to copy.
        self.is_costly = (
            self.has_images or self.stages.runs_users_code or isinstance(reader, DatasetReader)
        )
        self.finishes = {each.name: each.scene.finish for each in plan.pictures}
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

    def ids_at(self, order: pb.Order, epoch: int, positions: Array) -> Array:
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
            # A resumed epoch and the next may differ, so two are enough.
            self._buckets = dict([*list(self._buckets.items())[-1:], (key, buckets)])
        return buckets.ids_at(epoch, positions)

    def _measure(self, field: pb.Field, ids: Array) -> tuple[Array, Array]:
        # As stored, so that changing the ops cannot change the order under a checkpoint.
        if field.kind in ("image", "mask"):
            width, height = self._image_sizes[ids].T
            return width / height, np.maximum(width / height, height / width)
        if self.stages.runs_users_code:
            raise SpecError("after a Map, only images can be bucketed")
        lengths = self.reader.lengths(field.name, ids)
        return lengths, lengths

    @functools.cached_property
    def _image_sizes(self) -> Array:
        reader = self.reader
        if (sizes := reader.known_sizes()) is None:
            identity = ["image sizes", reader.name(0), reader.fingerprint]
            sizes = index.cached(identity, reader.stamp, partial(_read_sizes, reader))["sizes"]
        return sizes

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
            shape = pictures.scene.finish.shapes(np.array([[-1, -1]]))[0].tolist()
        spare = -1 if kind in ("boxes", "per-box") and dtype.kind in "if" else 0
        fill = self.reader.fills.get(name, 255 if kind == "mask" and dtype.kind in "iu" else spare)
        return pb.Field(name=name, kind=kind, form=form, dtype=dtype.name, shape=shape, fill=fill)


def _read_sizes(reader: Reader) -> index.Index:
    sizes = np.ones((reader.size, 2), np.int64)
    for first in range(0, reader.size, _HEADERS_AT_ONCE):
        ids = np.arange(first, min(first + _HEADERS_AT_ONCE, reader.size))
        # A bad image will be reported at its own step.
        sizes[ids] = inspect(reader.read(ids).images or ())[0].upright_sizes
    return {"sizes": sizes}
