"""Drives the Scheduler: carries out its commands, tells it what happens, and unpacks the steps.

It runs on the trainer's thread alone.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import select
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from feedline.errors import FeedlineError, printable
from feedline.fields import Array
from feedline.loader.cursor import Cursor
from feedline.loader.sampling import Listing
from feedline.loader.scheduler import Cancel, Delivery, Reply, Run, Scheduler, Send, WarnOfRefusal
from feedline.loader.stats import Stats
from feedline.loader.transport.link import Event, Link
from feedline.loader.transport.membership import Membership
from feedline.loader.transport.memory import PrivateBuffers, detach_small
from feedline.loader.transport.service import Service, Wait
from feedline.loader.workers import Connect, Disconnect, WorkerState
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint, JobSpec
from feedline.wire import layout, rows, shards, status
from feedline.wire.channel import host_name
from feedline.wire.layout import WireColumn

# Where the trainer's thread waits for news from its links. gRPC can only be read by blocking, so
# those links post from threads. A local socket is read here: a thread in between would add a third
# to the trainer's cost of a batch.


class Inbox:
    def __init__(self) -> None:
        # Bounded by the links' credit.
        self._posted: collections.deque[Event] = collections.deque()
        self._bell, self._pull = socket.socketpair()
        self._pull.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._bell, select.POLLIN)
        self._watched: dict[int, Link] = {}

    def post(self, event: Event) -> None:
        """From any thread."""
        self._posted.append(event)
        with contextlib.suppress(OSError):  # It is already ringing, or closed.
            self._pull.send(b"\0")

    def watch(self, link: Link) -> None:
        self._watched[link.fileno()] = link
        self._poll.register(link, select.POLLIN)

    def forget(self, link: Link) -> None:
        """Before the link closes, since its descriptor's number may be used again."""
        if link.fileno() in self._watched:
            with contextlib.suppress(KeyError):  # Ctrl-C cut `watch` short, or an earlier call.
                self._poll.unregister(link)
            del self._watched[link.fileno()]

    def next(self, timeout: float) -> Event | None:
        if not self._posted:
            for descriptor, _ in self._poll.poll(1000 * timeout):
                if link := self._watched.get(descriptor):
                    return link.read_local()
                self._bell.recv(4096)
        return self._posted.popleft() if self._posted else None

    def close(self) -> None:
        self._posted.clear()
        self._bell.close()
        self._pull.close()


class Payload(NamedTuple):
    buffer: Array
    link: Link


def steps_of(run: Run, num_shards: int, memory: PrivateBuffers) -> list[Delivery]:
    """Raises the error that a worker gave in their place, if any did."""
    replies = run.replies
    for reply in replies:
        if reply.error is not None:
            raise reply.error
    failures = [failure for each in replies for failure in each.response.failures]
    if len(replies) == 1:
        response, (buffer, link) = replies[0].response, replies[0].payload
        if response.segment:
            buffer = link.segments.hand_out(response.segment, buffer)
        columns = layout.unpack(buffer, response.columns)
    else:
        expected = shards.positions_in(run.bounds, run.shards, num_shards)
        columns = _merge(replies, failures, expected, memory)
        failures.sort(key=lambda failure: failure.position)
    columns = detach_small(columns)
    step_samples = list(replies[0].response.step_samples) or [0] * run.count
    bookmarks = list(replies[0].response.bookmarks) or [""] * run.count
    tokens = list(replies[0].response.step_tokens) or [0] * run.count
    sides = replies[0].response.step_sides
    if run.count == 1:
        return [
            Delivery(
                columns, failures, run.shards, step_samples[0], bookmarks[0], tokens[0], sides[:]
            )
        ]
    sizes = map(sum, zip(*(each.response.rows for each in replies), strict=True))
    return [
        Delivery(
            {name: column[start:stop] for name, column in columns.items()},
            [failure for failure in failures if failure.step == step],
            run.shards,
            step_samples[step],
            bookmarks[step],
            tokens[step],
            sides[2 * step : 2 * step + 2],
        )
        for step, (start, stop) in enumerate(
            itertools.pairwise(itertools.accumulate(sizes, initial=0))
        )
    ]


