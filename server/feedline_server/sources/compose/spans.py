"""`spans`: each sample is a part of its recording, which the sound's or the video's type cuts."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import DataError, SpecError
from feedline.fields import Array, offsets_of
from feedline.spec.declarations import kind_of
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.digest import digest
from feedline_server.ordering.records import among_parts
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    Unit,
    formats_in,
    hold,
    opens,
    readers_in,
)
from feedline_server.sources.compose.subsets import Wrapper
from feedline_server.sources.formats.tables.spans import (
    OFFSET,
    PER_SECOND,
    columns_among,
    seconds_in,
)
from feedline_server.sources.formats.tables.stored import null_fault
from feedline_server.types.audio import RATE, rate_names
from feedline_server.types.base import Field, List, Untyped, holds_bytes, listed
from feedline_server.types.recordings import Recording, Span, recordings_in

_ROLES = "start", "end", "duration"
_KINDS = ("audio", "video")
# What NeMo's models learn from. A row that lacks one may be a mistake, or be meant to have none.
_TARGETS = ("text", "label")
_AT_ONCE = 1 << 16
# In seconds. It is over any batch's budget, and its microseconds can still be multiplied.
_LONGEST_STATED = 1e6
_OTHER_UNIT = re.compile(
    r"(?:[\W_](?i:ms|msecs?|millis|frames?|samples?)|[a-z](?:Ms|Frame|Sample))$"
)


@opens(pb.Spans)
class SpansReader(Wrapper):
    def __init__(self, source: pb.Spans, opening: OpenContext) -> None:
        part, self._fields = opening.part(source.source), list(source.fields)
        schema, self._columns = part.info.schema, _time_columns(source, part)
        for name in self._fields:
            if name not in schema or isinstance(schema[name].type, List):
                raise SpecError(f"spans needs {name!r} to be one recording, among {listed(schema)}")
        kinds = {name: schema[name].type.kind for name in self._fields}
        kinds |= {each.field: kind_of(each) for each in opening.declared if each.field in kinds}
        # It is not refused yet, since a split opens its source before a later `declare`.
        self._untyped = [name for name, kind in kinds.items() if kind not in _KINDS]
        for name in self._fields:
            is_samples = kinds[name] == "audio" and not holds_bytes(schema[name])
            if (
                is_samples
                and not schema[name].encoding
                and schema.keys().isdisjoint(rate_names(name))
            ):
                raise SpecError(f"spans needs a field {RATE!r} beside the samples in {name!r}")
        # A video's sound may begin before or after its first frame, and must stay in step with it.
        self._tracks = [n for n in kinds if kinds[n] == "audio" and "video" in kinds.values()]
        self._work = digest(json.dumps([self._fields, self._columns]).encode())
        fingerprint = digest(b"spans", part.info.fingerprint.encode(), self._work.encode())
        tables, used = formats_in(part), {*self._fields, *self._columns.values()}
        # A batch has no way to show a null, so it leaves out the keys that only some rows have.
        # Each is here with whether any row has it.
        self._left_out = {
            name: any(getattr(each, "optional", {}).get(name, True) for each in tables)
            for name in schema
            if name not in used and any(name in getattr(each, "optional", ()) for each in tables)
        }
        self._unsettled = [name for name in _TARGETS if self._left_out.get(name)]
        partial = [n for n, is_had in self._left_out.items() if is_had and n not in _TARGETS]
        warning = (
            f"only some rows of the manifest have {', '.join(map(repr, partial))}, so spans leaves "
            "that out. To keep it, give the Table a value for the other rows in fill_null="
        )
        schema = {name: field for name, field in schema.items() if name not in self._left_out}
        # The field of durations, if some are null. Those reach to the end, and are given as NaN.
        name = self._columns.get("duration", "")
        self._open_ended = name * any(name in getattr(each, "with_nulls", ()) for each in tables)
        if self._open_ended and not holds_bytes(schema[name]) and schema[name].dtype.kind != "f":
            schema[name] = replace(schema[name], dtype=np.dtype(np.float64))
        warnings = [*part.info.warnings, *[warning] * bool(partial)]
        super().__init__(part, fingerprint=fingerprint, schema=schema, warnings=warnings)

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        if not (wanted := list(filter(options.wants, self._fields))):
            return self._stored(records, options)[0]
        for name in self._unsettled:
            raise DataError(
                f"only some rows of the manifest have {name!r}. Give the Table a value for the "
                "others in fill_null=, or pass columns=: without it to leave it out, or with it "
                "to make those rows bad samples"
            )
        for name in filter(options.wants, self._untyped):
            raise SpecError(f'spans needs {name!r} to be declared as "audio" or "video"')
        samples, open_ended = self._stored(records, self._with_times(options))
        spans = self._spans_in(samples, open_ended)
        for name in wanted:
            items = list[Any](recordings_in(samples.columns[name]))
            for row, (item, span) in enumerate(zip(items, spans, strict=True)):
                if item.span:
                    raise SpecError(f"{name!r} has been through `spans` twice")
                items[row] = Recording(item.data, span._replace(is_of_video=name in self._tracks))
            samples.columns[name] = items
        return samples

    def hold(self, records: Array, options: ReadOptions) -> object:
        return hold(self.part, records, self._with_times(options))

    def units(self, fields: Collection[str]) -> list[Unit]:
        if set(self._fields).isdisjoint(fields):
            return super().units(fields)
        with_times = list(dict.fromkeys([*fields, *self._columns.values()]))
        return [each.with_work(self._work) for each in super().units(with_times)]

    def stated_seconds(self, name: str, records: Array) -> Array:
        if name not in self._fields:
            return stated_seconds(self.part, name, records)
        seconds = np.full(len(records), np.nan)
        options = ReadOptions(only=list(self._columns.values()), is_scan=True)
        for first in () if self.info.runs_code else range(0, len(records), _AT_ONCE):
            samples, open_ended = self._stored(records[first : first + _AT_ONCE], options)
            own = seconds[first : first + _AT_ONCE]
            own[:] = [each.stop - each.start for each in self._spans_in(samples, open_ended)]
            own[list(samples.failures)] = 0
        return seconds.clip(max=_LONGEST_STATED)

    def _stored(self, records: Array, options: ReadOptions) -> tuple[Samples, list[int]]:
        """Also gives the rows whose duration is null."""
        if not (self._left_out or self._open_ended):
            return super().read(records, options), []
        name, schema = self._open_ended, self.info.schema
        others = [each for each in schema if options.wants(each) and each != name]
        samples = super().read(records, options._replace(only=others))
        samples.columns = {n: c for n, c in samples.columns.items() if n not in self._left_out}
        if not (name and options.wants(name)):
            return samples, []
        # By itself, as a row has only one failure, and this one must hide no other.
        own = super().read(records, options._replace(only=[name]))
        rows = [row for row, fault in own.failures.items() if fault == null_fault(name)]
        samples.failures |= {n: own.failures[n] for n in own.failures.keys() - rows}
        if not holds_bytes(schema[name]):
            own.columns[name] = np.array(own.columns[name], schema[name].dtype)
            own.columns[name][rows] = np.nan
        columns = samples.columns | {name: own.columns[name]}
        samples.columns = {each: columns[each] for each in schema if each in columns}
        return samples, rows

    def _with_times(self, options: ReadOptions) -> ReadOptions:
        if options.only is None:
            return options
        return options._replace(only=list(dict.fromkeys([*options.only, *self._columns.values()])))

    def _spans_in(self, samples: Samples, open_ended: list[int]) -> list[Span]:
        """It adds the failures. A sample with a wrong time has any span."""
        schema, failures = self.part.info.schema, samples.failures
        times = {
            role: _seconds_of(schema[name], samples.columns[name])
            for role, name in self._columns.items()
        }
        count = len(next(iter(times.values())))
        for role, own in times.items():
            is_time = np.isfinite(own) & (own >= 0)
            is_time[open_ended if role == "duration" else []] = True
            for row in np.flatnonzero(~is_time).tolist():
                failures.setdefault(row, f"its {self._columns[role]} is no time of 0 or more")
        starts = times.get("start", np.zeros(count))
        ends, durations = (times.get(role, np.full(count, np.nan)) for role in ("end", "duration"))
        for row in np.flatnonzero((ends <= starts) | (durations == 0)).tolist():
            failures.setdefault(row, f"its span does not end after its start, {starts[row]:.10g} s")
        return list(map(Span, starts.tolist(), ends.tolist(), durations.tolist()))


def stated_seconds(reader: Reader, name: str, records: Array) -> Array:
    """The durations that `spans` gives a field, with no file opened. NaN where it gives none."""
    if isinstance(reader, SpansReader):
        return reader.stated_seconds(name, records)
    seconds, parts = np.full(len(records), np.nan), readers_in(reader)
    firsts = offsets_of(np.array([part.info.ids.record_count for part in parts], np.int64))
    for number, rows, own in among_parts(firsts, records) if parts else ():
        seconds[rows] = stated_seconds(parts[number], name, own)
    return seconds


def _time_columns(source: pb.Spans, part: Reader) -> dict[str, str]:
    """By role."""
    schema = part.info.schema
    named = {role: name for role in _ROLES if (name := getattr(source, role))}
    if source.start == OFFSET and OFFSET not in schema and len(named) > 1:
        stored = [getattr(each, "stored_names", [OFFSET]) for each in formats_in(part)]
        if not any("start" in columns_among(names) for names in stored):
            del named["start"]
    for role, name in named.items():
        field = schema.get(name)
        if field is None or not (holds_bytes(field) or field.shape == ()):
            raise SpecError(
                f"spans needs {role}={name!r} to be a field of seconds, among {listed(schema)}"
            )
        if _OTHER_UNIT.search(name) and not (holds_bytes(field) or _unit_of(field)):
            raise SpecError(
                f"spans takes seconds, and by its name {name!r} counts something else. Store it in "
                "seconds, or if it has those, rename it with a Table's columns="
            )
    return named


def _unit_of(field: Field) -> str:
    return field.type.unit if isinstance(field.type, Untyped) else ""


def _seconds_of(field: Field, column: Any) -> Array:
    if holds_bytes(field):
        return np.array([seconds_in(os.fsdecode(bytes(each))) for each in column], np.float64)
    values = np.asarray(column)
    if values.dtype == np.float32:  # As it was written, or 0.1 would lie after a frame at 0.1 s.
        values = values.astype(str)
    seconds: Array = values.astype(np.float64) / PER_SECOND.get(_unit_of(field), 1.0)
    return seconds
