"""A child process that answers requests, for work that may crash."""

from __future__ import annotations

import contextlib
import signal
import socket
import subprocess
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from feedline.wire import child


class HelperEndedError(Exception):
    """The same request ended the process twice. The message says how."""


class Helper:
    """For one thread at a time. It starts when needed, and the child may end itself when idle.

    The child's descriptor 0 is a Connection, on which `greeting` comes first.
    """

    def __init__(
        self, module: str, greeting: object, environment: Mapping[str, str] | None = None
    ) -> None:
        self._module = module
        self._greeting = greeting
        self._environment = environment
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def ask(self, request: object, timeout: float | None = None) -> Any:
        # A single death may be the idle limit's doing, or an operator's.
        for _ in range(2):
            process, connection = self._child = self._child or self._start()
            with contextlib.suppress(EOFError, OSError):
                connection.send(request)
                if connection.poll(timeout):
                    return connection.recv()
                process.kill()
            self._child = None
            connection.close()
            status = process.wait()
        raise HelperEndedError(signal.strsignal(-status) if status < 0 else f"exit status {status}")

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):  # Images pass in a few writes, not hundreds.
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            command = child.command(self._module)
            process = subprocess.Popen(command, stdin=theirs.fileno(), env=self._environment)
        connection = Connection(ours.detach())
        with contextlib.suppress(OSError):
            connection.send(self._greeting)
        return process, connection
