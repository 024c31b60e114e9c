"""The `fields=` argument of the frameworks' loaders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.batch import Batch
from feedline.errors import SpecError

Fields: TypeAlias = Sequence[str] | Mapping[str, str] | None
_EXTRAS = ("ids", "valid", "weight")
# For where a field has the name of one of those: "batch.weight" and "field.weight".
_OF_BATCH, _OF_FIELD = "batch.", "field."


def select(batch: Batch, fields: Fields) -> dict[str, Any]:
    """The chosen outputs, in order. A mapping goes from an output's name to its field."""
    if fields is None:
        return dict(batch)
    usual = [*batch, *_EXTRAS]
    known = {*usual, *(_OF_BATCH + n for n in _EXTRAS), *(_OF_FIELD + n for n in batch)}
    if not isinstance(fields, Mapping):
        fields = {name: name for name in ([fields] if isinstance(fields, str) else fields)}
    unknown = [name for name in fields.values() if name not in known]
    if unknown and all(name in known for name in fields):
        # Written from field to new name, which cannot mean anything else.
        fields = {new: old for old, new in fields.items()}
    elif unknown:
        raise SpecError(f"fields names {unknown[0]!r}, but the pipeline has {', '.join(usual)}")
    return {output: _value(batch, name) for output, name in fields.items()}


def _value(batch: Batch, name: str) -> Any:
    if name in batch:
        if name in _EXTRAS:
            raise SpecError(
                f"fields names {name!r}, which is both a field of the data and the batch's own "
                f"{name}; ask for {_OF_FIELD + name!r} or {_OF_BATCH + name!r}"
            )
        return batch[name]
    if name.startswith(_OF_FIELD):
        return batch[name.removeprefix(_OF_FIELD)]
    name = name.removeprefix(_OF_BATCH)
    return np.array(batch.weight, np.float32) if name == "weight" else getattr(batch, name)
