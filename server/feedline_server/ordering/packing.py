"""Where documents lie in packed rows. Checkpoints depend on these exact places.

The rows, end to end, are one run of places. Each document has consecutive ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.jit.compiled import compiled, inner, lean, signed
from feedline_server.jit.native import words_at

# Whole documents find their row among this many. More would fill rows no better.
_WINDOW = 1 << 18
# It leaves room for the shortest once at most this many of them would still fit.
_AHEAD = 4
_U = np.uintp
# Those of `stored` that `write_rows` is compiled for ahead.
STORED_TYPES = tuple(map(np.dtype, ("uint16", "int32", "int64")))


def whole_in_rows(lengths: Array, length: int, looks_ahead: bool = False) -> tuple[Array, Array]:
    """An order of the documents, and the first place of each in that order. None is cut.

    Each row takes the longest document that still fits, until none does. The rows, and the
    documents in each, then keep the order that they were given in as far as they can.

    If it `looks_ahead`, it also tries leaving room for the shortest ones near a row's end. That
    fills rows better where all the documents are long, as those with an image are.
    """
    orders, starts, rows_before = [], [], 0
    for first in range(0, len(lengths), _WINDOW):
        own = lengths[first : first + _WINDOW]
        # Of equal ones, the earliest is taken first.
        shortest = len(own) - 1 - np.argsort(own[::-1], kind="stable")
        rows = np.empty_like(shortest)
        tried = (_fill_rows(own[shortest], length, n) for n in (1, _AHEAD)[: 1 + looks_ahead])
        rows[shortest] = min(tried, key=np.max)
        leaders = np.unique(rows, return_index=True)[1]
        rows = np.argsort(np.argsort(leaders))[rows]
        order = np.argsort(rows, kind="stable")
        places = offsets_of(own[order])[:-1]
        row_starts = places[offsets_of(np.bincount(rows))[:-1]]
        starts.append((rows_before + rows[order]) * length + places - row_starts[rows[order]])
        orders.append(first + order)
        rows_before += len(leaders)
    return np.concatenate(orders), np.concatenate(starts)


@compiled
def _fill_rows(ascending: Array, length: int, ahead: int) -> Array:
    """The row of each of these lengths, which are from 1 to `length`."""
    # `unplaced[n]` leads towards the count of documents up to the last unplaced one of the first n.
    rows, unplaced = np.empty(len(ascending), np.int64), np.arange(len(ascending) + 1)
    row, room, least = 0, length, 0
    for _ in range(len(ascending)):
        while unplaced[least + 1] != least + 1:
            least += 1
        more = room // ascending[least] - 1
        kept = more * ascending[least] if room < length and 0 < more < ahead else 0
        count = _unplaced_among(unplaced, _fitting(ascending, room - kept))
        if not count:
            row, room = row + 1, length
            count = _unplaced_among(unplaced, len(ascending))
        rows[count - 1], unplaced[count], room = row, count - 1, room - ascending[count - 1]
    return rows


@lean
def _fitting(ascending: Array, room: int) -> int:
    low, high = 0, len(ascending)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ascending[middle] <= room else (low, middle)
    return low


@lean
def _unplaced_among(unplaced: Array, count: int) -> int:
    while unplaced[count] != count:
        unplaced[count] = unplaced[unplaced[count]]
        count = unplaced[count]
    return count


class Places(NamedTuple):
    """Each document's record, first place and end, in the order of the places."""

    records: Array
    starts: Array
    stops: Array

    @classmethod
    def of(cls, records: Array, starts: Array, stops: Array) -> Places:
        """All are made read-only, as an index's are, so that one compiled kernel serves."""
        return cls(*(np.broadcast_to(each, len(records)) for each in (records, starts, stops)))


@compiled
def spans_in_rows(
    places: Places, rows: Array, length: int, has_eos: bool
) -> tuple[Array, Array, Array]:
    """For each part of a document in these rows: its record, the first and the count of the
    tokens to read from it, and its span as `write_rows` takes it."""
    firsts = _first_ending_after(places.stops, rows * length)
    ends, total = firsts.copy(), 0
    for row in range(len(rows)):
        while ends[row] < len(places.starts) and (
            places.starts[ends[row]] < (rows[row] + 1) * length
        ):
            ends[row], total = ends[row] + 1, total + 1
    records = np.empty(total, np.int64)
    reads, spans, at = np.empty((total, 2), np.int64), np.empty((total, 3), np.int64), 0
    for row in range(len(rows)):
        for document in range(firsts[row], ends[row]):
            start, stop = places.starts[document], places.stops[document]
            low, high = max(start, rows[row] * length), min(stop, (rows[row] + 1) * length)
            stored = high - low - (has_eos and high == stop)
            records[at], reads[at, 0], reads[at, 1] = places.records[document], low - start, stored
            spans[at, 0], spans[at, 1], spans[at, 2] = row, stored, high - low
            at += 1
    return records, reads, spans


