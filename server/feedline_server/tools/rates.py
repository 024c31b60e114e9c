"""Samples per second through more and more of a pipeline."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import feedline as fl
from feedline.v1 import pipeline_pb2
from feedline.v1.worker_pb2 import Order
from feedline.wire import layout, limits
from feedline_server.codecs.decode import decode_stored
from feedline_server.codecs.images import FILES
from feedline_server.codecs.libraries import BadImageError
from feedline_server.codecs.orientation import stored_regions
from feedline_server.jit.background import wait_for_started
from feedline_server.jit.kernel_cache import COMPILING
from feedline_server.kernels.backend import Rendering, RunTasks
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.activity import shown
from feedline_server.system.context import Context
from feedline_server.tools.local_pipeline import LocalPipeline, make

_SHUFFLED = Order(shuffle=True)


class DecodeOnly(CpuBackend):
    """Decodes what the ops need of each image, and writes nothing."""

    def render(self, work: Rendering, run: RunTasks) -> None:
        regions = stored_regions(work.images, work.plans[0].regions)
        for row in work.images.rows_of(*FILES).tolist():
            with contextlib.suppress(BadImageError):
                decode_stored(work.images, row, regions[row])


def in_process(
    bench: LocalPipeline, pipeline: fl.Pipeline, batch_size: int, seconds: float
) -> Iterator[tuple[str, float]]:
    """On the CPU. Each stage goes on through the epochs, so it reads what no earlier one has."""
    message, threads = pipeline.to_proto(), bench.threads
    whole, size, steps = bench.compile(message), bench.reader.info.size, itertools.count()

    if any(each.packed.online for each in message.source.stream.sources):
        return  # Its rows are made in turn, so only a Loader shows their rate.
    if not whole.is_costly:  # A Loader asks for many such steps at once.
        batch_size = min(batch_size * limits.STEPS_PER_REQUEST, limits.BATCH_SIZE)

    def rate(work: Callable[[range, int], object]) -> float:
        def step() -> int:
            epoch, number = divmod(next(steps), -(-size // batch_size))
            work(positions := range(size)[number * batch_size :][:batch_size], epoch)
            return len(positions)

        def keep_on(_: int) -> float:
            began, samples = time.perf_counter(), 0
            while not samples or time.perf_counter() - began < seconds:
                samples += step()
            return samples / (time.perf_counter() - began)

        with ThreadPoolExecutor(threads) as pool:
            # Whatever starts lazily. A kernel may begin to compile only once another has ended.
            for _ in range(2):
                list(pool.map(lambda _: step(), range(threads)))
                with shown(COMPILING):
                    wait_for_started()
            return sum(pool.map(keep_on, range(threads)))

    def read(positions: range, epoch: int) -> None:
        with as_data_errors():
            ids = whole.sampler.ids_at(_SHUFFLED, epoch, np.array(positions), Context())
            bench.reader.read(bench.reader.info.ids.records_at(ids, epoch))

    yield "read", rate(read)
    if whole.has_images:
        first = itertools.takewhile(
            lambda op: op.WhichOneof("kind") not in ("map", "views"), message.ops
        )
        decoding = bench.compile(
            pipeline_pb2.Pipeline(
                source=message.source, ops=first, ignore_exif=message.ignore_exif
            ),
            DecodeOnly(),
        )
        yield "decode", rate(lambda positions, epoch: make(decoding, positions, _SHUFFLED, epoch))
    if message.ops:
        yield "augment", rate(lambda positions, epoch: make(whole, positions, _SHUFFLED, epoch))


def delivered(
    pipeline: fl.Pipeline, batch_size: int, seconds: float, address: str | None
) -> tuple[float, float, dict[str, Any]]:
    """The rate at a Loader that does nothing with its batches, a sample's bytes, and its stats."""
    logging.getLogger("feedline").setLevel(logging.ERROR)  # Of course it is starved.
    options: dict[str, Any] = {"rank": 0, "world_size": 1, "max_skipped": 1 << 30}
    with fl.Loader(pipeline, batch_size, address=address, on_error="skip", **options) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        last = next(batches)
        for duration in (seconds / 2, seconds):  # First until the prefetch is under way.
            began, samples = time.perf_counter(), 0
            while time.perf_counter() - began < duration:
                samples += len((last := next(batches)).ids)
        rate = samples / (time.perf_counter() - began)
        size = layout.pack(last, lambda size: np.empty(size, np.uint8)).buffer.size
        return rate, size / max(len(last.ids), 1), loader.stats()
