"""One wait for the service. Its timeout begins again whenever indexing or compiling advances."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from feedline.errors import WaitTimeoutError
from feedline.v1.activity_pb2 import Activity
from feedline.wire.progress import Display, described

_ASK_SECONDS = 0.25


class Wait:
    """With `outlasts_code`, it waits until code that hangs is ended, to skip its sample."""

    def __init__(self, timeout: float, outlasts_code: bool = False) -> None:
        self._timeout = timeout
        self._outlasts_code = outlasts_code
        self.interval = min(_ASK_SECONDS, timeout / 8)
        self._ask_at = time.monotonic() + self.interval
        self.deadline = time.monotonic() + timeout
        # Why work that had shown progress last failed, and whether it has failed so twice.
        self._failure, self._is_stuck, self._has_advanced = "", False, False
        self._display = Display()
        self._calls: list[Any] = []
        self._heard: list[Activity] = []

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.deadline

    def ask(self, explain: Callable[[], Iterable[Any]]) -> None:
        """Call it often. `explain` begins Explain calls, and it never waits for those."""
        if self._calls and all(call.done() for call in self._calls):
            if replies := [call.result() for call in self._calls if not call.exception()]:
                self.hear([activity for reply in replies for activity in reply.activities])
            self._calls = []
        if not self._calls and time.monotonic() >= self._ask_at:
            self._ask_at, self._calls = time.monotonic() + self.interval, list(explain())

    def failed(self, trouble: str) -> None:
        """Work that begins again and fails alike each time would show progress for ever."""
        if not self._is_stuck and (self._has_advanced or not self._failure):
            self._is_stuck = self._has_advanced and trouble == self._failure
            self._failure, self._has_advanced = trouble, False

    def hear(self, activities: Sequence[Activity]) -> None:
        activities = [each for each in activities if not (self._is_stuck and each.advances)]
        now, known = time.monotonic(), {each.advances for each in self._heard}
        self._heard = list(activities)
        for each in activities:
            if each.advances and each.advances not in known:
                self._has_advanced = True
                self.deadline = max(self.deadline, now + self._timeout)
            elif self._outlasts_code and each.seconds_left > 0:
                self.deadline = max(self.deadline, now + each.seconds_left + self._timeout)
        if advancing := [each for each in activities if each.advances]:
            self._display.show(max(advancing, key=lambda each: each.total > 0))
        else:
            self._display.close()

    def error(self, awaited: str, trouble: str) -> WaitTimeoutError:
        doing = "; ".join(
            f"it has got no further with {described(each)}" if each.advances else described(each)
            for each in self._heard
        )
        cause = self._failure if self._is_stuck else doing or trouble
        return WaitTimeoutError(f"waited {self._timeout:g} s for {awaited}: {cause}")

    def close(self) -> None:
        self._display.close()
        for call in self._calls:
            call.cancel()
