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

from numba.core import caching, config, event

import feedline
from feedline_server.system.activity import Activity, once_on_host

_log = logging.getLogger(__name__)
_SERVER = Path(__file__).parents[1]
_PACKAGES = {"feedline_server": _SERVER, "feedline": Path(feedline.__file__).parent}
_IMPORT = re.compile(r"^from (feedline(?:_server)?)\b([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_TRIAL_BYTES = 1 << 16
_WAITING = "waiting for the kernels, which another process on this host is building"


class _Turn(event.Listener):  # type: ignore[misc]
    """This process's turn to compile, which begins when it first finds a kernel missing."""

    def __init__(self) -> None:
        self.activity = Activity()
        self.functions = 0
        # While it is over 0, a turn lasts beyond the kernel that began it.
        self.holders = 0
        self._held: contextlib.ExitStack | None = None

    def begin(self, folder: Path) -> bool:
        """Whether it is new, and so another process may have compiled the kernel meanwhile."""
        if self._held is not None:
            return False
        self._held = stack = contextlib.ExitStack()
        stack.enter_context(once_on_host(folder / "compiling.lock", self.activity, _WAITING))
        what = "compiling the kernels, once for this installation"
        stack.enter_context(self.activity.stage(what, self.functions, "functions"))
        stack.enter_context(event.install_listener("numba:compile", self))
        self.activity.watch_this_thread()
        return True

    def end(self, at_once: bool = False) -> None:
        if self._held is not None and (at_once or not self.holders):
            self._held.close()
            self._held = None

    def on_start(self, _: Any) -> None:
        pass

    def on_end(self, ended: Any) -> None:
        is_ours = ended.data["dispatcher"].py_func.__module__.startswith(_SERVER.name)
        self.activity.advance(is_ours, "functions")


TURN = _Turn()


@contextlib.contextmanager
def compiling_together() -> Iterator[None]:
    """If any kernel in the block is missing, one process compiles them all, and the others wait."""
    TURN.holders += 1
    try:
        yield
    finally:
        TURN.holders -= 1
        TURN.end()


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """Numba calls these under its compiler's lock."""

    folder: Path

    def load_overload(self, signature: Any, target: Any) -> Any:
        found = super().load_overload(signature, target)
        if found is None and TURN.begin(self.folder):
            found = super().load_overload(signature, target)
            if found is not None:  # The other process has finished, so nobody need wait for this.
                TURN.end(at_once=True)
        return found

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except OSError as error:
            _warn_once(f"{self.folder}: {error.strerror}")
        TURN.end()


def enable(dispatcher: Any) -> None:
    """Keeps a compiled function on disk, if there is anywhere to write."""
    if (folder := _folder()) is None:
        return
    configured, config.CACHE_DIR = config.CACHE_DIR, str(folder)
    try:
        dispatcher._cache = cache = _Cache(dispatcher.py_func)
    finally:
        config.CACHE_DIR = configured
    cache.folder = folder
    # Numba looks at the function's own file alone, and would miss a change to what that imports.
    cache._cache_file._source_stamp = digest_of(Path(dispatcher.py_func.__code__.co_filename))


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
