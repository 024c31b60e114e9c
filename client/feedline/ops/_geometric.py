"""Ops that crop, resize, flip and pad."""

from __future__ import annotations

from collections.abc import Sequence

from feedline.errors import SpecError
from feedline.ops._base import Floats, Ints, Op
from feedline.spec.arguments import check_fill, check_interval, check_numbers, check_size
from feedline.spec.builder import several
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
    """Crops a random part of the image, and resizes it to `size`.

    Examples:
        >>> ops = [fl.ops.RandomResizedCrop(64, scale=(0.5, 1))]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)
        >>> with fl.Loader(pipeline, 4) as loader:
        ...     next(iter(loader))["image"].shape
        (4, 64, 64, 3)

    Args:
        size: The result's height and width, or one number for a square.
        scale: The least and the greatest share of the image's area that the crop covers.
        ratio: The least and the greatest ratio of the crop's width to its height.
        interpolation: As in `Resize`.
    """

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
        check_resizing(op.interpolation)


class Resize(Op):
    """Resizes the image.

    Examples:
        >>> ops = [fl.ops.Resize(120)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)
        >>> with fl.Loader(pipeline, 4) as loader:
        ...     next(iter(loader))["image"][0].shape
        (120, 160, 3)

    Args:
        size: The result's height and width, or one number for its short side. One number keeps the
            aspect ratio, so the images are ragged.
        max_size: The most that the long side may be, if `size` is one number. An image that would
            pass it is made smaller.
        interpolation: `"bilinear"`, `"bicubic"` or `"lanczos"`, which are antialiased, or
            `"nearest"`, which is Pillow's. `"pillow-bicubic"` clips between the two axes, as Pillow
            does. `"nearest-exact"` is torch's, and `"nearest-floor"` is torch's `"nearest"`.
            `"random"` takes Pillow's bilinear or bicubic for each sample, as timm does.
    """

    def __init__(
        self, size: Ints, max_size: int | None = None, interpolation: str = "bilinear"
    ) -> None:
        super().__init__(size=several(size), max_size=max_size, interpolation=interpolation)

    @staticmethod
    def _check(op: pb.Resize) -> None:
        check_size(op.size)
        check_resizing(op.interpolation)
        if op.HasField("max_size"):
            if len(op.size) == 2:
                raise SpecError("max_size needs size to be one number, the short side")
            check_range("max_size", op.max_size, op.size[0], limits.SIDE)


class RandomShortestSize(Op):
    """Resizes the image's short side to a random one of several lengths.

    It keeps the aspect ratio, so the images are ragged.

    Examples:
        >>> ops = [fl.ops.RandomShortestSize([96, 112, 128], max_size=160)]
        >>> source = fl.sources.Coco("data/scenes/instances.json", "data/scenes/images")
        >>> pipeline = fl.Pipeline(source, ops)

    Args:
        min_size: The lengths to choose from, in pixels.
        max_size: The most that the long side may be. An image that would pass it is made smaller.
        interpolation: As in `Resize`.
    """

    def __init__(
        self, min_size: Ints, max_size: int | None = None, interpolation: str = "bilinear"
    ) -> None:
        super().__init__(min_size=several(min_size), max_size=max_size, interpolation=interpolation)

    @staticmethod
    def _check(op: pb.RandomShortestSize) -> None:
        check_range("the number of sizes in min_size", len(op.min_size), 1, limits.SIDE)
        check_numbers("min_size", op.min_size, (len(op.min_size),), 1, limits.SIDE)
        check_resizing(op.interpolation)
        if op.HasField("max_size"):
            check_range("max_size", op.max_size, 1, limits.SIDE)


class ScaleJitter(Op):
    """Resizes the image to fit within `target_size` times a random scale.

    It keeps the aspect ratio, so the images are ragged.

    Examples:
        >>> ops = [fl.ops.ScaleJitter(128), fl.ops.RandomCrop(128, pad_if_needed=True)]
        >>> source = fl.sources.Coco("data/scenes/instances.json", "data/scenes/images")
        >>> pipeline = fl.Pipeline(source, ops)

    Args:
        target_size: A width and a height, or one number for a square. The width is first, as in
            torchvision and unlike in the other ops.
        scale_range: The least and the greatest scale.
        interpolation: As in `Resize`.
    """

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
        check_resizing(op.interpolation)


