"""Tokens: a list of whole numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline.fields import Array
from feedline_server.codecs.tokenizer import Conventions
from feedline_server.types.base import (
    Field,
    FieldType,
    List,
    MisfitError,
    Stored,
    as_ragged,
    collated,
)


@dataclass(frozen=True)
class Tokens(FieldType):
    name = "tokens"
    varies = True
    takes_number_files = True
    # What the ops that cut and pad them must keep to, if their tokenizer is known.
    conventions: Conventions | None = None
    is_padded: bool = False

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        is_whole = field.dtype.kind in "iu"
        if len(field.shape) != 1 or not (is_whole or not any(each.size for each in probes)):
            raise MisfitError("tokens are a list of whole numbers")
        return replace(field, dtype=field.dtype if is_whole else np.dtype(np.int64), shape=(-1,))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        if field.is_declared and isinstance(column, np.ndarray):
            return as_ragged(column.astype(field.dtype, copy=False))
        return collated(field, column)


def tokenized(field: Field, conventions: Conventions) -> Field:
    return replace(field, type=Tokens(conventions), fill=conventions.pad or 0)


def conventions_of(field: Field) -> Conventions | None:
    return field.type.conventions if isinstance(field.type, Tokens) else None


def still_tokenized(field: Field, before: Field | None) -> Field:
    """Tokens that a Map gives back are still their tokenizer's."""
    if before and isinstance(before.type, List) and isinstance(field.type, List):
        item = still_tokenized(field.item, before.item)
        return replace(item, type=replace(field.type, item=item.type))
    is_list = len(field.shape) == 1 and field.dtype.kind in "iu"
    conventions = before and conventions_of(before)
    if before and conventions and is_list and field.type.kind in ("tokens", "plain"):
        return replace(tokenized(field, conventions), type=before.type)
    return field
