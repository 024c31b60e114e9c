"""Feedline for PyTorch."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from feedline.batch import Batch
from feedline.fields import Ragged
from feedline.loader.loader import BaseLoader
from feedline.loader.outputs import Fields, select
from feedline.pipeline import Pipeline

__all__ = ["DataLoader"]


class DataLoader(BaseLoader[dict[str, Any]]):
    """A Loader that gives dicts of tensors, with no copy. A ragged field is a list of tensors.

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

    def _convert(self, batch: Batch) -> dict[str, Any]:
        return {name: _to_torch(value) for name, value in select(batch, self._fields).items()}


class _Sampler:
    """Where training loops look for `set_epoch`."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = weakref.proxy(loader)  # A cycle would put off the Loader's clean-up.

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


def _to_torch(value: Any) -> Any:
    if not isinstance(value, Ragged):
        return torch.from_numpy(value)
    samples = _to_torch(value.values).split_with_sizes(value.shapes.prod(axis=1).tolist())
    if value.shapes.shape[1] == 1:
        return list(samples)
    return [flat.view(shape) for flat, shape in zip(samples, value.shapes.tolist(), strict=True)]
