"""Gathers the faults of a text file's lines, so that one pass finds them all."""

from __future__ import annotations

from feedline.errors import DataError

# A file with more is in some other format, and reading on would tell nothing new.
MOST = 10_000


class BadLinesError(DataError):
    """Its message has the first fault, and `lines` has them all."""

    def __init__(self, lines: BadLines) -> None:
        number, fault = lines.faults[0]
        more = len(lines.faults) - 1
        others = f". `feedline check` lists this and {more:,} more" if more else ""
        super().__init__(f"{lines.path}, line {number}: {fault}{others}")
        self.lines = lines


class BadLines:
    def __init__(self, path: str) -> None:
        self.path = path
        # Each line's number, and what is wrong with it and what to do.
        self.faults: list[tuple[int, str]] = []

    def add(self, number: int, fault: str) -> None:
        self.faults.append((number, fault))
        if len(self.faults) >= MOST:
            self.refuse()

    def refuse(self) -> None:
        """Raises, if there is any fault."""
        if self.faults:
            raise BadLinesError(self) from None
