"""Sound: float32 mono, with its rate in a field beside it. Only what the ops keep is decoded."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.fields import Array, Column, Ragged, offsets_of
from feedline.wire import limits
from feedline.wire.layout import check_size
from feedline_server.codecs import sounds
from feedline_server.codecs.containers import BadMediaError
from feedline_server.kinds.base import (
    Columns,
    Kind,
    MisfitError,
    Pending,
    as_ragged,
    converted_rows,
    holds_bytes,
    rows_of,
)
from feedline_server.schema import FILE, Field, Schema, Stored, field_of
from feedline_server.storage.blobs import Blobs

RATE = "sample_rate"
_FLOAT = np.dtype(np.float32)


class Sounds(Pending):
    """A batch's files or arrays, and the steps that the ops have planned for them."""

    def __init__(self, field: Field, stored: Any, lengths: Array, rates: Array) -> None:
        self.field, self._stored, self._headers = field, stored, np.column_stack([lengths, rates])
        # After the steps so far.
        self.lengths, self.rates = lengths, rates
        self._steps = [np.column_stack([rates, np.zeros_like(lengths), lengths])]

    @classmethod
    def of(cls, field: Field, batch: Columns) -> Sounds:
        """Of a field that has been opened, whether or not it has been decoded since."""
        if isinstance(column := batch.columns[field.name], Sounds):
            return column
        arrays = as_ragged(column)
        return cls(field, arrays, arrays.shapes[:, 0], batch.columns[field.rate_field])

    def add_step(self, rates: Array, starts: Array, lengths: Array) -> None:
        self._steps.append(np.column_stack([rates, starts, lengths]))
        self.lengths, self.rates = lengths, rates

    def settled(self, field: Field, batch: Columns) -> Column:
        for row in np.flatnonzero(4 * self.lengths > limits.SAMPLE_BYTES).tolist():
            batch.failures.setdefault(
                row,
                f"its {field.name} would have {self.lengths[row]} samples, and the limit is "
                f"{limits.SAMPLE_BYTES // 4}; take a part of it with AudioCrop",
            )
        lengths, steps = self.lengths.copy(), np.stack(self._steps, axis=1)
        lengths[list(batch.failures)] = max(field.shape[0], 0)
        check_size(size := 4 * int(lengths.sum()))
        batch.decoders.expect(size)
        asked = {
            row: (self._stored[row], *self._headers[row].tolist(), _needed(steps[row].tolist()))
            for row in range(len(lengths))
            if row not in batch.failures
        }
        is_decoded = isinstance(self._stored, Ragged) and len(self._steps) == 1
        made = {} if is_decoded else batch.decoders.call(sounds.decode, field.name, asked)
        values, offsets = np.empty(lengths.sum(), _FLOAT), offsets_of(lengths)
        for row in range(len(lengths)):
            own = values[offsets[row] : offsets[row + 1]]
            is_bad = row in batch.failures
            own[:] = 0 if is_bad else self._stored[row] if is_decoded else made.pop(row)["samples"]
        if field.is_ragged:
            return Ragged(values, lengths[:, None])
        return values.reshape(len(lengths), *field.shape)

    def doubt(self, failures: dict[int, str], seen: set[Any]) -> tuple[int, str] | None:
        for row, rate in enumerate(self.rates.tolist()):
            if row not in failures and rate not in seen:
                seen.add(rate)
                if others := seen - {rate}:
                    return row, (
                        f"is at {rate} Hz, and other samples of {self.field.name!r} at "
                        f"{min(others)}. To bring them to one rate, put Resample first in the ops"
                    )
        return None


def _needed(steps: list[list[int]]) -> list[sounds.Step]:
    """Without those that change nothing, so that a crop after them is still the first."""
    pairs = itertools.pairwise(steps)
    changing = [new for (rate, _, length), new in pairs if new != [rate, 0, length]]
    return [sounds.Step(*each) for each in changing or steps[:1]]


class Audio(Kind):
    name = "audio"
    varies = True
    is_costly = True

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if holds_bytes(field) and not field.is_text:
            return replace(field, dtype=_FLOAT, shape=(-1,), encoding=FILE)
        is_samples = field.dtype.kind == "f" or field.dtype in (np.int16, np.int32)
        if not is_samples or len(field.shape) not in (1, 2):
            raise MisfitError("audio is a file, or its samples as floats, int16 or int32")
        return replace(field, dtype=_FLOAT, shape=(-1,))

    def outlasts_a_map(self, field: Field) -> bool:
        """Two dimensions are likelier to be features than channels."""
        return len(field.shape) == 1

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        if field.encoding == FILE:
            return column if isinstance(column, Blobs) else Blobs.of(rows_of(column))
        return converted_rows(field, column, failures, _as_samples)

    def companions(self, field: Field, schema: Schema) -> list[Field]:
        own, stated = f"{field.name}_{RATE}", _stated_rate(field, schema)
        if field.encoding != FILE and not stated:
            return [field]
        is_taken = any(each.rate_field == RATE for each in schema.values() if each is not field)
        name = own if own in schema or is_taken else RATE
        return [replace(field, rate_field=name), field_of(name, np.int64, kind="plain", fill=0)]

    def open(self, field: Field, schema: Schema, batch: Columns) -> None:
        column, failures = batch.columns[field.name], batch.failures
        if field.encoding == FILE:
            asked = {row: (column[row],) for row in range(len(column)) if row not in failures}
            headers = np.tile([0, 1], (len(column), 1))
            for row, found in batch.decoders.call(sounds.header, field.name, asked).items():
                headers[row] = found["header"]
            lengths, rates = headers.T
        elif field.rate_field:
            lengths = column.shapes[:, 0]
            rates = np.nan_to_num(batch.columns[_stated_rate(field, schema)]).astype(np.int64)
            for row, pair in enumerate(zip(lengths.tolist(), rates.tolist(), strict=True)):
                try:
                    sounds.check_limits(*pair)
                except BadMediaError as error:
                    failures.setdefault(row, f"its {field.name} cannot be used: {error}")
            rates[list(failures)] = 1
        else:
            return
        batch.columns[field.name] = Sounds(field, column, lengths, rates)
        batch.columns[field.rate_field] = rates


def rate_names(name: str) -> list[str]:
    """The fields that may state the rate of decoded samples. The last two are Hugging Face's."""
    return [f"{name}_{RATE}", RATE, "sampling_rate", f"{name.rpartition('.')[0]}.sampling_rate"]


def _stated_rate(field: Field, schema: Schema) -> str:
    return next((n for n in rate_names(field.name) if n in schema and not schema[n].shape), "")


def _as_samples(values: Array) -> Array:
    """The shorter of two axes holds the channels."""
    scale = np.float32(1 if values.dtype.kind == "f" else -1 / np.iinfo(values.dtype).min)
    samples = values.astype(_FLOAT) * scale
    if not np.isfinite(samples).all():
        raise ValueError("has samples that are NaN or infinite")
    return sounds.mono(samples.T if samples.shape[0] < samples.shape[-1] else samples)
