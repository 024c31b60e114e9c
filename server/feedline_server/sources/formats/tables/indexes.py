"""Indexes each of a table's files, so that all have the same fields of the same types."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from feedline.errors import DataError, SpecError, needed
from feedline.fields import offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline_server.codecs.chat.columns import COLUMNS, IMAGES
from feedline_server.digest import digest
from feedline_server.sources.base import OpenContext, SourceFile, lists
from feedline_server.sources.formats.tables import splits
from feedline_server.sources.formats.tables.spans import OFFSET
from feedline_server.sources.formats.tables.stored import (
    AS_CLASS,
    AS_NAME,
    AS_NUMBER,
    AS_TEXT,
    PATH,
    TEXT,
    UNLESS_SPANS,
    Request,
    enclosing,
)
from feedline_server.sources.formats.unpacked import (
    Keeping,
    Unpacked,
    is_by_blocks,
    keeping_for,
    unpacked,
)
from feedline_server.storage.arrays import ArraySet, InBlocks, Mapped
from feedline_server.storage.block_cache import Blocks
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import DataFiles, Job, indexed, pieces_of
from feedline_server.system.refusing import refuse

# Those that decide how a file is parsed.
_SUFFIXES = ("parquet", "arrow", "feather", "json", "jsonl", "ndjson", "csv", "tsv", "tab")
MEDIA_KINDS = (
    pb.KIND_IMAGE,
    pb.KIND_RASTER,
    pb.KIND_MASK,
    pb.KIND_INSTANCE_MASKS,
    pb.KIND_AUDIO,
    pb.KIND_VIDEO,
)
_TYPED_FILE = re.compile(r"\.(parquet|arrow|feather|jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
# Hive's files have no suffix.
_MAY_BE_PARQUET = re.compile(r"\.(parquet|parq|pq)$|/[^./]*$", re.IGNORECASE)
_FOOTERS_KEPT = 256


def building(module: str = "building") -> Any:
    needed("pyarrow", "table", "a table")
    return importlib.import_module(f"feedline_server.sources.formats.tables.{module}")


def as_table(source: pb.Table | pb.Parquet) -> pb.Table:
    if isinstance(source, pb.Table):
        return source
    columns, patterns = dict.fromkeys(source.columns), source.more_patterns
    return pb.Table(
        pattern=source.pattern,
        columns=list(columns),
        more_patterns=patterns,
        conversations=source.conversations,
    )


def _as_chat_implies(source: pb.Table | pb.Parquet, opening: OpenContext) -> OpenContext:
    """With a declaration of each column that Chat takes, if the user has made none."""
    implied = [pb.Declaration(field=name, kind=pb.KIND_JSON) for name in COLUMNS]
    if source.conversations == pb.CONVERSATIONS_WITH_IMAGES:
        implied += [pb.Declaration(field=n, kind=pb.KIND_IMAGE, is_list=True) for n in IMAGES]
    declared = {each.field: each for each in (*implied, *opening.declared)}
    return opening._replace(declared=[*declared.values()]) if source.conversations else opening


@lists(pb.Parquet)
@lists(pb.Table)
def _list_table(given: pb.Table | pb.Parquet, opening: OpenContext) -> list[SourceFile]:
    """Each has the columns that its folders give."""
    request = _request_of(source := as_table(given), opening)
    patterns = [source.pattern, *source.more_patterns]
    paths, starts = splits.files_of(opening.storage, patterns, source.split, source.config)
    named = [column for column, _ in request.columns]
    texts = [name for name, role in request.roles.items() if role in (AS_TEXT, AS_NAME)]
    return list(map(SourceFile, paths, splits.partitions(paths, starts, named, texts)))


class TableFiles:
    """A table's files, and what is asked of each."""

    def __init__(self, source: pb.Table | pb.Parquet, opening: OpenContext) -> None:
        listed = opening.files(source)
        self._opening = self.opening = opening = _as_chat_implies(source, opening)
        self.files = DataFiles(opening.storage, [each.path for each in listed])
        # `spans` sets that on its tables.
        self._may_be_spans = as_table(source).whole_files
        # For such a table: the refusal for each field that some files lack, if that is ever read.
        self.lacking: dict[str, str] = {}
        self._footers: dict[str, list[Index]] = {}
        self.request = request = _request_of(as_table(source), opening)
        self._of_folders, named = list(listed[0].more), dict(request.columns)
        chosen = [key for key in self._of_folders if key in named or not named]
        # The roles are left out where they can be, so that an index serves whatever is declared.
        self._first_requests = self.requests = [
            dataclasses.replace(
                request,
                constants={key: constants[key] for key in chosen},
                roles={} if _TYPED_FILE.search(path) else request.roles,
            )
            for path, constants in listed
        ]

    def stated_bytes(self) -> int:
        """The files' size, or that of Parquet's chosen columns once unpacked if that is more."""
        if self.files.size > limits.WHOLE_BYTES or not self.is_parquet:
            return self.files.size
        return max(self.files.size, sum(each["unpacked_bytes"] for each in self.from_footers()))

    def opened(self) -> Unpacked:
        by_blocks = is_by_blocks(self._opening.layout, self.stated_bytes)
        keeping = keeping_for(self._opening, by_blocks)
        found = self._unified(
            Keeping.GROUPS if by_blocks and self.is_parquet else keeping, by_blocks
        )
        if found.keeping is not Keeping.WHOLE and self._names_files(found.summaries):
            return self._unified(Keeping.WHOLE, False)
        return found

    def work_on(self, number: int, fields: Sequence[str]) -> object:
        """It is the same whatever the table's other files are, and its other fields' order."""
        request = self._first_requests[number]
        own = dataclasses.replace(request, columns=sorted(request.columns))
        return ["table", fields, self._work(number, own)]

    def other_columns(self, found: Unpacked, names: Sequence[str]) -> list[Index]:
        """Indexes of these columns, chosen or not: of each file, or else of the first block."""
        indexes, storage = [], self.files.storage
        for number, (path, index) in enumerate(zip(self.files.paths, found.summaries, strict=True)):
            columns = [(name, name) for name in names if name in index["names"]]
            request = dataclasses.replace(self.request, columns=columns, fill_null={}, roles={})
            if found.keeping is Keeping.GROUPS:
                if index["count"]:
                    footer, group = self.footer(number), np.flatnonzero(index["groups"])[0]
                    own = footer.group(int(group), request, list(dict(columns)))
                    return [footer.summary(request, {}) | own | {"count": index["groups"][group]}]
                continue
            if columns and (self.request.columns or found.keeping is not Keeping.WHOLE):
                with contextlib.suppress(DataError):  # Then they are no times.
                    build = partial(building().build, storage, path, request)
                    index = indexed(storage, [path], "table", self._work(number, request), build)
            indexes.append(index)
            if found.keeping is not Keeping.WHOLE and index["count"]:
                break
        return indexes

    def _work(self, number: int, request: Request) -> object:
        suffixes = os.path.basename(self.files.paths[number]).lower().split(".")[1:][-2:]
        known = [each for each in suffixes if each in _SUFFIXES]
        return [known, json.dumps(dataclasses.asdict(request), sort_keys=True)]

    @cached_property
    def is_parquet(self) -> bool:
        files = self.files
        if not all(map(_MAY_BE_PARQUET.search, files.paths)):
            return False
        if "." in os.path.basename(path := files.paths[0]):
            return True
        start = files.storage.fetch(path, files.versions[0], 0, min(4, files.versions[0].size))
        return bytes(start) == b"PAR1"

    def footer(self, number: int) -> Any:
        files = self.files
        return building("parquet").Footer(
            files.storage, files.paths[number], files.versions[number]
        )

    def from_footers(self) -> list[Index]:
        def summary(number: int) -> Index:
            storage.activity.advance()
            own: Index = self.footer(number).summary(requests[number], known)
            return own

        def build() -> Index:
            building("parquet")  # Here, or each thread would wait for the import.
            return {"summaries": storage.each(files.paths[0], summary, range(len(requests)))}

        files, storage, requests = self.files, self.files.storage, self.requests
        known: dict[object, Index] = {}
        # One piece has them all. It is named by the files' states, as that takes no reading.
        key = [
            files.state,
            digest(repr([(r.constants, r.types, r.roles) for r in requests]).encode()),
        ]
        is_kept = files.is_worth_an_index and not storage.has_some_files
        job = Job([*key, self._work(0, requests[0])] if is_kept else None, build, 0)
        if (name := repr(key)) not in self._footers:
            self._footers[name] = pieces_of(storage, "footers", [job], files.doing("opening"))[
                0
            ].values["summaries"]
        summaries: list[Index] = self._footers[name]
        return summaries

    def _unified(self, keeping: Keeping, by_blocks: bool) -> Unpacked:
        """The files' columns get the types that fit them all."""
        self.requests, paths, request = self._first_requests, self.files.paths, self.request
        indexes = (found := self._unpacked(keeping, by_blocks)).summaries
        for refusal in (each for index in indexes for each in index["refusals"]):
            if not (self._may_be_spans and refusal.endswith(UNLESS_SPANS)):
                refuse(DataError(refusal))
        if not self.files.storage.has_some_files:  # The others may have what these lack.
            self.lacking = _check_columns(paths, indexes, request, self._of_folders)
            if self.lacking and not (self._may_be_spans and all(map(is_json, indexes))):
                raise DataError(next(iter(self.lacking.values())))
        if len({index["types"] for index in indexes}) == 1:
            return found
        types, texts, unfit = building().common_types(paths, indexes)
        own = {name: request.roles.get(name) for name in texts}
        roles = {n: AS_NAME if role == AS_CLASS else role or AS_TEXT for n, role in own.items()}
        self.requests = list(self.requests)
        for number, index in enumerate(indexes):
            if index["types"] in unfit:
                all_roles = request.roles | dict.fromkeys(index["placeholders"], AS_NUMBER) | roles
                self.requests[number] = dataclasses.replace(
                    self.requests[number],
                    types=types,
                    roles={} if _TYPED_FILE.search(paths[number]) else all_roles,
                )
        return self._unpacked(keeping, by_blocks)

    def _unpacked(self, keeping: Keeping, by_blocks: bool) -> Unpacked:
        def build(number: int) -> Index:
            made: Index = building().build(files.storage, files.paths[number], requests[number])
            return made

        files, requests = self.files, self.requests
        if keeping is Keeping.GROUPS:
            return self._by_groups()
        # Parquet is unpacked about as fast as a copy could be fetched.
        return unpacked(
            files,
            "table",
            lambda number: self._work(number, requests[number]),
            build,
            keeping,
            by_blocks,
            is_shared=not self.is_parquet,
        )

    def _by_groups(self) -> Unpacked:
        def load(fields: frozenset[str] | None, block: int) -> Index:
            file = int(np.searchsorted(firsts, block, "right")) - 1
            origins = summaries[file]["origins"].items()
            columns = [column for name, column in origins if fields is None or name in fields]
            given = int(block - firsts[file]), requests[file], columns
            key = repr([files.paths[file], files.state_of(file), given])

            def make() -> Index:
                made: Index = footer_of(file).group(*given)
                return made

            return make() if is_scanned else files.storage.cache.get(key, make, is_held=True)

        def columns(fields: frozenset[str] | None) -> ArraySet:
            return InBlocks(Blocks(files.storage.loaders, partial(load, fields)))

        files, requests, summaries = self.files, self.requests, self.from_footers()
        is_scanned, footer_of = self._opening.is_scanned, lru_cache(_FOOTERS_KEPT)(self.footer)
        firsts = offsets_of(np.array([len(each["groups"]) for each in summaries]))
        return Unpacked(Keeping.GROUPS, summaries, columns, Mapped([]), True)

    def _names_files(self, summaries: Sequence[Index]) -> bool:
        """Each of those has to be looked at, so such a table is unpacked whole."""
        forms = summaries[0]["forms"]
        declared = [n for n in forms if self._opening.is_declared(n, *MEDIA_KINDS)]
        return any(forms[name][0] == TEXT for name in declared) or any(
            name + PATH in forms for each in summaries for name in each["faulty"]
        )


