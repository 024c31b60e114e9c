"""Where compiled kernels are kept, and how one process compiles them for all of its host."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numba.core import caching, config
from numba.core.compiler_lock import global_compiler_lock

import feedline
from feedline.v1 import activity_pb2 as pb
from feedline_server.system.activity import Activity, once_on_host

_log = logging.getLogger(__name__)
_SERVER = Path(__file__).parents[1]
_PACKAGES = {"feedline_server": _SERVER, "feedline": Path(feedline.__file__).parent}
_IMPORT = re.compile(r"^from (feedline(?:_server)?)\b([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_TRIAL_BYTES = 1 << 16
_COMPILING = "compiling kernels, once for this installation"


class _Compiling(Activity):
    """Stands for the kernels that this process's threads are waiting for. With none it is empty."""

    def __init__(self) -> None:
        super().__init__()
        self._awaited: list[Activity] = []

    @contextlib.contextmanager
    def awaiting(self, kernel: Activity) -> Iterator[None]:
        self._awaited.append(kernel)
        try:
            yield
        finally:
            self._awaited.remove(kernel)

    def snapshot(self) -> pb.Activity:
        awaited = self._awaited.copy()
        advances = sum(each.snapshot().advances for each in awaited)
        self.mirror(pb.Activity(what=_COMPILING, advances=advances) if awaited else pb.Activity())
        return super().snapshot()


COMPILING = _Compiling()


class _IndexFile(caching.IndexDataCacheFile):  # type: ignore[misc]
    def _load_index(self) -> Any:
        try:
            return super()._load_index()
        except (AttributeError, ImportError):
            # Numba unpickles it before it compares stamps, and an upgrade may have moved a type.
            return {}


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """One function's compiled code, for each of its signatures."""

    def __init__(self, dispatcher: Any, folder: Path) -> None:
        function, self.folder = dispatcher.py_func, folder
        configured, config.CACHE_DIR = config.CACHE_DIR, str(folder)
        try:
            super().__init__(function)
        finally:
            config.CACHE_DIR = configured
        # Numba looks at the function's own file alone, and would miss a change to what it imports.
        stamp = digest_of(Path(function.__code__.co_filename))
        self._cache_file = _IndexFile(self._cache_path, self._impl.filename_base, stamp)
        self._target = dispatcher.targetctx
        self._lock_path = folder / f"{function.__module__}.{function.__name__}.lock"

    def has(self, arguments: tuple[Any, ...]) -> bool:
        with contextlib.suppress(OSError):
            key = self._index_key(arguments, self._target.codegen())
            return key in self._cache_file._load_index()
        return False

    def turn(self, activity: Activity) -> contextlib.AbstractContextManager[None]:
        """Waits for any process on this host that is compiling the function."""
        return once_on_host(self._lock_path, activity)

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except OSError as error:
            _warn_once(f"{self.folder}: {error.strerror}")


def enable(dispatcher: Any) -> KernelCache | None:
    """Keeps a compiled function on disk, if there is anywhere to write."""
    if (folder := _folder()) is None:
        return None
    dispatcher._cache = cache = KernelCache(dispatcher, folder)
    return cache


def compile_once(dispatcher: Any, cache: KernelCache | None, arguments: tuple[Any, ...]) -> Any:
    """Loads the function, or compiles it on this thread for the whole host."""
    with contextlib.ExitStack() as stack:
        # Under Numba's own lock, waiting for a thread that has the turn would never end.
        if not (global_compiler_lock.is_locked() or (cache and cache.has(arguments))):
            stack.enter_context(COMPILING.awaiting(activity := Activity()))
            activity.watch_this_thread()
            if cache:
                stack.enter_context(cache.turn(activity))
        return type(dispatcher).compile(dispatcher, arguments)


@functools.cache
def _folder() -> Path | None:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = [Path(config.CACHE_DIR)] if config.CACHE_DIR else []
    for folder in (*chosen, _SERVER / "__pycache__/kernels", Path(home, "feedline/kernels")):
        if _has_room(folder):
            return folder
    with contextlib.suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"feedline-kernels-{os.getuid()}")
        # Kernels are code, so a folder that another user has made is not to be trusted.
        if _has_room(folder, 0o700) and folder.lstat().st_uid == os.getuid():
            return folder
    _warn_once("no folder can be written")
    return None


def _has_room(folder: Path, mode: int = 0o777) -> bool:
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(_TRIAL_BYTES))
    except OSError:
        return False
    return True


@functools.cache
def _warn_once(cause: str) -> None:
    _log.warning(
        "cannot keep the kernels (%s), so each start builds them; set NUMBA_CACHE_DIR to a folder",
        cause,
    )


@functools.cache
def digest_of(path: Path) -> str:
    """Of a module, and of all Feedline's modules that it imports, however indirectly."""
    found, pending = set(), [path]
    while pending:
        if (module := pending.pop()) not in found:
            found.add(module)
            pending += _imported_by(module)
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(found)))).hexdigest()


@functools.cache
def _imported_by(path: Path) -> list[Path]:
    modules = []
    for package, inner, names in _IMPORT.findall(path.read_text("utf-8")):
        place = _PACKAGES[package].joinpath(*inner.split("."))
        modules += [place, *(place / name for name in re.findall(r"\w+", names))]
    return [file for module in modules if (file := module.with_suffix(".py")).is_file()]
