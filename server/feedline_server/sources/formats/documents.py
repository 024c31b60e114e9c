"""One field of a corpus's documents, read from the start of a block a slice at a time.

Nothing here takes a pass over the files. Checkpoints depend on where blocks and slices are cut: a
change needs a new checkpoint version.
"""

from __future__ import annotations

import abc
import codecs
import contextlib
import functools
import itertools
import json
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DataError, SpecError
from feedline.fields import Array, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import member_of
from feedline_server.digest import digest
from feedline_server.sources.base import OpenContext
from feedline_server.sources.formats.tables.indexes import TableFiles
from feedline_server.sources.formats.tables.stored import BYTES, LIST, TEXT
from feedline_server.storage import text
from feedline_server.storage.pieces import DataFiles

SLICE_BYTES = 512 << 10
# Small row groups are joined into blocks of about this stored size. A small file has up to this
# many shorter ones, so that it is not read from front to back.
_BLOCK_BYTES, _SMALL_BLOCKS = 8 << 20, 8
# The fingerprint takes files whole if they are this small together, and otherwise their ends.
_HASHED_BYTES, _END_BYTES = 8 << 20, 4 << 10
_JSON_LINES = re.compile(r"\.(jsonl?|ndjson)(\.(gz|bz2|xz|zst|zstd))?$", re.IGNORECASE)
_COMPRESSED, _USUAL_COMPRESSION = re.compile(r"\.(gz|bz2|xz|zst|zstd)$", re.IGNORECASE), 3
_FOOTERS_KEPT = 32


class Fault(str):
    """It stands in for a bad document, and says why it is bad."""


class Unparsed(NamedTuple):
    """A slice. One that is only passed over is never parsed."""

    first: int
    is_last: bool
    # Gives each document's text or tokens, None for a null, or a Fault.
    values: Callable[[], Sequence[Any]]


Slices = Generator[Unparsed, None, None]


class Documents(abc.ABC):
    """Each block has its file, the number there of its first document, and its stated size."""

    field = "text"
    # All that a document's value depends on besides its file.
    work: object = None

    def __init__(self, files: DataFiles) -> None:
        self.files, self.block_files = files, np.arange(len(files.paths))
        self.firsts, self.sizes = self.block_files * 0, np.array(files.versions)[:, 0]

    def unpacked_sizes(self) -> Array:
        """Of each block. It is a guess for a file that is compressed."""
        is_compressed = np.array([bool(_COMPRESSED.search(each)) for each in self.files.paths])
        sizes: Array = self.sizes * np.where(is_compressed, _USUAL_COMPRESSION, 1)
        return sizes

    def has(self, block: int, row: int) -> bool:
        """For a row of the block's file, from the block's first on. It reads up to there."""
        with contextlib.closing(self.slices(block)) as slices:
            return any(
                row < each.first + (len(each.values()) if each.is_last else 0) for each in slices
            )

    @abc.abstractmethod
    def slices(self, block: int) -> Slices: ...

    def fingerprint(self) -> str:
        """A compressed file ends in a checksum of all its text."""

        def of_file(number: int) -> bytes:
            path, version = files.paths[number], files.versions[number]
            size = version.size if files.size <= _HASHED_BYTES else min(version.size, _END_BYTES)
            files.storage.activity.advance()
            end = bytes(files.storage.fetch(path, version, version.size - size, size))
            return digest(end, np.array(version.size)).encode()

        files = self.files
        return digest(*files.storage.each(files.paths[0], of_file, range(len(files.paths))))


def documents_of(source: pb.Packed, opening: OpenContext) -> Documents | None:
    """None if it is not a format that can be read so."""
    member = member_of(source.source)
    if any(each.kind not in (pb.KIND_TEXT, pb.KIND_TOKENS) for each in source.source.declared):
        return None
    if isinstance(member, pb.TextLines) and member.text and source.tokenizer:
        paths = [each.path for each in opening.files(member)]
        return _Lines(DataFiles(opening.storage, paths)) if source.field in ("", "text") else None
    if not isinstance(member, pb.Table | pb.Parquet):
        return None
    if (table := TableFiles(member, opening)).is_parquet:
        return _Parquet(table, source)
    return _JsonLines(table, source) if all(map(_JSON_LINES.search, table.files.paths)) else None


