"""A lane with no GPU: host memory, nvImageCodec's CPU mode, and the kernel through the shim.

Like a stream, it only queues its work, so a buffer that is let go too early is caught.
"""

import ctypes
import subprocess
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from feedline_server.backends import codec
from feedline_server.backends.cuda.backend import CudaBackend
from feedline_server.backends.cuda.launch import KERNELS, kernel_source


def build_shim(folder, *flags):
    (folder / "kernel.cu").write_text(kernel_source())
    shim, library = Path(__file__).parent / "cuda" / "shim.cpp", folder / "shim.so"
    options = ["-O2", "-Wall", "-Werror", "-shared", "-fPIC", *flags]
    subprocess.run(["g++", *options, f"-I{folder}", shim, "-o", library], check=True)
    return str(library)


class Memory:
    def __init__(self, size):
        self.array = np.full(size, 0xCD, np.uint8)
        self.ptr = self.array.ctypes.data


class Card:
    """What the lanes share, and what a test can set and count."""

    def __init__(self, library, capacity=1 << 40):
        self.kernel = ctypes.CDLL(library).launch
        self.kernel.argtypes = [ctypes.c_longlong, ctypes.c_longlong, ctypes.c_void_p]
        self.capacity, self.in_use, self.launches = capacity, weakref.WeakSet(), 0
        self.decodes = lambda target: True

    def lane(self):
        return HostLane(self)

    def backend(self, memory_limit=1 << 40):
        return CudaBackend("cuda:0", self.lane, memory_limit)


class HostLane:
    def __init__(self, card):
        self._card, self._decoder = card, codec.cpu_decoder()
        self._queue, self._touched = [], []

    def allocate(self, size):
        if size + sum(each.array.size for each in self._card.in_use) > self._card.capacity:
            raise MemoryError
        self._card.in_use.add(memory := Memory(size))
        self._touched.append(weakref.ref(memory))
        return memory

    def decode(self, streams, targets):
        chosen = [n for n, target in enumerate(targets) if self._card.decodes(target)]
        rooms = (SimpleNamespace(__array_interface__=targets[n].interface) for n in chosen)
        decoded = codec.decode_into(self._decoder, [streams[n] for n in chosen], rooms)
        return [n in chosen and decoded[chosen.index(n)] for n in range(len(targets))]

    def upload(self, address, array):
        assert array.flags.c_contiguous
        self._touched.append(weakref.ref(array))
        self._queue.append(partial(ctypes.memmove, address, array.ctypes.data, array.nbytes))

    def launch(self, kernel, blocks, *arguments):
        assert 0 < blocks < 1 << 31
        self._card.launches += 1
        self._queue.append(
            partial(
                self._card.kernel,
                KERNELS.index(kernel),
                blocks,
                (ctypes.c_longlong * 7)(*map(int, arguments)),
            )
        )

    def download(self, array, address):
        self._queue.append(partial(ctypes.memmove, array.ctypes.data, address, array.nbytes))

    def wait(self):
        queue, touched, self._queue, self._touched = self._queue, self._touched, [], []
        assert not queue or all(each() is not None for each in touched), "a buffer was let go"
        for step in queue:
            step()
