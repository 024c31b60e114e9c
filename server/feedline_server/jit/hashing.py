"""XXH3 for whole batches, by the C functions inside the xxhash package."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from feedline.fields import Array
from feedline_server.jit.compiled import compiled, intrinsic
from feedline_server.jit.native import c_function, library_of

_XXHASH, _WORD = library_of("xxhash._xxhash"), types.uint64
# The forms that dispatch use the widest vectors that the processor has.
hash_64 = c_function(
    _XXHASH,
    ["XXH3_64bits_withSeed_dispatch", "XXH3_64bits_withSeed"],
    _WORD(types.intp, types.intp, _WORD),
)
_HASH_128 = c_function(_XXHASH, ["XXH3_128bits_dispatch", "XXH3_128bits"], types.void()).symbol


@intrinsic
def _hash_128(_: Any, address: Any, size: Any) -> Any:
    """Numba itself cannot call a C function that returns a structure."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        kind = ir.FunctionType(ir.LiteralStructType([word, word]), [word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, _HASH_128)
        halves = cgutils.unpack_tuple(builder, builder.call(function, arguments), 2)
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(_WORD, 2)(types.intp, types.intp), emit


def keys_of(addresses: Array, sizes: Array, salts: Array) -> list[bytes]:
    """The 128-bit hash of the bytes at each address, which differs for each salt."""
    hashes = np.empty((len(addresses), 2), np.uint64)
    _hash_each(np.column_stack([addresses, sizes]), hashes)
    hashes[:, 0] ^= salts.astype(np.uint64)
    keys: list[bytes] = hashes.view("V16").ravel().tolist()
    return keys


@compiled
def _hash_each(spans: Array, hashes: Array) -> None:
    for row in range(len(spans)):
        hashes[row, 0], hashes[row, 1] = _hash_128(spans[row, 0], spans[row, 1])
