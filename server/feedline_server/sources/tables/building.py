"""Builds the index of one of a table's files, and finds the types that all its files fit."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.errors import DataError, SpecError
from feedline.fields import Array, offsets_of
from feedline.wire import layout
from feedline_server.sources.tables import columns
from feedline_server.sources.tables.formats import contents_of
from feedline_server.sources.tables.request import PATH, TEXT, Request, enclosing
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage

_RESERVED = (layout.IDS, layout.VALID, layout.POSITIONS)


def build(storage: Storage, path: str, request: Request) -> Index:
    """One row of Parquet costs its whole row group, so the chosen columns are unpacked."""
    pieces: dict[str, list[columns.Flat]] = {}
    count, wanted = 0, _schema_in(request.types) if request.types else None
    with contents_of(storage, path, request) as contents:
        # An empty batch comes first, so that a file with no rows has its fields too.
        empty = [pa.nulls(0, each.type) for each in contents.schema]
        for batch in itertools.chain(
            [pa.record_batch(empty, schema=contents.schema)], contents.batches
        ):
            fields = _fields_of(batch, request, path)
            if wanted is not None:
                fields = {each.name: _as(fields, each, len(batch), path) for each in wanted}
            if not pieces:
                types = pa.schema([(name, each.type) for name, (_, each) in fields.items()])
                origins = {name: column for name, (column, _) in fields.items()}
            for name, (column, array) in fields.items():
                pieces.setdefault(name, []).append(_flat(name, column, array, request, path))
            count += len(batch)
            storage.activity.advance()
    index: Index = {"forms": {name: each[0].form for name, each in pieces.items()}}
    hashed = []
    for name in list(pieces):
        arrays = _joined(pieces.pop(name))
        hashed += [] if name.endswith(PATH) else [a for key, a in arrays.items() if key != "shapes"]
        index |= {f"{key} {name}": a for key, a in arrays.items() if key != "faults" or a.any()}
    described = _features_in(contents.schema)
    features = {name: _feature(described, column) for name, column in origins.items()}
    return index | {
        "count": count,
        "fingerprint": digest(*hashed),
        "lines": contents.lines,
        "types": types.serialize().to_pybytes().hex(),
        "names": list(contents.names),
        "is_spreadsheet": contents.is_spreadsheet,
        "classes": {n: list(map(str, f["names"])) for n, f in features.items() if f.get("names")},
        # Audio and video are stored as images are.
        "other_media": {
            n: f["_type"] for n, f in features.items() if f.get("_type", "Image") != "Image"
        },
        "units": {each.name: unit for each in types if (unit := _unit_of(each.type))},
        "placeholders": [n for n, column in origins.items() if column in contents.placeholders],
        "hollow": [each.name for each in types if _is_hollow(each.type)],
        "refusals": list(contents.refusals),
        "valid_json": contents.has_encoded_json,
    }


def _fields_of(batch: Any, request: Request, path: str) -> dict[str, tuple[str, Any]]:
    """For each chosen field: the column that it comes from, and its values."""
    named = list(zip(names := batch.schema.names, batch.columns, strict=True))
    named += [(n, pa.repeat(v, len(batch))) for n, v in request.constants.items() if n not in names]
    # Each leaf, under its own name and under those of the structs that it is in.
    within: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
    for column, values in named:
        for name, array in columns.leaves(column, values, request):
            owners = enclosing(name.removesuffix(PATH))
            for owner in ("", *(each for each in owners if len(each) >= len(column) and each)):
                within[owner].append((name, array))
    chosen = [
        (field + name.removeprefix(column), name, array)
        for column, field in request.columns or [("", "")]
        for name, array in within[column]
    ]
    # A file in which a struct is always null, or a list always empty, shows none of its members.
    hollow = {name: array for name, array in within[""] if _is_hollow(array.type)}
    for column, field in request.columns:
        if not within[column] and (outer := hollow.keys() & enclosing(column)):
            chosen.append((field, column, hollow[max(outer)]))
    fields = {}
    for field, name, array in chosen:
        if field in fields or field in _RESERVED:
            raise DataError(
                f"{path} has two columns named {field!r}, or that name is taken; rename one, or "
                "leave it out with columns="
            )
        fields[field] = name, array
    return fields


def _is_hollow(kind: Any) -> bool:
    """Whether it is only nulls or empty lists, which another file may show to be of any type."""
    return _is_hollow(kind.value_type) if hasattr(kind, "value_type") else bool(kind == pa.null())


def _as(fields: dict[str, tuple[str, Any]], wanted: Any, rows: int, path: str) -> tuple[str, Any]:
    owners = (fields[name][1] for name in enclosing(wanted.name) if name in fields)
    empty = next((each for each in owners if _is_hollow(each.type)), pa.nulls(rows))
    column, array = fields.get(wanted.name, (wanted.name, empty))
    try:
        return column, array.cast(wanted.type)
    except pa.ArrowException as error:
        raise DataError(
            f"{path}: its column {column!r} does not fit {wanted.type}, as the other files have it "
            f"({error}); store it alike in all"
        ) from None


def _flat(name: str, column: str, array: Any, request: Request, path: str) -> columns.Flat:
    if (value := request.fill_null.get(name, request.fill_null.get(column))) is not None:
        try:
            array = columns.filled(array, value)
        except (pa.ArrowException, OverflowError):
            raise SpecError(
                f"fill_null has {value!r:.60} for {name!r}, which is {array.type} in {path}"
            ) from None
    is_list = column.removesuffix(PATH) in request.lists
    if is_list and array.type == pa.null():
        array = array.cast(pa.large_list(pa.null()))
    has_items = is_list and pa.types.is_large_list(array.type)
    try:
        return columns.flat_items(array) if has_items else columns.flat(array)
    except TypeError:
        raise DataError(
            f"{path}: the column {column!r}, of {array.type}, is not numbers, text, bytes, times "
            "or lists of them; leave it out with columns="
        ) from None


def _joined(pieces: Sequence[columns.Flat]) -> dict[str, Array]:
    arrays = {
        "values": np.concatenate([each.values for each in pieces]),
        "faults": np.concatenate([each.faults for each in pieces]),
    }
    if counts := [each.counts for each in pieces if each.counts is not None]:
        arrays["lists"] = offsets_of(np.concatenate(counts))
    if pieces[0].sizes is None:
        return arrays
    sizes = np.concatenate([each.sizes for each in pieces if each.sizes is not None])
    if sizes.ndim == 1:
        return arrays | {"offsets": offsets_of(sizes)}
    return arrays | {"offsets": offsets_of(sizes.prod(axis=1)), "shapes": sizes}


def _features_in(schema: Any) -> Any:
    """What Hugging Face's library says of the columns."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        return json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    return {}


