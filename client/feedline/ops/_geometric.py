"""Ops that crop, resize, flip and pad."""

from __future__ import annotations

from collections.abc import Sequence

from feedline._builder import several
from feedline._checks import (
    check_fill,
    check_interval,
    check_numbers,
    check_size,
)
from feedline.errors import SpecError
from feedline.ops._base import Floats, Ints, Op
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_choice, check_range

__all__ = [
    "CenterCrop",
    "Crop",
    "Pad",
    "RandomCrop",
    "RandomFlip",
    "RandomIoUCrop",
    "RandomResizedCrop",
    "RandomShortestSize",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resize",
    "ScaleJitter",
]


class RandomResizedCrop(Op):
    """Crops a random share of the area, with a random aspect ratio, and resizes it to `size`."""

    def __init__(
        self,
        size: Ints,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__(
            size=several(size),
            scale=several(scale),
            ratio=several(ratio),
            interpolation=interpolation,
        )

    @staticmethod
    def _check(op: pb.RandomResizedCrop) -> None:
        check_size(op.size)
        check_interval("scale", op.scale, 0, 1e6)
        check_interval("ratio", op.ratio, 1e-6, 1e6)
        check_choice("interpolation", op.interpolation, "bilinear", "bicubic")


class Resize(Op):
    """Resizes with antialiasing, and "bilinear" or "bicubic" interpolation.

    One number is the short side, which keeps the aspect ratio and makes the images ragged;
    `max_size` then caps the long side.
    """

    def __init__(
        self, size: Ints, max_size: int | None = None, interpolation: str = "bilinear"
    ) -> None:
        super().__init__(size=several(size), max_size=max_size, interpolation=interpolation)

    @staticmethod
    def _check(op: pb.Resize) -> None:
        check_size(op.size)
        check_choice("interpolation", op.interpolation, "bilinear", "bicubic")
        if op.HasField("max_size"):
            if len(op.size) == 2:
                raise SpecError("max_size needs size to be one number, the short side")
            check_range("max_size", op.max_size, op.size[0], limits.SIDE)


class RandomShortestSize(Op):
    """Resizes the short side to one of `min_size`, unless the long one would pass `max_size`."""

    def __init__(
        self, min_size: Ints, max_size: int | None = None, interpolation: str = "bilinear"
    ) -> None:
        super().__init__(min_size=several(min_size), max_size=max_size, interpolation=interpolation)

    @staticmethod
    def _check(op: pb.RandomShortestSize) -> None:
        check_range("the number of sizes in min_size", len(op.min_size), 1, limits.SIDE)
        check_numbers("min_size", op.min_size, (len(op.min_size),), 1, limits.SIDE)
        check_choice("interpolation", op.interpolation, "bilinear", "bicubic")
        if op.HasField("max_size"):
            check_range("max_size", op.max_size, 1, limits.SIDE)


class ScaleJitter(Op):
    """Resizes to fit `target_size` times a random scale. As in torchvision, the width is first."""

    def __init__(
        self,
        target_size: Ints,
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: str = "bilinear",
    ) -> None:
        super().__init__(
            target_size=several(target_size),
            scale_range=several(scale_range),
            interpolation=interpolation,
        )

    @staticmethod
    def _check(op: pb.ScaleJitter) -> None:
        check_size(op.target_size)
        check_interval("scale_range", op.scale_range, 0, 100)
        check_choice("interpolation", op.interpolation, "bilinear", "bicubic")


class CenterCrop(Op):
    """Crops the middle. A smaller image is padded with zeros."""

    def __init__(self, size: Ints) -> None:
        super().__init__(size=several(size))

    @staticmethod
    def _check(op: pb.CenterCrop) -> None:
        check_size(op.size)


class RandomCrop(Op):
    """Pads with `fill`, then crops at random. A smaller image fails, unless `pad_if_needed`."""

    def __init__(
        self, size: Ints, padding: Ints = 0, pad_if_needed: bool = False, fill: Floats = 0
    ) -> None:
        super().__init__(
            size=several(size),
            padding=several(padding),
            pad_if_needed=pad_if_needed,
            fill=several(fill),
        )

    @staticmethod
    def _check(op: pb.RandomCrop) -> None:
        check_size(op.size)
        check_numbers("padding", op.padding, (1, 2, 4), 0, limits.SIDE)
        check_fill(op.fill)


class Crop(Op):
    """Crops a fixed rectangle. What lies outside the image is zeros."""

    def __init__(self, x: int, y: int, width: int, height: int) -> None:
        super().__init__(x=x, y=y, width=width, height=height)

    @staticmethod
    def _check(op: pb.Crop) -> None:
        check_size([op.height, op.width])
        check_numbers("x and y", [op.x, op.y], (2,), -limits.PIXELS, limits.PIXELS)


class RandomFlip(Op):
    """Mirrors left to right with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p=p)

    @staticmethod
    def _check(op: pb.RandomFlip) -> None:
        check_range("p", op.p, 0, 1)


class RandomVerticalFlip(Op):
    """Mirrors top to bottom with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p=p)

    @staticmethod
    def _check(op: pb.RandomVerticalFlip) -> None:
        check_range("p", op.p, 0, 1)


class RandomIoUCrop(Op):
    """SSD's crop, which overlaps some box well. Boxes whose centre it misses are dropped."""

    def __init__(
        self,
        min_scale: float = 0.3,
        max_scale: float = 1.0,
        min_aspect_ratio: float = 0.5,
        max_aspect_ratio: float = 2.0,
        sampler_options: Sequence[float] = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0),
        trials: int = 40,
    ) -> None:
        super().__init__(
            min_scale=min_scale,
            max_scale=max_scale,
            min_aspect_ratio=min_aspect_ratio,
            max_aspect_ratio=max_aspect_ratio,
            sampler_options=several(sampler_options),
            trials=trials,
        )

    @staticmethod
    def _check(op: pb.RandomIoUCrop) -> None:
        check_interval("the scale", [op.min_scale, op.max_scale], 0, 1)
        check_interval("the aspect ratio", [op.min_aspect_ratio, op.max_aspect_ratio], 0, 1e6)
        check_range("the number of sampler_options", len(op.sampler_options), 1, 100)
        check_numbers("sampler_options", op.sampler_options, (len(op.sampler_options),), 0, 1e6)
        check_range("trials", op.trials, 1, 1000)


class RandomZoomOut(Op):
    """With probability `p`, puts the image at a random place on a larger canvas."""

    def __init__(
        self, fill: Floats = 0, side_range: Sequence[float] = (1.0, 4.0), p: float = 0.5
    ) -> None:
        super().__init__(fill=several(fill), side_range=several(side_range), p=p)

    @staticmethod
    def _check(op: pb.RandomZoomOut) -> None:
        check_fill(op.fill)
        check_interval("side_range", op.side_range, 1, 100)
        check_range("p", op.p, 0, 1)


class Pad(Op):
    """Pads on the right and at the bottom, to a `size` or to the next `multiple`.

    A size makes the images dense, and one that is larger fails.
    """

    def __init__(
        self, size: Ints | None = None, multiple: int | None = None, fill: Floats = 0
    ) -> None:
        sides = None if size is None else several(size)
        super().__init__(size=sides, multiple=multiple, fill=several(fill))

    @staticmethod
    def _check(op: pb.Pad) -> None:
        if bool(op.size) == op.HasField("multiple"):
            raise SpecError("give either a size or a multiple to pad to")
        check_size(op.size or [op.multiple])
        check_fill(op.fill)