def field_to_pack(source: pb.Packed, will_do: Mapping[str, bool], listed: str) -> str:
    """The named one, else the one with the usual name, else the only one that will do."""
    fitting, usual = list(filter(will_do.get, will_do)), "text" if source.tokenizer else "tokens"
    usual = "input_ids" if usual not in fitting and "input_ids" in fitting else usual
    name = source.field or (usual if usual in fitting or len(fitting) != 1 else fitting[0])
    if source.online and not source.tokenizer and name != "labels" and "labels" in fitting:
        raise SpecError(
            "with online=True, Packed would drop the labels; leave that out, or leave them out "
            "with columns="
        )
    if name not in fitting:
        wanted = "text" if source.tokenizer else "a list of whole numbers, or text with tokenizer="
        raise SpecError(
            f"Packed needs {name!r} to be {wanted}. Its source has {listed}; say which with field="
        )
    return name


class _Column(Documents):
    def _choose(self, table: TableFiles, source: pb.Packed, will_do: Mapping[str, bool]) -> None:
        request, listed = table.request, ", ".join(itertools.islice(will_do, 100)) or "no fields"
        self.field = field_to_pack(source, will_do, listed)
        self._column = next((c for c, name in request.columns if name == self.field), self.field)
        self._fill = request.fill_null.get(self.field, request.fill_null.get(self._column))
        self.work = [self._column, self._fill]

    def _filled(self, values: Sequence[Any]) -> Sequence[Any]:
        return values if self._fill is None else [self._fill if v is None else v for v in values]


