"""The parts of CuPy that Feedline calls. Each takes only the arguments that it models."""

import ctypes
import importlib
import math
import weakref

import cupy
import numpy as np
from cupy import cuda
from cupy_backends.cuda.api import runtime

from stand_in.machine import FREED, NEW, OUT_OF_MEMORY, Queue
from stand_in.signatures import like

machine = None
# By address, and by card for the default ones.
_streams, _default_streams = weakref.WeakValueDictionary(), {}


def install(fresh, assign):
    """`assign` is `setattr`, or a monkeypatch's."""
    global machine
    machine = fresh
    calls = [memcpyAsync, memsetAsync, hostRegister, hostUnregister]
    for module, names in {
        cupy: [RawModule, empty],
        cuda: [Device, Stream, Event, Memory, get_current_stream],
        # `cupy.cuda.runtime` is either of these, by what has been imported.
        runtime: calls,
        importlib.import_module("cupy.cuda.runtime"): calls,
    }.items():
        for each in names:
            assign(module, each.__name__, each)


def forget_streams():
    """With the work that nothing waited for, which may hold on to batches."""
    _default_streams.clear()


class Device:
    compute_capability = "90"

    @like(cuda.Device)
    def __init__(self, device=None):
        self.id = machine.card if device is None else device

    @like(cuda.Device.use)
    def use(self):
        machine.card = self.id

    def __enter__(self):
        vars(machine.thread).setdefault("cards", []).append(machine.card)
        self.use()

    def __exit__(self, *_):
        machine.card = machine.thread.cards.pop()


class Stream:
    @like(cuda.Stream)
    def __init__(self, non_blocking=False):
        assert non_blocking, "it would wait for the default stream"
        self.ptr, self.queue = id(self), Queue(machine)
        _streams[self.ptr] = self

    def __enter__(self):
        vars(machine.thread).setdefault("streams", []).append(self)

    def __exit__(self, *_):
        machine.thread.streams.pop()

    @like(cuda.Stream.record)
    def record(self):
        (event := Event()).record(self)
        return event

    @like(cuda.Stream.wait_event)
    def wait_event(self, event):
        queue, length = event.place
        self.queue.add(lambda: queue.run_until(length))

    @like(cuda.Stream.synchronize)
    def synchronize(self):
        self.queue.run_until(self.queue.length)


@like(cuda.get_current_stream)
def get_current_stream():
    if entered := getattr(machine.thread, "streams", None):
        return entered[-1]
    return _default_streams.setdefault(machine.card, Stream(non_blocking=True))


class Event:
    @like(cuda.Event)
    def __init__(self, block=False, disable_timing=False):
        self._card = machine.card

    @like(cuda.Event.record)
    def record(self, stream):
        machine.require(self._card == machine.card, "an event was recorded on another card")
        self.place = stream.queue, stream.queue.length

    @like(cuda.Event.synchronize)
    def synchronize(self):
        self.place[0].run_until(self.place[1])


class Memory:
    @like(cuda.Memory)
    def __init__(self, size):
        self.size, self.ptr = size, machine.allocate(size)
        weakref.finalize(self, machine.free, self.ptr).atexit = False


def _on_device(address, size, stream, step):
    """Queues a step, which needs that memory to be live both now and when it runs."""
    owner, memory = machine, machine.allocation_at(address, size)
    owner.require(memory is not None, "an address is not in the card's memory")

    def checked():
        is_live = owner.allocation_at(address, size) is memory
        if owner.require(is_live, "memory was freed before its work had run") and not owner.fault:
            step()

    stream.queue.add(checked)


@like(runtime.memcpyAsync)
def memcpyAsync(dst, src, size, kind, stream):
    ways = {runtime.memcpyHostToDevice: (src, dst), runtime.memcpyDeviceToHost: (dst, src)}
    host, device = ways[kind]
    pinning = machine.pinning_at(host)
    machine.require(machine.pinning_at(host + size - 1) == pinning, "a copy is only partly pinned")

    def copy():
        if machine.require(machine.pinning_at(host) == pinning, "memory was unpinned too early"):
            ctypes.memmove(dst, src, size)

    _on_device(device, size, _streams[stream], copy)


