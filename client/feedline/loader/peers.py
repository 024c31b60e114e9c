"""Compares a sharded Loader with those of the other ranks, through their process group's store.

No call is collective, and a background thread makes them all. So a rank never waits for another,
and a Loader that only one rank uses finds nobody to compare with.

Loaders of one pipeline are paired in the order in which they reach their second batch. The first
rank to get there leads: it publishes its arguments, and then its runs, which the others compare
with their own. A run is the batches that follow one jump, or the start of one epoch.
"""

from __future__ import annotations

import atexit
import collections
import hashlib
import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline._parts import code_in
from feedline.errors import JobError
from feedline.loader.cursor import Cursor
from feedline.loader.options import Options
from feedline.v1.coordinator_pb2 import JobSpec
from feedline.v1.worker_pb2 import Description

_WAIT_SECONDS = 1.0
# A run is compared at each of its first batches, at its last, and once a second between.
_EARLY_BATCHES = 8
_RANKS_EACH_SECOND = 500
_PUBLISHED_RUNS, _KEPT_RUNS = 32, 100_000
# A longer run is no preview.
_PREVIEW_BATCHES = 32
_ARGUMENTS = (
    *("global_batch_size", "shuffle", "shuffle_block", "last_batch", "sharding", "num_shards"),
    *("bucket_by", "batch_budget", "on_error", "world_size"),
)
_ABSENT = "-"
# How many of this process's Loaders have used each key.
_uses: collections.Counter[str] = collections.Counter()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Run(NamedTuple):
    epoch: int
    step: int
    # Of the seed and of all else that decides the batches.
    order: str
    # How often the epoch was finished from this place before.
    repeat: int
    batches: int = 0
    is_finished: bool = False

    @property
    def place(self) -> tuple[Any, ...]:
        return self[:4]


def has_parted(run: Run, others: Mapping[tuple[Any, ...], Run], present: Run) -> bool:
    """Whether a rank goes on where another is not, and is not merely behind it.

    One batch proves nothing: it may be a peek, or taken while the other ends the step before.
    """
    taken = others[run.place].batches if run.place in others else 0
    return run.place != present.place and run.batches > taken + (not run.is_finished)


