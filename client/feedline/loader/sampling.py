"""A user's sampler: draws its ids a little ahead, cuts them into steps, and resumes it.

Its epochs have no stated end, since a sampler's `len` may be absent or wrong. How far it is drawn
ahead depends on the step alone, so a sampler that shares a generator with the trainer gives the
same ids in every run.
"""

from __future__ import annotations

import array
import collections
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import FeedlineError, SpecError, StateError
from feedline.fields import Array
from feedline.loader.cursor import Cursor, Steps, as_damaged
from feedline.loader.sampler_state import OWN, SamplerState, States, nested
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits

# The steps of an epoch, as far as its cursor knows.
ENDLESS = 1 << 40
# It is drawn ahead by this many steps, and by more if those have few ids.
_AHEAD_STEPS, _AHEAD_IDS, _MOST_AHEAD_STEPS = 2 * limits.CREDIT, 4096, 1024
_REPLAYED_AT_ONCE = 1024

# What a sampler yields: an id, or a batch of them.
Item = Any


@dataclass(frozen=True, eq=False)
class Sampling:
    """A `sampler=` or a `batch_sampler=`."""

    sampler: Any
    gives_batches: bool
    # Called as each pass begins, with whether it is the first. torch's loader draws a seed there.
    on_pass: Callable[[bool], object] = bool

    def __post_init__(self) -> None:
        is_iterable = hasattr(self.sampler, "__iter__") or hasattr(self.sampler, "__getitem__")
        if not is_iterable or isinstance(self.sampler, str | bytes):
            raise SpecError(f"{self.name} must be an iterable of {self._yields}")

    @property
    def name(self) -> str:
        return f"the {'batch_' * self.gives_batches}sampler ({type(self.sampler).__name__})"

    @property
    def _yields(self) -> str:
        return "lists of ids" if self.gives_batches else "ids"

    def set_epoch(self, epoch: int) -> None:
        """The outermost sampler that takes an epoch passes it on, or means not to."""
        if takers := [each for each in nested(self.sampler) if hasattr(each, "set_epoch")]:
            takers[0].set_epoch(epoch)

    def ids_in(self, given: Any) -> list[int]:
        """As Python's numbers, in a copy, since a sampler may fill the same list again."""
        try:
            ids = array.array("q", given.tolist() if hasattr(given, "tolist") else iter(given))
        except (TypeError, OverflowError):
            shown = given if self.gives_batches else next(filter(_is_no_id, given), given)
            raise SpecError(
                f"{self.name} must give {self._yields}, which are whole numbers, and it gave "
                f"{shown!r:.80}"
            ) from None
        if self.gives_batches and len(ids) > limits.LISTED_IDS:
            raise SpecError(f"{self.name} gave {len(ids)} ids; the limit is {limits.LISTED_IDS}")
        return ids.tolist()


def sampling_of(sampler: Any, batch_sampler: Any) -> Sampling | None:
    if sampler is not None and batch_sampler is not None:
        raise SpecError("give a sampler or a batch_sampler, not both")
    given = sampler if batch_sampler is None else batch_sampler
    if given is None or isinstance(given, Sampling):
        return given
    return Sampling(given, batch_sampler is not None)


def _is_no_id(value: Any) -> bool:
    return not hasattr(value, "__index__") or getattr(value, "ndim", 0) > 0


class Cut(NamedTuple):
    """How a pass is cut into one rank's batches."""

    # The items of a step, for all the ranks that share the sampler.
    items: int
    rank: int
    ranks: int
    # Whether the ranks run the same sampler and each takes a share, as a framework may have it.
    is_shared: bool
    last_batch: str
    is_blocked: bool

    def count(self, sampling: Sampling) -> int:
        """The steps of an epoch. Like the sampler's `len`, it may be a TypeError."""
        items = len(sampling.sampler)
        return items and Steps(items, self.items, 1, self.last_batch).stop


class _Step(NamedTuple):
    items: list[Item]
    # How many items, and how many ids, the pass had before.
    taken: int
    position: int
    # The rest is this rank's. A row's place decides its draws.
    ids: Array
    places: Array
    valid: int
    # Of all the ranks.
    samples: int


