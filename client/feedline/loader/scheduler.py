"""Decides which steps to ask of which workers, and hands the steps out in order. It has no I/O.

It has no I/O and no clock. It is told what happened and when, and leaves commands for its driver.
A step is handed out only if its cursor and shards are those that were asked for, so no fault can
reorder or repeat one.
"""

from __future__ import annotations

import collections
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from feedline.errors import AccessError, DataError, FeedlineError, UnavailableError
from feedline.loader.cursor import Cursor
from feedline.loader.machine import State, Transitions
from feedline.loader.sampling import Listing
from feedline.loader.workers import Connect, Disconnect, Workers, WorkerState
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint, JobSpec
from feedline.v1.worker_pb2 import BatchRequest, BatchResponse
from feedline.wire import limits
from feedline.wire.buckets import ranks_differ_in_buckets


class _Bundle(NamedTuple):
    """The most that one request holds."""

    steps: int
    seconds: float
    size: int


# A request costs each end a few hundred microseconds, so small batches travel many to a request. In
# shared memory, or in parts, even large ones travel a few.
_SMALL = _Bundle(limits.STEPS_PER_REQUEST, seconds=0.01, size=4 << 20)
_SMALL_IN_MEMORY = _SMALL._replace(size=16 << 20)
# One process makes these one after another, so more would leave others idle at an epoch's end.
_SERIAL = _SMALL_IN_MEMORY._replace(seconds=0.025)
_LARGE = _Bundle(4, seconds=0.6, size=112 << 20)


