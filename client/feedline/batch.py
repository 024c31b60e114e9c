"""What a rank gets at one step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from feedline.fields import Array

__all__ = ["Batch"]


class Batch(Mapping[str, Any]):
    """A mapping from field name to array, `Ragged` or `Csr`.

    It stays valid, and writable, for as long as anything refers to any part of it.

    Attributes:
        ids: each row's sample id.
        valid: false for a row that only pads the batch.
        weight: multiply the mean loss over the valid rows by this, and the mean over ranks is the
            global batch's mean, however unevenly the ranks share it.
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
