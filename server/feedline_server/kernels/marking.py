"""A CPU backend that keeps the marks of the JPEGs in mosaics, as a seek index would have them.

A mosaic wants the bottom of two of its four images, and each image comes four times in an epoch.
So one walk through a file soon pays for itself.
"""

from __future__ import annotations

from feedline_server.codecs.images import Images
from feedline_server.codecs.jpeg.marks import mark_each
from feedline_server.kernels.backend import Rendering, RunTasks
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.kernels.cuda.kept_marks import KeptMarks

# Past this share of its room, a batch's marks may not fit.
_FULL = 0.99


class _SparedMarks(KeptMarks):
    def has_room(self) -> bool:
        with self._lock:
            if self.bytes >= _FULL * self._capacity:
                self._drop_unwanted()
            return self.bytes < _FULL * self._capacity


class MarkingBackend(CpuBackend):
    def __init__(self, threads: int, marks_bytes: int) -> None:
        super().__init__(threads)
        self.kept_marks = _SparedMarks(marks_bytes)

    def with_kept(self, work: Rendering, run: RunTasks) -> Images:
        """Marks that cannot be kept would cost more than they save, and are not worth a wait."""
        may_walk = self.kept_marks.has_room() and mark_each.is_ready()
        images = work.images.without([])
        self.kept_marks.give_to(images, work, run if may_walk else lambda tasks: None)
        return images
