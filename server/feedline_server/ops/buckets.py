"""The op that brings images to a few shapes."""

from __future__ import annotations

import numpy as np

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws, below
from feedline_server.ops.base import GeometricOp, Objections
from feedline_server.ops.geometric import resize
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Schema


class ResizeToBucket(GeometricOp[pb.ResizeToBucket]):
    """Checkpoints depend on each size's bucket, so choosing it takes no inexact logarithm."""

    is_random = True

    def __init__(
        self, arguments: pb.ResizeToBucket, schema: Schema, objections: Objections
    ) -> None:
        super().__init__(arguments, schema, objections)
        self.is_random = "random" in (arguments.crop, arguments.interpolation)  # type: ignore[misc]
        sizes = np.unique(np.reshape(list(arguments.sizes), (-1, 2))[:, ::-1], axis=0)
        # Each bucket's width and height: the narrowest first, and of those the smallest.
        self.sizes: Array = sizes[np.argsort(_ratios(sizes), kind="stable")]
        self._ratios, self._firsts, self._counts = np.unique(
            _ratios(self.sizes), return_index=True, return_counts=True
        )

    def buckets_of(self, sizes: Array) -> Array:
        """The number of each width and height's bucket."""
        shapes = _nearest(self._ratios, _ratios(sizes))
        buckets: Array = self._firsts[shapes]
        for shape in np.flatnonzero(self._counts > 1).tolist():
            rows, first = shapes == shape, self._firsts[shape]
            areas = self.sizes[first : first + self._counts[shape]].prod(axis=1, dtype=np.float64)
            buckets[rows] += _nearest(areas, sizes[rows].prod(axis=1, dtype=np.float64))
        return buckets

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        sizes = geometry.sizes
        buckets = self.sizes[self.buckets_of(sizes)]
        # One side fits. The other is rounded down, as in torchvision's Resize of a short side.
        covering = np.maximum(buckets, sizes * buckets[:, ::-1] // sizes[:, ::-1].clip(1))
        spare = covering - buckets
        is_centred = self.arguments.crop == "center"
        corners = np.rint(spare / 2) if is_centred else below(draws.uniform(2), spare + 1)
        resize(geometry, covering, self.arguments.interpolation, draws)
        geometry.crop_or_pad(corners.astype(np.int64), buckets)


def _ratios(sizes: Array) -> Array:
    ratios: Array = sizes[:, 0] / sizes[:, 1].clip(1)
    return ratios


def _nearest(choices: Array, values: Array) -> Array:
    """Among ascending choices, the one that differs from each value by the least factor."""
    return np.searchsorted(choices[:-1] * choices[1:], values * values)
