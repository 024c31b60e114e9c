"""Ops that turn and shear, and the policies that choose among those and changes of colour."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.ops._base import Floats, Ints, Op
from feedline.spec.arguments import check_fill, check_interval, check_numbers, check_size
from feedline.spec.builder import several
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_choice, check_range

__all__ = [
    "RandAugment",
    "RandomAffine",
    "RandomPerspective",
    "RandomRotation",
    "TimmRandAugment",
    "TrivialAugmentWide",
]

# timm's names for what TimmRandAugment can do. The first have a form that ends in "Increasing".
_GRADED = ("Posterize", "Solarize", "Color", "Contrast", "Brightness", "Sharpness")
_INCREASING = tuple(f"{name}Increasing" for name in _GRADED)
_USUAL = (
    *("AutoContrast", "Equalize", "Invert", "SolarizeAdd"),
    *("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"),
)
_TIMMS = (*_USUAL, *_GRADED, *_INCREASING, "PosterizeOriginal", "Desaturate")


class RandomRotation(Op):
    """Turns the image by a random angle.

    For an image, it must come before `Normalize`. A box becomes the upright box around its turned
    corners.

    Examples:
        >>> ops = [fl.ops.RandomRotation(15, interpolation="bilinear")]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        degrees: The least and the greatest angle, anticlockwise. One number means up to that much
            either way.
        interpolation: `"nearest"`, `"bilinear"`, `"pillow-bilinear"` or `"bicubic"`. None is
            antialiased. The last two have Pillow's sharp edge.
        expand: Makes the result large enough to hold the whole turned image. The images are then
            ragged, and `center` has no effect.
        center: The x and y to turn about, in pixels. The default is the image's middle.
        fill: The colour of what lies outside the image: one level from 0 to 255, or three for RGB.
    """

    def __init__(
        self,
        degrees: Floats,
        interpolation: str = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Floats | None = 0,
    ) -> None:
        super().__init__(
            degrees=_either_way(degrees),
            interpolation=interpolation,
            expand=expand,
            center=_listed(center),
            fill=_listed(fill) or [],
        )

    @staticmethod
    def _check(op: pb.RandomRotation) -> None:
        _check_turn(op)


class RandomAffine(Op):
    """Shears, turns, scales and then shifts the image, each by a random amount.

    For an image, it must come before `Normalize`. A box becomes the upright box around its moved
    corners. With `size` and `perspective`, it is the warp of YOLO's recipe.

    Examples:
        >>> ops = [fl.ops.RandomAffine(10, translate=(0.1, 0.1), scale=(0.8, 1.2), shear=5)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)
        >>> yolo = fl.ops.RandomAffine(0, (0.1, 0.1), (0.5, 1.5), None, "bilinear", 114, size=640)

    Args:
        degrees: The least and the greatest angle, clockwise. One number means up to that much
            either way.
        translate: The greatest shift either way along x and along y, as shares of the result's
            width and height.
        scale: The least and the greatest scale, from 0.01 to 100.
        shear: Angles in degrees, from -89 to 89. One number means up to that much either way along
            x. Two are the least and the greatest along x. Four add the same along y.
        interpolation: `"nearest"`, `"bilinear"`, `"pillow-bilinear"` or `"bicubic"`. None is
            antialiased. The last two have Pillow's sharp edge.
        fill: The colour of what lies outside the image: one level from 0 to 255, or three for RGB.
        center: The x and y to shear, turn and scale about, in pixels. The default is the image's
            middle.
        size: The result's height and width, or one number for a square. `center` goes to its
            middle before the shift, and nothing is resized to fit. The default is the image's own.
        perspective: Tilts the image first. A point at `x, y` from `center` goes to that over
            `1 + a * x + b * y`, with `a` and `b` up to this much either way. YOLO uses 0 to 0.001.
    """

    def __init__(
        self,
        degrees: Floats,
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: Floats | None = None,
        interpolation: str = "nearest",
        fill: Floats | None = 0,
        center: Sequence[float] | None = None,
        *,
        size: Ints | None = None,
        perspective: float = 0,
    ) -> None:
        super().__init__(
            degrees=_either_way(degrees),
            translate=_listed(translate),
            scale=_listed(scale),
            shear=None if shear is None else _either_way(shear),
            interpolation=interpolation,
            fill=_listed(fill) or [],
            center=_listed(center),
            size=_listed(size),
            **{"perspective": perspective} if perspective != 0 else {},
        )

    @staticmethod
    def _check(op: pb.RandomAffine) -> None:
        _check_turn(op)
        check_numbers("translate", op.translate or [0, 0], (2,), 0, 1)
        check_interval("scale", op.scale or [1, 1], 0.01, 100)
        check_numbers("shear", op.shear or [0, 0], (2, 4), -89, 89)
        for first in range(0, len(op.shear), 2):
            check_interval("shear", op.shear[first : first + 2], -89, 89)
        check_size(op.size or [1])
        check_range("perspective", op.perspective, 0, 0.01)


class RandomPerspective(Op):
    """Moves each corner of the image inwards by a random amount, as if it were seen aslant.

    The image keeps its size. For an image, it must come before `Normalize`. A box becomes the
    upright box around its moved corners.

    Examples:
        >>> ops = [fl.ops.RandomPerspective(distortion_scale=0.3, p=1)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        distortion_scale: The most that a corner moves, as a share of half the width and half the
            height.
        p: The probability that a sample is changed.
        interpolation: `"nearest"`, `"bilinear"`, `"pillow-bilinear"` or `"bicubic"`. None is
            antialiased. The last two have Pillow's sharp edge.
        fill: The colour of what lies outside the image: one level from 0 to 255, or three for RGB.
    """

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: str = "bilinear",
        fill: Floats | None = 0,
    ) -> None:
        super().__init__(
            distortion_scale=distortion_scale,
            p=p,
            interpolation=interpolation,
            fill=_listed(fill) or [],
        )

    @staticmethod
    def _check(op: pb.RandomPerspective) -> None:
        _check_sampling(op)
        check_range("distortion_scale", op.distortion_scale, 0, 1)
        check_range("p", op.p, 0, 1)


class RandAugment(Op):
    """Makes several random changes of one strength, chosen from torchvision's 14.

    They are shears, shifts, a turn and changes of colour. Unlike torchvision's, it moves boxes and
    masks with the image. It must come before `Normalize`.

    Examples:
        >>> ops = [fl.ops.RandomResizedCrop(64), fl.ops.RandAugment(num_ops=2, magnitude=9)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        num_ops: How many changes each sample gets.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many strengths there are.
        interpolation: `"nearest"`, `"bilinear"`, `"pillow-bilinear"` or `"bicubic"`. None is
            antialiased. The last two have Pillow's sharp edge.
        fill: The colour of what lies outside the image: one level from 0 to 255, or three for RGB.
            The default is black.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: str = "nearest",
        fill: Floats | None = None,
    ) -> None:
        super().__init__(
            num_ops=num_ops,
            magnitude=magnitude,
            num_magnitude_bins=num_magnitude_bins,
            interpolation=interpolation,
            fill=_listed(fill),
        )

    @staticmethod
    def _check(op: pb.RandAugment) -> None:
        _check_policy(op)
        check_range("num_ops", op.num_ops, 0, 32)
        check_range("magnitude", op.magnitude, 0, op.num_magnitude_bins - 1)


class TimmRandAugment(Op):
    """timm's RandAugment, which DeiT and ConvNeXt train with.

    It has other changes and strengths than torchvision's. Unlike timm's, it moves boxes and masks
    with the image. It must come before `Normalize`. `from_transform` makes it from timm's own.

    Examples:
        >>> # timm's "rand-m9-mstd0.5-inc1"
        >>> policy = fl.ops.TimmRandAugment(magnitude=9, magnitude_std=0.5, increasing=True)
        >>> ops = [fl.ops.RandomResizedCrop(64), policy]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        num_ops: How many changes are drawn for each sample: `n` in timm's config string.
        magnitude: Their mean strength: `m`.
        magnitude_std: The standard deviation of each one's strength: `mstd`. If it is infinite, the
            strength is uniform from 0 to `magnitude`.
        max_magnitude: The most that a strength may be: `mmax`.
        p: The probability that a change which was drawn is made.
        increasing: Takes the forms of the changes that all grow with the strength: `inc1`.
        transforms: timm's names of the changes, in place of its usual 15. It has no blurs, and no
            shifts that are stated in pixels.
        weights: One for each of `transforms`. With weights, no change is drawn twice for a sample.
        translate: The shift at a strength of 10, as a share of the side.
        interpolation: Pillow's `"nearest"`, `"bilinear"` or `"bicubic"`, or `"random"` for one of
            the last two each time.
        fill: The colour of what lies outside the image: one level from 0 to 255, or three for RGB.
            timm's `create_transform` takes the data's mean, which is (124, 116, 104) for ImageNet.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: float = 10,
        magnitude_std: float = 0,
        max_magnitude: float = 10,
        p: float = 0.5,
        increasing: bool = False,
        transforms: Sequence[str] | None = None,
        weights: Sequence[float] | None = None,
        translate: float = 0.45,
        interpolation: str = "random",
        fill: Floats = 128,
    ) -> None:
        if transforms is None:
            transforms = *_USUAL, *(_INCREASING if increasing else _GRADED)
        elif increasing:
            raise SpecError("TimmRandAugment: give either `increasing` or `transforms`")
        super().__init__(
            num_ops=num_ops,
            magnitude=magnitude,
            magnitude_std=magnitude_std,
            max_magnitude=max_magnitude,
            p=p,
            transforms=several(transforms),
            weights=_listed(weights),
            translate=translate,
            interpolation=interpolation,
            fill=several(fill),
        )

    @staticmethod
    def _check(op: pb.TimmRandAugment) -> None:
        check_range("num_ops", op.num_ops, 0, 32)
        check_range("magnitude", op.magnitude, 0, 100)
        check_range("magnitude_std", op.magnitude_std, 0, math.inf)
        check_range("max_magnitude", op.max_magnitude, 0, 100)
        check_range("p", op.p, 0, 1)
        check_range("the number of transforms", len(op.transforms), 1, 100)
        for name in op.transforms:
            check_choice("each of transforms", name, *_TIMMS)
        check_numbers("weights", op.weights, (0, len(op.transforms)), 0, 1e9)
        if op.weights and sum(weight > 1e-30 for weight in op.weights) < op.num_ops:
            raise SpecError(f"with weights, num_ops={op.num_ops} needs that many above 0")
        check_range("translate", op.translate, 0, 1)
        check_choice("interpolation", op.interpolation, "nearest", "bilinear", "bicubic", "random")
        check_fill(op.fill)


class TrivialAugmentWide(Op):
    """Makes one of RandAugment's changes, at a random strength from a wider range.

    Unlike torchvision's, it moves boxes and masks with the image. It must come before `Normalize`.

    Examples:
        >>> ops = [fl.ops.RandomResizedCrop(64), fl.ops.TrivialAugmentWide()]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        num_magnitude_bins: How many strengths there are to draw from.
        interpolation: `"nearest"`, `"bilinear"`, `"pillow-bilinear"` or `"bicubic"`. None is
            antialiased. The last two have Pillow's sharp edge.
        fill: The colour of what lies outside the image: one level from 0 to 255, or three for RGB.
            The default is black.
    """

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: str = "nearest",
        fill: Floats | None = None,
    ) -> None:
        super().__init__(
            num_magnitude_bins=num_magnitude_bins, interpolation=interpolation, fill=_listed(fill)
        )

    @staticmethod
    def _check(op: pb.TrivialAugmentWide) -> None:
        _check_policy(op)


def _listed(value: Any) -> list[Any] | None:
    return None if value is None else several(value)


def _either_way(value: Any) -> list[Any]:
    values = several(value)
    if len(values) == 1 and isinstance(values[0], int | float):
        if values[0] < 0:
            raise SpecError(
                f"one angle means that much either way, so {value} must not be negative"
            )
        return [-values[0], values[0]]
    return values


def _check_sampling(op: Any) -> None:
    check_choice(
        "interpolation", op.interpolation, "nearest", "bilinear", "pillow-bilinear", "bicubic"
    )
    check_fill(op.fill or [0])


def _check_turn(op: pb.RandomRotation | pb.RandomAffine) -> None:
    _check_sampling(op)
    check_interval("degrees", op.degrees, -1e6, 1e6)
    check_numbers("center", op.center or [0, 0], (2,), -limits.SIDE, limits.SIDE)


def _check_policy(op: pb.RandAugment | pb.TrivialAugmentWide) -> None:
    _check_sampling(op)
    check_range("num_magnitude_bins", op.num_magnitude_bins, 2, 1 << 16)
