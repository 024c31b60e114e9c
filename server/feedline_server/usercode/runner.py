"""Runs one job's own code in child processes, where it scales past the GIL and may crash."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from feedline._objects import refusal_of
from feedline.errors import AccessError, FeedlineError, SpecError
from feedline.fields import Array
from feedline.v1.activity_pb2 import Activity
from feedline_server.system.context import POLL_SECONDS, CancelledError, Context
from feedline_server.types.base import holds_bytes, hollow
from feedline_server.usercode.policy import DECODE, FILTER, Call, CodeFault, Policy
from feedline_server.usercode.process import CodeEndedError, CodeProcess
from feedline_server.usercode.values import Items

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

    @property
    def process_count(self) -> int:
        return sum(not each.has_ended for each in self._processes.copy())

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

    def activities(self) -> list[Activity]:
        """Of the processes that have long been at one sample."""
        return list(filter(None, (each.activity() for each in self._processes.copy())))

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
        self, call: Call, pairs: list[Any] | None, name_of: Callable[[int], str], context: Context
    ) -> Any:
        # One death may be an operator's doing, or the idle limit's. Two at a place are the code's.
        deaths: set[int] = set()
        while True:
            context.wait_for_turn()
            try:
                with self._borrowed(context) as process:
                    reply = process.ask(call, pairs, name_of, context)
            except CodeEndedError as error:
                if self._is_closed:
                    raise CancelledError from None
                if error.is_overdue or error.place in deaths:
                    raise
                if error.place >= 0 or not process.has_answered:
                    deaths.add(error.place)
            else:
                if isinstance(reply, FeedlineError):
                    raise reply
                return reply

    @contextlib.contextmanager
    def _borrowed(self, context: Context) -> Iterator[CodeProcess]:
        with self._changed:
            context.check()
            while not (self._is_closed or self._idle or len(self._processes) < self._allowance()):
                self._changed.wait(POLL_SECONDS)
                context.check()
            if self._is_closed:
                raise CancelledError
            process = self._idle.pop() if self._idle else CodeProcess(self._policy)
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
