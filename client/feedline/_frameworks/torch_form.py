"""The form in which a torch loader gives its batches."""

from __future__ import annotations

import contextlib
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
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

    def pinned(self, output: Any) -> Any:
        pin = operator.methodcaller("pin_memory")
        return with_each(output, "pin_memory", pin) if self.pins else output

    def _shaped(self, values: dict[str, Any]) -> Any:
        return tuple(values.values()) if self.as_tuple else values


@contextlib.contextmanager
def own_randomness(*coordinates: int) -> Iterator[None]:
    """For a `collate_fn` that may be called a step early, or not, as the batch arrives.

    Neither its draws nor the trainer's may depend on that.
    """
    seeds = np.random.SeedSequence(list(coordinates)).generate_state(3).tolist()
    generator = torch.default_generator
    states = random.getstate(), np.random.get_state(), generator.get_state()
    try:
        random.seed(seeds[0])
        np.random.seed(seeds[1])
        generator.manual_seed(seeds[2])
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        generator.set_state(states[2])
