"""The private server: a child process that a trainer's Loaders share, until the trainer ends."""

from __future__ import annotations

import atexit
import collections
import contextlib
import importlib.util
import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import ClassVar

from feedline.errors import FeedlineError
from feedline.loader.launcher import host_share
from feedline.loader.transport.nursery import address_of_nursery
from feedline.wire import child

# A socket's path holds about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 50
_STOP_SECONDS = 5.0


class PrivateServer:
    """Listens in a folder that only this user can enter, and ends when its lifeline closes."""

    _lock = threading.RLock()
    # By module path, since a server sees the trainer's modules as they were at its start.
    _shared: ClassVar[dict[tuple[str, ...], PrivateServer]] = {}

    def __init__(self, path: tuple[str, ...]) -> None:
        self._path = path
        if importlib.util.find_spec("numba") is None:
            raise FeedlineError(
                "a Loader with no address starts a private server, which is not installed; "
                'install Feedline with its "server" extra, or pass address= or FEEDLINE_ADDRESS'
            )
        self._folder = _folder_for_sockets()
        self._owner = os.stat(self._folder).st_uid  # A file system may map users to others.
        self.address = f"unix:{self._folder}/server"
        self._users = 0
        # How many Loaders use each pickle.
        self._pickles: collections.Counter[str] = collections.Counter()
        self._contents: dict[str, bytes] = {}
        self._threads: int | None = None
        self._start()

    @classmethod
    def acquire(cls, pickles: Mapping[str, bytes]) -> PrivateServer:
        """The pickles go in its folder, where they outlast a restart. No socket carries them."""
        with cls._lock:
            for server in list(cls._shared.values()):
                if not server._users and server._is_outdated():
                    server._stop()
            path = _module_path()
            server = cls._shared[path] = cls._shared.get(path) or cls(path)
            if marks := [name for name in pickles if name.endswith(child.MAY_FORK)]:
                address = os.fsencode(address_of_nursery(_folder_for_sockets))
                pickles = {**pickles, **dict.fromkeys(marks, address)}
            server._store({**server._contents, **pickles})
            server._pickles.update(pickles.keys())
            server._contents.update(pickles)
            server._users += 1
            return server

    def release(self, pickles: Mapping[str, bytes]) -> None:
        with self._lock:
            self._users -= 1
            self._pickles -= collections.Counter(pickles.keys())
            for digest in pickles.keys() - self._pickles.keys():
                self._contents.pop(digest, None)
                Path(self._folder, digest).unlink(missing_ok=True)

    def _store(self, pickles: Mapping[str, bytes]) -> None:
        """Writes those that the folder lacks. It may have been emptied or removed."""
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, 0o700)
        if not _is_own(self._folder, self._owner):
            raise FeedlineError(
                f"the private server's folder {self._folder} was removed, and cannot be made "
                "again; close every Loader, and then make new ones"
            )
        for digest in pickles.keys() - os.listdir(self._folder):
            try:
                Path(self._folder, digest).write_bytes(pickles[digest])
            except OSError as error:
                Path(self._folder, digest).unlink(missing_ok=True)
                raise FeedlineError(
                    f"cannot hand your objects to the private server through {self._folder} "
                    f"({error.strerror}); set TMPDIR to a folder with room"
                ) from None

    def threads(self) -> int:
        """How many its workers have. Only once it has served."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._threads = self._threads or int(self._lifeline.recv(64, socket.MSG_DONTWAIT))
        return self._threads or 0

    def _is_outdated(self) -> bool:
        """Whether a server that started now would differ, in its settings or in what code sees."""
        is_gone = self._process.poll() is not None or not _is_own(self._folder, self._owner)
        return is_gone or self._surroundings != _surroundings()

    def _stop(self) -> None:
        self._shared.pop(self._path, None)
        self._lifeline.close()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def keep_running(self) -> None:
        """Starts the server again if it was killed or cut off. Raises if it gave up by itself."""
        with self._lock:
            status = self._process.poll()
            if status is None or self._users <= 0:
                return
            if status > 0:
                raise FeedlineError(
                    f"the private server ended with status {status}; its message is on stderr"
                )
            self._lifeline.close()
            self._store(self._contents)
            self._start()

    def _start(self) -> None:
        self._surroundings, self.share = _surroundings(), host_share()
        settings: dict[str, object] = {"folder": self._folder, "share": self.share}
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        settings |= {
            "path": self._path,
            "argv": sys.argv,
            "script": script and os.path.abspath(script),
        }
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            # In its own session, Ctrl-C reaches only the trainer, which may want to go on.
            self._process = subprocess.Popen(
                child.command("feedline_server.process.private"),
                stdin=theirs.fileno(),
                start_new_session=True,
            )
        with Connection(os.dup(self._lifeline.fileno())) as connection:
            connection.send(settings)

    @classmethod
    def _stop_all(cls) -> None:
        for server in list(cls._shared.values()):
            server._users = 0
            server._stop()

    @classmethod
    def _forget_in_child(cls) -> None:
        cls._lock = threading.RLock()
        while cls._shared:
            cls._shared.popitem()[1]._lifeline.close()  # Or the server would outlive the trainer.


def _folder_for_sockets() -> str:
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
    os.makedirs(parent := tempfile.gettempdir() if short else "/tmp", exist_ok=True)
    return tempfile.mkdtemp(prefix="feedline-", dir=parent)


def _is_own(folder: str, owner: int) -> bool:
    """Once a folder is gone, another user may take its name."""
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == owner


def _module_path() -> tuple[str, ...]:
    return tuple(map(os.path.abspath, sys.path))


def _surroundings() -> tuple[object, ...]:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return _module_path(), dict(os.environ), os.getcwd(), list(sys.argv), cores, host_share()


os.register_at_fork(after_in_child=PrivateServer._forget_in_child)
atexit.register(PrivateServer._stop_all)
