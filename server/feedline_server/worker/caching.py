"""Backends that put the cache before another.

Entries go by the hash of a file's bytes. So files are still read, a change to one is still an
error, and no entry can be stale.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Answer, Ask
from feedline_server.codecs.decode import LIBRARY_BYTES_PER_PIXEL, decode_to_keep
from feedline_server.codecs.images import BASELINE, FILES
from feedline_server.engine.batch import Allocate
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.kernels.backend import Backend, Rendering, RunTasks, in_decoding_tasks
from feedline_server.system.context import CancelledError, Context
from feedline_server.worker.cache import Cache, Shelf
from feedline_server.worker.stream import Make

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
        with cache.shelf(name, _RESULTS_GRACE_SECONDS) as shelf:
            yield _Results(backend, cache, shelf)
    else:
        with cache.shelf(fingerprint, 0.0) as shelf:
            yield _Decoded(backend, cache, shelf)


@dataclass
class Caching:
    inner: Backend
    cache: Cache
    shelf: Shelf
    admits: bool = True

    @property
    def device(self) -> str:
        return self.inner.device

    def prepare(self) -> None:
        self.inner.prepare()

    def render(self, work: Rendering, run: RunTasks) -> None:
        raise NotImplementedError

    def for_ask(self, ask: Ask) -> Caching:
        """A worker that stands in for another keeps nothing, as it will not be asked again."""
        return replace(self, admits=False) if ask.stands_in else self

    def batches_to_fill(self, threads: int, samples: int) -> int:
        return self.inner.batches_to_fill(threads, samples)

    def around(self, make: Make, size: int) -> Make:
        """For a `make` that uses this backend. Its Answers say where Asks had best go."""

        def make_and_advise(ask: Ask, allocate: Allocate, context: Context) -> tuple[Answer, Array]:
            self.shelf.patience = _PATIENCE_EPOCHS * size / max(len(ask.part.homes), 1)
            admissions = self.shelf.admissions
            answer, buffer = make(ask, allocate, context)
            answer.cacheable_share = self.cache.room_for(self.shelf) / size
            # In a fixed order, each epoch's step holds the same samples.
            answer.keeps_steps |= not ask.order.shuffle
            answer.fills_cache = self.shelf.admissions > admissions
            return answer, buffer

        return make_and_advise

    def _reserve(self, key: Hashable, size: int) -> bool:
        return self.admits and self.cache.reserve(self.shelf, key, size)


class _Decoded(Caching):
    """Keeps whole images, so that each epoch augments afresh."""

    def render(self, work: Rendering, run: RunTasks) -> None:
        def keep(place: int) -> None:
            began, pixels = time.perf_counter(), None
            tried.add(place)
            try:
                if (pixels := decode_to_keep(images, rows[place])) is not None:
                    addresses[place] = pixels.ctypes.data
                    arrays.append(pixels)
            finally:
                self.cache.fill(self.shelf, keys[place], pixels)
                work.count_time(time.perf_counter() - began, 0)

        tried: set[int] = set()
        # A GPU decodes a baseline JPEG sooner than its pixels could be sent to it.
        forms = [form for form in FILES if form != BASELINE or self.device == "cpu"]
        images, rows = work.images.without([]), work.images.rows_of(*forms)
        addresses, arrays = self.cache.find(self.shelf, keys := images.keys(rows))
        sizes = (3 * images.upright_sizes[rows].prod(axis=1)).tolist()
        missed = np.flatnonzero(addresses == 0).tolist()
        wanted = np.array([n for n in missed if self._reserve(keys[n], sizes[n])], np.int64)
        scratch = LIBRARY_BYTES_PER_PIXEL * np.array(sizes, np.int64)[wanted] // 3
        try:
            run(in_decoding_tasks(lambda places: keep(places[0]), wanted, scratch, 1))
        except CancelledError:
            self.cache.abandon(self.shelf, [keys[place] for place in wanted if place not in tried])
            raise
        images.put_upright(rows[addresses != 0], addresses[addresses != 0], arrays)
        work.render_by(self.inner, images, run)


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
        addresses, results = self.cache.find(self.shelf, keys)
        work.render_by(self.inner, work.images.without(found := rows[addresses != 0]), run)
        began = time.perf_counter()
        # Only now, as a backend may write over the rows that it skips.
        for row, result in zip(found.tolist(), results, strict=True):
            output.bytes_of(row)[:] = result
        work.count_time(0, time.perf_counter() - began)
        for place in np.flatnonzero(addresses == 0).tolist():
            made = output.bytes_of(rows[place])
            if rows[place] not in work.failures and self._reserve(keys[place], len(made)):
                self.cache.fill(self.shelf, keys[place], made.copy())
