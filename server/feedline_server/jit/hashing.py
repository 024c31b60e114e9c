"""XXH3 of the bytes at addresses, by the xxhash package."""

from __future__ import annotations

import ctypes

import numpy as np
import xxhash
from numba import types

from feedline.fields import Array
from feedline_server.jit.native import c_function, library_of

# For compiled code, which cannot call the package. The form that dispatches uses the widest vectors
# that the processor has.
hash_64 = c_function(
    library_of("xxhash._xxhash"),
    ["XXH3_64bits_withSeed_dispatch", "XXH3_64bits_withSeed"],
    types.uint64(types.intp, types.intp, types.uint64),
)
_READ_ONLY = 0x100
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def keys_of(addresses: Array, sizes: Array, salts: Array) -> list[bytes]:
    """The 128-bit hash of the bytes at each address, which differs for each salt."""
    if not len(addresses):
        return []
    # One view spans them all, and only its slices are read. So no line runs for each sample.
    ends = addresses + sizes
    first = max(int(addresses.min()), 1)  # Only an empty sample has no address.
    memory = _view_of(first, max(int(ends.max()) - first, 0), _READ_ONLY)
    spans = map(slice, (addresses - first).tolist(), (ends - first).tolist())
    digests = b"".join(map(xxhash.xxh3_128_digest, map(memory.__getitem__, spans)))
    # Stored fingerprints depend on this layout: the low half first, in the processor's byte order.
    hashes = np.frombuffer(digests, ">u8").reshape(-1, 2)[:, ::-1].astype(np.uint64, order="C")
    hashes[:, 0] ^= salts.astype(np.uint64)
    keys: list[bytes] = hashes.view("V16").ravel().tolist()
    return keys
