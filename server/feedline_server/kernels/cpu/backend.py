"""Decodes each image's region and runs the kernel on it, a few images to a task."""

from __future__ import annotations

import time
from functools import partial

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.decode import decode_declined, scratch_bytes, scratch_for
from feedline_server.codecs.images import Images
from feedline_server.codecs.libraries import BadImageError
from feedline_server.codecs.orientation import stored_regions
from feedline_server.kernels.backend import Rendering, RunTasks, in_decoding_tasks
from feedline_server.kernels.cpu.chain import Chain, make_images
from feedline_server.kernels.warp import SIZE

_IMAGES_PER_TASK = 8
# For a pixel: two images in RGB, and a blur's floats.
_BYTES_BETWEEN_PASSES = 18


class CpuBackend:
    device = "cpu"

    def render(self, work: Rendering, run: RunTasks) -> None:
        chain, images = Chain.of(work.plan), work.images.without([])
        stored, declined = stored_regions(images, chain.regions), np.zeros(len(images.table), bool)
        render = partial(_render, work, images, stored, chain, declined)
        between = _BYTES_BETWEEN_PASSES * chain.warps[:-1, :, SIZE : SIZE + 2].prod(axis=2).max(
            0, initial=0
        )
        sizes = (scratch_bytes(images.table, stored) + between)[work.rows]
        run(in_decoding_tasks(render, work.rows, sizes, _IMAGES_PER_TASK))

    def batches_to_fill(self, threads: int, samples: int) -> int:
        return -(-threads * _IMAGES_PER_TASK // max(samples, 1))


def _render(
    work: Rendering, images: Images, stored: Array, chain: Chain, declined: Array, rows: Array
) -> None:
    def make(chosen: Array) -> float:
        return make_images(
            images.table, stored, chosen, chain, work.out, work.offsets, declined, *scratch
        )

    began, scratch = time.perf_counter(), scratch_for(images.table[rows], stored[rows])
    decoding = make(rows)
    for row in rows[declined[rows]].tolist():
        decoding -= time.perf_counter()
        try:
            pixels = decode_declined(images, row, stored[row])
        except BadImageError as error:
            work.failures[row] = str(error)
            continue
        finally:
            decoding += time.perf_counter()
        # Through a table of no owners, so that each image is let go before the next is decoded.
        Images(images.table, []).put_region(row, pixels, *stored[row, :2])
        decoding += make(np.array([row]))
    work.count_time(decoding, time.perf_counter() - began - decoding)
