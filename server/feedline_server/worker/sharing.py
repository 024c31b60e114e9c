"""Makes a step once for all the streams that will ask for it, as the jobs of a sweep do.

The first to ask makes it, in memory that no trainer sees, and the others are owed it. Each gets a
copy. No stream ever waits for another's trainer: one that is owed too much is owed no more, and
makes those steps itself. It goes through what it is owed so fast that it tends to catch up.

Replicas are known to be coming, so a place is held for each until it first asks.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from feedline.fields import Array
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits
from feedline_server.engine.batch import Allocate
from feedline_server.engine.execute import ResponseStep, join
from feedline_server.system.context import POLL_SECONDS, Context
from feedline_server.worker.stream import Make

# The most of the budget that one stream can be owed, so that a slow one leaves room for the rest.
_MOST_OWED = 0.75
# However small they are, since each request looks through them.
_MOST_STEPS = 512
# A stream that has not asked for this long is owed nothing.
_IDLE_SECONDS = 10.0
_SPARE_BUFFERS = 8
# An epoch, and a step's first position and the one after its last.
_Span = tuple[int, int, int]


@dataclass(eq=False)
class _Piece:
    """A run of steps, made by one stream."""

    batch_request: pb.BatchRequest
    # Expected, until it is made.
    size: int
    ended: threading.Event = field(default_factory=threading.Event)
    made: tuple[pb.BatchResponse, Array] | None = None


@dataclass(eq=False)
class _Member:
    # How many streams will have its work, and whether it only holds the place of one of those.
    replicas: int = 0
    is_awaited: bool = False
    # All that decides a step's bytes, but for its span.
    work: Hashable = None
    # The epoch and position up to which it has asked, and when.
    reached: tuple[int, int] = (0, 0)
    asked: float = 0.0
    step_bytes: int = 0
    owed: dict[_Span, tuple[_Piece, int]] = field(default_factory=dict)


class Sharing:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._lock = threading.Lock()
        self._members: list[_Member] = []
        # Fresh pages would cost several times the copying.
        self._spare: collections.deque[Array] = collections.deque(maxlen=_SPARE_BUFFERS)
        self.reserved_bytes = 0
        self.shared_samples = 0

    @contextlib.contextmanager
    def among(self, pipeline: Hashable, make: Make, replicas: int = 0) -> Iterator[Make]:
        """Gives a stream's `make`, shared with those that name the same pipeline."""
        member = _Member(min(replicas, limits.STREAMS_PER_JOB))

        def make_shared(
            request: pb.BatchRequest, allocate: Allocate, context: Context
        ) -> tuple[pb.BatchResponse, Array]:
            is_own = request.suspect or request.HasField("listed")
            if is_own or not 1 < len(request.bounds) <= limits.STEPS_PER_REQUEST + 1:
                return make(request, allocate, context)
            response, buffer = self._answer(member, pipeline, make, request, allocate, context)
            member.step_bytes = response.size // len(response.rows)
            return response, buffer

        with self._lock:
            self._members.append(member)
        try:
            yield make_shared
        finally:
            with self._lock:
                self._members.remove(member)
                member.owed.clear()
                self._stop_awaiting(time.monotonic())
                self._settle()

    def _answer(
        self,
        member: _Member,
        pipeline: Hashable,
        make: Make,
        request: pb.BatchRequest,
        allocate: Allocate,
        context: Context,
    ) -> tuple[pb.BatchResponse, Array]:
        with self._lock:
            others = self._place(member, pipeline, request)
            steps, own, is_owed = self._claim(member, others, request)
        if len(own) == 1 and own[0].batch_request.bounds == request.bounds and not is_owed:
            response, buffer = make(request, allocate, context)
        else:
            try:
                for piece in own:  # Before any wait, so that waits cannot form a ring.
                    self._make(piece, make, context)
            finally:
                for piece in own:
                    piece.ended.set()
            response, buffer = join([self._step(*each, make, context) for each in steps], allocate)
            rows = zip(response.rows, steps, strict=True)
            with self._lock:
                self.shared_samples += sum(n for n, (piece, _) in rows if piece not in own)
        response.keeps_steps = bool(others)
        return response, buffer

    def _place(
        self, member: _Member, pipeline: Hashable, request: pb.BatchRequest
    ) -> list[_Member]:
        """Notes where a member is, and gives those with the same work."""
        work = pipeline, _essence(request, [], epoch=0).SerializeToString(deterministic=True)
        member.reached, member.asked = (request.epoch, request.bounds[-1]), time.monotonic()
        if self._stop_awaiting(member.asked) or work != member.work:
            if work != member.work:
                self._take_up(member, work)
            self._settle()
        active = (each for each in self._members if member.asked - each.asked <= _IDLE_SECONDS)
        return [each for each in active if each.work == work and each is not member]

    def _take_up(self, member: _Member, work: Hashable) -> None:
        alike = [each for each in self._members if each.work == work]
        member.work, member.owed = work, {}
        if place := next((each for each in alike if each.is_awaited and member.replicas), None):
            self._members.remove(place)
            member.owed = place.owed
        elif not any(each.replicas for each in alike):
            for _ in range(member.replicas - 1):
                self._members.append(_Member(member.replicas, True, work, asked=member.asked))

    def _stop_awaiting(self, now: float) -> bool:
        """Gives up the places of replicas that seem to use other workers. Says if it did."""
        if not (awaited := [each for each in self._members if each.is_awaited]):
            return False
        works = {each.work for each in self._members if not each.is_awaited}
        late = {e for e in awaited if now - e.asked > _IDLE_SECONDS or e.work not in works}
        self._members = [each for each in self._members if each not in late]
        return bool(late)

    def _claim(
        self, member: _Member, others: list[_Member], request: pb.BatchRequest
    ) -> tuple[list[tuple[_Piece, int]], list[_Piece], bool]:
        """Where each step comes from, the pieces to make, and whether another is owed any."""
        spans = [(request.epoch, *pair) for pair in itertools.pairwise(request.bounds)]
        steps: list[tuple[_Piece, int]] = []
        own, is_owed = [], False
        for is_held, group in itertools.groupby(spans, member.owed.__contains__):
            run = list(group)
            if is_held:
                steps += [member.owed[span] for span in run]
                continue
            bounds = [run[0][1], *(stop for *_, stop in run)]
            own.append(
                piece := _Piece(
                    _essence(request, bounds, request.epoch), len(run) * member.step_bytes
                )
            )
            steps += [(piece, number) for number in range(len(run))]
            is_owed |= self._offer(piece, run, others, member.asked)
        member.owed = {
            span: held for span, held in member.owed.items() if span[:2] >= member.reached
        }
        return steps, own, is_owed

    def _offer(self, piece: _Piece, run: list[_Span], others: list[_Member], now: float) -> bool:
        if not others:
            return False
        for each in self._members:
            if now - each.asked > _IDLE_SECONDS:
                each.owed.clear()
        if _held(self._members) + piece.size > self._budget:
            return False
        taken = False
        for each in others:
            has_room = _held([each]) + piece.size <= _MOST_OWED * self._budget
            has_room &= len(each.owed) < _MOST_STEPS
            for number, span in enumerate(run if has_room else ()):
                if span[:2] >= each.reached and span not in each.owed:
                    each.owed[span], taken = (piece, number), True
        return taken

    def _make(self, piece: _Piece, make: Make, context: Context) -> None:
        def allocate(size: int) -> Array:
            with contextlib.suppress(IndexError):
                if size <= len(spare := self._spare.pop()) <= 4 * size:
                    return spare[:size]
            return np.empty(size, np.uint8)[:]

        piece.made = _, buffer = make(piece.batch_request, allocate, context)
        assert isinstance(buffer.base, np.ndarray)
        piece.size = len(buffer.base)
        # Whoever reads the buffer holds the piece.
        weakref.finalize(piece, self._spare.append, buffer.base)

    def _step(self, piece: _Piece, number: int, make: Make, context: Context) -> ResponseStep:
        given_up_at = time.monotonic() + _IDLE_SECONDS
        while not piece.ended.wait(POLL_SECONDS) and time.monotonic() < given_up_at:
            context.check()
        if piece.made is not None:
            return ResponseStep(*piece.made, number)
        # Its maker has failed, hangs or was cancelled, and none of that is this stream's fault.
        request = _essence(
            piece.batch_request,
            piece.batch_request.bounds[number : number + 2],
            piece.batch_request.epoch,
        )
        return ResponseStep(*make(request, lambda size: np.empty(size, np.uint8), context), 0)

    def _settle(self) -> None:
        works = [each.work for each in self._members if each.work is not None]
        self.reserved_bytes = self._budget if len(set(works)) < len(works) else 0
        if not self.reserved_bytes:
            self._spare.clear()


def _held(members: list[_Member]) -> int:
    return sum(each.size for each in {piece for m in members for piece, _ in m.owed.values()})


def _essence(request: pb.BatchRequest, bounds: list[int], epoch: int) -> pb.BatchRequest:
    """With only what decides the bytes."""
    return pb.BatchRequest(
        order=request.order,
        epoch=epoch,
        bounds=bounds,
        num_shards=request.num_shards,
        shards=request.shards,
        keep_failed_rows=request.keep_failed_rows,
        blocked=request.blocked,
        unwanted=request.unwanted,
        bookmarks=request.bookmarks if bounds else "",
        crashing_ids=sorted(request.crashing_ids),
        part=request.part if request.HasField("part") else None,
    )
