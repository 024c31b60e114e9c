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
from feedline_server.sources.formats.tables.stored import (
    AS_CLASS,
    AS_NAME,
    AS_NUMBER,
    AS_TEXT,
    CLOCK_TIME,
    FILE_NAME,
    UNLESS_SPANS,
    Request,
)
from feedline_server.storage.text import BadLines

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


# A zero in front makes a name, such as 007.
_WHOLE = r"[-+]?(0|[1-9]\d*)"
_PLAIN = r"[-+]?((0|[1-9]\d*)(M\d*)?|M\d+)([eE][-+]?\d+)?|[-+]?(?i:inf|infinity)"
_GROUPED = r"[-+]?[1-9]\d{0,2}([G \x{a0}\x{202f}'’]\d{3})+(M\d+)?"  # noqa: RUF001
# By the decimal mark.
_NUMBERS = {
    mark: f"{_PLAIN}|{_GROUPED}".replace("M", f"[{mark}]").replace("G", other)
    for mark, other in (".,", ",.")
}
_FIRST_CELLS = 256
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum|summe|gesamt", re.IGNORECASE)
_OF_A_LIST = re.compile(r"label|tag|class|categor|ids|box", re.IGNORECASE)


def typed_table(sheet: Sheet, path: str, request: Request) -> Any:
    """Only the chosen columns. It gives the sheet's names the spelling that the request has."""
    field_of = dict(request.columns)
    asked = {name.casefold(): name for name in field_of or [*request.roles, *request.fill_null]}
    is_missing = {name: name not in sheet.names for name in asked.values()}
    for number, name in enumerate(sheet.names):
        if is_missing.get(other := asked.get(name.casefold(), "")) and name not in is_missing:
            sheet.names[number] = other
    _settle_rows(sheet, path, request)
    columns = [
        _Column(name, cells, request.roles.get(field_of.get(name, name), ""))
        for name, cells in zip(sheet.names, sheet.columns, strict=True)
    ]
    marks = {mark for each in columns if len(each.marks) == 1 for mark in each.marks}
    chosen = [each for each in columns if request.wants(each.name)]
    arrays = []
    for column in chosen:
        is_filled = field_of.get(column.name, column.name) in request.fill_null
        mark = _decimal_mark(column, marks, sheet, path, request)
        sheet.placeholders += [column.name] * column.is_all_nulls
        arrays.append(column.typed(mark, is_filled or column.name in request.fill_null))
        may_be_list = column.as_list(mark, sheet) if mark and not request.decimal else ""
        if refusal := may_be_list or column.stray_word(arrays[-1], sheet):
            sheet.refusals.append(f"{path}, {refusal}")
    return pa.table(arrays, [each.name for each in chosen])


def _settle_rows(sheet: Sheet, path: str, request: Request) -> None:
    """Rows that may be no samples are refused, unless `extra_rows` says what to do with them."""
    finders = {"repeats the header": _headers, "may be a note": _notes, "may be totals": _totals}
    for problem, find in finders.items() if request.extra_rows != "keep" else ():
        if len(sheet.lines) and (rows := find(sheet)).any():
            if not request.extra_rows:
                sheet.refusals.append(
                    f"{path}, line {sheet.lines[rows][0]}: it {problem}. Pass "
                    'extra_rows="skip" to leave such rows out, or "keep" if they are samples'
                )
            sheet.leave_out(rows)
    filled = {*request.fill_null, *(c for c, f in request.columns if f in request.fill_null)}
    needed = max((n + 1 for n, name in enumerate(sheet.names) if name not in filled), default=0)
    if request.extra_rows != "keep" and (is_short := sheet.widths < needed).any():
        sheet.refusals.append(
            f"{path}, line {sheet.lines[is_short][0]}: it has fewer cells than the header. If the "
            f"rest are empty, give {sheet.names[sheet.widths[is_short].min() :]!r:.200} values "
            "in fill_null="
        )


def _headers(sheet: Sheet) -> Array:
    """As where files were joined."""
    found = np.full(len(sheet.lines), len(sheet.names) > 1)
    for name, cells in zip(sheet.names, sheet.columns, strict=True):
        if found.any():
            cells = pc.utf8_lower(pc.utf8_trim(cells, " \t\xa0\ufeff"))
            found &= np.asarray(pc.is_in(cells, pa.array([name.lower(), ""])))
    found &= ~is_blank(sheet.columns[-1])
    return found


