"""The child process that compiles one of background.py's kernels into the cache, and then ends."""

from __future__ import annotations

import gc
import importlib
import os

from feedline_server.system.activity import Activity, reported
from feedline_server.system.child_process import parent_connection


def _compile() -> None:
    gc.disable()  # Collecting takes a tenth of the time, and the process is short-lived.
    parent = parent_connection()
    module, name = parent.recv()
    (activity := Activity()).watch_this_thread()
    with reported(activity, lambda now: parent.send_bytes(now.SerializeToString())):
        kernel = getattr(importlib.import_module(module), name)
        kernel.dispatcher.compile(kernel.signature.args)
    os._exit(0)


if __name__ == "__main__":
    _compile()
