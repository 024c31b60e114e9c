"""What the arguments of each source and op may be."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits

_LARGEST_FLOAT = 3e38


def member_of(wrapper: Any) -> Any:
    """The message that a Source or an Op holds."""
    kind = wrapper.WhichOneof("kind")
    if kind is None:
        raise SpecError(
            f"this server does not know a {wrapper.DESCRIPTOR.name} of the pipeline; "
            "upgrade it to the client's version"
        )
    return getattr(wrapper, kind)


def check_member(member: Any) -> None:
    """Checks the arguments of one source or op."""
    try:
        _CHECKS[type(member)](member)
    except SpecError as error:
        raise SpecError(f"{member.DESCRIPTOR.name}: {error}") from None


def check_name(what: str, name: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= limits.NAME_LENGTH and name.isprintable()):
        raise SpecError(
            f"{what} must be 1 to {limits.NAME_LENGTH} printable characters, not {name!r:.300}"
        )


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise SpecError(f"{name} must be from {low} to {high}, not {value}")


def check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise SpecError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _numbers(
    name: str, values: Sequence[float], counts: tuple[int, ...], low: float, high: float
) -> None:
    if len(values) not in counts:
        raise SpecError(f"{name} takes {' or '.join(map(str, counts))} numbers, not {len(values)}")
    for value in values:
        check_range(name, value, low, high)


def _interval(name: str, values: Sequence[float], low: float, high: float) -> None:
    _numbers(name, values, (2,), low, high)
    if values[0] > values[1]:
        raise SpecError(f"{name} must be (smallest, largest), not {tuple(values)}")


def _size(size: Sequence[int]) -> None:
    _numbers("size", size, (1, 2), 1, limits.SIDE)
    if size[0] * size[-1] > limits.PIXELS:
        raise SpecError(f"size {size[0]} by {size[-1]} is over the limit of {limits.PIXELS} pixels")


def _fill(fill: Sequence[float]) -> None:
    _numbers("fill", fill, (1, 3), -_LARGEST_FLOAT, _LARGEST_FLOAT)


def _paths(**paths: str) -> None:
    """The first is required."""
    for place, (name, path) in enumerate(paths.items()):
        if (path or place == 0) and (not path.startswith(("/", "s3://")) or "\0" in path):
            raise SpecError(f"{name} must be an absolute path or an s3:// URL, not {path!r}")


def _image_folder(source: pb.ImageFolder) -> None:
    _paths(root=source.root)
    if len(set(source.classes)) < len(source.classes):
        raise SpecError("classes names a class twice")


def _random_resized_crop(op: pb.RandomResizedCrop) -> None:
    _size(op.size)
    _interval("scale", op.scale, 0, 1e6)
    _interval("ratio", op.ratio, 1e-6, 1e6)
    check_choice("interpolation", op.interpolation, "bilinear", "bicubic")


def _resize(op: pb.Resize) -> None:
    _size(op.size)
    check_choice("interpolation", op.interpolation, "bilinear", "bicubic")
    if op.HasField("max_size"):
        if len(op.size) == 2:
            raise SpecError("max_size needs size to be one number, the short side")
        check_range("max_size", op.max_size, op.size[0], limits.SIDE)


def _random_crop(op: pb.RandomCrop) -> None:
    _size(op.size)
    _numbers("padding", op.padding, (1, 2, 4), 0, limits.SIDE)
    _fill(op.fill)


def _crop(op: pb.Crop) -> None:
    _size([op.height, op.width])
    _numbers("x and y", [op.x, op.y], (2,), -limits.PIXELS, limits.PIXELS)


def _normalize(op: pb.Normalize) -> None:
    _numbers("mean", op.mean, (1, 3), -math.inf, math.inf)
    if not all(abs(mean) <= 1 for mean in op.mean):
        raise SpecError(f"mean is on the 0 to 1 scale; divide {list(op.mean)} and std by 255")
    _numbers("std", op.std, (1, 3), 1e-6, 1e6)
    check_choice("dtype", op.dtype, "float32", "float16")
    check_choice("layout", op.layout, "CHW", "HWC")


def _image_masks(source: pb.ImageMasks) -> None:
    _paths(images=source.images)
    _paths(masks=source.masks)
    check_choice("dtype", source.dtype, "uint8", "int32", "int64")
    if source.dtype == "uint8" and not 0 <= source.ignore <= 255:
        raise SpecError(f'ignore={source.ignore} does not fit uint8; pass dtype="int64"')
    check_range("ignore", source.ignore, -(1 << 31), (1 << 31) - 1)


def _text_lines(source: pb.TextLines) -> None:
    _paths(path=source.path, tokenizer=source.tokenizer, vocabulary=source.vocabulary_of)
    if sum(map(bool, (source.tokenizer, source.vocabulary, source.vocabulary_of))) > 1:
        raise SpecError("give a tokenizer or a vocabulary, not both")
    if source.ByteSize() > limits.SPEC_BYTES:
        raise SpecError("this vocabulary is too large to send; pass the training text's path")
    if len(set(source.vocabulary)) < len(source.vocabulary):
        raise SpecError("the vocabulary has a word twice")


def _coco(source: pb.Coco) -> None:
    _paths(annotations=source.annotations)
    _paths(images=source.images)


def _lib_svm(source: pb.LibSVM) -> None:
    _paths(path=source.path)
    if source.HasField("num_features"):
        check_range("num_features", source.num_features, 1, 1 << 62)


def _random_iou_crop(op: pb.RandomIoUCrop) -> None:
    _interval("the scale", [op.min_scale, op.max_scale], 0, 1)
    _interval("the aspect ratio", [op.min_aspect_ratio, op.max_aspect_ratio], 0, 1e6)
    check_range("the number of sampler_options", len(op.sampler_options), 1, 100)
    _numbers("sampler_options", op.sampler_options, (len(op.sampler_options),), 0, 1e6)
    check_range("trials", op.trials, 1, 1000)


def _random_zoom_out(op: pb.RandomZoomOut) -> None:
    _fill(op.fill)
    _interval("side_range", op.side_range, 1, 100)
    check_range("p", op.p, 0, 1)


def _pad(op: pb.Pad) -> None:
    if bool(op.size) == op.HasField("multiple"):
        raise SpecError("give either a size or a multiple to pad to")
    _size(op.size or [op.multiple])
    _fill(op.fill)


def _web_dataset(source: pb.WebDataset) -> None:
    _paths(pattern=source.pattern)
    _field_names([field.name for field in source.fields])


def _field_names(names: Sequence[str]) -> None:
    for name in names:
        check_name("a field's name", name)
    if len(set(names)) < len(names) or any(name.startswith(".") for name in names):
        raise SpecError("the fields' names must differ, and not begin with a dot")


def _target(target: str) -> None:
    module, _, name = target.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise SpecError(f'{target!r} must be "module:name", of something at a module\'s top level')


def _color_jitter(op: pb.ColorJitter) -> None:
    for name in ("brightness", "contrast", "saturation"):
        _interval(name, getattr(op, name), 0, 1e3)
    _interval("hue", op.hue, -0.5, 0.5)


def _gaussian_blur(op: pb.GaussianBlur) -> None:
    _numbers("kernel_size", op.kernel_size, (1, 2), 1, 255)
    if not all(side % 2 for side in op.kernel_size):
        raise SpecError("kernel_size must be odd")
    _interval("sigma", list(op.sigma) * (2 if len(op.sigma) == 1 else 1), 1e-3, 1e6)


def _random_erasing(op: pb.RandomErasing) -> None:
    check_range("p", op.p, 0, 1)
    _interval("scale", op.scale, 0, 1)
    _interval("ratio", op.ratio, 1e-6, 1e6)
    _fill(op.value)


def _nested(ops: Sequence[pb.Op], *barred: type) -> None:
    for op in map(member_of, ops):
        if isinstance(op, (pb.Map, pb.Views, pb.Truncate, *barred)):
            raise SpecError(f"it cannot hold {type(op).__name__}")
        check_member(op)


def _random_apply(op: pb.RandomApply) -> None:
    check_range("p", op.p, 0, 1)
    _nested(op.ops, pb.Normalize)


def _views(op: pb.Views) -> None:
    check_range("the number of views", len(op.views), 1, limits.OPS)
    _field_names([view.name for view in op.views])
    for view in op.views:
        _nested(view.ops)


_CHECKS: dict[type, Callable[[Any], None]] = {
    pb.ImageFolder: _image_folder,
    pb.ImageList: lambda source: _paths(lst=source.lst, root=source.root),
    pb.RecordIO: lambda source: _paths(rec=source.rec, idx=source.idx),
    pb.RandomResizedCrop: _random_resized_crop,
    pb.Resize: _resize,
    pb.CenterCrop: lambda op: _size(op.size),
    pb.RandomCrop: _random_crop,
    pb.Crop: _crop,
    pb.RandomFlip: lambda op: check_range("p", op.p, 0, 1),
    pb.Normalize: _normalize,
    pb.Coco: _coco,
    pb.ImageMasks: _image_masks,
    pb.TextLines: _text_lines,
    pb.LibSVM: _lib_svm,
    pb.RandomIoUCrop: _random_iou_crop,
    pb.RandomZoomOut: _random_zoom_out,
    pb.Pad: _pad,
    pb.WebDataset: _web_dataset,
    pb.Parquet: lambda source: _paths(pattern=source.pattern),
    pb.Dataset: lambda source: _target(source.factory),
    pb.ColorJitter: _color_jitter,
    pb.RandomGrayscale: lambda op: check_range("p", op.p, 0, 1),
    pb.GaussianBlur: _gaussian_blur,
    pb.RandomErasing: _random_erasing,
    pb.RandomApply: _random_apply,
    pb.Views: _views,
    pb.Map: lambda op: _target(op.function),
    pb.Truncate: lambda op: check_range("length", op.length, 1, (1 << 31) - 1),
}
