"""Tries images in a child process, to find one that crashes a decoder and live to tell."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import threading
from multiprocessing.connection import Connection

from feedline.errors import UnavailableError
from feedline.wire import child
from feedline_server.backends.decode import decode_stored
from feedline_server.backends.headers import BadImageError, inspect

_IDLE_SECONDS = 30.0
_HANG_SECONDS = 60.0


class Sandbox:
    """The child starts when it is first needed, and ends once it has been idle for a while."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def crash_of(self, data: bytes) -> str | None:
        """How decoding this image ends a process, if it does."""
        with self._lock:
            # A single death may be the idle limit's doing, or an operator's.
            return self._try(data) and self._try(data)

    def _try(self, data: bytes) -> str | None:
        process, connection = self._child = self._child or _start()
        with contextlib.suppress(EOFError, OSError):
            connection.send_bytes(data)
            if connection.poll(_HANG_SECONDS):
                connection.recv_bytes()
                return None
            process.kill()
        self._child = None
        connection.close()
        status = process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"it crashes or hangs the decoder ({cause})"


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(child.command(__name__), stdin=theirs.fileno())
    connection = Connection(ours.detach())
    try:
        connection.recv_bytes()
    except EOFError:
        connection.close()
        raise UnavailableError(f"the decoder's sandbox ended with {process.wait()}") from None
    return process, connection


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = Connection(os.dup(0))
    with contextlib.suppress(EOFError, OSError):
        parent.send_bytes(b"")
        while parent.poll(_IDLE_SECONDS):
            with contextlib.suppress(BadImageError):
                image = inspect(parent.recv_bytes())
                decode_stored(image, (0, 0, image.width, image.height))
            parent.send_bytes(b"")


if __name__ == "__main__":
    _serve()
