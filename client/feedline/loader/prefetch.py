"""Keeps the next steps in work, on any workers, and hands them out in order.

It runs on the trainer's thread alone. A step is handed out only if
its cursor and shards are those that were asked for, so no fault can reorder or repeat one.
"""

from __future__ import annotations

import collections
import itertools
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from feedline.errors import FeedlineError, UnavailableError, WaitTimeoutError
from feedline.fields import Array, Column
from feedline.loader.cursor import Cursor
from feedline.loader.inbox import Inbox
from feedline.loader.lanes import Lane, Lanes
from feedline.loader.link import Event, Link
from feedline.loader.membership import Membership
from feedline.loader.service import Service
from feedline.loader.stats import Stats
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint, JobSpec
from feedline.wire import layout, limits, status


class _Bundle(NamedTuple):
    """The most that one Ask holds."""

    steps: int
    seconds: float
    size: int


# An Ask costs each end a few hundred microseconds, so small batches travel many to an Ask, and
# in shared memory even large ones travel a few.
_SMALL = _Bundle(limits.STEPS_PER_ASK, seconds=0.01, size=4 << 20)
_LARGE = _Bundle(4, seconds=0.6, size=112 << 20)
# Where workers keep steps, a run of about this many samples has one home.
_RUN_SAMPLES = 64
_POLL_SECONDS, _CALM_POLL_SECONDS = 0.05, 0.25
_RETRY_SECONDS = 0.2


class Delivery(NamedTuple):
    """One step, as the worker made it."""

    columns: dict[str, Column]
    failures: list[pb.Failure]
    shards: tuple[int, ...]


@dataclass(eq=False)
class _Request:
    id: int
    cursor: Cursor
    count: int
    shards: tuple[int, ...]
    # The lanes that have it in hand.
    lanes: list[Lane] = field(default_factory=list)
    suspect: bool = False
    due: float = 0.0
    trouble: str = ""
    answer: pb.Answer | None = None
    buffer: Array | None = None
    link: Link | None = None