class CenterCrop(Op):
    """Crops the middle of the image. A smaller image is padded with zeros.

    Examples:
        >>> ops = [fl.ops.Resize(72), fl.ops.CenterCrop(64)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        size: The crop's height and width, or one number for a square.
        rounding: Where half of a margin is no whole number: `"even"` as in torchvision, or `"down"`
            as in Transformers' image processors.
    """

    def __init__(self, size: Ints, rounding: str = "even") -> None:
        super().__init__(size=several(size), rounding=None if rounding == "even" else rounding)

    @staticmethod
    def _check(op: pb.CenterCrop) -> None:
        check_size(op.size)
        check_choice("rounding", op.rounding or "even", "even", "down")


class RandomCrop(Op):
    """Crops the image at a random place, after padding it if asked.

    Examples:
        >>> ops = [fl.ops.Resize((32, 32)), fl.ops.RandomCrop(32, padding=4)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        size: The crop's height and width, or one number for a square.
        padding: The pixels to add before cropping. One number is for all sides. Two are for left
            and right, and for top and bottom. Four are for left, top, right and bottom.
        pad_if_needed: Pads an image that is smaller than the crop. By default it is a bad sample.
        fill: The colour of the padding: one level from 0 to 255, or three for RGB. After
            `Normalize` it is in normalized units.
        padding_mode: As in `Pad`.
    """

    def __init__(
        self,
        size: Ints,
        padding: Ints = 0,
        pad_if_needed: bool = False,
        fill: Floats = 0,
        padding_mode: str = "constant",
    ) -> None:
        super().__init__(
            size=several(size),
            padding=several(padding),
            pad_if_needed=pad_if_needed,
            fill=several(fill),
            padding_mode=_unless_constant(padding_mode),
        )

    @staticmethod
    def _check(op: pb.RandomCrop) -> None:
        check_size(op.size)
        check_numbers("padding", op.padding, (1, 2, 4), 0, limits.SIDE)
        _check_padding(op)


class Crop(Op):
    """Crops a fixed rectangle. Any part of it that lies outside the image is zeros.

    Examples:
        >>> ops = [fl.ops.Crop(x=40, y=20, width=100, height=50)]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)
        >>> with fl.Loader(pipeline, 4) as loader:
        ...     next(iter(loader))["image"].shape
        (4, 50, 100, 3)

    Args:
        x: The rectangle's left edge, in pixels from the image's. It may be negative.
        y: The rectangle's top edge, in pixels from the image's. It may be negative.
        width: The rectangle's width.
        height: The rectangle's height.
    """

    def __init__(self, x: int, y: int, width: int, height: int) -> None:
        super().__init__(x=x, y=y, width=width, height=height)

    @staticmethod
    def _check(op: pb.Crop) -> None:
        check_size([op.height, op.width])
        check_numbers("x and y", [op.x, op.y], (2,), -limits.PIXELS, limits.PIXELS)


class RandomFlip(Op):
    """Mirrors the image from left to right, at random.

    Examples:
        >>> ops = [fl.ops.RandomFlip()]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        p: The probability that a sample is mirrored.
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p=p)

    @staticmethod
    def _check(op: pb.RandomFlip) -> None:
        check_range("p", op.p, 0, 1)


class RandomVerticalFlip(Op):
    """Mirrors the image from top to bottom, at random.

    Examples:
        >>> ops = [fl.ops.RandomVerticalFlip()]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)

    Args:
        p: The probability that a sample is mirrored.
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p=p)

    @staticmethod
    def _check(op: pb.RandomVerticalFlip) -> None:
        check_range("p", op.p, 0, 1)


