"""Named states, which change only as a table says."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Generic, TypeVar

_State = TypeVar("_State", bound=enum.Enum)


class Transitions(Generic[_State]):
    """For each state, the state that each event leads to. Any other event there is a bug."""

    def __init__(self, table: Mapping[_State, Mapping[str, _State]]) -> None:
        self.table = table

    def after(self, state: _State, event: str) -> _State:
        try:
            return self.table[state][event]
        except KeyError:
            raise AssertionError(f"{event!r} cannot happen in {state}") from None


class State(enum.Enum):
    # Enum's own hash is written in Python, and states are looked up for every batch.
    __hash__ = object.__hash__
