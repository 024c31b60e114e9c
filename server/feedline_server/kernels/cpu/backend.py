"""Decodes each image's region and runs the kernels on it, a few milliseconds of them to a task."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.codecs import images as table
from feedline_server.codecs.decode import (
    decode_declined,
    decode_meanwhile,
    decoders_for,
    memory_needed,
    scratch_bytes,
    scratch_for,
)
from feedline_server.codecs.jpeg.scan import Room
from feedline_server.codecs.libraries import BadImageError
from feedline_server.codecs.orientation import stored_regions
from feedline_server.kernels.backend import Rendering, RunTasks, in_decoding_tasks
from feedline_server.kernels.cpu.chain import Chain, make_images
from feedline_server.kernels.warp import SIZE

# A task costs some Python and a change of threads, so it has many images. It has no more than these
# pixels, or about 15 ms of work, unless the fewest images have more.
_IMAGES_PER_TASK, _MOST_PIXELS_PER_TASK = 8, 1 << 23
# Small images go many to a task, even if other threads are idle meanwhile.
_LEAST_PIXELS_PER_TASK = 1 << 19
# For a pixel: two images in RGB, and a blur's floats.
_BYTES_BETWEEN_PASSES = 18


@dataclass(eq=False)
class CpuBackend:
    # How many run its tasks.
    threads: int = 1
    device = "cpu"

    def prepare(self) -> None:
        make_images.start()

    def render(self, work: Rendering, run: RunTasks) -> None:
        batch, rows = CpuBatch(work), work.rows
        between = np.max([plan.largest_between for plan in work.plans], axis=0)
        sizes = scratch_bytes(batch.images.table, batch.stored) + _BYTES_BETWEEN_PASSES * between
        pixels = batch.images.upright_sizes.prod(axis=1) + between
        pixels += sum(plan.passes[-1][SIZE].prod(axis=1) for plan in work.plans)
        mean, fewest = int(pixels[rows].sum()) // max(len(rows), 1) + 1, _IMAGES_PER_TASK
        count = min(-(-len(rows) // self.threads), _MOST_PIXELS_PER_TASK // mean)
        if work.shared:  # A task keeps all its images' shared pixels.
            sizes += batch.shared_bytes
            count, fewest = 1, fewest // len(work.outputs)
        count = max(count, fewest, _LEAST_PIXELS_PER_TASK // mean)
        run(in_decoding_tasks(batch.render, rows, sizes[rows], count))

    def batches_to_fill(self, threads: int, samples: int) -> int:
        return -(-threads * _IMAGES_PER_TASK // max(samples, 1))


class CpuBatch:
    """What the tasks of one Rendering share. Each writes only its own rows."""

    def __init__(self, work: Rendering) -> None:
        self._work, self.images = work, work.images.without([])
        self._chains = [Chain.of(plan) for plan in work.plans]
        self._decoders = decoders_for(self.images.table)
        self.stored = stored_regions(self.images, work.plans[0].regions)
        self._needed = memory_needed(self.images.table, self.stored)
        self._declined = np.zeros(len(self.stored), bool)
        if work.shared:
            self.shared_bytes = 3 * work.shared.made[:, 2] * work.shared.made[:, 3]
            self._shared_starts = np.zeros_like(self.shared_bytes)

    def render(self, rows: Array) -> None:
        began, work = time.perf_counter(), self._work
        scratch = scratch_for(self.images.table[rows], self._needed[rows])
        if work.shared is None:
            decoding = self._make(rows, work.outputs[0].data, work.outputs[0].offsets, scratch)
        else:
            offsets = offsets_of(self.shared_bytes[rows])
            shared, self._shared_starts[rows] = np.empty(offsets[-1], np.uint8), offsets[:-1]
            decoding = self._make(rows, shared, self._shared_starts, scratch)
            self._make_views(rows[~self._declined[rows]], shared, work.shared.made, scratch)
        work.count_time(decoding, time.perf_counter() - began - decoding)

    def _make(self, rows: Array, out: Array, starts: Array, scratch: tuple[Array, Room]) -> float:
        """Takes the images through the first plan. Those that stay declined are bad."""

        def make(chosen: Array) -> float:
            given = images.table, stored, chosen, self._chains[0], out, starts, self._declined
            return float(make_images(*given, self._decoders, *scratch))

        images, stored = self.images, self.stored
        decoding = make(rows)
        for row in rows[self._declined[rows]].tolist():
            decoding -= time.perf_counter()
            was_tried = self._decoders[images.table[row, table.FORM]]
            decode = decode_declined if was_tried else decode_meanwhile
            try:
                pixels = decode(images, row, stored[row])
            except BadImageError as error:
                self._work.failures[row] = str(error)
                continue
            finally:
                decoding += time.perf_counter()
            # Through a table of no owners, so that each image is let go before the next is decoded.
            table.Images(images.table, []).put_region(row, pixels, *stored[row, :2])
            decoding += make(np.array([row]))
        return decoding

    def _make_views(
        self, rows: Array, shared: Array, regions: Array, scratch: tuple[Array, Room]
    ) -> None:
        images, (x, y, width, _) = self.images.table, regions[rows].T
        images[rows, table.FORM], images[rows, table.ORIENTATION] = table.PIXELS, 1
        first = shared.ctypes.data + self._shared_starts[rows]
        images[rows, table.ADDRESS] = first - 3 * (y * width + x)
        images[rows, table.LENGTH] = 3 * width
        for chain, output in zip(self._chains[1:], self._work.outputs, strict=True):
            given = chain, output.data, output.offsets, self._declined
            make_images(images, chain.regions[0], rows, *given, self._decoders, *scratch)
