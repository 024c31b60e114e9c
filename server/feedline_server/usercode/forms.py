"""The fields that users' code gives: learned from a few fixed samples, then held to."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from feedline.errors import DataError, SpecError
from feedline.fields import Array
from feedline.wire.layout import check_size
from feedline_server.sources.base import Samples, ragged_of
from feedline_server.usercode.runner import Outcome, bytes_of

_PROBES = 16
# Of a sample that passes through users' code, the most that the worker has in hand at once.
COPIES = 3
# Fields with these names follow the geometry of later ops, and vary in length by their nature.
KINDS = {
    "boxes": "boxes",
    "classes": "per-box",
    "labels": "per-box",
    "iscrowd": "per-box",
    "area": "per-box",
}


class _Form(NamedTuple):
    dtype: np.dtype[np.generic]
    # -1 where it varies.
    shape: tuple[int, ...]


def probe_ids(size: int) -> Array:
    return np.unique(np.linspace(0, size - 1, _PROBES).astype(np.int64))


class Forms:
    def __init__(
        self,
        target: str,
        probes: Sequence[Outcome],
        ragged: Collection[str],
        image_field: str = "image",
    ) -> None:
        self._image_field = image_field
        self._target = target
        good = [each for each in probes if not isinstance(each, str)]
        if not good:
            raise DataError(f"every sample that was tried failed. The first: {probes[0]}")
        if unknown := [name for name in ragged if name not in good[0]]:
            raise SpecError(f"ragged names {unknown[0]!r}, but {target} gives {', '.join(good[0])}")
        self._forms = {}
        for name in good[0]:
            arrays = [each[name] for each in good if name in each]
            # An empty list tells neither its type nor its other dimensions.
            arrays = [array for array in arrays if array.size] or arrays
            shape = arrays[0].shape
            if name == "boxes":
                shape = (-1, 4)
            elif (
                name in ragged
                or ("boxes" in good[0] and name in KINDS)
                or any(a.shape != shape for a in arrays)
            ):
                shape = (-1,) * len(shape)
            dtype = np.result_type(*arrays)
            if dtype == np.float64 and all(array.dtype != dtype for array in arrays):
                dtype = np.dtype(np.float32)  # Whole numbers among floats.
            self._forms[name] = _Form(np.dtype(np.float32) if name == "boxes" else dtype, shape)
        image = self._forms.get(image_field)
        # Only then can Feedline's own ops follow.
        self._has_pixels = bool(
            image and image.dtype == np.uint8 and len(image.shape) == 3
        ) and all(each[image_field].shape[-1:] == (3,) for each in good if image_field in each)

    def collate(self, outcomes: Sequence[Outcome], failures: dict[int, str]) -> Samples:
        samples = Samples(None, {}, failures=failures)
        rows = []
        for row, outcome in enumerate(outcomes):
            if fault := outcome if isinstance(outcome, str) else self._fault(outcome):
                failures.setdefault(row, fault)
            rows.append({} if row in failures or isinstance(outcome, str) else outcome)
        check_size(bytes_of(rows))
        for name, (dtype, shape) in self._forms.items():
            blank = np.zeros([max(side, 0) for side in shape], dtype)
            arrays = [
                each[name] if each and each[name].ndim == len(shape) else blank for each in rows
            ]
            if name == self._image_field and self._has_pixels:
                samples.images = arrays
                samples.fixed_size = None if -1 in shape else (shape[1], shape[0])
            elif name == "mask" and self._has_pixels and len(shape) == 2:
                samples.masks, samples.mask_dtype = arrays, dtype.name
            elif -1 in shape:
                samples.columns[name] = ragged_of(arrays, dtype, len(shape))
            else:
                samples.columns[name] = np.array(arrays, dtype).reshape(len(arrays), *shape)
        return samples

    def _fault(self, fields: dict[str, Array]) -> str | None:
        """Raises for what is the pipeline's fault, which must not be skipped."""
        if fields.keys() != self._forms.keys():
            return f"it has the fields {list(fields)}, and others have {list(self._forms)}"
        for name, (dtype, shape) in self._forms.items():
            array = fields[name]
            if (
                name in KINDS
                and "boxes" in fields
                and array.ndim
                and array.shape[:1] != fields["boxes"].shape[:1]
            ):
                return f"its boxes are {fields['boxes'].shape}, but its {name} {array.shape}"
            if -1 in shape and not array.size:
                continue
            if array.ndim != len(shape) or any(
                s not in (-1, n) for s, n in zip(shape, array.shape, strict=True)
            ):
                raise SpecError(
                    f"{self._target} gave {name!r} the shape {array.shape}, and the samples tried "
                    f"at the start {shape}; if its sizes vary, pass ragged=[{name!r}]"
                )
            if array.dtype != dtype and dtype.kind != "f" and (array.astype(dtype) != array).any():
                raise SpecError(
                    f"{self._target} gave {name!r} as {array.dtype}, and before as {dtype}"
                )
        return None
