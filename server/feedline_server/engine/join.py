"""Puts steps that were made apart into one Answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout
from feedline.wire.rows import gather
from feedline_server.engine.batch import Allocate


class AnswerStep(NamedTuple):
    """One of the steps of an Answer."""

    answer: pb.Answer
    buffer: Array
    number: int


def join(steps: Sequence[AnswerStep], allocate: Allocate) -> tuple[pb.Answer, Array]:
    """Copies them, and gives what making them together would have."""
    joined, parts = pb.Answer(), []
    for place, (answer, buffer, number) in enumerate(steps):
        first, rows = sum(answer.rows[:number]), answer.rows[number]
        columns = layout.unpack(buffer, answer.columns)
        parts.append({name: column[first : first + rows] for name, column in columns.items()})
        joined.rows.append(rows)
        joined.step_samples.extend(answer.step_samples[number : number + 1])
        for failure in answer.failures:
            if failure.step == number:
                joined.failures.append(failure)
                joined.failures[-1].step = place
        joined.notices.extend(answer.notices)
        joined.timing.read += answer.timing.read / len(answer.rows)
        joined.timing.decode += answer.timing.decode / len(answer.rows)
        joined.timing.augment += answer.timing.augment / len(answer.rows)
    places = np.split(np.arange(sum(joined.rows)), np.cumsum(joined.rows[:-1], dtype=np.int64))
    packed = gather(parts, places, allocate)
    joined.columns.extend(packed.columns)
    joined.size = len(packed.buffer)
    return joined, packed.buffer
