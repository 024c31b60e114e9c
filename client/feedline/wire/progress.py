"""Shows a long start: as a bar on a terminal, and as an occasional log line elsewhere."""

from __future__ import annotations

import logging
import shutil
import sys
import time

from feedline.errors import printable
from feedline.v1.activity_pb2 import Activity

_log = logging.getLogger("feedline")
# Nothing shorter is shown.
_QUIET_SECONDS = 2.0
_LINE_SECONDS = 30.0
_BAR_WIDTH = 20


def described(activity: Activity) -> str:
    amount = _amount(activity)
    return printable(activity.what) + (f" ({amount})" if amount else "")


class Display:
    def __init__(self) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        self._has_bar = False
        self._has_vague_line = self._has_amount_line = False

    def show(self, activity: Activity) -> None:
        # The first line that tells how far it has got does not wait behind one that could not.
        is_news = self._has_vague_line and not self._has_amount_line and _amount(activity)
        if not activity.what or (time.monotonic() < self._due and not is_news):
            return
        if not (sys.stderr and sys.stderr.isatty()):
            self._due = time.monotonic() + _LINE_SECONDS
            self._has_vague_line |= not _amount(activity)
            self._has_amount_line |= bool(_amount(activity))
            _log.warning("Feedline is %s", described(activity))
            return
        filled = round(_BAR_WIDTH * _share(activity))
        bar = f"[{'#' * filled:-<{_BAR_WIDTH}}] " if activity.total else ""
        line = f"Feedline {bar}{_amount(activity)} {printable(activity.what)}"
        self._has_bar = True
        print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", file=sys.stderr)
        sys.stderr.flush()

    def close(self) -> None:
        if self._has_bar:
            self._has_bar = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _share(activity: Activity) -> float:
    # A total may be an estimate, and work that is shown has not ended.
    return min(activity.done / max(activity.total, 1), 0.99)


def _amount(activity: Activity) -> str:
    if activity.total:
        return f"{_share(activity):.0%}"
    return f"{activity.done:,} {printable(activity.unit)}" if activity.done else ""
