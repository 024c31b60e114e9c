"""Reads a table's file, of whichever format, as Arrow's batches."""

from __future__ import annotations

import codecs
import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet

from feedline.errors import DataError, FeedlineError
from feedline.fields import Array
from feedline_server.sources.tables import cells, columns, spreadsheet
from feedline_server.sources.tables.request import Request
from feedline_server.storage.bad_lines import BadLines
from feedline_server.storage.storage import Storage
from feedline_server.storage.text import NOT_UTF_8, decompressed

# Of a batch. One whose column passes 2 GiB cannot be read at all.
_BATCH_BYTES = 32 << 20
_SUFFIX = re.compile(r"\.(\w+?)(\.(gz|bz2|xz|zst|zstd))?$")
_OTHER_FORMATS = {b"PK\3\4": "a zip or a workbook", b"\xd0\xcf\x11\xe0": "a workbook"}


@dataclass
class Contents:
    # Of all its columns, and of those that are in the batches.
    names: Sequence[str]
    schema: Any
    batches: Iterable[Any]
    # The line of each row, in a text file.
    lines: Array | None = None
    # Why it may have been misread. They are kept in the index, and raised at each opening.
    refusals: Sequence[str] = ()
    # Whether its columns of JSON are strings that hold it already, each written by Feedline.
    has_encoded_json: bool = False
    is_spreadsheet: bool = False
    placeholders: Sequence[str] = ()

    @classmethod
    def of(cls, table: Any, request: Request, **more: Any) -> Contents:
        chosen = table.select(
            [n for n, name in enumerate(table.column_names) if request.wants(name)]
        )
        rows = max(1, _BATCH_BYTES * len(chosen) // max(chosen.nbytes, 1))
        return cls(table.column_names, chosen.schema, chosen.to_batches(rows), **more)


@contextlib.contextmanager
def contents_of(storage: Storage, path: str, request: Request) -> Iterator[Contents]:
    suffix = found[1] if (found := _SUFFIX.search(path.lower())) else ""
    with decompressed(storage, path) as file:
        start = file.peek(8)[:8]  # type: ignore[attr-defined]
        if start.startswith(b"PAR1") or suffix == "parquet":
            with _explained(path, "Parquet"):
                yield _parquet(_seekable(file), request)
        elif start.startswith((b"ARROW1", b"FEA1", b"\xff" * 4)) or suffix in ("arrow", "feather"):
            with _explained(path, "Arrow"):
                is_stream = not start.startswith((b"ARROW1", b"FEA1"))
                file = _seekable(file)
                table = pa.ipc.open_stream(file).read_all() if is_stream else _feather(file)
                yield Contents.of(table, request)
        elif other := _OTHER_FORMATS.get(start[:4]):
            raise DataError(f"{path} is {other}; save the table in it as CSV, in UTF-8")
        else:
            data = _checked_text(file.read(), path)
            is_json = suffix in ("json", "jsonl", "ndjson") or (
                suffix not in ("csv", "tsv") and re.match(rb"\s*\{", data)
            )
            with _explained(path, "JSON Lines" if is_json else "CSV"):
                read = _json_lines if is_json else _spreadsheet
                contents = read(data, path, request)
                del data
                yield contents


@contextlib.contextmanager
def _explained(path: str, name: str) -> Iterator[None]:
    try:
        yield
    except (FeedlineError, MemoryError):
        raise
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # The storage's fault, not the file's.
            raise
        raise DataError(f"{path} is not a sound {name} file: {error}") from None


def _seekable(file: BinaryIO) -> BinaryIO:
    return file if file.seekable() else io.BytesIO(file.read())


def _feather(file: BinaryIO) -> Any:
    return pyarrow.feather.read_table(file, use_threads=False)


def _parquet(stream: BinaryIO, request: Request) -> Contents:
    file = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
    schema, metadata = file.schema_arrow, file.metadata
    chosen = pa.schema([each for each in schema if request.wants(each.name)], schema.metadata)

    # Repeated values are stored once, so the size alone does not bound a batch.
    most = 256 if any("bytes" in str(each.type) for each in chosen) else 1 << 16

    def rows_at_once(number: int) -> int:
        group = metadata.row_group(number)
        fitting: int = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        return max(1, min(most, fitting))

    def batches() -> Iterator[Any]:
        # Small row groups share a batch, since each batch takes time for each of its columns.
        for rows, numbers in itertools.groupby(range(metadata.num_row_groups), rows_at_once):
            yield from file.iter_batches(rows, list(numbers), chosen.names, use_threads=False)

    return Contents(schema.names, chosen, batches())


def _checked_text(data: bytes, path: str) -> bytes:
    try:
        data.isascii() or data.decode()
        place = data.find(b"\0")
    except UnicodeDecodeError as error:
        place = error.start
    if place >= 0:
        raise DataError(f"{path}, line {len((data[:place] + b'.').splitlines())}: {NOT_UTF_8}")
    return data.removeprefix(codecs.BOM_UTF8)


def _spreadsheet(data: bytes, path: str, request: Request) -> Contents:
    sheet = spreadsheet.read(data, path, request)
    table = cells.typed_table(sheet, path, request)
    contents = Contents.of(table, request, lines=sheet.lines, refusals=sheet.refusals)
    contents.names, contents.is_spreadsheet = sheet.names, True
    contents.placeholders = sheet.placeholders
    return contents


def _json_lines(data: bytes, path: str, request: Request) -> Contents:
    if re.match(rb"\s*\[", data):
        raise DataError(f"{path} is one JSON list; save it as JSON Lines, an object on each line")
    data = data if b"\n" in data else data.replace(b"\r", b"\n")
    lengths = np.fromiter((len(line) * (not line.isspace()) for line in io.BytesIO(data)), np.int64)
    if not len(lines := np.flatnonzero(lengths) + 1):
        return Contents.of(pa.table({}), request, lines=lines)
    with contextlib.suppress(pa.ArrowException):
        # pyarrow would give each row of a JSON column the members of all the others.
        if not request.json and len(table := _parsed_json(data, int(lengths.max()))) == len(lines):
            contents = Contents.of(table, request, lines=lines)
            if not _may_be_rounded(contents):
                return contents
    table, names = _parsed_by_line(data, path, request)
    contents = Contents.of(table, request, lines=lines, has_encoded_json=True)
    contents.names = names
    return contents


def _parsed_json(data: bytes, longest: int) -> Any:
    def parse(schema: Any) -> Any:
        options = pyarrow.json.ReadOptions(
            False, min(max(_BATCH_BYTES, 2 * longest), (1 << 31) - 1)
        )
        parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
        return pyarrow.json.read_json(pa.BufferReader(data), options, parsing)

    # pyarrow takes text that looks like a date for a timestamp.
    table = parse(None)
    as_written = pa.schema(list(_without_timestamps(pa.struct(list(table.schema)))))
    return table if as_written == table.schema else parse(as_written)


def _may_be_rounded(contents: Contents) -> bool:
    """pyarrow takes whole numbers for floats if they are past int64, or among fractions."""
    for batch in contents.batches:
        for column in batch.columns:
            for _, values in columns.leaves("", column):
                while hasattr(values.type, "value_type"):
                    values = values.flatten()
                if values.type == pa.float64() and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53:
                    return True
    return False


def _without_timestamps(kind: Any) -> Any:
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_without_timestamps(each.type)) for each in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_timestamps(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parsed_by_line(data: bytes, path: str, request: Request) -> tuple[Any, list[str]]:
    """The chosen columns, and the names of all.

    pyarrow names no line, takes no NaN, and refuses a file for a member that is not chosen.
    """
    kept, kinds, names = [], dict[str, tuple[str, int]](), dict[str, Any]()
    with BadLines(path) as bad:
        for number, line in enumerate(io.BytesIO(data), 1):
            if line.isspace():
                continue
            try:
                names.update((row := json.loads(line)).items())
                row = _chosen_of(row, "", request) if request.columns else row
                for name in request.json:
                    _encode_json(row, name, name in request.lists)
                _check_kinds("", row, kinds, number)
                json.dumps(row, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                bad.add(number, r"it has half a character, such as a lone \ud83d; remove that")
            except (AttributeError, RecursionError):
                bad.add(number, "it is not a JSON object; each line must be one")
            except json.JSONDecodeError as error:
                bad.add(number, f"{error.msg} at column {error.colno}; each line must be JSON")
            except ValueError as error:
                bad.add(number, str(error))
            else:
                kept.append(row)
    chosen = filter(request.wants, names)
    table = {name: _array_of([row.get(name) for row in kept], name, path) for name in chosen}
    return pa.table(table), list(names)


def _encode_json(row: dict[str, Any], name: str, is_list: bool) -> None:
    """Replaces a member, which a dotted name may reach into objects for, with its JSON."""
    outer, _, inner = name.partition(".")
    if name not in row and isinstance(row.get(outer), dict):
        _encode_json(row[outer], inner, is_list)
    elif name in row:
        row[name] = columns.encoded_json(row[name], is_list)


def _chosen_of(value: Any, prefix: str, request: Request) -> Any:
    if isinstance(value, list):
        return [_chosen_of(each, prefix, request) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: each if request.wants_all_of(name) else _chosen_of(each, f"{name}.", request)
        for key, each in value.items()
        if request.wants(name := prefix + key)
    }


def _array_of(values: list[Any], name: str, path: str) -> Any:
    with contextlib.suppress(OverflowError, pa.ArrowInvalid):
        return pa.array(values)
    with contextlib.suppress(OverflowError):
        if all(isinstance(value, int | None) for value in values):
            return pa.array(values, pa.uint64())
    raise DataError(
        f"{path}: the column {name!r} has a whole number too large to be exact; save it as text, "
        "or leave it out with columns="
    )


def _check_kinds(name: str, value: Any, kinds: dict[str, tuple[str, int]], line: int) -> None:
    if value is None:
        return
    words = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
    kind = words.get(type(value), "a number")
    if (first := kinds.setdefault(name, (kind, line)))[0] != kind:
        raise ValueError(
            f"{name[1:]!r} is {kind}, and on line {first[1]} {first[0]}; give it one type, "
            '`declare` its column as "json", or leave it out with columns='
        )
    for key, each in value.items() if isinstance(value, dict) else ():
        _check_kinds(f"{name}.{key}", each, kinds, line)
    for each in value if isinstance(value, list) else ():
        _check_kinds(f"{name}[]", each, kinds, line)
