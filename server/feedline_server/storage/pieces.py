"""The index: a piece for each file, named by the file's content and by the work done on it.

A name never depends on a path, a host or a time, so any host can use what another has built. A
piece is only a cache. One that is absent or damaged is built again.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import logging
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from feedline.errors import AccessError, DataChangedError, FeedlineError, UnavailableError
from feedline.wire.urls import is_url
from feedline_server.digest import digest
from feedline_server.storage import index, piece_file
from feedline_server.storage.filesystem import THIS_THREAD, cache_folder, changed
from feedline_server.storage.index import Index
from feedline_server.storage.piece_file import PAGE, DamagedError, Header
from feedline_server.storage.piece_folders import (
    DiskFolder,
    Folder,
    own_folder,
    shared_folder,
    trim_own_folder,
)
from feedline_server.storage.storage import Storage
from feedline_server.system.activity import once_on_host
from feedline_server.system.refusing import is_guessing

# A build sets this key of its index if that must not be kept.
TRANSIENT = "is_transient"
_FIRST_READ = 16 << 10
_CHECKSUMS_AT_ONCE = 4096
# For this many pieces or more, one more piece has all their headers: the catalog.
_FEWEST_IN_CATALOG = 16
_TRIM_SECONDS = 600
_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)
# The names of the pieces that were asked for, within `recording`.
_recorded: set[str] | None = None


class Job(NamedTuple):
    # All that the piece depends on, as JSON can hold it. With None, it is not kept.
    key: object
    build: Callable[[], Index]
    # Of the data that it reads.
    size: int


class Piece:
    """Its header is in memory, and its arrays are read as they are needed."""

    def __init__(self, source: _Pieces, header: Header, job: Job, at: Folder | Index) -> None:
        self._source, self.header, self._job = source, header, job
        # Its folder, or its arrays if it is not kept.
        self._at = at
        self.values, self._mendings = header.values, 0

    @property
    def is_remote(self) -> bool:
        return isinstance(self._at, Folder) and self._at.is_remote

    @property
    def is_kept(self) -> bool:
        return isinstance(self._at, Folder)

    def whole(self) -> Index:
        """Its values and its arrays, which are mapped if they can be."""
        return self.values | self._mending(self._arrays)

    def read(self, key: str, offset: int, size: int) -> Any:
        """A buffer of some of an array's bytes."""
        return self._mending(partial(self._read, key, offset, size))

    def _arrays(self, at: Folder | Index) -> Index:
        if not isinstance(at, Folder):
            return at
        header = self.header
        if not header.size:
            return header.arrays_in(memoryview(b""))
        if not isinstance(at, DiskFolder):
            with contextlib.suppress(OSError, DamagedError):
                return self._arrays(self._source.own)
            data = memoryview(at.get(header.name, 0, header.file_size)[0])
            arrays = piece_file.whole(header, data)
            with contextlib.suppress(OSError, DamagedError):
                self._source.own.put(header.name, [data])
                return self._arrays(self._source.own)
            return arrays
        index.note_use(at.path(header.name))
        return piece_file.whole(header, at.mapped(header.name))

    def _read(self, key: str, offset: int, size: int, at: Folder | Index) -> Any:
        if not isinstance(at, Folder):
            return index.bytes_of(at[key])[offset : offset + size]
        header = self.header
        page, skip = divmod(header.arrays[key][2] + offset, PAGE)
        count = -(-(skip + size) // PAGE)
        start, stop = page * PAGE, min((page + count) * PAGE, header.size)
        data = memoryview(at.get(header.name, header.start + start, header.start + stop)[0])
        first, last = page // _CHECKSUMS_AT_ONCE, (page + count - 1) // _CHECKSUMS_AT_ONCE
        table = header.start + header.size
        places = (table + 4 * _CHECKSUMS_AT_ONCE * n for n in range(first, last + 1))
        checksums = partial(self._source.checksums, self._mendings, at, header.name)
        sums = b"".join(map(checksums, places))
        stated = sums[4 * (page - first * _CHECKSUMS_AT_ONCE) :][: 4 * count]
        if len(data) != stop - start or header.checksums(data, page).tobytes() != stated:
            raise DamagedError("a checksum is wrong")
        return data[skip : skip + size]

    def _mending(self, read: Callable[[Folder | Index], _Result]) -> _Result:
        at, source = self._at, self._source
        try:
            return read(at)
        except (FileNotFoundError, NotADirectoryError, DamagedError) as error:
            assert isinstance(at, Folder)
            fault = error
        with source.mending:
            source.checksums.cache_clear()
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, DamagedError):
                return read(self._at)  # Another thread may have mended it.
            name = self.header.name
            if isinstance(fault, DamagedError):
                _warn_of_damage(at.path(name), fault)
            was_alone, THIS_THREAD.works_alone = THIS_THREAD.works_alone, True
            try:
                mended = source.build(name, self._job, replaces=True)
            finally:
                THIS_THREAD.works_alone = was_alone
            if mended.header.digest != self.header.digest:
                source.forget_catalog()
                raise DataChangedError(
                    f"{at.path(name)} was removed or damaged, and has come out differently when "
                    "built again. Make sure that your code gives the same result each time, and "
                    "start a new Loader"
                )
            self._at, self.header = mended._at, mended.header
            self._mendings += 1
        return read(self._at)


