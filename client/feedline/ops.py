"""What is done to each sample. Meanings and defaults are torchvision's.

A size is one number, or a height and a width.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline._builder import Builder, several, target_of
from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2
from feedline.wire.spec import check_nesting

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Crop",
    "GaussianBlur",
    "Map",
    "Normalize",
    "Op",
    "Pad",
    "RandomApply",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomIoUCrop",
    "RandomResizedCrop",
    "RandomZoomOut",
    "Resize",
    "Truncate",
    "Views",
]

_Ints = int | Sequence[int]
_Floats = float | Sequence[float]


class Op(Builder):
    """The base of all ops."""

    _wrapper = pipeline_pb2.Op


class RandomResizedCrop(Op):
    """Crops a random share of the area, with a random aspect ratio, and resizes it to `size`."""

    def __init__(
        self,
        size: _Ints,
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


class Resize(Op):
    """Resizes with antialiasing, and "bilinear" or "bicubic" interpolation.

    One number is the short side, which keeps the aspect ratio and makes the images ragged;
    `max_size` then caps the long side.
    """

    def __init__(
        self, size: _Ints, max_size: int | None = None, interpolation: str = "bilinear"
    ) -> None:
        super().__init__(size=several(size), max_size=max_size, interpolation=interpolation)


class CenterCrop(Op):
    """Crops the middle. A smaller image is padded with zeros."""

    def __init__(self, size: _Ints) -> None:
        super().__init__(size=several(size))


class RandomCrop(Op):
    """Pads with `fill`, then crops at random. A smaller image fails, unless `pad_if_needed`."""

    def __init__(
        self, size: _Ints, padding: _Ints = 0, pad_if_needed: bool = False, fill: _Floats = 0
    ) -> None:
        super().__init__(
            size=several(size),
            padding=several(padding),
            pad_if_needed=pad_if_needed,
            fill=several(fill),
        )


class Crop(Op):
    """Crops a fixed rectangle. What lies outside the image is zeros."""

    def __init__(self, x: int, y: int, width: int, height: int) -> None:
        super().__init__(x=x, y=y, width=width, height=height)


class RandomFlip(Op):
    """Mirrors left to right with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p=p)


class Normalize(Op):
    """Gives `(pixel / 255 - mean) / std`, as "float32" or "float16", in "CHW" or "HWC" layout."""

    def __init__(
        self, mean: _Floats, std: _Floats, dtype: str = "float32", layout: str = "CHW"
    ) -> None:
        super().__init__(mean=several(mean), std=several(std), dtype=dtype, layout=layout)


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


class RandomZoomOut(Op):
    """With probability `p`, puts the image at a random place on a larger canvas."""

    def __init__(
        self, fill: _Floats = 0, side_range: Sequence[float] = (1.0, 4.0), p: float = 0.5
    ) -> None:
        super().__init__(fill=several(fill), side_range=several(side_range), p=p)


class Pad(Op):
    """Pads on the right and at the bottom, to a `size` or to the next `multiple`.

    A size makes the images dense, and one that is larger fails.
    """

    def __init__(
        self, size: _Ints | None = None, multiple: int | None = None, fill: _Floats = 0
    ) -> None:
        sides = None if size is None else several(size)
        super().__init__(size=sides, multiple=multiple, fill=several(fill))


class Truncate(Op):
    """Keeps the first `length` tokens."""

    def __init__(self, length: int, field: str = "tokens") -> None:
        super().__init__(length=length, field=field)


class ColorJitter(Op):
    """Changes these in a random order. Each is how far it may go, or the least and the most."""

    def __init__(
        self,
        brightness: _Floats = 0,
        contrast: _Floats = 0,
        saturation: _Floats = 0,
        hue: _Floats = 0,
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
        )


class RandomGrayscale(Op):
    """With probability `p`, makes the three channels grey."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p=p)


class GaussianBlur(Op):
    """Blurs with a random sigma. `kernel_size` is one number, or along x and y."""

    def __init__(self, kernel_size: _Ints, sigma: _Floats = (0.1, 2.0)) -> None:
        super().__init__(kernel_size=several(kernel_size), sigma=several(sigma))


class RandomErasing(Op):
    """With probability `p`, sets a rectangle to `value`, which after Normalize is normalized."""

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: _Floats = 0,
    ) -> None:
        super().__init__(p=p, scale=several(scale), ratio=several(ratio), value=several(value))


class RandomApply(Op):
    """With probability `p`, applies all of `ops`."""

    def __init__(self, ops: Sequence[Op], p: float = 0.5) -> None:
        self._ops = several(ops)
        super().__init__(ops=_inner_messages(self._ops), p=p)

    def _written(self) -> dict[str, Any]:
        return super()._written() | {"ops": self._ops}


class Views(Op):
    """Replaces `image` with a field for each view, all from one decode.

    Ops before it are shared by the views. Ops after it are applied to each, with draws of its own.
    """

    def __init__(self, views: Mapping[str, Sequence[Op]]) -> None:
        if not isinstance(views, Mapping):
            raise SpecError("Views takes a dict from each view's name to its ops")
        self._views = {name: several(ops) for name, ops in views.items()}
        named = [{"name": name, "ops": _inner_messages(ops)} for name, ops in self._views.items()]
        super().__init__(views=named)

    def _written(self) -> dict[str, Any]:
        return {"views": self._views}


class Map(Op):
    """Calls `function(sample: dict, rng: np.random.Generator) -> dict` on each sample.

    `function` is "module:name", or the function itself. `ragged` is as in `sources.Dataset`.
    """

    def __init__(self, function: str | Callable[..., Any], ragged: Sequence[str] = ()) -> None:
        super().__init__(function=target_of(function), ragged=several(ragged))


def _inner_messages(ops: Sequence[Op]) -> list[Any]:
    check_nesting(messages := _messages(ops))
    return messages


def _messages(ops: Sequence[Op]) -> list[Any]:
    for op in ops:
        if not isinstance(op, Op):
            raise SpecError(f"{op!r} is not an op; use those of feedline.ops, or wrap it in Map")
    return [op._message for op in ops]