def steps_after(
    response: BatchResponse, parts: int, max_batch_size: int, is_serial: bool = False
) -> int:
    """How many steps the next requests should hold, going by this response."""
    steps, timing = len(response.rows), response.timing
    seconds = max((timing.read + timing.decode + timing.augment) / steps, 1e-6)
    size = max(response.size / steps, 1)
    bundle = (_SERIAL if is_serial else _SMALL_IN_MEMORY) if response.segment else _SMALL
    # Narrowed arrays are small on their way, and take only memory at its ends.
    if any(array.sent_as for column in response.columns for array in column.arrays):
        bundle = _SMALL_IN_MEMORY
    small = min(bundle.steps, bundle.seconds / seconds, bundle.size / size)
    large = min(_LARGE.steps, _LARGE.seconds / seconds, _LARGE.size / size / parts)
    most = min(4 * steps, limits.BATCH_SIZE // max_batch_size)
    most = min(most, int(response.best_size // size)) if response.best_size else most
    best = max(small, large) if (response.segment or parts > 1) and not is_serial else small
    return max(1, int(min(most, best)))


class Send(NamedTuple):
    worker: WorkerState
    batch_request: BatchRequest


class Cancel(NamedTuple):
    """The worker still answers each of these, if only with an error."""

    worker: WorkerState
    ask_ids: list[int]


class WarnOfRefusal(NamedTuple):
    worker: WorkerState


Command = Connect | Disconnect | Send | Cancel | WarnOfRefusal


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
    # The workers that have it in hand.
    workers: list[WorkerState] = field(default_factory=list)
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

    def send(self, worker: WorkerState) -> None:
        self.state = REQUEST.after(self.state, "send")
        self.workers.append(worker)

    def withdraw(self, worker: WorkerState) -> None:
        self.workers.remove(worker)
        if not self.workers:
            self.state = REQUEST.after(self.state, "lose the last worker")

    def answer(self, reply: Reply) -> None:
        self.state, self.reply, self.workers = REQUEST.after(self.state, "answer"), reply, []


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


# Where workers keep steps, a run of about this many samples has one home.
_RUN_SAMPLES = 64
_RETRY_SECONDS = 0.2


class Roster(Protocol):
    """What the coordinator last said. Each list is replaced, never changed in place."""

    @property
    def workers(self) -> Sequence[Endpoint]: ...

    @property
    def standby(self) -> Sequence[Endpoint]: ...


class Delivery(NamedTuple):
    """One step, as a worker made it."""

    columns: dict[str, Any]
    failures: list[pb.Failure]
    shards: tuple[int, ...]
    # Under a budget: the step's samples on all the ranks.
    step_samples: int = 0
    # Of a Stream's online parts, at its end.
    bookmarks: str = ""
    # If they were asked for: the tokens that are learnt on all the ranks.
    step_tokens: int = 0
    # With buckets: the height and the width of this rank's.
    sides: Sequence[int] = ()


class Queue(State):
    # Whatever is queued is for no known step, and is discarded at the next seek.
    UNSURE = enum.auto()
    # The trainer waits for the first step. If that is interrupted, the next seek starts afresh.
    TAKING = enum.auto()
    # The first step is the one after the last that was handed out.
    AHEAD = enum.auto()


QUEUE = Transitions(
    {
        Queue.UNSURE: {"seek": Queue.TAKING, "doubt": Queue.UNSURE},
        Queue.TAKING: {"seek": Queue.TAKING, "hand out": Queue.AHEAD, "doubt": Queue.UNSURE},
        Queue.AHEAD: {"seek": Queue.TAKING, "doubt": Queue.UNSURE},
    }
)


class Scheduler:
    def __init__(
        self,
        spec: JobSpec,
        host: str,
        roster: Roster,
        shards_at: Callable[[tuple[int, int]], tuple[int, ...]],
    ) -> None:
        self._spec, self._roster, self._shards_at = spec, roster, shards_at
        # The driver carries these out, in order, before it reports anything more.
        self.commands: collections.deque[Command] = collections.deque()
        self.workers = Workers(host, self.commands.append)
        self.state = Queue.UNSURE
        self._ids = itertools.count(1)
        self._bundle_steps = 1
        self._run_steps = max(1, _RUN_SAMPLES * spec.world_size // spec.global_batch_size)
        # In order: the steps that are ready, and those that have been asked for.
        self.ready: collections.deque[Delivery] = collections.deque()
        self._runs: collections.deque[Run] = collections.deque()
        # The first of all those steps, and the one after the last.
        self._head: Cursor | None = None
        self._tail: Cursor | None = None
        # An epoch's first steps may cost whole blocks from a store, and many such jobs have only
        # one epoch. A torch data set may change before the next. With this, none is asked for
        # ahead until the trainer has gone on to a second.
        self.stops_at_epoch_end = False
        self._sought_epoch = 0
        # A user's sampler, which decides each step's samples.
        self.listing: Listing | None = None
        # Whether one process makes all of a request's steps, one after another.
        self.is_collated = False

    def seek(self, cursor: Cursor) -> None:
        """The trainer wants this step. Unless it is the next one, all that is queued goes."""
        shards, queued = self._shards_at((cursor.epoch, cursor.position)), self.ready or self._runs
        is_next = self.state is Queue.AHEAD and cursor == self._head
        self.state = QUEUE.after(self.state, "seek")
        if is_next and cursor.epoch > self._sought_epoch:
            self.stops_at_epoch_end = False
        self._sought_epoch = cursor.epoch
        if not is_next or (queued and queued[0].shards != shards):
            self.ready.clear()
            self._runs.clear()
            self.commands.extend(
                Cancel(worker, list(worker.sent)) for worker in self.workers if worker.sent
            )
            # One step comes soonest, and is all that a peek will take.
            self._tail, self._bundle_steps = cursor, 1

    @property
    def first_replies(self) -> list[Reply]:
        """Those of the first run. It is empty until they have all come."""
        return self._runs[0].replies if self._runs else []

    def take_run(self, now: float) -> Run:
        """Removes the first run, which has been answered. The driver then adds its steps."""
        run = self._runs.popleft()
        self.dispatch(now)
        return run

    def add_ready(self, steps: Iterable[Delivery]) -> None:
        self.ready.extend(steps)

    def hand_out(self, following: Cursor) -> Delivery:
        step, self._head = self.ready.popleft(), following
        self.state = QUEUE.after(self.state, "hand out")
        return step

    def doubt(self) -> None:
        """The next seek discards all that is queued, and keeps the workers."""
        self.state = QUEUE.after(self.state, "doubt")

    def reset(self) -> None:
        """Drops the workers and what they brought. A later seek opens them again."""
        self.doubt()
        self.workers.close()
        self.ready.clear()
        self._runs.clear()

    @property
    def is_calm(self) -> bool:
        """Whether only an answer can give it anything to do."""
        return self.workers.calm and any(each.workers for each in self._awaited())

    def refusal(self, is_last_chance: bool) -> FeedlineError | None:
        return self.workers.refusal([*self._roster.workers, *self._roster.standby], is_last_chance)

    def trouble(self) -> str:
        """Why the first step has not come."""
        return next((r.trouble for r in self._awaited() if r.trouble), "") or self.workers.trouble()

    def dispatch(self, now: float) -> None:
        """Sends what is due, and asks for further steps while there is room."""
        workers, endpoints = self.workers, self._roster.workers
        workers.follow(endpoints, self._roster.standby, now)
        # Parts are told apart by their positions, which a group's samples share.
        spec = self._spec
        is_whole = spec.batch_budget or self.is_collated or ranks_differ_in_buckets(spec)
        if spec.shuffle and not is_whole:
            workers.choose_homes(endpoints)
        prompt = workers.prompt(now)
        for run in self._runs:
            self._place(run, prompt, now)
        room = workers.window() - sum(len(run.requests) for run in self._runs)
        while room > 0 and (worker := workers.choose(now)):
            cursor = self._tail
            assert cursor is not None
            if self.stops_at_epoch_end and cursor.epoch > self._sought_epoch:
                break
            count = min(self._bundle_steps, cursor.remaining)
            if self.listing and not (count := self.listing.available(cursor, count)):
                break
            if not workers.homes and (home := workers.home_of(cursor.step // self._run_steps, now)):
                if not home.has_room:
                    return
                worker, count = home, min(count, self._run_steps - cursor.step % self._run_steps)
            shards = self._shards_at((cursor.epoch, cursor.position))
            homes = workers.homes if shards else []
            parts = [pb.Part(homes=homes, index=index) for index in range(len(homes))]
            requests = [Request(next(self._ids), part) for part in parts or (None,)]
            self._tail, room = cursor.advanced(count), room - len(requests)
            self._runs.append(run := Run(cursor, count, shards, requests))
            if parts:
                self._place(run, prompt, now)
            else:
                self._send(run, requests[0], worker, now)
        if workers.homes:
            self._employ_idle(prompt, now)

    def hedge(self, now: float) -> None:
        """Asks a second worker for what the trainer waits for, if the first is late."""
        for request in self._awaited():
            if request.workers and not request.suspect:
                last = request.workers[-1]
                late = last.unexcused * (now - last.sent[request.id]) > self.workers.overdue_after()
                if late and (worker := self.workers.choose(now, request.id)):
                    self._send(self._runs[0], request, worker, now)

    def lost(self, worker: WorkerState, failure: FeedlineError, suspect: bool, now: float) -> None:
        """A worker's stream has ended. With `suspect`, a sample in its hands may have killed it."""
        for _, request in self._requests():
            if worker in request.workers:
                request.withdraw(worker)
                request.suspect |= suspect
        runs, self._runs = self._runs, collections.deque()
        for run in runs:
            if any(each.suspect and each.state is RequestState.UNSENT for each in run.requests):
                # A suspect step is slow to make, so each goes alone and the first comes sooner.
                self._runs.extend(
                    Run(cursor, 1, run.shards, [Request(next(self._ids), suspect=True)])
                    for cursor in map(run.cursor.advanced, range(run.count))
                )
            else:
                self._runs.append(run)
        self.workers.fail(worker, failure, now)
        if worker.refuses and self.workers.any_open:
            self.commands.append(WarnOfRefusal(worker))

    def answered(
        self, worker: WorkerState, reply: Reply, arrived: float | None, now: float
    ) -> float | None:
        """Returns the request's round trip, if the answer is a batch that is still wanted."""
        response, error = reply.response, reply.error
        round_trip = worker.answered(response, arrived)
        request = next(
            (each for _, each in self._requests() if each.id == response.request_id), None
        )
        if request is None or request.state is RequestState.ANSWERED:
            return None
        if isinstance(error, UnavailableError):
            request.withdraw(worker)
            request.trouble = f"worker {worker.endpoint.name}: {error}"
            request.due = now + _RETRY_SECONDS
        elif isinstance(error, AccessError | DataError) and self.workers.has_other_than(worker):
            self.lost(worker, error, False, now)  # The fault may be in its copy of the data.
        else:
            request.answer(reply)
        if error is not None:
            return None
        parts = len(request.part.homes) if request.part else 1
        if parts == 1 or any(response.rows):  # An empty part says nothing of the others.
            self._bundle_steps = steps_after(
                response, parts, self._spec.max_batch_size, self.is_collated
            )
        return round_trip

    def _awaited(self) -> list[Request]:
        """What the next step still lacks."""
        return [each for each in self._runs[0].requests if not each.reply] if self._runs else []

    def _requests(self) -> Iterator[tuple[Run, Request]]:
        return ((run, request) for run in self._runs for request in run.requests)

    def _place(self, run: Run, prompt: dict[str, WorkerState], now: float) -> None:
        """Sends what it can of a run. A part waits for its home, unless that is late or gone."""
        for request in run.requests:
            if request.waits(now):
                home = None if request.trouble else prompt.get(request.home or "")
                worker = home or self.workers.choose(now)
                if worker and worker.has_room:
                    self._send(run, request, worker, now)

    def _employ_idle(self, prompt: dict[str, WorkerState], now: float) -> None:
        """A worker that is far ahead takes the least urgent part that waits for another."""
        # One that shares steps among jobs only looks idle: it may be making them for another.
        if idle := [
            worker for worker in prompt.values() if not (worker.sent or worker.keeps_steps)
        ]:
            waiting = [(run, each) for run, each in self._requests() if each.waits(now)]
            for worker, (run, request) in zip(idle, reversed(waiting), strict=False):
                self._send(run, request, worker, now)

    def _send(self, run: Run, request: Request, worker: WorkerState, now: float) -> None:
        cursor = run.cursor
        order, steps = cursor.current
        batch_request = pb.BatchRequest(
            id=request.id,
            order=pb.Order(**vars(order)),
            epoch=cursor.epoch,
            bounds=run.bounds,
            num_shards=self._spec.num_shards,
            shards=run.shards,
            part=request.part,
            listed=self.listing.listed(cursor, run.count) if self.listing else None,
            stands_in=request.home not in (None, worker.endpoint.name),
            keep_failed_rows=steps.last_batch == "pad" and not order.budget,
            blocked=self._spec.sharding == "blocked",
            # Until the cause of a crash is known, another epoch's step may hold the same sample.
            suspect=any(
                other.suspect and not other.reply
                for its, other in self._requests()
                if other is request or its.cursor.epoch != cursor.epoch
            ),
        )
        request.send(worker)
        worker.sent[request.id] = worker.last_sent = now
        self.commands.append(Send(worker, batch_request))
