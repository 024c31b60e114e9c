"""What lets compiled code work on a whole batch: arrays at addresses, a clock, and C functions.

An address keeps nothing alive. Each table of addresses therefore travels with its owners.
"""

from __future__ import annotations

import ctypes
import importlib.util
import time
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from feedline.fields import Array
from feedline_server.jit.compiled import compiled, inner, intrinsic, lean

_MONOTONIC = time.CLOCK_MONOTONIC
# What one `prefetch` asks for.
LINE_BYTES = 64


def library_of(module: str) -> ctypes.CDLL:
    """An extension module's C functions, and those of the libraries that it links."""
    spec = importlib.util.find_spec(module)
    return ctypes.CDLL(spec.origin if spec else None)


def c_function(
    library: ctypes.CDLL, names: Sequence[str], signature: Any, is_optional: bool = False
) -> Any:
    """For compiled code to call: the first of `names` that the library has, or None.

    An optional one that is absent can be named in compiled code, but must not be called.
    """
    absent = LIBC.abort if is_optional else None
    found = next((getattr(library, name) for name in names if hasattr(library, name)), absent)
    if found is None:
        return None
    # Cached code finds it by this name, wherever this process has loaded the library.
    symbol = f"feedline_{names[-1]}"
    binding.add_symbol(symbol, ctypes.cast(found, ctypes.c_void_p).value)
    return types.ExternalFunction(symbol, signature)


LIBC = ctypes.CDLL(None)
_clock_gettime = c_function(LIBC, ["clock_gettime"], types.intc(types.intc, types.uintp))


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.intp), emit


@inner
def bytes_at(address: int, count: int) -> Array:
    view: Array = numba.carray(_pointer(address), count, np.uint8)
    return view


@inner
def words_at(address: int, count: int) -> Array:
    view: Array = numba.carray(_pointer(address), count, np.int64)
    return view


@compiled
def copy_words(addresses: Array, out: Array) -> None:
    """Fills each row of `out` from its address."""
    for row in range(len(out)):
        for column, word in enumerate(words_at(addresses[row], out.shape[1])):
            out[row, column] = word


@compiled
def copy_runs(addresses: Array, sizes: Array, out: Array) -> None:
    """Lays the bytes at each address end to end."""
    at = 0
    for row in range(len(sizes)):
        if not 0 <= sizes[row] <= len(out) - at:
            raise IndexError
        copy(out, at, bytes_at(addresses[row], sizes[row]), 0, sizes[row])
        at += sizes[row]


# Asking for items this far ahead halves the wait for those of a large column.
_ITEMS_AHEAD = 96


@compiled
def copy_items(
    addresses: Array, counts: Array, files: Array, rows: Array, out: Array, size: int
) -> None:
    """Gathers items of `size` bytes. Each file has an address and a count of them."""
    if len(out) != size * len(rows) or len(files) != len(rows):
        raise IndexError
    for place in range(len(rows)):
        file, row = np.uintp(files[place]), rows[place]
        if file >= np.uintp(len(counts)) or not 0 <= row < counts[file]:
            raise IndexError("an index has fewer rows than its file has samples")
        ahead = min(place + _ITEMS_AHEAD, len(rows) - 1)
        if files[ahead] == files[place]:
            prefetch(out, addresses[file] + size * rows[ahead] - np.intp(out.ctypes.data))
        item = _pointer(addresses[file] + size * row)
        # A copy of a constant size needs no call, so many loads can wait on memory at once.
        if size == 4:
            _copy_from(out, 4 * place, item, 4)
        elif size == 8:
            _copy_from(out, 8 * place, item, 8)
        else:
            _copy_from(out, size * place, item, size)


@intrinsic
def _copy_from(_: Any, target: Any, at: Any, pointer: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to = builder.gep(
            context.make_array(target)(context, builder, arguments[0]).data, [arguments[1]]
        )
        cgutils.raw_memcpy(builder, to, arguments[2], arguments[3], 1)

    return types.void(target, types.intp, types.voidptr, types.intp), emit


@intrinsic
def copy(_: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    """Copies bytes, several times faster than a slice assignment. It obeys bounds checking."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def pointer(kind: Any, value: Any, index: Any) -> Any:
            array = context.make_array(kind)(context, builder, value)
            if context.enable_boundscheck:
                past_end = builder.add(array.nitems, index.type(1))
                for each in (index, builder.add(index, arguments[4])):
                    cgutils.do_boundscheck(context, builder, each, past_end)
            return builder.bitcast(builder.gep(array.data, [index]), cgutils.voidptr_t)

        to, of = pointer(target, *arguments[:2]), pointer(source, *arguments[2:4])
        cgutils.raw_memcpy(builder, to, of, arguments[4], 1)

    return types.void(target, types.intp, source, types.intp, types.intp), emit


@intrinsic
def prefetch(_: Any, data: Any, index: Any) -> Any:
    """Asks for a byte's cache line. It never faults, wherever that lies."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = context.make_array(data)(context, builder, arguments[0]).data
        pointer, number = builder.gep(first, [arguments[1]]), cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [pointer, number(0), number(3), number(1)])  # To read, to keep, data.

    return types.void(data, types.intp), emit


@lean
def seconds(spare: Array) -> float:
    """The monotonic clock. `spare` has room for two int64."""
    _clock_gettime(_MONOTONIC, spare.ctypes.data)
    return float(spare[0] + spare[1] * 1e-9)
