"""Threads shared fairly among jobs."""

from __future__ import annotations

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

_Task = Callable[[], None]


@dataclass
class _Group:
    remaining: int
    done: threading.Event = field(default_factory=threading.Event)
    error: BaseException | None = None


@dataclass
class _Queue:
    # Thread time that the job has had, on a clock that all jobs share.
    served: float
    running: int = 0
    # A heap, by the batch's turn and then the task's.
    tasks: list[tuple[int, int, _Task, _Group]] = field(default_factory=list)


class FairPool:
    """The next task is one of the oldest batch of the job that has had the least time."""

    def __init__(self, threads: int) -> None:
        self._changed = threading.Condition()
        self._queues: dict[str, _Queue] = {}
        self._turns = itertools.count()
        self._caller = threading.local()
        self.busy_seconds = 0.0
        for number in range(threads):
            threading.Thread(target=self._work, name=f"pixels-{number}", daemon=True).start()

    def begin_batch(self) -> None:
        """The calling thread's next tasks, in however many rounds, precede later batches'."""
        self._caller.turn = next(self._turns)

    def run(self, job: str, tasks: Sequence[_Task]) -> None:
        """Returns, or raises, only once every task has ended: they write to the caller's buffer."""
        if not tasks:
            return
        group = _Group(len(tasks))
        with self._changed:
            # A job that was idle starts level with the others, and has saved nothing up.
            level = min((queue.served for queue in self._queues.values()), default=0.0)
            queue = self._queues.setdefault(job, _Queue(level))
            turn = getattr(self._caller, "turn", 0)
            for task in tasks:
                heapq.heappush(queue.tasks, (turn, next(self._turns), task, group))
            self._changed.notify(len(tasks))
        group.done.wait()
        if group.error is not None:
            raise group.error

    def _work(self) -> None:
        while True:
            self._work_once()

    def _work_once(self) -> None:
        with self._changed:
            while not (waiting := [job for job, queue in self._queues.items() if queue.tasks]):
                self._changed.wait()
            job = min(waiting, key=lambda job: self._queues[job].served)
            queue = self._queues[job]
            _, _, task, group = heapq.heappop(queue.tasks)
            queue.running += 1
        began = time.perf_counter()
        try:
            task()
        except BaseException as error:
            group.error = error
        with self._changed:
            seconds = time.perf_counter() - began
            queue.served += seconds
            self.busy_seconds += seconds
            queue.running -= 1
            if not queue.tasks and not queue.running:
                del self._queues[job]
            group.remaining -= 1
            if not group.remaining:
                group.done.set()