class RandomIoUCrop(Op):
    """Takes a random crop that overlaps at least one box well, as in SSD.

    Boxes whose centres lie outside the crop are dropped. The images are ragged. If a sample has
    several fields of boxes, the first decides the crop.

    Examples:
        >>> ops = [fl.ops.RandomIoUCrop(), fl.ops.Resize((128, 128))]
        >>> source = fl.sources.Coco("data/scenes/instances.json", "data/scenes/images")
        >>> pipeline = fl.Pipeline(source, ops)

    Args:
        min_scale: The least share of the image's width, and of its height, that the crop has.
        max_scale: The greatest such share.
        min_aspect_ratio: The least ratio of the crop's width to its height.
        max_aspect_ratio: The greatest such ratio.
        sampler_options: Thresholds, of which one is drawn. The crop's intersection over union with
            some box must reach it. A threshold of 1 or more leaves the image whole.
        trials: How many crops are tried before another threshold is drawn.
    """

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
    """Puts the image at a random place on a larger canvas, as in SSD. The images are ragged.

    Examples:
        >>> ops = [fl.ops.RandomZoomOut(fill=(124, 116, 104)), fl.ops.Resize((128, 128))]
        >>> source = fl.sources.Coco("data/scenes/instances.json", "data/scenes/images")
        >>> pipeline = fl.Pipeline(source, ops)

    Args:
        fill: The colour of the canvas: one level from 0 to 255, or three for RGB. After `Normalize`
            it is in normalized units.
        side_range: The least and the greatest ratio of the canvas's sides to the image's.
        p: The probability that a sample is changed.
    """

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
    """Pads the image. Give one of `size`, `multiple` and `padding`.

    The first two pad on the right and at the bottom.

    Examples:
        >>> ops = [fl.ops.Resize(48), fl.ops.Pad((64, 96))]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)
        >>> with fl.Loader(pipeline, 4) as loader:
        ...     next(iter(loader))["image"].shape
        (4, 64, 96, 3)

    Args:
        size: The height and width to reach, or one number for a square. It is not a margin, as it
            is in torchvision. It makes the images dense, and a larger image is a bad sample.
        multiple: Rounds each side up to a multiple of this.
        fill: The colour of the padding: one level from 0 to 255, or three for RGB. After
            `Normalize` it is in normalized units.
        padding: The margins to add, as in torchvision's `Pad` and in `RandomCrop`.
        padding_mode: `"constant"` pads with `fill`, and `"edge"` with the outermost pixels.
            `"reflect"` mirrors the image about those, and `"symmetric"` repeats them as well. The
            last three pad masks likewise, and refuse boxes and keypoints, as torchvision does.
    """

    def __init__(
        self,
        size: Ints | None = None,
        multiple: int | None = None,
        fill: Floats = 0,
        *,
        padding: Ints | None = None,
        padding_mode: str = "constant",
    ) -> None:
        sides, margins = (None if each is None else several(each) for each in (size, padding))
        super().__init__(
            size=sides,
            multiple=multiple,
            fill=several(fill),
            padding=margins,
            padding_mode=_unless_constant(padding_mode),
        )

    @staticmethod
    def _check(op: pb.Pad) -> None:
        if bool(op.size) + op.HasField("multiple") + bool(op.padding) != 1:
            raise SpecError("give either a size or a multiple to pad to, or a padding")
        if op.padding:
            check_numbers("padding", op.padding, (1, 2, 4), 0, limits.SIDE)
        else:
            check_size(op.size or [op.multiple])
        _check_padding(op)


def check_resizing(interpolation: str) -> None:
    blending = "bilinear", "bicubic", "pillow-bicubic", "lanczos", "random"
    nearest = "nearest", "nearest-exact", "nearest-floor"
    check_choice("interpolation", interpolation, *blending, *nearest)


def _unless_constant(padding_mode: str) -> str | None:
    return None if padding_mode == "constant" else padding_mode


def _check_padding(op: pb.RandomCrop | pb.Pad) -> None:
    modes = "constant", "edge", "reflect", "symmetric"
    check_choice("padding_mode", op.padding_mode or "constant", *modes)
    check_fill(op.fill)
