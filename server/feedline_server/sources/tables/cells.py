"""Gives each column of a spreadsheet its type, going by all its cells."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.errors import DataError
from feedline_server.sources.tables.header import FILE_NAME, NULLS, NUMBER
from feedline_server.sources.tables.request import AS_CLASS, AS_NAME, AS_NUMBER, AS_TEXT, Request
from feedline_server.sources.tables.spreadsheet import Sheet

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
_TOTAL = re.compile(r"(grand )?totals?:?|sum", re.IGNORECASE)
_OF_A_LIST = re.compile(r"label|tag|class|categor|ids|box", re.IGNORECASE)


def typed_table(sheet: Sheet, path: str, request: Request) -> Any:
    """Only the chosen columns. It gives the sheet's names the spelling that the request has."""
    field_of = dict(request.columns)
    asked = {name.casefold(): name for name in field_of or [*request.roles, *request.fill_null]}
    is_missing = {name: name not in sheet.names for name in asked.values()}
    for number, name in enumerate(sheet.names):
        if is_missing.get(other := asked.get(name.casefold(), "")) and name not in is_missing:
            sheet.names[number] = other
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
        may_be_list = column.list_doubt(mark, sheet) if mark and not request.decimal else ""
        if doubt := may_be_list or column.doubt(arrays[-1], sheet):
            sheet.warnings.append(f"{path}, {doubt}")
    is_guessed = not request.header and not request.columns
    if is_guessed and (data := [each.name for each in columns if each.has_data_on_top]):
        sheet.warnings.append(
            f"{path}: its first row is taken for the header, though {data[0]!r:.60} looks like "
            "data. If it has no header, pass the columns' names as header=[...]. If that row is a "
            "title, name the columns in columns="
        )
    if len(columns) > 1 and len(sheet.lines) > 1 and _TOTAL.fullmatch(last := columns[0].cell(-1)):
        sheet.warnings.append(
            f"{path}, line {sheet.lines[-1]}: the last row begins with {last!r}, and is a sample. "
            "If it only sums the others, remove it"
        )
    return pa.table(arrays, [each.name for each in chosen])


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
    def has_data_on_top(self) -> bool:
        return bool(FILE_NAME.fullmatch(self.name) or NUMBER.fullmatch(self.name))

    @property
    def is_all_nulls(self) -> bool:
        return not self._role and self._values.null_count == len(self._values)

    def first_with(self, mark: str) -> int:
        return int(pc.index(pc.match_substring(self._values, mark), True).as_py())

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

    def doubt(self, typed: Any, sheet: Sheet) -> str:
        """A warning, if a few cells have made text of a column of numbers."""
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
        if NUMBER.fullmatch(self.cell(row := int(is_odd.argmax()))) and self.cell(row)[0] == "0":
            return ""
        return (
            f"line {sheet.lines[row]}: {self.cell(row)!r:.60} is not a number, so the whole column "
            f'{self.name!r} is read as text. Mend it, or `declare` the column as "text"'
        )

    def list_doubt(self, mark: str, sheet: Sheet) -> str:
        """A warning, if cells that were read as numbers may as well be lists, such as "3,7"."""
        has_mark = pc.match_substring(self._values, mark)
        if mark == "," and pc.any(has_mark).as_py():
            is_mixed = sheet.delimiter != ";" and not pc.all(has_mark).as_py()
            is_doubtful = sheet.delimiter == "," or is_mixed or _OF_A_LIST.search(self.name)
            row = self.first_with(",") if is_doubtful else -1
        else:
            row = -1 if pc.any(has_mark).as_py() else max(map(self.first_with, ", "))
        return (row >= 0) * (
            f"line {sheet.lines[row]}: {self.cell(row)!r:.60} in the column {self.name!r} is read "
            f'as one number. If it is, pass decimal="{mark}". If it is a list, `declare` the '
            'column as "text"'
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
    if (row := column.first_with("," if usual == "." else ".")) < 0:
        return usual
    raise DataError(
        f"{path}, line {sheet.lines[row]}: {column.cell(row)!r} in the column {column.name!r} may "
        'have decimals or thousands; pass decimal="." or decimal=","'
    )
