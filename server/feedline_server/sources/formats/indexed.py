"""Readers over an index: one for all their files, or a piece for each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from feedline.fields import Array, offsets_of
from feedline.wire import limits
from feedline_server.digest import digest
from feedline_server.ordering.lanes import BLOCK_BYTES
from feedline_server.ordering.records import IdMap, even_cuts
from feedline_server.sources.base import (
    NoSamplesError,
    Placement,
    Reader,
    SourceInfo,
    Unit,
    run_lengths,
)
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import DataFiles
from feedline_server.storage.ranges import FileRanges
from feedline_server.storage.storage import Storage

# A larger file has several pieces, so that one fits in memory and a stopped pass loses little.
UNIT_BYTES = 256 << 20
# A small data set has shorter blocks, so as to have this many. A large one has longer ones.
_FEWEST_BLOCKS, _MOST_BLOCKS = 1024, 1 << 18
# A request for less takes no less time.
_SHORTEST_BLOCK = 64 << 10


def even_blocks(firsts: Array, sizes: Sequence[int], length: float = 0) -> Array:
    """For files whose records follow each other, with these first records and these bytes.

    By default the `length` of a block, in bytes, depends on that of all the files.
    """
    total, counts = max(sum(sizes), 1), np.diff(firsts)
    wanted = min(BLOCK_BYTES, total / _FEWEST_BLOCKS)
    length = length or max(wanted, total / _MOST_BLOCKS, _SHORTEST_BLOCK)
    blocks = np.minimum(np.ceil(np.array(sizes) / length).astype(np.int64).clip(1), counts)
    files = np.repeat(np.arange(len(counts)), blocks)
    numbers = np.arange(len(files)) - offsets_of(blocks)[files]
    each, longer = np.divmod(counts[files], blocks[files])
    return np.append(firsts[files] + numbers * each + np.minimum(numbers, longer), firsts[-1])


class IndexedFile(Reader):
    """The index has "offsets", "lines" (the number of each sample's) and "fingerprint".

    For several files it has "firsts", the first sample of each. `others` are files that it needs.
    """

    def __init__(
        self,
        storage: Storage,
        paths: Sequence[str],
        kind: str,
        work: object,
        build: Callable[[], Index],
        others: Sequence[str] = (),
    ) -> None:
        self._paths, files = paths, DataFiles(storage, [*paths, *others])
        self._ranges = FileRanges(storage, paths, versions := files.versions[: len(paths)])
        self._index = files.piece(kind, work, build).whole()
        self._firsts = self._index.get("firsts", [0])
        size, stamp = len(self._index["lines"]), digest(np.array(versions))
        self.info = SourceInfo(IdMap(size), {}, self._index["fingerprint"], stamp)

    def name(self, record: int) -> str:
        path = self._paths[int(np.searchsorted(self._firsts, record, "right")) - 1]
        return f"{path}, line {self._index['lines'][record]}"

    def files(self) -> tuple[Sequence[str], Array]:
        return self._paths, np.append(self._firsts, self.info.ids.record_count)

    def lengths(self, name: str, records: Array) -> Array:
        return run_lengths(self._index["offsets"], records)

    def _check_unchanged(self, records: Array) -> None:
        self._ranges.check_unchanged(np.searchsorted(self._firsts, records, "right") - 1)


class ManyFiles(Reader):
    """Each summary has "count" and "fingerprint". A subclass adds the schema to its `info`."""

    def __init__(self, files: DataFiles, summaries: list[Index]) -> None:
        self._files, self._summaries = files, summaries
        self._storage, self._paths = files.storage, files.paths
        self._ranges = FileRanges(files.storage, files.paths, files.versions)
        self._firsts = offsets_of(np.array([each["count"] for each in summaries]))
        if not (size := int(self._firsts[-1])):
            raise NoSamplesError(
                f"{self._paths[0]} holds no samples" + ", nor do the others" * bool(self._paths[1:])
            )
        blocks = even_blocks(self._firsts, [each.size for each in files.versions])
        self.info = SourceInfo(
            IdMap(size),
            {},
            digest(*(each["fingerprint"].encode() for each in summaries)),
            digest(np.array(files.versions)),
            placement=Placement(blocks, files.size, files.is_remote, files.is_remote),
        )

    def files(self) -> tuple[Sequence[str], Array]:
        return self._paths, self._firsts

    def units(self, fields: Collection[str]) -> list[Unit]:
        units = []
        for file, content in enumerate(self._files.contents):
            first, stop = self._firsts[file : file + 2].tolist()
            size = self._files.versions[file].size
            cuts = even_cuts(stop - first, math.ceil(size / UNIT_BYTES)).tolist()
            for low, high in itertools.pairwise(cuts if stop > first else ()):
                unit = Unit(first + low, first + high, content, size // (len(cuts) - 1))
                units.append(unit.with_work(low, high, self._work_on(file, sorted(fields))))
        return units

    def _work_on(self, file: int, fields: list[str]) -> object:
        """All that these fields of a file's samples depend on, besides its bytes."""
        raise NotImplementedError

    def _warn_of_oversize(self) -> None:
        """A summary's "oversize" has the rows that are over the limit."""
        pairs = zip(self._firsts.tolist(), self._summaries, strict=False)
        if records := [first + row for first, each in pairs for row in each.get("oversize", ())]:
            warning = (
                f"{len(records)} of the samples, such as {self.name(records[0])}, are over the "
                f"limit of {limits.SAMPLE_BYTES} bytes. They are delivered, but may exhaust a "
                "worker"
            )
            self.info = replace(self.info, warnings=[warning])

    def _files_and_rows(self, records: Array) -> tuple[Array, Array]:
        """Each sample's file, and its number in that file."""
        files = np.searchsorted(self._firsts, records, "right") - 1
        return files, records - self._firsts[files]
