"""Runs one job's own code in child processes, where it scales past the GIL and can be ended."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import psutil

from feedline.errors import AccessError, FeedlineError, SpecError, printable
from feedline.fields import Array
from feedline.spec.code import refusal_of
from feedline.v1.activity_pb2 import Activity
from feedline.wire import local
from feedline.wire.child import MAY_FORK
from feedline_server.codecs.arrays import hollow
from feedline_server.system.child_process import ChildProcess
from feedline_server.system.context import POLL_SECONDS, CancelledError, Context
from feedline_server.types.base import holds_bytes
from feedline_server.usercode import replies
from feedline_server.usercode.policy import (
    COLLATE,
    DECODE,
    FILTER,
    LOADING,
    WHOLE_STEP,
    Call,
    CodeFault,
    Policy,
    Watched,
)
from feedline_server.usercode.values import Items

# The processes are the parallelism. Libraries' own threads would only contend.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_SLOW_SECONDS = 0.25
# Gives the memory for the bytes that follow a reply.
Room = Callable[[replies.Collated], Array]


class CodeEndedError(Exception):
    """The process has gone. The message goes after the name of the code."""

    def __init__(self, message: str, place: int, is_overdue: bool) -> None:
        super().__init__(message)
        # Of the sample that it had begun, among those sent; or LOADING, or WHOLE_STEP.
        self.place = place
        self.is_overdue = is_overdue


class _Slow(NamedTuple):
    doing: str
    seconds: float
    deadline: float


def _family_cpu_seconds(process: psutil.Process) -> float:
    """With its descendants', running or ended. psutil would scan the whole host to find them."""
    seconds = sum(process.cpu_times()[:4])
    with contextlib.suppress(OSError, psutil.Error):
        for listing in Path(f"/proc/{process.pid}/task").glob("*/children"):
            for child in listing.read_text().split():
                seconds += _family_cpu_seconds(psutil.Process(int(child)))
    return seconds


def _shared_file() -> IO[bytes]:
    """A worker may have no folder that it can write to."""
    return (
        open(local.nameless_file(b"place"), "r+b") if local.SUPPORTED else tempfile.TemporaryFile()
    )


class CodeProcess:
    """For one thread at a time, except for `end` and `activity`."""

    def __init__(self, policy: Policy, call: Call) -> None:
        self.number = policy.number
        mark = Path(policy.pickles or "", call.pickle + MAY_FORK)
        nursery = os.fsdecode(mark.read_bytes()) if policy.pickles and mark.exists() else None
        with _shared_file() as file:
            file.truncate(8)
            self._noted = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
            self._child = ChildProcess(
                "feedline_server.usercode.child",
                (policy, file.fileno()),
                _ONE_THREAD | os.environ,
                [file.fileno()],
                nursery,
            )
        self._process: psutil.Process | None = None
        self._cpu_seconds = self._measured_at = 0.0
        self._place = LOADING
        self._requests = 0
        self._slow: _Slow | None = None
        self.has_answered = False

    @property
    def has_ended(self) -> bool:
        return self._child.has_ended

    def ask(
        self,
        call: Call,
        items: list[Any] | None,
        name_of: Callable[[int], str],
        context: Context,
        room_for: Room | None = None,
    ) -> Any:
        connection, is_overdue = self._child.connection, False
        self._place = self._noted[0] = LOADING
        self._requests += 1
        try:
            with contextlib.suppress(EOFError, OSError, psutil.Error):
                self._process = self._process or psutil.Process(connection.recv())
                connection.send((self._requests, call, items))
                is_overdue = not self._wait(call, name_of, context)
                if not is_overdue:
                    (number, reply), self.has_answered = replies.receive(connection), True
                    # The reply to another request would give these samples the wrong content.
                    if number == self._requests:
                        if room_for and isinstance(reply, replies.Collated):
                            replies.receive_into(connection, room_for(reply).data)
                        return reply
        finally:
            self._slow = None
            self._has_moved()
        how = f"ended its process ({self.close()})"
        if is_overdue:
            how = (
                f"was ended after {context.deadline_seconds:g} s; if it needs longer, raise the "
                "Loader's timeout"
            )
        raise CodeEndedError(how, self._place, is_overdue)

    def activity(self) -> Activity | None:
        if (slow := self._slow) is None:
            return None
        what = f"{slow.doing} for {slow.seconds:.0f} s"
        return Activity(what=printable(what), seconds_left=slow.deadline - slow.seconds)

    def end(self) -> None:
        self._child.end()

    def close(self) -> str:
        return self._child.close()

    def _wait(self, call: Call, name_of: Callable[[int], str], context: Context) -> bool:
        """Whether the reply came before any one sample had passed the deadline."""
        polls = 0  # Counted, so that a pause or a suspended laptop is not held against the code.
        while not self._child.connection.poll(POLL_SECONDS):
            polls = 0 if self._has_moved() else polls + 1
            if (seconds := polls * POLL_SECONDS) >= context.deadline_seconds:
                return False
            doing = f"working on {name_of(self._place)}" if self._place >= 0 else "loading"
            doing = "making a batch of its samples" if self._place == WHOLE_STEP else doing
            slow = _Slow(f"{call.title} has been {doing}", seconds, context.deadline_seconds)
            self._slow = slow if seconds >= _SLOW_SECONDS else None
            if self._charge(context) and context.is_ahead():
                self._pause(context)
        self._charge(context)
        return True

    def _has_moved(self) -> bool:
        before, self._place = self._place, self._noted[0]
        return self._place != before

    def _charge(self, context: Context) -> bool:
        """Whether it has used the CPU since the last call."""
        assert self._process is not None
        if (now := time.monotonic()) - self._measured_at < POLL_SECONDS:
            return False
        before, self._measured_at = self._cpu_seconds, now
        with contextlib.suppress(psutil.Error):
            self._cpu_seconds = _family_cpu_seconds(self._process)
        # The sum falls when a descendant is orphaned.
        context.charge(max(0.0, self._cpu_seconds - before))
        return self._cpu_seconds > before

    def _pause(self, context: Context) -> None:
        """A sample may compute for minutes, so the others cannot wait for it to end."""
        assert self._process is not None
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGSTOP)
            try:
                while context.is_ahead() and not self.has_ended:
                    time.sleep(POLL_SECONDS / 2)
            finally:
                os.killpg(self._process.pid, signal.SIGCONT)


