"""Tokens: a list of whole numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from feedline.fields import Array, Ragged, learnt_counts
from feedline_server.codecs.tokenizer import Conventions
from feedline_server.types.base import (
    Field,
    FieldType,
    List,
    MisfitError,
    Schema,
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


@dataclass(frozen=True)
class PerToken(Tokens):
    """A value for each token of the field `of`. It is cut and padded with that."""

    of: str = ""


@dataclass(frozen=True)
class Labels(PerToken):
    """Chat's."""

    # The token that stands for a part of an image, if there is one.
    image_token: int | None = None


def followers_of(name: str, schema: Schema) -> list[Field]:
    return [f for f in schema.values() if isinstance(f.type, PerToken) and f.type.of == name]


def faults_of_cut(whole: Ragged, tokens: Ragged, labels: Ragged, own: Labels) -> dict[int, str]:
    """Of the rows that have nothing to learn, or that have lost some of an image's tokens."""
    faults, lengths = {}, tokens.shapes[:, 0]
    for row in np.flatnonzero(learnt_counts(labels) == 0).tolist():
        is_cut = lengths[row] < whole.shapes[row, 0]
        cause = f"in the {lengths[row]} tokens that are kept of its {whole.shapes[row, 0]}"
        faults[row] = "it has nothing to learn" + (
            f" {cause}" if is_cut else ", as it has no answer"
        )
    for row in np.flatnonzero(lengths < whole.shapes[:, 0]).tolist():
        if (whole[row] == own.image_token).sum() != (tokens[row] == own.image_token).sum():
            faults[row] = f"a cut at {lengths[row]} tokens would take some of an image's"
    return faults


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
