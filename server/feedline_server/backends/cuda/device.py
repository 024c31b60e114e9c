"""The calls to CuPy, and to nvImageCodec on a GPU. Tests with no GPU cannot run this file."""

from __future__ import annotations

import contextlib
import mmap
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from feedline.fields import Array
from feedline_server.backends import codec
from feedline_server.backends.cuda import cubins, launch
from feedline_server.backends.cuda.lane import DeviceFailedError, Memory, Target

_OUT_OF_MEMORY = 2  # In both of CUDA's lists of errors.
_SMALLEST_PINNED = 1 << 20


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    # CuPy's errors and nvImageCodec's are RuntimeErrors. The pool's own is a MemoryError.
    try:
        yield
    except RuntimeError as error:
        if getattr(error, "status", None) == _OUT_OF_MEMORY:
            raise MemoryError from None
        raise DeviceFailedError(str(error)) from error


class Device:
    """What a card's lanes share."""

    def __init__(self, number: int, memory_limit: int, decode_threads: int) -> None:
        self.number = number
        self.decode_threads = decode_threads
        self._pinning = threading.Lock()
        self._seen: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        with _translated(), cupy.cuda.Device(number):
            self.pool = cupy.cuda.MemoryPool()
            self.pool.set_limit(size=memory_limit)  # For the current device.
            cubin = cubins.path_for(cupy.cuda.Device(number).compute_capability)
            if cubin is not None and cubin.exists():
                self._module = cupy.RawModule(path=str(cubin))
            else:
                self._module = cupy.RawModule(code=launch.kernel_source(), options=cubins.OPTIONS)
            self.kernels = {name: self._module.get_function(name) for name in launch.KERNELS}

    def pin(self, array: Array) -> None:
        """Page-locks the outgoing buffer that `array` is part of, once, for as long as it lives."""
        root = array.base
        if not isinstance(root, np.ndarray) or root.nbytes < _SMALLEST_PINNED:
            return
        address = root.ctypes.data
        with self._pinning:
            if address in self._seen or address % mmap.PAGESIZE:
                return
            self._seen[address] = root
            # If the system refuses, the copy is slower but still right.
            with contextlib.suppress(runtime.CUDARuntimeError):
                runtime.hostRegister(address, root.nbytes, 0)
                # An array's weak references are cleared before its memory is let go.
                weakref.finalize(root, self._unpin, address).atexit = False

    def _unpin(self, address: int) -> None:
        with cupy.cuda.Device(self.number):  # On any thread, which must not wake card 0.
            runtime.hostUnregister(address)


class DeviceLane:
    def __init__(self, device: Device) -> None:
        library = codec.library()
        kinds = library.BackendKind
        self._device = device
        with _translated():
            # Both are current for this thread alone, from now on.
            cupy.cuda.Device(device.number).use()
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._stream.use()
            self._done = cupy.cuda.Event(block=True, disable_timing=True)
            # In order of preference, each with all the load that it can take. Sharing the load
            # would let a sample's pixels depend on its place in the batch.
            backends = [
                library.Backend(kind, 1.0, library.LoadHintPolicy.FIXED)
                for kind in (kinds.HW_GPU_ONLY, kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU)
            ]
            self._decoder = library.Decoder(
                device.number, device.decode_threads, backends, codec.OPTIONS
            )

    def allocate(self, size: int) -> Memory:
        with _translated():
            memory: Memory = self._device.pool.malloc(size)
            return memory

    def decode(self, streams: Sequence[Any], targets: Sequence[Target]) -> list[bool]:
        with _translated():
            return codec.decode_into(
                self._decoder, streams, map(self._room, targets), self._stream.ptr
            )

    def upload(self, address: int, array: Array) -> None:
        self._copy(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def launch(self, kernel: str, blocks: int, *arguments: int) -> None:
        with _translated():
            # Each parameter is a pointer or a long long, and so takes eight bytes.
            self._device.kernels[kernel](
                (blocks,), (launch.BLOCK,), tuple(map(np.int64, arguments))
            )

    def download(self, array: Array, address: int) -> None:
        self._device.pin(array)
        self._copy(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)

    def wait(self) -> None:
        with _translated():
            # A blocking event lets the thread sleep, where a stream's own wait would spin.
            self._done.record(self._stream)
            self._done.synchronize()

    def _copy(self, target: int, source: int, size: int, kind: int) -> None:
        with _translated():
            runtime.memcpyAsync(target, source, size, kind, self._stream.ptr)

    def _room(self, target: Target) -> Any:
        # The decoder orders its own streams after this one, and this one after them.
        interface = {**target.interface, "stream": self._stream.ptr}
        return SimpleNamespace(__cuda_array_interface__=interface)
