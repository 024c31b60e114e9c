"""Builds the index of one of a table's files, of whichever format."""

from __future__ import annotations

import codecs
import collections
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

from feedline.errors import DataError, FeedlineError, SpecError
from feedline.fields import Array, offsets_of
from feedline.wire import layout, limits
from feedline_server.codecs.chat import columns as chat_columns
from feedline_server.digest import digest
from feedline_server.sources.formats.tables import columns, spreadsheet
from feedline_server.sources.formats.tables.stored import (
    CLOCK_TIME,
    PATH,
    TEXT,
    UNLESS_SPANS,
    Request,
    enclosing,
)
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import TRANSIENT
from feedline_server.storage.storage import Storage
from feedline_server.storage.text import NOT_UTF_8, BadLines, decompressed
from feedline_server.system.activity import Activity

# Of a batch. One whose column passes 2 GiB cannot be read at all.
_BATCH_BYTES = 32 << 20
_SUFFIX = re.compile(r"\.(\w+?)(\.(gz|bz2|xz|zst|zstd))?$")
_OTHER_FORMATS = {b"PK\3\4": "a zip or a workbook", b"\xd0\xcf\x11\xe0": "a workbook"}
_SPACES = " \t\n\r\v\f"
# Either the end of the array and of the file, or any comma.
_AFTER_ITEM = re.compile(r"\s*(?:(,)\s*|(\]\s*\Z))?")
_HALF_A_CHARACTER = re.compile(r"\\u[dD]")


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
            with explained(path, "Parquet"):
                yield _parquet(_seekable(file), request)
        elif start.startswith((b"ARROW1", b"FEA1", b"\xff" * 4)) or suffix in ("arrow", "feather"):
            with explained(path, "Arrow"):
                is_stream = not start.startswith((b"ARROW1", b"FEA1"))
                file = _seekable(file)
                table = pa.ipc.open_stream(file).read_all() if is_stream else _feather(file)
                yield Contents.of(table, request)
        elif other := _OTHER_FORMATS.get(start[:4]):
            raise DataError(f"{path} is {other}; save the table in it as CSV, in UTF-8")
        else:
            data = _checked_text(file.read(), path)
            is_json = suffix in ("json", "jsonl", "ndjson") or (
                suffix not in ("csv", "tsv") and re.match(rb"\s*(\[\s*)?\{", data)
            )
            with explained(path, "JSON Lines" if is_json else "CSV"):
                read = _json_lines if is_json else _spreadsheet
                contents = read(data, path, request)
                del data
                yield contents


@contextlib.contextmanager
def explained(path: str, name: str) -> Iterator[None]:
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
    chosen = chosen_of(schema := file.schema_arrow, request)
    return Contents(schema.names, chosen, batches_of(file, chosen, range(file.num_row_groups)))


def chosen_of(schema: Any, request: Request) -> Any:
    return pa.schema([each for each in schema if request.wants(each.name)], schema.metadata)


def batches_of(file: Any, chosen: Any, groups: Iterable[int]) -> Iterator[Any]:
    # Repeated values are stored once, so the size alone does not bound a batch.
    most = 256 if any("bytes" in str(each.type) for each in chosen) else 1 << 16

    def rows_at_once(number: int) -> int:
        group = file.metadata.row_group(number)
        fitting: int = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        return max(1, min(most, fitting))

    # Small row groups share a batch, since each batch takes time for each of its columns.
    for rows, numbers in itertools.groupby(groups, rows_at_once):
        yield from file.iter_batches(rows, list(numbers), chosen.names, use_threads=False)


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
    table = spreadsheet.typed_table(sheet, path, request)
    contents = Contents.of(table, request, lines=sheet.lines, refusals=sheet.refusals)
    contents.names, contents.is_spreadsheet = sheet.names, True
    contents.placeholders = sheet.placeholders
    return contents


