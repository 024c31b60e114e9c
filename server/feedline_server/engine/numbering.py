"""Has one part of a source give its class fields as numbers, so that parts can be matched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from feedline._parts import declarations_of
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.engine.source_fields import source_schema
from feedline_server.engine.stages import adapted
from feedline_server.schema import Field, Schema, hollow, of_kind
from feedline_server.sources.base import ONE_OFF, Reader, Reading, Samples
from feedline_server.sources.wrapper import Wrapper
from feedline_server.system.context import Context


def numbered(reader: Reader, source: pb.Source, context: Context) -> Reader:
    names = [each.field for each in declarations_of(source) if each.kind == pb.KIND_CLASS]
    if not reader.schema.keys() & names:
        return reader
    schema = source_schema(source, reader, context, only_known=True)
    return _Numbered(reader, {name: schema[name] for name in of_kind(schema, "class")})


class _Numbered(Wrapper):
    def __init__(self, part: Reader, fields: Schema) -> None:
        super().__init__(part)
        self._fields = fields
        self.schema = part.schema | {n: Field(n, f.dtype, f.shape) for n, f in fields.items()}
        self.classes = next(
            (each.classes for each in fields.values() if each.classes), part.classes
        )

    def read(self, records: Array, reading: Reading = ONE_OFF) -> Samples:
        samples = super().read(records, reading)
        for name, field in self._fields.items():
            if reading.wants(name):
                samples.columns[name] = adapted(field, samples.columns[name], samples.failures)
        return samples

    def examples(self) -> list[Mapping[str, Array]]:
        return [
            {
                name: hollow(each.shape[: len(field.shape)], np.int64)
                if (field := self._fields.get(name))
                else each
                for name, each in example.items()
            }
            for example in self.part.examples()
        ]

    def classes_of(self, name: str) -> Sequence[str]:
        return self._fields[name].classes if name in self._fields else self.part.classes_of(name)
