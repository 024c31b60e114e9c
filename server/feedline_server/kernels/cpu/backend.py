"""Decodes each image's region and runs the kernels on it, a few milliseconds of them to a task."""

from __future__ import annotations

import time

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.codecs import images as table
from feedline_server.codecs.decode import decode_declined, memory_needed, scratch_bytes, scratch_for
from feedline_server.codecs.libraries import BadImageError
from feedline_server.codecs.orientation import stored_regions
from feedline_server.kernels.backend import Rendering, RunTasks, in_decoding_tasks
from feedline_server.kernels.cpu.chain import Chain, make_images
from feedline_server.kernels.warp import SIZE

_IMAGES_PER_TASK = 8
# Small images go many to a task, as each task costs some Python and a change of threads.
_PIXELS_PER_TASK = 1 << 19
# For a pixel: two images in RGB, and a blur's floats.
_BYTES_BETWEEN_PASSES = 18


class CpuBackend:
    device = "cpu"

    def render(self, work: Rendering, run: RunTasks) -> None:
        batch, rows = _Batch(work), work.rows
        between = np.max([plan.largest_between for plan in work.plans], axis=0)
        sizes = scratch_bytes(batch.images.table, batch.stored) + _BYTES_BETWEEN_PASSES * between
        pixels = batch.images.upright_sizes.prod(axis=1) + between
        pixels += sum(plan.passes[-1][SIZE].prod(axis=1) for plan in work.plans)
        count = max(_IMAGES_PER_TASK, _PIXELS_PER_TASK // int(pixels[rows].max(initial=1)))
        if work.shared:  # A task keeps all its images' shared pixels.
            sizes += batch.shared_bytes
            count = max(
                1, count // len(work.outputs), _PIXELS_PER_TASK // int(pixels.max(initial=1))
            )
        run(in_decoding_tasks(batch.render, rows, sizes[rows], count))

    def batches_to_fill(self, threads: int, samples: int) -> int:
        return -(-threads * _IMAGES_PER_TASK // max(samples, 1))


class _Batch:
    """What the tasks of one Rendering share. Each writes only its own rows."""

    def __init__(self, work: Rendering) -> None:
        self._work, self.images = work, work.images.without([])
        self._chains = [Chain.of(plan) for plan in work.plans]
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

    def _make(self, rows: Array, out: Array, starts: Array, scratch: tuple[Array, ...]) -> float:
        """Takes the images through the first plan. Those that stay declined are bad."""

        def make(chosen: Array) -> float:
            given = images.table, stored, chosen, self._chains[0], out, starts, self._declined
            return make_images(*given, *scratch)

        images, stored = self.images, self.stored
        decoding = make(rows)
        for row in rows[self._declined[rows]].tolist():
            decoding -= time.perf_counter()
            try:
                pixels = decode_declined(images, row, stored[row])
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
        self, rows: Array, shared: Array, regions: Array, scratch: tuple[Array, ...]
    ) -> None:
        images, (x, y, width, _) = self.images.table, regions[rows].T
        images[rows, table.FORM], images[rows, table.ORIENTATION] = table.PIXELS, 1
        first = shared.ctypes.data + self._shared_starts[rows]
        images[rows, table.ADDRESS] = first - 3 * (y * width + x)
        images[rows, table.LENGTH] = 3 * width
        for chain, output in zip(self._chains[1:], self._work.outputs, strict=True):
            given = chain, output.data, output.offsets, self._declined
            make_images(images, chain.regions[0], rows, *given, *scratch)
