"""An open data set with its ops: all that is the same for every batch."""

from __future__ import annotations

import numpy as np

from feedline.errors import printable
from feedline.fields import Column, Ragged
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline_server.geometry import ops
from feedline_server.geometry.draws import Draws
from feedline_server.geometry.scene import Scene
from feedline_server.readers.base import Reader
from feedline_server.readers.storage import as_data_errors


class Recipe:
    def __init__(self, pipeline: pipeline_pb2.Pipeline, reader: Reader) -> None:
        self.ops = list(pipeline.ops)
        self.reader = reader
        # A batch of no samples has every field's form, and meets every error of the ops' order.
        no_ids = np.empty(0, np.int64)
        scene = Scene(np.empty((0, 2), np.int64))
        ops.apply(self.ops, scene, Draws(0, 0, no_ids))
        self.image = pb.Field(
            name="image",
            kind="image",
            form=pb.FORM_RAGGED if scene.fixed_size is None else pb.FORM_DENSE,
            dtype=scene.finish.dtype.name,
            shape=scene.finish.shapes(np.array([scene.fixed_size or (-1, -1)]))[0].tolist(),
        )
        with as_data_errors():
            columns = reader.read(no_ids).columns
        self._fields = [self.image, *(_plain(name, column) for name, column in columns.items())]

    def describe(self) -> pb.Description:
        reader = self.reader
        return pb.Description(
            size=reader.size,
            fields=self._fields,
            classes=reader.classes,
            fingerprint=reader.fingerprint,
            warnings=map(printable, reader.warnings),
        )


def _plain(name: str, column: Column) -> pb.Field:
    if isinstance(column, Ragged):
        form, dtype, shape = pb.FORM_RAGGED, column.values.dtype, (-1,) * column.shapes.shape[1]
    else:
        form, dtype, shape = pb.FORM_DENSE, column.dtype, column.shape[1:]
    return pb.Field(name=name, kind="plain", form=form, dtype=dtype.name, shape=shape)
