"""Large kernels, each of which a process of its own compiles while this one goes on.

Numba compiles under the GIL and under a lock of its own, so threads cannot compile side by side.
It also optimizes a callee's code again in each caller. So these kernels call each other by address,
which lets each be compiled alone, and only if some batch needs it.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from numba import types
from numba.core import cgutils

from feedline.v1 import activity_pb2 as pb
from feedline_server.jit import kernel_cache
from feedline_server.jit.compiled import entry_point, intrinsic
from feedline_server.system.activity import Activity
from feedline_server.system.child_process import ChildProcess

# For signatures.
BYTES, WORDS, TABLE = types.uint8[::1], types.int64[::1], types.int64[:, ::1]


class Kernel:
    """A function with one signature. Calling it waits until it is compiled."""

    def __init__(self, signature: Any, function: Callable[..., Any]) -> None:
        self.signature = signature
        self.dispatcher: Any = entry_point(function)
        self._cache = kernel_cache.enable(self.dispatcher)
        self._starting, self._loading = threading.Lock(), threading.Lock()
        self._activity = Activity()
        self._built = threading.Event()
        # Of its code, once that is loaded.
        self.address = 0

    def __call__(self, *arguments: Any) -> Any:
        if not self.address:
            self.wait()
        return self.dispatcher(*arguments)

    def start(self) -> None:
        """Has it compiled in the background, unless that was done before."""
        with self._starting:
            if self in _started:
                return
            _started.append(self)
        if self._is_missing:
            threading.Thread(target=self._build, name="compiling", daemon=True).start()
        else:
            self._built.set()

    def is_ready(self) -> bool:
        """For a caller that has a slower way to the same result. It does not wait.

        It starts the compiling once no other kernel's is under way, as those may be waited for.
        """
        if not self.address:
            if all(each._built.is_set() for each in _started) or not self._is_missing:
                self.start()
            if self._built.is_set():
                self._load()
        return bool(self.address)

    def wait(self) -> None:
        self.start()
        if not self._built.is_set():
            with kernel_cache.COMPILING.awaiting(self._activity):
                self._built.wait()
        self._load()

    @cached_property
    def _is_missing(self) -> bool:
        """As it was at first sight. With no cache to pass it through, no child can compile it."""
        return self._cache is not None and not self._cache.has(self.signature.args)

    def _build(self) -> None:
        """The turn is taken here, so that a rank that only waits for another starts no process."""
        assert self._cache is not None
        try:
            with self._cache.turn(self._activity):
                if not self._cache.has(self.signature.args):
                    self._compile_in_child(str(self._cache.folder))
        finally:
            self._built.set()

    def _compile_in_child(self, folder: str) -> None:
        """If that fails in any way, `_load` finds nothing, and compiles the kernel itself."""
        function = self.dispatcher.py_func
        name, variables = (function.__module__, function.__name__), {"NUMBA_CACHE_DIR": folder}
        with contextlib.suppress(EOFError, OSError):
            child = ChildProcess("feedline_server.jit.compiler", name, os.environ | variables)
            with contextlib.closing(child):
                while True:
                    self._activity.mirror(pb.Activity.FromString(child.connection.recv_bytes()))

    def _load(self) -> None:
        with self._loading:
            if not self.address:
                kernel_cache.compile_once(self.dispatcher, self._cache, self.signature.args)
                result = self.dispatcher.overloads[self.signature.args]
                # A call by address trusts the stated types.
                assert result.signature == self.signature, result.signature
                self.dispatcher.disable_compile()
                self.address = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


_started: list[Kernel] = []


def kernel(signature: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Decorates a function at the top of its module."""
    return partial(Kernel, signature)


def wait_for(*kernels: Kernel) -> None:
    """They are compiled side by side."""
    missing = [each for each in kernels if not each.address]
    for each in missing:
        each.start()
    for each in missing:
        each.wait()


def wait_for_started() -> None:
    wait_for(*_started)


def caller_of(signature: Any) -> Callable[[int, tuple[Any, ...]], Any]:
    """For compiled code. It takes the address of a kernel of this signature, and the arguments."""
    result, arguments = signature.return_type, signature.args

    def emit(context: Any, builder: Any, _: Any, given: Any) -> Any:
        convention = context.call_conv
        kind = convention.get_function_type(result, arguments)
        function = builder.inttoptr(given[0], kind.as_pointer())
        values = cgutils.unpack_tuple(builder, given[1], len(arguments))
        status, value = convention.call_function(builder, function, result, arguments, values)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return value

    @intrinsic
    def call(_: Any, address: Any, values: Any) -> Any:
        return result(types.intp, types.Tuple(arguments)), emit

    return call
