"""A fork of the trainer, which forks processes for users' code with its modules already imported.

It ends when the trainer's lifeline closes, or once a module that is not a library's has been
edited. A worker that finds it gone starts its processes afresh.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import sysconfig

from feedline_server.system import keeper
from feedline_server.system.child_process import widen


def _edits() -> dict[str, int]:
    libraries = tuple({sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")})
    found = {}
    for module in list(sys.modules.values()):
        # Through `vars`, as a lazy module would import itself.
        path = vars(module).get("__file__") if isinstance(module, type(sys)) else None
        if isinstance(path, str) and not path.startswith(libraries):
            with contextlib.suppress(OSError):
                found[path] = os.stat(path).st_mtime_ns
    return found


def serve(listener: socket.socket, lifeline: socket.socket, module: str) -> None:
    """Each connection brings descriptors: for the exit status, and then the child's own."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that its children leave no zombies.
    child = importlib.import_module(module)
    # The collector would copy every page, and might finalize what the trainer still uses.
    gc.freeze()
    edits = _edits()
    while lifeline not in select.select([listener, lifeline], [], [])[0]:
        with listener.accept()[0] as connection:
            _, descriptors, *_ = socket.recv_fds(connection, 1, 8)
            if _edits() != edits:
                return
            if descriptors and not os.fork():
                listener.close()
                lifeline.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                widen(connection)
                os.dup2(connection.fileno(), 0)
                connection.close()
                os.write(0, b"\1")
                keeper.split(report=descriptors[0])
                child.serve(*descriptors[1:])
                return
            for each in descriptors:
                os.close(each)
