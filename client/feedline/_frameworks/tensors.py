"""From a batch's arrays to torch's tensors."""

from __future__ import annotations

import contextlib
import copy
from collections import UserDict
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.errors import SpecError
from feedline.fields import Csr, Ragged
from feedline.loader.device import Pending, Steps, Uploader, card_of

# Torch warns unless it is told whether to check. Before version 2 it cannot be told.
_UNCHECKED: dict[str, Any] = (
    {"check_invariants": False} if hasattr(torch.sparse, "check_sparse_tensor_invariants") else {}
)


class TorchUploader(Uploader):
    def __init__(self, device: str) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            raise SpecError(f"device={device!r} needs a GPU, and torch finds none")
        self._stream = torch.cuda.Stream(card_of(device))  # type: ignore[no-untyped-call]

    def begin(self, values: Any) -> Pending:
        """Also takes whatever a `collate_fn` has made."""

        def twin(value: Any) -> Any:
            return self._twin(value, steps) if _is_plain(value) else value

        def move_the_rest() -> Any:
            # On the trainer's stream, which must own the memory that an object's `to` takes.
            torch.cuda.set_stream(trainers)
            return moved(copied(), trainers.device)

        if not isinstance(values, Collated):
            return super().begin(values)
        steps: Steps = []
        trainers = torch.cuda.current_stream(self._stream.device)
        copied = self._after(steps, with_each(values.output, "to", twin))
        return self._copier.submit(move_the_rest).result

    def _empty_like(self, array: Any) -> Any:
        if isinstance(array, torch.Tensor):
            return torch.empty_like(array, device=self._stream.device)
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        return torch.empty(array.shape, dtype=dtype, device=self._stream.device)

    def _mark(self) -> Any:
        return torch.cuda.current_stream(self._stream.device).record_event()

    @contextlib.contextmanager
    def _on_side_stream(self, after: Any) -> Iterator[None]:
        torch.cuda.set_stream(self._stream)  # For good, so that this thread never uses card 0.
        self._stream.wait_event(after)
        try:
            # Tensors that the trainer made in inference mode can be written only in that mode.
            with torch.inference_mode():
                yield
        finally:
            self._stream.synchronize()

    def _copy(self, target: Any, source: Any) -> None:
        target.copy_(to_torch(source), non_blocking=True)

    def _take(self, table: Any, levels: Any, channels: Any, out: Any) -> None:
        torch.index_select(table, 0, (levels + channels).view(-1), out=out.view(-1))


class Collated(NamedTuple):
    output: Any


def _is_plain(value: Any) -> bool:
    """Whether it is a tensor on the host, of which a copy of the values is all."""
    if type(value) is not torch.Tensor or value.device.type != "cpu":
        return False
    is_special = value.requires_grad or value.is_quantized or value.is_nested
    return value.layout == torch.strided and not is_special


def to_torch(value: Any) -> Any:
    if isinstance(value, Csr):
        indptr, indices, data = map(to_torch, (value.indptr, value.indices, value.data))
        return torch.sparse_csr_tensor(indptr, indices, data, value.shape, **_UNCHECKED)
    if not isinstance(value, Ragged):
        return value if isinstance(value, torch.Tensor) else torch.from_numpy(value)
    samples = to_torch(value.values).split_with_sizes(value.shapes.prod(axis=1).tolist())
    if value.shapes.shape[1] == 1:
        return list(samples)
    return [flat.view(shape) for flat, shape in zip(samples, value.shapes.tolist(), strict=True)]


def with_each(value: Any, method: str, change: Callable[[Any], Any]) -> Any:
    """Changes whatever has a method, such as `to`, among nested dicts, lists and tuples."""
    # Transformers' batches are UserDicts, whose `to` only passes on to their values.
    if hasattr(value, method) and not isinstance(value, UserDict):
        return change(value)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        twin.update({key: with_each(each, method, change) for key, each in value.items()})
        return twin
    if isinstance(value, list | tuple):
        parts = [with_each(each, method, change) for each in value]
        return getattr(value, "_make", type(value))(parts)
    return value


def moved(value: Any, device: Any) -> Any:
    return with_each(value, "to", lambda each: each.to(device))
