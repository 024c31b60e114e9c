"""Keeps the next steps in work, on any workers, and hands them out in order.

It runs on the trainer's thread alone. A step is handed out only if
its cursor and shards are those that were asked for, so no fault can reorder or repeat one.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

from feedline.errors import AccessError, DataError, FeedlineError, UnavailableError, printable
from feedline.loader.cursor import Cursor
from feedline.loader.inbox import Inbox
from feedline.loader.lanes import Lane, Lanes
from feedline.loader.link import Event, Link
from feedline.loader.membership import Membership
from feedline.loader.memory import Buffers
from feedline.loader.requests import Delivery, Reply, Request, Run
from feedline.loader.service import Service
from feedline.loader.stats import Stats
from feedline.loader.waiting import Wait
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint, JobSpec
from feedline.wire import limits, status
from feedline.wire.channel import host_name

_log = logging.getLogger("feedline")


class _Bundle(NamedTuple):
    """The most that one Ask holds."""

    steps: int
    seconds: float
    size: int


# An Ask costs each end a few hundred microseconds, so small batches travel many to an Ask, and
# in shared memory, or in parts, even large ones travel a few.
_SMALL = _Bundle(limits.STEPS_PER_ASK, seconds=0.01, size=4 << 20)
_LARGE = _Bundle(4, seconds=0.6, size=112 << 20)
# Where workers keep steps, a run of about this many samples has one home.
_RUN_SAMPLES = 64
_POLL_SECONDS, _CALM_POLL_SECONDS = 0.05, 0.25
_RETRY_SECONDS = 0.2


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
        self._merged = Buffers()
        self._ids = itertools.count(1)
        self._bundle_steps = 1
        self._warned: set[tuple[str, str]] = set()
        self._run_steps = max(1, _RUN_SAMPLES * spec.world_size // spec.global_batch_size)
        # In order: steps that are ready, those asked for, and the first not yet asked for.
        self._ready: collections.deque[Delivery] = collections.deque()
        self._runs: collections.deque[Run] = collections.deque()
        self._head: Cursor | None = None
        self._tail: Cursor | None = None

    def take(self, cursor: Cursor, following: Cursor, timeout: float) -> Delivery:
        """The step at `cursor`. Asking for any other than the next one discards the prefetched."""
        shards = self._shards_at(cursor)
        queued = self._ready or self._runs
        if cursor != self._head or (queued and queued[0].shards != shards):
            self._ready.clear()
            self._runs.clear()
            self._lanes.cancel_all()
            # One step comes soonest, and is all that a peek will take.
            self._tail, self._bundle_steps = cursor, 1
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
        replies = self._runs[0].replies if self._runs and not self._ready else []
        if replies and not any(each.answer.HasField("error") for each in replies):
            self._open(self._runs.popleft())
            self._dispatch(time.monotonic())
        self._head = head
        return self._ready[0] if self._ready else None

    def reset(self) -> None:
        """Drops the links and what they brought. A later `take` opens new ones."""
        self._lanes.close()
        self._ready.clear()
        self._runs.clear()
        self._head = None

    def close(self) -> None:
        self.reset()
        self._merged.clear()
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
            caller=self._service.caller,
        )
        return Link(self._service, worker, opening, self._transport == "shm", self._inbox.post)

    def _wait_for_first(self, cursor: Cursor, timeout: float) -> Run:
        while event := self._inbox.next(0):
            self._handle(event)
        if not (self._runs and self._runs[0].replies):
            with contextlib.closing(Wait(timeout, self._spec.on_error == "skip")) as wait:
                self._wait_for_reply(cursor, wait)
        first = self._runs.popleft()
        self._dispatch(time.monotonic())
        return first

    def _wait_for_reply(self, cursor: Cursor, wait: Wait) -> None:
        membership, looked = self._membership, False
        while not (self._runs and self._runs[0].replies):
            membership.check()
            now, is_over = time.monotonic(), wait.is_over
            if not self._lanes.any_open and (
                refusal := self._lanes.refusal([*membership.workers, *membership.standby], is_over)
            ):
                raise refusal
            if is_over:
                trouble = next((each.trouble for each in self._awaited() if each.trouble), "")
                awaited = f"a worker to make step {cursor.step} of epoch {cursor.epoch}"
                raise wait.error(awaited, trouble or self._lanes.trouble())
            calm = self._lanes.calm and any(each.lanes for each in self._awaited())
            if looked or not calm:
                self._dispatch(now)
                self._hedge(now)
            looked, poll = True, _CALM_POLL_SECONDS if calm else _POLL_SECONDS
            event = self._inbox.next(max(0.0, min(poll, wait.interval, wait.deadline - now)))
            if not self._lanes.any_open:
                self._stats.count_unserved(time.monotonic() - now)
            if event:
                self._handle(event)
            else:
                wait.ask(lambda: [link.explain() for link in self._lanes.links()])

    def _awaited(self) -> list[Request]:
        """What the next step still lacks."""
        return [each for each in self._runs[0].requests if not each.reply] if self._runs else []

    def _requests(self) -> Iterator[tuple[Run, Request]]:
        return ((run, request) for run in self._runs for request in run.requests)

    def _open(self, run: Run) -> None:
        self._ready.extend(run.deliveries(self._spec.num_shards, self._merged))
        for link in {reply.link for reply in run.replies}:
            self._stats.count_steps(link, run.count)

    def _dispatch(self, now: float) -> None:
        lanes, workers = self._lanes, self._membership.workers
        lanes.follow(workers, self._membership.standby, now)
        if self._spec.shuffle:
            lanes.choose_homes(workers)
        prompt = lanes.prompt(now)
        for run in self._runs:
            self._place(run, prompt, now)
        room = lanes.window() - sum(len(run.requests) for run in self._runs)
        while room > 0 and (lane := lanes.choose(now)):
            cursor = self._tail
            assert cursor is not None
            count = min(self._bundle_steps, cursor.remaining)
            if not lanes.homes and (home := lanes.home_of(cursor.step // self._run_steps, now)):
                if not home.has_room:
                    return
                lane, count = home, min(count, self._run_steps - cursor.step % self._run_steps)
            homes = lanes.homes if (shards := self._shards_at(cursor)) else []
            parts = [pb.Part(homes=homes, index=index) for index in range(len(homes))]
            requests = [Request(next(self._ids), part) for part in parts or (None,)]
            self._runs.append(run := Run(cursor, count, shards, requests))
            self._tail, room = cursor.advanced(count), room - len(requests)
            if parts:
                self._place(run, prompt, now)
            else:
                self._send(run, requests[0], lane, now)
        if lanes.homes:
            self._employ_idle(prompt, now)

    def _place(self, run: Run, prompt: dict[str, Lane], now: float) -> None:
        """Sends what it can of a run. A part waits for its home, unless that is late or gone."""
        for request in run.requests:
            if request.waits(now):
                home = None if request.trouble else prompt.get(request.home or "")
                lane = home or self._lanes.choose(now)
                if lane and lane.has_room:
                    self._send(run, request, lane, now)

    def _employ_idle(self, prompt: dict[str, Lane], now: float) -> None:
        """A worker that is far ahead takes the least urgent part that waits for another."""
        # One that shares steps among jobs only looks idle: it may be making them for another.
        if idle := [lane for lane in prompt.values() if not (lane.sent or lane.keeps_steps)]:
            waiting = [(run, each) for run, each in self._requests() if each.waits(now)]
            for lane, (run, request) in zip(idle, reversed(waiting), strict=False):
                self._send(run, request, lane, now)

    def _hedge(self, now: float) -> None:
        """Asks a second worker for what the trainer waits for, if the first is late."""
        for request in self._awaited():
            if request.lanes and not request.suspect:
                last = request.lanes[-1]
                late = last.unexcused * (now - last.sent[request.id]) > self._lanes.overdue_after()
                if late and (lane := self._lanes.choose(now, request.id)):
                    self._send(self._runs[0], request, lane, now)

    def _send(self, run: Run, request: Request, lane: Lane, now: float) -> None:
        cursor = run.cursor
        order, steps = cursor.current
        ask = pb.Ask(
            id=request.id,
            order=pb.Order(**vars(order)),
            epoch=cursor.epoch,
            bounds=run.bounds,
            num_shards=self._spec.num_shards,
            shards=run.shards,
            part=request.part,
            stands_in=request.home not in (None, lane.worker.name),
            keep_failed_rows=steps.last_batch == "pad",
            # Until the cause of a crash is known, another epoch's step may hold the same sample.
            suspect=any(
                other.suspect and not other.reply
                for its, other in self._requests()
                if other is request or its.cursor.epoch != cursor.epoch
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
            self._lanes.proven.add(lane.worker.name)
            self._service.stamps.setdefault(lane.worker.host, what.stamp)
            if event.link.transport == "shm":
                self._inbox.watch(event.link)
            elif self._transport == "auto" and lane.worker.host == host_name():
                self._warn_once(
                    lane,
                    "is on this host, but sends batches by gRPC, which is slower",
                    event.link.memory_trouble,
                )
        elif isinstance(what, FeedlineError):
            self._lose(lane, what, suspect=True)
        elif what.ask_id == 0:
            self._lose(lane, status.from_message(what.error), suspect=False)
        else:
            self._accept(lane, what, event)

    def _lose(self, lane: Lane, failure: FeedlineError, suspect: bool) -> None:
        for _, request in self._requests():
            if lane in request.lanes:
                request.lanes.remove(lane)
                request.suspect |= suspect
        runs, self._runs = self._runs, collections.deque()
        for run in runs:
            if any(request.suspect and request.is_unsent for request in run.requests):
                # A suspect step is slow to make, so each goes alone and the first comes sooner.
                self._runs.extend(
                    Run(cursor, 1, run.shards, [Request(next(self._ids), suspect=True)])
                    for cursor in map(run.cursor.advanced, range(run.count))
                )
            else:
                self._runs.append(run)
        self._lanes.fail(lane, failure, time.monotonic())
        if lane.refuses and self._lanes.any_open:
            self._warn_once(lane, "cannot serve this job, and is left out", str(failure))

    def _warn_once(self, lane: Lane, what: str, cause: str) -> None:
        if cause and (lane.worker.name, what) not in self._warned:
            self._warned.add((lane.worker.name, what))
            _log.warning("Feedline: worker %s %s: %s", printable(lane.worker.name), what, cause)

    def _accept(self, lane: Lane, answer: pb.Answer, event: Event) -> None:
        round_trip = lane.answered(answer, event.time)
        if crashed := [failure.sample_id for failure in answer.failures if failure.crashed]:
            self._membership.note_crashing(*crashed)
        request = next((each for _, each in self._requests() if each.id == answer.ask_id), None)
        if request is None or request.reply:
            return
        request.lanes.remove(lane)
        if not answer.HasField("error"):
            parts = len(request.part.homes) if request.part else 1
            self._size_bundles(answer, parts, self._stats.count_answer(answer, round_trip))
        elif isinstance(error := status.from_message(answer.error), UnavailableError):
            request.trouble = f"worker {lane.worker.name}: {error}"
            request.due = time.monotonic() + _RETRY_SECONDS
            return
        elif isinstance(error, AccessError | DataError) and self._lanes.has_other_than(lane):
            self._lose(lane, error, suspect=False)  # The fault may be in its copy of the data.
            return
        assert event.buffer is not None
        request.reply = Reply(answer, event.buffer, event.link)

    def _size_bundles(self, answer: pb.Answer, parts: int, seconds: float) -> None:
        steps = len(answer.rows)
        seconds, size = max(seconds / steps, 1e-6), max(answer.size / steps, 1)
        small = min(_SMALL.steps, _SMALL.seconds / seconds, _SMALL.size / size)
        large = min(_LARGE.steps, _LARGE.seconds / seconds, _LARGE.size / size / parts)
        most = min(4 * steps, limits.BATCH_SIZE // self._spec.max_batch_size)
        most = min(most, int(answer.best_size // size)) if answer.best_size else most
        if parts == 1 or any(answer.rows):  # An empty part says nothing of the others.
            best = max(small, large) if answer.segment or parts > 1 else small
            self._bundle_steps = max(1, int(min(most, best)))
