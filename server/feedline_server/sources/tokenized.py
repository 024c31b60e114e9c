"""A field of tokens that knows its tokenizer's conventions, for the ops that cut and pad it."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from feedline_server.codecs.tokenizer import Conventions
from feedline_server.schema import Field


@dataclass(frozen=True, kw_only=True)
class TokenizedField(Field):
    conventions: Conventions
    is_padded: bool = False


def tokenized(field: Field, conventions: Conventions) -> TokenizedField:
    plain = {each.name: getattr(field, each.name) for each in fields(Field)}
    return replace(TokenizedField(**plain, conventions=conventions), fill=conventions.pad or 0)


def still_tokenized(field: Field, before: Field | None) -> Field:
    """Tokens that a Map gives back are still their tokenizer's."""
    is_list = len(field.shape) == 1 and field.dtype.kind in "iu"
    if isinstance(before, TokenizedField) and is_list and field.kind in ("tokens", "plain"):
        return replace(tokenized(field, before.conventions), is_padded=before.is_padded)
    return field
