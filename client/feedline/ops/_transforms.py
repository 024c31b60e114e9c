"""Ops from the transforms of torchvision and timm, and from Transformers' image processors.

A transform is known by the name of its exact type, so none of those packages is imported, and a
subclass is the user's own code.
"""

from __future__ import annotations

import contextlib
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.ops._affine import (
    RandAugment,
    RandomAffine,
    RandomPerspective,
    RandomRotation,
    TimmRandAugment,
    TrivialAugmentWide,
)
from feedline.ops._base import Op
from feedline.ops._code import Map
from feedline.ops._colour import (
    ColorJitter,
    GaussianBlur,
    Normalize,
    RandomErasing,
    RandomGrayscale,
    RandomSolarize,
)
from feedline.ops._geometric import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from feedline.ops._nesting import RandomApply, RandomChoice

__all__ = ["from_transform"]

_log = logging.getLogger(__name__)
_TO_LEVELS = ("ToImage", "PILToTensor", "timm.MaybePILToTensor")
_TO_FLOATS = ("ToTensor", "timm.ToTensor", "timm.MaybeToTensor")
# Those that only resize, crop and normalize.
_PROCESSORS = ("Bit", "CLIP", "DeiT", "Siglip", "ViT")
_PILLOWS_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# The ops' names for torchvision's filters, where they differ.
_RESIZING_OF_PILLOW = {"bicubic": "pillow-bicubic", "nearest-exact": "nearest"}
_RESIZING_OF_TENSORS = {"nearest": "nearest-floor"}
_TURNING_OF_PILLOW = {"bilinear": "pillow-bilinear", "nearest-exact": "nearest"}


def from_transform(transform: Any) -> list[Op]:
    """Gives the ops that do what a transform does to a PIL image in RGB.

    The first step that no op matches becomes a `Map`, together with all the steps after it. That
    is logged, as it is slower. `Pipeline` and `Views` call this for a transform among their ops.

    Examples:
        >>> from torchvision import transforms
        >>> steps = [transforms.CenterCrop(32), transforms.ToTensor()]
        >>> [type(op).__name__ for op in fl.ops.from_transform(transforms.Compose(steps))]
        ['CenterCrop', 'Normalize']

    Args:
        transform: One of torchvision's, v1 or v2, one of timm's, an image processor of
            Transformers', or any other function of an image.
    """
    if not callable(transform):
        raise SpecError(f"from_transform takes a function of an image, not {transform!r:.80}")
    ops, rest = converted(transform)
    if rest:
        _log.warning(
            "these steps of the transform run as Python code, which is slower than ops: %s",
            called(rest),
            extra={"event": "transform_not_converted"},
        )
        ops.append(Map(apply_steps, args={"steps": rest}, fields=["image"]))
    return ops


def converted(transform: Any) -> tuple[list[Op], list[Any]]:
    """The ops for its first steps, and the other steps, which take a PIL image."""
    steps = list(_steps_of(transform))
    # An unknown step may return anything, so nothing is known of what the later ones are given.
    for count in range(len(steps), 0, -1):
        with contextlib.suppress(SpecError):
            return _whole(steps) if count == len(steps) else _on_levels(steps[:count]), steps[
                count:
            ]
    return [], steps


def called(steps: Sequence[Any]) -> str:
    return ", ".join(getattr(each, "__name__", type(each).__name__) for each in steps)


def with_transforms_converted(given: Any) -> Any:
    """Whatever is no transform of a known package stays, for its taker to check."""
    if _package_of(given):
        return from_transform(given)
    if not isinstance(given, Iterable) or isinstance(given, str):
        return given
    return [op for each in given for op in (from_transform(each) if _package_of(each) else [each])]


def apply_steps(sample: dict[str, Any], rng: Any, steps: Sequence[Any]) -> dict[str, Any]:
    from PIL import Image

    image: Any = Image.fromarray(sample["image"])
    for step in steps:
        image = step(image)
        if _package_of(step) == "transformers":
            image = image["pixel_values"][0]
    return {"image": image}


def _package_of(step: Any) -> str:
    package = type(step).__module__.partition(".")[0]
    return package if package in ("torchvision", "timm", "transformers") and callable(step) else ""


def _name_of(step: Any) -> str:
    package, name = _package_of(step), type(step).__name__
    return name if package == "torchvision" else f"{package}.{name}"


def _steps_of(transform: Any) -> Iterator[Any]:
    if _name_of(transform) == "Compose":
        for each in transform.transforms:
            yield from _steps_of(each)
    else:
        yield transform


def _require(condition: object) -> None:
    """An op raises the same for an argument that it does not take."""
    if not condition:
        raise SpecError("no op has the meaning of this step")


