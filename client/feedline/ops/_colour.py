"""Ops that change the values of pixels, and leave them in their places."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.ops._base import Floats, Ints, Op
from feedline.spec.arguments import (
    LARGEST_FLOAT,
    check_field_names,
    check_fill,
    check_interval,
    check_numbers,
)
from feedline.spec.builder import several
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_choice, check_range

__all__ = [
    "ColorJitter",
    "GaussianBlur",
    "Normalize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHSV",
    "RandomSolarize",
]


class Normalize(Op):
    """Turns an image into floats, as `(pixel / 255 - mean) / std`.

    A raster is not divided by 255, so its `mean` and `std` are in its stored units. The `fill` of a
    later op is in normalized units.

    Examples:
        >>> ops = [fl.ops.Resize((32, 32)), fl.ops.Normalize(mean=0.5, std=0.25)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)
        >>> with fl.Loader(pipeline, 4) as loader:
        ...     next(iter(loader))["image"].shape
        (4, 3, 32, 32)

    Args:
        mean: One number, or one for each channel. For an image it is on the scale from 0 to 1.
        std: The standard deviation, in the same form.
        dtype: `"float32"` or `"float16"`.
        layout: `"CHW"` puts the channels first, and `"HWC"` leaves them last.
        fields: The fields to normalize. The default is each image, video and raster whose number of
            channels fits `mean` and `std`. It is required if an image would be left out.
    """

    def __init__(
        self,
        mean: Floats,
        std: Floats,
        dtype: str = "float32",
        layout: str = "CHW",
        *,
        fields: Sequence[str] | None = None,
    ) -> None:
        super().__init__(
            mean=several(mean),
            std=several(std),
            dtype=dtype,
            layout=layout,
            fields=None if fields is None else several(fields),
        )

    @staticmethod
    def _check(op: pb.Normalize) -> None:
        for name, values, least in (("mean", op.mean, -LARGEST_FLOAT), ("std", op.std, 1e-30)):
            check_range(f"the count of numbers in {name}", len(values), 1, limits.CHANNELS)
            check_numbers(name, values, (len(values),), least, LARGEST_FLOAT)
        check_choice("dtype", op.dtype, "float32", "float16")
        check_choice("layout", op.layout, "CHW", "HWC")
        check_field_names(op.fields)

    @staticmethod
    def _check_for_images(op: pb.Normalize) -> None:
        check_numbers("mean", op.mean, (1, 3), -math.inf, math.inf)
        if not all(abs(mean) <= 1 for mean in op.mean):
            raise SpecError(f"mean is on the 0 to 1 scale; divide {list(op.mean)} and std by 255")
        check_numbers("std", op.std, (1, 3), 1e-6, 1e6)


class ColorJitter(Op):
    """Changes the brightness, contrast, saturation and hue by random amounts, in a random order.

    It acts only on images and videos, and must come before `Normalize`.

    Examples:
        >>> ops = [fl.ops.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        brightness: The least and the greatest factor. One number `x` means from `1 - x` to `1 + x`,
            but not below 0.
        contrast: The same, for the contrast.
        saturation: The same, for the saturation.
        hue: The least and the greatest shift, as shares of the colour circle from -0.5 to 0.5. One
            number means up to that much either way.
        pillow: Shifts the hue in 256 steps, as torchvision does for a Pillow image. The default is
            what it does for a tensor, which is more exact.
    """

    def __init__(
        self,
        brightness: Floats = 0,
        contrast: Floats = 0,
        saturation: Floats = 0,
        hue: Floats = 0,
        *,
        pillow: bool = False,
    ) -> None:
        def around(neutral: float, lowest: float, value: Any) -> Any:
            if isinstance(value, int | float):
                return [max(neutral - value, lowest), neutral + value]
            return several(value)

        super().__init__(
            brightness=around(1, 0, brightness),
            contrast=around(1, 0, contrast),
            saturation=around(1, 0, saturation),
            hue=around(0, -1, hue),
            **{"pillow": pillow} if pillow else {},
        )

    @staticmethod
    def _check(op: pb.ColorJitter) -> None:
        for name in ("brightness", "contrast", "saturation"):
            check_interval(name, getattr(op, name), 0, 1e3)
        check_interval("hue", op.hue, -0.5, 0.5)


class RandomHSV(Op):
    """Turns the hue, and scales the saturation and the value, by random amounts, as YOLO does.

    It works in OpenCV's 8-bit HSV. It acts only on images and videos, and must come before
    `Normalize`.

    Examples:
        >>> ops = [fl.ops.RandomHSV(h=0.015, s=0.7, v=0.4)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        h: The most that the hue turns either way, as a share of the colour circle.
        s: The saturation is multiplied by a factor from `1 - s` to `1 + s`.
        v: The same, for the value, which is a pixel's highest level.
    """

    def __init__(self, h: float = 0.015, s: float = 0.7, v: float = 0.4) -> None:
        super().__init__(h=h, s=s, v=v)

    @staticmethod
    def _check(op: pb.RandomHSV) -> None:
        for name in "hsv":
            check_range(name, getattr(op, name), 0, 1)


class RandomGrayscale(Op):
    """Makes the image grey, at random. It keeps its three channels.

    It acts only on images and videos, and must come before `Normalize`.

    Examples:
        >>> ops = [fl.ops.RandomGrayscale(p=0.2)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        p: The probability that a sample is changed.
    """

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p=p)

    @staticmethod
    def _check(op: pb.RandomGrayscale) -> None:
        check_range("p", op.p, 0, 1)


class RandomSolarize(Op):
    """Inverts the image's bright levels, at random.

    It acts only on images and videos, and must come before `Normalize`.

    Examples:
        >>> ops = [fl.ops.RandomSolarize(threshold=128, p=0.2)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        threshold: The lowest level that is inverted, from 0 to 255.
        p: The probability that a sample is changed.
    """

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        super().__init__(threshold=threshold, p=p)

    @staticmethod
    def _check(op: pb.RandomSolarize) -> None:
        check_range("threshold", op.threshold, 0, 255)
        check_range("p", op.p, 0, 1)
        if 0 < op.threshold < 1:
            raise SpecError(f"threshold counts from 0 to 255; pass {op.threshold * 255:g}")


class GaussianBlur(Op):
    """Blurs the image with a Gaussian of a random width.

    It acts only on images and videos, and must come before `Normalize`.

    Examples:
        >>> ops = [fl.ops.GaussianBlur(kernel_size=9, sigma=(0.1, 2))]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        kernel_size: The kernel's width and height, or one number for both. They must be odd.
        sigma: The least and the greatest standard deviation in pixels, or one number to fix it.
    """

    def __init__(self, kernel_size: Ints, sigma: Floats = (0.1, 2.0)) -> None:
        super().__init__(kernel_size=several(kernel_size), sigma=several(sigma))

    @staticmethod
    def _check(op: pb.GaussianBlur) -> None:
        check_numbers("kernel_size", op.kernel_size, (1, 2), 1, 255)
        if not all(side % 2 for side in op.kernel_size):
            raise SpecError("kernel_size must be odd")
        check_interval("sigma", list(op.sigma) * (2 if len(op.sigma) == 1 else 1), 1e-3, 1e6)


class RandomErasing(Op):
    """Overwrites a random rectangle of the image.

    It acts on images, or on rasters if there is no image. If it comes after `Normalize`, it must
    come last.

    Examples:
        >>> ops = [fl.ops.Normalize(0.5, 0.25), fl.ops.RandomErasing(p=0.25, value="random")]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        p: The probability that a sample is changed.
        scale: The least and the greatest share of the image's area that the rectangle covers.
        ratio: The least and the greatest ratio of the rectangle's height to its width.
        value: One level, three for RGB, `"random"` for noise, or `"random-color"` for one pixel of
            noise all over. Before `Normalize`, levels go from 0 to 255 and the noise is uniform.
            After it, they are in normalized units and the noise is standard normal.
        count: How many rectangles, up to 8, or the fewest and the most. As in timm, each one's area
            is divided by their number.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Floats | str = 0,
        *,
        count: Ints = 1,
    ) -> None:
        if isinstance(value, str):
            check_choice("RandomErasing: a value that is text", value, "random", "random-color")
            filling: dict[str, Any] = {"noise": True, "flat": value == "random-color"}
        else:
            filling = {"value": several(value)}
        bounds = several(count) * (2 if len(several(count)) == 1 else 1)
        counts = None if bounds == [1, 1] else bounds
        super().__init__(p=p, scale=several(scale), ratio=several(ratio), count=counts, **filling)

    def _written(self) -> dict[str, Any]:
        written = super()._written()
        noise = "random-color" if written.pop("flat", False) else "random"
        return written | ({"value": noise} if written.pop("noise", False) else {})

    @staticmethod
    def _check(op: pb.RandomErasing) -> None:
        check_range("p", op.p, 0, 1)
        check_interval("scale", op.scale, 0, 1)
        check_interval("ratio", op.ratio, 1e-6, 1e6)
        check_interval("count", op.count or [1, 1], 1, limits.ERASED_RECTANGLES)
        check_fill([0] if op.noise else op.value)
