"""From records to where they are stored, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from feedline.batch import Origin
from feedline.fields import Array, offsets_of
from feedline.wire.urls import redacted
from feedline_server.ordering.records import among_parts
from feedline_server.sources.base import Reader, lengths_in, readers_in
from feedline_server.system.context import Context

# Says whether a path is the one that is looked for.
PathTest = Callable[[str], bool]


@runtime_checkable
class HasFiles(Protocol):
    def files(self) -> tuple[Sequence[str], Array]:
        """For files that hold many records: their paths, each one's first, and then the count."""


@runtime_checkable
class HoldsDocuments(Protocol):
    """For packed rows."""

    def origins(self, records: Array, context: Context) -> list[list[Origin]]: ...


@runtime_checkable
class FindsDocuments(Protocol):
    """For packed rows that have an end."""

    def records_with(self, is_path: PathTest, row: int, context: Context) -> Array: ...


def origins_in(reader: Reader, records: Array, context: Context) -> list[list[Origin]]:
    if isinstance(reader, HoldsDocuments):
        return reader.origins(records, context)
    found: list[list[Origin]] = [[] for _ in records]
    if parts := readers_in(reader):
        for number, rows, own in among_parts(_first_records(parts), records):
            for row, origins in zip(rows, origins_in(parts[number], own, context), strict=True):
                found[row] = origins
    elif isinstance(reader, HasFiles):
        paths, firsts = reader.files()
        for file, rows, own in among_parts(firsts, records):
            for row, number in zip(rows, own.tolist(), strict=True):
                found[row] = [Origin(redacted(paths[file]), number, None, None)]
    else:
        found = [[Origin(redacted(reader.path(each)), 0, None, None)] for each in records.tolist()]
    if "tokens" in reader.info.span_fields and any(each[0].stop is None for each in found):
        lengths = lengths_in(reader, "tokens", records).tolist()
        return [
            [own._replace(start=0, stop=n)] for (own, *_), n in zip(found, lengths, strict=True)
        ]
    return found


def records_with(reader: Reader, is_path: PathTest, row: int, context: Context) -> Array:
    """Those that are a stored sample, or hold a part of it."""
    if isinstance(reader, FindsDocuments):
        return reader.records_with(is_path, row, context)
    if parts := readers_in(reader):
        pairs = zip(_first_records(parts), parts, strict=False)
        return np.concatenate(
            [at + records_with(part, is_path, row, context) for at, part in pairs]
        )
    if isinstance(reader, HasFiles):
        paths, firsts = reader.files()
        files = np.flatnonzero(np.array(list(map(is_path, paths))) & (np.diff(firsts) > row))
        records: Array = firsts[files] + row
        return records
    count = 0 if row else reader.info.ids.record_count
    return np.array([each for each in range(count) if is_path(reader.path(each))], np.int64)


def _first_records(parts: Sequence[Reader]) -> Array:
    return offsets_of(np.array([part.info.ids.record_count for part in parts]))
