"""Ops that change a sound's rate or its length. They only plan, so little has to be decoded."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.draws import Draws, window_starts
from feedline_server.ops.base import ColumnOp, Objections
from feedline_server.types.audio import RATE, Audio, AudioColumn, rate_field_of, rate_names
from feedline_server.types.base import BatchView, Field, Plain, Schema, of_type

_Message = TypeVar("_Message")


class SoundOp(ColumnOp[_Message]):
    """It acts on the audio fields that its `fields` name, by default on all."""

    implied_kind = "audio"

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        every = of_type(schema, Audio)
        names = list(getattr(self.arguments, "fields", ())) or every
        if not names or (wrong := [name for name in names if name not in every]):
            wanted = f"{wrong[0]!r} to be audio" if names else "audio, before any LogMel"
            raise self.lacks(wanted, schema)
        for name in names:
            if not rate_field_of(schema[name]):
                raise SpecError(
                    f"{self.name} needs a field {RATE!r} beside the samples in {name!r}"
                )
        self._schema = {name: schema[name] for name in names}
        return names

    def rates_and_lengths(self, name: str, rates: Array, lengths: Array) -> tuple[Array, Array]:
        """What it makes of those."""
        return rates, lengths


class _Planning(SoundOp[_Message]):
    takes_lazy_columns = True

    @cached_property
    def _after(self) -> list[Field]:
        return self.fields_after(self._schema)[: len(self._schema)]

    def starts(self, rates: Array, lengths: Array, draws: Draws) -> Array:
        """Where each kept part begins. Each array has a row for each field."""
        return np.zeros_like(lengths)

    def convert(self, batch: BatchView, draws: Draws) -> None:
        columns = [AudioColumn.of(field, batch) for field in self._schema.values()]
        before = np.array([(each.rates, each.lengths) for each in columns])
        starts = self.starts(before[:, 0], before[:, 1], draws)
        for field, column, own in zip(self._after, columns, starts, strict=True):
            rates, lengths = self.rates_and_lengths(field.name, column.rates, column.lengths)
            column.add_step(field, rates, own, lengths)
            batch.columns[field.name], batch.columns[rate_field_of(field)] = column, rates


class Resample(_Planning[pb.Resample]):
    """A field in which the source stated the old rate gets the new one too."""

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        names = super().acts_on(schema, objections)
        stated = {each for name in names for each in rate_names(name)}
        stated -= {rate_field_of(each) for each in schema.values()}
        if not any(rate_field_of(schema[name]) == RATE for name in names):
            stated -= set(rate_names(""))  # That one is the rate of the first sound.
        self._stated = [
            replace(each, dtype=np.dtype(np.int64))
            for each in schema.values()
            if each.name in stated and isinstance(each.type, Plain) and not each.shape
        ]
        return names

    def fields_after(self, schema: Schema) -> list[Field]:
        sounds = [_shaped(each, rate=self.arguments.rate) for each in self._schema.values()]
        return [*sounds, *self._stated]

    def convert(self, batch: BatchView, draws: Draws) -> None:
        super().convert(batch, draws)
        for each in self._stated:
            batch.columns[each.name] = np.full(len(batch.columns[each.name]), self.arguments.rate)

    def rates_and_lengths(self, name: str, rates: Array, lengths: Array) -> tuple[Array, Array]:
        wanted = np.full_like(rates, self.arguments.rate)
        if seconds := self._schema[name].type_as(Audio).seconds:
            return wanted, _samples_in(seconds, wanted)
        return wanted, np.maximum((2 * lengths * wanted + rates) // (2 * rates), 1)


class AudioCrop(_Planning[pb.AudioCrop]):
    is_random = True

    def fields_after(self, schema: Schema) -> list[Field]:
        seconds = self.arguments.seconds if self.arguments.pad else 0.0
        return [_shaped(each, seconds=seconds) for each in self._schema.values()]

    def rates_and_lengths(self, name: str, rates: Array, lengths: Array) -> tuple[Array, Array]:
        wanted = _samples_in(self.arguments.seconds, rates)
        return rates, wanted if self.arguments.pad else np.minimum(lengths, wanted)

    def starts(self, rates: Array, lengths: Array, draws: Draws) -> Array:
        # A crop begins at an instant where every field has a sample, whatever their rates.
        steps = rates // np.gcd.reduce(rates)
        spare = (lengths - _samples_in(self.arguments.seconds, rates)) // steps
        uniform = draws.uniform(1)[:, 0] if self.arguments.random else None
        starts: Array = steps * window_starts(spare, uniform)
        return starts


def _samples_in(seconds: float, rates: Array) -> Array:
    counts: Array = np.maximum(np.rint(seconds * rates), 1).astype(np.int64)
    return counts


def _shaped(field: Field, **changes: Any) -> Field:
    """It is dense once the ops have fixed both its rate and its duration."""
    audio = replace(field.type_as(Audio), **changes)
    is_fixed = audio.rate and audio.seconds
    length = int(_samples_in(audio.seconds, np.array(audio.rate))) if is_fixed else -1
    return replace(field, type=audio, shape=(length,))
