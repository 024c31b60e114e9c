"""What the ops decide for a batch, as a list of moves. Each kind of field then follows them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array
from feedline.wire import limits
from feedline_server.schema import Normalization
from feedline_server.system.refusing import Unsuited

Fill = tuple[float, float, float]
BLACK: Fill = (0.0, 0.0, 0.0)


def fill_of(levels: Sequence[float]) -> Fill:
    return levels[0], levels[len(levels) // 2], levels[-1]


class Origin(NamedTuple):
    """The op that made a move, and the fields that it acts on."""

    op: str
    fields: tuple[str, ...]
    # Whether any of those is an image.
    has_images: bool = False


@dataclass
class Move:
    origin: Origin

    def of_rows(self, rows: Array) -> Move:
        """The same move for a batch of these samples. Each of its arrays has a row for each."""
        arrays: Any = {name: a[rows] for name, a in vars(self).items() if isinstance(a, np.ndarray)}
        return replace(self, **arrays)


@dataclass
class PickFrames(Move):
    count: int
    stride: int
    firsts: Array

    def among(self, row: int, frames: int) -> Array:
        """Which it takes of this many. The last stands for any that lie past it."""
        numbers: Array = self.firsts[row] + self.stride * np.arange(self.count)
        return numbers.clip(max=frames - 1)


@dataclass
class SpatialMove(Move):
    """A move that depends on where pixels are. Its arrays hold an x and a y for each sample."""

    before: Array
    after: Array

    def scaled(self, multiples: Array) -> SpatialMove:
        """The same move, for a field whose sides are these multiples of the first field's."""
        return replace(self, before=self.before * multiples, after=self.after * multiples)


@dataclass
class Resize(SpatialMove):
    is_cubic: bool


@dataclass
class Reframe(SpatialMove):
    """Crops or pads. With no `fill`, the new frame lies inside the old one."""

    corners: Array
    fill: Fill | None
    # Whether a box is dropped when its centre is outside, and not only when all of it is.
    drops_by_centre: bool

    def scaled(self, multiples: Array) -> SpatialMove:
        return SpatialMove.scaled(replace(self, corners=self.corners * multiples), multiples)


@dataclass
class Flip(SpatialMove):
    # Whether each sample is mirrored along x, and along y.
    mirrored: Array


@dataclass
class Erase(SpatialMove):
    corners: Array
    sizes: Array
    fill: Fill | None
    # In place of a fill, the seed of each sample's noise. None of them is 0.
    seeds: Array | None

    def scaled(self, multiples: Array) -> SpatialMove:
        holes = replace(self, corners=self.corners * multiples, sizes=self.sizes * multiples)
        return SpatialMove.scaled(holes, multiples)


@dataclass
class Affine(SpatialMove):
    """Turns, shears, scales and shifts the `chosen` samples. The others' maps change nothing."""

    chosen: Array
    # As in plan/affine.py, from the places before to those after.
    maps: Array
    is_bilinear: bool
    # None is black, which an image's edge fades into more slowly than into a stated fill.
    fill: Fill | None

    def scaled(self, multiples: Array) -> SpatialMove:
        maps = self.maps * multiples[:, :, None]
        maps[:, :, :2] /= multiples[:, None]
        return SpatialMove.scaled(replace(self, maps=maps), multiples)


@dataclass
class Recolour(Move):
    # For each sample: one of the changes in kernels/changes.py, and how much of it.
    changes: Array
    amounts: Array
    # The width and height of a blur.
    size: tuple[int, int]


@dataclass
class Normalize(Move):
    normalization: Normalization


class GeometryPlan:
    """A batch as the ops see it: the sizes of its first spatial field, but no pixels."""

    def __init__(
        self,
        sizes: Array,
        failures: dict[int, str] | None = None,
        fixed_size: tuple[int, int] | None = None,
    ) -> None:
        # Shape (samples, 2): each sample's width and height after the moves so far.
        self.sizes = sizes
        # The width and height that all samples have, if the pipeline alone decides that.
        self.fixed_size = fixed_size
        self.failures = {} if failures is None else failures
        self.moves: list[Move] = []
        # The op that is being planned, and the samples that it applies to.
        self.origin = Origin("", ())
        self.active = np.ones(len(sizes), bool)
        # By field: gives its boxes after the moves so far, and how many each sample has.
        self.boxes: dict[str, Callable[[], tuple[Array, Array]]] = {}
        # By field: how many frames each sample's clip has after the moves so far.
        self.frames: dict[str, Array] = {}

    def fork(self) -> GeometryPlan:
        """A plan that has the moves so far, and then goes its own way."""
        fork = GeometryPlan(self.sizes, self.failures, self.fixed_size)
        fork.moves, fork.frames = self.moves.copy(), self.frames.copy()
        return fork

    def resize(self, sizes: Array, is_cubic: bool = False) -> None:
        self.moves.append(Resize(self.origin, *self._take_sizes(sizes), is_cubic))

    def reframe(
        self, corners: Array, sizes: Array, fill: Fill | None = None, drops_by_centre: bool = False
    ) -> None:
        corners = corners * self.active[:, None]
        self.moves.append(
            Reframe(self.origin, *self._take_sizes(sizes), corners, fill, drops_by_centre)
        )

    def flip(self, chosen: Array, axis: int) -> None:
        """Mirrors the chosen samples along x (axis 0) or y."""
        mirrored = np.zeros(self.sizes.shape, bool)
        mirrored[:, axis] = chosen & self.active
        self.moves.append(Flip(self.origin, self.sizes, self.sizes, mirrored))

    def map(
        self,
        chosen: Array,
        maps: Array,
        is_bilinear: bool,
        fill: Fill | None,
        sizes: Array | None = None,
    ) -> None:
        """The samples keep their sizes, unless they are given `sizes`."""
        chosen = chosen & self.active
        self.fail(
            chosen & (self.sizes.max(axis=1) > limits.SIDE),
            f"at {{width}} by {{height}} it is over the {limits.SIDE} pixels a side that "
            f"{self.origin.op} takes; resize it first",
        )
        maps = np.where(chosen[:, None, None], maps, np.eye(2, 3))
        before, after = (self.sizes, self.sizes) if sizes is None else self._take_sizes(sizes)
        self.moves.append(Affine(self.origin, before, after, chosen, maps, is_bilinear, fill))

    def erase(
        self, corners: Array, sizes: Array, fill: Fill | None, seeds: Array | None = None
    ) -> None:
        holes = sizes * self.active[:, None]
        self.moves.append(Erase(self.origin, self.sizes, self.sizes, corners, holes, fill, seeds))

    def recolour(self, changes: Array, amounts: Array, size: tuple[int, int] = (1, 1)) -> None:
        self.moves.append(Recolour(self.origin, changes * self.active, amounts, size))

    def normalize(self, normalization: Normalization) -> None:
        self.moves.append(Normalize(self.origin, normalization))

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
