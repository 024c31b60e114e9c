"""Puts steps that were made apart into one Answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array, Ragged
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout
from feedline_server.batching.stages import Allocate


class Step(NamedTuple):
    """One of the steps of an Answer."""

    answer: pb.Answer
    buffer: Array
    number: int


def join(steps: Sequence[Step], allocate: Allocate) -> tuple[pb.Answer, Array]:
    """Copies them, and gives what making them together would have. No column may be sparse."""
    joined, parts = pb.Answer(), []
    for place, (answer, buffer, number) in enumerate(steps):
        first, rows = sum(answer.rows[:number]), answer.rows[number]
        columns = layout.unpack(buffer, answer.columns)
        parts.append({name: column[first : first + rows] for name, column in columns.items()})
        joined.rows.append(rows)
        for failure in answer.failures:
            if failure.step == number:
                joined.failures.append(failure)
                joined.failures[-1].step = place
        joined.timing.read += answer.timing.read / len(answer.rows)
        joined.timing.decode += answer.timing.decode / len(answer.rows)
        joined.timing.augment += answer.timing.augment / len(answer.rows)
    pieces = {name: [part[name] for part in parts] for name in parts[0]}
    packed = layout.pack({name: _room_for(each) for name, each in pieces.items()}, allocate)
    for name, column in layout.unpack(*packed).items():
        np.concatenate(list(map(_values, pieces[name])), out=_values(column))
    joined.columns.extend(packed.columns)
    joined.size = len(packed.buffer)
    return joined, packed.buffer


def _values(column: Any) -> Array:
    values: Array = column.values if isinstance(column, Ragged) else column
    return values


def _room_for(pieces: Sequence[Any]) -> layout.Blank | Ragged:
    values = list(map(_values, pieces))
    blank = layout.Blank(values[0].dtype, (sum(map(len, values)), *values[0].shape[1:]))
    if isinstance(pieces[0], Ragged):
        return Ragged(blank, np.concatenate([each.shapes for each in pieces]))
    return blank
