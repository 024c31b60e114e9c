"""Blocks of data, fetched or unpacked, on disk within a bound. A fault here only costs speed.

Each block is a file, which appears whole by a rename and has a checksum. There is no database, so
hosts may share the folder over NFS.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import xxhash

from feedline_server.storage import index
from feedline_server.storage.filesystem import THIS_THREAD, cache_folder, is_on_network, pool_of
from feedline_server.storage.index import Index

# A file takes whole pages of the disk, and has a header that grows with its arrays.
_PAGE, _HEADER = 4096, 256
# This share of the bound is freed at a time, as that takes a look at every file.
_SLACK = 1 / 8
# After a failed write, nothing is kept for this long.
_PAUSE_SECONDS = 60.0
# The longest wait for another process that is making the same block. It may be frozen.
_TURN_SECONDS, _RETRY_SECONDS = 10.0, 0.01
_log = logging.getLogger(__name__)


def bytes_in(block: Index) -> int:
    return sum(each.nbytes for each in block.values() if isinstance(each, np.ndarray))


class BlockCache:
    def __init__(self, size: int) -> None:
        self.size = size
        self._failed_at = -math.inf
        # Threads that all made room before any wrote would pass the bound together.
        self._writing = threading.Lock()
        # By its file, the size of each block that this process has mapped.
        self._mapped: dict[object, int] = {}

    @property
    def _folder(self) -> Path:
        return cache_folder() / "ranges"

    def get(self, key: str, make: Callable[[], Index], is_held: bool = False) -> Index:
        """A block that `is_held` for long is made by one process, and shared through a mapping."""
        if not self.size:
            return make()
        path = self._folder / (name := xxhash.xxh3_128_hexdigest(os.fsencode(key)))
        if (found := self._load(path, is_held)) is not None:
            return found
        with self._turn(path) if is_held else contextlib.nullcontext():
            if is_held and (found := self._load(path, is_held)) is not None:
                return found
            is_kept = self._keep(path, name, made := make())
        if is_kept and is_held and self._may_map(bytes_in(made)):
            return self._load(path, is_held, verify=False) or made
        return made

    def _may_map(self, size: int) -> bool:
        """A mapped file takes its room even once deleted, and over a network that is a crash."""
        is_in_bound = sum(self._mapped.copy().values()) + size <= self.size // 2
        return is_in_bound and not is_on_network(cache_folder())

    def _load(self, path: Path, is_held: bool, verify: bool = True) -> Index | None:
        with contextlib.suppress(OSError, ValueError):
            may_map = is_held and self._may_map(size := path.stat().st_size)
            name, block = index.load(path, verify, may_map)
            arrays = [each for each in block.values() if isinstance(each, np.ndarray)]
            if may_map and arrays:
                self._mapped[token := object()] = size
                weakref.finalize(arrays[0], self._mapped.pop, token).atexit = False
            return block if name == path.name else None
        return None

    @contextlib.contextmanager
    def _turn(self, path: Path) -> Iterator[None]:
        deadline, lock_path = time.monotonic() + _TURN_SECONDS, path.with_suffix(".lock")
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._make_folder()
                lock = stack.enter_context(open(lock_path, "ab"))
                stack.callback(_remove, lock_path)
                while time.monotonic() < deadline:
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(_RETRY_SECONDS)
            yield

    def _make_folder(self) -> None:
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(0o700, parents=True, exist_ok=True)

    def _keep(self, path: Path, name: str, block: Index) -> bool:
        pages = math.ceil((bytes_in(block) + _HEADER * (1 + len(block))) / _PAGE)
        if pages * _PAGE > self.size * _SLACK * 4:
            return False
        if time.monotonic() < self._failed_at + _PAUSE_SECONDS:
            return False
        try:
            self._make_folder()
            with self._writing:
                tallied = self._count(pages)
                with contextlib.suppress(FileNotFoundError):  # A trim has taken it.
                    index.save(path, name, block)
                if self._count(0) < tallied:  # Another process's trim may have missed it.
                    self._count(pages)
        except OSError as error:
            has_warned, self._failed_at = self._failed_at > -math.inf, time.monotonic()
            if not has_warned:
                _log.warning(
                    "objects are not cached (%s); set FEEDLINE_INDEX_DIR to a folder with room",
                    error,
                )
            return False
        return True

    def _count(self, pages: int) -> int:
        """Makes room, and gives the tally: a byte for each page written since the last trim."""
        with open(self._folder / "tally", "ab", buffering=0) as tally:
            tally.write(bytes(pages))
            if os.fstat(tally.fileno()).st_size * _PAGE > self.size * _SLACK:
                tally.truncate(0)
                self._trim(self.size * (1 - _SLACK) - pages * _PAGE)
            return os.fstat(tally.fileno()).st_size

    def _trim(self, room: float) -> None:
        """Keeps the newest files that fit."""
        files = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):  # Another process may be trimming too.
                    if entry.name != "tally":
                        files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        for _, size, path in sorted(files, reverse=True):
            room -= math.ceil(size / _PAGE) * _PAGE
            if room < 0:
                _remove(path)


def _remove(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


_Key = TypeVar("_Key", bound=Hashable)
_WANTED_AT_ONCE, _AHEAD_AT_ONCE = 32, 8
# Of the blocks that nothing holds, the latest stay, as a scan reads each a part at a time.
_RECENT_BYTES = 32 << 20


class Block:
    """It is loaded once, by the first thread that wants it."""

    def __init__(self, load: Callable[[], Index]) -> None:
        self._load, self._lock = load, threading.Lock()
        self.index: Index | None = None
        self.size = 0

    def loaded(self) -> Index:
        with self._lock:
            if self.index is None:
                self.index = self._load()
                self.size = bytes_in(self.index)
            return self.index


class Loaders:
    """The threads that load one data set's blocks. What a batch waits for never queues."""

    def __init__(self) -> None:
        self.wanted = pool_of(_WANTED_AT_ONCE, "blocks")
        self.ahead = pool_of(_AHEAD_AT_ONCE, "blocks-ahead")


