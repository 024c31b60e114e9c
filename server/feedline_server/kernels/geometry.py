"""A batch as the ops see it: sizes and the passes to come, but no pixels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.wire import limits
from feedline_server.kernels.boxes import Boxes
from feedline_server.kernels.colour_op import ColourOp
from feedline_server.kernels.nearest import Step
from feedline_server.kernels.warp import CUBIC, HOLE, HOLE_SIZE, SIZE, Fill, Warp

BLACK: Fill = (0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Finish:
    """How levels become the delivered values."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] = (1.0,)
    dtype: np.dtype[Any] = np.dtype(np.uint8)  # noqa: RUF009
    planar: bool = False

    @cached_property
    def moments(self) -> Array:
        """Each channel's mean, and below them its deviation. No rows unless it normalizes."""
        rows = () if self.mean is None else (self.mean, self.std)
        return np.array([np.broadcast_to(row, 3) for row in rows], np.float32).reshape(-1, 3)

    @cached_property
    def values(self) -> Array:
        """Shape `(3, 256)`: each channel's value for each level. Every backend gives these."""
        levels: Array = np.tile(np.arange(256, dtype=np.float32), (3, 1))
        if self.mean is not None:
            mean, std = self.moments[:, :, None]
            levels = (levels / np.float32(255) - mean) / std
        return levels.astype(self.dtype)

    def fill_of(self, warp: Warp) -> Array:
        """The three values of a pixel outside the warp's window."""
        fill = np.array(warp.fill or BLACK)
        if warp.fill_is_normalized:
            return fill.astype(self.dtype)
        return self.values[np.arange(3), fill.astype(np.int64)]

    def shapes(self, sizes: Array) -> Array:
        """The array shape for each width and height."""
        return np.insert(sizes[:, ::-1], 0 if self.planar else 2, 3, axis=1)


LEVELS = Finish()


class GeometryPlan:
    def __init__(self, sizes: Array, boxes: Boxes | None = None) -> None:
        self.original_sizes = sizes
        self.passes = [Warp(sizes)]
        # The same geometry for boxes, and for masks.
        self.boxes = boxes
        self.steps: list[Step] = []
        self.finish = LEVELS
        # The images that the present op applies to.
        self.active = np.ones(len(sizes), bool)
        # The width and height that all images have, if the pipeline alone decides that.
        self.fixed_size: tuple[int, int] | None = None
        self.failures: dict[int, str] = {}

    @property
    def sizes(self) -> Array:
        """Shape `(samples, 2)`: each image's width and height so far."""
        return self.passes[-1][SIZE].copy()

    def resize(self, sizes: Array, cubic: bool = False) -> None:
        self._make_way(self.passes[-1].resized or self.passes[-1].fill is not None)
        warp, wanted = self.passes[-1], sizes
        sizes = np.where(self.active[:, None], sizes, self.sizes)
        if self.boxes is not None:
            self.boxes.scale(sizes / self.sizes)
        warp.resize(sizes)
        warp.table[:, CUBIC] = cubic
        self.steps.append(Step(sizes))
        self._note_size(wanted)

    def reframe(self, corners: Array, sizes: Array, fill: Fill | None = None) -> None:
        """Crops or pads. With no `fill`, the rectangles must lie inside the images."""
        self._make_way(False, fill)
        active, wanted = self.active[:, None], sizes
        corners, sizes = corners * active, np.where(active, sizes, self.sizes)
        self.passes[-1].reframe(corners, sizes)
        self.steps.append(Step(sizes, corners))
        if self.boxes is not None:
            self.boxes.reframe(corners, sizes)
        self._note_size(wanted)

    def flip(self, chosen: Array) -> None:
        self._make_way(False)
        chosen = chosen & self.active
        self.passes[-1].flip(chosen)
        self.steps.append(Step(self.sizes, flipped=chosen))
        if self.boxes is not None:
            self.boxes.flip(chosen, self.sizes[:, 0])

    def erase(self, corners: Array, sizes: Array, fill: Fill) -> None:
        self._make_way(False, fill)
        warp = self.passes[-1]
        warp[HOLE][:], warp[HOLE_SIZE][:], warp.erased = corners, sizes * self.active[:, None], True

    def recolour(self, colour_op: ColourOp) -> None:
        if self.finish is not LEVELS:
            raise SpecError("the ops that change colours must come before Normalize")
        if len(self.passes) == 1 or not self.passes[-1].is_new:
            self._begin_pass()
        self.passes[-2].colour_ops.append(colour_op._replace(kinds=colour_op.kinds * self.active))

    def fail(self, rows: Array, reason: str) -> None:
        """`reason` may name the image's present {width} and {height}."""
        for row in np.flatnonzero(rows & self.active).tolist():
            width, height = self.sizes[row]
            self.failures.setdefault(row, reason.format(width=width, height=height))

    def _make_way(self, needs_new_pass: bool, fill: Fill | None = None) -> None:
        """Readies the last pass for one more op, which may bring a fill."""
        warp, normalized = self.passes[-1], self.finish is not LEVELS
        if fill and not normalized and not all(0 <= level <= 255 for level in fill):
            raise SpecError(f"before Normalize, a fill must be from 0 to 255, not {fill}")
        other_fill = (
            fill and warp.fill and (warp.fill, warp.fill_is_normalized) != (fill, normalized)
        )
        if needs_new_pass or other_fill or warp.erased:
            if warp.fill_is_normalized:
                raise SpecError(
                    "after Normalize, no op can follow RandomErasing, and no resize or other fill "
                    "can follow padding; move Normalize later"
                )
            self._begin_pass()
        warp = self.passes[-1]
        warp.is_new = False
        if fill:
            warp.fill, warp.fill_is_normalized = fill, normalized

    def check_sizes(self) -> None:
        """Fails the images that the present pass would make too large to hold."""
        active, self.active = self.active, np.ones_like(self.active)
        self.fail(
            self.sizes.prod(axis=1, dtype=np.float64) > limits.PIXELS,
            f"the ops make it {{width}} by {{height}}, over the limit of {limits.PIXELS} pixels",
        )
        self.active = active

    def _begin_pass(self) -> None:
        self.check_sizes()
        self.passes.append(Warp(self.sizes))

    def _note_size(self, sizes: Array) -> None:
        self.fixed_size = (int(sizes[0]), int(sizes[1])) if sizes.ndim == 1 else None
