"""Compares a sharded Loader with those of the other ranks, through their process group's store.

No call is collective, and a background thread makes them all. So a rank never waits for another,
and a Loader that only one rank uses finds nobody to compare with.

Loaders of one pipeline are paired in the order in which they reach their second batch. The first
rank to get there leads: it publishes its arguments, and then its runs, which the others compare
with their own. A run is the batches that follow one jump, or the start of one epoch.

The clock is the number of collective calls that the process group has made. Ranks that step
together read the same number at the same step. That tells a Loader which one rank has used earlier
from one that is in use now, and a rank that is an epoch apart from one that is merely slow.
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
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import JobError
from feedline.loader.cursor import Cursor
from feedline.loader.options import Options
from feedline.spec.parts import code_in, sources_in
from feedline.v1.coordinator_pb2 import JobSpec
from feedline.v1.pipeline_pb2 import Source
from feedline.v1.worker_pb2 import Description

_WAIT_SECONDS = 1.0
# A run is compared at each of its first batches, at its last, and once a second between.
_EARLY_BATCHES = 8
_RANKS_EACH_SECOND = 500
_PUBLISHED_RUNS, _KEPT_RUNS = 32, 100_000
_KEPT_STRIDES = 16
# A longer run is no preview.
_PREVIEW_BATCHES = 32
_ARGUMENTS = (
    *("global_batch_size", "shuffle", "shuffle_block", "last_batch", "sharding", "num_shards"),
    *("bucket_by", "batch_budget", "on_error", "world_size", "by_blocks"),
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


class Stride(NamedTuple):
    """The batches that were taken between two collective calls."""

    clock: int
    batches: int
    # Of the last of them.
    step: int
    epoch: int


class Moment(NamedTuple):
    """A Loader as it takes a batch."""

    run: Run
    # How many runs it has begun, and the clock at the last one's first batch.
    runs: int
    began: int
    clock: int
    strides: tuple[Stride, ...]


def epochs_apart(own: Iterable[Stride], others: Iterable[Stride]) -> tuple[int, int] | None:
    """The epochs of two ranks that have twice in a row made the same step of different ones."""
    theirs, was_apart = {each[:3]: each.epoch for each in others}, False
    for stride in own:
        other = theirs.get(stride[:3], stride.epoch)
        if other != stride.epoch and was_apart:
            return stride.epoch, other
        was_apart = other != stride.epoch
    return None


def is_past(clock: int, batches: int, moment: Moment) -> bool:
    """Whether another rank's Loader, last used at `clock`, was put aside before this run began.

    One that has had a single batch may have had its last, and its rank be waiting for this one.
    """
    return clock < moment.began or (clock == moment.began < moment.clock and batches > 1)


def has_parted(run: Run, others: Mapping[tuple[Any, ...], Run], present: Run) -> bool:
    """Whether a rank goes on where another is not, and is not merely behind it.

    One batch proves nothing: it may be a peek, or taken while the other ends the step before.
    """
    taken = others[run.place].batches if run.place in others else 0
    return run.place != present.place and run.batches > taken + (not run.is_finished)


class Peers:
    def __init__(self, key: str, facts: dict[str, Any], epochs_differ: bool) -> None:
        self._key, self._facts = key, facts
        # Otherwise every epoch gives a rank the same samples, and only the steps are compared.
        self._epochs_differ = epochs_differ
        self._runs: dict[tuple[Any, ...], Run] = {}
        self._run = Run(0, 0, "", 0)
        self._last: Cursor | None = None
        self._next: Cursor | None = None
        self._due, self._interval = 0.0, 1.0
        self._thread: threading.Thread | None = None
        self._has_timed_out = self._has_ended = self._leads = False
        # The keys of all the Loaders with these facts, and of those that this one is paired with.
        self._likes = self._pair = ""
        # When it began to lead, until another rank is known to follow.
        self._alone_since: Moment | None = None
        self._run_count = self._began = 0
        self._stride = Stride(0, 0, 0, 0)
        self._strides: collections.deque[Stride] = collections.deque(maxlen=_KEPT_STRIDES)
        self._suspected: Run | None = None
        self._conflict = ""

    @classmethod
    def of(
        cls,
        options: Options,
        spec: JobSpec,
        data: Description,
        kind: str = "",
        subset: str = "",
        only_with_likes: bool = False,
    ) -> Peers | None:
        """`kind` and `subset` tell apart a framework's data sets, which have one pipeline.

        With `only_with_likes`, other data or arguments are no fault, and only the seed and the
        place are compared.
        """
        if options.resolved_rank().world_size == 1 or options.sampling:
            return None
        message = options.pipeline.to_proto()
        for code in code_in(message):
            code.ClearField("pickle")  # Equal objects need not have equal pickles.
        pipeline = _digest(message.SerializeToString(deterministic=True), kind)
        facts = _take_out_draws(message.source, options.pipeline._attached)
        key = _digest(message.SerializeToString(deterministic=True), kind)
        facts |= {name: getattr(spec, name) for name in _ARGUMENTS}
        facts |= {"pipeline": pipeline, "number of samples": data.size}
        facts["data"] = _digest(data.fingerprint, data.ops_digest, data.lengths_digest, subset)
        key = _digest(facts) if only_with_likes else key
        kinds = {each.WhichOneof("kind") for each in sources_in(message.source)}
        epochs_differ = spec.shuffle or bool(kinds & {"mix", "balance"})
        return cls(_digest(options.job) if options.job else key, facts, epochs_differ)

    def check(self, cursor: Cursor, following: Cursor) -> None:
        """Call it before each step. It raises once any rank has found a difference."""
        if not (self._has_ended or self._conflict):
            run = self._note(cursor, following, _clock())
            if run.batches <= _EARLY_BATCHES or run.is_finished or time.monotonic() > self._due:
                self._start_exchange(run, waits=run.batches <= 2 or run.is_finished)
        if self._conflict:
            raise JobError(self._conflict)

    def _note(self, cursor: Cursor, following: Cursor, clock: int) -> Run:
        run, stride = self._run, self._stride
        if clock != stride.clock and stride.batches:
            self._strides.append(stride)
        taken = stride.batches if clock == stride.clock else 0
        self._stride = Stride(clock, taken + (cursor != self._last), cursor.step, cursor.epoch)
        if cursor != self._last and (cursor != self._next or run.is_finished):
            run = Run(cursor.epoch, cursor.step, _digest(cursor.current), 0)
            while run.place in self._runs and self._runs[run.place].is_finished:
                run = run._replace(repeat=run.repeat + 1)
            self._runs.pop(run.place, None)  # What was left there was a preview.
            self._has_ended = len(self._runs) > _KEPT_RUNS
            self._run_count += 1
            if not self._pair:
                self._facts["seed"] = cursor.later.order.seed
        is_last = following.epoch != cursor.epoch
        self._run = self._runs[run.place] = Run(*run[:4], cursor.step - run.step + 1, is_last)
        self._last, self._next = cursor, following
        self._began = clock if cursor.step == run.step else self._began
        return self._run

    def _start_exchange(self, run: Run, waits: bool) -> None:
        self._due = time.monotonic() + self._interval
        if (distributed := _distributed()) is None:
            return
        if not self._is_idle(waits and not self._has_timed_out):
            return
        rank, size = distributed.get_rank(), distributed.get_world_size()
        self._interval = max(1.0, size / _RANKS_EACH_SECOND)
        # torchrun's store outlasts a restart of the ranks.
        prefix = f"feedline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{size}"
        store = distributed.PrefixStore(prefix, distributed.distributed_c10d._get_default_store())
        strides = tuple(self._strides) if self._epochs_differ else ()
        moment = Moment(run, self._run_count, self._began, self._stride.clock, strides)
        self._thread = threading.Thread(
            target=self._exchange,
            args=(store, rank, size, moment),
            name="feedline-peers",
            daemon=True,
        )
        _threads.add(self._thread)
        self._thread.start()
        self._has_timed_out = waits and not self._is_idle(True)

    def _is_idle(self, waits: bool) -> bool:
        if self._thread is not None:
            self._thread.join(_WAIT_SECONDS * waits)
        return self._thread is None or not self._thread.is_alive()

    def _exchange(self, store: Any, rank: int, size: int, moment: Moment) -> None:
        try:
            if not self._likes:
                self._likes = _next_use(f"{self._key}/{_digest(self._facts)}")
                # More than the ranks means that the notes are those of an earlier launch.
                self._has_ended = store.add(self._likes, 1) > size
            if self._has_ended:
                return
            conflict = ""
            if moment.run.batches > 1 or moment.run.is_finished:
                self._leave_if_alone(store, moment)
                conflict = "" if self._pair else self._find_pair(store, rank, size, moment)
            if not self._pair:
                return
            if conflict := conflict or self._compare_runs(store, rank, moment):
                store.compare_set(f"{self._pair}/conflict", "", conflict)
            self._conflict = _read(store, f"{self._pair}/conflict")
        except RuntimeError:  # The store has gone with the rank that held it.
            self._has_ended = True

    def _leave_if_alone(self, store: Any, moment: Moment) -> None:
        """The others pass over a pair that none of them has joined in time, so it is made anew."""
        since = self._alone_since
        if since is not None and moment.runs > since.runs and moment.clock > since.clock:
            self._alone_since = None
            if not _settle(store, self._pair, is_joined=False):
                self._pair, self._leads = "", False

    def _find_pair(self, store: Any, rank: int, size: int, moment: Moment) -> str:
        own = json.dumps([rank, self._facts, moment.clock, moment.run.batches])
        while True:
            pair = _next_use(self._key)
            leader, facts, *last_use = json.loads(store.compare_set(pair, "", own))
            if leader == rank and facts == self._facts:
                self._pair, self._leads, self._alone_since = pair, True, moment
                return ""
            clock, batches = json.loads(_read(store, f"{pair}/use") or "null") or last_use
            differs = facts != self._facts
            # If every rank has this Loader, the leader's is one that it uses by itself.
            if is_past(clock, batches, moment) or (differs and store.add(self._likes, 0) >= size):
                continue
            if differs and self._may_be_unrelated(facts, batches, moment):
                _uses[self._key] -= 1  # It is looked at again, by this Loader or by the next.
                return ""
            if _settle(store, pair, is_joined=True):
                self._pair = pair
                return self._difference(leader, facts, rank) if differs else ""

    def _may_be_unrelated(self, facts: dict[str, Any], batches: int, moment: Moment) -> bool:
        """Whether one of two Loaders may be a rank's own, while the other's rank waits for it."""
        if batches == moment.run.batches == 1 and facts | {"seed": 0} == self._facts | {"seed": 0}:
            return False  # Neither may have a second batch.
        return moment.runs == 1 and moment.clock == moment.began and batches < _EARLY_BATCHES

    def _difference(self, leader: int, facts: dict[str, Any], rank: int) -> str:
        name = next(each for each in facts if facts[each] != self._facts.get(each))
        return (
            f"the ranks' Loaders differ in {name}: rank {leader} has {facts[name]!r}, and "
            f"rank {rank} has {self._facts.get(name)!r}. They would lose and repeat "
            "samples. Give every rank the same data and arguments, the seed too. For a "
            "Loader that is one rank's own, pass world_size=1"
        )

    def _compare_runs(self, store: Any, rank: int, moment: Moment) -> str:
        key, runs, run = f"{self._pair}/runs", self._runs, moment.run
        if self._leads:
            earlier = [each for each in [*runs.values()][-_PUBLISHED_RUNS:] if each[:4] != run[:4]]
            store.set(key, json.dumps([rank, len(runs), [*earlier, run], moment.strides]))
            store.set(f"{self._pair}/use", json.dumps([moment.clock, run.batches]))
            return ""
        if not (published := _read(store, key)):
            return ""
        leader, count, rows, strides = json.loads(published)
        if epochs := epochs_apart(moment.strides, map(Stride._make, strides)):
            return (
                f"rank {leader} has gone on from epoch {epochs[1]}, and rank {rank} from epoch "
                f"{epochs[0]}. They would lose and repeat samples. Call load_state_dict() and "
                "set_epoch() on every rank, with the same arguments. For a pass that one rank "
                "makes alone, use another Loader, with world_size=1"
            )
        theirs = {each.place: each for each in map(Run._make, rows)}
        other, suspected, self._suspected = Run._make(rows[-1]), self._suspected, None
        if not self._epochs_differ and (run.step, run.order) == (other.step, other.order):
            return ""
        is_far_behind = len(runs) < count - _PUBLISHED_RUNS // 2
        if is_far_behind or not (has_parted(run, theirs, other) and has_parted(other, runs, run)):
            return ""
        # A short run that the leader does not go on with was only a preview.
        may_be_peek = (other.step, other.batches) == (0, 1)
        is_short = may_be_peek or (not other.is_finished and other.batches < _PREVIEW_BATCHES)
        if suspected in (None, other) and is_short:
            self._suspected = other
            return ""
        own, leaders = (f"epoch {each.epoch}, step {each.step}" for each in (run, other))
        own = own if own != leaders else "the same step of another order"
        return (
            f"rank {leader} has gone on from {leaders}, and rank {rank} from {own}. They would "
            "lose and repeat samples. Call load_state_dict() and set_epoch() on every rank, with "
            "the same arguments, and leave a loop early on all the ranks or on none"
        )


def _take_out_draws(source: Source, attached: Mapping[str, bytes]) -> dict[str, Any]:
    """Clears and returns what a program may draw with each rank's seed, meaning the same source."""
    seeds, orders = [], []
    for each in sources_in(source):
        if (kind := each.WhichOneof("kind")) in ("split", "packed"):
            seeds.append((member := getattr(each, kind)).seed)
            member.ClearField("seed")
        elif kind == "select":
            data = attached.get(each.select.attached.digest)
            ids = np.frombuffer(data, "<u8") if data else np.array(each.select.ids, np.uint64)
            orders.append(hashlib.sha256(ids.tobytes()).hexdigest())
            each.select.ClearField("ids")
            each.select.attached.digest = hashlib.sha256(np.sort(ids).tobytes()).hexdigest()
    return {"the source's seed": seeds, "the ids given to select": _digest(orders)}


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _clock() -> int:
    """It stands still under a backend that does not count its calls."""
    try:
        return int(_distributed().group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def _settle(store: Any, pair: str, is_joined: bool) -> bool:
    """Whether another rank has joined the pair before its leader left it. The first word stands."""
    return bool(store.compare_set(f"{pair}/joined", "", str(is_joined)) == b"True")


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
