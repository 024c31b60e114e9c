"""Ops on sound. Those that change its rate or length only plan, so little has to be decoded."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.layout import check_size
from feedline_server.draws import Draws, below, window_starts
from feedline_server.kernels.backend import in_tasks
from feedline_server.kernels.cpu.spectra import Transform, mel_powers, take_logs, transform_of
from feedline_server.ops.base import ColumnOp, Objections
from feedline_server.storage.blocks import reused
from feedline_server.system.refusing import Unsuited, refuse
from feedline_server.types.audio import (
    RATE,
    Audio,
    AudioColumn,
    Spectrogram,
    rate_field_of,
    rate_names,
    resampled_lengths,
)
from feedline_server.types.base import BatchView, Field, Plain, Schema, as_ragged, of_type
from feedline_server.types.video import Video, VideoColumn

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

    def starts(self, rates: Array, lengths: Array, draws: Draws, batch: BatchView) -> Array:
        """Where each kept part begins. Each array has a row for each field."""
        return np.zeros_like(lengths)

    def convert(self, batch: BatchView, draws: Draws) -> None:
        columns = [AudioColumn.of(field, batch) for field in self._schema.values()]
        before = np.array([(each.rates, each.lengths) for each in columns])
        starts = self.starts(before[:, 0], before[:, 1], draws, batch)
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
        return wanted, resampled_lengths(lengths, rates, wanted)


class AudioCrop(_Planning[pb.AudioCrop]):
    is_random = True

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        if (name := self.arguments.follows) and name not in of_type(schema, Video):
            raise self.lacks(f"follows={name!r} to be a video", schema)
        return super().acts_on(schema, objections)

    def fields_after(self, schema: Schema) -> list[Field]:
        seconds = self.arguments.seconds if self.arguments.pad else 0.0
        return [_shaped(each, seconds=seconds) for each in self._schema.values()]

    def rates_and_lengths(self, name: str, rates: Array, lengths: Array) -> tuple[Array, Array]:
        wanted = _samples_in(self.arguments.seconds, rates)
        return rates, wanted if self.arguments.pad else np.minimum(lengths, wanted)

    def starts(self, rates: Array, lengths: Array, draws: Draws, batch: BatchView) -> Array:
        if self.arguments.follows:
            return np.array([self._at_first_frame(each, batch) for each in self._schema.values()])
        # A crop begins at an instant where every field has a sample, whatever their rates.
        steps = rates // np.gcd.reduce(rates)
        spare = (lengths - _samples_in(self.arguments.seconds, rates)) // steps
        uniform = draws.uniform(1)[:, 0] if self.arguments.random else None
        starts: Array = steps * window_starts(spare, uniform)
        return starts

    def _at_first_frame(self, field: Field, batch: BatchView) -> Array:
        """A start is negative if the sound begins after that frame."""
        name, sounds = self.arguments.follows, AudioColumn.of(field, batch)
        video, starts = batch.columns[name], np.zeros_like(sounds.lengths)
        sounds.go_by_clock(range(len(starts)))
        for row in (row for row in range(len(starts)) if row not in batch.failures):
            if not isinstance(video, VideoColumn) or not len(
                times := video.geometry.timelines[video.field.name][row].times
            ):
                raise SpecError(
                    f"AudioCrop can follow only one clip of a file's frames, which {name!r} is "
                    "not; put it before any Map, and give SampleFrames no clips="
                )
            seconds = video.stored_seconds[row], sounds.stored_seconds[row]
            if min(seconds) < 0.9 * max(seconds) - 1 and not self.arguments.shortest:
                batch.failures[row] = Unsuited(
                    f"its {name} lasts {seconds[0]:g} s and its {field.name} {seconds[1]:g} s, so "
                    "they may not be one recording. If they begin together, give AudioCrop "
                    "shortest=True"
                )
            starts[row] = round((times[0] - sounds.origins[row]) * sounds.rates[row])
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


_SAMPLES_PER_TASK = 1 << 20
# What turns a natural logarithm into each of the others.
_LOG_SCALES = {"ln": 1.0, "log10": 1 / math.log(10), "db": 10 / math.log(10)}
_LOG_SCALES["whisper"] = _LOG_SCALES["log10"]
# Slaney's scale is linear up to here, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _MELS_PER_E = 1000.0, 15.0, 27 / math.log(6.4)


class LogMel(SoundOp[pb.LogMel]):
    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        self._transform_at = functools.lru_cache(16)(self._transform)
        names = super().acts_on(schema, objections)
        for rate in filter(None, (schema[name].type_as(Audio).rate for name in names)):
            if misfit := self._misfit(rate):
                raise SpecError(f"after Resample({rate}), {misfit}")
        return names

    def fields_after(self, schema: Schema) -> list[Field]:
        return [
            replace(f, shape=self._shape_of(f), type=Spectrogram()) for f in self._schema.values()
        ]

    def convert(self, batch: BatchView, draws: Draws) -> None:
        for name, field in self._schema.items():
            sounds, rates = as_ragged(batch.columns[name]), batch.columns[rate_field_of(field)]
            # The stage before this one has seen to it that all have one rate.
            good = (rate for row, rate in enumerate(rates.tolist()) if row not in batch.failures)
            if (rate := next(good, 0)) and (misfit := self._misfit(rate)):
                advice = "Lower them, or put a Resample to a higher rate before it"
                refuse(SpecError(f"{name!r} is at {rate} Hz, so {misfit}. {advice}"), "log-mel")
            frames, bands = self._frames(sounds.shapes[:, 0]), self.arguments.n_mels
            check_size(size := 4 * int(frames.sum()) * bands)
            batch.decoders.expect(max(size, sounds.values.nbytes))
            shapes = np.column_stack([frames, np.full_like(frames, bands)])
            made = Ragged(reused(size // 4, np.float32), shapes)
            work = functools.partial(self._fill, sounds, rates, made, batch.failures)
            count = max(1, _SAMPLES_PER_TASK * len(frames) // max(len(sounds.values), 1))
            batch.context.run(in_tasks(work, np.arange(len(frames)), count))
            shape = len(frames), *self._shape_of(field)
            batch.columns[name] = made if field.is_ragged else made.values.reshape(shape)

    def _shape_of(self, field: Field) -> tuple[int, int]:
        frames = -1 if field.is_ragged else int(self._frames(np.array(field.shape[0])))
        return frames, self.arguments.n_mels

    def _frames(self, lengths: Array) -> Array:
        """Frames are centred on every hop. Whisper leaves out the last."""
        frames: Array = lengths // self.arguments.hop_length + (self.arguments.log != "whisper")
        return frames

    def _misfit(self, rate: int) -> str | None:
        op = self.arguments
        if op.f_min < (op.f_max or rate / 2) <= rate / 2:
            return None
        return f"LogMel's f_min and f_max must be within {rate / 2:g} Hz"

    def _fill(
        self, sounds: Ragged, rates: Array, made: Ragged, failures: dict[int, str], rows: Array
    ) -> None:
        op = self.arguments
        for row in rows.tolist():
            if row in failures or self._misfit(rates[row]) or not len(out := made[row]):
                made[row][:] = 0
                continue
            padded = np.pad(sounds[row], op.n_fft // 2, "reflect")
            mel_powers(padded, op.hop_length, self._transform_at(int(rates[row])), out)
            take_logs(out.reshape(-1), op.floor, _LOG_SCALES[op.log])
            if op.log == "whisper":
                out[:] = (np.maximum(out, out.max() - np.float32(8)) + 4) / 4

    def _transform(self, rate: int) -> Transform:
        op = self.arguments
        length, is_htk = op.win_length or op.n_fft, op.mel_scale == "htk"
        window = np.zeros(op.n_fft)
        window[(op.n_fft - length) // 2 :][:length] = np.hanning(length + 1)[:-1]
        ends = _mels(np.array([op.f_min, op.f_max or rate / 2]), is_htk)
        corners = _hertz(np.linspace(ends[0], ends[1], op.n_mels + 2), is_htk)[:, None]
        low, middle, high = corners[:-2], corners[1:-1], corners[2:]
        hertz = np.fft.rfftfreq(op.n_fft, 1 / rate)
        weights = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
        return transform_of(window, weights.clip(0) * (2 / (high - low) if op.norm else 1))


def _mels(hertz: Array, is_htk: bool) -> Array:
    if is_htk:
        return np.asarray(2595 * np.log10(1 + hertz / 700))
    above = _KNEE_MELS + _MELS_PER_E * np.log(np.maximum(hertz, _KNEE_HERTZ) / _KNEE_HERTZ)
    return np.where(hertz < _KNEE_HERTZ, hertz * _KNEE_MELS / _KNEE_HERTZ, above)


def _hertz(mels: Array, is_htk: bool) -> Array:
    if is_htk:
        return np.asarray(700 * (10 ** (mels / 2595) - 1))
    above = _KNEE_HERTZ * np.exp((mels - _KNEE_MELS) / _MELS_PER_E)
    return np.where(mels < _KNEE_MELS, mels * _KNEE_HERTZ / _KNEE_MELS, above)


class SpecAugment(ColumnOp[pb.SpecAugment]):
    is_random = True

    def acts_on(self, schema: Schema, objections: Objections) -> list[str]:
        spectra = of_type(schema, Spectrogram)
        names = list(self.arguments.fields) or spectra or ["audio"]
        for name in names:
            field = schema.get(name)
            if (
                not field
                or len(field.shape) != 2
                or field.dtype.kind != "f"
                or not isinstance(field.type, Plain)
            ):
                raise self.lacks(f"{name!r} to be floats by frame and band, as from LogMel", schema)
        return names

    def lengths_after(self, lengths: Array) -> Array:
        return lengths

    def convert(self, batch: BatchView, draws: Draws) -> None:
        op = self.arguments
        uniform = draws.uniform(2 * (op.n_time_masks + op.n_freq_masks))
        for name in self.fields:
            for values, own in zip(batch.columns[name], uniform, strict=True):
                fill = 0 if op.zero_masking or not values.size else values.mean(dtype=np.float64)
                in_time, in_bands = np.split(own.reshape(-1, 2), [op.n_time_masks])
                _mask(values, min(op.time_mask_param, int(op.p * len(values))), in_time, fill)
                _mask(values.T, min(op.freq_mask_param, values.shape[1]), in_bands, fill)


def _mask(values: Array, longest: int, uniform: Array, fill: float) -> None:
    """Fills a run along the first axis, for each two of these numbers."""
    lengths = below(uniform[:, 0], longest + 1)
    for start, length in zip(below(uniform[:, 1], len(values) - lengths + 1), lengths, strict=True):
        values[start : start + length] = fill