class Peers:
    def __init__(self, key: str, facts: dict[str, Any]) -> None:
        self._key, self._facts = key, facts
        self._runs: dict[tuple[Any, ...], Run] = {}
        self._run = Run(0, 0, "", 0)
        self._last: Cursor | None = None
        self._next: Cursor | None = None
        self._due, self._interval = 0.0, 1.0
        self._thread: threading.Thread | None = None
        self._has_timed_out = self._has_ended = self._leads = False
        # The keys of all the Loaders with these facts, and of those that this one is paired with.
        self._likes = self._pair = ""
        self._suspected: Run | None = None
        self._conflict = ""

    @classmethod
    def of(
        cls, options: Options, spec: JobSpec, data: Description, kind: str = "", subset: str = ""
    ) -> Peers | None:
        """`kind` and `subset` tell apart a framework's data sets, which have one pipeline."""
        if options.resolved_rank().world_size == 1:
            return None
        message = options.pipeline.to_proto()
        for code in code_in(message):
            code.ClearField("pickle")  # Equal objects need not have equal pickles.
        pipeline = _digest(message.SerializeToString(deterministic=True), kind)
        facts = {name: getattr(spec, name) for name in _ARGUMENTS}
        facts |= {"pipeline": pipeline, "number of samples": data.size}
        facts["data"] = _digest(data.fingerprint, data.ops_digest, data.lengths_digest, subset)
        return cls(_digest(options.job) if options.job else pipeline, facts)

    def check(self, cursor: Cursor, following: Cursor) -> None:
        """Call it before each step. It raises once any rank has found a difference."""
        if not (self._has_ended or self._conflict):
            run = self._note(cursor, following)
            if run.batches <= _EARLY_BATCHES or run.is_finished or time.monotonic() > self._due:
                self._start_exchange(run, waits=run.batches <= 2 or run.is_finished)
        if self._conflict:
            raise JobError(self._conflict)

    def _note(self, cursor: Cursor, following: Cursor) -> Run:
        run = self._run
        if cursor != self._last and (cursor != self._next or run.is_finished):
            run = Run(cursor.epoch, cursor.step, _digest(cursor.current), 0)
            while run.place in self._runs and self._runs[run.place].is_finished:
                run = run._replace(repeat=run.repeat + 1)
            self._runs.pop(run.place, None)  # What was left there was a preview.
            self._has_ended = len(self._runs) > _KEPT_RUNS
            if not self._pair:
                self._facts["seed"] = cursor.later.order.seed
        is_last = following.epoch != cursor.epoch
        self._run = self._runs[run.place] = Run(*run[:4], cursor.step - run.step + 1, is_last)
        self._last, self._next = cursor, following
        return self._run

    def _start_exchange(self, run: Run, waits: bool) -> None:
        self._due = time.monotonic() + self._interval
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            return
        if not self._is_idle(waits and not self._has_timed_out):
            return
        rank, size = distributed.get_rank(), distributed.get_world_size()
        self._interval = max(1.0, size / _RANKS_EACH_SECOND)
        # torchrun's store outlasts a restart of the ranks.
        prefix = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{size}"
        store = distributed.PrefixStore(prefix, distributed.distributed_c10d._get_default_store())
        self._thread = threading.Thread(
            target=self._exchange, args=(store, rank, size, run), name="feedline-peers", daemon=True
        )
        _threads.add(self._thread)
        self._thread.start()
        self._has_timed_out = waits and not self._is_idle(True)

    def _is_idle(self, waits: bool) -> bool:
        if self._thread is not None:
            self._thread.join(_WAIT_SECONDS * waits)
        return self._thread is None or not self._thread.is_alive()

    def _exchange(self, store: Any, rank: int, size: int, run: Run) -> None:
        try:
            if not self._likes:
                self._likes = _next_use(f"{self._key}/{_digest(self._facts)}")
                # More than the ranks means that the notes are those of an earlier launch.
                self._has_ended = store.add(self._likes, 1) > size
            if self._has_ended or not (self._pair or run.batches > 1 or run.is_finished):
                return
            conflict = "" if self._pair else self._find_pair(store, rank, size)
            conflict = conflict or self._compare_runs(store, rank, run)
            if conflict:
                store.compare_set(f"{self._pair}/conflict", "", conflict)
            self._conflict = _read(store, f"{self._pair}/conflict")
        except RuntimeError:  # The store has gone with the rank that held it.
            self._has_ended = True

    def _find_pair(self, store: Any, rank: int, size: int) -> str:
        own = json.dumps([rank, self._facts])
        while True:
            self._pair = _next_use(self._key)
            leader, facts = json.loads(store.compare_set(self._pair, "", own))
            if facts == self._facts:
                self._leads = leader == rank
                return ""
            # If every rank has this Loader, the leader's is one that it uses by itself.
            if store.add(self._likes, 0) < size:
                name = next(each for each in facts if facts[each] != self._facts.get(each))
                return (
                    f"the ranks' Loaders differ in {name}: rank {leader} has {facts[name]!r}, and "
                    f"rank {rank} has {self._facts.get(name)!r}. They would lose and repeat "
                    "samples. Give every rank the same data and arguments, the seed too. For a "
                    "Loader that is one rank's own, pass world_size=1"
                )

    def _compare_runs(self, store: Any, rank: int, run: Run) -> str:
        key, runs = f"{self._pair}/runs", self._runs
        if self._leads:
            earlier = [each for each in [*runs.values()][-_PUBLISHED_RUNS:] if each[:4] != run[:4]]
            store.set(key, json.dumps([rank, len(runs), [*earlier, run]]))
            return ""
        if not (published := _read(store, key)):
            return ""
        leader, count, rows = json.loads(published)
        theirs = {each.place: each for each in map(Run._make, rows)}
        other, suspected, self._suspected = Run._make(rows[-1]), self._suspected, None
        is_far_behind = len(runs) < count - _PUBLISHED_RUNS // 2
        if is_far_behind or not (has_parted(run, theirs, other) and has_parted(other, runs, run)):
            return ""
        # A short run that the leader does not go on with was only a preview.
        if (
            suspected in (None, other)
            and not other.is_finished
            and other.batches < _PREVIEW_BATCHES
        ):
            self._suspected = other
            return ""
        own, leaders = (f"epoch {each.epoch}, step {each.step}" for each in (run, other))
        own = own if own != leaders else "the same step of another order"
        return (
            f"rank {leader} has gone on from {leaders}, and rank {rank} from {own}. They would "
            "lose and repeat samples. Call load_state_dict() and set_epoch() on every rank, with "
            "the same arguments, and leave a loop early on all the ranks or on none"
        )


def _next_use(key: str) -> str:
    _uses[key] += 1
    return f"{key}/{_uses[key]}"


def _read(store: Any, key: str) -> str:
    """`get` would wait for a key that is not there."""
    value: str = store.compare_set(key, _ABSENT, _ABSENT).decode()
    return "" if value == _ABSENT else value


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@atexit.register
def _let_threads_end() -> None:
    """One that returns from torch while Python shuts down would abort the process."""
    for thread in list(_threads):
        thread.join(_WAIT_SECONDS)


os.register_at_fork(after_in_child=_uses.clear)
