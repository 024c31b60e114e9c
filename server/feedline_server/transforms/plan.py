"""The transforms that the ops have drawn for a batch so far."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline.wire import limits
from feedline_server.system.refusing import Unsuited
from feedline_server.transforms import affine, filters
from feedline_server.transforms.base import (
    Affine,
    CropOrPad,
    Erase,
    Fill,
    Flip,
    Normalization,
    Normalize,
    Origin,
    Recolour,
    Resize,
    Sampling,
    Transform,
)


class Timeline(NamedTuple):
    """When a clip's frames are on show, in seconds from its file's first."""

    # Each frame's time, and then the end. Empty if unknown.
    times: Array
    # Whether its file has a constant rate, so that equal times hold equal numbers of frames.
    is_steady: bool = True
    # The start of its span, if the frame before its first is still on show then.
    held_from: float | None = None

    @property
    def on_show(self) -> Array:
        """As `times`, but with any frame that is held."""
        return self.times if self.held_from is None else np.append(self.held_from, self.times)

    @property
    def seconds(self) -> float:
        return float(self.times[-1] - self.on_show[0]) if len(self.times) else 0.0


class TransformPlan:
    """A batch as the ops see it: the sizes of its first spatial field, but no pixels."""

    def __init__(
        self,
        sizes: Array,
        failures: dict[int, str] | None = None,
        fixed_size: tuple[int, int] | None = None,
    ) -> None:
        # Shape (samples, 2): each sample's width and height after the transforms so far.
        self.sizes = sizes
        # The width and height that all samples have, if the pipeline alone decides that.
        self.fixed_size = fixed_size
        self.failures = {} if failures is None else failures
        self.transforms: list[Transform] = []
        # The op that is being planned, and the samples that it applies to.
        self.origin = Origin("", ())
        self.active = np.ones(len(sizes), bool)
        # By field: gives its boxes after the transforms so far, and how many each sample has.
        self.boxes: dict[str, Callable[[], tuple[Array, Array]]] = {}
        # By field: how many frames each sample's clip has after the transforms so far.
        self.frames: dict[str, Array] = {}
        # By field: when each sample's frames are on show.
        self.timelines: dict[str, list[Timeline]] = {}

    def fork(self) -> TransformPlan:
        """A plan that has the transforms so far, and then goes its own way."""
        fork = TransformPlan(self.sizes, self.failures, self.fixed_size)
        fork.transforms, fork.frames = self.transforms.copy(), self.frames.copy()
        fork.timelines = self.timelines.copy()
        return fork

    def resize(
        self, sizes: Array, kinds: Array | int = filters.BILINEAR, is_by_axis: bool = False
    ) -> None:
        """`kinds` is one filter, or else one that blends for each sample."""
        is_nearest = isinstance(kinds, int) and kinds >= filters.NEAREST
        kinds = np.full(len(self.sizes), kinds, np.int64)
        self.transforms.append(
            Resize(self.origin, *self._take_sizes(sizes), kinds, is_nearest, is_by_axis)
        )

    def crop_or_pad(
        self,
        corners: Array,
        sizes: Array,
        fill: Fill | None = None,
        drops_by_centre: bool = False,
        edge: int | None = None,
    ) -> None:
        corners = corners * self.active[:, None]
        self.transforms.append(
            CropOrPad(self.origin, *self._take_sizes(sizes), corners, fill, drops_by_centre, edge)
        )

    def flip(self, chosen: Array, axis: int) -> None:
        """Mirrors the chosen samples along x (axis 0) or y."""
        mirrored = np.zeros(self.sizes.shape, bool)
        mirrored[:, axis] = chosen & self.active
        self.transforms.append(Flip(self.origin, self.sizes, self.sizes, mirrored))

    def map(
        self,
        chosen: Array,
        maps: Array,
        sampling: Sampling,
        sizes: Array | None = None,
        is_zoom: bool = False,
    ) -> None:
        """Takes affine or projective maps. The samples keep their sizes, unless given `sizes`."""
        chosen = chosen & self.active
        self.fail(
            chosen & (self.sizes.max(axis=1) > limits.SIDE),
            f"at {{width}} by {{height}} it is over the {limits.SIDE} pixels a side that "
            f"{self.origin.op} takes; resize it first",
        )
        is_projective = maps.shape[1] == 3
        maps = np.where(chosen[:, None, None], affine.as_matrices(maps), np.eye(3))
        before, after = (self.sizes, self.sizes) if sizes is None else self._take_sizes(sizes)
        sampled = np.full(len(maps), sampling.filters), sampling.fill, sampling.has_hard_edge
        self.transforms.append(
            Affine(self.origin, before, after, chosen, maps, *sampled, is_projective, is_zoom)
        )

    def erase(
        self,
        corners: Array,
        sizes: Array,
        fill: Fill | None,
        seeds: Array | None = None,
        is_flat: bool = False,
        number: int = 0,
    ) -> None:
        holes = sizes * self.active[:, None]
        self.transforms.append(
            Erase(self.origin, self.sizes, self.sizes, corners, holes, fill, seeds, is_flat, number)
        )

    def recolour(self, changes: Array, amounts: Array, size: tuple[int, int] = (1, 1)) -> None:
        self.transforms.append(Recolour(self.origin, changes * self.active, amounts, size))

    def normalize(self, normalization: Normalization) -> None:
        self.transforms.append(Normalize(self.origin, normalization))

    def fail(self, rows: Array, reason: str) -> None:
        """`reason` may name the sample's present {width} and {height}."""
        fail(self.failures, rows & self.active, self.sizes, reason)

    def _take_sizes(self, sizes: Array) -> tuple[Array, Array]:
        """Takes one size for all the samples, or one for each. Returns those before and after."""
        before, self.sizes = self.sizes, np.where(self.active[:, None], sizes, self.sizes)
        self.fixed_size = (int(sizes[0]), int(sizes[1])) if sizes.ndim == 1 else None
        return before, self.sizes


def fail(failures: dict[int, str], rows: Array, sizes: Array, reason: str) -> None:
    """Records why the ops cannot take these samples, unless they have failed already."""
    for row in np.flatnonzero(rows).tolist():
        width, height = map(str, sizes[row])
        text = reason.replace("{width}", width).replace("{height}", height)
        failures.setdefault(row, Unsuited(text))