class _Parquet(_Column):
    def __init__(self, table: TableFiles, source: pb.Packed) -> None:
        super().__init__(files := table.files)
        self._summaries, self._groups = table.from_footers(), list[range]()
        blocks: list[tuple[int, int, int]] = []
        for file, summary in enumerate(self._summaries):
            will_do = {
                name: layout in (TEXT, BYTES)
                if source.tokenizer
                else layout == LIST and np.dtype(dtype).kind in "iu" and not shape
                for name, (layout, dtype, shape) in summary["forms"].items()
            }
            if not summary["count"]:
                continue
            if not blocks:
                self._choose(table, source, will_do)
                self._column = summary["origins"][self.field]
            elif not will_do.get(self.field):
                raise DataError(
                    f"{files.paths[file]} has no column {self._column!r} of the type that "
                    f"{files.paths[blocks[0][0]]} has; store it alike in all"
                )
            rows, size = offsets_of(np.array(summary["groups"])), files.versions[file].size
            count = max(
                size // _BLOCK_BYTES, min(size * _SMALL_BLOCKS // _BLOCK_BYTES, _SMALL_BLOCKS), 1
            )
            cuts = np.unique(np.searchsorted(rows, np.arange(count + 1) * rows[-1] // count))
            for low, high in itertools.pairwise(cuts.tolist()):
                self._groups.append(range(low, high))
                blocks.append(
                    (file, rows[low], size * int(rows[high] - rows[low]) // int(rows[-1]))
                )
        self.block_files, self.firsts, self.sizes = np.array(blocks, np.int64).reshape(-1, 3).T
        self._footer = functools.lru_cache(_FOOTERS_KEPT)(table.footer)

    def unpacked_sizes(self) -> Array:
        unpacked = np.array([each["unpacked_bytes"] for each in self._summaries])
        sizes: Array = (
            self.sizes * (unpacked / np.array(self.files.versions)[:, 0])[self.block_files]
        )
        return sizes

    def fingerprint(self) -> str:
        return digest(*(each["fingerprint"].encode() for each in self._summaries))

    def slices(self, block: int) -> Slices:
        file, groups, first = int(self.block_files[block]), self._groups[block], self.firsts[block]
        stop = first + sum(self._summaries[file]["groups"][groups.start : groups.stop])
        for values in self._footer(file).values(groups, self._column, SLICE_BYTES):
            yield Unparsed(
                int(first), bool(first + len(values) >= stop), partial(self._filled, values)
            )
            first += len(values)
        if first != stop:
            raise DataError(
                f"{self.files.paths[file]} is not a sound Parquet file: it has fewer rows than its "
                "footer says"
            )


class _JsonLines(_Column):
    def __init__(self, table: TableFiles, source: pb.Packed) -> None:
        super().__init__(table.files)
        rows, will_do, kind = list[Any](), dict[str, bool](), str if source.tokenizer else list
        for block in range(len(self.sizes)):
            with contextlib.closing(self._lines(block)) as slices:
                if rows := list(map(_parsed, next(slices)[2])):
                    break
        if rows and all(isinstance(row, Fault) for row in rows):
            raise DataError(
                f"{self.files.paths[block]} is not JSON Lines, with an object on each line. As to "
                f"its first line: {rows[0]}"
            )
        for row in (each for each in rows if isinstance(each, dict)):
            for column, name in table.request.columns or [
                (n, n) for n in (*row, source.field) if n
            ]:
                if (value := _member(row, column)) is not None:
                    will_do[name] = will_do.get(name) or isinstance(value, kind)
        if rows:
            self._choose(table, source, will_do)
        else:
            self.sizes = self.sizes[:0]

    def slices(self, block: int) -> Slices:
        def values(lines: list[bytes]) -> Sequence[Any]:
            return self._filled([_member(_parsed(line), self._column) for line in lines])

        for first, is_last, lines in self._lines(block):
            yield Unparsed(first, is_last, partial(values, lines))

    def _lines(self, block: int) -> Generator[tuple[int, bool, list[bytes]], None, None]:
        first, is_last = 0, False
        with text.decompressed(self.files.storage, self.files.paths[block]) as file:
            while not is_last:
                data = file.read(SLICE_BYTES) + file.readline(limits.SAMPLE_BYTES)
                data = data if first else data.removeprefix(codecs.BOM_UTF8)
                ends = b"\n" if first or b"\n" in data else b"\r"
                lines = [line for line in data.split(ends) if line and not line.isspace()]
                yield first, (is_last := not file.peek(1)), lines  # type: ignore[attr-defined]
                first += len(lines)


def _parsed(line: bytes) -> Any:
    try:
        row = json.loads(line.decode())
    except UnicodeDecodeError:
        return Fault(text.NOT_UTF_8)
    except json.JSONDecodeError as error:
        return Fault(f"it is not JSON: {error.msg} at column {error.colno}")
    except (RecursionError, ValueError):
        row = None
    return row if isinstance(row, dict) else Fault("it is not a JSON object; each line must be one")


def _member(row: Any, column: str) -> Any:
    """A dotted name may reach into objects."""
    if not isinstance(row, dict):
        return row if isinstance(row, Fault) else None
    outer, _, inner = column.partition(".")
    return row[column] if column in row else _member(row.get(outer), inner) if inner else None


class _Lines(Documents):
    def slices(self, block: int) -> Slices:
        bad, first, size = text.BadLines(path := self.files.paths[block]), 0, 0
        run: list[str] = []
        for _, line in text.lines(self.files.storage, path, bad, strip=False):
            if bad.faults:
                break
            if size >= SLICE_BYTES:
                yield Unparsed(first, False, run.copy)
                first, size, run = first + len(run), 0, []
            run.append(line)
            size += len(line) + 1
        if bad.faults:
            raise text.BadLinesError(bad)
        yield Unparsed(first, True, run.copy)
