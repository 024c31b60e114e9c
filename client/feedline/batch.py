"""What a rank gets at one step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from feedline.fields import Array

__all__ = ["Batch"]


class Batch(Mapping[str, Any]):
    """What a rank gets at one step: a mapping from a field's name to an array, `Ragged` or `Csr`.

    The pipeline alone decides which of those a field is. A batch stays valid, and writable, for
    as long as anything refers to any part of it.

    Examples:
        >>> loader = fl.Loader(fl.Pipeline(fl.sources.ImageFolder("data/shapes")), 3, shuffle=False)
        >>> batch = next(iter(loader))
        >>> list(batch), batch.ids.tolist()
        (['image', 'label'], [0, 1, 2])

    Attributes:
        ids: Each row's sample id.
        valid: False for a row that only pads the batch.
        epoch: The epoch, from 0.
        step: The step in that epoch, from 0.
        weight: Multiply the mean loss over the valid rows by this, and all samples count alike
            even when the ranks' batches differ in size. It is this rank's valid samples, times
            the world size, over the step's planned samples.
    """

    __slots__ = ("_fields", "epoch", "ids", "step", "valid", "weight")

    def __init__(
        self, fields: dict[str, Any], ids: Array, valid: Array, epoch: int, step: int, weight: float
    ) -> None:
        self._fields = fields
        self.ids = ids
        self.valid = valid
        self.epoch = epoch
        self.step = step
        self.weight = weight

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        fields = ", ".join(self._fields)
        return f"Batch(epoch {self.epoch}, step {self.step}, {len(self.ids)} samples: {fields})"
