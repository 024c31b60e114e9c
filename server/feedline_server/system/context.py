"""What the making of one batch may take of its process: threads, time and memory."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

from feedline.errors import UnavailableError
from feedline_server.system.activity import Activity
from feedline_server.system.cores import available_threads

_Result = TypeVar("_Result")
# How soon a wait notices that it is cancelled.
POLL_SECONDS = 0.05


class CancelledError(UnavailableError):
    def __init__(self, message: str = "the work was cancelled") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class LargeTask:
    """A task that takes this many bytes for as long as it runs."""

    work: Callable[[], None]
    scratch_bytes: int

    def __call__(self) -> None:
        self.work()


class Context:
    """This one shares with nobody, as in a command. A worker's holds each job to its share."""

    # The longest that users' code may spend on one sample, or on loading.
    deadline_seconds = 3600.0

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        # What it is waiting for, if that may take long.
        self.activity: Activity | None = None

    def cancel(self) -> None:
        self.cancelled.set()

    def check(self) -> None:
        if self.cancelled.is_set():
            raise CancelledError

    def run(self, tasks: Sequence[Callable[[], None]]) -> None:
        """For tasks that only compute. Returns, or raises, once none of them is running."""
        for task in tasks:
            task()

    def charge(self, cpu_seconds: float) -> None:
        """Counts time that the job has had outside `run`."""

    def is_ahead(self) -> bool:
        """Whether the job has had more than its share of time, while another waits."""
        return False

    def wait_for_turn(self) -> None:
        while self.is_ahead() and not self.cancelled.wait(POLL_SECONDS / 2):
            pass

    def memory(self, wanted: int, least: int) -> contextlib.AbstractContextManager[int]:
        """Gives how many bytes it may have in hand for a while, from `least` to `wanted`."""
        return contextlib.nullcontext(wanted)

    def result_of(self, future: Future[_Result], activity: Activity | None = None) -> _Result:
        """If the context is cancelled, this raises, and leaves the future to go on."""
        outer, self.activity = self.activity, activity or self.activity
        try:
            while not wait([future], POLL_SECONDS).done:
                self.check()
        finally:
            self.activity = outer if activity else self.activity
        return future.result()


class AllCores(Context):
    """For building an index, which no job's share limits. It is cancelled with `outer`."""

    def __init__(self, outer: Context | None = None) -> None:
        super().__init__()
        self.cancelled = (outer or self).cancelled

    def run(self, tasks: Sequence[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(indexing_threads(), "indexing") as pool:
            list(pool.map(lambda task: task(), tasks))


def indexing_threads() -> int:
    stated = os.environ.get("FEEDLINE_THREADS", "")
    return (stated.isdecimal() and int(stated)) or available_threads()


def on_own_thread(work: Callable[[], _Result], name: str = "opening") -> Future[_Result]:
    """For work that may wait on storage for ever, and so must hold no thread that others need."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
