"""Sound: float32 mono, with its rate in a field beside it. Only what the ops keep is decoded."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from feedline.fields import Array, Ragged
from feedline.wire import limits
from feedline.wire.layout import Blank, check_size
from feedline_server.codecs import clocks, flac, sounds
from feedline_server.codecs.flac_seeks import FlacSeeker
from feedline_server.kernels.backend import in_decoding_tasks
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.index import Index
from feedline_server.storage.long_files import LongFile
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
    ragged_of,
    rows_of,
)
from feedline_server.types.recordings import (
    KNOWN,
    Learning,
    Span,
    for_rows,
    has_recordings,
    recordings_in,
    whole_if_short,
)

RATE = "sample_rate"
_FLOAT = np.dtype(np.float32)
# In samples. A short file takes less time to decode whole than to send to another process.
_SHORT, _SAMPLES_PER_TASK, _LONGEST_MADE_HERE = 1 << 16, 1 << 20, 1 << 24
_SCRATCH_PER_SAMPLE = 12
# A part of a lossy file on a disk that begins within these seconds is decoded from the start.
_NEAR_START = 10
# Of the head and of the tail of a long file, which mostly hold all that its header needs.
_ENDS_BYTES = 32 << 10
_SEEKER_BYTES = 256 << 10
_UNCODED = (b"RIFF", b"RF64", b"FORM", b"riff", b".snd", b"NIST")


class AudioColumn(LazyColumn):
    """A batch's files or arrays, and the steps that the ops have planned for them.

    `headers` has a sounds.Header for each, or only the length and the rate of an array.
    """

    def __init__(
        self,
        field: Field,
        stored: Any,
        headers: Array,
        batch: BatchView,
        seekers: Mapping[int, FlacSeeker] | None = None,
        clocks_by_row: Mapping[int, Array] | None = None,
    ) -> None:
        # Of the rows whose timestamps have gaps or overlaps, and those whose steps count by them.
        self._clocks, self._clocked = clocks_by_row or {}, set[int]()
        self._stored, self._headers, self._seekers = stored, headers, seekers or {}
        # Not the batch itself, as a cycle would keep its files in memory.
        self._failures, self._decoders = batch.failures, batch.decoders
        lengths, rates = headers[:, 0].copy(), headers[:, 1].copy()
        self.stored_seconds = lengths / rates.clip(1)
        # These are as the steps so far leave them.
        self.field, self.lengths, self.rates = field, lengths, rates
        # The time of each one's first sample: after its file's first frame, if that has video.
        self.origins = np.array([sounds.Header(*each).delay / 1e6 for each in headers.tolist()])
        self._steps = [np.column_stack([rates, np.zeros_like(lengths), lengths])]

    @classmethod
    def of(cls, field: Field, batch: BatchView) -> AudioColumn:
        """Of a field that has been opened, whether or not it has been decoded since."""
        if isinstance(column := batch.columns[field.name], AudioColumn):
            return column
        arrays = as_ragged(column)
        headers = np.column_stack([arrays.shapes[:, 0], batch.columns[rate_field_of(field)]])
        return cls(field, arrays, headers, batch)

    def add_step(self, field: Field, rates: Array, starts: Array, lengths: Array) -> None:
        self._steps.append(np.column_stack([rates, starts, lengths]))
        self.origins = self.origins + starts / rates.clip(1)
        self.field, self.lengths, self.rates = field, lengths, rates

    def go_by_clock(self, rows: Iterable[int]) -> None:
        """From now on these rows' places are times in their files, and not counts of samples."""
        for row in (self._clocks.keys() & rows) - self._clocked - self._failures.keys():
            self._clocked.add(row)
            (old, rate), new = self._headers[row, :2].tolist(), clocks.length_of(self._clocks[row])
            self.stored_seconds[row] = new / rate
            for step in self._steps:  # Those that kept all of it still do.
                wanted, start, length = step[row].tolist()
                if start or length != resampled_lengths(old, rate, wanted):
                    break
                old, new, rate = length, int(resampled_lengths(new, rate, wanted)), wanted
                step[row, 2] = new
            self.lengths[row] = self._steps[-1][row, 2]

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
        for row, (rate, _, length) in enumerate(self._steps[0].tolist()):
            if steps[row][0].rate != rate and length > limits.SECONDS * rate:
                reason = (
                    f"its {self.field.name} would be resampled whole, and the limit is "
                    f"{limits.SECONDS} s; put AudioCrop before Resample"
                )
                self._failures.setdefault(row, Unsuited(reason))
        for row in self._clocked:
            steps[row] = sounds.by_clock(steps[row], self._header(row), self._clocks[row])
        rows = [row for row in range(len(out)) if row not in self._failures]
        made = self._make_here(rows, steps, out, renderer)
        asked = self._arguments_for([row for row in rows if row not in made], steps)
        for row, decoded in self._decoders.call(sounds.decode, self.field.name, asked).items():
            out[row][:] = decoded["samples"]
        for row in self._failures:
            out[row][:] = 0

    def _header(self, row: int) -> sounds.Header:
        return sounds.Header(*self._headers[row].tolist())

    def _long_files(self, rows: list[int]) -> dict[int, LongFile]:
        own = rows if isinstance(self._stored, list) else []
        return {row: self._stored[row] for row in own if isinstance(self._stored[row], LongFile)}

    def _part_needed(self, row: int, first: sounds.Step) -> tuple[int, int]:
        """The first of the stored samples, and their count."""
        length, rate = self._headers[row, :2].tolist()
        if first.rate != rate:
            return 0, length
        start = min(first.start, length - 1)
        return start, min(first.start + first.length, length) - start

    def _bytes_in_hand(self, row: int, first: sounds.Step) -> int:
        """About what the worker reads of a long WAV or FLAC. It is 0 if a library is to read it."""
        found, count = self._header(row), self._part_needed(row, first)[1]
        # A library stops at the end of a crop that comes after a Resample.
        if first.rate != found.rate and 3 * self.lengths[row] < first.length:
            return 0
        if not (found.width or row in self._seekers) or count > _LONGEST_MADE_HERE:
            return 0
        size: int = len(self._stored[row]) * count // found.length + 1
        return size * (size <= 4 * _LONGEST_MADE_HERE)

    def _arguments_for(
        self, rows: list[int], steps: list[list[sounds.Step]]
    ) -> dict[int, tuple[Any, ...]]:
        """For `sounds.decode`."""

        def of_long(row: int) -> tuple[Any, ...]:
            file, found, first = long[row], self._header(row), steps[row][0]
            if seek := sounds.seek_for(marks.get(row, {}), found, len(file), first):
                return file.holding(seek.ranges()), found, steps[row], seek
            is_whole = self._part_needed(row, first)[1] == found.length
            return whole_if_short(file) if is_whole else file, found, steps[row]

        long, lossy = self._long_files(rows), {}
        for row, file in long.items():
            found, (start, count) = self._header(row), self._part_needed(row, steps[row][0])
            is_far = start > _NEAR_START * found.rate or (file.is_remote and count < found.length)
            if is_far and not found.seeks and count <= _LONGEST_MADE_HERE:
                lossy[row] = file, found
        marks = Learning(self._decoders, self._failures, self.field.name).of(sounds.marks, lossy)
        asked = for_rows(of_long, long)
        return {
            row: asked.get(row) or (self._stored[row], self._header(row), steps[row])
            for row in rows
            if row not in self._failures
        }

    def _make_here(
        self, rows: list[int], steps: list[list[sounds.Step]], out: Any, renderer: Renderer
    ) -> set[int]:
        """On the worker's threads, those that need no library's decoder. It gives their rows."""

        def fetch(row: int) -> Any:
            found, part = self._header(row), self._part_needed(row, steps[row][0])
            if not self._bytes_in_hand(row, steps[row][0]):
                return None
            if found.width:
                return long[row].exactly(*sounds.bytes_of_wav(found, *part))
            return self._seekers[row].part(long[row], *part)

        def make(own: Array) -> None:
            began = time.perf_counter()
            for row in own.tolist():
                if row in long:
                    is_made = self._make_part(row, parts[row], steps[row], out[row])
                else:
                    is_made = self._make(row, steps[row], out[row])
                made.update([row] * is_made)
            seconds.append(time.perf_counter() - began)

        made, seconds, began = set[int](), list[float](), time.perf_counter()
        # Here, since the shared threads must not wait for storage.
        if long := self._long_files(rows):
            self._decoders.expect(sum(self._bytes_in_hand(row, steps[row][0]) for row in long))
        parts = for_rows(fetch, long)
        renderer.timing.read += time.perf_counter() - began
        own = [
            n
            for n in rows
            if (parts[n] is not None if n in long else self._is_plain(n, steps[n][0]))
        ]
        decoded = [
            self._part_needed(n, steps[n][0])[1] if n in long else self._headers[n, 0] for n in own
        ]
        chosen = np.array(own, np.int64)
        lengths = np.maximum(np.array(decoded, np.int64), self.lengths[chosen])
        count = max(1, _SAMPLES_PER_TASK * len(chosen) // max(lengths.sum(), 1))
        renderer.run(in_decoding_tasks(make, chosen, _SCRATCH_PER_SAMPLE * lengths, count))
        renderer.timing.decode += sum(seconds)
        return made

    def _is_plain(self, row: int, first: sounds.Step) -> bool:
        """Whether it is samples already, or a FLAC of which much is needed."""
        if isinstance(self._stored, Ragged):
            return True
        length, rate = self._headers[row, :2].tolist()
        needed = first.length if first.rate == rate else length
        is_worth_it = length <= min(_LONGEST_MADE_HERE, max(3 * needed, _SHORT))
        return is_worth_it and flac.header(_bytes_at(self._stored, row)) is not None

    def _make(self, row: int, steps: list[sounds.Step], out: Array) -> bool:
        length, rate = self._headers[row, :2].tolist()
        is_whole = steps == [sounds.Step(rate, 0, length)]
        if isinstance(self._stored, Ragged):
            samples = self._stored[row]
        elif not flac.decode(
            _bytes_at(self._stored, row), samples := out if is_whole else np.empty(length, _FLOAT)
        ):
            return False
        if samples is not out:
            out[:] = sounds.through([samples], rate, steps)
        return True

    def _make_part(self, row: int, part: Any, steps: list[sounds.Step], out: Array) -> bool:
        """From the bytes that hold what is needed of a long WAV or FLAC."""
        found, (start, count) = self._header(row), self._part_needed(row, steps[0])
        steps = [steps[0]._replace(start=steps[0].start - start), *steps[1:]]
        if found.width:
            samples = sounds.samples_of_wav(found, part)
            if found.width < 0 and not np.isfinite(samples).all():
                return False
        else:
            is_all = steps == [sounds.Step(found.rate, 0, count)]
            samples = out if is_all else np.empty(count, _FLOAT)
            if not self._seekers[row].decode(part, start, samples):
                return False
        if samples is not out:
            out[:] = sounds.through([samples], found.rate, steps)
        return True


def resampled_lengths(lengths: Array | int, rates: Array | int, wanted: Array | int) -> Array:
    return np.asarray(np.maximum((2 * lengths * wanted + rates) // (2 * rates), 1))


def _bytes_at(files: Any, row: int) -> Array:
    if isinstance(files, Blobs):
        return files.view(row)
    # A copy, as a kernel would be compiled again for a read-only array.
    return np.frombuffer(bytearray(files[row]), np.uint8)


def _needed(steps: list[list[int]]) -> list[sounds.Step]:
    """Without those that change nothing, so that a crop after them is still the first."""
    pairs = itertools.pairwise(steps)
    changing = [new for (rate, _, length), new in pairs if new != [rate, 0, length]]
    first, *later = (sounds.Step(a, b, c) for a, b, c in changing or steps[:1])
    rate = steps[0][0]
    # A crop of a span is a smaller span.
    while (
        later
        and first.rate == later[0].rate == rate
        and 0 <= later[0].start <= first.length - later[0].length
    ):
        first = later[0]._replace(start=first.start + later.pop(0).start)
    if first.start < 0:
        later, first = [first, *later], sounds.Step(rate, 0, max(first.start + first.length, 1))
    return [first, *later]


def _headers_of(
    files: Any, name: str, batch: BatchView
) -> tuple[Array, dict[int, FlacSeeker], dict[int, Array]]:
    """A sounds.Header for each, what seeks in each long FLAC, and the clocks that some have."""

    def seeker_of(row: int) -> FlacSeeker | None:
        if (known := KNOWN.get(key := ("flac", long[row].key))) is None:
            known = FlacSeeker.of(long[row]) or False
            KNOWN.put(key, known, min(len(long[row]) // 64, _SEEKER_BYTES) * bool(known))
        return known or None

    def with_ends(file: LongFile) -> LongFile:
        file = file.holding([(0, _ENDS_BYTES), (len(file) - _ENDS_BYTES, len(file))])
        return file if file.startswith(_UNCODED) else whole_if_short(file)

    def is_slow(found: Index) -> bool:
        return not sounds.Header(*found["header"]).seeks

    headers, asked = np.tile(sounds.Header(0, 1), (len(files), 1)), {}
    rows = [row for row in range(len(files)) if row not in batch.failures]
    long = {n: files[n] for n in rows if isinstance(files, list) and isinstance(files[n], LongFile)}
    seekers = {row: each for row, each in for_rows(seeker_of, long).items() if each}
    for row in rows:
        if row in seekers:
            headers[row, :3] = seekers[row].length, seekers[row].rate, True
        elif row not in long and (plain := flac.header(_bytes_at(files, row))):
            headers[row, :2] = plain
        else:
            asked[row] = (files[row],)
    learning = Learning(batch.decoders, batch.failures, name)
    learnt = learning.of(sounds.header, asked, with_ends, is_slow)
    for row, found in learnt.items():
        headers[row] = found["header"]
    return headers, seekers, {row: each["clock"] for row, each in learnt.items() if "clock" in each}


def _samples_in(span: Span, found: sounds.Header) -> tuple[int, int]:
    """The first and their count. A video's sound has silence wherever it does not reach."""
    length, rate = found[:2]
    shift = round(found.delay * rate / 1e6) * span.is_of_video
    first = min(round(span.start * rate) - shift, length - 1)
    if math.isnan(span.stop):
        return first, length - first
    first = round(span.start * rate) if span.is_of_video else first
    count = round(span.duration * rate) if math.isnan(span.end) else round(span.end * rate) - first
    return first - shift, max(1, count if span.is_of_video else min(count, length - first))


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
            is_kept = isinstance(column, Blobs) or has_recordings(column)
            return column if is_kept else Blobs.of(rows_of(column))
        samples = converted_rows(field, column, failures, _as_samples)
        if not has_recordings(column):
            return samples
        spanned: Any = [replace(e, data=samples[n]) for n, e in enumerate(recordings_in(column))]
        return cast(Stored, spanned)

    def companions(self, field: Field, schema: Schema, is_item: bool) -> list[Field]:
        own, stated = f"{field.name}_{RATE}", _stated_rate(field, schema)
        if field.encoding != Encoding.FILE and not stated:
            return [field]
        is_taken = any(rate_field_of(each) == RATE for each in schema.values() if each is not field)
        name = own if own in schema or is_taken or is_item else RATE
        return [field.with_type(rate_field=name), field_of(name, np.int64, (), Plain(), fill=0)]

    def open(self, field: Field, schema: Schema, batch: BatchView) -> None:
        column, failures = batch.columns[field.name], batch.failures
        spans, seekers, timed = dict[int, Span](), dict[int, FlacSeeker](), dict[int, Array]()
        if has_recordings(column):
            recordings = recordings_in(column)
            spans = {row: each.span for row, each in enumerate(recordings) if each.span}
            column = [each.data for each in recordings]
            column = column if field.encoding == Encoding.FILE else ragged_of(column, _FLOAT, 1)
        if field.encoding == Encoding.FILE:
            headers, seekers, timed = _headers_of(column, field.name, batch)
        elif self.rate_field:
            rates = np.nan_to_num(batch.columns[_stated_rate(field, schema)]).astype(np.int64)
            headers = np.column_stack([column.shapes[:, 0], rates])
        else:
            return
        starts, lengths = np.zeros(len(headers), np.int64), headers[:, 0].copy()
        for row, (length, rate) in enumerate(headers[:, :2].tolist()):
            span = None if row in failures else spans.get(row)
            length = clocks.length_of(timed[row]) if span and row in timed else length
            # The limit is on what is decoded, which for these may be only a part.
            is_part = span or (isinstance(column, list) and isinstance(column[row], LongFile))
            reason = _past_limits(min(length, 1) if is_part else length, rate)
            if span and not (reason or span.is_of_video):
                reason = span.fault_in(length / rate)
            if reason:
                failures.setdefault(row, f"its {field.name} cannot be used: {reason}")
            elif span:
                found = sounds.Header(*headers[row].tolist())._replace(length=length)
                starts[row], lengths[row] = _samples_in(span, found)
        headers[list(failures), :2], lengths[list(failures)] = (0, 1), 0
        batch.columns[field.name] = own = AudioColumn(field, column, headers, batch, seekers, timed)
        batch.columns[self.rate_field] = own.rates
        if spans:
            own.go_by_clock(spans)
            own.add_step(field, own.rates, starts, lengths)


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