def _whole(steps: Sequence[Any]) -> list[Op]:
    """Steps on an image, perhaps as a tensor of levels, and then those on its floats."""
    if steps and _package_of(steps[-1]) == "transformers":
        return [*_on_levels(steps[:-1]), *_of_processor(steps[-1])]
    if steps and _name_of(last := steps[-1]) == "ImageClassification":  # A model's weights have it.
        resize = Resize(last.resize_size, None, _resizing(last, is_tensor=False))
        crop = CenterCrop(last.crop_size)
        return [*_on_levels(steps[:-1]), resize, crop, Normalize(last.mean, last.std)]
    ops, is_tensor = list[Op](), False
    for place, step in enumerate(steps):
        name = _name_of(step)
        if _scales(step) if is_tensor else name in _TO_FLOATS:
            return [*ops, *_on_floats(steps[place + 1 :])]
        if name in _TO_LEVELS and not is_tensor:
            is_tensor = True
        else:
            ops += _on_levels([step], is_tensor)
    _require(not is_tensor)  # No op gives levels with their channels first.
    return ops


def _scales(step: Any) -> bool:
    name = _name_of(step)
    is_scaling = name == "ConvertImageDtype" or (name == "ToDtype" and step.scale)
    return is_scaling and str(step.dtype) == "torch.float32"


def _on_floats(steps: Sequence[Any]) -> list[Op]:
    rest = [each for each in steps if _name_of(each) != "ToPureTensor"]
    ops: list[Op] = [Normalize(0, 1)]
    if rest and _name_of(rest[0]) == "Normalize":
        step = rest.pop(0)
        ops = [Normalize(*(np.ravel(each).tolist() for each in (step.mean, step.std)))]
    _require(len(rest) <= 1)
    return [*ops, *map(_erasing, rest)]


def _erasing(step: Any) -> Op:
    if _name_of(step) == "RandomErasing":
        value = "random" if step.value is None else step.value
        return RandomErasing(step.p, step.scale, step.ratio, value)
    _require(_name_of(step) == "timm.RandomErasing")
    areas, ratio = (step.min_area, step.max_area), [*map(math.exp, step.log_aspect_ratio)]
    value = "random" if step.per_pixel else "random-color" if step.rand_color else 0
    counts = step.min_count, step.max_count
    return RandomErasing(step.probability, areas, ratio, value, count=counts)


def _on_levels(steps: Iterable[Any], is_tensor: bool = False) -> list[Op]:
    """Some steps give other pixels for a tensor than for a PIL image."""
    steps = [each for step in steps for each in _steps_of(step) if _name_of(each) != "RGB"]
    _require(all(_name_of(each) in _ON_LEVELS for each in steps))
    return [_ON_LEVELS[_name_of(each)](each, is_tensor) for each in steps]


def _filter(given: Any) -> str:
    """`random` stands for timm's choice of two."""
    if isinstance(given, tuple | list):
        _require(sorted(map(_filter, given)) == ["bicubic", "bilinear"])
        return "random"
    if isinstance(given, int):
        return _PILLOWS_FILTERS.get(given, "")
    return str(getattr(given, "value", given))


def _is_v2(step: Any) -> bool:
    return ".v2." in type(step).__module__


def _resizing(step: Any, is_tensor: bool) -> str:
    name = _filter(step.interpolation)
    if not is_tensor:  # Pillow antialiases whatever it is told.
        return _RESIZING_OF_PILLOW.get(name, name)
    _require(name.startswith("nearest") or getattr(step, "antialias", True))
    if _is_v2(step) and name == "bicubic":  # It resizes levels as Pillow does, and v1 floats.
        return _RESIZING_OF_PILLOW[name]
    return _RESIZING_OF_TENSORS.get(name, name)


def _sampling(step: Any, is_tensor: bool) -> dict[str, Any]:
    """The arguments that all ops which turn share."""
    name = _filter(step.interpolation)
    _require(not is_tensor or name != "bicubic")
    name = name if is_tensor else _TURNING_OF_PILLOW.get(name, name)
    return {"interpolation": name, "fill": None if step.fill is None else _fill(step)}


def _fill(step: Any) -> Any:
    _require(not isinstance(step.fill, dict))
    return step.fill or 0


def _resize(step: Any, is_tensor: bool) -> Op:
    _require(step.size)
    return Resize(step.size, step.max_size, _resizing(step, is_tensor))


def _random_resized_crop(step: Any, is_tensor: bool) -> Op:
    return RandomResizedCrop(step.size, step.scale, step.ratio, _resizing(step, is_tensor))


def _random_crop(step: Any, _: bool) -> Op:
    padding: Any = step.padding or 0
    if padding and _is_v2(step):
        left, right, top, bottom = padding
        padding = left, top, right, bottom
    elif padding and step.pad_if_needed:  # It would mirror its own padding.
        _require(step.padding_mode in ("constant", "edge"))
    return RandomCrop(step.size, padding, step.pad_if_needed, _fill(step), step.padding_mode)


def _pad(step: Any, _: bool) -> Op:
    return Pad(padding=step.padding, fill=_fill(step), padding_mode=step.padding_mode)


def _color_jitter(step: Any, is_tensor: bool) -> Op:
    ranges = (getattr(step, name) or 0 for name in ("brightness", "contrast", "saturation", "hue"))
    return ColorJitter(*ranges, pillow=bool(step.hue) and not is_tensor)


