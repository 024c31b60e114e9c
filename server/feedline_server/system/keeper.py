"""Runs a module in a child, and ends that child with all its descendants.

It does so when the child ends, or when the other end of descriptor 0 hangs up, as it does if the
worker is killed. It runs nobody else's code, so nothing can keep it from that.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import runpy
import select
import signal
import sys
import threading
from typing import NoReturn

_SET_DEATH_SIGNAL, _SET_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _keep(child: int, report: int | None) -> NoReturn:
    def end_on_hang_up() -> None:
        (poll := select.poll()).register(0, 0)
        poll.poll()
        os.kill(child, signal.SIGKILL)

    signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGKILL))
    threading.Thread(target=end_on_hang_up, daemon=True).start()
    # The child is not reaped until the end, so its number cannot pass to another process.
    while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)) and ended.si_pid != child:
        os.waitpid(ended.si_pid, 0)
    assert ended is not None
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    _end_descendants(child)
    if report is not None:
        with contextlib.suppress(OSError):
            os.write(report, b"%d" % (ended.si_status * (ended.si_code == os.CLD_EXITED or -1)))
    if ended.si_code != os.CLD_EXITED:  # It passes on how the child ended.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(ended.si_status, signal.SIG_DFL)
        os.kill(os.getpid(), ended.si_status)
    os._exit(ended.si_status)


def _end_descendants(child: int) -> None:
    """Orphans become this process's children, even those that have left the child's group."""
    import psutil  # Only now, so that the child does not carry it.

    while others := [each for each in psutil.Process().children() if each.pid != child]:
        for each in others:
            with contextlib.suppress(psutil.Error):
                each.kill()
        for each in others:
            os.waitpid(each.pid, 0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)


def split(report: int | None = None) -> None:
    """Returns in the child. `report` is a pipe for its exit status, as Popen would give that."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _prctl(_SET_SUBREAPER, 1)
    if child := os.fork():
        _keep(child, report)
    if report is not None:
        os.close(report)
    _prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)
    os.setpgid(0, 0)
    # Outside the terminal's group, a print would otherwise be able to stop it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)


if __name__ == "__main__":
    split()
    runpy.run_module(sys.argv.pop(), run_name="__main__", alter_sys=True)
