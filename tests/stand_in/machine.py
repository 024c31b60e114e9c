"""The state of some cards: their memory, their queues of work, and their kernels on the CPU."""

import collections
import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

NEW, FREED = 0xCD, 0xDD
OUT_OF_MEMORY, ILLEGAL_ADDRESS = 2, 700
PROBED_IMAGES = 3
_QUARANTINED = 16


class Machine:
    def __init__(self):
        self.cards = 2
        self.capacity = 1 << 40
        self.compiler_flags = []
        self.refuses_to_pin = False
        self.thread = threading.local()
        # The cards that have a context, and the name of each kernel that was launched.
        self.contexts, self.launches = set(), collections.deque(maxlen=1000)
        # By address: the bytes of each live allocation, and the size of each pinned range.
        self.allocations, self.pinned = {}, {}
        # The first rule that was broken. As on a card, every wait fails from then on.
        self.fault = None
        self._quarantine = collections.deque(maxlen=_QUARANTINED)

    @property
    def card(self):
        return getattr(self.thread, "card", 0)

    @card.setter
    def card(self, number):
        if not 0 <= number < self.cards:
            raise CUDARuntimeError(101)
        # From CUDA 12 on, even choosing a card makes its context.
        if number not in self.contexts:
            self.note(f"context {number}")
        self.contexts.add(number)
        self.thread.card = number

    @property
    def bytes_in_use(self):
        return sum(map(len, list(self.allocations.values())))

    def note(self, event):
        """For a test that watches another process."""
        if log := os.environ.get("STAND_IN_LOG"):
            with open(log, "a") as file:
                print(event, file=file)

    def require(self, holds, rule):
        if not holds:
            self.fault = self.fault or rule
        return holds

    def check(self):
        if self.fault:
            error = CUDARuntimeError(ILLEGAL_ADDRESS)
            error.args = (f"{error}: {self.fault}",)
            raise error

    def allocate(self, size):
        self.contexts.add(self.card)
        if self.bytes_in_use + size > self.capacity:
            raise CUDARuntimeError(OUT_OF_MEMORY)
        memory = np.full(size, NEW, np.uint8)
        self.allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    def free(self, address):
        memory = self.allocations.pop(address)
        memory.fill(FREED)
        self._quarantine.append(memory)  # So that its address is not soon another's.

    def allocation_at(self, address, size):
        """The live one that holds all of a range, or None."""
        live = self.allocations.copy().items()
        return next((own for at, own in live if at <= address <= at + len(own) - size), None)

    def pinning_at(self, address):
        return next((at for at, size in self.pinned.copy().items() if 0 <= address - at < size), 0)

    def run_kernel(self, library, name, grid, memory, table):
        """Where a test can make kernels fail, or watch them."""
        if (trigger := os.environ.get("STAND_IN_FAILS_IF")) and os.path.exists(trigger):
            os.remove(trigger)
            self.require(False, "a planted fault")
        if grid[1] > PROBED_IMAGES:  # Faults that the probe does not reach.
            self.require(os.environ.get("STAND_IN_BATCHES") != "fail", "a planted fault")
            if os.environ.get("STAND_IN_BATCHES") == "hang":
                threading.Event().wait()
        address, word = ctypes.c_void_p(memory), ctypes.c_longlong(table)
        library.launch(getattr(library, name), *grid, address, word)

    def build(self, source):
        """The kernels as a library for the CPU, which processes share."""
        shim = Path(__file__).with_name("shim.cpp")
        flags = ["-O2", "-Wall", "-Werror", "-Wno-unknown-pragmas", "-ffp-contract=off"]
        flags += ["-fno-strict-aliasing", *self.compiler_flags]
        name = hashlib.sha256(repr([source, flags, shim.read_text()]).encode()).hexdigest()[:16]
        library = Path(__file__).with_name("__pycache__") / f"shim-{name}.so"
        if not library.exists():
            library.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                Path(folder, "kernels.cu").write_text(source)
                command = ["g++", *flags, "-shared", "-fPIC", f"-I{folder}", shim]
                subprocess.run([*command, "-o", f"{folder}/built"], check=True)
                shutil.move(f"{folder}/built", library)
        return ctypes.CDLL(library)


class Queue:
    """A stream's work. None of it happens until something waits for it."""

    def __init__(self, machine):
        self._machine, self._card = machine, machine.card
        self._steps, self._done = collections.deque(), 0
        self._running = threading.RLock()
        self.length = 0
        machine.contexts.add(self._card)

    def add(self, step, on_any_card=False):
        is_current = on_any_card or self._card == self._machine.card
        self._machine.require(is_current, "a stream was used while another card was current")
        with self._running:
            self._steps.append(step)
            self.length += 1

    def run_until(self, length):
        with self._running:
            while self._done < length:
                self._done += 1
                self._steps.popleft()()
        self._machine.check()


# Last, since in a rehearsal importing CuPy installs the stand-in, which needs all of the above.
import cupy  # noqa: E402, F401
from cupy.cuda.runtime import CUDARuntimeError  # noqa: E402