class _Pass:
    """One iteration of a sampler."""

    def __init__(self, sampling: Sampling, state: SamplerState, is_first: bool) -> None:
        self._sampling, self.is_first = sampling, is_first
        self.start = state.whole()
        # In torch's order, which has a plain sampler within a batch sampler.
        if not sampling.gives_batches:
            sampling.on_pass(is_first)
        self._iterator: Iterator[Item] = state.watching(partial(iter, sampling.sampler))
        if sampling.gives_batches:
            sampling.on_pass(is_first)
        self.is_only_one = self._iterator is sampling.sampler and not state.has_own
        self.drawn, self.has_ended = 0, False
        self._digest = hashlib.sha256()
        # What it has drawn and not given out, and its first step, which pads its last.
        self.ahead: list[Item] = []
        self.head: list[Item] = []
        # Whether `start` leads to all that it has drawn.
        self.is_whole = True

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    def take(self, count: int) -> list[Item]:
        """Fewer only at its end."""
        if len(self.ahead) < count and not self.has_ended:
            drawn = itertools.islice(self._iterator, wanted := count - len(self.ahead))
            if self._sampling.gives_batches:
                items: list[Item] = list(map(self._sampling.ids_in, drawn))
                flat = [each for batch in items for each in (len(batch), *batch)]
            else:
                items = flat = self._sampling.ids_in(list(drawn))
            self.drawn, self.has_ended = self.drawn + len(items), len(items) < wanted
            self._digest.update(array.array("q", flat))
            self.ahead += items
        taken, self.ahead = self.ahead[:count], self.ahead[count:]
        return taken

    def replays(self, saved: Mapping[str, Any], compares: bool) -> bool:
        """Whether it gives what a checkpoint's pass had drawn. It keeps what was not consumed."""
        self.head, taken, drawn = self.take(len(saved["head"])), saved["taken"], saved["drawn"]
        if compares and self.head != saved["head"]:
            return False
        kept = self.head[taken:]
        while self.drawn < drawn and not self.has_ended:
            first = self.drawn
            kept += self.take(min(drawn - first, _REPLAYED_AT_ONCE))[max(0, taken - first) :]
        self.ahead = kept
        return bool(self.digest == saved["digest"] if compares else self.drawn > taken)


