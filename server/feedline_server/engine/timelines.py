"""Refuses ops on sound and video whose samples do not share the one timeline that they assume.

Each check is tried on a few fixed samples as the pipeline is compiled, so every worker learns the
same. It then runs in every batch, for the samples that were not tried.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from feedline.errors import SpecError, printable
from feedline.fields import Array, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline_server.engine.draft import Draft
from feedline_server.engine.slices import in_slices
from feedline_server.engine.stages import Read, Stage
from feedline_server.kinds.audio import Sounds
from feedline_server.kinds.base import Follower, as_ragged, holds_bytes
from feedline_server.schema import Field, Schema, probe_ids
from feedline_server.system.refusing import refuse

# A reverberant tail or a codec's padding makes less of a difference than this.
_LEAST_SHARE = 0.9
# How many samples are tried. The second number applies if none of the first can be read.
_PROBES = 16, 256
_NEVER_BY_TIME = ("audio", "video", "image", "text", "tokens")

# Calls a function with the good rows of the samples that are tried, after the stages so far.
_Probe = Callable[[Callable[[Draft, list[int]], None]], None]


def timeline_checks(
    op: pb.Op, schema: Schema, stages: Sequence[Stage], draft_of: Callable[[Array], Draft]
) -> list[Stage]:
    """The stages to run just before this op."""
    probe, checks = partial(_probe, stages, draft_of), list[Stage]()
    title, fields = member_of(op).DESCRIPTOR.name, _recordings(op, schema)
    if op.HasField("log_mel") or op.HasField("truncate") or op.pad_to.length:
        checks += [_OneRate.learnt(title, field, probe) for field in fields if not field.rate]
    is_window = op.HasField("audio_crop") or op.HasField("sample_frames")
    if is_window and len(fields) > 1 and not member_of(op).shortest:
        checks.append(even := _Even(title, fields))
        probe(lambda draft, rows: even.run(draft))
    for each in op, *(inner for view in op.views.views for inner in view.ops):
        if each.WhichOneof("kind") in ("resample", "audio_crop", "sample_frames"):
            _refuse_left_behind(each, schema, probe)
    return checks


def _recordings(op: pb.Op, schema: Schema) -> list[Field]:
    """The sounds or clips that it acts on. The op itself refuses a wrong name."""
    member, which = member_of(op), op.WhichOneof("kind")
    if which == "sample_frames":
        found = [field for field in schema.values() if field.kind == "video"]
    else:
        found = [field for field in schema.values() if field.kind == "audio" and field.rate_field]
    names = [member.field] if which in ("truncate", "pad_to") else getattr(member, "fields", ())
    return [f for f in found if f.name in names] if which != "map" and names else found


def _probe(
    stages: Sequence[Stage],
    draft_of: Callable[[Array], Draft],
    look: Callable[[Draft, list[int]], None],
) -> None:
    def try_slice(ids: Array, rows: slice) -> None:
        draft = draft_of(ids[rows])
        for stage in stages:
            stage.run(draft)
        if good := [row for row in range(len(draft.records)) if row not in draft.failures]:
            look(draft, good)
            found.extend(good)

    # A view's stages read nothing. Its ops were tried when `Views` itself was added.
    if not stages or not isinstance(stages[0], Read):
        return
    trial, found = draft_of(np.empty(0, np.int64)), list[int]()
    for count in _PROBES:
        if not found:
            records = trial.reader.records_at(ids := probe_ids(trial.reader.size, count), 0)
            work = partial(try_slice, ids)
            in_slices(trial.reader, trial.footprint, records, trial.context, work)


def _name_of(draft: Draft, row: int) -> str:
    return printable(draft.reader.name(int(draft.records[row])))


def _lengths_of(field: Field, draft: Draft) -> Array:
    """In samples or frames, after the ops so far."""
    if field.kind == "audio":
        return Sounds.of(field, draft).lengths
    assert draft.scope is not None and draft.scope.geometry is not None
    return draft.scope.geometry.frames[field.name]


@dataclass
class _OneRate:
    """For an op that counts in samples, and so means something else at each rate."""

    op: str
    field: Field
    # Of the first sample that was tried and could be read, if any could.
    rate: int = 0
    sample: str = ""

    @classmethod
    def learnt(cls, op: str, field: Field, probe: _Probe) -> _OneRate:
        def learn(draft: Draft, rows: list[int]) -> None:
            if not check.rate:
                check.rate = int(draft.columns[field.rate_field][rows[0]])
                check.sample = _name_of(draft, rows[0])
            check.run(draft)

        check = cls(op, field)
        probe(learn)
        return check

    def run(self, draft: Draft) -> None:
        rates, name = draft.columns[self.field.rate_field], self.field.name
        if rows := set(np.flatnonzero(rates != self.rate).tolist()) - draft.failures.keys():
            row = min(rows)
            other = f"{self.sample} is at {self.rate} Hz"
            error = SpecError(
                f"{self.op} needs every {name!r} at one rate, but {_name_of(draft, row)} is at "
                f"{rates[row]} Hz, and {other if self.rate else 'no other could be read'}. "
                f"Put Resample({self.rate or rates[row]}) before it"
            )
            refuse(error, f"rates of {name}")


@dataclass(frozen=True)
class _Even:
    """For an op that takes one span of several fields, which must then be of one recording."""

    op: str
    fields: Sequence[Field]

    def run(self, draft: Draft) -> None:
        sizes, unit = np.array([_lengths_of(field, draft) for field in self.fields]), "frames"
        if self.fields[0].kind == "audio":
            sizes, unit = sizes / [draft.columns[field.rate_field] for field in self.fields], "s"
        is_uneven = sizes.min(axis=0) < _LEAST_SHARE * sizes.max(axis=0)
        if rows := set(np.flatnonzero(is_uneven).tolist()) - draft.failures.keys():
            pairs = zip(self.fields, sizes[:, min(rows)], strict=True)
            text = " and ".join(f"{size:g} {unit} of {field.name!r}" for field, size in pairs)
            error = SpecError(
                f"{self.op} takes the same span of each field, but {_name_of(draft, min(rows))} "
                f"has {text}. If they begin together and run at the same pace, pass "
                f"shortest=True. Otherwise give each its own {self.op}, with fields="
            )
            refuse(error, f"uneven for {self.op}")


def _refuse_left_behind(op: pb.Op, schema: Schema, probe: _Probe) -> None:
    """A field with an entry for each frame or sample would no longer line up with it."""

    def compare(draft: Draft, rows: list[int]) -> None:
        lengths = _lengths_of(timed, draft)[rows, None]
        for name in others:
            column = draft.columns[name]
            column = column.column if isinstance(column, Follower) else column
            if isinstance(column, np.ndarray | Ragged):
                fits = as_ragged(column).shapes[rows] == lengths
                # A sound may have its channels first. A frame's own axes never come first.
                fits = fits.any(axis=1) if timed.kind == "audio" else fits[:, 0]
                matches[name].extend(fits[lengths[:, 0] > 1].tolist())

    others = [
        name
        for name, field in schema.items()
        if field.shape and field.kind not in _NEVER_BY_TIME and not holds_bytes(field)
        if not (field.kind == "plain" and field.is_declared)
    ]
    if member_of(op).fields or not others or not (recordings := _recordings(op, schema)):
        return
    timed, matches = recordings[0], {name: list[bool]() for name in others}
    probe(compare)
    for name in (name for name, each in matches.items() if each and all(each)):
        title, unit = member_of(op).DESCRIPTOR.name, "sample" if timed.kind == "audio" else "frame"
        error = SpecError(
            f"{title} would leave {name!r} as it is, though it has an entry for each {unit} of "
            f'{timed.name!r}. If it is {timed.kind} too, declare it as "{timed.kind}". Otherwise '
            f"change both in a Map, or pass fields={timed.name!r} to leave it as it is"
        )
        refuse(error, f"left behind {name}")
