"""Sound: float32 mono, with its rate in a field beside it. Only what the ops keep is decoded."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.fields import Array, Ragged
from feedline.wire import limits
from feedline.wire.layout import Blank, check_size
from feedline_server.codecs import flac, sounds
from feedline_server.kernels.backend import in_decoding_tasks
from feedline_server.storage.blobs import Blobs
from feedline_server.system.refusing import Unsuited
from feedline_server.types.base import (
    BatchView,
    Encoding,
    Field,
    FieldType,
    LazyColumn,
    MisfitError,
    Plain,
    Renderer,
    Schema,
    Stored,
    as_ragged,
    converted_rows,
    field_of,
    holds_bytes,
    rows_of,
)

RATE = "sample_rate"
_FLOAT = np.dtype(np.float32)
# In samples. A short file takes less time to decode whole than to send to another process.
_SHORT, _SAMPLES_PER_TASK, _LONGEST_MADE_HERE = 1 << 16, 1 << 20, 1 << 24
_SCRATCH_PER_SAMPLE = 12


class AudioColumn(LazyColumn):
    """A batch's files or arrays, and the steps that the ops have planned for them."""

    def __init__(
        self, field: Field, stored: Any, lengths: Array, rates: Array, batch: BatchView
    ) -> None:
        self._stored, self._headers = stored, np.column_stack([lengths, rates])
        # Not the batch itself, as a cycle would keep its files in memory.
        self._failures, self._decoders = batch.failures, batch.decoders
        # These are as the steps so far leave them.
        self.field, self.lengths, self.rates = field, lengths, rates
        self._steps = [np.column_stack([rates, np.zeros_like(lengths), lengths])]

    @classmethod
    def of(cls, field: Field, batch: BatchView) -> AudioColumn:
        """Of a field that has been opened, whether or not it has been decoded since."""
        if isinstance(column := batch.columns[field.name], AudioColumn):
            return column
        arrays = as_ragged(column)
        return cls(field, arrays, arrays.shapes[:, 0], batch.columns[rate_field_of(field)], batch)

    def add_step(self, field: Field, rates: Array, starts: Array, lengths: Array) -> None:
        self._steps.append(np.column_stack([rates, starts, lengths]))
        self.field, self.lengths, self.rates = field, lengths, rates

    def lay_out(self) -> Ragged | Blank:
        field, lengths = self.field, self.lengths.copy()
        for row in np.flatnonzero(4 * lengths > limits.SAMPLE_BYTES).tolist():
            reason = Unsuited(
                f"its {field.name} would have {lengths[row]} samples, and the limit is "
                f"{limits.SAMPLE_BYTES // 4}; take a part of it with AudioCrop"
            )
            self._failures.setdefault(row, reason)
        lengths[list(self._failures)] = max(field.shape[0], 0)
        check_size(size := 4 * int(lengths.sum()))
        self._decoders.expect(size)
        if field.is_ragged:
            return Ragged(Blank(_FLOAT, (size // 4,)), lengths[:, None])
        return Blank(_FLOAT, (len(lengths), *field.shape))

    def render(self, out: Any, renderer: Renderer) -> None:
        steps = [_needed(each) for each in np.stack(self._steps, axis=1).tolist()]
        rows = [row for row in range(len(out)) if row not in self._failures]
        made = self._make_here(rows, steps, out, renderer)
        asked = {
            row: (self._stored[row], *self._headers[row].tolist(), steps[row])
            for row in rows
            if row not in made
        }
        for row, decoded in self._decoders.call(sounds.decode, self.field.name, asked).items():
            out[row][:] = decoded["samples"]
        for row in self._failures:
            out[row][:] = 0

    def _make_here(
        self, rows: list[int], steps: list[list[sounds.Step]], out: Any, renderer: Renderer
    ) -> set[int]:
        """On the worker's threads, those that need no library's decoder. It gives their rows."""

        def make(own: Array) -> None:
            began = time.perf_counter()
            made.update(row for row in own.tolist() if self._make(row, steps[row], out[row]))
            seconds.append(time.perf_counter() - began)

        made, seconds = set[int](), list[float]()
        chosen = np.array([row for row in rows if self._is_plain(row, steps[row][0])], np.int64)
        lengths = np.maximum(self._headers[chosen, 0], self.lengths[chosen])
        count = max(1, _SAMPLES_PER_TASK * len(chosen) // max(lengths.sum(), 1))
        renderer.run(in_decoding_tasks(make, chosen, _SCRATCH_PER_SAMPLE * lengths, count))
        renderer.timing.decode += sum(seconds)
        return made

    def _is_plain(self, row: int, first: sounds.Step) -> bool:
        """Whether it is samples already, or a FLAC of which much is needed."""
        if isinstance(self._stored, Ragged):
            return True
        length, rate = self._headers[row].tolist()
        needed = first.length if first.rate == rate else length
        is_worth_it = length <= min(_LONGEST_MADE_HERE, max(3 * needed, _SHORT))
        return is_worth_it and flac.header(self._stored.view(row)) is not None

    def _make(self, row: int, steps: list[sounds.Step], out: Array) -> bool:
        length, rate = self._headers[row].tolist()
        is_whole = steps == [(rate, 0, length)]
        if isinstance(self._stored, Ragged):
            samples = self._stored[row]
        elif not flac.decode(
            self._stored.view(row), samples := out if is_whole else np.empty(length, _FLOAT)
        ):
            return False
        if samples is not out:
            out[:] = sounds.through([samples], rate, steps)
        return True


def _needed(steps: list[list[int]]) -> list[sounds.Step]:
    """Without those that change nothing, so that a crop after them is still the first."""
    pairs = itertools.pairwise(steps)
    changing = [new for (rate, _, length), new in pairs if new != [rate, 0, length]]
    return [sounds.Step(*each) for each in changing or steps[:1]]


@dataclass(frozen=True)
class Audio(FieldType):
    name = "audio"
    varies = True
    is_costly = True
    # The field that has each sample's rate. Samples from code may have none.
    rate_field: str = ""
    # These are 0 until ops fix them.
    rate: int = 0
    seconds: float = 0.0

    def typed(self, field: Field, probes: Sequence[Array]) -> Field:
        if holds_bytes(field):
            return replace(field, dtype=_FLOAT, shape=(-1,), encoding=Encoding.FILE)
        is_samples = field.dtype.kind == "f" or field.dtype in (np.int16, np.int32)
        if not is_samples or len(field.shape) not in (1, 2):
            raise MisfitError(
                "audio is a file, or its samples as floats, int16 or int32. For a table's paths, "
                "call `declare` on the table"
            )
        return replace(field, dtype=_FLOAT, shape=(-1,))

    def outlasts_a_map(self, field: Field) -> bool:
        """Two dimensions are likelier to be features than channels."""
        return len(field.shape) == 1

    def adapt(self, field: Field, column: Stored, failures: dict[int, str]) -> Stored:
        if field.encoding == Encoding.FILE:
            return column if isinstance(column, Blobs) else Blobs.of(rows_of(column))
        return converted_rows(field, column, failures, _as_samples)

    def companions(self, field: Field, schema: Schema, is_item: bool) -> list[Field]:
        own, stated = f"{field.name}_{RATE}", _stated_rate(field, schema)
        if field.encoding != Encoding.FILE and not stated:
            return [field]
        is_taken = any(rate_field_of(each) == RATE for each in schema.values() if each is not field)
        name = own if own in schema or is_taken or is_item else RATE
        return [field.with_type(rate_field=name), field_of(name, np.int64, (), Plain(), fill=0)]

    def open(self, field: Field, schema: Schema, batch: BatchView) -> None:
        column, failures = batch.columns[field.name], batch.failures
        if field.encoding == Encoding.FILE:
            headers, asked = np.tile([0, 1], (len(column), 1)), {}
            for row in (row for row in range(len(column)) if row not in failures):
                if plain := flac.header(column.view(row)):
                    headers[row] = plain
                else:
                    asked[row] = (column[row],)
            for row, found in batch.decoders.call(sounds.header, field.name, asked).items():
                headers[row] = found["header"]
            lengths, rates = headers.T
        elif self.rate_field:
            lengths = column.shapes[:, 0]
            rates = np.nan_to_num(batch.columns[_stated_rate(field, schema)]).astype(np.int64)
        else:
            return
        for row, pair in enumerate(zip(lengths.tolist(), rates.tolist(), strict=True)):
            if reason := _past_limits(*pair):
                failures.setdefault(row, f"its {field.name} cannot be used: {reason}")
        rates[list(failures)] = 1
        lengths = np.where(np.isin(np.arange(len(rates)), list(failures)), 0, lengths)
        batch.columns[field.name] = AudioColumn(field, column, lengths, rates, batch)
        batch.columns[self.rate_field] = rates


@dataclass(frozen=True)
class Spectrogram(Plain):
    """What LogMel makes of audio."""


def rate_field_of(field: Field) -> str:
    return field.type.rate_field if isinstance(field.type, Audio) else ""


def rate_names(name: str) -> list[str]:
    """The fields that may state the rate of decoded samples. The last two are Hugging Face's."""
    return [f"{name}_{RATE}", RATE, "sampling_rate", f"{name.rpartition('.')[0]}.sampling_rate"]


def _past_limits(length: int, rate: int) -> str | None:
    if not 0 < rate <= limits.SAMPLE_RATE:
        return f"its rate is {rate} Hz, and must be from 1 to {limits.SAMPLE_RATE}"
    if length > limits.SECONDS * rate:
        return f"it lasts {length // rate} s, and the limit is {limits.SECONDS}"
    return None if length else "it holds no sound"


def _stated_rate(field: Field, schema: Schema) -> str:
    return next((n for n in rate_names(field.name) if n in schema and not schema[n].shape), "")


def _as_samples(values: Array) -> Array:
    """The shorter of two axes holds the channels."""
    scale = np.float32(1 if values.dtype.kind == "f" else -1 / np.iinfo(values.dtype).min)
    samples = values.astype(_FLOAT) * scale
    if not np.isfinite(samples).all():
        raise ValueError("has samples that are NaN or infinite")
    return sounds.mono(samples.T if samples.shape[0] < samples.shape[-1] else samples)