def pieces_of(
    storage: Storage, kind: str, jobs: Sequence[Job], doing: str, is_shared: bool = True
) -> list[Piece]:
    """Finds each job's piece, or builds it. `doing` is shown meanwhile."""
    source = _Pieces(storage, is_shared)
    names = ["" if job.key is None else _name_of(kind, job.key) for job in jobs]
    kept = list(dict.fromkeys(filter(None, names)))
    has_catalog = len(kept) >= _FEWEST_IN_CATALOG and not storage.has_some_files
    catalog = source.catalog = _name_of("catalog", kept) if has_catalog else ""
    if _recorded is not None:
        _recorded.update([*kept, catalog])
    listed = source.in_catalog() if catalog and not storage.must_keep else {}
    found: dict[object, tuple[Header, Folder | Index]] = dict(listed) or source.find_all(kept)
    missing = {name or n: n for n, name in enumerate(names) if name not in found}
    work = list(missing.items())
    if source.shared and work:  # Hosts that start together then build different pieces.
        work = work[(first := random.SystemRandom().randrange(len(work))) :] + work[:first]
    total, unit = (len(work), "files") if len(work) > 1 else (sum(j.size for j in jobs), "bytes")
    with storage.activity.stage(doing, total, unit) if work else contextlib.nullcontext():
        for key, number in work:
            piece = source.find_or_build(names[number], jobs[number])
            found[key] = piece.header, piece._at
            storage.activity.advance(1, "files")
    if catalog and not listed and all(found[name][1] is source.home for name in kept):
        source.write_catalog([found[name][0] for name in kept])
    if any(at is source.own for key, _ in work for _, at in [found[key]]):
        trim_own_folder()
    places = (found[name or number] for number, name in enumerate(names))
    return [Piece(source, header, job, at) for job, (header, at) in zip(jobs, places, strict=True)]


def kept_pieces(storage: Storage, kind: str, jobs: Sequence[Job]) -> list[Piece] | None:
    """Builds none. It gives None unless the index has them all."""
    source, names = _Pieces(storage, True), [_name_of(kind, job.key) for job in jobs]
    source.catalog = _name_of("catalog", distinct := list(dict.fromkeys(names)))
    found = source.in_catalog() if len(distinct) >= _FEWEST_IN_CATALOG else {}
    # If the last is missing, the others are not worth a request each.
    if not found and (found := source.find_all(distinct[-1:])):
        found |= source.find_all(distinct[:-1])
    if any(name not in found for name in names):
        return None
    places = map(found.__getitem__, names)
    return [Piece(source, header, job, at) for job, (header, at) in zip(jobs, places, strict=True)]


def find_index(storage: Storage, kind: str, key: object) -> Index | None:
    """For a piece that is made as training goes, where no caller can build it in one call."""
    source, name = _Pieces(storage, True), _name_of(kind, key)
    for header, at in source.find_all([name]).values():
        with contextlib.suppress(OSError, DamagedError):
            return header.values | Piece(source, header, Job(key, dict, 0), at)._arrays(at)
    return None


