"""How the server's modules are started as processes."""

from __future__ import annotations

import sys

# Set in a process that imports users' code, where a Loader would start a server without end.
LOADING_USERS_CODE = "_FEEDLINE_LOADING_USERS_CODE"
# Beside a pickle in a private server's folder, a file with this suffix has the address of the
# nursery from which its processes may be forked.
MAY_FORK = ".forks"
# Not `-m`, under which a stray random.py in the working folder would be imported.
_RUN = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(), run_name='__main__', alter_sys=True)"
)


def command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-c", _RUN, *arguments, module]
