"""Reads spans of many files, in as few requests as fetching little else allows."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array, offsets_of
from feedline.wire.layout import check_size
from feedline.wire.urls import is_url
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.block_cache import Block, Blocks
from feedline_server.storage.bulk import Paths, Reads
from feedline_server.storage.filesystem import Version
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage

# Spans that begin in two such cells of a file are not merged. So a request has a bounded size, and
# a later epoch asks for many of the same ranges, which the cache then has.
_CELL_BITS = 22
# The unwanted bytes that may lie between two spans: any, two samples that follow each other, with
# their headers and small members, and those of a scan.
_GAP, _GAP_OF_NEIGHBOURS, _GAP_OF_SCAN = 64, 8 << 10, 256 << 10
# If the coming spans take more than this, and more than half the disk cache, none is fetched ahead.
_MOST_HELD = 1 << 30


class _Runs(NamedTuple):
    """Ascending ranges, in the bytes of all the files end to end."""

    starts: Array
    stops: Array
    # How many spans each has.
    counts: Array


@dataclass(eq=False)
class _Held:
    runs: _Runs
    blocks: list[Block]


class Ranges:
    """`fetch` takes a file's number, an offset and a size. `key_of` names that file's content,
    or is empty if the disk cache is not to keep it."""

    def __init__(
        self,
        storage: Storage,
        sizes: Array,
        fetch: Callable[[int, int, int], Any],
        key_of: Callable[[int], str],
    ) -> None:
        # With a byte between two files, so that an offset at a file's end is that file's.
        self._storage, self._firsts = storage, offsets_of(sizes + 1)
        self._load = partial(_load, storage, self._firsts, fetch, key_of)
        self._blocks = Blocks(storage.loaders, partial(self._load, True, True))
        self._held: weakref.WeakSet[_Held] = weakref.WeakSet()

    def hold(self, files: Array, spans: Array, samples: Array | None = None) -> object:
        """Begins to fetch spans that will be read soon, and keeps them while the result lives.

        `samples` has the number of each span's sample. A span with no neighbour is left alone.
        """
        runs = self._merged(self._firsts[files] + spans[:, 0], spans[:, 1], samples, _GAP)
        runs = _Runs(*(each[runs.counts > 1] for each in runs))
        size = (runs.stops - runs.starts).sum()
        if not 0 < size <= max(_MOST_HELD, self._storage.cache.size // 2):
            return None
        self._held.add(held := _Held(runs, self._blocks.hold(_keys_of(runs))))
        return held

    def read(
        self, files: Array, spans: Array, samples: Array | None = None, is_scan: bool = False
    ) -> Blobs:
        starts, sizes = self._firsts[files] + spans[:, 0], spans[:, 1]
        check_size(int(sizes.sum()))
        addresses, rest, owners = np.zeros(len(sizes), np.int64), np.flatnonzero(sizes), []

        def take(runs: _Runs, load: Callable[[_Runs], list[Array]]) -> Array:
            """Gives the rows that are still to be found."""
            numbers = np.searchsorted(runs.starts, starts[rest], "right") - 1
            is_in = (numbers >= 0) & (starts[rest] + sizes[rest] <= runs.stops[numbers])
            used, places = np.unique(numbers[is_in], return_inverse=True)
            owners.append(datas := load(_Runs(*(each[used] for each in runs))))
            bases = np.array([each.ctypes.data for each in datas], np.int64) - runs.starts[used]
            addresses[rest[is_in]] = bases[places] + starts[rest[is_in]]
            left: Array = rest[~is_in]
            return left

        def from_held(runs: _Runs) -> list[Array]:
            return [each.loaded()["bytes"] for each in self._blocks.loaded(_keys_of(runs))]

        def fetched(runs: _Runs) -> list[Array]:
            load = partial(self._load, not is_scan, False)
            found = self._storage.objects.concurrently(load, _keys_of(runs))
            return [each["bytes"] for each in found]

        for held in list(self._held.copy()):
            rest = take(held.runs, from_held) if len(rest) else rest
        if len(rest):
            own = None if samples is None else samples[rest]
            gap = _GAP_OF_SCAN if is_scan else _GAP
            take(self._merged(starts[rest], sizes[rest], own, gap), fetched)
        return Blobs.copied_from(addresses, sizes)

    def _merged(self, starts: Array, sizes: Array, samples: Array | None, gap: int) -> _Runs:
        order = np.flatnonzero(sizes)
        order = order[np.argsort(starts[order], kind="stable")]
        starts, sizes = starts[order], sizes[order]
        if not len(order):
            return _Runs(starts, starts, starts)
        stops = np.maximum.accumulate(starts + sizes)
        allowed = gap + sizes[1:] // 8
        if samples is not None:
            allowed += _GAP_OF_NEIGHBOURS * (np.abs(np.diff(samples[order])) <= 1)
        files = np.searchsorted(self._firsts, starts, "right") - 1
        cells = starts - self._firsts[files] >> _CELL_BITS
        gaps = starts[1:] - stops[:-1]
        is_apart = (gaps > allowed) | (np.diff(files) > 0) | ((np.diff(cells) > 0) & (gaps >= 0))
        edges = np.concatenate([[0], np.flatnonzero(is_apart) + 1, [len(starts)]])
        return _Runs(starts[edges[:-1]], stops[edges[1:] - 1], np.diff(edges))


def _keys_of(runs: _Runs) -> list[tuple[int, int]]:
    return list(zip(runs.starts.tolist(), runs.stops.tolist(), strict=True))


def _load(
    storage: Storage,
    firsts: Array,
    fetch: Callable[[int, int, int], Any],
    key_of: Callable[[int], str],
    is_cached: bool,
    is_held: bool,
    run: tuple[int, int],
) -> Index:
    def make() -> Index:
        return {"bytes": np.frombuffer(fetch(file, offset, size), np.uint8)}

    file = int(np.searchsorted(firsts, run[0], "right")) - 1
    offset, size = run[0] - int(firsts[file]), run[1] - run[0]
    key = key_of(file) if is_cached else ""
    block = storage.cache.get(f"{key}\0{offset}\0{size}", make, is_held) if key else make()
    if len(block["bytes"]) != size:
        raise IndexError("a span reaches past the end of its file")
    return block


class FileRanges:
    """The same for the files of a data set, which are read directly if they are on the disk."""

    def __init__(self, storage: Storage, paths: Sequence[str], versions: Sequence[Version]) -> None:
        def fetch(file: int, offset: int, size: int) -> Any:
            return storage.fetch(paths[file], versions[file], offset, size)

        def key_of(file: int) -> str:
            return "\0".join(map(str, [paths[file], *versions[file]]))

        self._storage, self._paths, self._versions = storage, paths, versions
        self._listed, self._table = Paths.of(paths), np.array(versions, np.int64)
        self.is_remote = any(map(is_url, paths))
        self._ranges = Ranges(storage, self._table[:, 0], fetch, key_of)

    def hold(self, files: Array, spans: Array, samples: Array | None = None) -> object:
        return self._ranges.hold(files, spans, samples) if self.is_remote else None

    def read(
        self, files: Array, spans: Array, samples: Array | None = None, is_scan: bool = False
    ) -> Blobs:
        def read_rest(rows: list[int]) -> list[bytes]:
            places = zip(files[rows].tolist(), spans[rows].tolist(), strict=True)
            return [storage.fetch(self._paths[n], self._versions[n], *span) for n, span in places]

        storage = self._storage
        if self.is_remote:
            storage.objects.traffic.count(used=int(spans[:, 1].sum()))
            return self._ranges.read(files, spans, samples, is_scan)
        reads = Reads(self._listed, files, self._table[files], spans)
        return storage.read_batch(self._paths[0], reads, read_rest)

    def check_unchanged(self, files: Array) -> None:
        """For samples that are taken from an index. `files` has the file of each."""
        if not self.is_remote:
            used = np.flatnonzero(np.bincount(files))
            self.read(used, np.zeros((len(used), 2), np.int64))
