"""The ways that functions are compiled: cached on disk, and run without the GIL."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending

_Function = TypeVar("_Function", bound=Callable[..., Any])
# No fast math: results must not depend on the processor.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
_INNER = _OPTIONS | {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_IMPORT = re.compile(r"^from feedline_server([\w.]*) import (.*)", re.MULTILINE)
# Numba leaves `int(x)` unsigned if x is, and takes a sum of signed and unsigned for a float.
signed = cast(Callable[[Any], int], numba.int64)

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.extending.intrinsic


def compiled(function: _Function) -> _Function:
    """For a function that Python calls."""
    made = numba.njit(cache=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    # Numba looks at the function's own file alone, and would miss a change to one that it calls.
    made._cache._cache_file._source_stamp = _digest(Path(function.__code__.co_filename))
    return cast(_Function, made)


def lean(function: _Function) -> _Function:
    """For one that only compiled code calls, and that makes no arrays, so counts no references."""
    return cast(_Function, numba.njit(**_INNER)(function))


def inlined(function: _Function) -> _Function:
    """As `lean`, for one in an inner loop."""
    return cast(_Function, numba.njit(forceinline=True, **_INNER)(function))


def inner(function: _Function) -> _Function:
    """For one that only compiled code calls, and that makes or returns arrays."""
    return cast(_Function, numba.njit(**_INNER | {"_nrt": True})(function))


@functools.cache
def _digest(path: Path) -> str:
    """Of a module, and of all the server's modules that it imports, however indirectly."""
    found, pending = set(), [path]
    while pending:
        if (module := pending.pop()) not in found:
            found.add(module)
            pending += _imported_by(module)
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(found)))).hexdigest()


@functools.cache
def _imported_by(path: Path) -> list[Path]:
    modules = []
    for package, names in _IMPORT.findall(path.read_text("utf-8")):
        place = Path(__file__).parent.joinpath(*package.split("."))
        modules += [place, *(place / name for name in re.findall(r"\w+", names))]
    return [file for module in modules if (file := module.with_suffix(".py")).is_file()]
