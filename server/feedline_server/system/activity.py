"""How far slow work has got, such as indexing, so that those who wait can tell it from a hang."""

from __future__ import annotations

import contextlib
import fcntl
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from feedline.v1 import activity_pb2 as pb
from feedline.wire.progress import Display
from feedline.wire.urls import redacted

_LOOK_SECONDS, _RETRY_SECONDS = 0.25, 0.05
# A thread that has had this much more CPU time has advanced.
_CPU_STEP_SECONDS = 0.02


class Activity:
    """One thread does the work, and any may call `snapshot`."""

    def __init__(self, what: str = "") -> None:
        self._message = pb.Activity(what=what)
        self._lock = threading.Lock()
        self._is_in_stage = False
        self._position: Callable[[], int] | None = None
        self._last_position = 0
        self._clock: int | None = None
        self._cpu_seconds = 0.0
        self._mirrored: pb.Activity | None = None

    def watch_this_thread(self) -> None:
        """From now on the calling thread's CPU time counts as advancing, as in a long parse."""
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())

    @contextlib.contextmanager
    def stage(self, what: str, total: int = 0, unit: str = "") -> Iterator[None]:
        """Inside another stage it changes nothing, as the outer one says more."""
        if self._is_in_stage:
            yield
            return
        with self._lock:
            self._is_in_stage, advances = True, self._message.advances + 1
            self._message = pb.Activity(
                what=redacted(what), total=total, unit=unit, advances=advances
            )
        try:
            yield
        finally:
            self._is_in_stage = False

    @contextlib.contextmanager
    def called(self, what: str) -> Iterator[None]:
        """For an extra pass over a stage's file, or its bar would seem to start again."""
        before, self._message.what = self._message.what, what
        try:
            yield
        finally:
            self._message.what = before

    def advance(self, count: int = 0, unit: str = "") -> None:
        """The count shows if it is in the stage's unit."""
        with self._lock:
            self._message.advances += 1
            self._message.done += count if unit == self._message.unit else 0

    def follow(self, position: Callable[[], int]) -> None:
        """Takes the `tell` of the file that is being read, which then costs its reader nothing."""
        self._position = position

    def mirror(self, message: pb.Activity | None) -> None:
        """Stands for work in another process, until it is given None."""
        with self._lock:
            self._message.advances += message is None or message != self._mirrored
            self._mirrored = message

    def snapshot(self) -> pb.Activity:
        with self._lock:
            if self._mirrored is None:
                self._look()
            taken = pb.Activity()
            taken.CopyFrom(self._mirrored or self._message)
            taken.advances = self._message.advances + 1
            return taken

    def _look(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # The file is closed.
            if self._position and (position := self._position()) != self._last_position:
                self._last_position = position
                self._message.advances += 1
                self._message.done = (
                    position if self._message.unit == "bytes" else self._message.done
                )
        with contextlib.suppress(OSError):  # The thread has ended.
            seconds = 0.0 if self._clock is None else time.clock_gettime(self._clock)
            if seconds - self._cpu_seconds >= _CPU_STEP_SECONDS:
                self._cpu_seconds = seconds
                self._message.advances += 1


@contextlib.contextmanager
def reported(activity: Activity, report: Callable[[pb.Activity], object]) -> Iterator[None]:
    """Has a thread call `report` a few times a second, and never after the block."""
    ended = threading.Event()

    def keep_reporting() -> None:
        while not ended.wait(_LOOK_SECONDS):
            with contextlib.suppress(OSError):
                report(activity.snapshot())

    (thread := threading.Thread(target=keep_reporting, name="progress", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextlib.contextmanager
def shown(activity: Activity) -> Iterator[None]:
    """As a bar on a terminal, and as log lines elsewhere."""
    with contextlib.closing(Display()) as display, reported(activity, display.show):
        yield


@contextlib.contextmanager
def once_on_host(lock_path: Path, activity: Activity) -> Iterator[None]:
    """Waits for any other process that is doing the same work, and meanwhile mirrors its progress.

    Where the lock cannot be made, as on a file system with no locks, each process does the work.
    """
    progress = lock_path.with_suffix(".progress")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            lock_path.parent.mkdir(0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(open(lock_path, "ab"))
            while not _try(lock):
                with contextlib.suppress(OSError, DecodeError):
                    if (heard := pb.Activity.FromString(progress.read_bytes())).advances:
                        activity.mirror(heard)
                time.sleep(_RETRY_SECONDS)
            stack.callback(_release, lock, progress)
            stack.enter_context(
                reported(activity, lambda now: progress.write_bytes(now.SerializeToString()))
            )
        activity.mirror(None)
        yield


def _try(lock: BinaryIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release(lock: BinaryIO, progress: Path) -> None:
    with contextlib.suppress(OSError):
        progress.unlink()
    with contextlib.suppress(OSError):  # Closing would not do it, if a forked child has the file.
        fcntl.flock(lock, fcntl.LOCK_UN)
