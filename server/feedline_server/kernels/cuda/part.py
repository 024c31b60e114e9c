"""Some of a batch's images, which a queue makes with a copy in, a few launches and a copy out."""

from __future__ import annotations

import itertools
import time
from typing import TYPE_CHECKING

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.codecs.images import LENGTH, Images
from feedline_server.codecs.jpeg import frame
from feedline_server.codecs.jpeg.opening import room_for
from feedline_server.codecs.orientation import stored_regions
from feedline_server.kernels.backend import Backend, Output, Rendering, RunTasks, in_tasks
from feedline_server.kernels.cuda import gather
from feedline_server.kernels.cuda.program import Program
from feedline_server.kernels.cuda.steps import add_steps
from feedline_server.kernels.cuda.warps import add_warp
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