def _json_lines(data: bytes, path: str, request: Request) -> Contents:
    data = data if b"\n" in data else data.replace(b"\r", b"\n")
    if re.match(rb"\s*\[", data):
        numbers, texts = _items_of_array(data.decode(), path)
        return _parsed_by_row(
            zip(numbers, texts, strict=True), np.array(numbers, int), path, request
        )
    lengths = np.fromiter((len(line) * (not line.isspace()) for line in io.BytesIO(data)), np.int64)
    if not len(lines := np.flatnonzero(lengths) + 1):
        return Contents.of(pa.table({}), request, lines=lines)
    with contextlib.suppress(pa.ArrowException):
        # pyarrow would give each row of a JSON column the members of all the others.
        if not request.json and len(table := _parsed_json(data, int(lengths.max()))) == len(lines):
            contents = Contents.of(table, request, lines=lines)
            if not _may_be_rounded(contents):
                return contents
    rows = ((number, line.decode()) for number, line in enumerate(io.BytesIO(data), 1))
    return _parsed_by_row((row for row in rows if row[1].strip(_SPACES)), lines, path, request)


def _items_of_array(text: str, path: str) -> tuple[list[int], list[str]]:
    """The line on which each item of a JSON array begins, and its text."""
    lines, items, decoder = list[int](), list[str](), json.JSONDecoder()
    place, line, counted = text.index("[") + 1, 1, 0
    try:
        while not (found := _AFTER_ITEM.match(text, place))[2]:  # type: ignore[index]
            assert found is not None
            if bool(found[1]) != bool(items):
                raise json.JSONDecodeError("Expecting ',' between items", text, found.end())
            _, place = decoder.raw_decode(text, start := found.end())
            line, counted = line + text.count("\n", counted, start), start
            lines.append(line)
            items.append(text[start:place])
    except json.JSONDecodeError as error:
        raise DataError(
            f"{path}, line {error.lineno}: {error.msg} at column {error.colno}; the file must be "
            "one JSON array of objects, or have an object on each line"
        ) from None
    except RecursionError:
        raise DataError(f"{path}, after line {line}: an item is nested too deeply") from None
    return lines, items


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


def _parsed_by_row(
    rows: Iterable[tuple[int, str]], lines: Array, path: str, request: Request
) -> Contents:
    """pyarrow names no line, takes no NaN, and refuses a file for a member that is not chosen."""
    nested = [name for name in request.json if "." in name]
    whole = frozenset(request.json).difference(nested)
    images = [name for name in request.conversations if name in request.lists]
    kept, kinds, names = [], dict[str, tuple[str, int]](), dict[str, Any]()
    # By column: the first line on which it has a time such as 1:02.5, which may be among numbers.
    timed: dict[str, int] = {}
    with BadLines(path) as bad:
        for number, line in rows:
            try:
                row = json.loads(line)
                if images:
                    _list_images(row, images)
                names.update(row.items())
                row = _chosen_of(row, "", request) if request.columns else row
                for name in *nested, *whole.intersection(row):
                    _encode_json(row, name, name in request.lists)
                for name, value in row.items():
                    if isinstance(value, str) and CLOCK_TIME.fullmatch(value):
                        timed.setdefault(name, number)
                    else:
                        _check_kinds(f".{name}", value, kinds, number)
                if _HALF_A_CHARACTER.search(line):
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
        refusals = []
        for name, number in timed.items():
            try:
                _check_kinds(f".{name}", "", kinds, number)
            except ValueError as error:
                if kinds[f".{name}"][0] != "a number":
                    bad.add(number, str(error))
                refusals.append(f"{path}, line {number}: {error}{UNLESS_SPANS}")
                for row in (row for row in kept if row.get(name) is not None):
                    row[name] = str(row[name])
    chosen = filter(request.wants, names)
    table = {name: _array_of([row.get(name) for row in kept], name, path) for name in chosen}
    contents = Contents.of(pa.table(table), request, lines=lines, has_encoded_json=True)
    contents.names, contents.refusals = list(names), refusals
    return contents


