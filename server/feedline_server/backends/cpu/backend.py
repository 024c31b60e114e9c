"""Decodes each image's region and runs the kernel on it, a few images to a task."""

from __future__ import annotations

import time
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline_server.backends.base import Rendering, Run
from feedline_server.backends.cpu.kernel import warp_image
from feedline_server.backends.cpu.touch import touch_image
from feedline_server.backends.decode import decode_around
from feedline_server.backends.headers import BadImageError
from feedline_server.geometry.scene import LEVELS
from feedline_server.geometry.touch import Touch
from feedline_server.geometry.warp import SIZE

_IMAGES_PER_TASK = 8


class _Pass(NamedTuple):
    table: Array
    # The kernel's `values`, `moments`, `fill` and `planar`.
    style: tuple[Array, Array, Array, bool]
    touches: list[Touch]


class CpuBackend:
    device = "cpu"

    def render(self, work: Rendering, run: Run) -> None:
        warps, passes = work.scene.passes, []
        for warp in warps:
            finish = work.scene.finish if warp is warps[-1] else LEVELS
            values, fill = finish.values.ravel().view("u1"), finish.fill_of(warp).view("u1")
            style = values, finish.moments, fill, finish.planar
            passes.append(_Pass(warp.table, style, warp.touches))
        render = partial(_render, work, warps[0].regions(), passes)
        rows, count = work.rows, _IMAGES_PER_TASK
        run([partial(render, rows[first : first + count]) for first in range(0, len(rows), count)])

    def batches_to_fill(self, threads: int, samples: int) -> int:
        return -(-threads * _IMAGES_PER_TASK // max(samples, 1))


def _render(work: Rendering, regions: Array, passes: list[_Pass], rows: list[int]) -> None:
    decoding, began = 0.0, time.perf_counter()
    for row in rows:
        image, region = work.images[row], regions[row]
        assert image is not None
        decoding -= time.perf_counter()
        try:
            pixels, x, y = decode_around(image, region.tolist())
        except BadImageError as error:
            work.failures[row] = str(error)
            continue
        finally:
            decoding += time.perf_counter()
        for table, style, touches in passes[:-1]:
            width, height = table[row, SIZE : SIZE + 2]
            between = np.empty(3 * width * height, np.uint8)
            warp_image(pixels, x, y, region, table[row], *style, between)
            for kinds, amounts, size in touches:
                touch_image(between, width, height, kinds[row], amounts[row], np.array(size))
            pixels, x, y = between.reshape(height, width, 3), 0, 0
            region = np.array([0, 0, width, height])
        table, style, _ = passes[-1]
        out = work.out[work.offsets[row] : work.offsets[row + 1]]
        warp_image(pixels, x, y, region, table[row], *style, out)
    work.count_time(decoding, time.perf_counter() - began - decoding)
