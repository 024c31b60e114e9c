"""The calls to CuPy. Addresses on the card are plain numbers."""

from __future__ import annotations

import contextlib
import logging
import mmap
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from feedline.fields import Array
from feedline_server.kernels.backend import Transient
from feedline_server.kernels.cuda import source, watchdog
from feedline_server.kernels.cuda.program import BLOCK, Launch

_log = logging.getLogger(__name__)
_OUT_OF_MEMORY = 2  # In both of CUDA's lists of errors.
_SMALLEST_PINNED = 1 << 20


class DeviceFailedError(Exception):
    """The device can no longer be trusted, and only a new process can use it again."""


class Device:
    """What a card's queues share."""

    def __init__(self, number: int) -> None:
        self.name = f"cuda:{number}"
        self._card = cupy.cuda.Device(number)
        self._pinning = threading.Lock()
        self._seen: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._has_warned = False
        with self.calls(watchdog.OPENING_SECONDS):
            self._module = cupy.RawModule(code=source.kernel_source(), options=source.OPTIONS)
            self.kernels = {name: self._module.get_function(name) for name in source.KERNELS}

    @contextlib.contextmanager
    def calls(self, seconds: int = 0) -> Iterator[None]:
        """Around calls to CuPy, on any thread. If they hang, the process ends."""
        try:
            with watchdog.WATCHDOG.within(self.name, seconds or watchdog.CALL_SECONDS):
                # For good. Going back to a thread's first card would make a context on card 0.
                self._card.use()
                yield
        except RuntimeError as error:
            if getattr(error, "status", None) == _OUT_OF_MEMORY:
                raise MemoryError from None
            raise DeviceFailedError(str(error)) from error

    def pin(self, array: Array) -> None:
        """Page-locks the mapping that `array` is part of, once, for as long as that lives."""
        root = array.base
        if not isinstance(root, np.ndarray) or root.flags.owndata or root.nbytes < _SMALLEST_PINNED:
            return
        # Pinning takes longer than the one copy that it would speed up.
        if isinstance(getattr(root.base, "obj", root.base), Transient):
            return
        address = root.ctypes.data
        with self._pinning:
            if address in self._seen or address % mmap.PAGESIZE:
                return
            self._seen[address] = root
            try:
                runtime.hostRegister(address, root.nbytes, 0)
            except runtime.CUDARuntimeError as error:
                self._warn_of_pinning(error)
            else:
                # An array's weak references are cleared before its memory is let go.
                weakref.finalize(root, self._unpin, address).atexit = False

    def _warn_of_pinning(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s cannot pin host memory (%s), so its copies are slower; check `ulimit -l`",
                *(self.name, error),
            )

    def _unpin(self, address: int) -> None:
        with self.calls():
            runtime.hostUnregister(address)


class CudaQueue:
    """A stream with memory of its own, for one thread at a time. Its work happens in order."""

    def __init__(self, device: Device, capacity: int) -> None:
        self.capacity = capacity
        self._device = device
        self._memory: Any = None
        self._staging = np.empty(0, np.uint8)
        with device.calls():
            self._stream = cupy.cuda.Stream(non_blocking=True)
            # A blocking event lets the thread sleep, where a stream's own wait would spin.
            self._done = cupy.cuda.Event(block=True, disable_timing=True)

    def reserve(self, sent: int, scratch: int) -> tuple[Array, int]:
        """A staging buffer of `sent` bytes, and their address on the card, after the scratch.

        Both hold until the next call. It raises MemoryError if the card is full.
        """
        with self._device.calls():
            if self._memory is None or self._memory.size < scratch + sent:
                self._memory = None  # First, so that the two never count together.
                self._memory = cupy.cuda.Memory(self._with_slack(scratch + sent))
        if len(self._staging) < sent:
            mapping = mmap.mmap(-1, self._with_slack(sent), mmap.MAP_PRIVATE)
            self._staging = np.frombuffer(mapping, np.uint8)
        return self._staging[:sent], self._memory.ptr + scratch

    @contextlib.contextmanager
    def until_done(self) -> Iterator[None]:
        """Around the next four calls. However it is left, their work has ended by then."""
        with self._device.calls(), self._stream:
            try:
                yield
            finally:
                self._wait()

    def upload(self, address: int, array: Array) -> None:
        self._device.pin(array)
        self._copy(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def clear(self, address: int, size: int) -> None:
        runtime.memsetAsync(address, 0, size, self._stream.ptr)

    def launch(self, launch: Launch, memory: int) -> None:
        arguments = np.int64(memory), np.int64(launch.table)
        self._device.kernels[launch.kernel](launch.grid, (BLOCK,), arguments)

    def download(self, array: Array, address: int) -> None:
        self._device.pin(array)
        self._copy(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)

    def _wait(self) -> None:
        self._done.record(self._stream)
        self._done.synchronize()

    def _copy(self, target: int, source: int, size: int, kind: int) -> None:
        if size:
            runtime.memcpyAsync(target, source, size, kind, self._stream.ptr)

    def _with_slack(self, size: int) -> int:
        """Batches vary, and each change of memory stalls the whole card."""
        return min(size + size // 4, self.capacity)
