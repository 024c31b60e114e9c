"""The shared memory transport: sealed memfds, and the Unix socket that hands them over.

A memfd has no name to leak after a kill and does not count against /dev/shm. Allocated and sealed,
it cannot give SIGBUS in either process.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import socket
import struct
import sys
import threading

from feedline.fields import Array

# Through the C library, as a Python that was built for old systems, such as conda's, lacks these.
_LIBC = ctypes.CDLL(None, use_errno=True)
SUPPORTED = sys.platform == "linux" and hasattr(_LIBC, "memfd_create")
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _NO_MORE_SEALS, _NO_SHRINKING, _NO_GROWING = 1033, 1, 2, 4
TICKET_BYTES = 32
_LENGTH = struct.Struct("<I")


def nameless_file(name: bytes = b"feedline") -> int:
    descriptor: int = _LIBC.memfd_create(name, _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def create_segment(size: int) -> tuple[int, mmap.mmap]:
    """Returns a descriptor, which the caller sends and closes, and a mapping of its memory."""
    descriptor = nameless_file()
    try:
        os.posix_fallocate(descriptor, 0, size)
        fcntl.fcntl(descriptor, _ADD_SEALS, _NO_SHRINKING | _NO_GROWING | _NO_MORE_SEALS)
        return descriptor, map_segment(descriptor)
    except OSError:
        os.close(descriptor)
        raise


def map_segment(descriptor: int) -> mmap.mmap:
    # Populating costs a fraction of the page faults that it saves.
    return mmap.mmap(descriptor, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)


class Pipe:
    """Messages over a Unix socket, each with a length and at most one descriptor."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()

    @classmethod
    def redeem(cls, address: bytes, ticket: bytes, timeout: float) -> Pipe:
        """Connects to a worker's socket. Raises OSError where it is out of reach."""
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout)
            connection.connect(address)
            connection.sendall(ticket)
            if not connection.recv(1):
                raise ConnectionResetError("the worker did not accept the ticket")
            connection.settimeout(None)
            on_failure.pop_all()
        return cls(connection)

    def fileno(self) -> int:
        return self._socket.fileno()

    def accept_ticket(self) -> None:
        self._socket.sendall(b"\1")

    def send(
        self, message: bytes, descriptor: int | None = None, body: Array | None = None
    ) -> None:
        data = _LENGTH.pack(len(message)) + message
        with self._sending:
            if descriptor is not None:
                data = data[socket.send_fds(self._socket, [data], [descriptor]) :]
            if data:
                self._socket.sendall(data, socket.MSG_NOSIGNAL)
            if body is not None:
                self._socket.sendall(body.data, socket.MSG_NOSIGNAL)

    def receive(self, limit: int) -> tuple[bytes, int | None]:
        """The next message, and a descriptor that the caller must close."""
        head, extras, flags, _ = self._socket.recvmsg(
            _LENGTH.size, socket.CMSG_LEN(4), socket.MSG_WAITALL | socket.MSG_CMSG_CLOEXEC
        )
        descriptor = struct.unpack("i", extras[0][2])[0] if extras and extras[0][2] else None
        try:
            if flags & socket.MSG_CTRUNC:
                raise OSError("no file descriptor is free for shared memory; raise `ulimit -n`")
            if len(head) < _LENGTH.size or (length := _LENGTH.unpack(head)[0]) > limit:
                raise ConnectionResetError("the local socket was closed")
            message = bytearray(length)
            self.receive_into(memoryview(message))
        except OSError:
            if descriptor is not None:
                os.close(descriptor)
            raise
        return bytes(message), descriptor

    def receive_into(self, target: memoryview) -> None:
        while target:
            count = self._socket.recv_into(target, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionResetError("the local socket was closed")
            target = target[count:]

    def shut_down(self) -> None:
        """Ends the connection, and wakes any thread that waits on it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Closes this process's descriptor only, so a forked child may call it."""
        self._socket.close()
