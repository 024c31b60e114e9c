"""Batches on a GPU. Its bytes are the CPU backend's, so that makes whatever it cannot."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Sequence
from queue import LifoQueue
from typing import TYPE_CHECKING

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.codecs.images import BASELINE, FORM, LENGTH, Images
from feedline_server.codecs.jpeg import frame
from feedline_server.codecs.jpeg.scan import room_for
from feedline_server.codecs.orientation import stored_regions
from feedline_server.kernels.backend import Backend, Output, Rendering, RunTasks, in_tasks
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.kernels.cuda import gather
from feedline_server.kernels.cuda.device import CudaQueue, DeviceFailedError
from feedline_server.kernels.cuda.kept_marks import KeptMarks
from feedline_server.kernels.cuda.program import MOST_IMAGES, Program
from feedline_server.kernels.cuda.steps import add_steps, lacks_a_kernel
from feedline_server.kernels.cuda.warps import add_warp, shrinks_too_far
from feedline_server.kernels.cuda.watchdog import end_process
from feedline_server.kernels.pixel_plan import LEVELS, PixelPlan
from feedline_server.kernels.warp import SIZE
from feedline_server.storage.blocks import reused
from feedline_server.transforms.plan import TransformPlan

if TYPE_CHECKING:
    from feedline_server.kernels.cuda.device import CudaQueue

_GATHERED_PER_TASK = 64


class Part:
    """Making one only plans it, so a part that is too large costs little."""

    def __init__(self, work: Rendering, images: Images, rows: Array) -> None:
        """`rows` ascend."""
        self._work, self._rows, self.program = work, rows, Program()
        self._table, self._regions = images.table[rows], work.plans[0].regions[rows]
        stored = stored_regions(Images(self._table, []), self._regions)
        jpegs, walks = gather.measure(self._table, stored)
        is_coded, sizes = jpegs[:, gather.RUNS] > 0, 3 * stored[:, 2] * stored[:, 3]
        # Places in the part: of the JPEGs that the GPU decodes, and of the images sent as pixels.
        self._coded, self._plain = np.flatnonzero(is_coded), np.flatnonzero(~is_coded)
        self._jpegs, rgb = jpegs[self._coded], self.program.scratch(sizes[self._coded])
        self._jpegs_at = self._add_decoding(rgb)
        walks[self._coded, 0] += rgb
        inputs = np.hstack([self._regions, walks])
        # Those pixels, end to end, and the places of the images that could not be decoded.
        self._pixels, self._bad = np.empty(0, np.uint8), self._plain[:0]
        if len(self._plain):
            self._offsets = offsets_of(sizes[self._plain])
            self._pixels_at = int(self.program.scratch(self._offsets[-1:])[0])
            starts = self._pixels_at + self._offsets[:-1]
            inputs[self._plain] = _walks_over(self._regions[self._plain], starts)
        if work.shared:
            made = work.shared.made[rows]
            shared = self.program.scratch(3 * made[:, 2] * made[:, 3])
            self._add_passes(work.shared, inputs, shared)
            inputs = _walks_over(made, shared)
        # Each output's bytes, and their offset. The rows between the part's own go out with them.
        self._outs: list[tuple[Array, int]] = []
        for plan, data, offsets in work.outputs:
            out = data[offsets[rows[0]] : offsets[rows[-1] + 1]]
            self._outs.append((out, at := int(self.program.scratch(np.array([len(out)]))[0])))
            self._add_passes(plan, inputs, at + offsets[rows] - offsets[rows[0]])

    def decode_others(self, cpu: Backend, run: RunTasks) -> None:
        """What the GPU cannot. `render` hands a bad image back."""
        if not len(self._plain):
            return
        images, regions = Images(self._table[self._plain], []), self._regions[self._plain]
        (crops := TransformPlan(images.upright_sizes)).crop_or_pad(regions[:, :2], regions[:, 2:])
        self._pixels = reused(int(self._offsets[-1]), np.uint8)
        plan = PixelPlan(images.upright_sizes, crops.transforms)
        cpu.render(cropping := Rendering(images, [Output(plan, self._pixels, self._offsets)]), run)
        self._work.count_time(cropping.decode_seconds, cropping.augment_seconds)
        self._bad = self._plain[list(cropping.failures)]

    def render(self, queue: CudaQueue, run: RunTasks) -> tuple[Array, int]:
        """Gives the rows that it could not make, and how many JPEGs the GPU decoded."""
        program, work = self.program, self._work
        staging, memory = queue.reserve(program.sent_bytes, program.scratch_bytes)
        self._gather(staging, run)
        program.stage(staging)
        began, table = time.perf_counter(), staging[self._jpegs_at :][: self._jpegs.nbytes]
        with queue.until_done():
            queue.upload(memory, staging)
            if len(self._plain):
                queue.upload(memory + self._pixels_at, self._pixels)
            # The memory may hold another job's images, which must not go out in the gaps.
            for out, at in self._outs if self._rows[-1] - self._rows[0] >= len(self._rows) else ():
                queue.clear(memory + at, len(out))
            for launch in program.launches:
                queue.launch(launch, memory)
            for out, at in self._outs:
                queue.download(out, memory + at)
            queue.download(table, memory + self._jpegs_at)
        work.count_time(0, time.perf_counter() - began)
        is_faulty = table.view(np.int64)[gather.FAULT :: gather.COLUMNS] != 0
        unmade = self._rows[np.concatenate([self._coded[is_faulty], self._bad])]
        for row, output in itertools.product(unmade.tolist(), work.outputs):
            output.bytes_of(row)[:] = 0
        return unmade, int((~is_faulty).sum())

    def _add_decoding(self, rgb: Array) -> int:
        program, jpegs, column = self.program, self._jpegs, self._jpegs.T
        runs, box, region = column[gather.RUNS], column[gather.BOX :], column[gather.REGION :]
        sent = gather.CODES_BYTES + gather.RUN_BYTES * runs + 4 * column[gather.WORDS]
        blocks = column[frame.LUMA_BLOCKS] + 2 * column[frame.CHROMA_BLOCKS]
        column[gather.SENT], column[gather.RGB] = program.sent(sent), rgb
        column[gather.PLANES] = program.scratch(64 * blocks * (box[2] - box[0]) * (box[3] - box[1]))
        at = program.table(jpegs)
        program.launch("decode_runs", at, runs)
        program.launch("convert_colours", at, region[2] * region[3], 16)
        return at

    def _add_passes(self, plan: PixelPlan, inputs: Array, outputs: Array) -> None:
        program, rows = self.program, self._rows
        for one_pass, following in itertools.pairwise(plan.passes):
            made = program.scratch(3 * one_pass[SIZE][rows].prod(axis=1))
            add_warp(program, one_pass, rows, inputs, made, LEVELS)
            made = add_steps(program, one_pass.steps, rows, made)
            inputs = _walks_over(following.regions[rows], made)
        add_warp(program, plan.passes[-1], rows, inputs, outputs, plan.finish)

    def _gather(self, staging: Array, run: RunTasks) -> None:
        def jpegs(numbers: Array) -> None:
            began, images = time.perf_counter(), self._table[self._coded[numbers]]
            own = self._jpegs[numbers[0] : numbers[-1] + 1]
            gather.gather_jpegs(images, own, staging, *room_for(images[:, LENGTH].max()))
            self._work.count_time(time.perf_counter() - began, 0)

        run(in_tasks(jpegs, np.arange(len(self._coded)), _GATHERED_PER_TASK))


def _walks_over(regions: Array, pixels: Array) -> Array:
    """The inputs of a pass, where each region lies upright and with no gaps at its offset."""
    return np.column_stack([regions, pixels, np.full(len(pixels), 3), 3 * regions[:, 2]])


_log = logging.getLogger(__name__)
# While one queue gathers, another copies in, a third runs its kernels and a fourth copies out.
QUEUES = 4


def is_worth_sending(work: Rendering) -> Array:
    """For each image. The CPU resizes what it has decoded about as soon as it could send it."""
    has_more_than_a_resize = work.shared is not None or len(work.plans[0].passes) > 1
    is_worth: Array = (work.images.table[:, FORM] == BASELINE) | has_more_than_a_resize
    return is_worth


class CudaBackend:
    def __init__(
        self, device: str, queues: Sequence[CudaQueue], marks_bytes: int, threads: int = 1
    ) -> None:
        self.device = device
        self._cpu = CpuBackend(threads)
        self._queue_bytes = queues[0].capacity
        # The last one back is the next one out, so a light load takes memory for one alone.
        self._free_queues: LifoQueue[CudaQueue] = LifoQueue()
        for queue in queues:
            self._free_queues.put(queue)
        self.kept_marks = KeptMarks(marks_bytes)
        # Until the probe has passed, a failure is reported, and does not end the process.
        self.proven = False
        self.decoded_on_gpu = 0
        self._counting = threading.Lock()
        self._has_warned = False

    def batches_to_fill(self, threads: int, samples: int) -> int:
        return max(QUEUES, self._cpu.batches_to_fill(threads, samples))

    def prepare(self) -> None:
        """Its probe has compiled what all images need."""

    def render(self, work: Rendering, run: RunTasks) -> None:
        rows = work.rows
        is_for_cpu = ~is_worth_sending(work)[rows] | shrinks_too_far(work.plans)[rows]
        is_for_cpu |= lacks_a_kernel(work.plans)[rows]
        if is_for_cpu.all():
            self._cpu.render(work, run)
            return
        images, pending = work.images.without(rows[is_for_cpu]), [rows[~is_for_cpu]]
        for_cpu = [rows[is_for_cpu]]
        self.kept_marks.give_to(images, work, run)
        while pending:
            if not len(rows := pending.pop()):
                continue
            unmade = self._try(Part(work, images, rows), len(rows), run)
            if unmade is None and len(rows) > 1:
                pending += np.array_split(rows, 2)
            else:
                for_cpu.append(rows if unmade is None else unmade)
        # Only now, as a part is copied out over the rows that it skips.
        if len(rows := np.concatenate(for_cpu)):
            work.render_by(self._cpu, work.images.only(rows), run)

    def _try(self, part: Part, count: int, run: RunTasks) -> Array | None:
        """Gives the rows that are left to the CPU, or None if the part does not fit."""
        size = part.program.sent_bytes + part.program.scratch_bytes
        if size > self._queue_bytes or count > MOST_IMAGES:
            return None
        part.decode_others(self._cpu, run)
        queue = self._free_queues.get()
        try:
            unmade, decoded = part.render(queue, run)
        except MemoryError:
            self._warn_of_memory()
            return None
        except DeviceFailedError as error:
            if not self.proven:
                raise
            end_process(self.device, error)
        finally:
            self._free_queues.put(queue)
        with self._counting:
            self.decoded_on_gpu += decoded
        return unmade

    def _warn_of_memory(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s has too little memory free, so batches are split or made on the CPU; "
                "leave more of the card free, or lower --gpu-memory",
                self.device,
            )
