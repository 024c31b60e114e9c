"""Finds the delimiter, the header and the rows of a CSV or TSV file, as people save them."""

from __future__ import annotations

import array
import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedline.errors import DataError
from feedline.fields import Array
from feedline.wire import limits
from feedline_server.sources.tables.header import GUESSED, NAMED, SHOWN, header_among, used
from feedline_server.sources.tables.request import Request
from feedline_server.storage.bad_lines import BadLines

_DELIMITERS = ",;\t|"
# The rows that the layout is learnt from.
_HEAD_ROWS = 200
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1 << 16, 16 << 20
csv.field_size_limit(limits.SAMPLE_BYTES)

# A row's first line, and its cells.
_Row = tuple[int, list[str]]
# The columns, each row's line, and the lines that state an empty cell and so are not blank.
_Body = tuple[list[Any], Array, list[int]]


@dataclass
class Sheet:
    names: list[str]
    # Each column's cells, as text.
    columns: list[Any]
    lines: Array
    delimiter: str
    warnings: list[str]
    # The columns that hold only such words as "NA", which another file may show to be nulls.
    placeholders: list[str] = field(default_factory=list)


class _Layout(NamedTuple):
    delimiter: str
    names: list[str]
    # The lines of the header, and of the first row after it.
    header_line: int
    first_line: int
    # The share of the first rows that have about as many cells as the header.
    fit: float = 1.0
    certainty: int = SHOWN
    # How many rows that are not blank lie above the header.
    titles: int = 0

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def read(data: bytes, path: str, request: Request) -> Sheet:
    layout, warnings = _layout_of(data, path, request), list[str]()
    names = [name.strip() for name in layout.names]
    if layout.titles and layout.certainty == GUESSED:
        warnings.append(
            f"{path}: line {layout.header_line} is taken for the header, {names!r:.100}, and what "
            "is above it for a title. To be sure of the header, name its columns in columns="
        )
    columns, lines, are_stated = _plain_rows(data, layout) or _any_rows(
        data, layout, path, warnings
    )
    if layout.is_spaced and all(name.endswith(" ") for name in layout.names[:-1]):
        columns = [pc.utf8_rtrim(column, " ") for column in columns]
    is_blank = ~np.isin(lines, are_stated)
    is_header = np.full(len(lines), len(names) > 1 and not request.header)
    for name, column in zip(names, columns, strict=True):
        trimmed = pc.utf8_trim(column, " \t\xa0\ufeff\x1a")
        is_blank &= np.asarray(pc.equal(trimmed, ""))
        is_header &= np.asarray(pc.equal(trimmed, name))
    if (is_header := is_header & ~is_blank).any():
        warnings.append(
            f"{path}: {is_header.sum()} rows repeat the header, such as line "
            f"{lines[is_header][0]}, and are left out"
        )
    if len(names) > 1 and (line := _footnote(columns[1:], lines, is_blank)):
        warnings.append(
            f"{path}, line {line}: it has only its first cell and follows a blank row, and is a "
            "sample. If it is a note, remove it"
        )
    if (is_left_out := is_blank | is_header).any():
        columns, lines = [c.filter(pa.array(~is_left_out)) for c in columns], lines[~is_left_out]
    # A spreadsheet saves the empty columns beside a table too.
    kept = [
        n for n, name in enumerate(names) if name or pc.any(pc.not_equal(columns[n], "")).as_py()
    ]
    names = [names[n] or f"column {n + 1}" for n in kept]
    return Sheet(names, [columns[n] for n in kept], lines, layout.delimiter, warnings)


def _footnote(later_columns: list[Any], lines: Array, is_blank: Array) -> int | None:
    """The first line of the rows at the end that have only one cell, if a blank row is above."""
    has_more = np.zeros(len(lines), bool)
    for column in later_columns:
        has_more |= np.asarray(pc.not_equal(column, "")) & ~is_blank
    end = len(lines) - int(has_more[::-1].argmax()) if has_more.any() else len(lines)
    rest = end + np.flatnonzero(~is_blank[end:])
    return int(lines[rest[0]]) if len(rest) and rest[0] > end else None


