"""Makes whole steps of a torch data set, in one of the processes for users' code.

Seeding the generators for a sample takes longer than making a small one. So a generator is seeded
for each sample only once the code has been seen to draw from it, and that work is then done again.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from feedline_server.usercode.policy import WHOLE_STEP
from feedline_server.usercode.seeding import for_torch, seed_all, self_seeding, slow_states

# A row of the request, its record and its seed.
_Item = tuple[int, int, int]
_Failures = dict[int, str]
_Result = TypeVar("_Result")


class Steps:
    """`collator` is the client's. `fault` gives the reason for the exception in hand, or raises."""

    def __init__(
        self, collator: Any, own: list[Any], place: memoryview, fault: Callable[[Exception], str]
    ) -> None:
        self._collator, self._own, self._place, self._fault = collator, own[:], place, fault
        self._sample, self._together = collator.sample, collator.together
        self._torch = sys.modules["torch"].default_generator
        # Whether it draws from torch's generator, and whether from any other.
        self._draws_from_torch = self._draws = bool(own) or "mxnet" in sys.modules
        self._is_new = True
        self._find_generators()

    def made(
        self, records: list[int], seeds: list[int], ends: list[int], failures: _Failures
    ) -> list[list[Any]]:
        """The bytes of each step, in parts. `failures` has the rows not to try, and gains more."""
        items = list(zip(itertools.count(), records, seeds))
        steps = [items[start:stop] for start, stop in itertools.pairwise([0, *ends])]
        if self._is_new and items:
            self._is_new = False
            self._rehearse(next(filter(None, steps)), dict(failures))
        return self._settled(
            lambda found: [self._parts_of(each, found) for each in steps], failures
        )

    def _rehearse(self, items: list[_Item], failures: _Failures) -> None:
        """Most code that draws does so for every sample, and may make a generator at the first."""
        self._settled(lambda found: self._samples(items[:1], found), failures)
        self._find_generators()
        if self._collator.may_have_state:
            self._collator.look_for_state(lambda: self._parts_of(items, failures))

    def _find_generators(self) -> None:
        """Each process has a copy of the code's own, and so would draw what the others do."""
        found = {id(each): each for each in (*self._own, *self_seeding([self._collator], 5, True))}
        if found:
            self._own, self._draws, self._draws_from_torch = [*found.values()], True, True

    def _settled(self, work: Callable[[_Failures], _Result], failures: _Failures) -> _Result:
        while True:
            if not self._draws:
                seed_all(0, [])
            unused, found = self._draws or slow_states(), dict(failures)
            made = work(found)
            if self._draws or unused == slow_states():
                failures.update(found)
                return made
            self._draws = self._draws_from_torch = True

    def _seed(self, seed: int) -> None:
        if self._draws:
            seed_all(seed, self._own)
        else:
            self._torch.manual_seed(for_torch(seed))

    def _parts_of(self, items: list[_Item], failures: _Failures) -> list[Any]:
        if (samples := self._samples(items, failures)) is None:
            return []
        self._place[0] = WHOLE_STEP
        self._seed(items[0][2] ^ 1)
        try:
            parts: list[Any] = self._collator.collated(samples)
        except Exception:
            # The trainer then calls the function, and so raises its own kind of error. The samples
            # are made again, as it may have changed them.
            parts = self._collator.uncollated(self._samples(items, failures))
        return parts

    def _samples(self, items: list[_Item], failures: _Failures) -> Any:
        """None if all have failed."""
        if not (left := [each for each in items if each[0] not in failures] if failures else items):
            return None
        if self._together is None:
            return self._one_by_one(left, failures) or None
        self._place[0] = WHOLE_STEP
        self._seed(items[0][2])
        try:
            return self._together([record for _, record, _ in left])
        except Exception as error:
            reason, known = self._fault(error), len(failures)
        for self._place[0], record, seed in left:
            self._seed(seed)
            try:
                self._together([record])
            except Exception as error:
                failures[self._place[0]] = self._fault(error)
        if len(failures) == known:
            failures.update((row, reason) for row, _, _ in left)
        return self._samples(items, failures)

    def _one_by_one(self, items: list[_Item], failures: _Failures) -> list[Any]:
        sample, place, samples, seeds_each = self._sample, self._place, [], self._draws_from_torch
        failed: _Failures = {}
        self._seed(items[0][2])
        unused = None if seeds_each else self._torch.get_state()
        for place[0], record, seed in items:
            if seeds_each:
                self._seed(seed)
            try:
                samples.append(sample(record))
            except Exception as error:
                failed[place[0]] = self._fault(error)
        if unused is None or unused.equal(self._torch.get_state()):
            failures.update(failed)
            return samples
        self._draws_from_torch = True
        return self._one_by_one(items, failures)
