"""The jobs that a worker could not serve lately, for its operator."""

from __future__ import annotations

import logging
import threading
import time

from feedline.errors import printable
from feedline.v1.coordinator_pb2 import Refusal

_log = logging.getLogger(__name__)
_KEPT_SECONDS = 60.0
_MOST, _LONGEST_REASON = 16, 400


class Refusals:
    def __init__(self, log_level: int) -> None:
        self._log_level = log_level
        self._lock = threading.Lock()
        self._by_job: dict[str, tuple[str, float]] = {}

    def add(self, job: str, error: Exception) -> None:
        """It is logged once, however often the job's ranks try again."""
        first, *rest = str(error).strip().splitlines() or [""]
        # A traceback gives its cause on its last line.
        reason = printable(" ".join([first, *rest[-1:]])[:_LONGEST_REASON])
        job = printable(job[:200])
        with self._lock:
            known, _ = self._by_job.pop(job, ("", 0.0))
            self._by_job = dict([*self._by_job.items(), (job, (reason, time.monotonic()))][-_MOST:])
        if reason != known:
            about = {"event": "job_refused", "job": job}
            _log.log(self._log_level, "cannot serve job %r: %s", job, reason, extra=about)

    def recent(self) -> list[Refusal]:
        since = time.monotonic() - _KEPT_SECONDS
        with self._lock:
            self._by_job = {job: each for job, each in self._by_job.items() if each[1] > since}
            return [Refusal(job=job, reason=reason) for job, (reason, _) in self._by_job.items()]
