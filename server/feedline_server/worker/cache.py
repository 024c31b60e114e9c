"""A worker's memory for images, and the backends that put it before another.

Under shuffling the least recently used image is the likeliest to be needed next, so eviction would
hardly ever hit. Room is taken only from a data set that nobody reads, or that has over its share,
and from images that have long been asked of other workers.
"""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import BatchRequest, BatchResponse
from feedline_server.codecs.decode import LIBRARY_BYTES_PER_PIXEL, decode_to_keep
from feedline_server.codecs.images import BASELINE, FILES, Images
from feedline_server.engine.batch import Allocate
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.kernels.backend import Backend, Rendering, RunTasks, in_decoding_tasks
from feedline_server.kernels.cpu.mosaics import KeepsImages
from feedline_server.system.context import CancelledError, Context
from feedline_server.worker.stream import Make

# What Python and the allocator add to an entry.
_ENTRY_BYTES = 400


@dataclass(slots=True)
class _Entry:
    size: int
    # The partition's count of lookups at the last one for this.
    wanted: int
    # None while it is being made, or if it turned out not to be worth keeping.
    array: Array | None = None
    address: int = 0


@dataclass(eq=False)
class Partition:
    """One data set's images of one kind."""

    # How long it keeps its claim once it has no user.
    grace: float
    # The one that was wanted longest ago comes first.
    entries: collections.OrderedDict[Hashable, _Entry] = field(
        default_factory=collections.OrderedDict
    )
    # After this many lookups for others, an entry loses its claim.
    patience: float = math.inf
    lookups: int = 0
    admissions: int = 0
    bytes: int = 0
    users: int = 0
    left: float = 0.0


