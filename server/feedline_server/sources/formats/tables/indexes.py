"""Indexes each of a table's files, so that all have the same fields of the same types."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from feedline.errors import DataError, SpecError, needed
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.sources.base import OpenContext
from feedline_server.sources.formats.indexed import index_of_file, indexes_of
from feedline_server.sources.formats.tables import splits
from feedline_server.sources.formats.tables.stored import (
    AS_CLASS,
    AS_NAME,
    AS_NUMBER,
    AS_TEXT,
    PATH,
    Request,
    enclosing,
)
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage
from feedline_server.system.refusing import refuse

MEDIA_KINDS = (
    pb.KIND_IMAGE,
    pb.KIND_RASTER,
    pb.KIND_MASK,
    pb.KIND_INSTANCE_MASKS,
    pb.KIND_AUDIO,
    pb.KIND_VIDEO,
)
_INDEX_VERSION = 6
_TYPED_FILE = re.compile(r"\.(parquet|arrow|feather|jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)


def building() -> Any:
    needed("pyarrow", "table", "a table")
    return importlib.import_module("feedline_server.sources.formats.tables.building")


class IndexedTable(NamedTuple):
    paths: list[str]
    indexes: list[Index]
    request: Request


def index_table(source: pb.Table, opening: OpenContext) -> IndexedTable:
    storage, request = opening.storage, _request_of(source, opening)
    patterns = [source.pattern, *source.more_patterns]
    paths, starts = splits.files_of(storage, patterns, source.split, source.config)
    named = [column for column, _ in request.columns]
    texts = [name for name, role in request.roles.items() if role in (AS_TEXT, AS_NAME)]
    constants = splits.partitions(paths, starts, named, texts)
    chosen = [key for key in constants[0] if key in named or not named]
    requests = {
        path: dataclasses.replace(request, constants={key: own[key] for key in chosen})
        for path, own in zip(paths, constants, strict=True)
    }
    indexes = indexes_of(storage, paths, lambda path: _index_of(storage, path, requests[path]))
    for refusal in (each for index in indexes for each in index["refusals"]):
        refuse(DataError(refusal))
    _check_columns(paths, indexes, request, list(constants[0]))
    if len({index["types"] for index in indexes}) > 1:
        types, texts, unfit = building().common_types(paths, indexes)
        for number, (path, index) in enumerate(zip(paths, indexes, strict=True)):
            if index["types"] in unfit:
                own = {name: request.roles.get(name) for name in texts}
                roles = {
                    n: AS_NAME if role == AS_CLASS else role or AS_TEXT for n, role in own.items()
                }
                roles = dict.fromkeys(index["placeholders"], AS_NUMBER) | roles
                again = dataclasses.replace(
                    requests[path], types=types, roles=request.roles | roles
                )
                indexes[number] = _index_of(storage, path, again)
    return IndexedTable(paths, indexes, request)


def index_columns(storage: Storage, table: IndexedTable, names: Sequence[str]) -> list[Index]:
    """For each file, an index of those of these columns that it has, whether chosen or not."""
    indexes = []
    for path, index in zip(table.paths, table.indexes, strict=True):
        columns = [(name, name) for name in names if name in index["names"]]
        if columns and table.request.columns:
            request = dataclasses.replace(table.request, columns=columns, fill_null={}, roles={})
            with contextlib.suppress(DataError):  # Then they are no times.
                index = _index_of(storage, path, request)
        indexes.append(index)
    return indexes


def _request_of(source: pb.Table, opening: OpenContext) -> Request:
    columns = list(zip(source.columns, source.fields or source.columns, strict=True))
    column_of = {field: column for column, field in columns}
    declared = [(column_of.get(each.field, each.field), each) for each in opening.declared]
    return Request(
        columns,
        lists=[column for column, each in declared if each.is_list],
        json=[column for column, each in declared if each.kind == pb.KIND_JSON],
        fill_null=json.loads(source.fill_null or "{}"),
        roles={each.field: _role_of(each) for each in opening.declared},
        delimiter=source.delimiter,
        decimal=source.decimal,
        header=list(source.header),
        skip_rows=source.skip_rows if source.HasField("skip_rows") else None,
        quoting=source.quoting if source.HasField("quoting") else None,
        extra_rows=source.extra_rows,
    )


def _role_of(declared: pb.Declaration) -> str:
    if declared.is_list or declared.kind == pb.KIND_JSON:
        return AS_TEXT
    if declared.kind == pb.KIND_CLASS:
        # If a class is named "1", a cell of 1 means that class, and not the second.
        has_digits = any(re.fullmatch(r"-?\d+", name) for name in declared.classes)
        return AS_NAME if has_digits else AS_CLASS
    return AS_NAME if declared.kind in MEDIA_KINDS else AS_TEXT * (declared.kind == pb.KIND_TEXT)


def _index_of(storage: Storage, path: str, request: Request) -> Index:
    if _TYPED_FILE.search(path):  # So that its index serves whatever is declared.
        request = dataclasses.replace(request, roles={})
    options = ["table", _INDEX_VERSION, dataclasses.asdict(request)]
    return index_of_file(storage, path, options, partial(_build, storage, path, request))


def _build(storage: Storage, path: str, request: Request) -> Index:
    index: Index = building().build(storage, path, request)
    return index


def _check_columns(
    paths: Sequence[str], indexes: Sequence[Index], request: Request, of_folders: Sequence[str]
) -> None:
    owners = {
        name: path for path, index in zip(paths, indexes, strict=True) for name in index["forms"]
    }
    given = {each for name in owners for each in enclosing(name)}
    for column, field in request.columns:
        if field not in given:
            names = ", ".join([*indexes[0]["names"], *of_folders][:100])
            raise DataError(f"{paths[0]} has no column {column!r}; it has {names}")
    # A spreadsheet's short rows may lack a column that is not chosen.
    others = indexes[0]["names"] if indexes[0]["is_spreadsheet"] else ()
    if unknown := request.fill_null.keys() - {*owners, *dict(request.columns), *others}:
        raise SpecError(
            f"fill_null names {min(unknown)!r}, but {paths[0]} gives the fields "
            f"{', '.join(name for name in owners if not name.endswith(PATH))}"
        )
    hollow = {name for index in indexes for name in index["hollow"]}
    structs = hollow & {owner for name in owners for owner in enclosing(name)[:-1]}
    for path, index in zip(paths, indexes, strict=True):
        lacking = [n for n in owners if n not in index["forms"] and n not in request.fill_null]
        lacking = [
            n for n in lacking if n not in structs and not {*enclosing(n)} & {*index["hollow"]}
        ]
        if lacking := [name for name in lacking if index["count"] and not name.endswith(PATH)]:
            raise DataError(
                f"{path} has no column {lacking[0]!r}, as {owners[lacking[0]]} has; choose those "
                "that all the files have with columns=, or give a Table a fill_null for it"
            )
