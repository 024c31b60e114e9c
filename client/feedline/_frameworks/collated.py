"""A torch data set's batches, collated by the worker's processes and used where they arrive."""

from __future__ import annotations

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import Subset, default_collate
from torch.utils.data._utils import worker
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from feedline.fields import Array
from feedline.spec.code import array_of, signature_of
from feedline.wire.layout import ALIGNMENT

# Smaller arrays are copied in the trainer, so that keeping labels does not keep the images.
_LARGE_BYTES = 1 << 16
_PADDING = bytes(ALIGNMENT)


class Collator:
    """What the worker's process calls for each step: see `usercode/steps.py` in the server."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any] | None,
        unbatched: str,
        workers: int,
        worker_init_fn: Callable[[int], object] | None,
    ) -> None:
        """With no `collate_fn`, the samples go to the trainer as they are."""
        self._dataset, self._collate, self._unbatched = dataset, collate_fn, unbatched
        self._workers, self._worker_init = workers, worker_init_fn
        # With no workers, torch's has one state in the trainer, and here each process has its own.
        self.may_have_state = not workers and collate_fn not in (None, default_collate)

    def begin(self, number: int) -> None:
        """In each process, with its number. With worker info, torch would collate more slowly."""
        if self._worker_init is not None:
            given: dict[str, Any] = {"num_workers": self._workers, "seed": torch.initial_seed()}
            info = worker.WorkerInfo(id=number % self._workers, dataset=self._dataset, **given)
            worker._worker_info = info
            try:
                self._worker_init(info.id)
            finally:
                worker._worker_info = None

    @property
    def together(self) -> Callable[[list[int]], Any] | None:
        """`__getitems__`. A Subset has one in any case, which would only hide each sample."""
        if self._unbatched:
            return self.sample if self._unbatched == "list" else None  # type: ignore[return-value]
        inner = self._dataset
        while type(inner) is Subset:
            inner = inner.dataset
        if not getattr(inner, "__getitems__", None):
            return None
        return getattr(self._dataset, "__getitems__", None)

    @property
    def sample(self) -> Callable[[int], Any]:
        return self._dataset.__getitem__  # type: ignore[no-any-return]

    def collated(self, samples: Any) -> list[Any]:
        """The bytes of their batch, in parts."""
        if self._collate is None:
            return self.uncollated(samples)
        if self._collate is default_collate and not self._unbatched:
            ways = {**default_collate_fn_map, torch.Tensor: _stacked}
            return _parts_of((True, collate(samples, collate_fn_map=ways)))
        return _parts_of((True, self._collate(self._given(samples))))

    def uncollated(self, samples: Any) -> list[Any]:
        return _parts_of((False, self._given(samples)))

    def look_for_state(self, rehearse: Callable[[], object]) -> None:
        """A function that changes itself on every call is left to the trainer.

        Its first call may only fill a cache.
        """
        self.may_have_state, signatures = False, []
        for _ in range(2):
            rehearse()
            signatures.append(signature_of(self._collate))
        if signatures[0] != signatures[1]:
            self._collate = None

    def _given(self, samples: Any) -> Any:
        return samples[0] if self._unbatched == "number" else samples


def loaded(data: Array) -> tuple[bool, Any]:
    """Whether it is collated, and the batch or its samples. Large arrays are views of `data`.

    It comes from this process's private server, as only that takes an object.
    """
    count = int.from_bytes(data[:8].data, "little")
    start, parts = _aligned(8 + 8 * count), []
    for size in data[8 : 8 + 8 * count].view("<i8").tolist():
        parts.append(data[start : start + size].data)
        start += _aligned(size)
    found: tuple[bool, Any] = pickle.loads(parts[0], buffers=parts[1:])
    return found


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class _Rows:
    """Stands for a stack of tensors. They are sent end to end, so they need no stacking."""

    def __init__(self, rows: list[Array]) -> None:
        self.rows = rows


def _stacked(tensors: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = tensors[0]
    form = torch.Tensor, first.dtype, first.shape
    is_large = first.layout == torch.strided and not first.is_nested
    if is_large and first.numel() * first.element_size() >= _LARGE_BYTES // 2:
        alike = (each for each in tensors if (type(each), each.dtype, each.shape) == form)
        rows = [array_of(each) for each in alike if each.is_contiguous()]
        if len(rows) == len(tensors) and all(each is not None for each in rows):
            return _Rows(rows)  # type: ignore[arg-type]
    return collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Each large array is set aside, as the list of its parts."""

    def __init__(self, file: io.BytesIO, large: list[list[Any]]) -> None:
        self._stacks: dict[int, list[Array]] = {}
        super().__init__(file, 5, functools.partial(_is_small, self._stacks, large))

    def reducer_override(self, part: Any) -> Any:
        kind = type(part)
        if kind is _Rows:
            self._stacks[id(marker := pickle.PickleBuffer(part.rows[0].data))] = part.rows
            return _tensor_in, (
                marker,
                part.rows[0].dtype.str,
                (len(part.rows), *part.rows[0].shape),
            )
        if kind is torch.Tensor:
            # torch's own way is slow, and takes all the storage that a row is a view of.
            if (array := array_of(part)) is None or vars(part):
                return part.detach().clone().__reduce_ex__(5)
            if not array.size:
                return functools.partial(torch.empty, dtype=part.dtype), (array.shape,)
            if array.flags.c_contiguous:
                return _tensor_in, (pickle.PickleBuffer(array.data), array.dtype.str, array.shape)
            # It keeps the order of its axes in memory, such as channels last.
            axes = np.argsort([-each for each in array.strides], kind="stable").tolist()
            return _permuted, (part.permute(axes).contiguous(), np.argsort(axes).tolist())
        if part is _tensor_in:
            return NotImplemented
        if isinstance(part, type) and _is_a_copy(part):
            return _class_named, (part.__module__, part.__qualname__)
        return super().reducer_override(part)


def _is_small(stacks: dict[int, list[Array]], large: list[list[Any]], buffer: Any) -> bool:
    if rows := stacks.pop(id(buffer), None):
        large.append([each.data.cast("B") for each in rows])
    elif len(raw := buffer.raw()) >= _LARGE_BYTES:
        large.append([raw])
    else:
        return True
    return False


def _is_a_copy(kind: type) -> bool:
    """Whether it is of the trainer's script. Sent back whole, it would overwrite the original."""
    is_known = kind.__module__ != "__main__" and kind.__module__ in sys.modules
    return not is_known and "<locals>" not in kind.__qualname__


def _parts_of(value: Any) -> list[Any]:
    large: list[list[Any]] = []
    _Pickler(file := io.BytesIO(), large).dump(value)
    sections = [[file.getbuffer()], *large]
    sizes = [sum(map(len, each)) for each in sections]
    head = np.array([len(sizes), *sizes], "<i8").tobytes()
    parts: list[Any] = []
    for section, size in zip([[head], *sections], [len(head), *sizes], strict=True):
        parts += [*section, _PADDING[: -size % ALIGNMENT]]
    return parts


def _tensor_in(buffer: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    data = bytearray(buffer) if type(buffer) is bytes else buffer  # Tensors are writable.
    return torch.from_numpy(np.ndarray(shape, dtype, data))


def _permuted(tensor: Any, axes: list[int]) -> Any:
    return tensor.permute(axes)


def _class_named(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))
