"""A strict stand-in for CuPy, on which the device layer runs unchanged with no GPU.

It puts its own classes and functions into the installed CuPy. What it does not replace stays real,
and so fails without a card. It is stricter than a card, so that a fault shows every time:

- each call must fit the signature of what it replaces;
- asynchronous work is held back until something waits for it;
- new and freed memory is poisoned, and work that touches freed memory fails the card.

A process runs on it if `site` is on its PYTHONPATH.
"""

import os
from pathlib import Path

SITE = str(Path(__file__).parent / "site")


def is_active():
    """Whether this process, and those that it starts, run on the stand-in."""
    return SITE in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def environment():
    """The variables of a process that runs on it."""
    return {"PYTHONPATH": os.pathsep.join([SITE, os.environ["PYTHONPATH"]])}