def _list_images(row: dict[str, Any], names: Sequence[str]) -> None:
    """Makes a conversation's images a list. Their paths may stand in its messages' parts."""
    for name in names:
        if isinstance(row.get(name), str | dict):
            row[name] = [row[name]] if row[name] else []
    if not any(map(row.get, names)) and (paths := chat_columns.paths_in(row)):
        row[names[0]] = paths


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


_RESERVED = (layout.IDS, layout.VALID, layout.POSITIONS)


def build(storage: Storage, path: str, request: Request) -> Index:
    """One row of Parquet costs its whole row group, so the chosen columns are unpacked."""
    with contents_of(storage, path, request) as contents:
        return index_of(contents, request, path, storage.activity)


def index_of(
    contents: Contents,
    request: Request,
    path: str,
    activity: Activity | None,
    is_block: bool = False,
) -> Index:
    """A block has no fingerprint, and has the faults of each column even if there are none."""
    pieces: dict[str, list[columns.Flat]] = {}
    count, wanted = 0, _schema_in(request.types) if request.types else None
    # An empty batch comes first, so that a file with no rows has its fields too.
    empty = pa.record_batch([pa.nulls(0, e.type) for e in contents.schema], schema=contents.schema)
    for batch in itertools.chain([empty], contents.batches):
        fields = _fields_of(batch, request, path, contents.has_encoded_json)
        if wanted is not None:
            fields = {each.name: _as(fields, each, len(batch), path) for each in wanted}
        if not pieces:
            types = pa.schema([(name, each.type) for name, (_, each) in fields.items()])
            origins = {name: column for name, (column, _) in fields.items()}
        for name, (column, array) in fields.items():
            pieces.setdefault(name, []).append(_flat(name, column, array, request, path))
        count += len(batch)
        if activity:
            activity.advance()
    index: Index = {"forms": {name: list(each[0].form) for name, each in pieces.items()}}
    hashed, faulty, sizes = [], [], np.zeros(count, np.int64)
    for name in list(pieces):
        arrays = _joined(pieces.pop(name))
        hashed += [] if name.endswith(PATH) else [a for key, a in arrays.items() if key != "shapes"]
        faulty += [name] if (has_faults := is_block or arrays["faults"].any()) else []
        index |= {f"{key} {name}": a for key, a in arrays.items() if key != "faults" or has_faults}
        if "offsets" in arrays and "lists" not in arrays and len(values := arrays["values"]):
            sizes += np.diff(arrays["offsets"]) * (values.nbytes // len(values))
    if is_block:
        return index | {"count": count}
    described = _features_in(contents.schema)
    features = {name: _feature(described, column) for name, column in origins.items()}
    return index | {
        "count": count,
        "fingerprint": digest(*hashed),
        "lines": contents.lines,
        "has_lines": contents.lines is not None,
        "origins": origins,
        # Each declared list's count of items.
        "lists": {n: int(index[f"lists {n}"][-1]) for n in origins if f"lists {n}" in index},
        "faulty": faulty,
        "oversize": np.flatnonzero(sizes > limits.SAMPLE_BYTES).tolist(),
        # Its refusals name the file.
        TRANSIENT: bool(contents.refusals),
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


def _fields_of(
    batch: Any, request: Request, path: str, has_encoded_json: bool
) -> dict[str, tuple[str, Any]]:
    """For each chosen field: the column that it comes from, and its values."""
    named = list(zip(names := batch.schema.names, batch.columns, strict=True))
    named += [(n, pa.repeat(v, len(batch))) for n, v in request.constants.items() if n not in names]
    # Each leaf, under its own name and under those of the structs that it is in.
    within: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
    for column, values in named:
        if column in request.conversations and not has_encoded_json:
            values = columns.as_conversations(values, column in request.lists)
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
    if column in request.conversations and not is_list:
        array = array.fill_null("null")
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
    """The first is empty."""
    values = [each.values for each in pieces]
    arrays = {
        "values": values[1] if len(values) == 2 else np.concatenate(values),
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
