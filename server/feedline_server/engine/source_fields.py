"""Types a source's fields, which for declared ones takes a look at the data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import printable
from feedline.fields import Array, Csr
from feedline.spec.parts import declarations_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline.wire.layout import Listed
from feedline_server.engine.lists import as_listed, without_rows
from feedline_server.engine.passes import each_unit, watched
from feedline_server.sources.base import Reader, ReadOptions, Unit, check_class_names, examples_of
from feedline_server.storage.index import Index
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context
from feedline_server.types.base import (
    Encoding,
    Field,
    List,
    Schema,
    of_type,
    probe_ids,
    rows_of,
)
from feedline_server.types.classes import Class, names_in
from feedline_server.types.image import Image
from feedline_server.types.inference import declared_in, probe_of, typed

_ROWS_AT_ONCE, _ROWS_OF_CODE_AT_ONCE = 4096, 64


def source_schema(
    source: pb.Source,
    reader: Reader,
    context: Context,
    exif: bool = True,
    only_known: bool = False,
) -> Schema:
    """With `only_known`, the declaration of a field that it lacks is passed over."""
    declared = declared_in(declarations_of(source))
    declared = {
        name: each
        for name, each in declared.items()
        if (name in reader.info.schema or not only_known)
        and (name, each.kind) not in reader.info.applied
    }
    kinds = {name: field.type.kind for name, field in reader.info.schema.items()}
    kinds |= {name: each.kind for name, each in declared.items()}
    with as_data_errors():
        examples = examples_of(reader) or (_first_reads(reader, context, exif) if declared else ())
        probes = [probe_of(each, kinds, exif) for each in examples]
        origin = member_of(source).DESCRIPTOR.name
        schema = typed(
            reader.info.schema, declared, probes, origin, image_name=image_name_of(reader)
        )
        return {name: _with_classes(field, reader, context) for name, field in schema.items()}


def image_name_of(reader: Reader) -> str:
    """The name that makes a field an image, when a source or a Map gives RGB pixels under it."""
    return next(iter(of_type(reader.info.schema, Image)), "image")


def _first_reads(reader: Reader, context: Context, exif: bool) -> Iterator[Mapping[str, Any]]:
    """One at a time, as a sample may be large."""
    for record in probe_ids(
        min(count := reader.info.ids.record_count, reader.info.placement.probed or count)
    ):
        context.check()
        samples = reader.read(np.array([record]), ReadOptions(context=context, exif=exif))
        if not samples.failures:
            columns = samples.columns.items()
            yield {
                name: rows_of(each.items) if isinstance(each, Listed) else rows_of(each)[0]
                for name, each in columns
                if not isinstance(each, Csr)
            }


def _with_classes(field: Field, reader: Reader, context: Context) -> Field:
    if not isinstance(own := field.item.type, Class):
        return field
    stated = tuple(reader.info.classes_of(field.name))
    if field.encoding == Encoding.NAMES:
        own = replace(own, names=own.names or _sorted_names(field, reader, context))
    elif not own.names:
        own = replace(own, names=stated)
    else:
        # With no names in the source, classes such as 3, 7 and 10 stand for those stored numbers.
        are_numbers = all(re.fullmatch(r"-?\d+", name) for name in own.names)
        own = replace(own, stored_names=stated or (() if are_numbers else own.names))
    return field.with_type(item=own) if isinstance(field.type, List) else replace(field, type=own)


def _sorted_names(field: Field, reader: Reader, context: Context) -> tuple[str, ...]:
    """It reads the field of every sample once. Users' code is run each time."""

    def build(unit: Unit, records: Array) -> Index:
        found = set[str]()
        for first in range(0, len(records), step):
            context.check()
            options = ReadOptions(context=context, only=[name], is_scan=True)
            samples = reader.read(own := records[first : first + step], options)
            column, failures = samples.columns[name], samples.failures
            if isinstance(field.type, List):
                column = without_rows(as_listed(field, column, failures), failures).items
                failures = {}
            names = names_in(column)
            found.update(*(each for row, each in enumerate(names) if row not in failures))
            check_class_names(name, found)
            storage.activity.advance(len(own), "samples")
        return {"names": sorted(found)}

    name, step = field.name, _ROWS_OF_CODE_AT_ONCE if reader.info.runs_code else _ROWS_AT_ONCE
    storage = reader.info.storage.for_source(Activity())
    doing, work = f"finding the classes of {printable(name)}", isinstance(field.type, List)
    with watched(context, storage.activity):
        done = each_unit(reader, [name], "classes", work, build, storage, doing, is_exact=True)
    names = {each for piece in filter(None, done.pieces) for each in piece.values["names"]}
    check_class_names(name, names)
    return tuple(sorted(names))
