"""Refuses ops on sound and video whose samples do not share the one timeline that they assume.

Each check is tried on a few fixed samples as the pipeline is compiled, so every worker learns the
same. It then runs in every batch, for the samples that were not tried.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from feedline.errors import SpecError, printable
from feedline.fields import Array, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline_server.system.refusing import refuse
from feedline_server.types.audio import Audio, AudioColumn, rate_field_of
from feedline_server.types.base import (
    BatchView,
    Field,
    Plain,
    Schema,
    SpatialColumn,
    as_ragged,
    holds_bytes,
)
from feedline_server.types.image import Image
from feedline_server.types.text import Json, Text
from feedline_server.types.tokens import Tokens
from feedline_server.types.video import Video

# A reverberant tail or a codec's padding makes less of a difference than this.
_LEAST_SHARE = 0.9
_NEVER_BY_TIME = (Audio, Video, Image, Text, Json, Tokens)
# Calls a function with the good rows of the samples that are tried, after the stages so far.
TrySamples = Callable[[Callable[[BatchView, list[int]], None]], None]


def timeline_checks(op: pb.Op, schema: Schema, probe: TrySamples) -> list[OneRate | _Even]:
    """The stages to run just before this op."""
    checks: list[OneRate | _Even] = []
    title, fields = member_of(op).DESCRIPTOR.name, _recordings(op, schema)
    if op.HasField("log_mel") or op.HasField("truncate") or op.pad_to.length:
        checks += [
            OneRate.learnt(title, field, probe) for field in fields if not field.type_as(Audio).rate
        ]
    is_window = op.HasField("audio_crop") or op.HasField("sample_frames")
    if is_window and len(fields) > 1 and not member_of(op).shortest:
        checks.append(
            even := _Even(
                title, fields, op.sample_frames.HasField("fps") or op.sample_frames.uniform
            )
        )
        probe(lambda batch, rows: even.run(batch))
    for each in op, *(inner for view in op.views.views for inner in view.ops):
        if each.WhichOneof("kind") in ("resample", "audio_crop", "sample_frames"):
            _refuse_left_behind(each, schema, probe)
    return checks


def _recordings(op: pb.Op, schema: Schema) -> list[Field]:
    """The sounds or clips that it acts on. The op itself refuses a wrong name."""
    member, which = member_of(op), op.WhichOneof("kind")
    if which == "sample_frames":
        found = [field for field in schema.values() if isinstance(field.type, Video)]
    else:
        found = [field for field in schema.values() if rate_field_of(field)]
    names = [member.field] if which in ("truncate", "pad_to") else getattr(member, "fields", ())
    return [f for f in found if f.name in names] if which != "map" and names else found


def _lengths_of(field: Field, batch: BatchView) -> Array:
    """In samples or frames, after the ops so far."""
    if isinstance(field.type, Audio):
        return AudioColumn.of(field, batch).lengths
    frames: Array = batch.columns[field.name].geometry.frames[field.name]
    return frames


@dataclass
class OneRate:
    """For an op that counts in samples, and so means something else at each rate."""

    op: str
    field: Field
    # Of the first sample that was tried and could be read, if any could.
    rate: int = 0
    sample: str = ""

    @classmethod
    def learnt(cls, op: str, field: Field, probe: TrySamples) -> OneRate:
        def learn(batch: BatchView, rows: list[int]) -> None:
            if not check.rate:
                check.rate = int(batch.columns[rate_field_of(field)][rows[0]])
                check.sample = printable(batch.name_of(rows[0]))
            check.run(batch)

        check = cls(op, field)
        probe(learn)
        return check

    def run(self, batch: BatchView) -> None:
        rates, name = batch.columns[rate_field_of(self.field)], self.field.name
        if rows := set(np.flatnonzero(rates != self.rate).tolist()) - batch.failures.keys():
            row = min(rows)
            sample = printable(batch.name_of(row))
            other = f"{self.sample} is at {self.rate} Hz"
            error = SpecError(
                f"{self.op} needs every {name!r} at one rate, but {sample} is at "
                f"{rates[row]} Hz, and {other if self.rate else 'no other could be read'}. "
                f"Put Resample({self.rate or rates[row]}) before it"
            )
            refuse(error, f"rates of {name}")


@dataclass(frozen=True)
class _Even:
    """For an op that takes one span of several fields, which must then be of one recording."""

    op: str
    fields: Sequence[Field]
    is_by_time: bool

    def run(self, batch: BatchView) -> None:
        sizes, unit = np.array([_lengths_of(field, batch) for field in self.fields]), "frames"
        if self.is_by_time and isinstance(self.fields[0].type, Video):
            every = [batch.columns[f.name].geometry.timelines[f.name] for f in self.fields]
            sizes = np.array([[each.seconds for each in own] for own in every])
            unit = "s"
        elif isinstance(self.fields[0].type, Audio):
            sizes, unit = (
                sizes / [batch.columns[rate_field_of(field)] for field in self.fields],
                "s",
            )
        is_uneven = sizes.min(axis=0) < _LEAST_SHARE * sizes.max(axis=0)
        if rows := set(np.flatnonzero(is_uneven).tolist()) - batch.failures.keys():
            name = printable(batch.name_of(min(rows)))
            pairs = zip(self.fields, sizes[:, min(rows)], strict=True)
            text = " and ".join(f"{size:g} {unit} of {field.name!r}" for field, size in pairs)
            error = SpecError(
                f"{self.op} takes the same span of each field, but {name} has "
                f"{text}. If they begin together and run at the same pace, pass "
                f"shortest=True. Otherwise give each its own {self.op}, with fields="
            )
            refuse(error, f"uneven for {self.op}")


def _refuse_left_behind(op: pb.Op, schema: Schema, probe: TrySamples) -> None:
    """A field with an entry for each frame or sample would no longer line up with it."""

    def compare(batch: BatchView, rows: list[int]) -> None:
        lengths = _lengths_of(timed, batch)[rows, None]
        for name in others:
            column = batch.columns[name]
            column = column.column if isinstance(column, SpatialColumn) else column
            if isinstance(column, np.ndarray | Ragged):
                fits = as_ragged(column).shapes[rows] == lengths
                # A sound may have its channels first. A frame's own axes never come first.
                fits = fits.any(axis=1) if timed.type.kind == "audio" else fits[:, 0]
                matches[name].extend(fits[lengths[:, 0] > 1].tolist())

    others = [
        name
        for name, field in schema.items()
        if field.shape and not isinstance(field.type, _NEVER_BY_TIME) and not holds_bytes(field)
        if not (isinstance(field.type, Plain) and field.is_declared)
    ]
    if member_of(op).fields or not others or not (recordings := _recordings(op, schema)):
        return
    timed, matches = recordings[0], {name: list[bool]() for name in others}
    probe(compare)
    for name in (name for name, each in matches.items() if each and all(each)):
        title, kind = member_of(op).DESCRIPTOR.name, timed.type.kind
        unit = "sample" if kind == "audio" else "frame"
        error = SpecError(
            f"{title} would leave {name!r} as it is, though it has an entry for each {unit} of "
            f'{timed.name!r}. If it is {kind} too, declare it as "{kind}". Otherwise '
            f"change both in a Map, or pass fields={timed.name!r} to leave it as it is"
        )
        refuse(error, f"left behind {name}")
