"""The trainer's one fork, from which a private server has its processes for users' code forked.

Those then start at once, and see the trainer's modules as torch's workers would. It lasts as long
as the trainer, so that a data set sees the same in every epoch.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import shutil
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple

from feedline.wire import channel


class _Nursery(NamedTuple):
    pid: int
    lifeline: socket.socket
    address: str
    # A module that is loaded again gets another.
    specs: dict[str, object]


_forked: list[_Nursery] = []


def address_of_nursery(make_folder: Callable[[], str]) -> str:
    """Empty if there is none, or if it would have a module's earlier code."""
    if not (_forked or channel.was_used()) and sys.platform == "linux":
        with contextlib.suppress(OSError):
            _fork(make_folder())
    if not _forked:
        return ""
    now = _specs()
    is_current = all(now.get(name, spec) is spec for name, spec in _forked[0].specs.items())
    return _forked[0].address if is_current else ""


def _specs() -> dict[str, object]:
    # Past the class's own way to attributes, by which a lazy module would import itself.
    modules = ((name, each) for name, each in sys.modules.copy().items() if type(each) is type(sys))
    return {name: vars(each).get("__spec__") for name, each in modules if name != "__main__"}


def _fork(folder: str) -> None:
    ours, theirs = socket.socketpair()
    with theirs, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := os.path.join(folder, "nursery"))
        listener.listen()
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        if pid := os.fork():
            _forked.append(_Nursery(pid, ours, address, _specs()))
            return
        try:
            ours.close()
            nursery = importlib.import_module("feedline_server.system.nursery")
            nursery.serve(listener, theirs, "feedline_server.usercode.child")
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            os._exit(0)


@atexit.register
def _end() -> None:
    while _forked:
        pid, lifeline, *_ = _forked.pop()
        with lifeline, contextlib.suppress(OSError):
            lifeline.shutdown(socket.SHUT_RDWR)
            os.waitpid(pid, 0)


def _forget_in_child() -> None:
    while _forked:
        _forked.pop().lifeline.close()


os.register_at_fork(after_in_child=_forget_in_child)
