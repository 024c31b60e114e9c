"""Drives the Scheduler: carries out its commands, and tells it what the links bring, and when.

It runs on the trainer's thread alone.
"""

from __future__ import annotations

import contextlib
import logging
import time

from feedline.errors import FeedlineError, printable
from feedline.loader.commands import Cancel, Send, WarnOfRefusal
from feedline.loader.cursor import Cursor
from feedline.loader.lanes import Connect, Disconnect, Lane
from feedline.loader.requests import Reply
from feedline.loader.scheduler import Delivery, Scheduler
from feedline.loader.stats import Stats
from feedline.loader.transport.inbox import Inbox
from feedline.loader.transport.link import Event, Link
from feedline.loader.transport.membership import Membership
from feedline.loader.transport.memory import PrivateBuffers
from feedline.loader.transport.service import Service
from feedline.loader.transport.unpacking import Payload, steps_of
from feedline.loader.transport.waiting import Wait
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint, JobSpec
from feedline.wire import status
from feedline.wire.channel import host_name

_log = logging.getLogger("feedline")
_POLL_SECONDS, _CALM_POLL_SECONDS = 0.05, 0.25


class Fetcher:
    def __init__(
        self,
        service: Service,
        membership: Membership,
        job: str,
        spec: JobSpec,
        transport: str,
        stats: Stats,
        as_levels: bool,
    ) -> None:
        self._service = service
        self._membership = membership
        self._job = job
        self._spec = spec
        self._transport = transport
        self._stats = stats
        self._as_levels = as_levels
        self._scheduler = Scheduler(spec, host_name(), membership, membership.ownership.shards_at)
        self._inbox = Inbox()
        self._links: dict[Lane, Link] = {}
        self._merged = PrivateBuffers()
        self._warned: set[tuple[str, str]] = set()
        # By topic, what the workers have noticed in the samples that they made.
        self.notices: dict[str, str] = {}

    def take(self, cursor: Cursor, following: Cursor, timeout: float) -> Delivery:
        """The step at `cursor`. Asking for any other than the next one discards the prefetched."""
        scheduler = self._scheduler
        scheduler.seek(cursor)
        if not scheduler.ready:
            self._obey()
            self._handle_arrived()
            if not scheduler.first_replies:
                with contextlib.closing(Wait(timeout, self._spec.on_error == "skip")) as wait:
                    self._wait_for_first(cursor, wait)
            self._unpack_first()
        return scheduler.hand_out(following)

    def peek(self) -> Delivery | None:
        """The step after the last one taken, if it is here. If it raises, call `reset`."""
        scheduler = self._scheduler
        self._handle_arrived()
        replies = [] if scheduler.ready else scheduler.first_replies
        if replies and not any(each.error for each in replies):
            self._unpack_first()
        return scheduler.ready[0] if scheduler.ready else None

    def links(self) -> list[Link]:
        return list(self._links.values())

    def discard_prefetched(self) -> None:
        """Keeps the links. Without them, a worker would end the processes that run users' code."""
        self._scheduler.doubt()

    def reset(self) -> None:
        """Drops the links and what they brought. A later `take` opens new ones."""
        self._scheduler.reset()
        # An interruption may have come between a command and its carrying out, so none is trusted.
        self._scheduler.commands.clear()
        for lane in list(self._links):
            self._disconnect(lane)

    def close(self) -> None:
        self.reset()
        self._merged.clear()
        self._inbox.close()

    def _wait_for_first(self, cursor: Cursor, wait: Wait) -> None:
        scheduler, has_polled = self._scheduler, False
        while not scheduler.first_replies:
            self._membership.check()
            now, is_over = time.monotonic(), wait.is_over
            if not scheduler.lanes.any_open and (refusal := scheduler.refusal(is_over)):
                raise refusal
            if is_over:
                awaited = f"a worker to make step {cursor.step} of epoch {cursor.epoch}"
                raise wait.error(awaited, scheduler.trouble())
            is_calm = scheduler.is_calm
            if has_polled or not is_calm:
                scheduler.dispatch(now)
                scheduler.hedge(now)
                self._obey()
            has_polled, poll = True, _CALM_POLL_SECONDS if is_calm else _POLL_SECONDS
            event = self._inbox.next(max(0.0, min(poll, wait.interval, wait.deadline - now)))
            if not scheduler.lanes.any_open:
                self._stats.count_unserved(time.monotonic() - now)
            if event:
                self._handle(event)
            else:
                wait.ask(lambda: [link.explain() for link in self.links()])

    def _unpack_first(self) -> None:
        run = self._scheduler.take_run(time.monotonic())
        self._obey()
        self._scheduler.add_ready(steps_of(run, self._spec.num_shards, self._merged))
        for link in {reply.payload.link for reply in run.replies}:
            self._stats.count_steps(link.worker.name, link.transport, run.count)

    def _obey(self) -> None:
        commands = self._scheduler.commands
        while commands:
            match commands.popleft():
                case Send(lane, request):
                    request.crashing_ids.extend(self._membership.crashing_ids)
                    self._links[lane].send(request)
                case Cancel(lane, ask_ids):
                    self._links[lane].cancel(ask_ids)
                case Connect(lane):
                    self._links[lane] = self._connect(lane.worker)
                    self._links[lane].start()
                case Disconnect(lane):
                    self._disconnect(lane)
                case WarnOfRefusal(lane):
                    cause = str(lane.failure)
                    self._warn_once(lane, "cannot serve this job, and is left out", cause)

    def _connect(self, worker: Endpoint) -> Link:
        opening = pb.Open(
            job=self._job,
            pipeline=self._spec.pipeline,
            fingerprint=self._spec.fingerprint,
            stamp=self._service.stamps.get(worker.host, ""),
            shared_memory=self._transport != "grpc",
            global_batch_size=self._spec.global_batch_size,
            caller=self._service.caller,
            replicas=self._spec.replicas,
            ops_digest=self._service.ops_digest,
            as_levels=self._as_levels,
        )
        return Link(self._service, worker, opening, self._transport == "shm", self._inbox.post)

    def _disconnect(self, lane: Lane) -> None:
        if link := self._links.get(lane):
            self._inbox.forget(link)
            link.close()
            self._links.pop(lane, None)  # Last, so that `reset` finishes an interrupted close.

    def _handle_arrived(self) -> None:
        while event := self._inbox.next(0):
            self._handle(event)

    def _handle(self, event: Event) -> None:
        lane = next((lane for lane, link in self._links.items() if link is event.link), None)
        if lane is None:  # Its link has been closed since.
            return
        what, now = event.what, time.monotonic()
        if isinstance(what, pb.Opened):
            self._on_opened(lane, event.link, what)
        elif isinstance(what, FeedlineError):
            self._scheduler.lost(lane, what, True, now)
        elif what.request_id == 0:  # The worker is leaving in good order.
            self._scheduler.lost(lane, status.from_message(what.error), False, now)
        else:
            self._on_answer(lane, what, event, now)
        self._obey()

    def _on_opened(self, lane: Lane, link: Link, opened: pb.Opened) -> None:
        self._scheduler.lanes.opened(lane)
        self._service.stamps.setdefault(lane.worker.host, opened.stamp)
        if link.transport == "shm":
            self._inbox.watch(link)
        elif self._transport == "auto" and lane.worker.host == host_name():
            what = "is on this host, but sends batches by gRPC, which is slower"
            self._warn_once(lane, what, link.memory_trouble)

    def _on_answer(self, lane: Lane, response: pb.BatchResponse, event: Event, now: float) -> None:
        for failure in response.failures:
            if failure.crashed:
                record = failure.record if failure.HasField("record") else failure.sample_id
                self._membership.note_crashing(record)
        for notice in response.notices:
            self.notices.setdefault(notice.topic, notice.text)
        assert event.buffer is not None
        error = status.from_message(response.error) if response.HasField("error") else None
        reply = Reply(response, error, Payload(event.buffer, event.link))
        if (round_trip := self._scheduler.answered(lane, reply, event.time, now)) is not None:
            self._stats.count_response(response, round_trip)

    def _warn_once(self, lane: Lane, what: str, cause: str) -> None:
        if cause and (lane.worker.name, what) not in self._warned:
            self._warned.add((lane.worker.name, what))
            _log.warning("Feedline: worker %s %s: %s", printable(lane.worker.name), what, cause)
