"""Runs in a fork of the trainer, and forks processes that have its modules already imported."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
from typing import Any, NoReturn

from feedline_server.system import keeper
from feedline_server.system.child_process import parent_connection, widen


def serve(listener: socket.socket, lifeline: socket.socket, module: str) -> None:
    """Returns when the lifeline closes.

    Each connection brings descriptors: one for the exit status, and then the child's own.
    """
    # The collector would copy every page, and might finalize what the trainer still uses.
    gc.freeze()
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that its children leave no zombies.
    child = importlib.import_module(module)
    (poll := select.poll()).register(listener, select.POLLIN)
    poll.register(lifeline, select.POLLIN)
    while lifeline.fileno() not in dict(poll.poll()):
        descriptors: list[int] = []
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            descriptors = socket.recv_fds(connection, 1, 8)[1]
            if descriptors and not os.fork():
                listener.close()
                lifeline.close()
                _become(child, connection, descriptors)
        for each in descriptors:
            os.close(each)


def _become(child: Any, connection: socket.socket, descriptors: list[int]) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        widen(connection)
        os.dup2(connection.fileno(), 0)
        connection.close()
        os.write(0, b"\1")
        keeper.split(report=descriptors[0])
        parent = parent_connection()
        environment, folder = parent.recv()
        os.environ.update(environment)
        os.chdir(folder)
        child.serve(parent, *descriptors[1:])
    finally:
        os._exit(0)
