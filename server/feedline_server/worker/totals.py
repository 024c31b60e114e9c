"""What a worker has done since it started."""

from __future__ import annotations

import threading

from feedline.v1.coordinator_pb2 import WorkerReport
from feedline.v1.worker_pb2 import Answer, Timing


class Totals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._report = WorkerReport()

    def count_answer(self, answer: Answer) -> None:
        report = self._report
        with self._lock:
            report.samples += sum(answer.rows)
            report.sent_bytes += answer.size
            report.failed_samples += len(answer.failures)

    def count_work(self, timing: Timing) -> None:
        report = self._report
        with self._lock:
            report.stage_seconds["storage"] += timing.read
            report.stage_seconds["decode"] += timing.decode
            report.stage_seconds["augment"] += timing.augment

    def add_to(self, report: WorkerReport) -> None:
        with self._lock:
            report.MergeFrom(self._report)