class Listing:
    """It outlasts a Loader's connections. Only the trainer's thread uses it."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling, self._state = sampling, SamplerState(sampling.sampler)
        self._pass: _Pass | None = None
        self._cut: Cut | None = None
        # The steps that are drawn, from the last one that was delivered: a peek goes back to it.
        self._steps: collections.deque[_Step] = collections.deque()
        self._epoch = self._first = self._ids = self._size = self._delivered = 0
        # The items and the ids of the pass, up to the end of those steps.
        self._taken = self._position = 0
        # What the sampler raised. It is raised in turn at the step that it was drawn for.
        self._failure: Exception | None = None
        self._has_begun = self._may_be_spent = False

    @classmethod
    def of(cls, sampling: Sampling | None) -> Listing | None:
        return None if sampling is None else cls(sampling)

    def seek(
        self, cursor: Cursor, cut: Cut, size: int, is_new_loop: bool = False
    ) -> tuple[int, bool]:
        """Draws ahead. Gives the steps left, up to 2, and whether earlier requests are void."""
        earlier, is_void = self._pass, cut != self._cut
        if earlier is not None and (is_void or earlier.is_only_one):
            is_kept = cursor.epoch == self._epoch or not self._steps
            if is_void or not is_kept:
                self._put_back(cursor.step if is_kept else self._delivered + 1)
                self._epoch, self._first, is_void = cursor.epoch, cursor.step * is_kept, True
            if earlier.is_only_one and earlier.has_ended and not (self._steps or earlier.ahead):
                raise SpecError(
                    f"{self.sampling.name} is an iterator, and is used up. For several epochs, "
                    "give a list, or an object whose __iter__ begins again"
                )
        self._cut, self._size = cut, size
        is_over = cursor.epoch != self._epoch or cursor.step < self._first
        is_again = is_new_loop and not cursor.step and not (earlier and earlier.is_only_one)
        if earlier is None or is_over or is_again:
            self._begin(cursor.epoch)
            is_void = True
        self._fill(cursor.step)
        self._delivered = cursor.step
        left = self._first + len(self._steps) - cursor.step
        if self._failure is not None and left <= 0:
            raise self._failure
        return max(0, min(2, left + (self._failure is not None))), is_void

    def skipped(self, cut: Cut, size: int, cursor: Cursor, count: int) -> Cursor:
        """As `Cursor.skipped`."""
        while count and self.seek(cursor, cut, size)[0]:
            target = cursor.advanced(count)
            if self.seek(target, cut, size)[0]:
                return target
            count, cursor = (
                target.step - self._first - len(self._steps),
                cursor.at(cursor.epoch + 1),
            )
        return cursor

    def available(self, cursor: Cursor, count: int) -> int:
        """How many of these steps are drawn, and fit in one request."""
        steps = self._from(cursor, count)
        totals = itertools.accumulate(len(each.ids) for each in steps)
        return sum(total <= limits.LISTED_IDS for total in totals)

    def listed(self, cursor: Cursor, count: int) -> pb.Listed:
        steps = self._from(cursor, count)
        return pb.Listed(
            ids=np.concatenate([each.ids for each in steps]).astype("<i8", copy=False).tobytes(),
            places=np.concatenate([each.places for each in steps]).astype("<u8").tobytes(),
            sizes=[len(each.ids) for each in steps],
            valid=[each.valid for each in steps],
        )

    def samples_at(self, cursor: Cursor) -> int:
        """Of all the ranks. One whose sampler is its own takes the others' batches to be alike."""
        return self._steps[cursor.step - self._first].samples

    def valid_at(self, cursor: Cursor) -> int:
        return self._steps[cursor.step - self._first].valid

    @property
    def last_samples(self) -> int:
        """Those of the last step that is drawn, on all the ranks."""
        return self._steps[-1].samples

    def to_state(self, cursor: Cursor, cut: Cut, size: int) -> dict[str, Any]:
        state, own = self._state, self._pass
        is_inside = cursor.step > 0 or bool(own and own.is_only_one)
        if cursor.step:
            self._reach(cursor, cut, size)
            own = self._pass
        if is_inside and self._failure is not None:
            raise StateError(f"{self.sampling.name} has failed in this epoch: {self._failure!r}")
        is_begun = own is not None and cursor.epoch == self._epoch and not cursor.step
        saved: dict[str, Any] = {
            "rank": None if cut.is_shared else cut.rank,
            "batches": self.sampling.gives_batches,
            # An epoch that was begun, and has had no step, begins again.
            "now": state.changed(
                own.start if own and is_begun and not is_inside else state.whole()
            ),
        }
        if own is not None and is_inside:
            step = cursor.step if cursor.epoch == self._epoch else self._delivered + 1
            left = list(itertools.islice(self._steps, step - self._first, None))
            taken, position = left[0][1:3] if left else (self._taken, self._position)
            saved["pass"] = {
                "start": state.changed(own.start) if own.is_whole else None,
                "is_first": own.is_first,
                "head": own.head,
                "drawn": own.drawn,
                "digest": own.digest,
                "taken": taken,
                "position": position,
            }
            if state.has_own:
                ahead = [item for each in left for item in each.items] + own.ahead
                saved["pass"] |= {"ahead": ahead, "has_ended": own.has_ended}
        return saved

    def load(self, saved: Mapping[str, Any], cursor: Cursor, cut: Cut) -> None:
        """If it raises, the sampler and the generators are as they were."""
        state, before = self._state, self._state.whole()
        try:
            with as_damaged():
                now, inside = dict(saved["now"]), saved.get("pass")
                is_own = saved["rank"] == (None if cut.is_shared else cut.rank)
                self._check_fits(saved, is_own, now)
                now = now if is_own else state.without_lists(now)
                start = inside and (inside["taken"] + 0, inside["position"] + 0)
            own = self._resumed(inside, now, is_own) if inside else None
            generators = state.generators_in(before)
            with as_damaged():
                state.restore({name: before[name] for name in generators} | now, own is None)
        except BaseException:
            state.restore(before)
            raise
        state.used |= state.generators_in(now)
        self._reset(own, cursor.epoch, cursor.step, *start or (0, 0))
        self._cut, self._has_begun = cut, self._has_begun or cursor.epoch > 0 or bool(own)
        self._may_be_spent = state.has_own and (own is None or own.has_ended)

    def _check_fits(self, saved: Mapping[str, Any], is_own: bool, now: States) -> None:
        if saved["batches"] != self.sampling.gives_batches:
            raise StateError(
                f"this state is from a {'batch_' * saved['batches']}sampler, and the Loader has "
                f"{self.sampling.name}. Give it that again, or begin an epoch with set_epoch()"
            )
        if not is_own and (self._state.generators_in(now) or OWN in now):
            whose = "shared among ranks" if saved["rank"] is None else f"rank {saved['rank']}'s own"
            raise StateError(
                f"this state is from a sampler that was {whose}, so this rank would repeat "
                "another's samples. Have each rank save and load its own state_dict()"
            )

    def _resumed(self, saved: Mapping[str, Any], now: States, is_own: bool) -> _Pass:
        """Another rank's sampler gave other ids, so only that rank can compare them."""
        state = self._state
        with as_damaged():
            # A sampler's own state may hold its place, or only what an epoch begins from.
            starts = [saved["start"], *[now] * ("ahead" in saved)]
            given = {key: saved[key] for key in ("head", "taken", "drawn", "digest")}
            is_first = saved["is_first"]
        for start in (each for each in starts if each is not None):
            with as_damaged():
                state.restore(start if is_own else state.without_lists(start))
            if (own := _Pass(self.sampling, state, is_first)).replays(given, is_own):
                return own
        if not (state.has_own and "ahead" in saved):
            raise StateError(
                f"{self.sampling.name} does not give the ids again that it gave before this "
                "checkpoint, so its epoch cannot go on. Seed it, and give it a generator that "
                "nothing else draws from, or else state_dict() and load_state_dict(). If your loop "
                "changes it, as with new weights, do that for this epoch before loading. To begin "
                "an epoch instead, use set_epoch()"
            )
        state.restore(now)
        own = _Pass(self.sampling, state, is_first)
        own.ahead, own.head, own.has_ended = saved["ahead"][:], saved["head"], saved["has_ended"]
        own.drawn, own.is_whole = saved["drawn"], False
        return own

    def _reach(self, cursor: Cursor, cut: Cut, size: int) -> None:
        """For a checkpoint after a jump, which nothing has been drawn for."""
        is_drawn = self._first <= cursor.step <= self._first + len(self._steps)
        if self._pass is None or cursor.epoch != self._epoch or not is_drawn:
            self.seek(cursor, cut, size)

    def _from(self, cursor: Cursor, count: int) -> list[_Step]:
        first = cursor.step - self._first
        if cursor.epoch != self._epoch or first < 0:
            return []
        return list(itertools.islice(self._steps, first, first + count))

    def _begin(self, epoch: int) -> None:
        self._pass = None
        self._reset(_Pass(self.sampling, self._state, not self._has_begun), epoch)
        self._has_begun = True
        self._state.watching(partial(self._fill, 0))
        # A state from an epoch's end may make a sampler go on there, with nothing left.
        was_spent, self._may_be_spent = self._may_be_spent and not self._steps, False
        if was_spent and self._failure is None:
            self._begin(epoch)

    def _reset(
        self, own: _Pass | None, epoch: int, step: int = 0, taken: int = 0, position: int = 0
    ) -> None:
        self._steps.clear()
        self._pass, self._epoch, self._first, self._delivered = own, epoch, step, step - 1
        self._taken, self._position, self._ids, self._failure = taken, position, 0, None

    def _put_back(self, step: int) -> None:
        """Those from this one on, so that they are cut again."""
        assert self._pass is not None
        left = list(itertools.islice(self._steps, max(0, step - self._first), None))
        self._pass.ahead[:0] = [item for each in left for item in each.items]
        place = left[0][1:3] if left else (self._taken, self._position)
        self._reset(self._pass, self._epoch, step, *place)

    def _fill(self, step: int) -> None:
        steps, own, cut = self._steps, self._pass, self._cut
        assert own is not None
        assert cut is not None
        while True:
            while steps and self._first < step - 1:
                self._first, self._ids = self._first + 1, self._ids - len(steps.popleft().ids)
            count = self._first + len(steps) - step
            is_enough = count >= (_AHEAD_STEPS if self._ids >= _AHEAD_IDS else _MOST_AHEAD_STEPS)
            if is_enough or self._failure is not None:
                return
            try:
                items = own.take(cut.items)
                if not items or (len(items) < cut.items and cut.last_batch == "drop"):
                    return
                own.head = own.head or items
                steps.append(made := self._step_of(items, own.head, cut))
                self._ids += len(made.ids)
            except Exception as error:  # A generator that has raised would seem to have ended.
                self._failure = error
            except BaseException:
                self._failure = FeedlineError(
                    f"{self.sampling.name} was interrupted; begin an epoch, or load a checkpoint"
                )
                raise

    def _step_of(self, items: list[Item], head: list[Item], cut: Cut) -> _Step:
        rank, ranks = (cut.rank, cut.ranks) if cut.is_shared else (0, 1)
        first, is_padded = self._position, cut.last_batch == "pad"
        if self.sampling.gives_batches:
            # Every rank must take the step, so one with no batch repeats another's.
            ids = items[rank] if rank < len(items) else head[(rank - len(items)) % len(head)]
            total, valid = sum(map(len, items)), len(ids) * (rank < len(items))
            rows = sum(map(len, items[:rank])) + np.arange(len(ids))
            chosen = np.array(ids, np.int64)
        else:
            total = len(items)
            size = cut.items if is_padded else max(total, ranks)
            every = np.array([*items, *itertools.islice(itertools.cycle(head), size - total)])
            rows = np.arange(size)
            rows = np.array_split(rows, ranks)[rank] if cut.is_blocked else rows[rank::ranks]
            chosen, valid = every[rows].astype(np.int64), int(np.searchsorted(rows, total))
        if len(wrong := chosen[chosen.view(np.uint64) >= self._size]):
            raise SpecError(
                f"{self.sampling.name} gave the id {wrong[0]}, and the data's ids are from 0 to "
                f"{self._size - 1}"
            )
        # The same id on two ranks has other draws too.
        places = (first + rows).astype(np.uint64) + np.uint64((cut.rank - rank) * limits.SAMPLES)
        samples = total * (cut.ranks // ranks)
        step = _Step(items, self._taken, first, chosen, places, valid, samples)
        self._taken, self._position = self._taken + len(items), first + total
        return step