def _request_of(source: pb.Table, opening: OpenContext) -> Request:
    columns = list(zip(source.columns, source.fields or source.columns, strict=True))
    column_of = {field: column for column, field in columns}
    declared = [(column_of.get(each.field, each.field), each) for each in opening.declared]
    return Request(
        columns,
        lists=[column for column, each in declared if each.is_list],
        json=[column for column, each in declared if each.kind == pb.KIND_JSON],
        conversations=[
            column
            for column, each in declared
            if source.conversations
            and each.field in (IMAGES if each.is_list else COLUMNS * (each.kind == pb.KIND_JSON))
        ],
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


def is_json(index: Index) -> bool:
    return bool(index["has_lines"] and not index["is_spreadsheet"])


def _check_columns(
    paths: Sequence[str], indexes: Sequence[Index], request: Request, of_folders: Sequence[str]
) -> dict[str, str]:
    """Gives a refusal for each field that some files lack."""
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
    if unknown := request.fill_null.keys() - {*owners, *dict(request.columns), *others, OFFSET}:
        raise SpecError(
            f"fill_null names {min(unknown)!r}, but {paths[0]} gives the fields "
            f"{', '.join(name for name in owners if not name.endswith(PATH))}"
        )
    hollow = {name for index in indexes for name in index["hollow"]}
    structs = hollow & {owner for name in owners for owner in enclosing(name)[:-1]}
    optional, refusals = {*request.fill_null, *request.conversations}, dict[str, str]()
    for path, index in zip(paths, indexes, strict=True):
        lacking = [n for n in owners if n not in index["forms"] and n not in optional]
        lacking = [
            n for n in lacking if n not in structs and not {*enclosing(n)} & {*index["hollow"]}
        ]
        for name in (name for name in lacking if index["count"] and not name.endswith(PATH)):
            refusals.setdefault(
                name,
                f"{path} has no column {name!r}, as {owners[name]} has; choose those "
                "that all the files have with columns=, or give a Table a fill_null for it",
            )
    return refusals
