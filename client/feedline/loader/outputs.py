"""The `padded=` and `fields=` arguments, against the fields that the pipeline has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.batch import Batch
from feedline.errors import SpecError
from feedline.fields import Ragged
from feedline.loader.device import Levels
from feedline.v1 import worker_pb2 as pb

Padded: TypeAlias = bool | str | Sequence[str] | Mapping[str, float]
Sizes: TypeAlias = Mapping[str, int | Sequence[int]] | None


class _Padding(NamedTuple):
    fill: float
    # At least 1 along each axis, as MXNet's operators refuse an empty array.
    least: tuple[int, ...]
    only_length_varies: bool
    is_static: bool


def check_bucket_by(name: str, fields: Sequence[pb.Field]) -> None:
    _field(
        "bucket_by",
        name,
        [each for each in fields if each.form != pb.FORM_DENSE and not each.is_list],
    )


class Padder:
    def __init__(self, padded: Padded, fields: Sequence[pb.Field], sizes: Sizes = None) -> None:
        """The fields in `sizes` are padded too, and always to those sizes."""
        ragged = [field for field in fields if field.form == pb.FORM_RAGGED]
        if isinstance(padded, bool):
            padded = [field.name for field in ragged if padded]
        self._paddings, sizes = {}, sizes or {}
        for name in [*([padded] if isinstance(padded, str) else padded), *sizes]:
            field = _field("pad_to" if name in sizes else "padded", name, ragged)
            fill = padded.get(name, field.fill) if isinstance(padded, Mapping) else field.fill
            if field.fill_is_foreground and not (isinstance(padded, Mapping) and name in padded):
                raise SpecError(
                    f"{name} holds only 0 and 255, so its default padding of 255 would be "
                    f"foreground; pass padded={{{name!r}: 0}}, or state ignore= for it"
                )
            if np.dtype(field.dtype).kind != "f" and np.array(fill).astype(field.dtype) != fill:
                raise SpecError(f"{name} is {field.dtype}, which cannot be padded with {fill}")
            least = tuple(max(side, 1) for side in field.shape)
            if name in sizes:
                given = np.atleast_1d(sizes[name]).tolist()
                if len(given) > len(least) or not all(isinstance(n, int) and n > 0 for n in given):
                    raise SpecError(
                        f"pad_to has {sizes[name]!r} for {name}; give a length, or the first sides "
                        f"of its shape {tuple(field.shape)}"
                    )
                least = (*given, *least[len(given) :])
            self._paddings[name] = _Padding(fill, least, -1 not in field.shape[1:], name in sizes)

    @property
    def varying(self) -> list[str]:
        """The padded fields whose shapes follow each batch's samples."""
        return [name for name, each in self._paddings.items() if not each.is_static]

    def apply(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The lengths come after all the fields, so that no field changes its place."""
        for name, (fill, least, only_length_varies, is_static) in self._paddings.items():
            column: Ragged = fields[name]
            if is_static and (column.shapes > least).any():
                raise SpecError(
                    f"{name} needs the shape {tuple(column.shapes.max(axis=0).tolist())} in this "
                    f"batch, and pad_to gives it {least}; raise that, or cut it with an op"
                )
            if isinstance(column.values, Levels):
                fields[name] = column.values.padded(fill, least)
            else:
                fields[name] = column.to_padded(fill, at_least=least)
            lengths = column.shapes[:, 0] if only_length_varies else column.shapes
            fields[f"{name}_lengths"] = lengths.copy()
        return fields


def _field(argument: str, name: str, ragged: Sequence[pb.Field]) -> pb.Field:
    for field in ragged:
        if field.name == name:
            return field
    known = ", ".join(field.name for field in ragged) or "none"
    raise SpecError(f"{argument} names {name!r}, but this pipeline's ragged fields are: {known}")


Fields: TypeAlias = Sequence[str] | Mapping[str, str] | None
EXTRAS = ("ids", "valid", "weight", "token_weight")
# For where a field has the name of one of those: "batch.weight" and "field.weight".
OF_BATCH, OF_FIELD = "batch.", "field."


def select(batch: Batch, fields: Fields) -> dict[str, Any]:
    """The chosen outputs, in order. A mapping goes from an output's name to its field."""
    if fields is None:
        return dict(batch)
    usual = [*batch, *EXTRAS]
    known = {*usual, *(OF_BATCH + n for n in EXTRAS), *(OF_FIELD + n for n in batch)}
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
        if name in EXTRAS:
            raise SpecError(
                f"fields names {name!r}, which is both a field of the data and the batch's own "
                f"{name}; ask for {OF_FIELD + name!r} or {OF_BATCH + name!r}"
            )
        return batch[name]
    if name.startswith(OF_FIELD):
        return batch[name.removeprefix(OF_FIELD)]
    value = getattr(batch, name.removeprefix(OF_BATCH))
    return np.array(value, np.float32) if isinstance(value, float) else value
