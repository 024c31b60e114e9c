"""The fields that users' code gives: learned from a few fixed samples, then held to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import DataError, SpecError
from feedline.fields import Array
from feedline.spec.code import shown
from feedline.spec.declarations import item_kind
from feedline.spec.parts import target_in
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.layout import Listed, check_size
from feedline_server.sources.base import Samples
from feedline_server.types.base import (
    TYPES,
    Declared,
    Field,
    List,
    Schema,
    field_of,
    holds_bytes,
    probe_ids,
    schema_of,
)
from feedline_server.types.inference import PER_BOX_NAMES
from feedline_server.types.text import Text
from feedline_server.usercode.policy import DATASET, MAP, Call, CodeFault
from feedline_server.usercode.runner import Outcome, bytes_of
from feedline_server.usercode.values import Items, TextBytes

# Of a sample that passes through users' code, the most that the worker has in hand at once.
COPIES = 3
# How many samples are tried, in rounds, while a list has been empty in all of them.
_SEARCHES = (64, 256, 1024, 4096)


def call_of(code: pb.Dataset | pb.Map, declared: Mapping[str, Declared], opening: str = "") -> Call:
    kinds = {"image": "image"} | {name: each.kind for name, each in declared.items()}
    images = tuple(name for name, kind in kinds.items() if kind == "image")
    # A Map may lay a field out anew on purpose, so a kind that is only carried converts nothing.
    # Only its kind tells that a value is JSON or a list, though.
    stated = tuple(
        (name, each.kind)
        for name, each in declared.items()
        if not each.is_carried or each.kind == "json" or item_kind(each.kind)
    )
    role = DATASET if isinstance(code, pb.Dataset) else MAP
    return Call(shown(target_in(code)), code.arguments, opening, images, stated, role, code.pickle)


def try_samples(
    size: int, outcomes_of: Callable[[Array], list[Outcome]], known: Collection[str] = ()
) -> list[Outcome]:
    """Tries a few samples. An empty list has no type, so it looks further for one that is not.

    `known` are the fields whose type is not in doubt.
    """
    probes = outcomes_of(tried := probe_ids(size))
    for count in _SEARCHES:
        untyped = _untyped(probes) - {"boxes", *known}
        ids = np.setdiff1d(probe_ids(size, count), tried) if untyped else tried[:0]
        if len(ids):
            more, tried = outcomes_of(ids), np.union1d(tried, ids)
            for name in sorted(untyped):
                filled = [each for each in _good(more) if _first_array(each.get(name)).size]
                probes += {_first_array(e[name]).dtype: e for e in reversed(filled)}.values()
    return probes


def _good(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    return [each for each in outcomes if not isinstance(each, str)]


def _first_array(value: Any) -> Array:
    """A list field's first item stands for it."""
    first = next(iter(value), None) if isinstance(value, Items) else value
    return np.empty(0, np.float32) if first is None else first


def _is_empty_list(array: Array) -> bool:
    return array.shape == (0,) and array.dtype == np.float32


def _untyped(probes: Sequence[Outcome]) -> set[str]:
    good = _good(probes)
    empty = (
        {name for name, value in each.items() if _is_empty_list(_first_array(value))}
        for each in good
    )
    return set.intersection(*empty) if good else set()


