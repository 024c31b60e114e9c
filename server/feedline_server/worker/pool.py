"""Threads that jobs share by time. They only compute, and never wait on storage or users' code."""

from __future__ import annotations

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from feedline_server.system.context import CancelledError, LargeTask
from feedline_server.system.tuning import thread_time

_Task = Callable[[], None]
# What a job can save up while it is idle, and how far ahead one may be before it is held back.
_SLACK_SECONDS = 0.1
# For each thread, the most that a job can owe for time that it has had outside the pool.
_DEBT_SECONDS = 0.5


@dataclass(eq=False)
class _Group:
    remaining: int
    done: threading.Event = field(default_factory=threading.Event)
    error: BaseException | None = None


@dataclass(eq=False)
class Account:
    """One job's."""

    # The CPU time that it has had, on a clock that all jobs share.
    served: float = 0.0
    # A heap, by the batch's turn and then the task's.
    tasks: list[tuple[int, int, _Task, _Group]] = field(default_factory=list)


class FairPool:
    """The next task is one of the oldest batch of the job that has had the least time.

    The large tasks that run at once take at most `scratch_bytes`, unless there is only one.
    """

    def __init__(self, threads: int, scratch_bytes: int) -> None:
        self._threads = threads
        self._scratch_bytes = scratch_bytes
        self._scratch_in_use = 0
        self._changed = threading.Condition()
        self._waiting: set[Account] = set()
        # The time of the job that was last found to have had the least.
        self._clock = 0.0
        self._turns = itertools.count()
        self.busy_seconds = 0.0
        self._generation = 0
        self.renew_threads()

    def renew_threads(self) -> None:
        """Each thread keeps the scratch memory that its largest image took, until it ends."""
        with self._changed:
            self._generation += 1
            self._changed.notify_all()
            for number in range(self._threads):
                work = partial(self._work, self._generation)
                threading.Thread(target=work, name=f"pixels-{number}", daemon=True).start()

    def run(
        self, account: Account, turn: int, tasks: Sequence[_Task], cancelled: threading.Event
    ) -> None:
        """Returns, or raises, only once no task is running: they write to the caller's buffer."""
        if not tasks:
            return
        group = _Group(len(tasks))
        with self._changed:
            if cancelled.is_set():
                raise CancelledError
            account.served = max(account.served, self._clock - _SLACK_SECONDS)
            for task in tasks:
                heapq.heappush(account.tasks, (turn, next(self._turns), task, group))
            self._waiting.add(account)
            self._changed.notify(len(tasks))
        group.done.wait()
        if group.error is not None:
            raise group.error

    def drop(self, account: Account, turn: int) -> None:
        """Cancels a batch's tasks that have not begun. Its `cancelled` must be set first."""
        with self._changed:
            for group in (group for own, _, _, group in account.tasks if own == turn):
                group.error = CancelledError()
                self._count_ended(group)
            account.tasks = sorted(each for each in account.tasks if each[0] != turn)
            if not account.tasks:
                self._waiting.discard(account)
            self._changed.notify_all()

    def charge(self, account: Account, cpu_seconds: float) -> None:
        with self._changed:
            served = max(account.served, self._clock - _SLACK_SECONDS)
            most = self._clock + _DEBT_SECONDS * self._threads
            account.served = max(served, min(served + cpu_seconds, most))

    def is_ahead(self, account: Account) -> bool:
        with self._changed:
            return any(account.served > each.served + _SLACK_SECONDS for each in self._waiting)

    def _work(self, generation: int) -> None:
        while generation == self._generation:
            self._work_once(generation)

    def _work_once(self, generation: int) -> None:
        with self._changed:
            if generation != self._generation:
                return
            if (account := self._next_account()) is None:
                self._changed.wait()
                return
            _, _, task, group = heapq.heappop(account.tasks)
            if not account.tasks:
                self._waiting.remove(account)
            self._scratch_in_use += _scratch_of(task)
        began, cpu_began = time.perf_counter(), thread_time()
        try:
            task()
        except BaseException as error:
            group.error = error
        cpu_seconds = thread_time() - cpu_began
        with self._changed:
            account.served += cpu_seconds
            self.busy_seconds += time.perf_counter() - began
            if scratch := _scratch_of(task):
                self._scratch_in_use -= scratch
                self._changed.notify_all()
            # It holds the batch's files, which the caller counts as freed once it goes on.
            del task
            self._count_ended(group)

    def _next_account(self) -> Account | None:
        in_order = sorted(self._waiting, key=lambda each: each.served)
        if in_order:
            self._clock = max(self._clock, in_order[0].served)
        is_room_awaited = False
        for account in in_order:
            if not (scratch := _scratch_of(account.tasks[0][2])):
                return account
            fits = not self._scratch_in_use or self._scratch_in_use + scratch <= self._scratch_bytes
            # Smaller ones that went first could keep a very large one waiting for ever.
            if fits and not is_room_awaited:
                return account
            is_room_awaited = True
        return None

    def _count_ended(self, group: _Group) -> None:
        group.remaining -= 1
        if not group.remaining:
            group.done.set()


def _scratch_of(task: _Task) -> int:
    return task.scratch_bytes if isinstance(task, LargeTask) else 0
