"""An open data set with its ops: all that is the same for every batch."""

from __future__ import annotations

import functools
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import SpecError, printable
from feedline.fields import Array, Csr, Ragged
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits
from feedline.wire.spec import check_range, member_of
from feedline_server.backends.headers import BadImageError, inspect
from feedline_server.batching.pictures import Pictures
from feedline_server.geometry.draws import Draws
from feedline_server.plan.buckets import Buckets
from feedline_server.plan.order import ids_at
from feedline_server.readers import index
from feedline_server.readers.base import Reader, Samples
from feedline_server.readers.storage import as_data_errors

_HEADERS_AT_ONCE = 64


class Recipe:
    def __init__(self, pipeline: pipeline_pb2.Pipeline, reader: Reader) -> None:
        self.reader = reader
        self._ops = list(pipeline.ops)
        self._buckets: dict[bytes, Buckets] = {}
        # A batch of no samples has every field's form, and meets every error of the ops' order.
        no_ids = np.empty(0, np.int64)
        with as_data_errors():
            columns, pictures = self.plan(reader.read(no_ids), Draws(0, 0, no_ids))
        self.fields = {name: self._field(name, each, pictures) for name, each in columns.items()}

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

    def plan(self, samples: Samples, draws: Draws) -> tuple[dict[str, Any], Pictures | None]:
        """The columns under the ops, and what will fill those that are blank."""
        if samples.images is not None:
            pictures = Pictures(self.reader, samples, self._ops, draws)
            return pictures.columns(), pictures
        columns = dict(samples.columns)
        for op in map(member_of, self._ops):
            tokens = columns.get("tokens")
            if not (isinstance(op, pipeline_pb2.Truncate) and isinstance(tokens, Ragged)):
                raise SpecError(
                    f"{op.DESCRIPTOR.name} has nothing to act on in {', '.join(columns)}"
                )
            columns["tokens"] = _truncated(tokens, op.length)
        return columns, None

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
        lengths = self.reader.lengths(field.name, ids)
        return lengths, lengths

    @functools.cached_property
    def _image_sizes(self) -> Array:
        reader = self.reader
        if (sizes := reader.known_sizes()) is None:
            identity = ["image sizes", reader.name(0), reader.fingerprint]
            sizes = index.cached(identity, reader.stamp, partial(_read_sizes, reader))["sizes"]
        return sizes

    def _field(self, name: str, column: Any, pictures: Pictures | None) -> pb.Field:
        kind, form = self.reader.kinds.get(name, "plain"), pb.FORM_DENSE
        shape: tuple[int, ...]
        if isinstance(column, Csr):
            form, dtype, shape = pb.FORM_CSR, column.data.dtype, column.shape[1:]
        elif isinstance(column, Ragged):
            form, dtype, shape = pb.FORM_RAGGED, column.values.dtype, (-1,) * column.shapes.shape[1]
        else:
            dtype, shape = column.dtype, column.shape[1:]
        if pictures is not None and name in ("image", "mask"):
            kind = name
        if form == pb.FORM_RAGGED and kind == "boxes":
            shape = (-1, 4)
        elif form == pb.FORM_RAGGED and kind == "image" and pictures is not None:
            shape = pictures.scene.finish.shapes(np.array([[-1, -1]]))[0].tolist()
        fill = self.reader.fills.get(name, 0)
        return pb.Field(name=name, kind=kind, form=form, dtype=dtype.name, shape=shape, fill=fill)


def _truncated(tokens: Ragged, length: int) -> Ragged:
    places = np.arange(len(tokens.values)) - np.repeat(tokens.offsets[:-1], tokens.shapes[:, 0])
    return Ragged(tokens.values[places < length], np.minimum(tokens.shapes, length))


def _read_sizes(reader: Reader) -> index.Index:
    sizes = np.ones((reader.size, 2), np.int64)
    for first in range(0, reader.size, _HEADERS_AT_ONCE):
        ids = np.arange(first, min(first + _HEADERS_AT_ONCE, reader.size))
        for sample_id, data in zip(ids, reader.read(ids).images or (), strict=True):
            try:
                sizes[sample_id] = inspect(data).upright_size
            except BadImageError:  # It will be reported at its own step.
                continue
    return {"sizes": sizes}
