"""Reconciles the fields and the class names of a data set's parts, or names their difference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.fields import Array
from feedline_server.types.audio import Audio
from feedline_server.types.base import Encoding, Field, List, Sparse, Untyped, holds_bytes
from feedline_server.types.keypoints import Keypoints
from feedline_server.types.text import Json, Text

_MOST_WARNINGS = 20
_OF_BOXES = (Encoding.SHARES, Encoding.ANNOTATED, Encoding.MIXED)


class DisagreementError(Exception):
    """The message says what to do."""


def common_field(one: Field, other: Field) -> Field:
    """A field that holds the samples of both, unchanged."""
    if isinstance(one.type, List) and isinstance(other.type, List):
        item = common_field(one.item, other.item)
        return replace(item, type=List(item.type))
    if isinstance(one.type, List) or isinstance(other.type, List):
        raise DisagreementError("only one of them is stored as a list; store it alike in both")
    if isinstance(one.type, Sparse) or isinstance(other.type, Sparse):
        return _common_sparse(one, other)
    if one == other:
        return one
    if getattr(one.type, "patches", None) != getattr(other.type, "patches", None):
        raise DisagreementError("give Chat the same image_patch, min_pixels and max_pixels in both")
    first, second = sorted(
        (one, other),
        key=lambda each: (each.encoding != Encoding.FILE, isinstance(each.type, Untyped)),
    )
    if None not in (one.fill, other.fill) and one.fill != other.fill:
        raise DisagreementError(f"they are padded with {one.fill} and {other.fill}; make that one")
    if isinstance(one.type, Keypoints) and isinstance(other.type, Keypoints):
        if one.shape != other.shape or len({one.type.joints, other.type.joints} - {""}) > 1:
            raise DisagreementError(
                "they have other joints; give both the same names, in one order"
            )
        joints = one.type.joints or other.type.joints
        return (one if one.type.flip_pairs else other).with_type(joints=joints)
    if first.encoding == Encoding.FILE:
        return _common_file(first, second)
    units = [f.type.unit for f in (one, other) if isinstance(f.type, Untyped) and f.type.unit]
    if len(set(units)) > 1:
        raise DisagreementError(
            f"one is in {units[0]} and the other in {units[1]}; give one Table all the files"
        )
    for own, given in ((one, other), (other, one)):
        if own.encoding in _OF_BOXES and not _is_bytes(given) and given.shape:
            return replace(own, encoding=Encoding.MIXED)
    if (
        (one.encoding, len(one.shape)) != (other.encoding, len(other.shape))
        or second.type.kind not in ("", first.type.kind)
        or _is_bytes(one) != _is_bytes(other)
    ):
        raise DisagreementError(
            'store it alike in both. If it holds names and numbers, `declare` it as a "class"'
        )
    if units and isinstance(first.type, Untyped):
        first = first.with_type(unit=units[0])
    if isinstance(first.type, Json) and first.type != second.type:
        first = first.with_type(is_valid=False)
    shape = one.shape if one.shape == other.shape else (-1,) * len(one.shape)
    return replace(first, dtype=_common_type(one, other), shape=shape)


def _common_sparse(one: Field, other: Field) -> Field:
    """Where the user has stated what its indices count from, that needs no check."""
    if isinstance(one.type, Sparse) and isinstance(other.type, Sparse) and one.shape == other.shape:
        guesses = {one.type.guessed_first_index, other.type.guessed_first_index} - {None}
        if len(guesses) < 2:
            return one.with_type(guessed_first_index=next(iter(guesses), None))
    raise DisagreementError("give both the same num_features and zero_based")


def _is_bytes(field: Field) -> bool:
    return isinstance(field.type, Text) or holds_bytes(field)


def _common_file(file: Field, other: Field) -> Field:
    """Files go with bytes, and with pixels that are already decoded."""
    if isinstance(other.type, Text):
        raise DisagreementError('if that text is paths, `declare` it, such as an "image"')
    is_pixels = len(other.shape) > 1 and (file.type.kind != "image" or other.dtype == np.uint8)
    if other.type.kind not in ("", file.type.kind) or not (_is_bytes(other) or is_pixels):
        if isinstance(file.type, Audio):
            raise DisagreementError("give the audio of both as files, or of both as samples")
        raise DisagreementError("give images as files, as PIL images or as uint8 HWC")
    if other.encoding == Encoding.FILE and other.type.kind:
        return replace(file, dtype=np.result_type(file.dtype, other.dtype))
    return file


def _common_type(one: Field, other: Field) -> np.dtype[np.generic]:
    kinds, dtype = {one.dtype.kind, other.dtype.kind}, np.result_type(one.dtype, other.dtype)
    if dtype.kind == "f" and "f" not in kinds:
        raise DisagreementError("no type of whole number holds both; store it alike")
    # As in one file, whose labels are float32 unless all are whole.
    is_label = one.name == "label" and np.float64 not in (one.dtype, other.dtype)
    return np.dtype(np.float32) if is_label and dtype.kind == "f" else dtype


def united_names(lists: Sequence[Sequence[str]]) -> list[str]:
    """The first list that has every name. Or else all of them, sorted if each list is."""
    every = list(dict.fromkeys(name for names in lists for name in names))
    longest = max(map(list, lists), key=len)
    if all(list(names) == longest[: len(names)] for names in lists):
        return longest
    if any(len(set(names)) < len(names) for names in lists):
        raise DisagreementError("one of them has a name twice, so they cannot be matched by name")
    whole = (list(names) for names in lists if len(names) == len(every))
    are_sorted = all(list(names) == sorted(names) for names in lists)
    return next(whole, sorted(every) if are_sorted else every)


def renumbering(names: Sequence[str], united: Sequence[str]) -> Array | None:
    """Each class's number among the united ones. None if they all keep theirs."""
    if list(names) == list(united[: len(names)]):
        return None
    places = {name: place for place, name in enumerate(united)}
    return np.array([places[name] for name in names], np.int64)


def renumbered(values: Array, numbers: Array) -> tuple[Array, Array]:
    """Also gives which of them are past the names. A negative one means no class, and stays."""
    is_named = (values >= 0) & (values < len(numbers))
    return np.where(is_named, numbers[values * is_named], values), values >= len(numbers)


def difference(names: Sequence[str], others: Sequence[str]) -> str:
    """Between two lists of names, for a message."""
    pairs = enumerate(zip(names, others, strict=False))
    for number, (name, other) in pairs:
        if name != other:
            return f"number {number} is {name[:60]!r} in one and {other[:60]!r} in the other"
    return f"one has {len(names)} and the other {len(others)}"


def shortened(warnings: list[str]) -> list[str]:
    """Many parts may all have the same fault."""
    distinct = list(dict.fromkeys(warnings))
    if (more := len(distinct) - _MOST_WARNINGS) > 1:
        return [*distinct[:_MOST_WARNINGS], f"the data set has {more} more warnings such as these"]
    return distinct
