"""Threads shared fairly among jobs."""

from __future__ import annotations

import collections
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
    tasks: collections.deque[tuple[_Task, _Group]] = field(default_factory=collections.deque)


class FairPool:
    """The next task is the oldest of the job that has had the least time."""

    def __init__(self, threads: int) -> None:
        self._changed = threading.Condition()
        self._queues: dict[str, _Queue] = {}
        for number in range(threads):
            threading.Thread(target=self._work, name=f"pixels-{number}", daemon=True).start()

    def run(self, job: str, tasks: Sequence[_Task]) -> None:
        """Returns, or raises, only once every task has ended: they write to the caller's buffer."""
        if not tasks:
            return
        group = _Group(len(tasks))
        with self._changed:
            # A job that was idle starts level with the others, and has saved nothing up.
            level = min((queue.served for queue in self._queues.values()), default=0.0)
            queue = self._queues.setdefault(job, _Queue(level))
            queue.tasks.extend((task, group) for task in tasks)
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
            task, group = queue.tasks.popleft()
            queue.running += 1
        began = time.perf_counter()
        try:
            task()
        except BaseException as error:
            group.error = error
        with self._changed:
            queue.served += time.perf_counter() - began
            queue.running -= 1
            if not queue.tasks and not queue.running:
                del self._queues[job]
            group.remaining -= 1
            if not group.remaining:
                group.done.set()
