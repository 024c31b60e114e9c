"""Tells a spreadsheet's header from the titles and notes above it."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
FILE_NAME = re.compile(r".+\.(jpe?g|png|webp|bmp|tiff?|npy|wav|flac|mp3|mp4)\s*", re.IGNORECASE)
# Among numbers, these are nulls. Among words they are words.
NULLS = [
    *("", "NA", "N/A", "n/a", "NULL", "null", "None", "nan", "NaN", "<NA>", r"\N"),
    *("#N/A", "#NA", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"),
]
# The most rows that may be above the header.
_TITLE_ROWS = 20
# A cell that a note has and a header seldom has: a comment, a caption, or a date.
_OF_A_NOTE = re.compile(r"\s*(# .*|.*:|\d.*)\s*")
# How sure it is that a row is the header.
GUESSED, SHOWN, NAMED = range(3)


class Header(NamedTuple):
    place: int
    certainty: int


def used(row: list[str]) -> int:
    """Its cells up to the last that is not blank."""
    return max((n + 1 for n, cell in enumerate(row) if cell.strip()), default=0)


def header_among(rows: list[list[str]], numbers: list[int], asked: Collection[str]) -> Header:
    """`numbers` count the blank rows too. `asked` are the columns that the user has named."""
    for place, row in enumerate(rows[:_TITLE_ROWS] if asked else ()):
        if {name.casefold() for name in asked} <= {cell.strip().casefold() for cell in row}:
            return Header(place, NAMED)
    first = _first_spanning(rows)
    if _heads_data(rows[first], rows[first + 1 :]):
        return Header(first, SHOWN)
    # Notes may span the table too. Then they look like notes, or one gap sets them apart.
    gaps = np.flatnonzero(np.diff(numbers) > 1) + 1
    for place in range(first + 1, min(len(rows) - 1, _TITLE_ROWS)):
        are_notes = all(any(map(_OF_A_NOTE.fullmatch, row)) for row in rows[first:place])
        is_apart = place in gaps and place + 1 not in gaps
        if (are_notes or is_apart) and _heads_data(rows[place], rows[place + 1 :]):
            return Header(place, SHOWN if are_notes and is_apart else GUESSED)
        if are_notes and is_apart and _are_words(rows[place]):
            return Header(place, GUESSED)
    return Header(first, GUESSED)


def _first_spanning(rows: list[list[str]]) -> int:
    filled = [{n for n, cell in enumerate(row) if cell.strip()} for row in rows]
    width = np.median([len(each) for each in filled[len(rows) // 2 :]])
    for place, cells in enumerate(filled[:_TITLE_ROWS] if width > 1 else ()):
        # pandas leaves the header of its index blank.
        is_indexed = len(rows[place]) == 2 and cells == {1}
        if len(cells) > max(1, width / 2) or is_indexed:
            is_data = all(NUMBER.fullmatch(rows[place][n]) for n in cells) or place == len(rows) - 1
            return 0 if is_data else place
    return 0


def _is_data(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or FILE_NAME.fullmatch(cell))


def _are_words(row: list[str]) -> bool:
    cells = [cell.strip() for cell in row[: used(row)]]
    return not any(map(_is_data, cells)) and set(cells[1:]).isdisjoint(NULLS)


def _heads_data(row: list[str], below: list[list[str]]) -> bool:
    """Whether it is words, of which one stands above only numbers or files' names."""
    columns = (
        [each[n] for each in below if each[n:] and each[n].strip() not in NULLS]
        for n in range(used(row))
    )
    return _are_words(row) and any(cells and all(map(_is_data, cells)) for cells in columns)