class Prefetcher:
    def __init__(
        self,
        service: Service,
        membership: Membership,
        job: str,
        spec: JobSpec,
        transport: str,
        stats: Stats,
    ) -> None:
        self._service = service
        self._membership = membership
        self._job = job
        self._spec = spec
        self._transport = transport
        self._stats = stats
        self._inbox = Inbox()
        self._lanes = Lanes(self._open_link, self._inbox)
        self._ids = itertools.count(1)
        self._bundle_steps = 1
        self._run_steps = max(1, _RUN_SAMPLES * spec.world_size // spec.global_batch_size)
        # In order: steps that are ready, then requests, then the first step not yet asked for.
        self._ready: collections.deque[Delivery] = collections.deque()
        self._requests: collections.deque[_Request] = collections.deque()
        self._head: Cursor | None = None
        self._tail: Cursor | None = None

    def take(self, cursor: Cursor, following: Cursor, timeout: float) -> Delivery:
        """The step at `cursor`. Asking for any other than the next one discards the prefetched."""
        shards = self._shards_at(cursor)
        queued = self._ready or self._requests
        if cursor != self._head or (queued and queued[0].shards != shards):
            self._ready.clear()
            self._requests.clear()
            self._tail = cursor
        self._head = None  # If this call is interrupted, the next one starts afresh.
        if not self._ready:
            self._open(self._wait_for_first(cursor, timeout))
        self._head = following
        return self._ready.popleft()

    def peek(self) -> Delivery | None:
        """The step after the last one taken, if it is here."""
        head, self._head = self._head, None
        while event := self._inbox.next(0):
            self._handle(event)
        answer = self._requests[0].answer if self._requests else None
        if not self._ready and answer and not answer.HasField("error"):
            self._open(self._requests.popleft())
            self._dispatch(time.monotonic())
        self._head = head
        return self._ready[0] if self._ready else None

    def reset(self) -> None:
        """Drops the links and what they brought. A later `take` opens new ones."""
        self._lanes.close()
        self._ready.clear()
        self._requests.clear()
        self._head = None

    def close(self) -> None:
        self.reset()
        self._inbox.close()

    def _shards_at(self, cursor: Cursor) -> tuple[int, ...]:
        return self._membership.ownership.shards_at((cursor.epoch, cursor.position))

    def _open_link(self, worker: Endpoint) -> Link:
        opening = pb.Open(
            job=self._job,
            pipeline=self._spec.pipeline,
            fingerprint=self._spec.fingerprint,
            stamp=self._service.stamps.get(worker.host, ""),
            shared_memory=self._transport != "grpc",
            global_batch_size=self._spec.global_batch_size,
        )
        return Link(self._service, worker, opening, self._transport == "shm", self._inbox.post)

    def _wait_for_first(self, cursor: Cursor, timeout: float) -> _Request:
        deadline, looked = time.monotonic() + timeout, False
        while event := self._inbox.next(0):
            self._handle(event)
        while not (self._requests and self._requests[0].answer):
            self._membership.check()
            if failure := self._lanes.lasting_failure():
                raise failure
            now = time.monotonic()
            if now >= deadline:
                trouble = self._requests[0].trouble if self._requests else ""
                raise WaitTimeoutError(
                    f"waited {timeout:g} s for a worker to make step {cursor.step} of epoch "
                    f"{cursor.epoch}: {trouble or self._lanes.trouble()}"
                )
            calm = self._lanes.calm and self._requests and self._requests[0].lanes
            if looked or not calm:
                self._dispatch(now)
                self._hedge(now)
            looked, poll = True, _CALM_POLL_SECONDS if calm else _POLL_SECONDS
            event = self._inbox.next(min(poll, deadline - now))
            if not self._lanes.any_open:
                self._stats.count_unserved(time.monotonic() - now)
            if event:
                self._handle(event)
        first = self._requests.popleft()
        self._dispatch(time.monotonic())
        return first

    def _open(self, request: _Request) -> None:
        answer, buffer = request.answer, request.buffer
        assert answer is not None and buffer is not None and request.link is not None
        if answer.HasField("error"):
            raise status.from_message(answer.error)
        if answer.segment:
            buffer = request.link.segments.hand_out(answer.segment, buffer)
        columns = layout.unpack(buffer, answer.columns)
        failures = list(answer.failures)
        self._stats.count_steps(request.link, request.count)
        if request.count == 1:
            self._ready.append(Delivery(columns, failures, request.shards))
            return
        start = 0
        for step, stop in enumerate(itertools.accumulate(answer.rows)):
            part = {name: column[start:stop] for name, column in columns.items()}
            failed = [failure for failure in failures if failure.step == step]
            self._ready.append(Delivery(part, failed, request.shards))
            start = stop

    def _dispatch(self, now: float) -> None:
        self._lanes.follow(self._membership.workers, self._membership.standby, now)
        for request in self._requests:
            if not (request.answer or request.lanes) and now >= request.due:
                if (lane := self._lanes.choose(now)) is None:
                    return
                self._send(request, lane, now)
        window = self._lanes.window()
        while len(self._requests) < window and (lane := self._lanes.choose(now)):
            cursor = self._tail
            assert cursor is not None
            count = min(self._bundle_steps, cursor.remaining)
            if home := self._lanes.home_of(cursor.step // self._run_steps, now):
                if len(home.sent) >= home.credit:
                    return
                lane, count = home, min(count, self._run_steps - cursor.step % self._run_steps)
            self._requests.append(_Request(next(self._ids), cursor, count, self._shards_at(cursor)))
            self._tail = cursor.advanced(count)
            self._send(self._requests[-1], lane, now)

    def _hedge(self, now: float) -> None:
        """Asks a second worker for the step that the trainer waits for, if the first is late."""
        first = self._requests[0] if self._requests else None
        if first is None or not first.lanes or first.suspect:
            return
        waited = now - first.lanes[-1].sent[first.id]
        if waited > self._lanes.overdue_after() and (lane := self._lanes.choose(now, first.id)):
            self._send(first, lane, now)

    def _send(self, request: _Request, lane: Lane, now: float) -> None:
        cursor = request.cursor
        order, steps = cursor.current
        ask = pb.Ask(
            id=request.id,
            order=pb.Order(**vars(order)),
            epoch=cursor.epoch,
            bounds=[steps.start_of(cursor.step + k) for k in range(request.count + 1)],
            num_shards=self._spec.num_shards,
            shards=request.shards,
            keep_failed_rows=steps.last_batch == "pad",
            # Until the cause of a crash is known, another epoch's step may hold the same sample.
            suspect=any(
                other.suspect and not other.answer
                for other in self._requests
                if other is request or other.cursor.epoch != cursor.epoch
            ),
            crashing_ids=self._membership.crashing_ids,
        )
        assert lane.link is not None
        request.lanes.append(lane)
        lane.sent[request.id] = lane.last_sent = now
        lane.link.send(ask)

    def _handle(self, event: Event) -> None:
        lane, what = self._lanes.of(event.link), event.what
        if lane is None:
            return
        if isinstance(what, pb.Opened):
            lane.is_open, lane.failure = True, None
            self._service.stamps.setdefault(lane.worker.host, what.stamp)
            if event.link.transport == "shm":
                self._inbox.watch(event.link)
        elif isinstance(what, FeedlineError):
            self._lose(lane, what, suspect=True)
        elif what.ask_id == 0:
            self._lose(lane, status.from_message(what.error), suspect=False)
        else:
            self._accept(lane, what, event)

    def _lose(self, lane: Lane, failure: FeedlineError, suspect: bool) -> None:
        requests, self._requests = self._requests, collections.deque()
        for request in requests:
            if lane in request.lanes:
                request.lanes.remove(lane)
                request.suspect |= suspect
            if request.suspect and not (request.answer or request.lanes):
                # A suspect step is slow to make, so each goes alone and the first comes sooner.
                self._requests.extend(
                    _Request(next(self._ids), cursor, 1, request.shards, suspect=True)
                    for cursor in map(request.cursor.advanced, range(request.count))
                )
            else:
                self._requests.append(request)
        self._lanes.fail(lane, failure, time.monotonic())

    def _accept(self, lane: Lane, answer: pb.Answer, event: Event) -> None:
        round_trip = lane.answered(answer, event.time)
        if crashed := [failure.sample_id for failure in answer.failures if failure.crashed]:
            self._membership.note_crashing(*crashed)
        request = next((each for each in self._requests if each.id == answer.ask_id), None)
        if request is None or request.answer:
            return
        request.lanes.remove(lane)
        if not answer.HasField("error"):
            self._size_bundles(answer, self._stats.count_answer(answer, round_trip))
        elif isinstance(error := status.from_message(answer.error), UnavailableError):
            request.trouble = f"worker {lane.worker.name}: {error}"
            request.due = time.monotonic() + _RETRY_SECONDS
            return
        request.answer, request.buffer, request.link = answer, event.buffer, event.link

    def _size_bundles(self, answer: pb.Answer, seconds: float) -> None:
        steps = len(answer.rows)
        seconds, size = max(seconds / steps, 1e-6), max(answer.size / steps, 1)
        small = min(_SMALL.steps, _SMALL.seconds / seconds, _SMALL.size / size)
        large = min(_LARGE.steps, _LARGE.seconds / seconds, _LARGE.size / size)
        most = min(4 * steps, limits.BATCH_SIZE // self._spec.max_batch_size)
        most = min(most, int(answer.best_size // size)) if answer.best_size else most
        self._bundle_steps = max(1, int(min(most, max(small, large if answer.segment else 0))))
