"""The form in which a torch loader gives its batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

from feedline._frameworks.samples import rows_of, unpickled
from feedline._frameworks.tensors import to_torch, with_each
from feedline.batch import Batch
from feedline.loader.outputs import Fields, select
from feedline.v1 import worker_pb2 as pb

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Form:
    fields: Fields
    as_tuple: bool
    collate: Collate | None
    # Whether the samples are those of a torch data set.
    is_pickled: bool
    pins: bool

    @property
    def collates(self) -> bool:
        return self.is_pickled or self.collate is not None

    def selected(self, batch: Batch) -> dict[str, Any]:
        return select(batch, self.fields)

    def of_columns(self, values: dict[str, Any]) -> Any:
        return self._shaped({name: to_torch(value) for name, value in values.items()})

    def collated(self, batch: Batch, fields: Sequence[pb.Field], chosen: Sequence[int] = ()) -> Any:
        """Of the chosen rows, or else of all."""
        if self.is_pickled:
            samples = unpickled(batch)
        else:
            rows = rows_of(select(batch, self.fields), batch, fields, to_torch)
            samples = [*map(self._shaped, rows)]
        return (self.collate or default_collate)([samples[row] for row in chosen] or samples)

    def placed(self, output: Any, device: str) -> Any:
        if device != "cpu":
            return with_each(output, "to", device)
        return with_each(output, "pin_memory") if self.pins else output

    def _shaped(self, values: dict[str, Any]) -> Any:
        return tuple(values.values()) if self.as_tuple else values
