"""What a field is taken for when nobody has declared it, and what it merely looks like."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.arrays import is_image_file
from feedline_server.kinds.base import KINDS, holds_bytes
from feedline_server.kinds.spatial import SpatialKind, spatial_fields
from feedline_server.schema import CHANNELS_FIRST, FILE, Field, Probe, Schema, of_kind

# Beside a field named "boxes", these have one entry for each box.
PER_BOX_NAMES = ("classes", "labels", "iscrowd", "area")
_WORDS_FOR_KEYPOINTS = ("point", "joint", "landmark", "kpt", "pose", "polygon")
_TELLING_SIDE = 16


def by_name(schema: Schema, probes: Sequence[Probe], image_name: str, may_reorder: bool) -> Schema:
    """Gives a kind to each field that has none."""
    schema, image = dict(schema), schema.get(image_name)
    if image and not image.kind and _is_rgb(image, probes):
        schema[image_name] = replace(image, kind="image", shape=(*image.shape[:2], 3))
    has_pixels = any(KINDS[field.kind].is_spatial for field in schema.values() if field.kind)
    # The boxes come first, as the meaning of other names depends on them.
    for name in sorted(schema, key=lambda name: name != "boxes"):
        if not schema[name].kind:
            schema[name] = _by_name(schema[name], schema, probes, has_pixels)
    if (
        image
        and not image.kind
        and has_pixels
        and schema[image_name].kind == "plain"
        and len(image.shape) > 1
    ):
        # It is not RGB uint8, and its masks and boxes must not move without it.
        is_chw = any(p[image_name].shape[:1] in ((1,), (3,)) for p in probes if image_name in p)
        look = CHANNELS_FIRST if is_chw and len(image.shape) == 3 else "raster"
        schema[image_name] = replace(schema[image_name], looks_like=look, must_follow=True)
    spatial = [schema[name] for name in spatial_fields(schema)]
    if may_reorder and not any(field.is_declared for field in spatial):
        spatial.sort(key=lambda field: field.kind != "image")
        return {field.name: field for field in spatial} | schema
    return schema


def _is_rgb(field: Field, probes: Sequence[Probe]) -> bool:
    shapes = [probe[field.name].shape for probe in probes if field.name in probe]
    return field.dtype == np.uint8 and len(field.shape) == 3 and all(s[-1:] == (3,) for s in shapes)


def _by_name(field: Field, schema: Schema, probes: Sequence[Probe], has_pixels: bool) -> Field:
    name, ndim = field.name, len(field.shape)
    if name == "mask" and has_pixels and ndim == 2 and not field.is_text:
        return replace(field, kind="mask")
    has_corners = all(p[name].shape[1:] in ((), (0,), (4,)) for p in probes if name in p)
    if name == "boxes" and field.is_ragged and ndim == 2 and has_corners and not field.is_text:
        return replace(field, kind="boxes", shape=(-1, 4))
    if name in PER_BOX_NAMES and field.is_ragged and "boxes" in of_kind(schema, "boxes"):
        return replace(field, kind="per-box", follows="boxes")
    if name in ("boxes", *PER_BOX_NAMES) and "boxes" in schema and field.fill is None:
        field = replace(field, fill=KINDS["boxes"].default_fill(field.dtype))
    field = replace(field, kind="tokens" if name == "tokens" and not field.is_text else "plain")
    # A list of numbers named "mask" is an attention mask, which has nothing to do with pixels.
    is_mask = ndim > 1 or bool(field.looks_like) or _holds_images(field, probes)
    if name in ("boxes", "keypoints") or (name in ("mask", "masks") and is_mask):
        kind = "instance-masks" if name == "masks" else name
        return replace(field, looks_like=kind, must_follow=True)
    return field


def with_looks(schema: Schema, names: Collection[str], probes: Sequence[Probe]) -> Schema:
    """Marks those of the named fields that are plain but look spatial or per-box."""
    schema = dict(schema)
    for name in names if spatial_fields(schema) else ():
        field = schema[name]
        if (field.kind == "plain" and not (field.is_declared or field.looks_like)) or (
            field.kind == "class" and field.is_ragged and field.follows is None
        ):
            schema[name] = replace(field, looks_like=_look_of(field, schema, probes))
    return schema


def _look_of(field: Field, schema: Schema, probes: Sequence[Probe]) -> str:
    if _holds_images(field, probes):
        return FILE
    first = spatial_fields(schema)[0]
    kind = KINDS[schema[first].kind]
    assert isinstance(kind, SpatialKind)
    present = [probe for probe in probes if field.name in probe and probe[field.name].size]
    sized = [
        (p[field.name], size) for p in present if first in p and (size := kind.size_of(p[first]))
    ]
    looks = [_spatial_look(values, size) for values, size in sized]
    if any(looks) and (all(looks) or any(_has_sides(*each) for each in sized)):
        return min(filter(None, looks))
    name, widths = field.name.lower(), {probe[field.name].shape[1:][-1:] for probe in present}
    if widths in ({(2,)}, {(3,)}) and any(word in name for word in _WORDS_FOR_KEYPOINTS):
        return "keypoints"
    if "box" in name and present and all(p[field.name].shape[-1:] == (4,) for p in present):
        return "boxes"
    for boxes in of_kind(schema, "boxes") if present and field.shape else ():
        pairs = [(p[field.name], p[boxes]) for p in probes if field.name in p and boxes in p]
        if pairs and all(len(values) == corners.size // 4 for values, corners in pairs):
            return "per-box"
    return ""


def _has_sides(values: Array, size: tuple[int, int]) -> bool:
    """Whether it has exactly this size, and one too large for that to be chance."""
    return min(size) >= _TELLING_SIDE and size[::-1] in itertools.pairwise(values.shape)


def _spatial_look(values: Array, size: tuple[int, int]) -> str:
    def fits(sides: tuple[int, ...]) -> bool:
        """Whether these are the first field's sides, made larger or smaller by a whole factor."""
        if len(sides) < 2:
            return False
        small, large = sorted([(sides[1], sides[0]), size])
        factor = large[0] // small[0]
        is_like = (small[0] * factor, small[1] * factor) == large
        return is_like and (small == size or (factor <= 8 and min(small) > 4))

    if values.ndim == 2 and fits(values.shape):
        return "raster" if values.dtype.kind == "f" else "mask"
    if values.ndim == 3 and fits(values.shape[:2]):
        return "image" if values.dtype == np.uint8 and values.shape[2] == 3 else "raster"
    if values.ndim == 3 and fits(values.shape[1:]):
        return CHANNELS_FIRST if values.dtype.kind == "f" else "instance-masks"
    if values.ndim == 4 and _has_sides(values, size):
        return "video"
    is_flat = values.shape == (size[0] * size[1],) and min(size) >= _TELLING_SIDE
    return "raster" if is_flat and not holds_bytes(values) else ""


def _holds_images(field: Field, probes: Sequence[Probe]) -> bool:
    found = [probe[field.name] for probe in probes if field.name in probe]
    return any(is_image_file(values.tobytes()) for values in found if holds_bytes(values))
