"""The Unix socket at which a local client trades a ticket for its stream's shared memory."""

from __future__ import annotations

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator

from feedline.wire import local

_TICKET_SECONDS = 5.0


class Handover:
    def __init__(self) -> None:
        # An abstract name leaves no file behind, and a pod's containers all reach it.
        self.address = b"\0feedline-" + secrets.token_hex(16).encode()
        self._tickets: dict[bytes, Callable[[local.Pipe], None]] = {}
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen()
        threading.Thread(target=self._accept, name="handover", daemon=True).start()

    @contextlib.contextmanager
    def ticket(self, attach: Callable[[local.Pipe], None]) -> Iterator[bytes]:
        ticket = secrets.token_bytes(local.TICKET_BYTES)
        self._tickets[ticket] = attach
        try:
            yield ticket
        finally:
            self._tickets.pop(ticket, None)

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # Out of descriptors, for now.
                time.sleep(0.1)
                continue
            threading.Thread(target=self._redeem, args=(connection,), daemon=True).start()

    def _redeem(self, connection: socket.socket) -> None:
        connection.settimeout(_TICKET_SECONDS)
        try:
            attach = self._tickets.pop(connection.recv(local.TICKET_BYTES))
        except (OSError, KeyError):
            connection.close()
            return
        connection.settimeout(None)
        attach(local.Pipe(connection))
