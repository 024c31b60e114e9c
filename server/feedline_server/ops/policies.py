"""Ops that choose among shears, shifts, turns and changes of colour: torchvision's and timm's."""

from __future__ import annotations

from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws, below
from feedline_server.kernels import changes
from feedline_server.ops.base import GeometricOp, Objections
from feedline_server.ops.geometric import either_filter, sampling_of
from feedline_server.transforms import affine, filters, noise
from feedline_server.transforms.base import Sampling, fill_of
from feedline_server.transforms.plan import TransformPlan
from feedline_server.types.base import Schema, of_type
from feedline_server.types.spatial import Rgb

_Message = TypeVar("_Message")
_Binned = TypeVar("_Binned", pb.RandAugment, pb.TrivialAugmentWide)
# torchvision's choices. The first changes nothing, and those after these change colours.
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

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        if not of_type(schema, Rgb):
            raise self.lacks("an image, as RGB uint8 HWC", schema)
        return super().acts_on(schema, objections)


class _BinnedPolicy(_Policy[_Binned]):
    strongest: ClassVar[_Strongest]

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


class RandAugment(_BinnedPolicy[pb.RandAugment]):
    strongest = _Strongest(
        shear=0.3, pixels=0, share=150 / 331, degrees=30, factor=0.9, lost_bits=4
    )

    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        bins = np.full(len(geometry.sizes), self.arguments.magnitude)
        for number in range(self.arguments.num_ops):
            self._add_change(geometry, draws.at(number).uniform(2), bins)


class TrivialAugmentWide(_BinnedPolicy[pb.TrivialAugmentWide]):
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


_TIMMS_MAPS = ("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel")
_TIMMS_FILTERS = {
    "nearest": filters.NEAREST,
    "bilinear": filters.BILINEAR,
    "bicubic": filters.BICUBIC,
}
_ENHANCED = {
    "Color": changes.SATURATION,
    "Contrast": changes.CONTRAST,
    "Brightness": changes.BRIGHTNESS,
    "Sharpness": changes.SHARPNESS,
}


class TimmRandAugment(_Policy[pb.TimmRandAugment]):
    def plan(self, geometry: TransformPlan, draws: Draws) -> None:
        op, names = self.arguments, np.array(self.arguments.transforms)
        weights = np.tile(list(op.weights) or np.ones(len(names)), (len(geometry.sizes), 1))
        for number in range(op.num_ops):
            for_choice, for_use, for_magnitude, for_sign, for_filter = draws.at(number).uniform(5).T
            ends = weights.cumsum(axis=1)
            choices = (ends <= for_choice[:, None] * ends[:, -1:]).sum(axis=1)
            if op.weights:  # Then timm takes none twice.
                weights[np.arange(len(choices)), choices] = 0
            chosen = np.where(for_use < op.p, names[choices], "")
            # As shares of the usual greatest magnitude.
            levels = self._magnitudes(for_magnitude).clip(0, op.max_magnitude) / 10
            either_way = np.where(for_sign < 0.5, -levels, levels)
            is_random = op.interpolation == "random"
            kinds = either_filter(for_filter) if is_random else _TIMMS_FILTERS[op.interpolation]
            self._add_map(geometry, chosen, either_way, Sampling(kinds, fill_of(op.fill), True))
            geometry.recolour(*_timms_colours(chosen, levels, either_way))

    def _magnitudes(self, uniform: Array) -> Array:
        mean, deviation = self.arguments.magnitude, self.arguments.magnitude_std
        if np.isinf(deviation):
            return mean * uniform
        normal: Array = noise.normal_values()[below(uniform, noise.NOISE_VALUES)].astype(np.float64)
        return mean + deviation * normal

    def _add_map(
        self, geometry: TransformPlan, chosen: Array, levels: Array, sampling: Sampling
    ) -> None:
        is_each, sizes = chosen[:, None] == _TIMMS_MAPS, geometry.sizes
        amounts = levels[:, None] * is_each
        shifts = self.arguments.translate * amounts[:, 3:] * sizes
        maps = affine.maps_of(30 * amounts[:, 0], 0 * sizes, 1, sizes / 2, sizes / 2 + shifts)
        maps[:, [0, 1], [1, 0]] += 0.3 * amounts[:, 1:3]
        geometry.map(is_each.any(axis=1), maps, sampling)


def _timms_colours(chosen: Array, levels: Array, either_way: Array) -> tuple[Array, Array]:
    """The change that each name stands for, and its amount."""
    bits, threshold = np.floor(4 * levels), np.floor(256 * levels).clip(max=256)
    known: dict[str, tuple[int, Array | int]] = {
        "AutoContrast": (changes.AUTOCONTRAST, 0),
        "Equalize": (changes.EQUALIZE, 0),
        "Invert": (changes.SOLARIZE, 0),
        "Posterize": (changes.POSTERIZE, bits.clip(max=8)),
        "PosterizeIncreasing": (changes.POSTERIZE, (4 - bits).clip(0)),
        "PosterizeOriginal": (changes.POSTERIZE, (4 + bits).clip(max=8)),
        "Solarize": (changes.SOLARIZE, threshold),
        "SolarizeIncreasing": (changes.SOLARIZE, 256 - threshold),
        "SolarizeAdd": (changes.LIFT_DARK, np.floor(110 * levels).clip(max=128)),
        "Desaturate": (changes.SATURATION, (0.5 - 0.5 * levels).clip(0)),
    }
    rising, around_one = 0.1 + 1.8 * levels, (1 + 0.9 * either_way).clip(0.1)
    for name, change in _ENHANCED.items():
        known |= {name: (change, rising), f"{name}Increasing": (change, around_one)}
    kinds, amounts = np.zeros(len(chosen), np.int64), np.zeros(len(chosen))
    for name in known.keys() & chosen.tolist():
        is_own, (change, amount) = chosen == name, known[name]
        kinds[is_own], amounts = change, np.where(is_own, amount, amounts)
    kinds[(kinds == changes.SOLARIZE) & (amounts > 255)] = changes.NOTHING
    return kinds, amounts
