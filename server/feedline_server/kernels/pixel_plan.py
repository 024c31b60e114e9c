"""Fuses the transforms of one field of RGB images into as few passes over the pixels as it can."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline_server.kernels.step import MADE_SIZE, Step, join_tables
from feedline_server.kernels.warp import SIZE, Warp
from feedline_server.transforms import affine, noise
from feedline_server.transforms.base import (
    BLACK,
    Affine,
    CropOrPad,
    Erase,
    Fill,
    Flip,
    Normalize,
    PickFrames,
    Recolour,
    Resize,
    Transform,
    unhandled,
)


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

    def noise_for(self, warp: Warp) -> Array:
        """Each channel's values of noise: normal after Normalize, and otherwise any level alike."""
        if warp.noise_is_normalized:
            return np.tile(noise.normal_values().astype(self.dtype), (3, 1))
        return self._noise_of_levels

    @cached_property
    def _noise_of_levels(self) -> Array:
        return self.values.repeat(noise.NOISE_VALUES // 256, axis=1)


LEVELS = Finish()


class PixelPlan:
    """What a backend does to each image. Each pass makes only what the later ones need.

    `name` is the field's, for messages. With `views`, it makes only what those plans need.
    """

    def __init__(
        self,
        sizes: Array,
        transforms: Sequence[Transform] = (),
        name: str = "image",
        views: Sequence[PixelPlan] = (),
    ) -> None:
        self.passes = [Warp(sizes)]
        self.finish = LEVELS
        # The sizes that the images have before the last, whatever part of that is made.
        self.sizes_between: list[Array] = []
        for transform in transforms:
            try:
                self._follow(transform)
            except SpecError as error:
                raise SpecError(f"{transform.origin.op} cannot act on {name!r}: {error}") from None
        low, high = np.zeros_like(sizes), self.passes[-1][SIZE]
        if views:
            regions = np.stack([view.regions for view in views])
            low, high = regions[..., :2].min(0), (regions[..., :2] + regions[..., 2:]).max(0)
            low, high = self.passes[-1].narrow(low, high)
        # The part of each output that is made.
        self.made = _region(low, high)
        for later, earlier in itertools.pairwise(reversed(self.passes)):
            later.regions = _region(*_narrow(earlier, *later.needed()))
        # The part of each upright image that has to be decoded.
        self.regions: Array = _region(*self.passes[0].needed())
        self.passes[0].regions = self.regions

    @property
    def is_looked_up(self) -> bool:
        """Whether it normalizes, and each value that it gives is then that of some level."""
        last = self.passes[-1]
        has_others = last.fill_is_normalized or last.noise_is_normalized
        return self.finish.mean is not None and not has_others

    @property
    def largest_between(self) -> Array:
        """For each image, the most pixels that it has between two passes."""
        sizes = [each[SIZE] for each in self.passes[:-1]]
        sizes += [step.table[:, MADE_SIZE:][:, :2] for each in self.passes for step in each.steps]
        areas = np.array(sizes, np.int64).reshape(len(sizes), len(self.regions), 2).prod(axis=2)
        largest: Array = areas.max(axis=0, initial=0)
        return largest

    def _follow(self, transform: Transform) -> None:
        match transform:
            case Resize():
                if transform.is_by_axis:
                    sizes = np.column_stack([transform.after[:, 0], transform.before[:, 1]])
                    self._pass_to_resize(None, True).resize(sizes, transform.filters)
                warp = self._pass_to_resize(None, not transform.is_nearest)
                warp.resize(transform.after, transform.filters)
            case CropOrPad(edge=int(edge)):
                warp = self._pass_to_resize(None, False)
                warp.continue_edges(transform.corners, transform.after, edge)
            case CropOrPad():
                self._pass_for(transform.fill).crop_or_pad(transform.corners, transform.after)
            case Flip():
                self._pass_for(None).flip(transform.mirrored)
            case Erase():
                warp = self.passes[-1] if transform.number else self._pass_for(transform.fill)
                warp.erase(transform)
                if transform.seeds is not None:
                    warp.noise_is_normalized = self.finish is not LEVELS
            case Affine(is_zoom=True):
                self._need_levels()
                lookups = affine.lookups_of(transform.maps)
                warp = self._pass_to_resize(transform.fill or BLACK, False)
                warp.zoom(transform.after, lookups[:, :, 2], lookups[:, [0, 1], [0, 1]])
            case Recolour() | Affine():
                self._add_step(transform)
            case Normalize():
                self.finish = Finish(*transform.normalization)
            case PickFrames():
                pass  # The backend is given only the frames that were picked.
            case _:
                unhandled(transform)

    def _need_levels(self) -> None:
        if self.finish is not LEVELS:
            raise SpecError("the ops that change colours, turn or shear must come before Normalize")

    def _add_step(self, transform: Recolour | Affine) -> None:
        self._need_levels()
        if len(self.passes) == 1 or not self.passes[-1].is_new:
            self._begin_pass()
        self.passes[-2].steps.append(Step(transform, self.passes[-1][SIZE].copy()))
        if isinstance(transform, Affine):
            _check_levels(transform.fill)
            self.passes[-1] = Warp(transform.after)
            self.sizes_between.append(transform.after)

    def _pass_to_resize(self, fill: Fill | None, is_symmetric: bool) -> Warp:
        """A pass flips last, which only a symmetric filter may take for an earlier flip."""
        last = self.passes[-1]
        is_taken = last.resized or last.fill is not None or (last.flipped and not is_symmetric)
        return self._pass_for(fill, needs_new=is_taken)

    def _pass_for(self, fill: Fill | None, needs_new: bool = False) -> Warp:
        """Returns the pass that takes one more transform, which may bring a fill."""
        warp, normalized = self.passes[-1], self.finish is not LEVELS
        if not normalized:
            _check_levels(fill)
        other_fill = (
            fill and warp.fill and (warp.fill, warp.fill_is_normalized) != (fill, normalized)
        )
        if needs_new or other_fill or warp.erased:
            if warp.fill_is_normalized or warp.noise_is_normalized:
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
        self.sizes_between.append(sizes := self.passes[-1][SIZE].copy())
        self.passes.append(Warp(sizes))


def _check_levels(fill: Fill | None) -> None:
    if fill and not all(0 <= level <= 255 for level in fill):
        raise SpecError(f"before Normalize, a fill must be from 0 to 255, not {fill}")


def _narrow(warp: Warp, low: Array, high: Array) -> tuple[Array, Array]:
    """Has a pass and its steps make at least this rectangle. Gives the corners of their output."""
    wanted = [(low, high)]
    for step in reversed(warp.steps):
        wanted.append(step.narrow(*wanted[-1]))
    made = warp.narrow(*wanted.pop())
    for step in warp.steps:
        made = step.place(*made, wanted.pop())
    join_tables(warp.steps)
    return made


def _region(low: Array, high: Array) -> Array:
    return np.ascontiguousarray(np.hstack([low, high - low]))