def table_of(places: Sequence[Places], first_records: Array) -> Array:
    """For `spans_in_parts`. It has addresses, so the places must be kept with it."""
    rows = [[*(array.ctypes.data for array in each), len(each.records)] for each in places]
    return np.column_stack([rows, first_records[: len(rows)]])


@compiled
def spans_in_parts(
    table: Array, bounds: Array, rows: Array, length: int, has_eos: bool
) -> tuple[Array, Array, Array]:
    """As `spans_in_rows`, for several parts in one call. Each has the rows between two bounds."""
    found, total = [], 0
    for part in range(len(table)):
        if bounds[part] < bounds[part + 1]:
            count, own = table[part, 3], rows[bounds[part] : bounds[part + 1]]
            starts, stops = words_at(table[part, 1], count), words_at(table[part, 2], count)
            places = Places(words_at(table[part, 0], count), starts, stops)
            found.append((part, spans_in_rows(places, own, length, has_eos)))
            total += len(found[-1][1][0])
    records = np.empty(total, np.int64)
    reads, spans, at = np.empty((total, 2), np.int64), np.empty((total, 3), np.int64), 0
    for part, (own_records, own_reads, own_spans) in found:
        for index in range(len(own_records)):
            records[at] = table[part, 4] + own_records[index]
            reads[at, 0], reads[at, 1] = own_reads[index, 0], own_reads[index, 1]
            spans[at, 0] = bounds[part] + own_spans[index, 0]
            spans[at, 1], spans[at, 2] = own_spans[index, 1], own_spans[index, 2]
            at += 1
    return records, reads, spans


@inner
def _first_ending_after(stops: Array, places: Array) -> Array:
    """The searches go in step, so that in a large corpus their waits for memory overlap."""
    firsts, among = np.zeros(len(places), np.int64), len(stops) + 1
    while among > 1:
        half = among // 2
        for index in range(len(places)):
            firsts[index] += half * (stops[firsts[index] + half - 1] <= places[index])
        among -= half
    return firsts


@compiled
def write_rows(
    stored: Array,
    spans: Array,
    eos: int,
    pad: int,
    tokens: Array,
    segments: Array,
    positions: Array,
) -> None:
    """`stored` is the spans' tokens, end to end.

    Each span is its row, its count of those tokens, and its length, which is one more if it has
    the eos. A row's spans follow each other, and a row that has none is left as it is.
    """
    span = taken = 0
    while span < len(spans):
        row, at, segment = spans[span, 0], 0, 0
        while span < len(spans) and spans[span, 0] == row:
            count, stop, segment = spans[span, 1], at + spans[span, 2], segment + 1
            source, target = stored[taken : taken + count], tokens[row][at:stop]
            if len(source) != count or len(target) != stop - at or count > stop - at:
                raise IndexError
            for index in range(count):
                target[index] = source[index]
            for index in range(count, stop - at):
                target[index] = eos
            _number(segments[row][at:stop], positions[row][at:stop], segment)
            span, taken, at = span + 1, taken + count, stop
        for index in range(at, tokens.shape[1]):
            tokens[row, _U(index)], segments[row, _U(index)], positions[row, _U(index)] = pad, 0, 0


@lean
def _number(segments: Array, positions: Array, segment: int) -> None:
    for index in range(len(segments)):
        segments[index] = segment
    for index in range(len(positions)):
        positions[index] = signed(index)


@compiled
def cut_after(eos: int, rows: Array, tokens: Array, segments: Array, positions: Array) -> None:
    """Begins a new segment after each eos, in these rows that `write_rows` has made."""
    for row in rows:
        segment = position = 0
        for index in range(tokens.shape[1]):
            if not segments[row, index]:
                break
            if not positions[row, index] or tokens[row, index - 1] == eos:
                segment, position = segment + 1, 0
            segments[row, index], positions[row, index] = segment, position
            position += 1
