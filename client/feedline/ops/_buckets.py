"""The op that brings images to a few shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.ops._base import Op
from feedline.ops._geometric import check_resizing
from feedline.spec.arguments import check_size
from feedline.spec.builder import several
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import check_choice, check_range

__all__ = ["ResizeToBucket"]

_MOST_SIZES = 4096


class ResizeToBucket(Op):
    """Resizes the image to cover the size whose aspect ratio is nearest, and crops it to that.

    With the Loader's `bucket_by`, each batch is a dense array of one of the sizes. Without it, the
    images are ragged.

    Examples:
        >>> ops = [fl.ops.ResizeToBucket([(64, 64), (48, 64), (64, 48)])]
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), ops)
        >>> with fl.Loader(pipeline, 4, bucket_by="image") as loader:
        ...     next(iter(loader))["image"].shape
        (4, 48, 64, 3)

    Args:
        sizes: Up to 4,096 pairs of a height and a width. The nearest is the one that crops away the
            least of the image. Among sizes of one aspect ratio, it is the nearest in scale.
        crop: `"center"` or `"random"`.
        interpolation: As for `Resize`, such as `"lanczos"`.
    """

    def __init__(
        self, sizes: Sequence[Sequence[int]], crop: str = "center", interpolation: str = "bilinear"
    ) -> None:
        pairs = list(map(several, several(sizes)))
        if odd := [each for each in pairs if len(each) != 2]:
            raise SpecError(
                "ResizeToBucket: sizes is a list of (height, width), such as [(512, 512), "
                f"(448, 576)], and cannot hold {odd[0]!r:.60}"
            )
        sides = [side for pair in pairs for side in pair]
        super().__init__(sizes=sides, crop=crop, interpolation=interpolation)

    def _written(self) -> dict[str, Any]:
        return super()._written() | {"sizes": _pairs_in(self._message.resize_to_bucket)}

    @staticmethod
    def _check(op: pb.ResizeToBucket) -> None:
        check_range("the number of sizes", len(op.sizes) // 2, 1, _MOST_SIZES)
        if len(op.sizes) % 2:
            raise SpecError("each size needs a height and a width")
        for size in _pairs_in(op):
            check_size(size)
        check_choice("crop", op.crop, "center", "random")
        check_resizing(op.interpolation)


def _pairs_in(op: pb.ResizeToBucket) -> list[list[int]]:
    return [op.sizes[first : first + 2] for first in range(0, len(op.sizes), 2)]
