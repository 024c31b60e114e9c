"""Types a source's fields, which for declared ones takes a look at the data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from feedline._parts import declarations_of
from feedline.errors import printable
from feedline.fields import Array, Csr
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline_server.kinds.base import rows_of
from feedline_server.kinds.classes import names_in
from feedline_server.kinds.typing import declared_in, probe_of, typed
from feedline_server.schema import NAMES, Field, Schema, probe_ids
from feedline_server.sources.base import Reader, Reading, check_class_names
from feedline_server.storage import index
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context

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
    declared = {n: each for n, each in declared.items() if n in reader.schema or not only_known}
    kinds = {name: field.kind for name, field in reader.schema.items()}
    kinds |= {name: each.kind for name, each in declared.items()}
    with as_data_errors():
        examples = reader.examples() or (_first_reads(reader, context, exif) if declared else ())
        probes = [probe_of(each, kinds, exif) for each in examples]
        origin = member_of(source).DESCRIPTOR.name
        schema = typed(reader.schema, declared, probes, origin, image_name=image_name_of(reader))
        return {
            name: _with_classes(field, source, reader, context) if field.kind == "class" else field
            for name, field in schema.items()
        }


def image_name_of(reader: Reader) -> str:
    """The name that makes a field an image, when a source or a Map gives RGB pixels under it."""
    return next((name for name, field in reader.schema.items() if field.kind == "image"), "image")


def _first_reads(reader: Reader, context: Context, exif: bool) -> Iterator[Mapping[str, Array]]:
    """One at a time, as a sample may be large."""
    for record in probe_ids(reader.record_count):
        context.check()
        samples = reader.read(np.array([record]), Reading(context=context, exif=exif))
        if not samples.failures:
            columns = samples.columns.items()
            yield {name: rows_of(each)[0] for name, each in columns if not isinstance(each, Csr)}


def _with_classes(field: Field, source: pb.Source, reader: Reader, context: Context) -> Field:
    if field.encoding == NAMES:
        return replace(
            field, classes=field.classes or _sorted_names(field, source, reader, context)
        )
    stated = tuple(reader.classes_of(field.name))
    if not field.classes:
        return replace(field, classes=stated)
    # With no names in the source, classes such as 3, 7 and 10 stand for those stored numbers.
    are_numbers = all(re.fullmatch(r"-?\d+", name) for name in field.classes)
    return replace(field, stored_classes=stated or (() if are_numbers else field.classes))


def _sorted_names(
    field: Field, source: pb.Source, reader: Reader, context: Context
) -> tuple[str, ...]:
    """It reads the field of every sample, once on each host. Users' code is run each time."""
    activity = Activity()
    build = partial(_scan_names, field.name, reader, context, activity)
    try:
        if reader.runs_code:
            return tuple(build()["names"])
        written = member_of(source).SerializeToString(deterministic=True).hex()
        identity, state = ["classes", written, field.name], [reader.fingerprint, reader.stamp]
        return tuple(index.cached(identity, state, build, activity)["names"])
    finally:
        context.activity = None


def _scan_names(name: str, reader: Reader, context: Context, activity: Activity) -> index.Index:
    found: set[str] = set()
    step = _ROWS_OF_CODE_AT_ONCE if reader.runs_code else _ROWS_AT_ONCE
    with activity.stage(f"finding the classes of {printable(name)}", reader.size, "samples"):
        for first in range(0, reader.size, step):
            context.check()
            context.activity = activity
            ids = np.arange(first, min(first + step, reader.size))
            samples = reader.read(ids, Reading(ahead=True, context=context, only=[name]))
            names = names_in(samples.columns[name])
            found.update(*(own for row, own in enumerate(names) if row not in samples.failures))
            check_class_names(name, found)
            activity.advance(len(ids), "samples")
    return {"names": sorted(found)}
