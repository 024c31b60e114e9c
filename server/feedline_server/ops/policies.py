"""RandAugment and TrivialAugmentWide, which choose among the same 14 changes."""

from __future__ import annotations

from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws, below
from feedline_server.kernels import changes
from feedline_server.ops.base import GeometricOp, Objections
from feedline_server.ops.geometric import sampling_of
from feedline_server.transforms import affine
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Schema, of_type
from feedline_server.types.spatial import Rgb

_Message = TypeVar("_Message", pb.RandAugment, pb.TrivialAugmentWide)
# The choices. The first changes nothing, and those after these change colours.
_SHEARS, _SHIFTS, _TURN = np.array([1, 2]), np.array([3, 4]), 5
_COLOURS = np.array(
    [
        *[changes.NOTHING] * (_TURN + 1),
        *(changes.BRIGHTNESS, changes.SATURATION, changes.CONTRAST, changes.SHARPNESS),
        *(changes.POSTERIZE, changes.SOLARIZE, changes.AUTOCONTRAST, changes.EQUALIZE),
    ]
)


class _Strongest(NamedTuple):
    """What the changes do in the last bin of magnitudes."""

    shear: float
    # A shift is this many pixels, and this share of the side.
    pixels: float
    share: float
    degrees: float
    # How far a factor is from 1.
    factor: float
    lost_bits: int


class _Policy(GeometricOp[_Message]):
    """Its shears, shifts and turns move every spatial field. The rest change only the images."""

    is_random = True
    strongest: ClassVar[_Strongest]

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        if not of_type(schema, Rgb):
            raise self.lacks("an image, as RGB uint8 HWC", schema)
        return super().acts_on(schema, objections)

    def _add_change(self, geometry: TransformPlan, uniform: Array, bins: Array) -> None:
        """`uniform` has two numbers for each sample: for its choice, and for the sign."""
        most, sizes, count = self.strongest, geometry.sizes, self.arguments.num_magnitude_bins
        choices, bins = below(uniform[:, :1], len(_COLOURS)), bins[:, None]
        signs = np.where(uniform[:, 1:] < 0.5, -1, 1)

        def either_way(highest: Array | float) -> Array:
            magnitudes: Array = signs * _in_bins(0, highest, bins, count)
            return magnitudes

        shears = np.degrees(np.arctan(either_way(most.shear))) * (choices == _SHEARS)
        shifts = np.trunc(either_way(most.pixels + most.share * sizes)) * (choices == _SHIFTS)
        degrees = -either_way(most.degrees) * (choices == _TURN)
        centres = sizes / 2 * (choices == _TURN)
        maps = affine.maps_of(degrees[:, 0], shears, 1, centres, centres + shifts)
        is_moved = (choices > 0) & (choices <= _TURN)
        geometry.map(is_moved[:, 0], maps, sampling_of(self.arguments))

        colours, amounts = _COLOURS[choices], 1 + either_way(most.factor)
        bits = np.rint(8 - bins.astype(np.float32) / np.float32((count - 1) / most.lost_bits))
        thresholds = np.ceil((255 * _in_bins(1, 0, bins, count)).astype(np.float32))
        amounts = np.where(colours == changes.POSTERIZE, bits, amounts)
        amounts = np.where(colours == changes.SOLARIZE, thresholds, amounts)
        geometry.recolour(colours[:, 0], amounts[:, 0])


class RandAugment(_Policy[pb.RandAugment]):
    strongest = _Strongest(
        shear=0.3, pixels=0, share=150 / 331, degrees=30, factor=0.9, lost_bits=4
    )

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        bins = np.full(len(geometry.sizes), self.arguments.magnitude)
        for number in range(self.arguments.num_ops):
            self._add_change(geometry, draws.at(number).uniform(2), bins)


class TrivialAugmentWide(_Policy[pb.TrivialAugmentWide]):
    strongest = _Strongest(shear=0.99, pixels=32, share=0, degrees=135, factor=0.99, lost_bits=6)

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        uniform = draws.uniform(3)
        bins = below(uniform[:, 2], self.arguments.num_magnitude_bins)
        self._add_change(geometry, uniform[:, :2], bins)


def _in_bins(first: float, last: Array | float, bins: Array, count: int) -> Array:
    """Evenly spaced, and rounded as torch's float32 `linspace` is.

    A shift and a threshold are then cut to whole numbers, where the last bit can make one more.
    """
    end = np.asarray(last, np.float32)
    step = ((end - np.float32(first)) / np.float32(count - 1)).astype(np.float64)
    values = np.where(bins < count // 2, first + step * bins, end - step * (count - 1 - bins))
    return values.astype(np.float32).astype(np.float64)
