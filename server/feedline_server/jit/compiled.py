"""The ways that functions are compiled: cached on disk, and run without the GIL."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba
import numba.extending
from numba import types
from numba.core import codegen, config

from feedline_server.jit import kernel_cache

_Function = TypeVar("_Function", bound=Callable[..., Any])
# No fast math: results must not depend on the processor.
_OPTIONS = {"nogil": True, "error_model": "numpy"}
_INNER = _OPTIONS | {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Numba leaves `int(x)` unsigned if x is, and takes a sum of signed and unsigned for a float.
signed = cast(Callable[[Any], int], numba.int64)
_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# The bytes of the vectors to write code for. Wider ones than the processor's would not fit in its
# registers. No result depends on it.
VECTOR_BYTES = 64 if "+avx512bw" in _FEATURES else 32

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.extending.intrinsic


def compiled(function: _Function) -> _Function:
    """For a function that Python calls. Its first call compiles it, so it should be small."""
    made: Any = entry_point(function)
    made.compile = partial(kernel_cache.compile_once, made, kernel_cache.enable(made))
    return cast(_Function, made)


def entry_point(function: _Function) -> _Function:
    """Callable from Python, and not yet cached."""
    return _jitted(function, no_cfunc_wrapper=True, **_OPTIONS)


def lean(function: _Function) -> _Function:
    """For one that only compiled code calls, and that makes no arrays, so counts no references."""
    return _jitted(function, **_INNER)


def inlined(function: _Function) -> _Function:
    """As `lean`, for one in an inner loop."""
    return _jitted(function, forceinline=True, **_INNER)


def inner(function: _Function) -> _Function:
    """For one that only compiled code calls, and that makes or returns arrays."""
    return _jitted(function, **_INNER | {"_nrt": True})


def spliced(function: _Function) -> _Function:
    """As `inner`, for a large one with one caller. It is compiled only as a part of that."""
    return _jitted(function, inline="always", **_INNER | {"_nrt": True})


def _jitted(function: _Function, **options: object) -> _Function:
    made = numba.njit(**options)(function)
    # Numba would compile it again for each constant that a caller passes.
    compile_for = made.compile
    made.compile = lambda arguments: compile_for(tuple(map(types.unliteral, arguments)))
    return cast(_Function, made)