def _unit_of(kind: Any) -> str:
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    if pa.types.is_date(kind):
        return "days" if kind == pa.date32() else "ms"
    return str(getattr(kind, "unit", ""))


def _feature(found: Any, column: str) -> dict[str, Any]:
    try:
        for step in [column] if column in found else column.split("."):
            found = _without_lists(found[step])
        return dict(found)
    except (LookupError, TypeError, ValueError):
        return {}


def _without_lists(feature: Any) -> Any:
    while isinstance(feature, list) or "feature" in feature:
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    return feature


def _schema_in(types: str) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(types)))


def common_types(paths: Sequence[str], indexes: Sequence[Index]) -> tuple[str, list[str], set[str]]:
    """The types that fit all the files, the fields that must be text, and the types to change."""
    firsts = {
        (index["types"], *index["placeholders"]): (path, index)
        for path, index in zip(paths, indexes, strict=True)
    }
    common: dict[str, tuple[Any, str, bool]] = {}
    for (types, *placeholders), (path, index) in firsts.items():
        for field in _schema_in(types):
            field = field.with_type(pa.null()) if field.name in placeholders else field
            own = field, path, index["is_spreadsheet"]
            common[field.name] = _united(common.get(field.name, own), own)
    structs = {owner for name in common for owner in enclosing(name)[:-1]}
    common = {n: f for n, f in common.items() if not (n in structs and _is_hollow(f[0].type))}
    words = {n for key, (_, each) in firsts.items() for n in key[1:] if _is_text(each, n)}
    schema = pa.schema(
        field.with_type(pa.large_string())
        if field.name in words and field.type == pa.null()
        else field
        for field, *_ in common.values()
    )
    texts = [each.name for each in schema if each.type == pa.large_string()]
    unfit = {types for types, *_ in firsts if set(_schema_in(types)) != set(schema)}
    return schema.serialize().to_pybytes().hex(), texts, unfit


def _is_text(index: Index, name: str) -> bool:
    return bool(index["forms"][name][0] == TEXT)


def _united(one: tuple[Any, str, bool], other: tuple[Any, str, bool]) -> tuple[Any, str, bool]:
    """Each is a field, a file that has it, and whether that is a spreadsheet."""
    try:
        schemas = [pa.schema([field]) for field, *_ in (one, other)]
        field = pa.unify_schemas(schemas, promote_options="permissive").field(0)
        return field, *(one if field == one[0] else other)[1:]
    except pa.ArrowException:
        # A spreadsheet's numbers are text as well.
        for text, sheet in itertools.permutations((one, other)):
            if text[0].type == pa.large_string() and sheet[2]:
                return text
        raise DataError(
            f"the column {one[0].name!r} is {one[0].type} in {one[1]}, and {other[0].type} in "
            f"{other[1]}; store it alike in all, or leave it out with columns="
        ) from None


def _texts_of(indexes: Sequence[Index], name: str) -> Iterator[Any]:
    for index in indexes:
        offsets, values = (pa.py_buffer(index[f"{key} {name}"]) for key in ("offsets", "values"))
        texts = pa.LargeStringArray.from_buffers(index["count"], offsets, values)
        yield pc.utf8_trim_whitespace(texts)


def class_codes(indexes: Sequence[Index], name: str) -> Index:
    """The sorted names in a column of text, and each row's number among them or else -1."""
    texts = pa.chunked_array(list(_texts_of(indexes, name)))
    names = sorted(set(pc.unique(texts).to_pylist()) - {""})
    codes = pc.index_in(texts, pa.array(names, pa.large_string())).fill_null(-1)
    return {"names": names, "codes": np.asarray(codes)}
