"""Finds the delimiter, the header and the rows of a CSV or TSV file, as people save them."""

from __future__ import annotations

import array
import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from feedline.errors import DataError
from feedline.fields import Array
from feedline.wire import limits
from feedline_server.sources.tables.request import Request
from feedline_server.storage.bad_lines import BadLines

_DELIMITERS = ",;\t|"
# The rows that the layout is learnt from, and the most of them that may be above the header.
_HEAD_ROWS, _TITLE_ROWS = 200, 20
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 1 << 16, 16 << 20
NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
csv.field_size_limit(limits.SAMPLE_BYTES)

# A row's first line, and its cells.
_Row = tuple[int, list[str]]


@dataclass
class Sheet:
    names: list[str]
    # Each column's cells, as text.
    columns: list[Any]
    lines: Array
    delimiter: str
    warnings: list[str]


class _Layout(NamedTuple):
    delimiter: str
    names: list[str]
    # The lines of the header, and of the first row after it.
    header_line: int
    first_line: int
    # The share of the first rows that have about as many cells as the header.
    fit: float = 1.0

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def read(data: bytes, path: str, request: Request) -> Sheet:
    layout, warnings = _layout_of(data, path, request), list[str]()
    rows = _plain_rows(data, layout) or _any_rows(data, layout, path, warnings)
    columns, lines = rows
    names = [name.strip() for name in layout.names]
    is_blank = np.ones(len(lines), bool)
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
    if (is_left_out := is_blank | is_header).any():
        columns, lines = [c.filter(pa.array(~is_left_out)) for c in columns], lines[~is_left_out]
    # A spreadsheet saves the empty columns beside a table too.
    kept = [
        n for n, name in enumerate(names) if name or pc.any(pc.not_equal(columns[n], "")).as_py()
    ]
    names = [names[n] or f"column {n + 1}" for n in kept]
    return Sheet(names, [columns[n] for n in kept], lines, layout.delimiter, warnings)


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
    split = [each for each in found if len(each.names) > 1 and each.fit > 0.5]
    split.sort(key=lambda each: (each.header_line, -each.fit))
    if tied := [each for each in split[1:] if each[2:] == split[0][2:]]:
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
    layout = (malformed or found[1:] or found)[0]
    if not layout.names:
        raise DataError(f"{path} is empty; its first line must name the columns")
    return layout


def _layout_with(head: list[_Row], delimiter: str, request: Request) -> _Layout:
    rows = [(n, line, row) for n, (line, row) in enumerate(head) if "".join(row).strip()]
    if not rows:
        return _Layout(delimiter, request.header, 0, 1)
    place = 0 if request.header else _header_among([row for *_, row in rows], [n for n, *_ in rows])
    number, line, names = rows[place]
    if request.header:
        names, first_line, body = request.header, line, rows
    else:
        first_line, body = (
            head[number + 1][0] if number + 1 < len(head) else 1 << 62,
            rows[place + 1 :],
        )
    fitting = [len(row) > 1 and _used(row) <= len(names) for *_, row in body]
    return _Layout(delimiter, names, line, first_line, sum(fitting) / len(body) if body else 1.0)


def _used(row: list[str]) -> int:
    """Its cells up to the last that is not blank."""
    return max((n + 1 for n, cell in enumerate(row) if cell.strip()), default=0)


def _header_among(rows: list[list[str]], numbers: list[int]) -> int:
    """The first row that spans the table. `numbers` count the blank rows too."""
    filled = [{n for n, cell in enumerate(row) if cell.strip()} for row in rows]
    width = np.median([len(each) for each in filled[len(rows) // 2 :]])
    first = 0
    for place, cells in enumerate(filled[:_TITLE_ROWS] if width > 1 else ()):
        # pandas leaves the header of its index blank.
        is_indexed = len(rows[place]) == 2 and cells == {1}
        if len(cells) > max(1, width / 2) or is_indexed:
            is_data = all(NUMBER.fullmatch(rows[place][n]) for n in cells) or place == len(rows) - 1
            first = 0 if is_data else place
            break
    # Notes above a table may have several cells. Then a gap follows, and words above numbers.
    for place in range(first + 1, min(len(rows) - 1, _TITLE_ROWS)):
        if numbers[place] > numbers[place - 1] + 1 and _heads_numbers(
            rows[place], rows[place + 1 :]
        ):
            return first if _heads_numbers(rows[first], rows[first + 1 : place]) else place
    return first


def _heads_numbers(row: list[str], below: list[list[str]]) -> bool:
    columns = ([each[n] for each in below if each[n:] and each[n].strip()] for n in range(len(row)))
    is_numeric = [bool(cells) and all(map(NUMBER.fullmatch, cells)) for cells in columns]
    are_words = all(cell.strip() and not NUMBER.fullmatch(cell) for cell in row[: _used(row)])
    return are_words and any(is_numeric[: _used(row)])


def _plain_rows(data: bytes, layout: _Layout) -> tuple[list[Any], Array] | None:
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
    return table.columns, layout.first_line + np.arange(len(table))


def _any_rows(
    data: bytes, layout: _Layout, path: str, warnings: list[str]
) -> tuple[list[Any], Array]:
    width, lines, short = len(layout.names), array.array("q"), []
    chunks: list[list[Any]] = [[] for _ in range(width)]
    rows = _body_of(data, layout, _has_quoting(data, layout))
    with BadLines(path) as bad:
        try:
            while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
                for line, row in part:
                    if len(row) > width and _used(row) > width:
                        bad.add(line, _too_many(_used(row), layout))
                    elif len(row) < width and _used(row):
                        short.append(line)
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
    return [pa.chunked_array(each, pa.large_string()) for each in chunks], np.array(lines, np.int64)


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
