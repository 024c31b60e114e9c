"""Runs users' code in child processes, where it scales past the GIL and may crash."""

from __future__ import annotations

import contextlib
import os
import queue
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from feedline.errors import AccessError, FeedlineError, SpecError
from feedline.fields import Array
from feedline_server.backends.base import Run
from feedline_server.helpers import Helper, HelperEndedError
from feedline_server.usercode.policy import Call, Policy

_SAMPLES_PER_TASK = 16
# The processes are the parallelism. Libraries' own threads would only contend.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

Outcome = dict[str, Array] | str


class Runner:
    def __init__(self, policy: Policy, processes: int) -> None:
        self._policy = policy
        # Last in, first out, so that no more are started than are needed.
        self._idle: queue.LifoQueue[Helper] = queue.LifoQueue()
        for _ in range(processes):
            self._idle.put(
                Helper("feedline_server.usercode.child", policy, _ONE_THREAD | os.environ)
            )

    def open(self, call: Call) -> tuple[int, list[str]]:
        """A data set's length and classes."""
        try:
            size, classes = self._ask(call, None)
        except HelperEndedError as error:
            raise SpecError(f"{call.target} ended its process ({error})") from None
        return size, classes

    def map(
        self, call: Call, items: Sequence[Any], seeds: Array, run: Run
    ) -> tuple[list[Outcome], float]:
        """Each item's fields or failure, and the seconds of work."""
        pairs = list(zip(items, seeds.tolist(), strict=True))
        outcomes: list[Outcome] = [""] * len(pairs)
        seconds = []

        def task(first: int) -> None:
            began, part = time.perf_counter(), slice(first, first + _SAMPLES_PER_TASK)
            outcomes[part] = self._run(call, pairs[part])
            seconds.append(time.perf_counter() - began)

        run([partial(task, first) for first in range(0, len(pairs), _SAMPLES_PER_TASK)])
        return outcomes, sum(seconds)

    def _run(self, call: Call, pairs: list[tuple[Any, int]]) -> list[Outcome]:
        try:
            return list(self._ask(call, pairs))
        except HelperEndedError as error:
            if len(pairs) == 1:
                return [f"{call.target} ended its process ({error})"]
        return [outcome for pair in pairs for outcome in self._run(call, [pair])]

    def _ask(self, call: Call, pairs: list[tuple[Any, int]] | None) -> Any:
        module = call.target.partition(":")[0]
        if not self._policy.allows(module):
            raise AccessError(f"this worker runs {call.target} only with --allow-module {module}")
        with contextlib.ExitStack() as stack:
            stack.callback(self._idle.put, helper := self._idle.get())
            reply = helper.ask((call, pairs))
        if isinstance(reply, FeedlineError):
            raise reply
        return reply
