"""Which of a user's code a worker may run, and where to find it."""

from __future__ import annotations

from typing import NamedTuple


class Policy(NamedTuple):
    # Each with its submodules. None allows any, as on the trainer's own private server.
    modules: tuple[str, ...] | None = ()
    # The trainer's sys.path, main script and arguments, on a private server.
    path: tuple[str, ...] = ()
    script: str | None = None
    argv: tuple[str, ...] = ()

    def allows(self, module: str) -> bool:
        return self.modules is None or any(f"{module}.".startswith(f"{m}.") for m in self.modules)


class Call(NamedTuple):
    target: str
    # As JSON, for a data set's factory. None for a function of a sample.
    arguments: str | None = None
    # Each opening of a data set makes it afresh.
    opening: str = ""
    # The fields in which a PIL image becomes RGB. In any other it keeps its own values.
    images: tuple[str, ...] = ("image",)
    # Each declared field's name and kind.
    kinds: tuple[tuple[str, str], ...] = ()
