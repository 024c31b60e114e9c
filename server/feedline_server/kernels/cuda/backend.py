"""Batches on a GPU. Its bytes are the CPU backend's, so that makes whatever it cannot."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from queue import LifoQueue

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.images import BASELINE, FORM
from feedline_server.kernels.backend import Rendering, RunTasks
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.kernels.cuda.device import CudaQueue, DeviceFailedError
from feedline_server.kernels.cuda.kept_marks import KeptMarks
from feedline_server.kernels.cuda.part import Part
from feedline_server.kernels.cuda.program import MOST_IMAGES
from feedline_server.kernels.cuda.steps import lacks_a_kernel
from feedline_server.kernels.cuda.warps import shrinks_too_far
from feedline_server.kernels.cuda.watchdog import end_process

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