def keep_index(storage: Storage, kind: str, key: object, made: Index) -> None:
    """For `find_index`."""
    _Pieces(storage, True).build(_name_of(kind, key), Job(key, lambda: made, 0), replaces=True)
    _trim_once_in(int(time.monotonic() // _TRIM_SECONDS))


@functools.lru_cache(1)
def _trim_once_in(period: int) -> None:
    """A trim looks at every piece, so one after each would take quadratic time."""
    trim_own_folder()


def note_needed(kind: str, keys: Iterable[object]) -> None:
    """For pieces that are asked for only as training goes."""
    if _recorded is not None:
        _recorded.update(_name_of(kind, key) for key in keys)


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
    """For a command. Gives the names of the pieces that have been needed so far."""
    global _recorded
    try:
        _recorded = set()
        yield _recorded
    finally:
        _recorded = None


def _name_of(kind: str, key: object) -> str:
    return f"{kind}/{digest(json.dumps([piece_file.VERSION, kind, key]).encode())}"


def _warn_of_damage(path: str, error: Exception) -> None:
    _log.warning("the index %s is damaged (%s), and is built again", path, error)


class _Pieces:
    """Finds and builds the pieces of one call of `pieces_of`."""

    def __init__(self, storage: Storage, is_shared: bool) -> None:
        self._storage = storage
        self.own, self.shared = own_folder(), shared_folder(storage) if is_shared else None
        self.home = self.shared or self.own
        self.catalog = ""
        self.mending = threading.RLock()
        self.checksums = functools.lru_cache(1024)(_checksums_at)
        self._damaged: dict[str, DamagedError] = {}

    def find_all(self, names: Sequence[str]) -> dict[object, tuple[Header, Folder | Index]]:
        found = self._storage.each(self.home.root, self._find, names)
        return {name: each for name, each in zip(names, found, strict=True) if each}

    def _find(self, name: str) -> tuple[Header, Folder] | None:
        if header := self._header(self.home, name):
            return header, self.home
        if not (self.shared and (header := self._header(self.own, name))):
            return None
        # This host has built it before it had a shared index, or while it could not write there.
        with contextlib.suppress(OSError, DamagedError):
            piece_file.whole(header, data := self.own.mapped(name))
            return header, self.shared if self._put(self.shared, name, [data]) else self.own
        return None

    def _header(self, folder: Folder, name: str) -> Header | None:
        try:
            head, size = folder.get(name, 0, _FIRST_READ)
            if size >= (length := piece_file.header_length(head := bytes(head))) > len(head):
                head += folder.get(name, len(head), length)[0]
            header = piece_file.header_in(head)
            if (header.name, header.file_size) != (name, size):
                raise DamagedError("it is cut short, or is another piece")
        except (FileNotFoundError, PermissionError):
            return None
        except DamagedError as error:
            self._damaged[name] = error
            return None
        if not folder.is_remote:
            index.note_use(folder.path(name))
        return header

    def find_or_build(self, name: str, job: Job) -> Piece:
        if not name:
            return self.build(name, job)
        lock = cache_folder() / f"{name.replace('/', '-')}.lock"
        try:
            with once_on_host(lock, self._storage.activity):
                if found := self._find(name):
                    return Piece(self, found[0], job, found[1])
                self._storage.spend(job.size)
                if name in self._damaged:
                    _warn_of_damage(self.home.path(name), self._damaged[name])
                return self.build(name, job, name in self._damaged)
        finally:
            with contextlib.suppress(OSError):
                lock.unlink()

    def build(self, name: str, job: Job, replaces: bool = False) -> Piece:
        # The collector's passes over millions of new objects would make this worse than linear.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            made = dict(job.build())
        finally:
            if was_enabled:
                gc.enable()
        is_kept = not made.pop(TRANSIENT, False) and name and not is_guessing()
        header, parts = piece_file.encoded(name, made)
        for folder in dict.fromkeys([self.home, self.own]) if is_kept else ():
            if self._put(folder, name, parts, replaces):
                return Piece(self, header, job, folder)
        arrays = {key: np.ascontiguousarray(made[key]) for key in header.arrays}
        return Piece(self, header, job, arrays)

    def _put(self, folder: Folder, name: str, parts: Sequence[Any], replaces: bool = False) -> bool:
        try:
            folder.put(name, parts, replaces or name in self._damaged)
        except (OSError, FeedlineError) as error:
            remedy = "set FEEDLINE_INDEX_DIR to a folder with room"
            if folder is self.shared:
                remedy = "give this host the right and the room to write there"
            if self._storage.must_keep:
                kind = UnavailableError if isinstance(error, UnavailableError) else AccessError
                raise kind(f"cannot write the index at {folder.root} ({error}); {remedy}") from None
            _warn_once(folder.root, getattr(error, "strerror", "") or type(error).__name__, remedy)
            return False
        return True

    def in_catalog(self) -> dict[object, tuple[Header, Folder | Index]]:
        with contextlib.suppress(OSError, DamagedError):
            if header := self._header(self.home, self.catalog):
                headers = map(Header._make, header.values["headers"])
                return {each.name: (each, self.home) for each in headers}
        return {}

    def write_catalog(self, headers: Sequence[Header]) -> None:
        _, parts = piece_file.encoded(self.catalog, {"headers": headers})
        self._put(self.home, self.catalog, parts)

    def forget_catalog(self) -> None:
        if self.catalog:
            with contextlib.suppress(OSError, FeedlineError):
                self.home.delete(self.catalog)


def _checksums_at(mendings: int, folder: Folder, name: str, place: int) -> bytes:
    """`mendings` keeps a cache from giving those of a damaged copy."""
    return bytes(folder.get(name, place, place + 4 * _CHECKSUMS_AT_ONCE)[0])


@functools.cache
def _warn_once(root: str, cause: str, remedy: str) -> None:
    _log.warning("cannot keep an index at %s (%s); %s", root, cause, remedy)


# Files smaller than this take less time to read again than to look up.
_SMALLEST_INDEXED = 64 << 10
_HASHED_AT_ONCE = 4 << 20
# A file's times advance in steps, so one that was written this lately may change unseen.
_TICK_NS = 20_000_000


class DataFiles:
    """A data set's files, as they are when it is opened."""

    def __init__(self, storage: Storage, paths: Sequence[str]) -> None:
        self.storage, self.paths = storage, list(paths)
        # This opens each file on a disk, so an index never stands in for the right to read.
        self.versions = storage.versions(paths)
        self._identities = [storage.at(path).identity(path) for path in paths]
        self.size = sum(each.size for each in self.versions)
        self.is_remote = any(map(is_url, paths))
        is_shared = self.is_remote or shared_folder(storage) is not None
        self.is_worth_an_index = is_shared or self.size >= _SMALLEST_INDEXED

    @property
    def state(self) -> str:
        """It changes when any of them does. Unlike `contents`, it takes no reading."""
        return digest(json.dumps(self._identities).encode())

    def state_of(self, number: int) -> list[int]:
        return self._identities[number][1]

    def identity_of(self, number: int) -> object:
        """As its state, with its name if that is needed to tell it from other files."""
        return self._identities[number]

    def doing(self, verb: str) -> str:
        more = len(self.paths) - 1
        return f"{verb} {self.paths[0]}" + f" and {more} more" * bool(more)

    @cached_property
    def contents(self) -> list[str]:
        """A name for each file's bytes. It is empty if they are too few to be worth an index."""
        if not self.is_worth_an_index:
            return [""] * len(self.paths)
        found = [digest(json.dumps(each).encode()) for each in self._identities]
        local = [number for number, path in enumerate(self.paths) if not is_url(path)]
        jobs = [
            Job(found[n] if size >= _SMALLEST_INDEXED else None, partial(self._hash, n), size // 16)
            for n in local
            for size in [self.versions[n].size]
        ]
        hashes = pieces_of(self.storage, "hash", jobs, self.doing("reading")) if jobs else []
        for number, piece in zip(local, hashes, strict=True):
            found[number] = piece.values["hash"]
        return found

    def pieces(
        self,
        kind: str,
        work_of: Callable[[int], object],
        build: Callable[[int], Index],
        is_shared: bool = True,
    ) -> list[Piece]:
        """A piece for each file. `work_of` gives all that it depends on besides the bytes."""
        jobs = [
            Job(
                [content, work_of(number)] if content else None,
                partial(self.unchanged, [number], partial(build, number)),
                self.versions[number].size,
            )
            for number, content in enumerate(self.contents)
        ]
        return pieces_of(self.storage, kind, jobs, self.doing("indexing"), is_shared)

    def piece(self, kind: str, work: object, build: Callable[[], Index]) -> Piece:
        """One for all the files."""
        key = [self.contents, work] if self.is_worth_an_index else None
        job = Job(key, partial(self.unchanged, range(len(self.paths)), build), self.size)
        return pieces_of(self.storage, kind, [job], self.doing("indexing"))[0]

    def unchanged(self, numbers: Sequence[int], build: Callable[[], Index]) -> Index:
        """What `build` makes of these files, if they are still those that were opened."""
        made = build()
        for number in numbers:
            path, storage = self.paths[number], self.storage
            if storage.version(path) != self.versions[number]:
                if not storage.objects.is_remembering:
                    raise changed(path, "has changed")
            elif (
                is_url(path)
                or storage.at(path).identity(path) == self._identities[number]
                or not storage.objects.is_remembering
            ):
                continue
            raise UnavailableError(f"{path} is being written to")
        return made

    def _hash(self, number: int) -> Index:
        def build() -> Index:
            hashed, age = xxhash.xxh3_128(), time.time_ns() - self._identities[number][1][-1]
            with self.storage.stream(self.paths[number]) as file:
                while data := file.read(_HASHED_AT_ONCE):
                    hashed.update(data)
            return {"hash": hashed.hexdigest(), TRANSIENT: 0 <= age < _TICK_NS}

        return self.unchanged([number], build)


def indexed(
    storage: Storage, paths: Sequence[str], kind: str, work: object, build: Callable[[], Index]
) -> Index:
    """What `build` makes of these files together. `work` is all else that it depends on."""
    return DataFiles(storage, paths).piece(kind, work, build).whole()
