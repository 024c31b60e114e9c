"""Types a source's fields, which for declared ones takes a look at the data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import printable
from feedline.fields import Csr
from feedline.spec.parts import declarations_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline.wire.layout import Listed
from feedline_server.engine.lists import as_listed, without_rows
from feedline_server.sources.base import Reader, ReadOptions, check_class_names, examples_of
from feedline_server.storage import index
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
        n: each for n, each in declared.items() if n in reader.info.schema or not only_known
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
        return {
            name: _with_classes(field, source, reader, context) for name, field in schema.items()
        }


def image_name_of(reader: Reader) -> str:
    """The name that makes a field an image, when a source or a Map gives RGB pixels under it."""
    return next(iter(of_type(reader.info.schema, Image)), "image")


def _first_reads(reader: Reader, context: Context, exif: bool) -> Iterator[Mapping[str, Any]]:
    """One at a time, as a sample may be large."""
    for record in probe_ids(reader.info.ids.record_count):
        context.check()
        samples = reader.read(np.array([record]), ReadOptions(context=context, exif=exif))
        if not samples.failures:
            columns = samples.columns.items()
            yield {
                name: rows_of(each.items) if isinstance(each, Listed) else rows_of(each)[0]
                for name, each in columns
                if not isinstance(each, Csr)
            }


def _with_classes(field: Field, source: pb.Source, reader: Reader, context: Context) -> Field:
    if not isinstance(own := field.item.type, Class):
        return field
    stated = tuple(reader.info.classes_of(field.name))
    if field.encoding == Encoding.NAMES:
        own = replace(own, names=own.names or _sorted_names(field, source, reader, context))
    elif not own.names:
        own = replace(own, names=stated)
    else:
        # With no names in the source, classes such as 3, 7 and 10 stand for those stored numbers.
        are_numbers = all(re.fullmatch(r"-?\d+", name) for name in own.names)
        own = replace(own, stored_names=stated or (() if are_numbers else own.names))
    return field.with_type(item=own) if isinstance(field.type, List) else replace(field, type=own)


def _sorted_names(
    field: Field, source: pb.Source, reader: Reader, context: Context
) -> tuple[str, ...]:
    """It reads the field of every sample, once on each host. Users' code is run each time."""
    activity = Activity()
    build = partial(_scan_names, field, reader, context, activity)
    try:
        if reader.info.runs_code:
            return tuple(build()["names"])
        written = member_of(source).SerializeToString(deterministic=True).hex()
        identity, state = (
            ["classes", written, field.name],
            [reader.info.fingerprint, reader.info.stamp],
        )
        return tuple(index.cached(identity, state, build, activity)["names"])
    finally:
        context.activity = None


def _scan_names(field: Field, reader: Reader, context: Context, activity: Activity) -> index.Index:
    name, found = field.name, set[str]()
    step = _ROWS_OF_CODE_AT_ONCE if reader.info.runs_code else _ROWS_AT_ONCE
    with activity.stage(f"finding the classes of {printable(name)}", reader.info.size, "samples"):
        for first in range(0, reader.info.size, step):
            context.check()
            context.activity = activity
            ids = np.arange(first, min(first + step, reader.info.size))
            samples = reader.read(ids, ReadOptions(ahead=True, context=context, only=[name]))
            column, failures = samples.columns[name], samples.failures
            if isinstance(field.type, List):
                column, failures = (
                    without_rows(as_listed(field, column, failures), failures).items,
                    {},
                )
            names = names_in(column)
            found.update(*(own for row, own in enumerate(names) if row not in failures))
            check_class_names(name, found)
            activity.advance(len(ids), "samples")
    return {"names": sorted(found)}
