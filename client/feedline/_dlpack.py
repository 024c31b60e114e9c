"""Lends NumPy arrays to MXNet, whose threads let go of them without the GIL.

NumPy 1.23's own DLPack deleter then crashes, and one that takes the GIL can hang a fork, which
waits for those threads while holding it. So the deleter only leaves a mark, and `collect` later
calls NumPy's.
"""

from __future__ import annotations

import collections
import ctypes
from typing import Any

from feedline.fields import Array


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("description", ctypes.c_uint64 * 5),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
# C's time() writes one word at its argument, here over `data`. No compiler is needed for that.
_MARK = ctypes.cast(ctypes.CDLL(None).time, ctypes.c_void_p).value
# Each tensor, with its data's address and NumPy's deleter.
_lent: collections.deque[tuple[_ManagedTensor, int, int]] = collections.deque()
# A trainer that keeps every batch must not pay for them all at each step.
_CHECKED_PER_LOAN = 4


def lend(array: Array) -> Any:
    """A DLPack capsule. The array lives until the borrower has let go and `collect` has run."""
    collect(_CHECKED_PER_LOAN)
    capsule = array.__dlpack__()
    tensor = _ManagedTensor.from_address(_pointer_of(capsule, b"dltensor"))
    _lent.append((tensor, tensor.data, tensor.deleter))
    tensor.deleter = _MARK
    return capsule


def collect(most: int = 1 << 62) -> None:
    for _ in range(min(most, len(_lent))):
        try:
            tensor, data, deleter = loan = _lent.popleft()
        except IndexError:  # Another thread was collecting too.
            return
        if tensor.data == data:
            _lent.append(loan)
        else:
            _Deleter(deleter)(ctypes.addressof(tensor))
