"""Decodes a batch's sound and video in the job's own processes.

libsndfile and FFmpeg parse far more than image decoders do. There, a crash or a hang costs one
sample, and their calls back into Python do not hold the worker's GIL.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.fields import Array
from feedline.v1.worker_pb2 import Timing
from feedline_server.engine.slices import Footprint
from feedline_server.sources.base import Reader
from feedline_server.system.context import Context
from feedline_server.usercode.policy import DECODE, Call
from feedline_server.usercode.runner import Runner


@dataclass(frozen=True)
class BatchDecoders:
    """It does not refer to its Draft, as a cycle would keep the batch's files in memory."""

    runner: Runner
    reader: Reader
    records: Array
    context: Context
    footprint: Footprint
    failures: dict[int, str]
    timing: Timing

    def call(
        self, function: Callable[..., Any], name: str, arguments: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, dict[str, Array]]:
        def name_of(number: int) -> str:
            return self.reader.name(int(self.records[rows[number]]))

        rows, made = list(arguments), {}
        call = Call(f"{function.__module__}:{function.__name__}", role=DECODE)
        given = list(arguments.values()), np.zeros(len(rows), np.int64), name_of, self.context
        outcomes, seconds = self.runner.map(call, *given) if rows else ([], 0.0)
        self.timing.decode += seconds
        for row, outcome in zip(rows, outcomes, strict=True):
            if isinstance(outcome, str):
                # Its type says whose fault it is.
                reason = type(outcome)(f"its {name} cannot be used: {outcome}")
                self.failures.setdefault(row, reason)
            else:
                made[row] = outcome
        return made

    def expect(self, size: int) -> None:
        self.footprint.expect(size, len(self.records))