def _notes(sheet: Sheet) -> Array:
    """The rows at the end that have only a first cell of words, if a blank line is above them."""
    found, start = np.zeros(len(sheet.lines), bool), len(sheet.lines)
    while start and not any(cells[start - 1].as_py().strip() for cells in sheet.columns[1:]):
        if (start := start - 1) < len(found) - _FIRST_CELLS:
            return found
    if 0 < start < len(found) and form_of(sheet.columns[0][start].as_py()).strip("0."):
        breaks = sum(cells[start - 1].as_py().count("\n") for cells in sheet.columns)
        found[start:] = sheet.lines[start] - sheet.lines[start - 1] - breaks > 1
    return found


def _totals(sheet: Sheet) -> Array:
    """The last row, if it sums the others, and then any subtotals too."""
    found = np.zeros(len(sheet.lines), bool)
    if len(found) < 2 or len(sheet.names) < 2:
        return found
    filled = [cells for cells in sheet.columns if cells[-1].as_py().strip()]
    amounts = (_Column("", cells, "").amounts() for cells in filled)
    pairs = ((each[-1], each[:-1]) for each in amounts if each is not None)
    if filled and _TOTAL.fullmatch(filled[0][-1].as_py().strip()):
        # The word alone may be a sample, as in a vocabulary.
        signs = np.array([(np.isclose(x, above.sum()), x >= above.max()) for x, above in pairs])
        is_sum = len(signs) and (signs[:, 0].any() or signs[:, 1].all())
        found[-1] = is_sum or len(filled) < len(sheet.columns)
    else:
        # A few small numbers, such as 1, 2 and 3, may add up by chance.
        sums = (
            np.count_nonzero(above) > 2 and x > above.max() > 1 and np.isclose(x, above.sum(), 1e-9)
            for x, above in pairs
        )
        found[-1] = next(sums, False) and all(sums)
    if found[-1]:
        found |= np.asarray(pc.match_substring_regex(sheet.columns[0], r"(?i)^\s*sub[ -]?total"))
    return found


