"""What a rank has asked of its workers, and the steps that the answers come to."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from feedline.errors import FeedlineError
from feedline.fields import Array, Column
from feedline.loader.cursor import Cursor
from feedline.loader.lanes import Lane
from feedline.loader.link import Link
from feedline.loader.memory import Buffers, detach_small
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout, rows, shards, status


class Delivery(NamedTuple):
    """One step, as a worker made it."""

    columns: dict[str, Column]
    failures: list[pb.Failure]
    shards: tuple[int, ...]


class Reply(NamedTuple):
    answer: pb.Answer
    buffer: Array
    link: Link


@dataclass(eq=False)
class Request:
    """One Ask, which any worker can answer."""

    id: int
    part: pb.Part | None = None
    # The lanes that have it in hand.
    lanes: list[Lane] = field(default_factory=list)
    suspect: bool = False
    due: float = 0.0
    trouble: str = ""
    reply: Reply | None = None

    @property
    def home(self) -> str | None:
        return None if self.part is None else self.part.homes[self.part.index]

    @property
    def is_unsent(self) -> bool:
        return not (self.reply or self.lanes)

    def waits(self, now: float) -> bool:
        """Whether it should be sent."""
        return self.is_unsent and now >= self.due


@dataclass(eq=False)
class Run:
    """Consecutive steps: one request for the whole, or one for each part."""

    cursor: Cursor
    count: int
    shards: tuple[int, ...]
    requests: list[Request]

    @property
    def bounds(self) -> list[int]:
        steps, first = self.cursor.current.steps, self.cursor.step
        return [steps.start_of(first + number) for number in range(self.count + 1)]

    @property
    def replies(self) -> list[Reply]:
        """Empty until all have come."""
        replies = [each.reply for each in self.requests if each.reply]
        return replies if len(replies) == len(self.requests) else []

    def deliveries(self, num_shards: int, memory: Buffers) -> list[Delivery]:
        """Raises the error that a worker gave in their place, if any did."""
        replies = self.replies
        for answer, *_ in replies:
            if answer.HasField("error"):
                raise status.from_message(answer.error)
        failures = [failure for each in replies for failure in each.answer.failures]
        if len(replies) == 1:
            ((answer, buffer, link),) = replies
            if answer.segment:
                buffer = link.segments.hand_out(answer.segment, buffer)
            columns = layout.unpack(buffer, answer.columns)
        else:
            expected = shards.positions_in(self.bounds, self.shards, num_shards)
            columns = _merge(replies, failures, expected, memory)
            failures.sort(key=lambda failure: failure.position)
        columns = detach_small(columns)
        if self.count == 1:
            return [Delivery(columns, failures, self.shards)]
        sizes = map(sum, zip(*(each.answer.rows for each in replies), strict=True))
        return [
            Delivery(
                {name: column[start:stop] for name, column in columns.items()},
                [failure for failure in failures if failure.step == step],
                self.shards,
            )
            for step, (start, stop) in enumerate(
                itertools.pairwise(itertools.accumulate(sizes, initial=0))
            )
        ]


def _merge(
    replies: Sequence[Reply], failures: Sequence[pb.Failure], expected: Array, memory: Buffers
) -> dict[str, Column]:
    """Trusts no worker's idea of its part: each position must come once, or have failed."""
    pieces = [layout.unpack(each.buffer, each.answer.columns) for each in replies]
    positions = [cast(Array, piece.pop(layout.POSITIONS, expected)) for piece in pieces]
    made = np.sort(np.concatenate(positions))
    left_out = np.setdiff1d(np.array([each.position for each in failures], np.int64), made)
    if not np.array_equal(np.sort(np.concatenate([made, left_out])), expected):
        names = ", ".join(sorted({each.link.worker.name for each in replies}))
        raise FeedlineError(
            f"the parts of a batch from {names} do not add up to it; give those workers the same "
            "version of Feedline"
        )
    places = [np.searchsorted(made, each) for each in positions]
    return layout.unpack(*rows.gather(pieces, places, memory.take))
