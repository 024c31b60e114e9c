"""The `fields=` argument of the frameworks' loaders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.batch import Batch
from feedline.errors import SpecError

Fields: TypeAlias = Sequence[str] | Mapping[str, str] | None
_EXTRAS = ("ids", "valid", "weight")


def select(batch: Batch, fields: Fields) -> dict[str, Any]:
    """The chosen outputs, in order. A mapping goes from an output's name to its field."""
    if fields is None:
        return dict(batch)
    known = [*batch, *_EXTRAS]
    if not isinstance(fields, Mapping):
        fields = {name: name for name in ([fields] if isinstance(fields, str) else fields)}
    unknown = [name for name in fields.values() if name not in known]
    if unknown and all(name in known for name in fields):
        # Written from field to new name, which cannot mean anything else.
        fields = {new: old for old, new in fields.items()}
    elif unknown:
        raise SpecError(f"fields names {unknown[0]!r}, but the pipeline has {', '.join(known)}")
    return {output: _value(batch, name) for output, name in fields.items()}


def _value(batch: Batch, name: str) -> Any:
    if name in batch:
        return batch[name]
    return np.array(batch.weight, np.float32) if name == "weight" else getattr(batch, name)
