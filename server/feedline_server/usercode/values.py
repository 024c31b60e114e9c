"""Between the Python values that users' code takes and gives, and named arrays."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from PIL import Image

from feedline.fields import Array
from feedline.spec.declarations import item_kind
from feedline_server.codecs.libraries import loss_in_range, rgb_of
from feedline_server.usercode.policy import Call

_HUGGING_FACE_DECODER = "datasets.features._torchcodec", "AudioDecoder"
# The kinds for which bytes are a file.
_OF_FILES = ("image", "raster", "mask", "instance-masks", "audio", "video")


class TextBytes(np.ndarray[Any, np.dtype[np.uint8]]):
    """The UTF-8 of a string, which as a plain array could not be told from a file or numbers."""


class Items(list[Array]):
    """One sample's value of a list field."""


def as_given(sample: dict[str, Any], call: Call) -> dict[str, Any]:
    """Text becomes a string, JSON its value, and a list field a Python list."""

    def value_of(values: Array, form: str) -> Any:
        if not form:
            return values
        return json.loads(values.tobytes()) if form == "json" else values.tobytes().decode(form)

    return sample | {
        name: [value_of(each, form) for each in sample[name]]
        if is_list
        else value_of(sample[name], form)
        for name, form, is_list in call.inputs
    }


def fields_of(item: Any, call: Call) -> dict[str, Any]:
    if not isinstance(item, Mapping):
        first, *rest = _parts_of(item, call)
        is_image = isinstance(first, Image.Image) or len(getattr(first, "shape", ())) == 3
        item = {"image" if is_image else "data": first}
        for place, value in enumerate(rest, 1):
            name = "label" if place == 1 else f"field{place}"
            if place == 1 and is_image and _sides(value) == _sides(first):
                name = "mask"
            item.update(value if isinstance(value, Mapping) else {name: value})
    kinds = dict(call.kinds)
    return {
        str(name): _field(name, value, kinds.get(name, ""), call)
        for name, value in _with_sounds_unpacked(item, kinds).items()
    }


def _field(name: str, value: Any, kind: str, call: Call) -> Array | Items:
    is_texts = isinstance(value, list) and value and all(isinstance(each, str) for each in value)
    if not (item := item_kind(kind) or ("text" if is_texts and not kind else "")):
        return _array(name, value, kind, name in call.images)
    if value is None:
        return Items()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name!r} is declared as {kind}, but is a {type(value).__name__}")
    return Items(_array(name, each, item, item == "image") for each in value)


def _with_sounds_unpacked(item: Mapping[Any, Any], kinds: Mapping[str, str]) -> dict[Any, Any]:
    """Hugging Face's data sets give samples with their rate, in a dict or in a decoder."""
    fields = {}
    for name, value in item.items():
        is_decoder = (type(value).__module__, type(value).__name__) == _HUGGING_FACE_DECODER
        is_dict = isinstance(value, Mapping) and {"array", "sampling_rate"} <= {*value}
        if is_decoder or (is_dict and kinds.get(name) != "json"):
            is_taken = "sample_rate" in item or "sample_rate" in fields
            fields[name] = value["array"]
            fields[f"{name}_sample_rate" if is_taken else "sample_rate"] = value["sampling_rate"]
        else:
            fields[name] = value
    return fields


def _parts_of(item: Any, call: Call) -> list[Any]:
    """A tuple within a tuple gives a part for each member, unless it makes one array."""
    if not isinstance(item, tuple | list):
        return [item]
    # An object's list of numbers is one array. A named factory's has a field for each number.
    if call.pickle and isinstance(item, list) and all(isinstance(e, Real | list) for e in item):
        return [item]
    return [
        part for each in item for part in (_parts_of(each, call) if _is_uneven(each) else [each])
    ]


def _is_uneven(value: Any) -> bool:
    if not isinstance(value, tuple):
        return False
    return any(map(_is_uneven, value)) or len({getattr(each, "shape", ()) for each in value}) > 1


def _array(name: str, value: Any, kind: str, is_rgb: bool) -> Array:
    if kind == "json" and not isinstance(value, bytes):
        value = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_as_list)
    if isinstance(value := _as_declared(value, kind), str):
        _check_text(name, value, kind)
        return np.frombuffer(value.encode(), np.uint8).view(TextBytes)
    if isinstance(value, Image.Image):
        value = _as_rgb(name, value) if is_rgb else value
    elif isinstance(value, bytes):
        value = np.frombuffer(value, np.uint8)
    elif hasattr(value, "asnumpy"):
        value = value.asnumpy()
    elif isinstance(value, float):
        value = np.float32(value)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        remedy = "" if kind else '; declare it as "json", or as a list such as "list[image]"'
        raise TypeError(
            f"the field {name!r} is a {type(value).__name__}, not numbers, text or bytes{remedy}"
        )
    return (
        array.astype(np.float32) if isinstance(value, list) and array.dtype.kind == "f" else array
    )


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    return value.tolist()


def _check_text(name: str, text: str, kind: str | None) -> None:
    if kind in _OF_FILES or (kind == "tokens" and not text.lstrip().startswith("[")):
        remedy = "tokenize it" if kind == "tokens" else "for a path, give the file's bytes"
        raise TypeError(f"{name!r} is declared as {kind}, but is the text {text!r:.60}; {remedy}")


def _as_rgb(name: str, image: Image.Image) -> Any:
    if image.mode[0] in "IF" and (loss := loss_in_range(np.asarray(image))):
        raise ValueError(f'the image {name!r} {loss}; to keep it whole, `declare` it as a "raster"')
    return rgb_of(image)


def _sides(value: Any) -> tuple[int, ...]:
    return (
        value.size[::-1]
        if isinstance(value, Image.Image)
        else tuple(getattr(value, "shape", ())[:2])
    )


def _as_declared(value: Any, kind: str | None) -> Any:
    """torchvision's tensors say how they are laid out, which is not always as their kind is."""
    shape = tuple(getattr(value, "shape", ()))
    is_torchvisions = type(value).__module__.startswith("torchvision.")
    if kind == "boxes" and is_torchvisions and hasattr(value, "format"):
        boxes = np.array(value, np.float32)
        if value.format.name == "CXCYWH":
            boxes[:, :2] -= boxes[:, 2:] / 2
        if value.format.name in ("XYWH", "CXCYWH"):
            boxes[:, 2:] += boxes[:, :2]
        return boxes
    if len(shape) != 3:
        return value
    is_chw = kind == "image" and shape[0] in (1, 3) and shape[2] > 4
    if is_chw or (kind in ("image", "raster") and is_torchvisions):
        return np.moveaxis(np.asarray(value), 0, 2)
    return value[0] if kind == "mask" and shape[0] == 1 and shape[2] > 1 else value
