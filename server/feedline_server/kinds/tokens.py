"""Tokens: a list of whole numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.fields import Array
from feedline_server.kinds.base import Kind, MisfitError, as_ragged, collated
from feedline_server.schema import Field, Stored


class Tokens(Kind):
    name = "tokens"
    varies = True
    takes_number_files = True

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        is_whole = field.dtype.kind in "iu"
        if len(field.shape) != 1 or not (is_whole or not any(each.size for each in probes)):
            raise MisfitError("tokens are a list of whole numbers")
        return replace(field, dtype=field.dtype if is_whole else np.dtype(np.int64), shape=(-1,))

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        if field.is_declared and isinstance(column, np.ndarray):
            return as_ragged(column.astype(field.dtype, copy=False))
        return collated(field, column)
