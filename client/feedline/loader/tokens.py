"""What the Loader does with a batch's tokens and labels: `padding_free=` and `token_weight=`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import NO_LOSS, Array, Ragged, indices_in_runs, learnt_counts
from feedline.v1 import worker_pb2 as pb

# Beside ragged tokens, these have a value for each.
_PER_TOKEN = ("tokens", "labels", "token_type_ids")


class Flattener:
    """Lays a batch's documents end to end in one row."""

    def __init__(self, fields: Sequence[pb.Field]) -> None:
        own = {each.name: each for each in fields if not each.is_list}
        tokens = own.get("tokens")
        self._is_packed = own.keys() >= {"tokens", "segments", "positions"}
        if tokens is None or not (self._is_packed or tokens.shape == [-1]):
            raise SpecError(
                "padding_free needs packed rows, or a ragged field named tokens that no op has "
                f"padded; this pipeline has {', '.join(each.name for each in fields)}"
            )
        self._names = [
            name
            for name, field in own.items()
            if field.shape[:1] == tokens.shape and (self._is_packed or name in _PER_TOKEN)
        ]

    def has(self, field: pb.Field) -> bool:
        return field.name in self._names

    def apply(self, fields: dict[str, Any], valid: Array) -> dict[str, Any]:
        if self._is_packed:
            is_kept = fields["segments"] > 0
            lengths = is_kept.sum(axis=1)
            flat = {name: fields[name][is_kept] for name in self._names}
        else:
            lengths = fields["tokens"].shapes[:, 0]
            flat = {name: fields[name].values for name in self._names}
            flat["positions"] = indices_in_runs(np.zeros_like(lengths), lengths).astype(np.int32)
        is_first = flat["positions"] == 0
        flat["segments"] = np.cumsum(is_first, dtype=np.int32)
        if "labels" in flat:
            flat["labels"] = np.where(is_first | ~valid.repeat(lengths), NO_LOSS, flat["labels"])
        bounds = np.append(np.flatnonzero(is_first), len(is_first)).astype(np.int32)
        longest = np.array(np.diff(bounds).max(initial=0), np.int32)
        rows = {name: values[None] for name, values in flat.items()}
        return fields | rows | {"cu_seq_lens": bounds, "max_seq_len": longest}


def check_has_labels(fields: Sequence[pb.Field]) -> None:
    if not any(f.name == "labels" and len(f.shape) == 1 and not f.is_list for f in fields):
        raise SpecError(
            "token_weight needs the field labels, with -100 for each token that is not learnt, "
            f"such as Chat gives; this pipeline has {', '.join(each.name for each in fields)}"
        )


def learnt_in(labels: Array | Ragged, valid: Array) -> int:
    return int(learnt_counts(labels)[valid].sum())
