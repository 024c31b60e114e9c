"""Decides which steps to ask of which workers, and hands the steps out in order.

It has no I/O and no clock. It is told what happened and when, and leaves commands for its driver.
A step is handed out only if its cursor and shards are those that were asked for, so no fault can
reorder or repeat one.
"""

from __future__ import annotations

import collections
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from feedline.errors import AccessError, DataError, FeedlineError, UnavailableError
from feedline.loader import bundles
from feedline.loader.commands import Cancel, Command, Send, WarnOfRefusal
from feedline.loader.cursor import Cursor
from feedline.loader.lanes import Lane, Lanes
from feedline.loader.machine import State, Transitions
from feedline.loader.requests import Reply, Request, RequestState, Run
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint, JobSpec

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
        self.lanes = Lanes(host, self.commands.append)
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

    def seek(self, cursor: Cursor) -> None:
        """The trainer wants this step. Unless it is the next one, all that is queued goes."""
        shards, queued = self._shards_at((cursor.epoch, cursor.position)), self.ready or self._runs
        is_next = self.state is Queue.AHEAD and cursor == self._head
        self.state = QUEUE.after(self.state, "seek")
        if not is_next or (queued and queued[0].shards != shards):
            self.ready.clear()
            self._runs.clear()
            self.commands.extend(Cancel(lane, list(lane.sent)) for lane in self.lanes if lane.sent)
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
        self.lanes.close()
        self.ready.clear()
        self._runs.clear()

    @property
    def is_calm(self) -> bool:
        """Whether only an answer can give it anything to do."""
        return self.lanes.calm and any(each.lanes for each in self._awaited())

    def refusal(self, is_last_chance: bool) -> FeedlineError | None:
        return self.lanes.refusal([*self._roster.workers, *self._roster.standby], is_last_chance)

    def trouble(self) -> str:
        """Why the first step has not come."""
        return next((r.trouble for r in self._awaited() if r.trouble), "") or self.lanes.trouble()

    def dispatch(self, now: float) -> None:
        """Sends what is due, and asks for further steps while there is room."""
        lanes, workers = self.lanes, self._roster.workers
        lanes.follow(workers, self._roster.standby, now)
        # Parts are told apart by their positions, which a group's samples share.
        if self._spec.shuffle and not self._spec.batch_budget:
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
            shards = self._shards_at((cursor.epoch, cursor.position))
            homes = lanes.homes if shards else []
            parts = [pb.Part(homes=homes, index=index) for index in range(len(homes))]
            requests = [Request(next(self._ids), part) for part in parts or (None,)]
            self._tail, room = cursor.advanced(count), room - len(requests)
            self._runs.append(run := Run(cursor, count, shards, requests))
            if parts:
                self._place(run, prompt, now)
            else:
                self._send(run, requests[0], lane, now)
        if lanes.homes:
            self._employ_idle(prompt, now)

    def hedge(self, now: float) -> None:
        """Asks a second worker for what the trainer waits for, if the first is late."""
        for request in self._awaited():
            if request.lanes and not request.suspect:
                last = request.lanes[-1]
                late = last.unexcused * (now - last.sent[request.id]) > self.lanes.overdue_after()
                if late and (lane := self.lanes.choose(now, request.id)):
                    self._send(self._runs[0], request, lane, now)

    def lost(self, lane: Lane, failure: FeedlineError, suspect: bool, now: float) -> None:
        """A worker's stream has ended. With `suspect`, a sample in its hands may have killed it."""
        for _, request in self._requests():
            if lane in request.lanes:
                request.withdraw(lane)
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
        self.lanes.fail(lane, failure, now)
        if lane.refuses and self.lanes.any_open:
            self.commands.append(WarnOfRefusal(lane))

    def answered(self, lane: Lane, reply: Reply, arrived: float | None, now: float) -> float | None:
        """Returns the request's round trip, if the answer is a batch that is still wanted."""
        response, error = reply.response, reply.error
        round_trip = lane.answered(response, arrived)
        request = next(
            (each for _, each in self._requests() if each.id == response.request_id), None
        )
        if request is None or request.state is RequestState.ANSWERED:
            return None
        if isinstance(error, UnavailableError):
            request.withdraw(lane)
            request.trouble = f"worker {lane.worker.name}: {error}"
            request.due = now + _RETRY_SECONDS
        elif isinstance(error, AccessError | DataError) and self.lanes.has_other_than(lane):
            self.lost(lane, error, False, now)  # The fault may be in its copy of the data.
        else:
            request.answer(reply)
        if error is not None:
            return None
        parts = len(request.part.homes) if request.part else 1
        if parts == 1 or any(response.rows):  # An empty part says nothing of the others.
            self._bundle_steps = bundles.steps_after(response, parts, self._spec.max_batch_size)
        return round_trip

    def _awaited(self) -> list[Request]:
        """What the next step still lacks."""
        return [each for each in self._runs[0].requests if not each.reply] if self._runs else []

    def _requests(self) -> Iterator[tuple[Run, Request]]:
        return ((run, request) for run in self._runs for request in run.requests)

    def _place(self, run: Run, prompt: dict[str, Lane], now: float) -> None:
        """Sends what it can of a run. A part waits for its home, unless that is late or gone."""
        for request in run.requests:
            if request.waits(now):
                home = None if request.trouble else prompt.get(request.home or "")
                lane = home or self.lanes.choose(now)
                if lane and lane.has_room:
                    self._send(run, request, lane, now)

    def _employ_idle(self, prompt: dict[str, Lane], now: float) -> None:
        """A worker that is far ahead takes the least urgent part that waits for another."""
        # One that shares steps among jobs only looks idle: it may be making them for another.
        if idle := [lane for lane in prompt.values() if not (lane.sent or lane.keeps_steps)]:
            waiting = [(run, each) for run, each in self._requests() if each.waits(now)]
            for lane, (run, request) in zip(idle, reversed(waiting), strict=False):
                self._send(run, request, lane, now)

    def _send(self, run: Run, request: Request, lane: Lane, now: float) -> None:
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
            stands_in=request.home not in (None, lane.worker.name),
            keep_failed_rows=steps.last_batch == "pad" and not order.budget,
            blocked=self._spec.sharding == "blocked",
            # Until the cause of a crash is known, another epoch's step may hold the same sample.
            suspect=any(
                other.suspect and not other.reply
                for its, other in self._requests()
                if other is request or its.cursor.epoch != cursor.epoch
            ),
        )
        request.send(lane)
        lane.sent[request.id] = lane.last_sent = now
        self.commands.append(Send(lane, batch_request))
