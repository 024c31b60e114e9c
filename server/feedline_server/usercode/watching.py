"""Tells whether what a user's code gives may be kept in an index, and under what name.

It runs in the process of that code. The name is a digest of all that loading the code has read:
the user's modules, the files that they opened, the variables that they name, and the versions of
the libraries. Code that reads a file later, or draws a random number, is not to be kept.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import random
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from feedline_server.usercode.policy import Call, Policy

_SYSTEM = (
    *(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib")),
    *("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/"),
)
_OURS = ("feedline", "feedline_server", "__main__")
# The position of a Mersenne Twister that has given nothing since it was seeded.
_UNUSED = 624


def _is_installed(path: str) -> bool:
    return path.startswith(_SYSTEM) or "/site-packages/" in path or "/dist-packages/" in path


class Watch:
    def __init__(self, policy: Policy, load: Callable[[Call], object]) -> None:
        self._read: list[str] | None = None
        # Why the results are not to be kept, if they are not.
        self.objection = ""
        sys.addaudithook(self._audit)
        with self._reading() as read:
            for call in policy.watched:
                load(call)
        self.digest = _digest_of(policy, [path for path in read if not path.endswith(".pyc")])

    @contextlib.contextmanager
    def running(self, call: Call) -> Iterator[None]:
        """Goes around one sample, after the generators have been seeded."""
        torch = sys.modules.get("torch")
        before = torch and torch.default_generator.get_state()
        with self._reading() as read:
            yield
        if read:
            self.objection = self.objection or (
                f"{call.target} reads {read[0]} as it runs; read that at the top of its module"
            )
        if (
            random.getstate()[1][-1] != _UNUSED
            or np.random.get_state(legacy=False)["state"]["pos"] != _UNUSED
            or (torch and not torch.equal(before, torch.default_generator.get_state()))
        ):
            self.objection = self.objection or f"{call.target} draws random numbers"

    @contextlib.contextmanager
    def _reading(self) -> Iterator[list[str]]:
        try:
            self._read = []
            yield self._read
        finally:
            self._read = None

    def _audit(self, event: str, arguments: Sequence[Any]) -> None:
        if event != "open" or self._read is None or isinstance(arguments[0], int):
            return
        path, is_read = os.path.abspath(os.fsdecode(arguments[0])), not arguments[2] & os.O_WRONLY
        if is_read and not _is_installed(path) and os.path.isfile(path):
            self._read.append(path)


def _digest_of(policy: Policy, read: Sequence[str]) -> str:
    """It holds no path, so that a copy of the code on another host has the same."""
    targets = {call.target.partition(":")[0].partition(".")[0] for call in policy.watched}
    facts: list[object] = [policy.argv[1:]] if "__main__" in targets else []
    sources = {path: b"" for path in read if policy.pickles and path.startswith(policy.pickles)}
    for name, module in sorted(sys.modules.items()):
        members, top = getattr(module, "__dict__", {}), name.partition(".")[0]
        if not isinstance(path := members.get("__file__"), str) or top in _OURS:
            continue
        if os.path.dirname(path) == os.path.dirname(__file__):  # Under another of its names.
            continue
        if top in targets or not _is_installed(path):
            sources[os.path.abspath(path)] = b""
        elif name == top and isinstance(version := members.get("__version__"), str):
            facts.append((name, version))
    hashes = []
    for path in {*sources, *read}:
        hashed = hashlib.sha256()
        with contextlib.suppress(OSError), open(path, "rb") as file:
            while data := file.read(1 << 20):
                hashed.update(data)
            if path in sources:
                sources[path] = Path(path).read_bytes()
        hashes.append(hashed.hexdigest())
    text, pickled = b"\n".join(sources.values()), any(call.pickle for call in policy.watched)
    for key, value in sorted(os.environb.items()):
        # A pickle has a string's length before it, where source has quotation marks.
        spellings = [b'"%s"' % key, b"'%s'" % key, *[bytes([len(key) % 256]) + key] * pickled]
        if len(key) > 1 and any(each in text for each in spellings):
            facts.append((key, value))
    return hashlib.sha256(repr([facts, sorted(hashes)]).encode()).hexdigest()
