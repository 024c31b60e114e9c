"""The ops of YOLO's recipes: letterboxes, mosaics, and dropping the slivers that crops leave."""

from __future__ import annotations

from feedline.ops._base import Floats, Ints, Op
from feedline.spec.arguments import LARGEST_FLOAT, check_fill, check_numbers, check_size
from feedline.spec.builder import several
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import check_range

__all__ = ["FilterBoxes", "Letterbox", "Mosaic"]


class Letterbox(Op):
    """Resizes the image to fit inside `size`, at its own aspect ratio, and pads evenly around it.

    A small image is enlarged. Of an odd margin, the right and the bottom get the spare pixel.

    Examples:
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), [fl.ops.Letterbox(64)])
        >>> with fl.Loader(pipeline, 4) as loader:
        ...     next(iter(loader))["image"].shape
        (4, 64, 64, 3)

    Args:
        size: The height and width, or one number for a square.
        fill: The colour of the padding: one level from 0 to 255, or three for RGB.
    """

    def __init__(self, size: Ints, fill: Floats = 114) -> None:
        super().__init__(size=several(size), fill=several(fill))

    @staticmethod
    def _check(op: pb.Letterbox) -> None:
        check_size(op.size)
        check_fill(op.fill)


class Mosaic(Op):
    """Puts the image and three others around a random centre, on a canvas of twice `size`.

    Each of the four is resized to fit inside `size`, and has a corner at the centre, which lies in
    the canvas's middle half. The sample's own is at the top left. The boxes, masks and keypoints
    are those of all four. Any other field, such as a label, is the sample's own.

    The others come from the pipeline's source, and depend only on the seed, the epoch and the
    sample. The ops before this one apply to each of the four. Only the parts that later crops and
    warps keep are decoded.

    Examples:
        >>> source = fl.sources.Yolo("data/yolo/data.yaml")
        >>> with fl.Loader(fl.Pipeline(source, [fl.ops.Mosaic(64)]), 4) as loader:
        ...     next(iter(loader))["image"].shape
        (4, 128, 128, 3)

    Args:
        size: The long side of each image, or the height and width that each is fitted inside.
        fill: The colour of the canvas: one level from 0 to 255, or three for RGB.
        ignore_sampler: Whether the Loader may have a sampler. The others are then still drawn
            from all the source, so it must hold nothing out.
    """

    def __init__(self, size: Ints, fill: Floats = 114, ignore_sampler: bool = False) -> None:
        given = {"size": several(size), "fill": several(fill)}
        super().__init__(**given, ignore_sampler=bool(ignore_sampler) or None)

    @staticmethod
    def _check(op: pb.Mosaic) -> None:
        check_numbers("size", op.size, (1, 2), 1, limits.SIDE // 2)
        check_size([2 * side for side in op.size])
        check_numbers("fill", op.fill, (1, 3), 0, 255)


class FilterBoxes(Op):
    """Drops the boxes that are too small or mostly cut off, with their classes, masks and points.

    Put it after the ops that crop, resize or warp.

    Examples:
        >>> source = fl.sources.Yolo("data/yolo/data.yaml")
        >>> ops = [fl.ops.RandomCrop(64), fl.ops.FilterBoxes(min_size=2, min_visibility=0.1)]
        >>> pipeline = fl.Pipeline(source, ops)

    Args:
        min_size: The least width and height of a box that is kept, in pixels at this op.
        min_visibility: The least share of a box's area that the ops so far must have left in the
            picture. Resizing does not count against it. After a `Map` that is given the boxes,
            it counts from there.
        max_aspect_ratio: The most that a box's longer side may be, in multiples of its shorter.
    """

    def __init__(
        self, min_size: float = 1, min_visibility: float = 0, max_aspect_ratio: float | None = None
    ) -> None:
        super().__init__(
            min_size=min_size, min_visibility=min_visibility, max_aspect_ratio=max_aspect_ratio
        )

    @staticmethod
    def _check(op: pb.FilterBoxes) -> None:
        check_range("min_size", op.min_size, 0, LARGEST_FLOAT)
        check_range("min_visibility", op.min_visibility, 0, 1)
        if op.HasField("max_aspect_ratio"):
            check_range("max_aspect_ratio", op.max_aspect_ratio, 1, LARGEST_FLOAT)
