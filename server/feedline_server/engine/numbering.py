"""Has one part of a source give its class fields as numbers, so that parts can be matched."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from feedline._parts import declarations_of
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.engine.source_fields import source_schema
from feedline_server.sources.base import DEFAULT_OPTIONS, Reader, ReadOptions, Samples
from feedline_server.sources.wrapper import Wrapper
from feedline_server.system.context import Context
from feedline_server.types.base import Schema, field_of, hollow, of_type
from feedline_server.types.classes import Class, classes_of
from feedline_server.types.json_arrays import adapted


def numbered(reader: Reader, source: pb.Source, context: Context) -> Reader:
    names = [each.field for each in declarations_of(source) if each.kind == pb.KIND_CLASS]
    if not reader.info.schema.keys() & names:
        return reader
    schema = source_schema(source, reader, context, only_known=True)
    return _Numbered(reader, {name: schema[name] for name in of_type(schema, Class)})


class _Numbered(Wrapper):
    def __init__(self, part: Reader, fields: Schema) -> None:
        self._fields, info = fields, part.info
        named = {name: info.classes_of(name) for name in info.schema}
        super().__init__(
            part,
            schema=info.schema | {n: field_of(n, f.dtype, f.shape) for n, f in fields.items()},
            classes=next(filter(None, map(classes_of, fields.values())), info.classes),
            classes_by_field=named | {name: classes_of(field) for name, field in fields.items()},
        )

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        samples = super().read(records, options)
        for name in filter(options.wants, self._fields):
            column = samples.columns[name]
            samples.columns[name] = adapted(self._fields[name], column, samples.failures)
        return samples

    def examples(self) -> list[Mapping[str, Any]]:
        return [
            {
                name: hollow(each.shape[: len(field.shape)], np.int64)
                if (field := self._fields.get(name))
                else each
                for name, each in example.items()
            }
            for example in super().examples()
        ]