def _grayscale(step: Any, _: bool) -> Op:
    _require(step.num_output_channels == 3)
    return RandomGrayscale(1)


def _random_rotation(step: Any, is_tensor: bool) -> Op:
    _require(step.center is None)
    return RandomRotation(step.degrees, expand=step.expand, **_sampling(step, is_tensor))


def _random_affine(step: Any, is_tensor: bool) -> Op:
    _require(step.center is None)
    moves = step.degrees, step.translate, step.scale, step.shear
    return RandomAffine(*moves, **_sampling(step, is_tensor))


def _random_choice(step: Any, is_tensor: bool) -> Op:
    choices = [_on_levels([each], is_tensor) for each in step.transforms]
    return RandomChoice(
        [ops[0] if len(ops) == 1 else RandomApply(ops, 1) for ops in choices], step.p
    )


def _timms_rand_augment(step: Any, is_tensor: bool) -> Op:
    timm, changes = sys.modules[type(step).__module__], list(step.ops)
    _require(changes and not is_tensor)
    for each in changes:
        _require(_name_of(each) == "timm.AugmentOp")
        name = getattr(each, "name", None)
        _require(each.aug_fn is timm.NAME_TO_OP.get(name))
        _require(each.level_fn is timm.LEVEL_TO_ARG.get(name))
    first, *others = (
        {
            "magnitude": each.magnitude,
            "magnitude_std": each.magnitude_std,
            "max_magnitude": each.magnitude_max or 10,
            "p": each.prob,
            "translate": each.hparams.get("translate_pct", 0.45),
            "interpolation": _filter(each.kwargs["resample"]),
            "fill": each.kwargs["fillcolor"],
        }
        for each in changes
    )
    # Pillow takes one number for a packed colour, not for a grey.
    _require(all(each == first for each in others) and np.size(first["fill"]) == 3)
    names = [each.name for each in changes]
    return TimmRandAugment(step.num_layers, transforms=names, weights=step.choice_weights, **first)


# Each takes the step, and whether that is given a tensor.
_ON_LEVELS: dict[str, Callable[[Any, bool], Op]] = {
    "Resize": _resize,
    "CenterCrop": lambda step, _: CenterCrop(step.size),
    "RandomCrop": _random_crop,
    "Pad": _pad,
    "RandomResizedCrop": _random_resized_crop,
    "timm.RandomResizedCropAndInterpolation": _random_resized_crop,
    "RandomHorizontalFlip": lambda step, _: RandomFlip(step.p),
    "RandomVerticalFlip": lambda step, _: RandomVerticalFlip(step.p),
    "ColorJitter": _color_jitter,
    "Grayscale": _grayscale,
    "RandomGrayscale": lambda step, _: RandomGrayscale(step.p),
    "RandomSolarize": lambda step, _: RandomSolarize(step.threshold, step.p),
    "GaussianBlur": lambda step, _: GaussianBlur(step.kernel_size, step.sigma),
    "RandomRotation": _random_rotation,
    "RandomAffine": _random_affine,
    "RandomPerspective": lambda step, is_tensor: RandomPerspective(
        step.distortion_scale, step.p, **_sampling(step, is_tensor)
    ),
    "RandAugment": lambda step, is_tensor: RandAugment(
        step.num_ops, step.magnitude, step.num_magnitude_bins, **_sampling(step, is_tensor)
    ),
    "timm.RandAugment": _timms_rand_augment,
    "TrivialAugmentWide": lambda step, is_tensor: TrivialAugmentWide(
        step.num_magnitude_bins, **_sampling(step, is_tensor)
    ),
    "RandomApply": lambda step, is_tensor: RandomApply(
        _on_levels(step.transforms, is_tensor), step.p
    ),
    "RandomChoice": _random_choice,
}


def _of_processor(processor: Any) -> list[Op]:
    def sides(size: Any) -> Any:
        given = {name: side for name, side in dict(size).items() if side}
        if given.keys() == {"shortest_edge"}:
            return given["shortest_edge"]
        _require(given.keys() == {"height", "width"})
        return given["height"], given["width"]

    def does(what: str) -> bool:
        return bool(getattr(processor, f"do_{what}", False))

    _require(type(processor).__name__.partition("ImageProcessor")[0] in _PROCESSORS)
    _require(
        does("rescale") and math.isclose(processor.rescale_factor, 1 / 255) and not does("pad")
    )
    ops: list[Op] = []
    if does("resize"):
        # Its backends differ on the other filters.
        _require((name := _filter(processor.resample)) in ("bilinear", "bicubic"))
        ops.append(Resize(sides(processor.size), None, _RESIZING_OF_PILLOW.get(name, name)))
    if does("center_crop"):
        _require(isinstance(size := sides(processor.crop_size), tuple))
        # It pads a smaller image otherwise than the op does.
        _require(does("resize") and np.all(np.greater_equal(sides(processor.size), size)))
        ops.append(CenterCrop(size, rounding="down"))
    statistics = (processor.image_mean, processor.image_std) if does("normalize") else (0, 1)
    return [*ops, Normalize(*statistics)]
