"""Gives each field its kind: the declared one, else its source's, else the one its name implies."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from feedline._declarations import KIND_NAMES, pairs_of
from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.codecs.libraries import NPY_MAGIC, BadImageError
from feedline_server.kinds.base import KINDS, MisfitError, holds_bytes
from feedline_server.kinds.defaults import PER_BOX_NAMES, by_name, with_looks
from feedline_server.kinds.keypoints import objects_in
from feedline_server.kinds.number_files import numbers_in
from feedline_server.kinds.raster import check_channels
from feedline_server.kinds.spatial import SpatialKind, spatial_fields
from feedline_server.schema import (
    FILE,
    NUMBERS,
    SPARSE,
    UNRELATED,
    Field,
    Probe,
    Schema,
    hollow,
    of_kind,
)

# In a probe: an array with the size of the fields that a Map was not given.
FRAME = ".frame"
_START_BYTES = 4096
# The kinds that text can be of. For any other, its characters would be taken for numbers.
_OF_TEXT = ("text", "class", "plain", "per-box")
_TEXT_REMEDIES = {"tokens": 'declare it as "text", and use Tokenize'} | dict.fromkeys(
    ("image", "raster", "mask", "instance-masks", "audio", "video"),
    "text is not a file's contents. Only a Table reads paths, and only one from each cell",
)


class Declared(NamedTuple):
    kind: str
    classes: tuple[str, ...] = ()
    flip_pairs: tuple[tuple[int, int], ...] | None = ()
    follows: str = ""
    # Whether it only carries a field's kind over a Map, which may have made it something else.
    is_carried: bool = False
    ignore: float | None = None
    channels: int | None = None

    @classmethod
    def carried_from(cls, field: Field) -> Declared:
        ignore = field.fill if field.kind == "mask" and not field.has_default_fill else None
        return cls(field.kind, field.classes, field.flip_pairs, field.follows or "", True, ignore)


def declared_in(messages: Sequence[pb.Declaration]) -> dict[str, Declared]:
    return {
        each.field: Declared(
            KIND_NAMES[each.kind],
            tuple(each.classes),
            tuple(pairs_of(each)),
            each.follows,
            ignore=each.ignore if each.HasField("ignore") else None,
            channels=each.channels if each.HasField("channels") else None,
        )
        for each in messages
    }


def probe_of(sample: Mapping[str, Array], kinds: Mapping[str, str], exif: bool) -> Probe:
    """A file that one of `kinds` decodes is given by its header, and any other by its start."""
    probe = {}
    for name, values in sample.items():
        if not holds_bytes(values):
            probe[name] = hollow(values.shape, values.dtype)
            continue
        with contextlib.suppress(BadImageError):  # It will be reported at its own step.
            outline = _outline_of(values.tobytes(), kinds.get(name), exif)
            probe[name] = (
                values[:_START_BYTES].copy()
                if outline is None
                else hollow(outline.shape, outline.dtype)
            )
    return probe


def _outline_of(data: bytes, kind_name: str | None, exif: bool) -> Array | None:
    # The header of an undeclared array tells whether it looks spatial.
    kind = KINDS[kind_name or ("raster" if data.startswith(NPY_MAGIC) else "plain")]
    if kind.takes_number_files:
        with contextlib.suppress(ValueError):
            return numbers_in(data)
    return kind.outline(data, exif)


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
    schema = dict(kept or {}) | stored
    for name in filter(declared.__contains__, stored):
        values = [probe[name] for probe in probes if name in probe]
        is_per_box = bool(declared[name].follows) or (
            name in PER_BOX_NAMES
            and "boxes" in schema
            and len(stored[name].shape) > stored[name].is_text
        )
        schema[name] = _as_declared(stored[name], declared[name], is_per_box, values, origin)
    schema = by_name(schema, probes, image_name, may_reorder=not kept)
    for name in stored:
        field = schema[name]
        follows = _boxes_for(field, schema, declared, probes)
        field = _with_fill(field, declared.get(name, Declared("")))
        multiple = _multiple_of(field, schema, probes)
        schema[name] = replace(field, follows=follows, multiple=multiple)
    return with_looks(schema, stored, probes)


def _as_declared(
    field: Field, declared: Declared, is_per_box: bool, probes: list[Array], origin: str
) -> Field:
    kind, classes, flip_pairs = declared[:3]
    # ImageMasks gives uint8 by default. Once declared, such a mask has the type of its files.
    if kind == field.kind and not (flip_pairs or (kind == "mask" and field.dtype == np.uint8)):
        return replace(field, is_declared=True)
    wanted = Field(
        field.name,
        field.dtype,
        (-1,) if field.encoding == FILE else field.shape,
        kind,
        fill=field.fill if kind in ("mask", "tokens") else None,
        has_default_fill=field.has_default_fill and kind == "mask",
        classes=classes,
        flip_pairs=flip_pairs,
        follows="" if is_per_box and kind == "class" else None,
        is_declared=True,
        is_text=field.is_text,
        is_file=field.is_file,
    )
    if field.encoding == FILE:
        wanted = replace(wanted, dtype=np.dtype(np.uint8))
    decoded = [each for each in probes if not holds_bytes(each)]
    if KINDS[kind].takes_number_files and holds_bytes(wanted) and decoded:
        probes = [each for each in decoded if each.size] or decoded
        dtype = np.dtype(np.result_type(*probes).name)
        wanted = replace(wanted, dtype=dtype, shape=(-1,) * probes[0].ndim, encoding=NUMBERS)
    try:
        if field.encoding == SPARSE:
            raise MisfitError("a sparse field can only be plain")
        if declared.is_carried and not KINDS[kind].outlasts_a_map(field):
            raise MisfitError
        if field.is_text and wanted.encoding != NUMBERS and kind not in _OF_TEXT:
            raise MisfitError(_TEXT_REMEDIES.get(kind, "its characters are not that kind's values"))
        result = KINDS[kind].typed(wanted, probes)
        if kind == "raster":
            check_channels(result, probes, declared.channels)
        return result
    except MisfitError as error:
        if declared.is_carried:
            has_follower = KINDS[kind].follower is not None
            return replace(
                field, kind="plain", looks_like=kind * has_follower, must_follow=has_follower
            )
        raise SpecError(f"{origin} gives {field}, which cannot be {kind}: {error}") from None


def _with_fill(field: Field, declared: Declared) -> Field:
    """A Map may have changed a field's type, so that its source's fill no longer fits."""
    fill, dtype = field.fill, field.dtype
    if declared.ignore is not None and field.kind == "mask":
        if np.array(declared.ignore).astype(dtype) == declared.ignore:
            return replace(field, fill=declared.ignore, has_default_fill=False)
        if not declared.is_carried:
            raise SpecError(
                f"ignore={declared.ignore} does not fit {field}; store it in a wider type"
            )
    if fill is None or (dtype.kind in "iu" and np.array(fill).astype(dtype) != fill):
        is_mask = field.kind == "mask"
        return replace(field, fill=KINDS[field.kind].default_fill(dtype), has_default_fill=is_mask)
    return field


def _boxes_for(
    field: Field, schema: Schema, declared: Mapping[str, Declared], probes: Sequence[Probe]
) -> str | None:
    """The boxes that have as many entries. Among several, those declared last before the field."""
    candidates, own = of_kind(schema, "boxes"), declared.get(field.name, Declared(""))
    if own.follows and own.follows not in candidates and not own.is_carried:
        raise SpecError(f"{field.name!r} is to follow {own.follows!r}, which is no field of boxes")
    if own.follows in candidates:
        return own.follows
    need = "always" if field.follows is not None else KINDS[field.kind].of_boxes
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
    count_of = objects_in if field.kind == "keypoints" else len
    agreeing = [
        count_of(probe[field.name]) == probe[boxes].size // 4
        for probe in probes
        if field.name in probe and boxes in probe
    ]
    return sum(agreeing) / len(agreeing) if agreeing else 1


def _multiple_of(field: Field, schema: Schema, probes: Sequence[Probe]) -> tuple[int, int] | None:
    kind, first = KINDS[field.kind], next(iter(spatial_fields(schema)), "")
    if not isinstance(kind, SpatialKind) or field.name == first:
        return 1, 1
    first_kind = KINDS[schema[first].kind]
    assert isinstance(first_kind, SpatialKind)
    found: Counter[tuple[int, int]] = Counter()
    for probe in probes:
        frame = probe.get(FRAME, probe.get(first))
        if frame is not None and field.name in probe:
            own, base = kind.size_of(probe[field.name]), first_kind.size_of(frame)
            if own and base:
                (across, odd_x), (down, odd_y) = map(divmod, own, base)
                found[UNRELATED if odd_x or odd_y else (across, down)] += 1
    whole = [multiple for multiple in found if multiple != UNRELATED]
    if not whole:
        # An undeclared mask must have its image's size, and each sample where it has not fails.
        return UNRELATED if found and (field.is_declared or field.kind != "mask") else (1, 1)
    return whole[0] if len(whole) == 1 else None
