"""Batches on a GPU: decode the regions, launch once for each pass, copy out."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from feedline.errors import UnavailableError
from feedline.fields import Array, offsets_of
from feedline_server.backends import codec
from feedline_server.backends.base import Rendering, Run
from feedline_server.backends.cpu.backend import CpuBackend
from feedline_server.backends.cuda import launch
from feedline_server.backends.cuda.lane import DeviceFailedError, Lane, Memory, Target
from feedline_server.backends.decode import decode_stored
from feedline_server.backends.headers import BadImageError, Encoded
from feedline_server.backends.jpeg.splice import cut
from feedline_server.backends.orientation import Region, stored_region, upright_steps
from feedline_server.geometry.scene import LEVELS
from feedline_server.geometry.warp import SIZE

_log = logging.getLogger(__name__)
# While one lane decodes, another runs its kernel and a third copies out.
LANES = 3
_ALIGNMENT = 256
_TABLE_BYTES = 8192


@dataclass
class _Batch:
    work: Rendering
    # Of the upright images.
    regions: Array
    images: dict[int, tuple[Encoded, Region]]
    # The stored regions of the images that the CPU decoded.
    decoded: dict[int, Array]


class CudaBackend:
    def __init__(self, device: str, new_lane: Callable[[], Lane], memory_limit: int) -> None:
        self.device = device
        self._new_lane = new_lane
        self._memory_limit = memory_limit
        self._thread = threading.local()
        self._lanes = ThreadPoolExecutor(LANES, "lane")
        # Until the probe has passed, a failure is reported, and does not end the process.
        self.proven = False
        self.decoded_on_gpu = 0
        # Whether the seek index is used, which must change no byte.
        self.takes_cuts = True

    def batches_to_fill(self, threads: int, samples: int) -> int:
        return LANES

    def render(self, work: Rendering, run: Run) -> None:
        regions = work.scene.passes[0].regions()
        oversized = self._needs(work, regions) > self._memory_limit
        if oversized.any():
            # By the limit alone, and not by what is free, so the choice is the same every time.
            images = [image if oversized[row] else None for row, image in enumerate(work.images)]
            CpuBackend().render(on_cpu := replace(work, images=images), run)
            work.count_time(on_cpu.decode_seconds, on_cpu.augment_seconds)
        batch = _Batch(work, regions, {}, {})
        for row, (image, region) in enumerate(zip(work.images, regions.tolist(), strict=True)):
            if image is not None and not oversized[row]:
                batch.images[row] = image, stored_region(image, region)
        marked = [row for row, (image, _) in batch.images.items() if image.marks is not None]
        run([partial(_cut_out, batch, row) for row in marked if self.takes_cuts])
        others = [row for row, (image, _) in batch.images.items() if not image.is_plain_jpeg]
        run([partial(_decode_on_cpu, batch, row) for row in others])
        # A part is copied out whole, so none may span an image that the CPU has already written.
        rows = np.array(list(batch.images), np.int64)
        parts = np.split(rows, np.flatnonzero(np.diff(np.cumsum(oversized)[rows])) + 1)
        for part in parts if len(rows) else ():
            self._lanes.submit(self._render_or_end, batch, part.tolist()).result()
        self.decoded_on_gpu += len(
            batch.images.keys() - batch.decoded.keys() - work.failures.keys()
        )

    def _needs(self, work: Rendering, regions: Array) -> Array:
        """The bytes that each image takes if it is alone."""
        passes = work.scene.passes
        between = sum((6 if each.touches else 3) * each[SIZE].prod(axis=1) for each in passes[:-1])
        tables = _TABLE_BYTES * sum(1 + len(each.touches) for each in passes)
        needs: Array = 3 * regions[:, 2] * regions[:, 3] + between + np.diff(work.offsets) + tables
        return needs

    def _render_or_end(self, batch: _Batch, rows: list[int]) -> None:
        try:
            if not hasattr(self._thread, "lane"):
                self._thread.lane = self._new_lane()
            _render_in_parts(self._thread.lane, batch, rows)
        except DeviceFailedError as error:
            if not self.proven:
                raise
            _log.critical("%s failed, so this worker ends: %s", self.device, error)
            os._exit(os.EX_SOFTWARE)


def _cut_out(batch: _Batch, row: int) -> None:
    began = time.perf_counter()
    image, region = batch.images[row]
    if image.marks is not None and (part := cut(image.data, region, image.marks)):
        small = Encoded(part.jpeg, part.width, part.height, image.orientation, True)
        batch.images[row] = small, (part.x, part.y, *region[2:])
    batch.work.count_time(time.perf_counter() - began, 0)


def _decode_on_cpu(batch: _Batch, row: int) -> None:
    began = time.perf_counter()
    image, region = batch.images[row]
    try:
        batch.decoded[row] = decode_stored(image, region).copy()
    except BadImageError as error:
        batch.work.failures[row] = str(error)
    batch.work.count_time(time.perf_counter() - began, 0)


def _render_in_parts(lane: Lane, batch: _Batch, rows: list[int]) -> None:
    # Everything that the lane's queued work touches.
    held: list[Memory | Array] = []
    try:
        _render(lane, batch, rows, held)
        return
    except MemoryError:
        if len(rows) == 1:
            raise UnavailableError(
                "the GPU has no memory free for even one image; if this lasts, lower the "
                "trainer's use of the card, or use --device cpu"
            ) from None
    finally:
        lane.wait()
        held.clear()
    half = len(rows) // 2
    _render_in_parts(lane, batch, rows[:half])
    _render_in_parts(lane, batch, rows[half:])


def _render(lane: Lane, batch: _Batch, rows: list[int], held: list[Memory | Array]) -> None:
    def allocate(size: int) -> int:
        held.append(memory := lane.allocate(size))
        return memory.ptr

    def allocate_each(sizes: Array) -> Array:
        starts = offsets_of(sizes + -sizes % _ALIGNMENT)[:-1]
        addresses: Array = allocate(int(starts[-1] + sizes[-1])) + starts
        return addresses

    def upload(array: Array) -> int:
        held.append(array := np.ascontiguousarray(array))
        lane.upload(address := allocate(array.nbytes), array)
        return address

    work, began = batch.work, time.perf_counter()
    passes, regions = work.scene.passes, batch.regions[rows]
    first, end = work.offsets[rows[0]], work.offsets[rows[-1] + 1]
    # The large buffers come first, so that running out wastes no decoding.
    decoded = allocate_each(3 * regions[:, 2] * regions[:, 3])
    outputs = [allocate_each(3 * each[SIZE][rows].prod(axis=1)) for each in passes[:-1]]
    result = allocate(int(end - first))
    outputs.append(result + work.offsets[rows] - first)

    inputs = _decode(lane, batch, rows, decoded.tolist())
    decoded_at = time.perf_counter()
    for one_pass, output in zip(passes, outputs, strict=True):
        finish = work.scene.finish if one_pass is passes[-1] else LEVELS
        table, blocks = launch.image_table(one_pass.table[rows], regions, inputs, output)
        values = upload(launch.value_table(finish, one_pass))
        lane.launch(
            "warp", blocks, upload(table), len(rows), values, finish.dtype.itemsize, finish.planar
        )
        sizes = one_pass[SIZE][rows]
        regions = np.hstack([np.zeros_like(sizes), sizes])
        inputs = np.column_stack([output, np.full(len(rows), 3), 3 * sizes[:, 0]])
        spare = allocate_each(3 * sizes.prod(axis=1)) if one_pass.touches else output
        for kinds, amounts, size in one_pass.touches:
            # A blur reads its neighbours, so each change goes from one buffer to the other.
            table, blocks = launch.image_table(one_pass.table[rows], regions, inputs, spare)
            images, what = upload(table), upload(kinds[rows])
            sums, how_much = (
                allocate(8 * launch.BLOCK * len(rows)),
                upload(amounts[rows].astype(np.float32)),
            )
            lane.launch("sum_greys", len(rows), images, what, sums)
            lane.launch("touch", blocks, images, len(rows), what, how_much, sums, *size)
            spare, inputs[:, 0] = inputs[:, 0].copy(), spare
    lane.download(work.out[first:end], result)
    lane.wait()
    work.count_time(decoded_at - began, time.perf_counter() - decoded_at)


def _decode(lane: Lane, batch: _Batch, rows: list[int], addresses: list[int]) -> Array:
    """Puts each image's region at its address. Returns how the kernel is to walk each."""
    walks, targets, streams = [], {}, {}
    for row, address in zip(rows, addresses, strict=True):
        image, region = batch.images[row]
        _, _, width, height = region
        targets[row] = Target(address, width, height)
        start, step_x, step_y = upright_steps(image.orientation, width, height, 3 * width)
        walks.append((address + start, step_x, step_y))
        if image.is_plain_jpeg and (stream := codec.region_stream(image.data, region)):
            streams[row] = stream
    outcomes = lane.decode(list(streams.values()), [targets[row] for row in streams])
    on_gpu = {row for row, succeeded in zip(streams, outcomes, strict=True) if succeeded}
    for row in rows:
        if row in on_gpu:
            continue
        if row not in batch.decoded and row not in batch.work.failures:
            _decode_on_cpu(batch, row)
        if row in batch.decoded:
            lane.upload(targets[row].address, batch.decoded[row])
    return np.array(walks, np.int64)
