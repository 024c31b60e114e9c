"""The worker's end of one process that runs users' code: its deadline, and its share of time."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from feedline.errors import printable
from feedline.v1.activity_pb2 import Activity
from feedline_server.system.child_process import ChildProcess
from feedline_server.system.context import POLL_SECONDS, Context
from feedline_server.usercode import replies
from feedline_server.usercode.policy import Call, Policy

# The processes are the parallelism. Libraries' own threads would only contend.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_SLOW_SECONDS = 0.25


class CodeEndedError(Exception):
    """The process has gone. The message goes after the name of the code."""

    def __init__(self, message: str, place: int, is_overdue: bool) -> None:
        super().__init__(message)
        # Of the sample that it had begun, among those sent. -1 if it was still loading the code.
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


class CodeProcess:
    """For one thread at a time, except for `end` and `activity`."""

    def __init__(self, policy: Policy) -> None:
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self._begun = os.fdopen(reading, "rb", buffering=0)
        try:
            self._child = ChildProcess(
                "feedline_server.usercode.child",
                (policy, writing),
                _ONE_THREAD | os.environ,
                [writing],
            )
        finally:
            os.close(writing)
        self._process: psutil.Process | None = None
        self._cpu_seconds = self._measured_at = 0.0
        self._place = -1
        self._requests = 0
        self._slow: _Slow | None = None
        self.has_answered = False

    @property
    def has_ended(self) -> bool:
        return self._child.has_ended

    def ask(
        self, call: Call, items: list[Any] | None, name_of: Callable[[int], str], context: Context
    ) -> Any:
        connection, is_overdue = self._child.connection, False
        self._place, self._requests = -1, self._requests + 1
        try:
            with contextlib.suppress(EOFError, OSError, psutil.Error):
                self._process = self._process or psutil.Process(connection.recv())
                connection.send((self._requests, call, items))
                is_overdue = not self._wait(call, name_of, context)
                if not is_overdue:
                    (number, reply), self.has_answered = replies.receive(connection), True
                    # The reply to another request would give these samples the wrong content.
                    if number == self._requests:
                        return reply
        finally:
            self._slow = None
            self._count_begun()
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
        self._begun.close()
        return self._child.close()

    def _wait(self, call: Call, name_of: Callable[[int], str], context: Context) -> bool:
        """Whether the reply came before any one sample had passed the deadline."""
        polls = 0  # Counted, so that a pause or a suspended laptop is not held against the code.
        while not self._child.connection.poll(POLL_SECONDS):
            polls = 0 if self._count_begun() else polls + 1
            if (seconds := polls * POLL_SECONDS) >= context.deadline_seconds:
                return False
            doing = f"working on {name_of(self._place)}" if self._place >= 0 else "loading"
            slow = _Slow(f"{call.title} has been {doing}", seconds, context.deadline_seconds)
            self._slow = slow if seconds >= _SLOW_SECONDS else None
            if self._charge(context) and context.is_ahead():
                self._pause(context)
        self._charge(context)
        return True

    def _count_begun(self) -> int:
        count = len(self._begun.read(4096) or b"")
        self._place += count
        return count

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
