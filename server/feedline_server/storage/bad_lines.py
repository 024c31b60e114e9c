"""Gathers the faults of a text file's lines, so that one pass finds them all."""

from __future__ import annotations

from feedline.errors import DataError

# A file with more is in some other format, and reading on would tell nothing new.
MOST = 10_000


class BadLinesError(DataError):
    """Its message has the first fault, and `lines` has them all."""

    def __init__(self, lines: BadLines) -> None:
        number, fault = min(lines.faults)
        more = len(lines.faults) - 1
        others = f". `feedline check` lists this and {more:,} more" if more else ""
        super().__init__(f"{lines.path}, line {number}: {fault}{others}")
        self.lines = lines


class BadLines:
    """As a context manager, it refuses the file at the end if there was any fault."""

    def __init__(self, path: str) -> None:
        self.path = path
        # Each line's number, and what is wrong with it and what to do.
        self.faults: list[tuple[int, str]] = []

    def add(self, number: int, fault: str) -> None:
        self.faults.append((number, fault))
        if len(self.faults) >= MOST:
            raise BadLinesError(self) from None

    def __enter__(self) -> BadLines:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if self.faults and raised is None:
            raise BadLinesError(self)