class Blocks(Generic[_Key]):
    """The blocks that are in use. Each stays for as long as something refers to it."""

    def __init__(self, loaders: Loaders, load: Callable[[_Key], Index]) -> None:
        self._loaders, self._load = loaders, load
        self._lock = threading.Lock()
        self._blocks: weakref.WeakValueDictionary[_Key, Block] = weakref.WeakValueDictionary()
        self._recent: collections.deque[Block] = collections.deque()

    def loaded(self, keys: Iterable[_Key]) -> list[Block]:
        blocks = self._of(keys)
        if missing := [each for each in blocks if each.index is None]:
            is_own = len(missing) == 1 or THIS_THREAD.works_alone
            list((map if is_own else self._loaders.wanted.map)(Block.loaded, missing))
            with self._lock:
                self._recent.extend(missing)
                size = sum(each.size for each in self._recent)
                while size > _RECENT_BYTES and len(self._recent) > 1:
                    size -= self._recent.popleft().size
        return blocks

    def hold(self, keys: Iterable[_Key]) -> list[Block]:
        """Loads them in the background, unless they are dropped first."""
        blocks = self._of(keys)
        for block in blocks:
            if block.index is None:
                self._loaders.ahead.submit(_load_if_held, weakref.ref(block))
        return blocks

    def _of(self, keys: Iterable[_Key]) -> list[Block]:
        known = self._blocks
        with self._lock:
            return [
                known.get(key) or known.setdefault(key, Block(partial(self._load, key)))
                for key in keys
            ]


def _load_if_held(held: weakref.ref[Block]) -> None:
    """A fault is left in the future. The batch that needs the block meets it again."""
    if (block := held()) is not None:
        block.loaded()
