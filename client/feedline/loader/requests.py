"""What a rank has asked of its workers."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.errors import FeedlineError
from feedline.loader.cursor import Cursor
from feedline.loader.lanes import Lane
from feedline.loader.machine import State, Transitions
from feedline.v1 import worker_pb2 as pb


class Reply(NamedTuple):
    response: pb.BatchResponse
    # What the worker gave in place of a batch.
    error: FeedlineError | None
    # Where the batch's bytes are. Only the transport looks into it.
    payload: Any


class RequestState(State):
    UNSENT = enum.auto()
    # One worker has it in hand, or several do, and the first response counts.
    SENT = enum.auto()
    ANSWERED = enum.auto()


REQUEST = Transitions(
    {
        RequestState.UNSENT: {"send": RequestState.SENT},
        RequestState.SENT: {
            "send": RequestState.SENT,
            "lose the last worker": RequestState.UNSENT,
            "answer": RequestState.ANSWERED,
        },
        RequestState.ANSWERED: {},
    }
)


@dataclass(eq=False)
class Request:
    """One request, which any worker can answer."""

    id: int
    part: pb.Part | None = None
    state: RequestState = RequestState.UNSENT
    # The lanes that have it in hand.
    lanes: list[Lane] = field(default_factory=list)
    # Whether a worker died with it in hand.
    suspect: bool = False
    # After a fault that may pass: when to send it again, and what the fault was.
    due: float = 0.0
    trouble: str = ""
    reply: Reply | None = None

    @property
    def home(self) -> str | None:
        return None if self.part is None else self.part.homes[self.part.index]

    def waits(self, now: float) -> bool:
        """Whether it should be sent."""
        return self.state is RequestState.UNSENT and now >= self.due

    def send(self, lane: Lane) -> None:
        self.state = REQUEST.after(self.state, "send")
        self.lanes.append(lane)

    def withdraw(self, lane: Lane) -> None:
        self.lanes.remove(lane)
        if not self.lanes:
            self.state = REQUEST.after(self.state, "lose the last worker")

    def answer(self, reply: Reply) -> None:
        self.state, self.reply, self.lanes = REQUEST.after(self.state, "answer"), reply, []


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
