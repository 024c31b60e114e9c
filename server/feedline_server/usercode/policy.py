"""Which of a user's code a worker may run, and where to find it."""

from __future__ import annotations

from typing import Any, NamedTuple

# What a piece of code is for.
DATASET, MAP, FILTER = "dataset", "map", "filter"
# One of Feedline's own decoders, which runs as users' code does since it may crash or hang.
DECODE = "decode"
# A torch data set's whole steps.
COLLATE = "collate"
# What a process states as the place of its sample in hand: none yet, or all of a step's at once.
LOADING, WHOLE_STEP = -1, -2


class CodeFault(str):
    """Why a sample failed, where that is the doing of a user's code and not of the data."""


class Policy(NamedTuple):
    # Each with its submodules. None allows any, as on the trainer's own private server.
    modules: tuple[str, ...] | None = ()
    # The trainer's sys.path, main script and arguments, on a private server.
    path: tuple[str, ...] = ()
    script: str | None = None
    argv: tuple[str, ...] = ()
    # The folder in which a private server's trainer leaves its pickles. With none, none is loaded.
    pickles: str | None = None
    # The code whose results may go in an index. A process loads it first, and then watches it.
    watched: tuple[Call, ...] = ()
    # The lowest that none of the job's other processes has.
    number: int = 0

    def allows(self, module: str) -> bool:
        return self.modules is None or any(f"{module}.".startswith(f"{m}.") for m in self.modules)


class Watched(NamedTuple):
    """A reply from a process that watches its code."""

    outcomes: list[Any]
    digest: str
    # Why they are not to be kept, if they are not.
    objection: str


class Call(NamedTuple):
    target: str
    # A JSON object.
    arguments: str = ""
    # Each opening of a data set makes it afresh.
    opening: str = ""
    # The fields in which a PIL image becomes RGB. In any other it keeps its own values.
    images: tuple[str, ...] = ("image",)
    # Each declared field's name and kind.
    kinds: tuple[tuple[str, str], ...] = ()
    role: str = DATASET
    # The digest of the pickle that holds the code and its arguments, if it does not go by name.
    pickle: str = ""
    # For each field that it is given: its name, its type's `python_form`, and whether it is a list.
    inputs: tuple[tuple[str, str, bool], ...] = ()

    @property
    def title(self) -> str:
        return "the decoder" if self.role == DECODE else self.target