# The most that goes to a process at once. Work can be cancelled only between these chunks.
_CHUNK_SAMPLES, _CHUNK_SECONDS, _CHUNK_BYTES = 16, 0.1, 16 << 20
# A filter is mostly quick, and nothing waits for its first answers.
_FILTER_CHUNK_SAMPLES = 1024

# A sample's fields, each an array or Items, or why it has none.
Outcome = dict[str, Any] | str


@dataclass
class _Mapping:
    """One call of `map`."""

    call: Call
    pairs: list[tuple[Any, int]]
    name_of: Callable[[int], str]
    context: Context
    shapes_only: bool
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    # How many have gone to a process, or never will.
    taken: int = 0


class Runner:
    """`allowance` gives how many of its `processes` it may have at the moment."""

    def __init__(
        self, policy: Policy, processes: int, allowance: Callable[[], int] | None = None
    ) -> None:
        self._policy = policy
        self._most = processes
        self._allowance = allowance or (lambda: processes)
        # These threads wait on the code, and serve no other job.
        self._threads = ThreadPoolExecutor(processes, "users-code")
        self._changed = threading.Condition()
        self._processes: set[CodeProcess] = set()
        # Last in, first out, so that those that are not needed end.
        self._idle: list[CodeProcess] = []
        self._is_closed = False
        self._chunks: dict[Call, int] = {}
        self._watching: weakref.WeakSet[Runner] = weakref.WeakSet()
        # Of the code that it watches: its name, and why its results are not to be kept.
        self.digest = self.objection = ""

    @property
    def process_count(self) -> int:
        own = sum(not each.has_ended for each in self._processes.copy())
        return own + sum(each.process_count for each in list(self._watching))

    def watching(self, calls: Sequence[Call], context: Context) -> Runner:
        """A Runner for code whose results may go in an index. Call `rest` when it is done.

        It has new processes, as those that have run other code cannot tell what this has read.
        """
        for call in calls:
            self._check_allowed(call)
        own = Runner(self._policy._replace(watched=tuple(calls)), self._most, self._allowance)
        with self._changed:
            if self._is_closed:
                raise CancelledError
            self._watching.add(own)
        try:
            context.result_of(own._submit(own._ask, calls[0], [], str, context))
        except BaseException as error:
            own.close()
            if isinstance(error, CodeEndedError):
                raise SpecError(f"as it was loading, {calls[0].title} {error}") from None
            raise
        return own

    def rest(self) -> None:
        """Ends the idle processes. Later work starts new ones."""
        with self._changed:
            idle, self._idle = self._idle, []
            self._processes.difference_update(idle)
        for each in idle:
            each.close()

    def open(self, call: Call, context: Context) -> tuple[int, list[str]]:
        """A data set's length and classes."""
        self._check_allowed(call)
        try:
            future = self._submit(self._ask, call, None, str, context)
            size, classes = context.result_of(future)
        except CodeEndedError as error:
            raise SpecError(f"{call.target} {error}") from None
        return size, classes

    def map(
        self,
        call: Call,
        items: Sequence[Any],
        seeds: Array,
        name_of: Callable[[int], str],
        context: Context,
        shapes_only: bool = False,
    ) -> tuple[list[Outcome], float]:
        """Each item's fields or failure, and the seconds of work.

        With `shapes_only`, each is as `outline_of` gives it.
        """
        self._check_allowed(call)
        pairs = list(zip(items, seeds.tolist(), strict=True))
        mapping = _Mapping(call, pairs, name_of, context, shapes_only)
        count = min(self._most, -(-len(pairs) // self._chunks.get(call, _CHUNK_SAMPLES)))
        futures = [self._submit(self._work_on, mapping) for _ in range(count)]
        try:
            for future in futures:
                if mapping.taken < len(pairs) or not future.cancel():
                    context.result_of(future)
        finally:
            mapping.taken = len(pairs)
            for future in futures:
                future.cancel()
        return [mapping.outcomes[place] for place in range(len(pairs))], sum(mapping.seconds)

    def collate(
        self,
        call: Call,
        items: tuple[list[int], list[int], list[int]],
        name_of: Callable[[int], str],
        room_for: Room,
        context: Context,
    ) -> replies.Collated:
        """Has one process make whole steps, from their records, seeds and ends.

        It waits on this thread, so nothing writes to the room once it has returned or raised.
        """
        self._check_allowed(call)
        call, failures = call._replace(role=COLLATE), dict[int, str]()
        while True:
            try:
                reply = self._ask(call, [*items, failures], name_of, context, room_for)
                return cast(replies.Collated, reply)
            except CodeEndedError as error:
                if error.place == WHOLE_STEP:
                    raise SpecError(f"the collate_fn or the __getitems__ {error}") from None
                if error.place == LOADING:
                    raise SpecError(f"as it was loading, {call.title} {error}") from None
                failures[error.place] = CodeFault(f"{call.title} {error}")

    def activities(self) -> list[Activity]:
        """Of the processes that have long been at one sample."""
        own = filter(None, (each.activity() for each in self._processes.copy()))
        return [
            *own,
            *(activity for each in list(self._watching) for activity in each.activities()),
        ]

    def trim(self) -> None:
        """Lets go of idle processes that have ended, or are beyond the allowance."""
        with self._changed:
            surplus = max(0, len(self._processes) - self._allowance())
            unwanted = {*self._idle[:surplus], *(each for each in self._idle if each.has_ended)}
            self._idle = [each for each in self._idle if each not in unwanted]
            self._processes -= unwanted
        for each in unwanted:
            each.close()

    def close(self) -> None:
        """Ends every process, with its descendants, whatever it is doing. It does not wait."""
        with self._changed:
            self._is_closed = True
            for each in self._processes:
                each.end()
            idle, self._idle = self._idle, []
        for runner in list(self._watching):
            runner.close()
        threading.Thread(target=lambda: [each.close() for each in idle], daemon=True).start()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _submit(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        with self._changed:  # So that `close` cannot come between the check and the call.
            if self._is_closed:
                raise CancelledError
            return self._threads.submit(work, *arguments)

    def _check_allowed(self, call: Call) -> None:
        module = call.target.partition(":")[0]
        if call.pickle and not self._policy.pickles:
            raise AccessError(refusal_of(call.target, "run by a shared server"))
        if call.role != DECODE and not self._policy.allows(module):
            raise AccessError(f"this worker runs {call.target} only with --allow-module {module}")

    def _work_on(self, mapping: _Mapping) -> None:
        call, count = mapping.call, len(mapping.pairs)
        while True:
            with self._changed:
                first = mapping.taken
                mapping.taken = stop = min(count, first + self._chunks.get(call, 1))
            if first >= stop:
                return
            seconds = self._run(mapping, list(range(first, stop)))
            mapping.seconds.append(seconds)
            size = bytes_of(mapping.outcomes[place] for place in range(first, stop))
            most = min(_CHUNK_SECONDS / max(seconds, 1e-6), _CHUNK_BYTES / max(size, 1))
            limit = _FILTER_CHUNK_SAMPLES if call.role == FILTER else _CHUNK_SAMPLES
            self._chunks[call] = max(1, min(limit, int((stop - first) * most)))

    def _run(self, mapping: _Mapping, places: list[int]) -> float:
        """A sample that ends its process fails alone, and the others are sent again."""
        began, call = time.perf_counter(), mapping.call
        while places:
            try:
                made = self._ask(
                    call,
                    [mapping.pairs[place] for place in places],
                    lambda number: mapping.name_of(places[number]),
                    mapping.context,
                )
            except CodeEndedError as error:
                if error.place < 0:
                    raise SpecError(f"as it was loading, {call.title} {error}") from None
                fault = str if call.role == DECODE else CodeFault
                mapping.outcomes[places.pop(error.place)] = fault(f"{call.title} {error}")
            else:
                outcomes = map(outline_of, made) if mapping.shapes_only else made
                mapping.outcomes.update(zip(places, outcomes, strict=True))
                break
        return time.perf_counter() - began

    def _ask(
        self,
        call: Call,
        pairs: list[Any] | None,
        name_of: Callable[[int], str],
        context: Context,
        room_for: Room | None = None,
    ) -> Any:
        # One death may be an operator's doing, or the idle limit's. Two at a place are the code's.
        deaths: set[int] = set()
        while True:
            context.wait_for_turn()
            try:
                with self._borrowed(call, context) as process:
                    reply = process.ask(call, pairs, name_of, context, room_for)
            except CodeEndedError as error:
                if self._is_closed:
                    raise CancelledError from None
                if error.is_overdue or error.place in deaths:
                    raise
                if error.place != LOADING or not process.has_answered:
                    deaths.add(error.place)
            else:
                if isinstance(reply, FeedlineError):
                    raise reply
                return self._noted(reply) if isinstance(reply, Watched) else reply

    def _noted(self, reply: Watched) -> list[Any]:
        self.digest = self.digest or reply.digest
        if reply.digest != self.digest:
            self.objection = "its code, or a file that it reads, differs from process to process"
        self.objection = self.objection or reply.objection
        return reply.outcomes

    def _start_process(self, call: Call) -> CodeProcess:
        free = set(range(len(self._processes) + 1)) - {each.number for each in self._processes}
        return CodeProcess(self._policy._replace(number=min(free)), call)

    def _has_room(self) -> bool:
        return len(self._processes) < min(self._most, self._allowance())

    @contextlib.contextmanager
    def _borrowed(self, call: Call, context: Context) -> Iterator[CodeProcess]:
        with self._changed:
            context.check()
            while not (self._is_closed or self._idle or self._has_room()):
                self._changed.wait(POLL_SECONDS)
                context.check()
            if self._is_closed:
                raise CancelledError
            process = self._idle.pop() if self._idle else self._start_process(call)
            self._processes.add(process)
        is_sound = False
        try:
            yield process
            is_sound = True
        finally:
            with self._changed:
                is_allowed = not self._is_closed and len(self._processes) <= self._allowance()
                if is_kept := is_sound and is_allowed:
                    self._idle.append(process)
                else:
                    self._processes.remove(process)
                self._changed.notify()
            if not is_kept:
                process.close()


def bytes_of(outcomes: Iterable[Outcome]) -> int:
    made = (each for each in outcomes if not isinstance(each, str))
    values = (value for each in made for value in each.values())
    return sum(sum(a.nbytes for a in v) if isinstance(v, Items) else v.nbytes for v in values)


def outline_of(outcome: Outcome) -> Outcome:
    """Keeps only the arrays' shapes and types, but all of any text or file."""

    def outline(value: Any) -> Any:
        if isinstance(value, Items):
            return Items(map(outline, value))
        return value if holds_bytes(value) else hollow(value.shape, value.dtype)

    return outcome if isinstance(outcome, str) else {n: outline(v) for n, v in outcome.items()}
