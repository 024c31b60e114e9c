"""Ends the process when its card fails or hangs. Only a new process can use the card again.

It must not go on beside a card that hangs, as a late copy could still write into a batch.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

_log = logging.getLogger(__name__)
# The exit status, by which the supervisor knows.
CARD_FAILED = os.EX_SOFTWARE
# A batch takes milliseconds, and three hangs must fit in a Loader's default timeout. A driver that
# has to wake its cards may take much longer to start.
CALL_SECONDS, OPENING_SECONDS = 20, 120


def end_process(device: str, cause: object) -> NoReturn:
    _log.critical("%s failed, so this process ends: %s", device, cause)
    os._exit(CARD_FAILED)


class Watchdog:
    def __init__(self) -> None:
        # Counted one by one, so that a process that was suspended does not blame its card.
        self._seconds = 0
        # For each call: the second at which it is overdue, its device, and what it was allowed.
        self._calls: dict[object, tuple[int, str, int]] = {}
        self._once = threading.Lock()

    @contextlib.contextmanager
    def within(self, device: str, seconds: int) -> Iterator[None]:
        if self._once.acquire(blocking=False):
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        self._calls[call := object()] = self._seconds + seconds, device, seconds
        try:
            yield
        finally:
            del self._calls[call]

    def _watch(self) -> None:
        while True:
            time.sleep(1)
            self._seconds += 1
            for overdue, device, allowed in self._calls.copy().values():
                if self._seconds > overdue:
                    end_process(device, f"it has not answered for {allowed} s")


WATCHDOG = Watchdog()
