"""Finds the tokens in a file, and where its documents end."""

from __future__ import annotations

import io
import struct
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array, offsets_of
from feedline_server.codecs.libraries import NPY_MAGIC
from feedline_server.storage.storage import Storage

HEADER_BYTES = 4096
_MEGATRON_MAGIC, _MEGATRON_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# By the magic number and the version of llm.c's files, which begin with 256 int32.
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip", ".npz")
_SCANNED_AT_ONCE = 16 << 20


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    # The first token's byte.
    start: int
    tokens: int
    # Of each row of a 2-D array, or 0.
    row_tokens: int = 0
    # Whether the file or the user says what its type is.
    is_stated: bool = True


def layout_of(path: str, head: bytes, size: int, given: str) -> Layout:
    """`head` is the file's first bytes. `given` is the user's type, for a file that states none."""
    dtype = np.dtype(given or "uint16")
    if path.lower().endswith(_COMPRESSED):
        raise DataError(f"{path} is compressed, and tokens are read in place; unpack it first")
    if head.startswith(_MEGATRON_MAGIC):
        raise DataError(f"{path} is Megatron's .idx; name its .bin, and keep this beside that")
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12))
    if head.startswith(NPY_MAGIC):
        layout = _npy_layout(path, head)
    elif path.lower().endswith(".npy") and not given:
        raise DataError(
            f"{path} has no .npy header. If it holds bare tokens, as Dolma's files do, pass the "
            'dtype= that it was written with, such as "uint16" or "uint32"'
        )
    elif (magic, version) in _LLM_C_TYPES:
        layout = Layout(np.dtype(_LLM_C_TYPES[magic, version]), 1024, count)
    elif size % dtype.itemsize:
        raise DataError(
            f"{path} has {size} bytes, which is no whole number of {dtype.name}. Pass the dtype= "
            "that it was written with, or copy it again if it was cut short"
        )
    else:
        return Layout(dtype, 0, size // dtype.itemsize, is_stated=bool(given))
    if (stated := layout.start + layout.tokens * layout.dtype.itemsize) != size:
        raise DataError(f"{path} has {size} bytes, and its header says {stated}; copy it again")
    return layout


def _npy_layout(path: str, head: bytes) -> Layout:
    formats = np.lib.format
    try:
        is_first = formats.read_magic(stream := io.BytesIO(head)) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
    except Exception as error:  # NumPy's parser raises many kinds.
        raise DataError(f"{path} has no sound .npy header ({error}); copy it again") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_fortran:
        raise DataError(
            f"{path} holds {dtype} of shape {shape}. Tokens are whole numbers, in one list or in "
            "rows in C order"
        )
    return Layout(dtype, stream.tell(), shape[0] * (*shape, 1)[1], (*shape, 0)[1])


def megatron_documents(storage: Storage, idx: str, path: str, size: int) -> tuple[Layout, Array]:
    """Also gives each document's first token, and then the end of the last."""
    with storage.stream(idx) as file:
        data = file.read()
    magic, version, code, count, documents = _MEGATRON_HEADER.unpack(data[:34].ljust(34))
    if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_TYPES:
        raise DataError(
            f"{idx} is not Megatron's index of whole numbers, in version 1. To read {path} "
            "without it, move it away"
        )
    at, dtype = _MEGATRON_HEADER.size, np.dtype(_MEGATRON_TYPES[code])
    if len(data) < at + 12 * count + 8 * documents:
        raise DataError(f"{idx} is cut short; copy it again")
    lengths, pointers = (
        np.frombuffer(data, "<i4", count, at),
        np.frombuffer(data, "<i8", count, at + 4 * count),
    )
    firsts, offsets = np.frombuffer(data, "<i8", documents, at + 12 * count), offsets_of(lengths)
    if offsets[-1] * dtype.itemsize != size:
        raise DataError(
            f"{idx} is for {offsets[-1] * dtype.itemsize} bytes of {dtype.name}, and {path} has "
            f"{size}. It is the index of another file, or one was cut short; copy both again"
        )
    is_in_order = firsts[:1].tolist() == [0] and (np.diff(firsts, append=count) >= 0).all()
    if not is_in_order or (lengths < 0).any() or (pointers != offsets[:-1] * dtype.itemsize).any():
        raise DataError(f"{idx} is damaged: its sequences do not follow each other; copy it again")
    # A sequence that was put in no document is one by itself.
    return Layout(dtype, 0, int(offsets[-1])), np.append(offsets[firsts], offsets[firsts[-1] + 1 :])


def documents_by_eos(storage: Storage, path: str, layout: Layout, eos: int) -> Array:
    """As those of `megatron_documents`. It reads the whole file."""
    ends, done = [np.zeros(1, np.int64)], 0
    with storage.stream(path) as file:
        file.seek(layout.start)
        while data := file.read(_SCANNED_AT_ONCE):
            tokens = np.frombuffer(data, layout.dtype, len(data) // layout.dtype.itemsize)
            ends.append(np.flatnonzero(tokens == eos) + (done + 1))
            done += len(tokens)
    offsets = np.concatenate(ends)
    return offsets if offsets[-1] == layout.tokens else np.append(offsets, layout.tokens)
