"""Reads a CSV or TSV file, as people save them, with Python's own parser.

It finds the delimiter, the header and the rows. What is ambiguous becomes a refusal, and the
reading goes on with the likeliest meaning.
"""

from __future__ import annotations

import array
import contextlib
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

from feedline.errors import DataError
from feedline.fields import Array
from feedline.wire import limits
from feedline_server.sources.tables.request import FILE_NAME, Request
from feedline_server.storage.bad_lines import BadLines

# Among numbers, these are nulls. Among words they are words.
NULLS = [
    *("", "NA", "N/A", "n/a", "NULL", "null", "None", "nan", "NaN", "<NA>", r"\N"),
    *("#N/A", "#NA", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"),
]
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_YEAR = re.compile(r"(19|20)\d\d")
# What `form_of` calls the two kinds of cell that are seldom a column's name.
_A_NUMBER, _A_FILE = "0", "0.0"
# The delimiter of a file with one column.
_NONE = "\x1f"
# The rows that the layout is learnt from, and the most that may be above the header.
_HEAD_ROWS, _TITLE_ROWS = 200, 20
_CELLS_AT_ONCE = 1 << 16
csv.field_size_limit(limits.SAMPLE_BYTES)


@dataclass
class Sheet:
    names: list[str]
    # Each column's cells, as text.
    columns: list[Any]
    lines: Array
    # How many of those columns each row reaches.
    widths: Array
    delimiter: str
    refusals: list[str]
    # The columns that hold only such words as "NA", which another file may show to be nulls.
    placeholders: list[str] = field(default_factory=list)

    def leave_out(self, rows: Array) -> None:
        if rows.any():
            self.columns = [column.filter(pa.array(~rows)) for column in self.columns]
            self.lines, self.widths = self.lines[~rows], self.widths[~rows]


class _Row(NamedTuple):
    line: int
    next_line: int
    cells: list[str]


class _Layout(NamedTuple):
    delimiter: str
    # With `header=`, it is an empty run of lines.
    header: _Row
    # The share of the first rows that have the header's cells.
    fit: float
    refusal: str = ""

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter."""
        names = self.header.cells
        return len(names) > 1 and all(name.startswith(" ") for name in names[1:])


def read(data: bytes, path: str, request: Request) -> Sheet:
    layout = _layout_of(data, path, request)
    refusals, names = [f"{path}, {layout.refusal}"] if layout.refusal else [], layout.header.cells
    quoting = request.quoting is not False
    if request.quoting is None and _has_bare_quotes(data, layout):
        rows = _rows(data, layout.header.next_line, layout.delimiter, True)
        if layout.delimiter in "\t|":
            quoting = False
        elif line := next((row.line for row in rows if row.next_line > row.line + 1), 0):
            refusals.append(
                f"{path}, line {line}: it is a whole row, but a quotation mark joins it to the "
                "next. Pass quoting=False if the marks are text, or else quoting=True"
            )
    columns, lines, widths = _body(data, layout, quoting, path)
    if layout.is_spaced and all(name.endswith(" ") for name in names[:-1]):
        columns = [pc.utf8_rtrim(column, " ") for column in columns]
    # A spreadsheet saves the empty columns beside a table too.
    kept = [n for n, name in enumerate(names) if name.strip() or not is_blank(columns[n]).all()]
    names = [names[n].strip() or f"column {n + 1}" for n in kept]
    columns, widths = [columns[n] for n in kept], np.searchsorted(kept, widths)
    return Sheet(names, columns, lines, widths, layout.delimiter, refusals)


def is_blank(cells: Any) -> Array:
    return np.asarray(pc.equal(pc.utf8_trim(cells, " \t\xa0\ufeff\x1a"), ""))


def _reader(data: bytes, first: int, delimiter: str, quoting: bool, **dialect: Any) -> Any:
    """It starts at the line `first`."""
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    dialect["quoting"] = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    return csv.reader(itertools.islice(text, first - 1, None), delimiter=delimiter, **dialect)


def _rows(data: bytes, first: int, delimiter: str, quoting: bool) -> Iterator[_Row]:
    """Those that are not blank."""
    reader, line = _reader(data, first, delimiter, quoting), first
    with contextlib.suppress(csv.Error):  # `_body` reports it.
        for cells in reader:
            if "".join(cells).strip():
                yield _Row(line, first + reader.line_num, cells)
            line = first + reader.line_num


def _layout_of(data: bytes, path: str, request: Request) -> _Layout:
    """The delimiter is the one that all the rows fit, from the earliest header."""
    # Excel takes a first line such as "sep=;" for the delimiter.
    stated = re.match(rb'"?sep=([^"\r\n])"?[\r\n]', data)
    given = request.delimiter or (stated[1].decode() if stated else "")
    first, found = 1 + max(request.skip_rows or 0, bool(stated)), []
    # A quotation mark that is text would hide the rows after it.
    quotings = [True, False][: 1 + (b'"' in data)] if request.quoting is None else [request.quoting]
    for mark in given or [_NONE, *(each for each in "\t,;|" if each.encode() in data)]:
        heads = (list(itertools.islice(_rows(data, first, mark, q), _HEAD_ROWS)) for q in quotings)
        layouts = [_layout_with(head, mark, path, request) for head in heads if head]
        found += sorted(layouts, key=lambda each: -each.fit)[:1]
    if not found:
        if request.header:
            return _Layout(given or ",", _Row(first, first, request.header), 1)
        raise DataError(f"{path} is empty; its first line must name the columns")
    named = [each for each in found if _has_names(each.header, request)]
    split = [each for each in named or found if each.header.cells[1:] and each.delimiter != _NONE]
    split.sort(key=_rank)
    best, *tied = [each for each in split if _rank(each) == _rank(split[0])] or (named or found)[:1]
    if tied and best.fit > 0.5 and best.delimiter != "\t":
        raise DataError(
            f"{path}, line {best.header.line}: its cells may be separated by {best.delimiter!r} "
            f"or by {tied[0].delimiter!r}; pass delimiter="
        )
    return best


def _rank(layout: _Layout) -> tuple[bool, bool, int, float]:
    return layout.fit < 1, layout.fit <= 0.5, layout.header.line, -layout.fit


def _layout_with(head: list[_Row], delimiter: str, path: str, request: Request) -> _Layout:
    if request.header:
        header, below, refusal = _Row(head[0].line, head[0].line, request.header), head, ""
    else:
        place, refusal = _header_among(head, request)
        if refusal and place and _is_one_column(head[0], head[place], delimiter, path):
            place, refusal = 0, ""
        header, below = head[place], head[place + 1 :]
    least, most = _used(header.cells), len(header.cells)
    fitting = [least <= len(row.cells) and _used(row.cells) <= most for row in below]
    return _Layout(delimiter, header, float(np.mean(fitting or 1)), refusal)


def _is_one_column(top: _Row, row: _Row, delimiter: str, path: str) -> bool:
    """Whether one word stands above a sentence, or above a cell of a TSV file."""
    is_prose = all(cell.startswith(" ") for cell in row.cells[1:])
    is_tsv = ".tsv" in path.lower()[-8:] and delimiter != "\t"
    return len(" ".join(top.cells).split()) == 1 and (is_prose or is_tsv)


def _has_names(row: _Row, request: Request) -> bool:
    """Whether it has all the columns that the user has chosen."""
    asked = {column.casefold() for column, _ in request.columns if column not in request.constants}
    return bool(asked) and asked <= {cell.strip().casefold() for cell in row.cells}


def _header_among(rows: list[_Row], request: Request) -> tuple[int, str]:
    """Its place, and a refusal if that is not sure."""
    if request.skip_rows is not None:
        return 0, ""
    for place, row in enumerate(rows[:_TITLE_ROWS]):
        if _has_names(row, request):
            return place, ""
    place = _after_titles(rows)
    header, below = rows[place], rows[place + 1 :]
    if _heads_data(header, below) or request.roles.keys() & map(str.strip, header.cells):
        return place, ""
    if data := _data_in(header, below):
        problem = f"{data!r:.60} looks like data, and not like a column's name"
    elif place and rows[place - 1].next_line == header.line:
        problem = f"it may be the header, or line {rows[0].line} may be"
    elif below and _heads_data(below[0], below[1:]):
        problem = f"it may be the header, or line {below[0].line} may be"
    else:
        return place, ""
    return place, (
        f"line {header.line}: {problem}. If there is no header, pass the names as header=[...]. "
        "Otherwise pass skip_rows= with the number of lines above it, which may be 0"
    )


def _after_titles(rows: list[_Row]) -> int:
    """A title leaves half of the table's width empty. A note is a comment or a caption."""
    filled = [[n for n, cell in enumerate(row.cells) if cell.strip()] for row in rows]
    width = np.median([len(each) for each in filled[len(rows) // 2 :]])
    for place, row in enumerate(rows[: min(len(rows) - 1, _TITLE_ROWS)] if width > 1 else ()):
        below, cells = rows[place + 1 :], [cell.strip() for cell in row.cells]
        # pandas leaves the name of its index blank.
        if len(filled[place]) <= max(1, width / 2) and (filled[place], len(cells)) != ([1], 2):
            continue
        if all(form_of(cells[n]) == _A_NUMBER for n in filled[place]):
            return 0  # One column, with decimal commas.
        is_apart = row.next_line < below[0].line and _heads_data(below[0], below[1:])
        is_dated = is_apart and re.search(r"\d", "".join(cells))
        if _heads_data(row, below) or not (is_dated or re.fullmatch("# .*|.*:", cells[0])):
            return place
    return 0


def form_of(cell: str) -> str:
    """What the cells of a column have in common, such as "c0" for "c17". Empty for a null."""
    if (cell := cell.strip()) in NULLS:
        return ""
    if _NUMBER.fullmatch(cell):
        return _A_NUMBER
    return _A_FILE if FILE_NAME.fullmatch(cell) else re.sub(r"\d+", "0", cell)


def _columns_under(row: _Row, below: list[_Row]) -> Iterator[tuple[str, list[str]]]:
    text = "".join(row.cells)
    others = [each.cells for each in below if "".join(each.cells).lstrip("\ufeff") != text]
    for n, cell in enumerate(row.cells):
        yield cell.strip(), [each[n].strip() for each in others if each[n:]]


def _heads_data(row: _Row, below: list[_Row]) -> bool:
    """Whether a word of it stands above only numbers or files' names, or years above amounts."""
    years = 0
    for top, cells in _columns_under(row, below):
        forms = set(map(form_of, cells)) - {""}
        if forms in ({_A_NUMBER}, {_A_FILE}) and form_of(top) not in ("", _A_NUMBER, _A_FILE):
            return _A_FILE not in map(form_of, row.cells)
        years += bool(_YEAR.fullmatch(top) and forms) and not any(map(_YEAR.fullmatch, cells))
    return years > 1


def _data_in(row: _Row, below: list[_Row]) -> str:
    """A cell that is a number or a file's name, or is like the cells under it."""
    for top, cells in _columns_under(row, below):
        kind = form_of(top)
        if kind in (_A_NUMBER, _A_FILE) or (kind and row.cells[1:] and kind in map(form_of, cells)):
            return top
    return ""


def _used(cells: list[str]) -> int:
    """How many there are, up to the last that is not blank."""
    return max((n + 1 for n, cell in enumerate(cells) if cell.strip()), default=0)


def _has_bare_quotes(data: bytes, layout: _Layout) -> bool:
    """Whether each line is a whole row, and some quotation mark is not around a cell."""
    width, rows = len(layout.header.cells), _rows(data, layout.header.line, layout.delimiter, False)
    if b'"' not in data or width == 1 or any(len(row.cells) != width for row in rows):
        return False
    edge = re.escape(layout.delimiter) + r"\r\n"
    quoted = rf'(?<![^{edge}]) *"[^"{edge}]*(""[^"{edge}]*)*" *(?![^{edge}])'
    return b'"' in re.sub(quoted.encode(), b"", data)


def _body(data: bytes, layout: _Layout, quoting: bool, path: str) -> tuple[list[Any], Array, Array]:
    """The columns, and the line and the width of each row that is not blank."""
    width, first = len(layout.header.cells), layout.header.next_line
    dialect = {"strict": True, "skipinitialspace": layout.is_spaced}
    reader, line = _reader(data, first, layout.delimiter, quoting, **dialect), first
    chunks, cells, lines, widths = [], list[str](), array.array("q"), array.array("q")
    with BadLines(path) as bad:
        try:
            for row in reader:
                # In one column, only a cell in quotes tells an empty one from a blank line.
                if "".join(row).strip(" \t\xa0\ufeff\x1a") or (width == 1 and row == [""]):
                    lines.append(line)
                    widths.append(len(row))
                    if len(row) > width and _used(row) > width:
                        bad.add(line, _too_many(_used(row), layout))
                    cells += row if len(row) == width else (row + [""] * width)[:width]
                    if len(cells) >= _CELLS_AT_ONCE:
                        chunks.append(pa.array(cells, pa.large_string()))
                        cells.clear()
                line = first + reader.line_num
        except csv.Error:
            bad.add(
                line,
                "a cell begins with a quote and does not end with one; put the whole cell in "
                'quotes, and write a quote inside it as "". If no cell is in quotes, pass '
                "quoting=False",
            )
    every = pa.concat_arrays([*chunks, pa.array(cells, pa.large_string())])
    del chunks
    columns = [every.take(np.arange(n, len(every), width)) for n in range(width)]
    return columns, np.array(lines, np.int64), np.array(widths, np.int64)


def _too_many(cells: int, layout: _Layout) -> str:
    return (
        f"it has {cells} cells, and the header on line {layout.header.line} has "
        f"{len(layout.header.cells)}; put a cell that holds {layout.delimiter!r} in quotes, or "
        "pass delimiter="
    )
