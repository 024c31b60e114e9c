"""Feedline for PyTorch."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from feedline.batch import Batch
from feedline.errors import SpecError
from feedline.fields import Array, Csr, Ragged
from feedline.loader.loader import BaseLoader
from feedline.loader.outputs import Fields, select
from feedline.loader.upload import Uploader, card_of
from feedline.pipeline import Pipeline

__all__ = ["DataLoader"]


class DataLoader(BaseLoader[dict[str, Any]]):
    """A Loader that gives dicts of tensors, with no copy.

    A ragged field is a list of tensors, and a sparse one a sparse CSR tensor.
    `fields` chooses and orders the outputs, `ids`, `valid` and `weight` among them. As a dict from
    output name to field, it also renames them.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        batch_size: int | None = None,
        *,
        fields: Fields = None,
        **options: Any,
    ) -> None:
        super().__init__(pipeline, batch_size, **options)
        self._fields = fields
        self.sampler = _Sampler(self)

    def _begin(self, batch: Batch) -> Callable[[], dict[str, Any]]:
        values = self._upload(_TorchUploader, select(batch, self._fields))
        return lambda: {name: _to_torch(value) for name, value in values().items()}


class _TorchUploader(Uploader):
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


class _Sampler:
    """Where training loops look for `set_epoch`."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = weakref.proxy(loader)  # A cycle would put off the Loader's clean-up.

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


def _to_torch(value: Any) -> Any:
    if isinstance(value, Csr):
        indptr, indices, data = map(_to_torch, (value.indptr, value.indices, value.data))
        return torch.sparse_csr_tensor(indptr, indices, data, value.shape, check_invariants=False)
    if not isinstance(value, Ragged):
        return value if isinstance(value, torch.Tensor) else torch.from_numpy(value)
    samples = _to_torch(value.values).split_with_sizes(value.shapes.prod(axis=1).tolist())
    if value.shapes.shape[1] == 1:
        return list(samples)
    return [flat.view(shape) for flat, shape in zip(samples, value.shapes.tolist(), strict=True)]
