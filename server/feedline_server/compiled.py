"""The one way that functions are compiled: cached on disk, and run without the GIL."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(function: _Function) -> _Function:
    # No fast math: results must not depend on the processor.
    return cast(_Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))
