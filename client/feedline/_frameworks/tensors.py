"""From a batch's arrays to torch's tensors."""

from __future__ import annotations

import copy
from collections.abc import MutableMapping
from typing import Any

import torch

from feedline.errors import SpecError
from feedline.fields import Array, Csr, Ragged
from feedline.loader.upload import Uploader, card_of


class TorchUploader(Uploader):
    def __init__(self, device: str) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            raise SpecError(f"device={device!r} needs a GPU, and torch finds none")
        self._stream = torch.cuda.Stream(card_of(device))  # type: ignore[no-untyped-call]

    def _empty_like(self, array: Array) -> Any:
        return torch.empty_like(torch.from_numpy(array), device=self._stream.device)

    def _mark(self) -> Any:
        return torch.cuda.current_stream(self._stream.device).record_event()

    def _copy(self, pairs: list[tuple[Any, Array]], after: Any) -> None:
        torch.cuda.set_stream(self._stream)  # For good, so that this thread never uses card 0.
        # Tensors that the trainer made in inference mode can be written only in that mode.
        with torch.inference_mode():
            self._stream.wait_event(after)
            for target, source in pairs:
                target.copy_(torch.from_numpy(source), non_blocking=True)
        self._stream.synchronize()


def to_torch(value: Any) -> Any:
    if isinstance(value, Csr):
        indptr, indices, data = map(to_torch, (value.indptr, value.indices, value.data))
        return torch.sparse_csr_tensor(indptr, indices, data, value.shape, check_invariants=False)
    if not isinstance(value, Ragged):
        return value if isinstance(value, torch.Tensor) else torch.from_numpy(value)
    samples = to_torch(value.values).split_with_sizes(value.shapes.prod(axis=1).tolist())
    if value.shapes.shape[1] == 1:
        return list(samples)
    return [flat.view(shape) for flat, shape in zip(samples, value.shapes.tolist(), strict=True)]


def with_each(value: Any, method: str, *arguments: Any) -> Any:
    """Calls a method, such as `to`, of whatever has it among nested dicts, lists and tuples."""
    if hasattr(value, method):
        return getattr(value, method)(*arguments)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        twin.update({key: with_each(each, method, *arguments) for key, each in value.items()})
        return twin
    if isinstance(value, list | tuple):
        parts = [with_each(each, method, *arguments) for each in value]
        return getattr(value, "_make", type(value))(parts)
    return value
