"""The ways that functions are compiled: cached on disk, and run without the GIL."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numba.extending

from feedline_server.jit import kernel_cache

_Function = TypeVar("_Function", bound=Callable[..., Any])
# No fast math: results must not depend on the processor.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
_INNER = _OPTIONS | {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Numba leaves `int(x)` unsigned if x is, and takes a sum of signed and unsigned for a float.
signed = cast(Callable[[Any], int], numba.int64)

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.extending.intrinsic


def compiled(function: _Function) -> _Function:
    """For a function that Python calls."""
    made = _jitted(function, no_cfunc_wrapper=True, **_OPTIONS)
    kernel_cache.enable(made)
    return made


def lean(function: _Function) -> _Function:
    """For one that only compiled code calls, and that makes no arrays, so counts no references."""
    return _jitted(function, **_INNER)


def inlined(function: _Function) -> _Function:
    """As `lean`, for one in an inner loop."""
    return _jitted(function, forceinline=True, **_INNER)


def inner(function: _Function) -> _Function:
    """For one that only compiled code calls, and that makes or returns arrays."""
    return _jitted(function, **_INNER | {"_nrt": True})


def _jitted(function: _Function, **options: object) -> _Function:
    kernel_cache.TURN.functions += 1
    return cast(_Function, numba.njit(**options)(function))
