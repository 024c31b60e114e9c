"""The ways that functions are compiled: cached on disk, and run without the GIL."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numba.extending

_Function = TypeVar("_Function", bound=Callable[..., Any])
# No fast math: results must not depend on the processor.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
_INNER = _OPTIONS | {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Numba leaves `int(x)` unsigned if x is, and takes a sum of signed and unsigned for a float.
signed = cast(Callable[[Any], int], numba.int64)

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.extending.intrinsic


def compiled(function: _Function) -> _Function:
    """For a function that Python calls."""
    made = numba.njit(cache=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    # Numba looks at the function's own file alone, and would miss a change to one that it calls.
    made._cache._cache_file._source_stamp = _digest(Path(function.__code__.co_filename).parent)
    return cast(_Function, made)


def lean(function: _Function) -> _Function:
    """For one that only compiled code calls, and that makes no arrays, so counts no references."""
    return cast(_Function, numba.njit(**_INNER)(function))


def inlined(function: _Function) -> _Function:
    """As `lean`, for one in an inner loop."""
    return cast(_Function, numba.njit(forceinline=True, **_INNER)(function))


@functools.cache
def _digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.glob("*.py"))))).hexdigest()
