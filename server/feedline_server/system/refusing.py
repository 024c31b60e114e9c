"""Refuses what may give wrong batches, in a way that lets `feedline check` list it all at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from feedline.errors import FeedlineError

# By topic. It is the whole process's, since a source may be opened on several threads.
_collected: dict[str, FeedlineError] | None = None


class Unsuited(str):
    """Why a sample failed, where it is undamaged. It says what to change in the pipeline."""


def refuse(error: FeedlineError, topic: str = "") -> None:
    """Raises the error, which names the place and the argument that settles it.

    Inside `collecting` it returns, and the caller goes on with its best guess, to find the next
    fault. Only the first error of a `topic` is kept, for a fault that many samples may have.
    """
    if _collected is None:
        raise error
    _collected.setdefault(topic or str(error), error)


def is_guessing() -> bool:
    """Whether something has gone on after a refusal, so that its result must not be stored."""
    return bool(_collected)


@contextlib.contextmanager
def collecting() -> Iterator[dict[str, FeedlineError]]:
    """For a process that delivers no batch. Gives the refusals so far, by topic."""
    global _collected
    outer, _collected = _collected, {}
    try:
        yield _collected
    finally:
        _collected = outer
