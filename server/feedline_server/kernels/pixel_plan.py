"""Fuses the moves of one field of RGB images into as few passes over the pixels as it can."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline_server.kernels.colour_op import ColourOp
from feedline_server.kernels.warp import CUBIC, HOLE, HOLE_SIZE, SIZE, Warp
from feedline_server.plan import geometry
from feedline_server.plan.geometry import BLACK, Fill, Move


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

    def fill_for(self, warp: Warp) -> Array:
        """The three values of a pixel outside the warp's window."""
        fill = np.array(warp.fill or BLACK)
        if warp.fill_is_normalized:
            return fill.astype(self.dtype)
        return self.values[np.arange(3), fill.astype(np.int64)]


LEVELS = Finish()


class PixelPlan:
    """What a backend does to each image. `name` is the field's, for messages."""

    def __init__(self, sizes: Array, moves: Sequence[Move] = (), name: str = "image") -> None:
        self.original_sizes = sizes
        self.passes = [Warp(sizes)]
        self.finish = LEVELS
        for move in moves:
            try:
                self._follow(move)
            except SpecError as error:
                raise SpecError(f"{move.origin.op} cannot act on {name!r}: {error}") from None

    def _follow(self, move: Move) -> None:
        match move:
            case geometry.Resize():
                last = self.passes[-1]
                warp = self._pass_for(None, needs_new=last.resized or last.fill is not None)
                warp.resize(move.after)
                warp.table[:, CUBIC] = move.is_cubic
            case geometry.Reframe():
                self._pass_for(move.fill).reframe(move.corners, move.after)
            case geometry.Flip():
                self._pass_for(None).flip(move.mirrored)
            case geometry.Erase():
                warp = self._pass_for(move.fill)
                warp[HOLE][:], warp[HOLE_SIZE][:], warp.erased = move.corners, move.sizes, True
            case geometry.Recolour():
                if self.finish is not LEVELS:
                    raise SpecError("the ops that change colours must come before Normalize")
                if len(self.passes) == 1 or not self.passes[-1].is_new:
                    self._begin_pass()
                self.passes[-2].colour_ops.append(ColourOp(move.changes, move.amounts, move.size))
            case geometry.Normalize():
                self.finish = Finish(*move.normalization)

    def _pass_for(self, fill: Fill | None, needs_new: bool = False) -> Warp:
        """Returns the pass that takes one more move, which may bring a fill."""
        warp, normalized = self.passes[-1], self.finish is not LEVELS
        if fill and not normalized and not all(0 <= level <= 255 for level in fill):
            raise SpecError(f"before Normalize, a fill must be from 0 to 255, not {fill}")
        other_fill = (
            fill and warp.fill and (warp.fill, warp.fill_is_normalized) != (fill, normalized)
        )
        if needs_new or other_fill or warp.erased:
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
        return warp

    def _begin_pass(self) -> None:
        self.passes.append(Warp(self.passes[-1][SIZE]))
