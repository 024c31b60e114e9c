"""Gives each field its type: the declared one, else its source's, else the one its name implies.

All the guessing is here. It ends in a type, which may be `Ambiguous`, or in an error.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.spec.declarations import item_kind, kind_of, pairs_of
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.codecs.arrays import hollow, is_image_file
from feedline_server.codecs.libraries import NPY_MAGIC, BadImageError
from feedline_server.types.base import (
    TYPES,
    Ambiguous,
    BoxAligned,
    Declared,
    Encoding,
    Field,
    List,
    MisfitError,
    Plain,
    Schema,
    Sparse,
    Untyped,
    field_of,
    holds_bytes,
    is_file,
    of_type,
)
from feedline_server.types.boxes import Boxes, PerBox
from feedline_server.types.classes import Class
from feedline_server.types.image import Image
from feedline_server.types.json_arrays import items_in, numbers_in
from feedline_server.types.keypoints import Keypoints, objects_in
from feedline_server.types.masks import Mask
from feedline_server.types.raster import Raster, check_channels
from feedline_server.types.spatial import UNRELATED, Picture, PixelType, spatial_fields
from feedline_server.types.text import PaddedTexts, Text
from feedline_server.types.tokens import Tokens

# One sample that was tried at the start. Its arrays have their shapes and types, but no values.
# A list has a Python list of them.
Probe: TypeAlias = dict[str, Any]
# In a probe: an array with the size of the fields that a Map was not given.
FRAME = ".frame"
# Beside a field named "boxes", these have one entry for each box.
PER_BOX_NAMES = ("classes", "labels", "iscrowd", "area")
# What an ambiguous field may look like, apart from a kind.
IMAGE_FILES, CHANNELS_FIRST = "the files of images", "an image with its channels first"
_START_BYTES, _PROBED_ITEMS = 4096, 16
# The kinds that text can be of. For any other, its characters would be taken for numbers.
_OF_TEXT = ("text", "json", "class", "plain", "per-box")
_TEXT_REMEDIES = {"tokens": 'declare it as "text", and use Tokenize'} | dict.fromkeys(
    ("image", "raster", "mask", "instance-masks", "audio", "video"),
    "text is not a file's contents. Only a Table reads paths: one from each cell, or for a list "
    "kind, those in a column of lists",
)


_WORDS_FOR_KEYPOINTS = ("point", "joint", "landmark", "kpt", "pose", "polygon")
_TELLING_SIDE = 16


def declared_in(messages: Sequence[pb.Declaration]) -> dict[str, Declared]:
    return {
        each.field: Declared(
            kind_of(each),
            tuple(each.classes),
            tuple(pairs_of(each)),
            each.follows,
            each.ignore if each.HasField("ignore") else None,
            each.channels if each.HasField("channels") else None,
        )
        for each in messages
    }


def probe_of(sample: Mapping[str, Any], kinds: Mapping[str, str], exif: bool) -> Probe:
    """A file that one of `kinds` decodes is given by its header, and any other by its start."""
    probe: Probe = {}
    for name, values in sample.items():
        kind = kinds.get(name, "")
        # A bad sample will be reported at its own step.
        with contextlib.suppress(BadImageError, ValueError):
            if item := item_kind(kind) or ("text" if isinstance(values, list) else ""):
                first = itertools.islice(items_in(values, item), _PROBED_ITEMS)
                probe[name] = [_outline_of(np.asarray(each), item, exif) for each in first]
            else:
                probe[name] = _outline_of(values, kind, exif)
    return probe


def _outline_of(values: Array, kind: str, exif: bool) -> Array:
    if not holds_bytes(values):
        return hollow(values.shape, values.dtype)
    data, outline = values.tobytes(), None
    # The header of an undeclared array tells whether it looks spatial.
    type_ = TYPES[kind or ("raster" if data.startswith(NPY_MAGIC) else "plain")]()
    if type_.takes_number_files:
        with contextlib.suppress(ValueError):
            outline = numbers_in(data)
    outline = type_.outline(data, exif) if outline is None else outline
    return values[:_START_BYTES].copy() if outline is None else hollow(outline.shape, outline.dtype)


def typed(
    stored: Schema,
    declared: Mapping[str, Declared],
    probes: Sequence[Probe],
    origin: str,
    kept: Schema | None = None,
    image_name: str = "image",
) -> Schema:
    """Types what a source or a Map gives. `kept` are the fields that a Map was not given.

    `origin` names the source or the Map, for messages.
    """
    if unknown := [n for n, each in declared.items() if n not in stored and not each.is_carried]:
        raise SpecError(
            f"{unknown[0]!r} is declared as {declared[unknown[0]].kind}, but {origin} gives the "
            f"fields {', '.join(stored)}"
        )
    whole = dict(kept or {}) | stored
    lists = {
        name: field
        for name, field in whole.items()
        if isinstance(field.type, List)
        or (name in stored and name in declared and item_kind(declared[name].kind))
    }
    singles = {name: field for name, field in whole.items() if name not in lists}
    new = [name for name in stored if name in singles]
    schema = _typed(singles, new, declared, probes, origin, image_name, may_reorder=not kept)
    if not lists:
        return schema
    schema = whole | schema | _typed_lists(lists, stored, declared, probes, origin)
    _check_lists(schema)
    return schema


def _typed(
    schema: Schema,
    new: Sequence[str],
    declared: Mapping[str, Declared],
    probes: Sequence[Probe],
    origin: str,
    image_name: str = "",
    may_reorder: bool = False,
) -> Schema:
    """Types the `new` fields among those of one picture."""
    schema = dict(schema)
    for name in filter(declared.__contains__, new):
        field, values = schema[name], [probe[name] for probe in probes if name in probe]
        has_entries = len(field.shape) > isinstance(field.type, Text)
        is_per_box = bool(declared[name].follows) or (
            name in PER_BOX_NAMES and "boxes" in schema and has_entries
        )
        schema[name] = _as_declared(field, declared[name], is_per_box, values, origin)
    schema = _by_names(schema, probes, image_name, may_reorder)
    for name in new:
        field = _with_fill(schema[name], declared.get(name, Declared("")))
        if isinstance(field.type, BoxAligned):
            field = field.with_type(follows=_boxes_for(field, schema, declared, probes))
        if isinstance(field.type, PixelType):
            field = field.with_type(multiple=_multiple_of(field, schema, probes))
        schema[name] = field
    return _with_looks(schema, new, probes)


def _typed_lists(
    lists: Schema,
    stored: Schema,
    declared: Mapping[str, Declared],
    probes: Sequence[Probe],
    origin: str,
) -> Schema:
    """Each is typed as a field of its items. Lists of annotations go with the first of pictures."""
    kinds = {n: (declared[n].kind if n in declared else f.type.kind) for n, f in lists.items()}
    types = {name: TYPES[item_kind(kind) or kind] for name, kind in kinds.items()}
    annotations = [
        name
        for name, each in types.items()
        if (each.has_place and not issubclass(each, Picture))
        or each is PerBox
        or (name in declared and declared[name].follows)
    ]
    pixels = [name for name, each in types.items() if issubclass(each, PixelType)]
    first = next(iter([n for n in pixels if n not in annotations] + pixels + annotations), "")
    leaders = {name: first if name in annotations else name for name in lists}
    schema = {}
    for leader in dict.fromkeys(leaders.values()):
        names = sorted((n for n in lists if leaders[n] == leader), key=leader.__ne__)
        if not (new := [name for name in names if name in stored]):
            continue
        if new != names:
            raise SpecError(f"{origin} gives {new[0]!r}, so {names} must be among its fields=")
        items = [
            dict(zip(names, each, strict=False))
            for probe in probes
            for each in zip(*(probe.get(name, ()) for name in names), strict=False)
        ]
        own = {
            name: declared.get(name, Declared(""))._replace(kind=types[name].name) for name in names
        }
        fields = {name: _stored_item(lists[name], own[name], items, origin) for name in names}
        for name, item in _typed(fields, names, own, items, origin).items():
            is_json = not isinstance(lists[name].type, List) and holds_bytes(lists[name])
            schema[name] = replace(item, type=List(item.type, is_json, leader), is_declared=True)
    return schema


def _stored_item(field: Field, declared: Declared, items: Sequence[Probe], origin: str) -> Field:
    """A source that knows of no lists holds one as a JSON array, or along its first axis."""
    if isinstance(field.type, List):
        return field.item
    if not field.shape or isinstance(field.type, Sparse) or field.encoding == Encoding.FILE:
        raise SpecError(f"{origin} gives {field}, which is not a list of {declared.kind}")
    if not holds_bytes(field):
        return replace(field, shape=field.shape[1:])
    numbers = [each[field.name] for each in items if not holds_bytes(each[field.name])]
    if not numbers:
        return field_of(field.name, np.uint8, (-1,), Text())
    numbers = [each for each in numbers if each.size] or numbers
    return field_of(field.name, np.result_type(*numbers), (-1,) * numbers[0].ndim)


def _check_lists(schema: Schema) -> None:
    """Annotations must be listed as their pictures are, or they would get another geometry."""
    lists = {name: field.item for name, field in schema.items() if isinstance(field.type, List)}
    singles = {name: field for name, field in schema.items() if name not in lists}
    for own, other, remedy in (
        (lists, singles, 'Several for one image are "instance-masks", "boxes" or "keypoints"'),
        (singles, lists, 'Declare it as a list too, or as "plain" to keep it as it is'),
    ):
        placed = [name for name, field in own.items() if field.type.has_place]
        if placed and not of_type(own, Picture) and (pictures := of_type(other, Picture)):
            raise SpecError(
                f"{schema[placed[0]]} cannot follow {schema[pictures[0]]}, as only one of them is "
                f"a list. {remedy}"
            )
    for name in lists:
        if f"{name}_counts" in schema:
            raise SpecError(f"the list {name!r} adds the field '{name}_counts'; rename one of them")


def _as_declared(
    field: Field, declared: Declared, is_per_box: bool, probes: list[Array], origin: str
) -> Field:
    cls, is_text = TYPES[declared.kind], isinstance(field.type, Text)
    # ImageMasks gives uint8 by default. Once declared, such a mask has the type of its files.
    is_retyped = is_text or declared.flip_pairs or (cls is Mask and field.dtype == np.uint8)
    if declared.kind == field.type.kind and not is_retyped:
        return replace(field, is_declared=True)
    is_encoded = field.encoding == Encoding.FILE
    wanted = Field(
        field.name,
        cls.from_declaration(declared, field),
        np.dtype(np.uint8) if is_encoded else field.dtype,
        (-1,) if is_encoded else field.shape,
        field.fill if cls in (Mask, Tokens) else None,
        Encoding.NAMES if is_text and cls is Class else Encoding.NONE,
        is_declared=True,
    )
    if is_per_box and cls is Class:
        wanted = wanted.with_type(follows="")
    decoded = [each for each in probes if not holds_bytes(each)]
    if cls.takes_number_files and holds_bytes(wanted) and decoded:
        probes = [each for each in decoded if each.size] or decoded
        dtype, shape = np.dtype(np.result_type(*probes).name), (-1,) * probes[0].ndim
        wanted = replace(wanted, dtype=dtype, shape=shape, encoding=Encoding.NUMBERS)
    try:
        if isinstance(field.type, Sparse):
            raise MisfitError("a sparse field can only be plain")
        if declared.is_carried and not wanted.type.outlasts_a_map(field):
            raise MisfitError
        if is_text and wanted.encoding != Encoding.NUMBERS and cls.name not in _OF_TEXT:
            otherwise = "its characters are not that kind's values"
            raise MisfitError(_TEXT_REMEDIES.get(cls.name, otherwise))
        result = wanted.type.typed(wanted, probes)
        if cls is Raster:
            check_channels(result, probes, declared.channels)
        return result
    except MisfitError as error:
        if not declared.is_carried:
            raise SpecError(
                f"{origin} gives {field}, which cannot be {cls.name}: {error}"
            ) from None
        if is_text:
            return field
        is_moved = cls.has_place or cls is PerBox
        return replace(field, type=Ambiguous(looks_like=cls.name) if is_moved else Plain())


def _with_fill(field: Field, declared: Declared) -> Field:
    """A Map may have changed a field's dtype, so that its source's fill no longer fits."""
    fill, dtype, is_mask = field.fill, field.dtype, isinstance(field.type, Mask)
    if declared.ignore is not None and is_mask:
        if np.array(declared.ignore).astype(dtype) == declared.ignore:
            return replace(field, fill=declared.ignore).with_type(has_default_fill=False)
        if not declared.is_carried:
            raise SpecError(
                f"ignore={declared.ignore} does not fit {field}; store it in a wider type"
            )
    if fill is None or (dtype.kind in "iu" and np.array(fill).astype(dtype) != fill):
        field = replace(field, fill=field.type.default_fill(dtype))
        return field.with_type(has_default_fill=True) if is_mask else field
    return field


def _boxes_for(
    field: Field, schema: Schema, declared: Mapping[str, Declared], probes: Sequence[Probe]
) -> str | None:
    """The boxes that have as many entries. Among several, those declared last before the field."""
    candidates, own = of_type(schema, Boxes), declared.get(field.name, Declared(""))
    if own.follows and own.follows not in candidates and not own.is_carried:
        raise SpecError(f"{field.name!r} is to follow {own.follows!r}, which is no field of boxes")
    if own.follows in candidates:
        return own.follows
    need = "always" if field.follows is not None else field.type_as(BoxAligned).finds_boxes
    if field.follows in candidates or not need:
        return field.follows
    order = list(declared)
    earlier = order[: order.index(field.name)] if field.name in order else []
    candidates.sort(key=lambda name: -earlier.index(name) if name in earlier else 1)
    agreement = {name: _agreement(field, name, probes) for name in candidates}
    best = max(candidates, key=agreement.__getitem__, default=None)
    if best is None and need == "always" and field.is_declared and not own.is_carried:
        raise SpecError(f"{field.name!r} is declared as per-box, but no field is declared as boxes")
    return best if best and (need == "always" or agreement[best] > 0.5) else None


def _agreement(field: Field, boxes: str, probes: Sequence[Probe]) -> float:
    """The share of the probes in which a field has one entry for each box."""
    count_of = objects_in if isinstance(field.type, Keypoints) else len
    agreeing = [
        count_of(probe[field.name]) == probe[boxes].size // 4
        for probe in probes
        if field.name in probe and boxes in probe
    ]
    return sum(agreeing) / len(agreeing) if agreeing else 1


def _multiple_of(field: Field, schema: Schema, probes: Sequence[Probe]) -> tuple[int, int] | None:
    if field.name == (first := spatial_fields(schema)[0]):
        return 1, 1
    own_type, first_type = field.type_as(PixelType), schema[first].type_as(PixelType)
    found: Counter[tuple[int, int]] = Counter()
    for probe in probes:
        frame = probe.get(FRAME, probe.get(first))
        if frame is not None and field.name in probe:
            own, base = own_type.size_of(probe[field.name]), first_type.size_of(frame)
            if own and base:
                (across, odd_x), (down, odd_y) = map(divmod, own, base)
                found[UNRELATED if odd_x or odd_y else (across, down)] += 1
    whole = [multiple for multiple in found if multiple != UNRELATED]
    if not whole:
        # An undeclared mask must have its image's size, and each sample where it has not fails.
        return (
            UNRELATED if found and (field.is_declared or not isinstance(own_type, Mask)) else (1, 1)
        )
    return whole[0] if len(whole) == 1 else None


def _by_names(
    schema: Schema, probes: Sequence[Probe], image_name: str, may_reorder: bool
) -> Schema:
    """Gives a type to each field that has none."""
    schema, image = dict(schema), schema.get(image_name)
    image = image if image and isinstance(image.type, Untyped) else None
    if image and _is_rgb(image, probes):
        schema[image_name] = replace(image, type=Image(), shape=(*image.shape[:2], 3))
    has_pixels = bool(spatial_fields(schema))
    # The boxes come first, as the meaning of other names depends on them.
    for name in sorted(schema, key=lambda name: name != "boxes"):
        if isinstance(schema[name].type, Untyped | Text) and not schema[name].is_declared:
            schema[name] = _by_name(schema[name], schema, probes, has_pixels)
    if image and has_pixels and isinstance(schema[image_name].type, Plain) and len(image.shape) > 1:
        # It is not RGB uint8, and its masks and boxes must not move without it.
        is_chw = any(p[image_name].shape[:1] in ((1,), (3,)) for p in probes if image_name in p)
        look = CHANNELS_FIRST if is_chw and len(image.shape) == 3 else "raster"
        schema[image_name] = replace(schema[image_name], type=Ambiguous(looks_like=look))
    spatial = [schema[name] for name in spatial_fields(schema)]
    if may_reorder and not any(field.is_declared for field in spatial):
        spatial.sort(key=lambda field: not isinstance(field.type, Image))
        return {field.name: field for field in spatial} | schema
    return schema


def _is_rgb(field: Field, probes: Sequence[Probe]) -> bool:
    shapes = [probe[field.name].shape for probe in probes if field.name in probe]
    return field.dtype == np.uint8 and len(field.shape) == 3 and all(s[-1:] == (3,) for s in shapes)


def _by_name(field: Field, schema: Schema, probes: Sequence[Probe], has_pixels: bool) -> Field:
    name, ndim, is_text = field.name, len(field.shape), isinstance(field.type, Text)
    if name == "mask" and has_pixels and ndim == 2 and not is_text:
        return replace(field, type=Mask())
    has_corners = all(p[name].shape[1:] in ((), (0,), (4,)) for p in probes if name in p)
    if name == "boxes" and field.is_ragged and ndim == 2 and has_corners and not is_text:
        return replace(field, type=Boxes(), shape=(-1, 4))
    if name in PER_BOX_NAMES and field.is_ragged and "boxes" in of_type(schema, Boxes):
        return replace(field, type=PerBox(follows="boxes"))
    if name in ("boxes", *PER_BOX_NAMES) and "boxes" in schema and field.fill is None:
        field = replace(field, fill=Boxes().default_fill(field.dtype))
    has_image_names = isinstance(field.type, Untyped) and field.type.holds_images
    # A list of numbers named "mask" is an attention mask, which has nothing to do with pixels.
    is_mask = ndim > 1 or has_image_names or _holds_images(field, probes)
    if name in ("boxes", "keypoints") or (name in ("mask", "masks") and is_mask):
        look = "instance-masks" if name == "masks" else name
        return replace(field, type=Ambiguous(is_file(field), looks_like=look))
    if has_image_names:
        return replace(field, type=Ambiguous(True, looks_like=IMAGE_FILES))
    if is_text:
        return field if ndim == 1 else replace(field, type=PaddedTexts())
    return replace(field, type=Tokens() if name == "tokens" else Plain(is_file(field)))


def _with_looks(schema: Schema, names: Collection[str], probes: Sequence[Probe]) -> Schema:
    """Marks those of the named fields that are plain but look spatial or per-box."""
    schema = dict(schema)
    for name in names if spatial_fields(schema) else ():
        field = schema[name]
        if type(field.type) in (Plain, PaddedTexts) and not field.is_declared:
            if look := _look_of(field, schema, probes):
                schema[name] = replace(field, type=Ambiguous(is_file(field), looks_like=look))
        elif isinstance(field.type, Class) and field.is_ragged and field.follows is None:
            schema[name] = field.with_type(may_follow=bool(_look_of(field, schema, probes)))
    return schema


def _look_of(field: Field, schema: Schema, probes: Sequence[Probe]) -> str:
    if _holds_images(field, probes):
        return IMAGE_FILES
    first = spatial_fields(schema)[0]
    size_of = schema[first].type_as(PixelType).size_of
    present = [probe for probe in probes if field.name in probe and probe[field.name].size]
    sized = [(p[field.name], size) for p in present if first in p and (size := size_of(p[first]))]
    looks = [_spatial_look(values, size) for values, size in sized]
    if any(looks) and (all(looks) or any(_has_sides(*each) for each in sized)):
        return min(filter(None, looks))
    name, widths = field.name.lower(), {probe[field.name].shape[1:][-1:] for probe in present}
    if widths in ({(2,)}, {(3,)}) and any(word in name for word in _WORDS_FOR_KEYPOINTS):
        return "keypoints"
    if "box" in name and present and all(p[field.name].shape[-1:] == (4,) for p in present):
        return "boxes"
    for boxes in of_type(schema, Boxes) if present and field.shape else ():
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
