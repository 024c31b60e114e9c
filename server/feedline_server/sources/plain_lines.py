"""`TextLines(text=True)`: each line that is not blank, as text."""

from __future__ import annotations

import array
from dataclasses import replace
from functools import partial

import numpy as np

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.sources.base import DEFAULT_OPTIONS, ReadOptions, Samples
from feedline_server.sources.many_files import ManyFiles, index_of_file, indexes_of
from feedline_server.sources.tables.request import TEXT
from feedline_server.sources.tables.stored import StoredColumn
from feedline_server.storage import text
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index
from feedline_server.storage.patterns import files_named
from feedline_server.storage.storage import Storage
from feedline_server.types.base import schema_of


class LinesReader(ManyFiles):
    """Each file's index is that of a table with one column."""

    def __init__(self, source: pb.TextLines, storage: Storage) -> None:
        def index_of(path: str) -> Index:
            return index_of_file(storage, path, "plain lines", partial(_build, storage, path))

        paths = files_named(storage, [source.path, *source.more_patterns])
        super().__init__(storage, paths, indexes := indexes_of(storage, paths, index_of))
        self._column = StoredColumn("text", indexes)
        self.info = replace(self.info, schema=schema_of([self._column.field]))

    def name(self, record: int) -> str:
        ((file, row),) = self._places(np.array([record]))
        return f"{self._paths[file]}, line {self._indexes[file]['lines'][row]}"

    def lengths(self, name: str, records: Array) -> Array:
        return self._column.lengths(*self._files_and_rows(records))

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        files, rows = self._files_and_rows(records)
        self._check_unchanged(files)
        return Samples({"text": self._column.take(files, rows)} if options.wants("text") else {})


def _build(storage: Storage, path: str) -> Index:
    data, ends, numbers = bytearray(), array.array("q", [0]), array.array("q")
    for number, line in text.lines(storage, path, strip=False):
        data += line.encode()
        ends.append(len(data))
        numbers.append(number)
    values, offsets = np.frombuffer(data, np.uint8), np.frombuffer(ends, np.int64)
    return {
        "forms": {"text": (TEXT, "uint8", [])},
        "values text": values,
        "offsets text": offsets,
        "lines": np.array(numbers, np.int64),
        "count": len(numbers),
        "fingerprint": digest(values, offsets),
    }
