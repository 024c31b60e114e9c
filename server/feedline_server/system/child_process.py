"""Child processes that answer requests, for work that may crash or hang."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from feedline.wire import child

_FORK_SECONDS = 30.0


def widen(end: socket.socket) -> None:
    """Images then pass in a few writes, not hundreds."""
    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)


class HelperEndedError(Exception):
    """The message says how the process ended."""


class _Forked:
    """A child of a nursery's. It has what ChildProcess needs of a Popen."""

    def __init__(self, report: int) -> None:
        self._report, self._lock = open(report, "rb"), threading.Lock()  # noqa: SIM115
        self.returncode: int | None = None

    def wait(self) -> int:
        with self._lock:
            if self.returncode is None:
                with self._report:
                    self.returncode = int(self._report.read() or -signal.SIGKILL)
            return self.returncode


def _forked(nursery: str, descriptors: Sequence[int]) -> tuple[socket.socket, _Forked] | None:
    """None if the nursery has ended."""
    connection, (reading, writing) = socket.socket(socket.AF_UNIX), os.pipe()
    try:
        with contextlib.suppress(OSError):
            connection.settimeout(_FORK_SECONDS)
            connection.connect(nursery)
            socket.send_fds(connection, [b"\1"], [writing, *descriptors])
            if connection.recv(1):
                connection.settimeout(None)
                return connection, _Forked(reading)
        connection.close()
        os.close(reading)
        return None
    finally:
        os.close(writing)


class ChildProcess:
    """One run of a module, under a keeper. The module gets `greeting` from `parent_connection`.

    With the address of a `nursery` of that module, it is forked from there if it can be.
    """

    def __init__(
        self,
        module: str,
        greeting: object,
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
        nursery: str | None = None,
    ) -> None:
        self._process: subprocess.Popen[bytes] | _Forked
        if forked := nursery and _forked(nursery, descriptors):
            self._socket, self._process = forked
        else:
            self._socket, theirs = socket.socketpair()
            with theirs:
                widen(theirs)
                self._process = subprocess.Popen(
                    child.command("feedline_server.system.keeper", module),
                    stdin=theirs.fileno(),
                    env=environment,
                    pass_fds=descriptors,
                )
        widen(self._socket)
        # So that one that ends itself when idle is no zombie meanwhile.
        threading.Thread(target=self._process.wait, name="reaper", daemon=True).start()
        self.connection = Connection(os.dup(self._socket.fileno()))
        with contextlib.suppress(OSError):
            if forked:
                self.connection.send((dict(environment or os.environ), os.getcwd()))
            self.connection.send(greeting)

    @property
    def has_ended(self) -> bool:
        return self._process.returncode is not None

    @property
    def pid(self) -> int:
        """The keeper's, unless a nursery has forked it."""
        assert isinstance(self._process, subprocess.Popen)
        return self._process.pid

    def end(self) -> None:
        """From any thread, without waiting. Whoever uses the connection then gets an error."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> str:
        """Ends it, with all its descendants, and says how it ended."""
        self.end()
        self.connection.close()
        self._socket.close()
        status = self._process.wait()
        return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"


class Helper:
    """For one thread at a time. It starts when needed, and the child may end itself when idle."""

    def __init__(self, module: str, greeting: object) -> None:
        self._module = module
        self._greeting = greeting
        self._child: ChildProcess | None = None

    def ask(self, request: object, timeout: float | None = None) -> Any:
        # A single death may be the idle limit's doing, or an operator's.
        for _ in range(2):
            running = self._child = self._child or ChildProcess(self._module, self._greeting)
            with contextlib.suppress(EOFError, OSError):
                running.connection.send(request)
                if running.connection.poll(timeout):
                    return running.connection.recv()
            self._child, how = None, running.close()
        raise HelperEndedError(how)

    def close(self) -> None:
        running, self._child = self._child, None
        if running is not None:
            running.close()


def parent_connection() -> Connection[Any, Any]:
    """In the child. Its standard input is then empty, so no code can read the requests from it."""
    connection: Connection[Any, Any] = Connection(os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return connection
