"""Ops on tokens and other lists."""

from __future__ import annotations

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Column, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.ops.base import ColumnOp, Warnings
from feedline_server.plan.draws import Draws
from feedline_server.schema import Schema, listed


class Truncate(ColumnOp[pb.Truncate]):
    def acts_on(self, schema: Schema, warnings: Warnings) -> list[str]:
        name = self.arguments.field
        if name not in schema or schema[name].shape != (-1,) or schema[name].follows:
            raise SpecError(
                f"Truncate needs {name!r} to be a ragged list, among {listed(schema)}; "
                "pass another field="
            )
        if schema[name].kind == "text":
            raise SpecError(f"Truncate would cut the text {name!r} inside a character")
        return [name]

    def convert(self, column: Column, draws: Draws) -> Ragged:
        assert isinstance(column, Ragged)
        length = self.arguments.length
        places = np.arange(len(column.values)) - np.repeat(column.offsets[:-1], column.shapes[:, 0])
        return Ragged(column.values[places < length], np.minimum(column.shapes, length))
