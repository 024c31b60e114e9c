"""Backends that put the cache before another.

Entries go by the hash of a file's bytes. So files are still read, a change to one is still an
error, and no entry can be stale.
"""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xxhash

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Answer, Ask
from feedline_server.backends.base import Backend, Rendering, Run
from feedline_server.backends.decode import decode_to_keep
from feedline_server.backends.headers import Encoded, inspect
from feedline_server.batching.stages import Allocate, ops_on_files
from feedline_server.worker.cache import Cache, Shelf
from feedline_server.worker.stream import Make

_FIXED_OPS = ("resize", "center_crop", "crop", "pad", "normalize", "truncate")
# Validation's Loader is often closed between its epochs.
_RESULTS_GRACE_SECONDS = 3600.0
# An image that is this worker's to make comes again within two epochs.
_PATIENCE_EPOCHS = 3
# Of the Ask that this thread is making.
_stands_in = contextvars.ContextVar("stands_in", default=False)


def is_fixed(pipeline: pb.Pipeline) -> bool:
    """Whether nothing random is done to the files."""
    return all(op.WhichOneof("kind") in _FIXED_OPS for op in ops_on_files(pipeline))


@contextlib.contextmanager
def cached(
    backend: Backend, cache: Cache, pipeline: pb.Pipeline, fingerprint: str
) -> Iterator[Backend]:
    if is_fixed(pipeline):
        name = fingerprint, *(op.SerializeToString() for op in pipeline.ops)
        with cache.shelf(name, _RESULTS_GRACE_SECONDS) as shelf:
            yield _Results(backend, backend.device, cache, shelf)
    elif backend.device == "cpu":
        with cache.shelf(fingerprint, 0.0) as shelf:
            yield _Decoded(backend, backend.device, cache, shelf)
    else:  # A GPU decodes to other bytes than the CPU, and faster than they could be sent to it.
        yield backend


def _files(work: Rendering) -> Iterator[tuple[int, Encoded, bytes]]:
    for row, image in enumerate(work.images):
        if image is not None and isinstance(image.data, bytes):
            yield row, image, xxhash.xxh3_128_digest(image.data)


@dataclass
class Caching:
    inner: Backend
    device: str
    cache: Cache
    shelf: Shelf

    def batches_to_fill(self, threads: int, samples: int) -> int:
        return self.inner.batches_to_fill(threads, samples)

    def around(self, make: Make, size: int) -> Make:
        """For a `make` that uses this backend. Its Answers say where Asks had best go."""

        def make_and_advise(ask: Ask, allocate: Allocate) -> tuple[Answer, Array]:
            self.shelf.patience = _PATIENCE_EPOCHS * size / max(len(ask.part.homes), 1)
            admissions = self.shelf.admissions
            _stands_in.set(ask.stands_in)
            answer, buffer = make(ask, allocate)
            answer.cacheable_share = self.cache.room_for(self.shelf) / size
            # In a fixed order, each epoch's step holds the same samples.
            answer.keeps_steps |= not ask.order.shuffle
            answer.fills_cache = self.shelf.admissions > admissions
            return answer, buffer

        return make_and_advise

    def _reserve(self, key: Hashable, size: int) -> bool:
        return not _stands_in.get() and self.cache.reserve(self.shelf, key, size)

    def _render(self, work: Rendering, images: list[Encoded | None], run: Run) -> None:
        self.inner.render(part := replace(work, images=images), run)
        work.count_time(part.decode_seconds, part.augment_seconds)


class _Decoded(Caching):
    """Keeps whole images, so that each epoch augments afresh."""

    def render(self, work: Rendering, run: Run) -> None:
        def keep(row: int, image: Encoded, key: bytes) -> None:
            began, pixels = time.perf_counter(), None
            try:
                if (pixels := decode_to_keep(image)) is not None:
                    images[row] = inspect(pixels)
            finally:
                self.cache.fill(self.shelf, key, pixels)
                work.count_time(time.perf_counter() - began, 0)

        images, to_keep = list(work.images), []
        for row, image, key in _files(work):
            if (pixels := self.cache.find(self.shelf, key)) is not None:
                images[row] = inspect(pixels)
            elif self._reserve(key, 3 * image.width * image.height):
                to_keep.append(partial(keep, row, image, key))
        run(to_keep)
        self._render(work, images, run)


class _Results(Caching):
    """Keeps each image's output. Its key holds all that decides that, whatever the pipeline."""

    def render(self, work: Rendering, run: Run) -> None:
        passes, finish = work.scene.passes, work.scene.finish
        if any(each.touches for each in passes):
            self.inner.render(work, run)
            return
        style = repr([finish, *((each.fill, each.fill_is_normalized) for each in passes)]).encode()
        tables = np.hstack([each.table for each in passes])
        outs = np.split(work.out, work.offsets[1:])
        images, found = list(work.images), {}
        missed: dict[int, Hashable] = {}
        for row, _, content in _files(work):
            key = xxhash.xxh3_128_digest(content + tables[row].tobytes() + style)
            if (result := self.cache.find(self.shelf, key)) is None:
                missed[row] = key
            else:
                found[row], images[row] = result, None
        self._render(work, images, run)
        began = time.perf_counter()
        for row, result in found.items():  # Only now, as a backend may write over rows it skips.
            outs[row][:] = result
        work.count_time(0, time.perf_counter() - began)
        for row, name in missed.items():
            if row not in work.failures and self._reserve(name, len(outs[row])):
                self.cache.fill(self.shelf, name, outs[row].copy())
