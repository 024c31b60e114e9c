"""Opens Parquet files from their footers, and unpacks one row group at a time."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from feedline.errors import DataError
from feedline.fields import Array
from feedline_server.digest import digest
from feedline_server.sources.formats.tables import building
from feedline_server.sources.formats.tables.columns import leaves
from feedline_server.sources.formats.tables.stored import PATH, Request, enclosing
from feedline_server.storage.filesystem import Version
from feedline_server.storage.index import Index
from feedline_server.storage.seekable import Seekable
from feedline_server.storage.storage import Storage

_MAGIC = b"PAR1"
# One request for this much of a file's end has most footers.
_TAIL_BYTES = 64 << 10
# Columns that are this close are fetched together.
_GAP_BYTES = 8 << 10
_STREAMED_AT_ONCE, _MOST_ROWS = 1 << 20, 1 << 13


class Footer:
    def __init__(self, storage: Storage, path: str, version: Version) -> None:
        self._storage, self._path, self._version = storage, path, version
        # A smaller file has a smaller footer, and its data is not to be fetched with it.
        size = min(_TAIL_BYTES, version.size, max(version.size // 512, 4096))
        tail = bytes(storage.fetch(path, version, version.size - size, size))
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail[-4:] != _MAGIC or length > version.size:
            raise DataError(f"{path} is not a sound Parquet file: it does not end in a footer")
        if length > size:
            tail = bytes(storage.fetch(path, version, version.size - length, length - size)) + tail
        self._bytes = tail[-length:]
        with building.explained(path, "Parquet"):
            file = pyarrow.parquet.ParquetFile(pa.BufferReader(self._bytes))
            self._metadata, self._schema = file.metadata, file.schema_arrow
        leaves = self._metadata.schema
        self._leaves = [leaves.column(number).path for number in range(len(leaves))]

    def summary(self, request: Request, known: dict[object, Index]) -> Index:
        """As the file's index, without the arrays. `known` has those of other files' schemas."""
        metadata, schema = self._metadata, self._schema
        if (key := (schema.serialize().to_pybytes(), repr(request))) not in known:
            contents = building.Contents(schema.names, building.chosen_of(schema, request), [])
            empty = building.index_of(contents, request, self._path, self._storage.activity)
            known[key] = {name: each for name, each in empty.items() if " " not in name}
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        chosen = self._leaves_of(list(filter(request.wants, schema.names)))
        # Looking at each column of each group would take longer than fetching the footer did.
        columns = [groups[0].column(n) for n in range(len(self._leaves))] if groups else []
        shares = [
            sum(sizes[n] for n in chosen) / max(sum(sizes), 1) if sizes else 0.0
            for name in ("total_uncompressed_size", "total_compressed_size")
            for sizes in [[getattr(each, name) for each in columns]]
        ]
        nulls = {
            leaf.removesuffix(".bytes")
            for leaf, column in zip(self._leaves, columns, strict=False)
            if leaf.endswith(".bytes") and column.is_stats_set
            if 2 * (column.statistics.null_count or 0) > groups[0].num_rows
        }
        return known[key] | {
            "count": sum(each.num_rows for each in groups),
            # Other columns of one file are other data.
            "fingerprint": digest(self._bytes, np.array(chosen, np.int64)),
            "groups": [each.num_rows for each in groups],
            "unpacked_bytes": int(shares[0] * sum(each.total_byte_size for each in groups)),
            "stored_bytes": int(shares[1] * self._version.size),
            "faulty": [name for name, column in known[key]["origins"].items() if column in nulls],
        }

    def group(self, number: int, request: Request, columns: Sequence[str]) -> Index:
        """The index of a row group, in which only these columns have their values."""
        columns = [each.removesuffix(PATH) for each in columns]
        outer = {owner for each in columns for owner in enclosing(each)}
        names = [name for name in self._schema.names if name in outer]
        group, ranges = self._metadata.row_group(number), list[list[int]]()
        for start, size in sorted(map(_range_of, map(group.column, self._leaves_of(names)))):
            if ranges and start - ranges[-1][1] <= _GAP_BYTES:
                ranges[-1][1] = max(ranges[-1][1], start + size)
            else:
                ranges.append([start, start + size])
        fetched = _fetched(self._storage, self._path, self._version, ranges)
        with building.explained(self._path, "Parquet"):
            file = pyarrow.parquet.ParquetFile(
                fetched, metadata=self._metadata, pre_buffer=False, page_checksum_verification=True
            )
            schema = pa.schema([self._schema.field(n) for n in names], self._schema.metadata)
            batches = building.batches_of(file, schema, [number])
            contents = building.Contents(self._schema.names, schema, batches)
            index = building.index_of(contents, request, self._path, None, is_block=True)
        if index["count"] != group.num_rows:
            raise DataError(
                f"{self._path} is not a sound Parquet file: its row group {number} has "
                f"{index['count']} rows, and its footer says {group.num_rows}"
            )
        return {key: each for key, each in index.items() if isinstance(each, np.ndarray)}

    def values(self, groups: range, column: str, size: int) -> Iterator[Array]:
        """A column's, as objects, in runs of about `size` bytes. It fetches pages as it goes."""
        name = next(each for each in enclosing(column) if each in self._schema.names)
        own, chosen = list(map(self._metadata.row_group, groups)), self._leaves_of([name])
        stated = sum(each.column(n).total_uncompressed_size for each in own for n in chosen)
        # Repeated values are stored once, so the size alone does not bound a run.
        rows = min(max(size * sum(each.num_rows for each in own) // max(stated, 1), 1), _MOST_ROWS)
        left = np.empty(0, object)
        with building.explained(self._path, "Parquet"):
            file = pyarrow.parquet.ParquetFile(
                _fetched(self._storage, self._path, self._version, []),
                metadata=self._metadata,
                buffer_size=_STREAMED_AT_ONCE,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for batch in file.iter_batches(rows, list(groups), [name], use_threads=False):
                array = dict(leaves(name, batch.column(0))).get(column, pa.nulls(len(batch)))
                array = array.cast(pa.large_binary()) if array.type == pa.large_string() else array
                left = np.concatenate([left, array.to_numpy(zero_copy_only=False)], dtype=object)
                if len(left) >= rows:
                    yield left[:rows]
                    left = left[rows:]
        if len(left):
            yield left

    def _leaves_of(self, names: Sequence[str]) -> list[int]:
        wanted = set(names)
        owners = map(enclosing, self._leaves)
        return [number for number, own in enumerate(owners) if not wanted.isdisjoint(own)]


def _range_of(column: Any) -> tuple[int, int]:
    start, dictionary = column.data_page_offset, column.dictionary_page_offset
    return dictionary if dictionary and dictionary < start else start, column.total_compressed_size


def _fetched(
    storage: Storage, path: str, version: Version, ranges: Sequence[Sequence[int]]
) -> Seekable:
    """A file of which these ranges are fetched at once, so that pyarrow asks for little more."""

    def part(start: int, stop: int) -> memoryview:
        size = max(0, min(stop, version.size) - start)
        return memoryview(storage.fetch(path, version, start, size))

    def fetch(offset: int, size: int) -> memoryview:
        number = bisect.bisect_right(starts, offset) - 1
        if number >= 0 and (within := offset - starts[number]) + size <= len(datas[number]):
            return datas[number][within : within + size]
        return part(offset, offset + size)

    starts, datas = [start for start, _ in ranges], [part(*each) for each in ranges]
    return Seekable(fetch, version.size)