class Cache:
    """Nothing writes to an array once it is in here, and its readers may outlast its removal."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._partitions: dict[Hashable, Partition] = {}
        self.bytes = self.hits = self.misses = 0

    @contextlib.contextmanager
    def partition(self, name: Hashable, grace: float) -> Iterator[Partition]:
        with self._lock:
            partition = self._partitions.setdefault(name, Partition(grace))
            partition.users += 1
        try:
            yield partition
        finally:
            with self._lock:
                partition.users, partition.left = partition.users - 1, time.monotonic()
                self._partitions = {
                    n: s for n, s in self._partitions.items() if s.users or s.entries
                }

    def find(self, partition: Partition, keys: Sequence[Hashable]) -> tuple[Array, list[Array]]:
        """The address of each key's array, or 0, and the arrays that were found."""
        with self._lock:
            partition.lookups += len(keys)
            addresses, arrays = np.zeros(len(keys), np.int64), []
            for place, entry in enumerate(map(partition.entries.get, keys)):
                if entry:
                    entry.wanted = partition.lookups
                    partition.entries.move_to_end(keys[place])
                    if entry.array is not None:
                        addresses[place] = entry.address
                        arrays.append(entry.array)
            self.hits += len(arrays)
            self.misses += len(keys) - len(arrays)
            return addresses, arrays

    def reserve(self, partition: Partition, key: Hashable, size: int) -> bool:
        """Whether the caller should make the entry, and then `fill` it."""
        size += _ENTRY_BYTES
        with self._lock:
            if key in partition.entries or size > self._capacity:
                return False
            while self.bytes + size > self._capacity:
                oldest = next(iter(partition.entries.values()), None)
                if oldest and partition.lookups - oldest.wanted > partition.patience:
                    self._resize(partition, -partition.entries.popitem(last=False)[1].size)
                elif giver := self._giver(partition, size):
                    self._resize(giver, -giver.entries.popitem()[1].size)
                else:
                    return False
            partition.entries[key] = _Entry(size, partition.lookups)
            partition.admissions += 1
            self._resize(partition, size)
            return True

    def fill(self, partition: Partition, key: Hashable, array: Array | None) -> None:
        with self._lock:
            if entry := partition.entries.get(key):
                size = _ENTRY_BYTES + (0 if array is None else array.nbytes)
                self._resize(partition, size - entry.size)
                entry.array, entry.size = array, size
                entry.address = 0 if array is None else array.ctypes.data

    def abandon(self, partition: Partition, keys: Sequence[Hashable]) -> None:
        """Gives up reservations that will not be filled, so that they can be made again."""
        with self._lock:
            for key in keys:
                if entry := partition.entries.pop(key, None):
                    self._resize(partition, -entry.size)

    def room_for(self, partition: Partition) -> float:
        """About how many entries it can come to hold, to judge by those that it has."""
        with self._lock:
            rivals = [each for each in self._others(partition) if not _is_idle(each)]
            free = self._capacity - sum(each.bytes for each in rivals)
            room = max(free, self._capacity // (len(rivals) + 1))
            return room * len(partition.entries) / max(partition.bytes, 1)

    def _resize(self, partition: Partition, change: int) -> None:
        partition.bytes += change
        self.bytes += change

    def _giver(self, taker: Partition, size: int) -> Partition | None:
        others = self._others(taker)
        if idle := list(filter(_is_idle, others)):
            return min(idle, key=lambda each: each.left)
        share = self._capacity // (len(others) + 1)
        largest = max(others, key=lambda each: each.bytes, default=None)
        return largest if taker.bytes + size <= share else None

    def _others(self, partition: Partition) -> list[Partition]:
        return [
            each for each in self._partitions.values() if each.entries and each is not partition
        ]


def _is_idle(partition: Partition) -> bool:
    return not partition.users and time.monotonic() - partition.left >= partition.grace


# Backends that put the cache before another. Entries go by the hash of a file's bytes. So files are
# still read, a change to one is still an error, and no entry can be stale.

# Validation's Loader is often closed between its epochs.
_RESULTS_GRACE_SECONDS = 3600.0
# An image that is this worker's to make comes again within two epochs.
_PATIENCE_EPOCHS = 3


@contextlib.contextmanager
def cached(
    compiled: CompiledPipeline, pipeline: pb.Pipeline, cache: Cache
) -> Iterator[Caching | None]:
    """Gives the backend that suits a pipeline, or None if a cache would not help it."""
    backend, fingerprint = compiled.tools.backend, compiled.reader.info.fingerprint
    if not compiled.has_images:
        yield None
    elif compiled.program.is_fixed:
        name = fingerprint, *(op.SerializeToString() for op in pipeline.ops)
        with cache.partition(name, _RESULTS_GRACE_SECONDS) as partition:
            yield _Results(backend, cache, partition)
    else:
        with cache.partition(fingerprint, 0.0) as partition:
            yield _Decoded(backend, cache, partition)


@dataclass
class Caching:
    inner: Backend
    cache: Cache
    partition: Partition
    admits: bool = True

    @property
    def device(self) -> str:
        return self.inner.device

    def prepare(self) -> None:
        self.inner.prepare()

    def render(self, work: Rendering, run: RunTasks) -> None:
        raise NotImplementedError

    def for_request(self, request: BatchRequest) -> Caching:
        """A worker that stands in for another keeps nothing, as it will not be asked again."""
        return replace(self, admits=False) if request.stands_in else self

    def batches_to_fill(self, threads: int, samples: int) -> int:
        return self.inner.batches_to_fill(threads, samples)

    def around(self, make: Make, size: int) -> Make:
        """For a `make` that uses this backend. Its responses say where requests had best go."""

        def make_and_advise(
            request: BatchRequest, allocate: Allocate, context: Context
        ) -> tuple[BatchResponse, Array]:
            self.partition.patience = _PATIENCE_EPOCHS * size / max(len(request.part.homes), 1)
            admissions = self.partition.admissions
            response, buffer = make(request, allocate, context)
            response.cacheable_share = self.cache.room_for(self.partition) / size
            # In a fixed order, each epoch's step holds the same samples.
            response.keeps_steps |= not request.order.shuffle
            response.fills_cache = self.partition.admissions > admissions
            return response, buffer

        return make_and_advise

    def _reserve(self, key: Hashable, size: int) -> bool:
        return self.admits and self.cache.reserve(self.partition, key, size)


class _Decoded(Caching):
    """Keeps whole images, so that each epoch augments afresh."""

    def render(self, work: Rendering, run: RunTasks) -> None:
        # A GPU decodes a baseline JPEG sooner than its pixels could be sent to it.
        forms = [form for form in FILES if form != BASELINE or self.device == "cpu"]
        work.render_by(self.inner, self._decoded(work, run, forms), run)

    def with_kept(self, work: Rendering, run: RunTasks) -> Images:
        """For mosaics, which are made on the CPU."""
        work.images = self._decoded(work, run, FILES)
        return (
            self.inner.with_kept(work, run) if isinstance(self.inner, KeepsImages) else work.images
        )

    def _decoded(self, work: Rendering, run: RunTasks, forms: Sequence[int]) -> Images:
        def keep(place: int) -> None:
            began, pixels = time.perf_counter(), None
            tried.add(place)
            try:
                if (pixels := decode_to_keep(images, rows[place])) is not None:
                    addresses[place] = pixels.ctypes.data
                    arrays.append(pixels)
            finally:
                self.cache.fill(self.partition, keys[place], pixels)
                work.count_time(time.perf_counter() - began, 0)

        tried: set[int] = set()
        images, rows = work.images.without([]), work.images.rows_of(*forms)
        addresses, arrays = self.cache.find(self.partition, keys := images.keys(rows))
        sizes = (3 * images.upright_sizes[rows].prod(axis=1)).tolist()
        missed = np.flatnonzero(addresses == 0).tolist()
        wanted = np.array([n for n in missed if self._reserve(keys[n], sizes[n])], np.int64)
        scratch = LIBRARY_BYTES_PER_PIXEL * np.array(sizes, np.int64)[wanted] // 3
        try:
            run(in_decoding_tasks(lambda places: keep(places[0]), wanted, scratch, 1))
        except CancelledError:
            self.cache.abandon(
                self.partition, [keys[place] for place in wanted if place not in tried]
            )
            raise
        images.put_upright(rows[addresses != 0], addresses[addresses != 0], arrays)
        return images


class _Results(Caching):
    """Keeps each image's output. Its key holds all that decides that, whatever the pipeline."""

    def render(self, work: Rendering, run: RunTasks) -> None:
        output = work.outputs[0]
        passes, finish = output.plan.passes, output.plan.finish
        if work.shared or any(each.steps for each in passes):
            self.inner.render(work, run)
            return
        style = repr([finish, *((each.fill, each.fill_is_normalized) for each in passes)]).encode()
        tables = np.hstack([each.table for each in passes])
        rows = work.images.rows_of(*FILES)
        keys = [
            xxhash.xxh3_128_digest(content + table.tobytes() + style)
            for content, table in zip(work.images.keys(rows), tables[rows], strict=True)
        ]
        addresses, results = self.cache.find(self.partition, keys)
        work.render_by(self.inner, work.images.without(found := rows[addresses != 0]), run)
        began = time.perf_counter()
        # Only now, as a backend may write over the rows that it skips.
        for row, result in zip(found.tolist(), results, strict=True):
            output.bytes_of(row)[:] = result
        work.count_time(0, time.perf_counter() - began)
        for place in np.flatnonzero(addresses == 0).tolist():
            made = output.bytes_of(rows[place])
            if rows[place] not in work.failures and self._reserve(keys[place], len(made)):
                self.cache.fill(self.partition, keys[place], made.copy())
