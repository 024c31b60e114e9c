"""Some of a batch's images, which a queue makes with one copy in and a few launches."""

from __future__ import annotations

import contextlib
import itertools
import time
from typing import TYPE_CHECKING

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.decode import decode_stored, scratch_bytes
from feedline_server.codecs.images import FORM, LENGTH, PIXELS, Images
from feedline_server.codecs.jpeg import frame
from feedline_server.codecs.jpeg.opening import room_for
from feedline_server.codecs.libraries import BadImageError
from feedline_server.codecs.orientation import stored_regions
from feedline_server.kernels.backend import Rendering, RunTasks, in_decoding_tasks, in_tasks
from feedline_server.kernels.cuda import gather
from feedline_server.kernels.cuda.program import Program
from feedline_server.kernels.cuda.steps import add_steps
from feedline_server.kernels.cuda.warps import add_warp
from feedline_server.kernels.pixel_plan import LEVELS, PixelPlan
from feedline_server.kernels.warp import SIZE

if TYPE_CHECKING:
    from feedline_server.kernels.cuda.device import CudaQueue

_GATHERED_PER_TASK = 64
_DECODED_PER_TASK = 4


class Part:
    """Making one only plans it, so a part that is too large costs little."""

    def __init__(self, work: Rendering, images: Images, rows: Array) -> None:
        """`rows` ascend."""
        self._work, self._rows, self.program = work, rows, Program()
        self._images = Images(images.table[rows], images.owners.copy())
        self._stored = stored_regions(self._images, regions := work.plans[0].regions[rows])
        jpegs, inputs = gather.measure(self._images.table, self._stored)
        is_coded, sizes = jpegs[:, gather.RUNS] > 0, 3 * self._stored[:, 2] * self._stored[:, 3]
        # Places in the part: of the JPEGs that the GPU decodes, and of the images sent as pixels.
        self._coded, self._plain = np.flatnonzero(is_coded), np.flatnonzero(~is_coded)
        self._rgb = np.empty(len(rows), np.int64)
        self._rgb[self._coded] = self.program.scratch(sizes[self._coded])
        self._rgb[self._plain] = self.program.sent(sizes[self._plain])
        self._jpegs = jpegs[self._coded]
        self._jpegs_at = self._add_decoding()
        inputs[:, 0] += self._rgb
        inputs = np.hstack([regions, inputs])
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

    def decode_on_cpu(self, run: RunTasks) -> None:
        """What the GPU cannot. A bad image stays as it is, and `render` hands it back."""

        def decode(places: Array) -> None:
            began = time.perf_counter()
            for place in places.tolist():
                with contextlib.suppress(BadImageError):
                    pixels = decode_stored(self._images, place, self._stored[place])
                    self._images.put_region(place, pixels.copy(), *self._stored[place, :2])
            self._work.count_time(time.perf_counter() - began, 0)

        places = self._undecoded()
        sizes = scratch_bytes(self._images.table[places], self._stored[places])
        run(in_decoding_tasks(decode, places, sizes, _DECODED_PER_TASK))

    def render(self, queue: CudaQueue, run: RunTasks) -> tuple[Array, int]:
        """Gives the rows that it could not make, and how many JPEGs the GPU decoded."""
        program, work = self.program, self._work
        staging, memory = queue.reserve(program.sent_bytes, program.scratch_bytes)
        self._gather(staging, run)
        program.stage(staging)
        began, table = time.perf_counter(), staging[self._jpegs_at :][: self._jpegs.nbytes]
        with queue.until_done():
            queue.upload(memory, staging)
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
        unmade = self._rows[np.concatenate([self._coded[is_faulty], self._undecoded()])]
        for row, output in itertools.product(unmade.tolist(), work.outputs):
            output.bytes_of(row)[:] = 0
        return unmade, int((~is_faulty).sum())

    def _undecoded(self) -> Array:
        places: Array = self._plain[self._images.table[self._plain, FORM] != PIXELS]
        return places

    def _add_decoding(self) -> int:
        program, jpegs, column = self.program, self._jpegs, self._jpegs.T
        runs, box, region = column[gather.RUNS], column[gather.BOX :], column[gather.REGION :]
        sent = gather.CODES_BYTES + gather.RUN_BYTES * runs + 4 * column[gather.WORDS]
        blocks = column[frame.LUMA_BLOCKS] + 2 * column[frame.CHROMA_BLOCKS]
        column[gather.SENT], column[gather.RGB] = program.sent(sent), self._rgb[self._coded]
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
            began, images = time.perf_counter(), self._images.table[self._coded[numbers]]
            own = self._jpegs[numbers[0] : numbers[-1] + 1]
            gather.gather_jpegs(images, own, staging, *room_for(images[:, LENGTH].max()))
            self._work.count_time(time.perf_counter() - began, 0)

        def pixels(places: Array) -> None:
            images = self._images.table[places]
            gather.gather_pixels(images, self._stored[places], self._rgb[places], staging)

        tasks = in_tasks(jpegs, np.arange(len(self._coded)), _GATHERED_PER_TASK)
        run(tasks + in_tasks(pixels, self._plain, _GATHERED_PER_TASK))


def _walks_over(regions: Array, pixels: Array) -> Array:
    """The inputs of a pass, where each region lies upright and with no gaps at its offset."""
    return np.column_stack([regions, pixels, np.full(len(pixels), 3), 3 * regions[:, 2]])