class Forms:
    def __init__(
        self,
        target: str,
        probes: Sequence[Outcome],
        ragged: Collection[str],
        declared: Mapping[str, Declared],
    ) -> None:
        self._target = target
        if not (good := _good(probes)):
            remedy = "\nFix that code" * isinstance(probes[0], CodeFault)
            raise DataError(f"every sample that was tried failed. The first: {probes[0]}{remedy}")
        if unknown := [name for name in ragged if name not in good[0]]:
            raise SpecError(f"ragged names {unknown[0]!r}, but {target} gives {', '.join(good[0])}")
        self._untyped = _untyped(probes)
        by_name = {name for name in good[0] if name not in declared}
        self._has_boxes = "boxes" in by_name
        self._per_box = [name for name in PER_BOX_NAMES if name in by_name and self._has_boxes]
        self.schema: Schema = schema_of(
            self._learn(name, good, name in ragged, declared.get(name)) for name in good[0]
        )

    def _learn(
        self, name: str, good: list[dict[str, Any]], is_ragged: bool, declared: Declared | None
    ) -> Field:
        if name == "boxes" and self._has_boxes:
            return field_of(name, np.float32, (-1, -1))
        every = [each[name] for each in good if name in each]
        if any(isinstance(each, Items) for each in every):
            return self._learn_list(name, every, is_ragged, declared)
        if all(isinstance(each, TextBytes) for each in every):
            return field_of(name, np.uint8, (-1,), Text())
        # An empty list tells neither its type nor its other dimensions.
        arrays = [array for array in every if array.size] or every
        shape = arrays[0].shape
        is_ragged |= name in self._per_box or any(array.shape != shape for array in every)
        if declared is not None and declared.kind != "plain":
            is_ragged |= TYPES[declared.kind].varies or holds_bytes(arrays[0])
            is_ragged |= bool(declared.follows) or (
                declared.kind == "class" and name in PER_BOX_NAMES
            )
        dtype = np.result_type(*arrays)
        if dtype == np.float64 and all(array.dtype != dtype for array in arrays):
            dtype = np.dtype(np.float32)  # Whole numbers among floats.
        if name in self._untyped and declared and declared.kind in ("tokens", "class"):
            dtype = np.dtype(np.int64)
        return field_of(name, dtype, (-1,) * len(shape) if is_ragged else shape)

    def _learn_list(
        self, name: str, every: list[Any], is_ragged: bool, declared: Declared | None
    ) -> Field:
        kind = item_kind(declared.kind) if declared else "text"
        if items := [{"": item} for each in every if isinstance(each, Items) for item in each]:
            item = self._learn("", items, is_ragged, Declared(kind))
        else:
            item = field_of(name, np.uint8, (-1,))
        return replace(item, name=name, type=List(item.type))

    def collate(self, outcomes: Sequence[Outcome], failures: dict[int, str]) -> Samples:
        """Each column is a list with an array for each sample."""
        rows = []
        for row, outcome in enumerate(outcomes):
            if fault := outcome if isinstance(outcome, str) else self._fault(outcome):
                failures.setdefault(row, fault)
            rows.append({} if row in failures or isinstance(outcome, str) else outcome)
        check_size(bytes_of(rows))
        samples = Samples({}, failures)
        for name, field in self.schema.items():
            blank = np.zeros(np.maximum(field.shape, 0).astype(int), field.dtype)
            if isinstance(field.type, List):
                lists = [each.get(name, ()) for each in rows]
                items = [a if a.ndim == blank.ndim else blank for each in lists for a in each]
                samples.columns[name] = Listed(items, np.array([*map(len, lists)], np.int64))
            else:
                samples.columns[name] = [
                    each[name] if each and each[name].ndim == blank.ndim else blank for each in rows
                ]
        return samples

    def _fault(self, fields: dict[str, Any]) -> str | None:
        """Raises for what is the pipeline's fault, which must not be skipped."""
        if fields.keys() != self.schema.keys():
            return CodeFault(
                f"from {self._target} it has the fields {list(fields)}, and others have "
                f"{list(self.schema)}"
            )
        for name in self._per_box:
            if isinstance(fields[name], Items):
                continue
            if fields[name].ndim and fields[name].shape[:1] != fields["boxes"].shape[:1]:
                return CodeFault(
                    f"its boxes are {fields['boxes'].shape}, but its {name} {fields[name].shape}"
                )
        for name, field in self.schema.items():
            value, is_list = fields[name], isinstance(field.type, List)
            if is_list != isinstance(value, Items) and len(np.atleast_1d(_first_array(value))):
                raise SpecError(
                    f"{self._target} gave {name!r} as a list of strings in only some samples; "
                    'declare it as "list[text]" or "json", and give it alike in all'
                )
            for array in value if is_list else [value]:
                if array.size or not field.is_ragged:
                    self._check(field, array)
        return None

    def _check(self, field: Field, array: Array) -> None:
        name, dtype, shape = field.name, field.dtype, field.shape
        if array.ndim != len(shape):
            raise SpecError(
                f"{self._target} gave {name!r} the shape {array.shape}, and {len(shape)} axes in "
                "another sample; give it the same number of axes in all, as by adding or "
                "averaging an axis of channels"
            )
        if any(side not in (-1, given) for side, given in zip(shape, array.shape, strict=True)):
            raise SpecError(
                f"{self._target} gave {name!r} the shape {array.shape}, and the samples tried "
                f"at the start {shape}; if its sizes vary, pass ragged=[{name!r}]"
            )
        # Floats may be rounded. But a list that was always empty is float32 by default alone.
        must_be_exact = dtype.kind != "f" or (name in self._untyped and array.dtype.kind in "iu")
        if array.dtype != dtype and must_be_exact and not _holds(dtype, array):
            raise SpecError(
                f"{self._target} gave {name!r} as {array.dtype}, and before as {dtype}; give it "
                "as a NumPy array of one type in every sample, even where it is empty"
            )


def _holds(dtype: np.dtype[np.generic], array: Array) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(dtype)
        return bool(((converted == array) & (converted.astype(array.dtype) == array)).all())
