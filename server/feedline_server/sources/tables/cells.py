"""Tells a spreadsheet's samples from its other rows, and gives each column its type."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.fields import Array
from feedline_server.sources.tables.request import AS_CLASS, AS_NAME, AS_NUMBER, AS_TEXT, Request
from feedline_server.sources.tables.spreadsheet import NULLS, Sheet, form_of, is_blank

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
        row = int(is_odd.argmax())
        return (
            f"line {sheet.lines[row]}: {self.cell(row)!r:.60} is not a number, as the rest of the "
            f'column {self.name!r} is. Mend it, `declare` the column as "text" or "class" on the '
            "Table itself, or leave it out with columns="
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