class _Column:
    def __init__(self, name: str, cells: Any, role: str) -> None:
        self.name, self._cells, self._role = name, cells, role
        self._trimmed = pc.utf8_trim_whitespace(cells)
        self._values = pc.if_else(pc.is_in(self._trimmed, pa.array(NULLS)), None, self._trimmed)
        may_be_numbers = role not in (AS_TEXT, AS_NAME)
        if may_be_numbers and not pc.all(pc.string_is_ascii(self._values), min_count=0).as_py():
            self._values = pc.replace_substring(self._values, "\N{MINUS SIGN}", "-")
        self.is_whole = may_be_numbers and self._all_match(_WHOLE)
        # The decimal marks with which all its cells are numbers.
        self.marks = [
            mark
            for mark, form in _NUMBERS.items()
            if may_be_numbers and not (self.is_whole or role == AS_CLASS) and self._all_match(form)
        ]

    @property
    def is_all_nulls(self) -> bool:
        return not self._role and self._values.null_count == len(self._values)

    def first_with(self, form: str) -> int:
        return int(pc.index(pc.match_substring_regex(self._values, form), True).as_py())

    def cell(self, row: int) -> str:
        return str(self._trimmed[row].as_py())

    def typed(self, mark: str | None, is_filled: bool) -> Any:
        if self._values.null_count == len(self._values) and self._role != AS_TEXT:
            if self._role == AS_NUMBER or not pc.any(pc.not_equal(self._trimmed, "")).as_py():
                return pa.nulls(len(self._values))
        elif self.is_whole or mark:
            return self._numbers(mark)
        elif not self._role and self._all_match("(?i:true|false)"):
            return pc.equal(pc.utf8_lower(self._values), "true")
        return self._text(is_filled)

    def amounts(self) -> Array | None:
        """Its numbers under the likeliest decimal mark, with 0 for nulls. None if it is words."""
        typed = self.typed(next(iter(self.marks), None), False)
        is_numbers = pa.types.is_integer(typed.type) or pa.types.is_floating(typed.type)
        return np.asarray(typed.fill_null(0), float) if is_numbers else None

    def stray_word(self, typed: Any, sheet: Sheet) -> str:
        """A refusal, if a few cells have made text of a column of numbers."""
        if self._role or "string" not in str(typed.type):
            return ""
        number = f"^({'|'.join(_NUMBERS.values())})$"
        if (
            pc.mean(pc.match_substring_regex(self._values[:_FIRST_CELLS], number)).as_py() or 0
        ) < 0.5:
            return ""
        is_odd = ~np.asarray(pc.match_substring_regex(self._values, number).fill_null(True))
        if not 0 < is_odd.sum() <= max(1, len(is_odd) // 10):
            return ""
        if pc.any(pc.match_substring_regex(self._values, r"^0\d[\d.,]*$")).as_py():
            return ""
        is_time = pc.match_substring_regex(self._values, f"^{CLOCK_TIME.pattern}$").fill_null(False)
        is_word = is_odd & ~np.asarray(is_time)
        row = int((is_word if is_word.any() else is_odd).argmax())
        return (
            f"line {sheet.lines[row]}: {self.cell(row)!r:.60} is not a number, as the rest of the "
            f'column {self.name!r} is. Mend it, `declare` the column as "text" or "class" on the '
            f"Table itself, or leave it out with columns={'' if is_word.any() else UNLESS_SPANS}"
        )

    def as_list(self, mark: str, sheet: Sheet) -> str:
        """A refusal, if cells that were read as numbers may as well be lists, such as "3,7"."""
        has_mark, is_named = pc.match_substring(self._values, mark), _OF_A_LIST.search(self.name)
        if mark == "," and pc.any(has_mark).as_py():
            is_mixed = sheet.delimiter != ";" and not pc.all(has_mark).as_py()
            form = "," if sheet.delimiter == "," or is_mixed or is_named else ""
        elif pc.any(pc.match_substring_regex(self._values, f"[{mark}]|[, ]0")).as_py():
            form = ""  # Decimals, or a group such as 000, show that it is amounts.
        else:
            form = "[, ]" if is_named else " |,.*,"
        if not form or (row := self.first_with(form)) < 0:
            return ""
        return (
            f"line {sheet.lines[row]}: {self.cell(row)!r:.60} in the column {self.name!r} may be "
            f'one number or a list. For a number, pass decimal="{mark}". For a list, `declare` the '
            'column as "text" on the Table itself, or save the table as JSON Lines'
        )

    def _all_match(self, form: str) -> bool:
        return all(
            pc.all(pc.match_substring_regex(part, f"^({form})$"), min_count=0).as_py()
            for part in (self._values[:_FIRST_CELLS], self._values)
        )

    def _numbers(self, mark: str | None) -> Any:
        values = pc.utf8_ltrim(self._values, "+")
        if mark:
            values = pc.replace_substring_regex(values, rf"[^\w+{mark}-]", "")
            values = pc.replace_substring(values, mark, ".")
        is_whole = self.is_whole or not pc.any(pc.match_substring_regex(values, "[^-0-9]")).as_py()
        for kind in (pa.int64(), pa.uint64()) if is_whole else (pa.float64(),):
            try:
                return values.cast(kind)
            except pa.ArrowInvalid:
                continue
        return self._text(False)  # So many digits are a name, which a float would round.

    def _text(self, is_filled: bool) -> Any:
        if self._role in (AS_NAME, AS_CLASS) or is_filled:
            kept = self._cells if self._role in ("", AS_TEXT) else self._trimmed
            return pc.if_else(pc.equal(self._trimmed, ""), None, kept)
        return self._cells


def _decimal_mark(
    column: _Column, marks: set[str], sheet: Sheet, path: str, request: Request
) -> str | None:
    """None if the column is not numbers. `marks` are those that the sheet's columns prove."""
    if request.decimal:
        return request.decimal if request.decimal in column.marks else None
    if column.marks == [","] and "." in marks and sheet.delimiter == ",":
        return None  # Beside decimal points, "3,7" is a list.
    if len(column.marks) < 2:
        return next(iter(column.marks), None)
    if len(marks) == 1:
        return min(marks)
    # Each mark in it has three digits after it, and so may also set off the thousands.
    usual = {",": ".", ";": ","}.get(sheet.delimiter, ".")
    if (row := column.first_with("," if usual == "." else "[.]")) >= 0:
        sheet.refusals.append(
            f"{path}, line {sheet.lines[row]}: {column.cell(row)!r} in the column {column.name!r} "
            'may have decimals or thousands; pass decimal="." or decimal=","'
        )
    return usual
