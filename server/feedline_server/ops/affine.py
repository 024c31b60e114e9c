"""Ops that turn and shear."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws
from feedline_server.ops.base import GeometricOp
from feedline_server.transforms import affine
from feedline_server.transforms.base import Fill, fill_of
from feedline_server.transforms.plan import TransformPlan

# A side that reaches less than this into a pixel does not take it in.
_SLIVER = 1e-4


class RandomRotation(GeometricOp[pb.RandomRotation]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op, sizes = self.arguments, geometry.sizes
        degrees = -_between(op.degrees, draws.uniform(1)[:, 0])
        centres = targets = _centres(() if op.expand else op.center, sizes)
        if op.expand:
            sizes = _holding(sizes, degrees)
            targets = sizes / 2
        maps = affine.maps_of(degrees, np.zeros(sizes.shape), 1, centres, targets)
        geometry.map(geometry.active, maps, *sampling_of(op), sizes if op.expand else None)


class RandomAffine(GeometricOp[pb.RandomAffine]):
    is_random = True

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op, sizes, uniform = self.arguments, geometry.sizes, draws.uniform(6)
        degrees, scales = (
            _between(op.degrees, uniform[:, 0]),
            _between(op.scale or [1], uniform[:, 1]),
        )
        shears = [_between(op.shear[2 * n :][:2] or [0], uniform[:, 2 + n]) for n in range(2)]
        shifts = np.rint((2 * uniform[:, 4:] - 1) * (list(op.translate) or 0) * sizes)
        centres = _centres(op.center, sizes)
        maps = affine.maps_of(degrees, np.column_stack(shears), scales, centres, centres + shifts)
        geometry.map(geometry.active, maps, *sampling_of(op))


def sampling_of(
    op: pb.RandomRotation | pb.RandomAffine | pb.RandAugment | pb.TrivialAugmentWide,
) -> tuple[bool, Fill | None]:
    return op.interpolation == "bilinear", fill_of(op.fill) if op.fill else None


def _between(bounds: Sequence[float], uniform: Array) -> Array:
    return bounds[0] + uniform * (bounds[-1] - bounds[0])


def _centres(stated: Sequence[float], sizes: Array) -> Array:
    return np.broadcast_to(list(stated) or sizes / 2, sizes.shape)


def _holding(sizes: Array, degrees: Array) -> Array:
    """The sizes that hold the turned images. Each side grows or shrinks alike at both its ends."""
    angles = np.radians(degrees)[:, None]
    spans = np.abs(np.cos(angles)) * sizes + np.abs(np.sin(angles)) * sizes[:, ::-1]
    holding = sizes + 2 * np.ceil((spans - sizes) / 2 - _SLIVER).astype(np.int64)
    return np.where(degrees[:, None] % 180 == 90, sizes[:, ::-1], holding.clip(1))