@like(runtime.memsetAsync)
def memsetAsync(ptr, value, size, stream):
    _on_device(ptr, size, _streams[stream], lambda: ctypes.memset(ptr, value, size))


@like(runtime.hostRegister)
def hostRegister(ptr, size, flags):
    if machine.refuses_to_pin:
        raise runtime.CUDARuntimeError(OUT_OF_MEMORY)
    machine.note(f"pinned {size}")
    is_free = not (machine.pinning_at(ptr) or machine.pinning_at(ptr + size - 1))
    machine.require(is_free, "memory was pinned twice, or unmapped while it was pinned")
    machine.pinned[ptr] = size


@like(runtime.hostUnregister)
def hostUnregister(ptr):
    machine.require(machine.pinned.pop(ptr, None), "memory was unpinned that was not pinned")


class RawModule:
    @like(cupy.RawModule)
    def __init__(self, code, *, options=()):
        assert "--fmad=false" in options
        self._library = machine.build(code)

    @like(cupy.RawModule.get_function)
    def get_function(self, name):
        assert hasattr(self._library, name)
        return RawKernel(self._library, name)


class RawKernel:
    def __init__(self, library, name):
        self._library, self._name = library, name

    @like(cupy.RawKernel.__call__)
    def __call__(self, grid, block, args):
        assert all(type(each) is tuple for each in (grid, block, args))
        assert 0 < grid[0] < 1 << 31 and 0 < grid[1] < 1 << 16 and 0 < math.prod(block) <= 1024
        # CuPy does not know a kernel's parameters. These each take eight bytes.
        assert [type(each) for each in args] == [np.int64, np.int64]
        memory, table = map(int, args)
        machine.launches.append(self._name)

        def run():
            machine.run_kernel(self._library, self._name, grid, memory, table)

        _on_device(memory + table, 8, get_current_stream(), run)


class ndarray:
    """As in CuPy's pool, its memory serves the stream's next array as soon as it is dropped."""

    def __init__(self, values, base=None):
        self._values, self._base = values, base
        self.shape, self.dtype = values.shape, values.dtype

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        return ndarray(self._values[index], self)

    def __setitem__(self, index, value):
        target = self._values[index]
        get_current_stream().queue.add(lambda: target.fill(value))

    def __add__(self, other):
        first, second = self._values, other._values
        total = empty(np.broadcast_shapes(self.shape, other.shape), np.result_type(first, second))
        target = total._values
        get_current_stream().queue.add(lambda: np.add(first, second, out=target))
        return total

    def reshape(self, shape):
        return ndarray(self._values.reshape(shape, copy=False), self)

    @like(cupy.ndarray.take)
    def take(self, indices, out):
        assert (out.shape, out.dtype) == (indices.shape, self.dtype)
        table, places, target = self._values, indices._values, out._values
        get_current_stream().queue.add(lambda: table.take(places, out=target, mode="wrap"))

    @like(cupy.ndarray.set)
    def set(self, arr, stream):
        assert type(arr) is np.ndarray and (arr.shape, arr.dtype) == (self.shape, self.dtype)
        target = self._values
        stream.queue.add(lambda: np.copyto(target, arr))

    @like(cupy.ndarray.copy)
    def copy(self):
        twin = empty(self.shape, self.dtype)
        target, source = twin._values, self._values
        get_current_stream().queue.add(lambda: np.copyto(target, source))
        return twin

    @like(cupy.ndarray.get)
    def get(self):
        get_current_stream().synchronize()
        return self._values.copy()


@like(cupy.empty)
def empty(shape, dtype):
    stream, size = get_current_stream(), math.prod(shape) * np.dtype(dtype).itemsize
    spares = vars(stream).setdefault("spares", {}).setdefault(size, [])
    memory = spares.pop() if spares else np.full(size, NEW, np.uint8)

    def free():
        stream.queue.add(lambda: memory.fill(FREED), on_any_card=True)
        spares.append(memory)

    weakref.finalize(array := ndarray(memory.view(dtype).reshape(shape)), free).atexit = False
    return array