def _merge(
    replies: Sequence[Reply],
    failures: Sequence[pb.Failure],
    expected: Array,
    memory: PrivateBuffers,
) -> dict[str, WireColumn]:
    """Trusts no worker's idea of its part: each position must come once, or have failed."""
    pieces = [layout.unpack(each.payload.buffer, each.response.columns) for each in replies]
    positions = [cast(Array, piece.pop(layout.POSITIONS, expected)) for piece in pieces]
    made = np.sort(np.concatenate(positions))
    left_out = np.setdiff1d(np.array([each.position for each in failures], np.int64), made)
    if not np.array_equal(np.sort(np.concatenate([made, left_out])), expected):
        names = ", ".join(sorted({each.payload.link.worker.name for each in replies}))
        raise FeedlineError(
            f"the parts of a batch from {names} do not add up to it; give those workers the same "
            "version of Feedline"
        )
    places = [np.searchsorted(made, each) for each in positions]
    return layout.unpack(*rows.gather(pieces, places, memory.take))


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
        fetches_blocks: bool,
        listing: Listing | None,
        is_collated: bool,
    ) -> None:
        self._service = service
        self._membership = membership
        self._job = job
        self._spec = spec
        self._transport = transport
        self._stats = stats
        self._as_levels = as_levels
        self._scheduler = Scheduler(spec, host_name(), membership, membership.ownership.shards_at)
        self._scheduler.stops_at_epoch_end = fetches_blocks or is_collated
        self._scheduler.listing, self._scheduler.is_collated = listing, is_collated
        self._inbox = Inbox()
        self._links: dict[WorkerState, Link] = {}
        self._merged = PrivateBuffers()
        self._warned: set[tuple[str, str]] = set()
        # By topic, what the workers have noticed in the samples that they made.
        self.notices: dict[str, str] = {}
        # Those that each request is to have.
        self.bookmarks = ""
        self.counts_tokens = False
        self.unwanted: list[str] = []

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
        for worker in list(self._links):
            self._disconnect(worker)

    def close(self) -> None:
        self.reset()
        self._merged.clear()
        self._inbox.close()

    def _wait_for_first(self, cursor: Cursor, wait: Wait) -> None:
        scheduler, has_polled = self._scheduler, False
        while not scheduler.first_replies:
            self._membership.check()
            now, is_over = time.monotonic(), wait.is_over
            if not scheduler.workers.any_open and (refusal := scheduler.refusal(is_over)):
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
            if not scheduler.workers.any_open:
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
                case Send(worker, request):
                    request.crashing_ids.extend(self._membership.crashing_ids)
                    request.unwanted.extend(self.unwanted)
                    request.bookmarks, request.counts_tokens = self.bookmarks, self.counts_tokens
                    self._links[worker].send(request)
                case Cancel(worker, ask_ids):
                    self._links[worker].cancel(ask_ids)
                case Connect(worker):
                    self._links[worker] = self._connect(worker.endpoint)
                    self._links[worker].start()
                case Disconnect(worker):
                    self._disconnect(worker)
                case WarnOfRefusal(worker):
                    cause = str(worker.failure)
                    self._warn_once(worker, "cannot serve this job, and is left out", cause)

    def _connect(self, endpoint: Endpoint) -> Link:
        opening = pb.Open(
            job=self._job,
            pipeline=self._spec.pipeline,
            fingerprint=self._spec.fingerprint,
            stamp=self._service.stamps.get(endpoint.host, ""),
            shared_memory=self._transport != "grpc",
            global_batch_size=self._spec.global_batch_size,
            caller=self._service.caller,
            replicas=self._spec.replicas,
            ops_digest=self._service.ops_digest,
            as_levels=self._as_levels,
            narrows=True,
            collated=self._scheduler.is_collated,
        )
        return Link(self._service, endpoint, opening, self._transport == "shm", self._inbox.post)

    def _disconnect(self, worker: WorkerState) -> None:
        if link := self._links.get(worker):
            self._inbox.forget(link)
            link.close()
            self._links.pop(worker, None)  # Last, so that `reset` finishes an interrupted close.

    def _handle_arrived(self) -> None:
        while event := self._inbox.next(0):
            self._handle(event)

    def _handle(self, event: Event) -> None:
        worker = next((worker for worker, link in self._links.items() if link is event.link), None)
        if worker is None:  # Its link has been closed since.
            return
        what, now = event.what, time.monotonic()
        if isinstance(what, pb.Opened):
            self._on_opened(worker, event.link, what)
        elif isinstance(what, FeedlineError):
            self._scheduler.lost(worker, what, True, now)
        elif what.request_id == 0:  # The worker is leaving in good order.
            self._scheduler.lost(worker, status.from_message(what.error), False, now)
        else:
            self._on_answer(worker, what, event, now)
        self._obey()

    def _on_opened(self, worker: WorkerState, link: Link, opened: pb.Opened) -> None:
        self._scheduler.workers.opened(worker)
        self._service.stamps.setdefault(worker.endpoint.host, opened.stamp)
        if link.transport == "shm":
            self._inbox.watch(link)
        elif self._transport == "auto" and worker.endpoint.host == host_name():
            what = "is on this host, but sends batches by gRPC, which is slower"
            self._warn_once(worker, what, link.memory_trouble)

    def _on_answer(
        self, worker: WorkerState, response: pb.BatchResponse, event: Event, now: float
    ) -> None:
        for failure in response.failures:
            if failure.crashed:
                record = failure.record if failure.HasField("record") else failure.sample_id
                self._membership.note_crashing(record)
        for notice in response.notices:
            self.notices.setdefault(notice.topic, notice.text)
        assert event.buffer is not None
        error = status.from_message(response.error) if response.HasField("error") else None
        reply = Reply(response, error, Payload(event.buffer, event.link))
        if (round_trip := self._scheduler.answered(worker, reply, event.time, now)) is not None:
            self._stats.count_response(response, round_trip)

    def _warn_once(self, worker: WorkerState, what: str, cause: str) -> None:
        if cause and (worker.endpoint.name, what) not in self._warned:
            self._warned.add((worker.endpoint.name, what))
            _log.warning("Feedline: worker %s %s: %s", printable(worker.endpoint.name), what, cause)