def _text_of(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _rows(lines: Iterator[str], first: int, delimiter: str, **dialect: Any) -> Iterator[_Row]:
    reader, line = csv.reader(lines, delimiter=delimiter, **dialect), first
    try:
        for row in reader:
            yield line, row
            line = first + reader.line_num
    except csv.Error:
        raise csv.Error(line) from None


def _layout_of(data: bytes, path: str, request: Request) -> _Layout:
    # Excel takes a first line such as "sep=;" for the delimiter.
    stated = re.match(rb'"?sep=([^"\r\n])"?[\r\n]', data)
    delimiters = request.delimiter or (stated[1].decode() if stated else _DELIMITERS)
    found = []
    for delimiter in delimiters:
        lines = itertools.islice(_text_of(data), bool(stated), None)
        head = list(itertools.islice(_rows(lines, 1 + bool(stated), delimiter), _HEAD_ROWS))
        found.append(_layout_with(head, delimiter, request))
    named = [each for each in found if each.certainty == NAMED]
    found = named or [each for each in found if not _may_be_one_column(each, path)] or found
    split = [each for each in found if len(each.names) > 1 and each.fit > 0.5]
    split.sort(key=lambda each: (each.header_line, -each.fit))
    if tied := [each for each in split[1:] if each[2:5] == split[0][2:5]]:
        tabbed = [each for each in (split[0], *tied) if each.delimiter == "\t"]
        if not tabbed:
            raise DataError(
                f"{path}, line {split[0].header_line}: its cells may be separated by "
                f"{split[0].delimiter!r} or by {tied[0].delimiter!r}; pass delimiter="
            )
        return tabbed[0]
    if split:
        # A title with a comma in it may pass for a header, but the rows then fit less well.
        return max(split, key=lambda each: each.fit == 1)
    malformed = [each for each in found if len(each.names) > 1]
    # One column may have decimal commas, so a comma separates nothing there.
    found.sort(key=lambda each: (each.delimiter.encode() in data, each.delimiter == ","))
    layout = (malformed or found)[0]
    if not layout.names:
        raise DataError(f"{path} is empty; its first line must name the columns")
    return layout


def _may_be_one_column(layout: _Layout, path: str) -> bool:
    """Whether its header is more likely a sentence, and its title the real header."""
    is_tsv = ".tsv" in path.lower()[-8:] and layout.delimiter != "\t"
    has_no_gap = layout.header_line == layout.titles + 1
    is_doubtful = layout.certainty == GUESSED and layout.titles > 0 and len(layout.names) > 1
    return is_doubtful and has_no_gap and (is_tsv or layout.is_spaced)


def _layout_with(head: list[_Row], delimiter: str, request: Request) -> _Layout:
    rows = [(n, line, row) for n, (line, row) in enumerate(head) if "".join(row).strip()]
    if not rows:
        return _Layout(delimiter, request.header, 0, 1)
    place, certainty = 0, SHOWN
    if not request.header:
        asked = [column for column, _ in request.columns if column not in request.constants]
        place, certainty = header_among([row for *_, row in rows], [n for n, *_ in rows], asked)
    number, line, names = rows[place]
    if request.header:
        names, first_line, body = request.header, line, rows
    else:
        first_line, body = (
            head[number + 1][0] if number + 1 < len(head) else 1 << 62,
            rows[place + 1 :],
        )
    fitting = [len(row) > 1 and used(row) <= len(names) for *_, row in body]
    fit = sum(fitting) / len(body) if body else 1.0
    return _Layout(delimiter, names, line, first_line, fit, certainty, place)


def _plain_rows(data: bytes, layout: _Layout) -> _Body | None:
    """For a file with no quotes, in which each line is a whole row or is empty."""
    above = itertools.islice(_text_of(data), layout.first_line - 1)
    start = sum(len(line.encode()) for line in above)
    if layout.is_spaced or data.find(b'"', start) >= 0:
        return None
    names = [str(n) for n in range(len(layout.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data).slice(start)),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=_BYTES_AT_ONCE, column_names=names
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return table.columns, layout.first_line + np.arange(len(table)), []


def _any_rows(data: bytes, layout: _Layout, path: str, warnings: list[str]) -> _Body:
    width, lines, short, stated = len(layout.names), array.array("q"), [], []
    chunks: list[list[Any]] = [[] for _ in range(width)]
    rows = _body_of(data, layout, _has_quoting(data, layout))
    with BadLines(path) as bad:
        try:
            while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                for line, row in part:
                    if len(row) > width and used(row) > width:
                        bad.add(line, _too_many(used(row), layout))
                    elif len(row) < width and used(row):
                        short.append(line)
                    elif width == 1 and row == [""]:
                        stated.append(line)
                    row += [""] * (width - len(row))
                lines.extend(line for line, _ in part)
                for number, chunk in enumerate(chunks):
                    chunk.append(pa.array([row[number] for _, row in part], pa.large_string()))
        except csv.Error as error:
            bad.add(
                error.args[0],
                "a cell begins with a quote and does not end with one; put the whole cell in "
                'quotes, and write a quote inside it as ""',
            )
    if short:
        warnings.append(
            f"{path}: {len(short)} rows, such as line {short[0]}, have fewer cells than the "
            "header. The rest of each is taken as empty"
        )
    columns = [pa.chunked_array(each, pa.large_string()) for each in chunks]
    return columns, np.array(lines, np.int64), stated


def _too_many(cells: int, layout: _Layout) -> str:
    return (
        f"it has {cells} cells, and the header on line {layout.header_line} has "
        f"{len(layout.names)}; put a cell that holds {layout.delimiter!r} in quotes, or pass "
        "delimiter="
    )


def _body_of(data: bytes, layout: _Layout, has_quoting: bool) -> Iterator[_Row]:
    lines = itertools.islice(_text_of(data), layout.first_line - 1, None)
    quoting = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    dialect = {"strict": True, "quoting": quoting, "skipinitialspace": layout.is_spaced}
    return _rows(lines, layout.first_line, layout.delimiter, **dialect)


def _has_quoting(data: bytes, layout: _Layout) -> bool:
    """Many TSV files have none, and then a quote that begins a sentence would swallow lines."""
    if layout.delimiter != "\t":
        return True
    widths = [len(row) for _, row in _body_of(data, layout, False) if row]
    if set(widths) != {len(layout.names)}:
        return True
    try:
        return [len(row) for _, row in _body_of(data, layout, True) if row] == widths
    except csv.Error:
        return False
