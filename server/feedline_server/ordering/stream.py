"""From a position of a stream to a part's count, and from that to one of its samples.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import bisect
import copy
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from feedline.fields import Array, indices_in_runs, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits
from feedline.wire.stream import PLACES, Plan
from feedline_server.jit.compiled import compiled, lean, signed
from feedline_server.ordering.budgets import Budgeting, Groups
from feedline_server.ordering.records import by_part

_UNIT = 2.0**-PLACES
# No count is reached later than this.
_NEVER = 2 * limits.SAMPLES
# Of the samples of each lane that are matched to positions together.
_MATCHED = 256


class Trees(NamedTuple):
    """A plan's, with a row for each stage."""

    firsts: Array
    leaves: Array
    ratios: Array
    phases: Array
    counts: Array

    @classmethod
    def of(cls, plan: Plan) -> Trees:
        arrays = np.zeros((3, len(plan.stages), len(plan.parts)), np.int64)
        for stage, tree in enumerate(plan.trees):
            arrays[:, stage, : len(tree.counts)] = tree
        firsts = np.array([stage.first for stage in plan.stages], np.int64)
        return cls(firsts, np.array([len(tree.counts) for tree in plan.trees], np.int64), *arrays)

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """Each one's part, and how many that has had before it."""
        return _locate(self, np.searchsorted(self.firsts, positions, "right") - 1, positions)

    def positions_of(self, part: int, counts: Array, stage_of: Array | None = None) -> Array:
        """The inverse. With `stage_of`, it is as if the stages of those counts never ended."""
        own = self.counts[:, part]
        stages = np.searchsorted(own, counts if stage_of is None else stage_of, "right") - 1
        return _positions_of(self, stages, part, counts)


@lean
def _on_right(count: int, ratio: int, phase: int) -> int:
    """As a Tree's. The products may wrap around, but their difference is small."""
    guess = signed((float(count) * ratio + phase) * _UNIT)
    wrapped = np.uint64(count) * np.uint64(ratio) + np.uint64(phase)
    excess = signed(wrapped - (np.uint64(guess) << np.uint64(PLACES)))
    return min(max(guess + (excess >> PLACES), 0), count)


@compiled
def _locate(trees: Trees, stages: Array, positions: Array) -> tuple[Array, Array]:
    parts, counts = np.empty_like(positions), np.empty_like(positions)
    for row, stage in enumerate(stages):
        node, count = 1, positions[row] - trees.firsts[stage]
        while node < trees.leaves[stage]:
            ratio, phase = trees.ratios[stage, node], trees.phases[stage, node]
            right = _on_right(count, ratio, phase)
            turn = _on_right(count + 1, ratio, phase) - right
            node, count = 2 * node + turn, right if turn else count - right
        parts[row] = part = node - trees.leaves[stage]
        counts[row] = trees.counts[stage, part] + count
    return parts, counts


@compiled
def _positions_of(trees: Trees, stages: Array, part: int, counts: Array) -> Array:
    positions = np.full(len(counts), _NEVER)
    for row, stage in enumerate(stages):
        if part >= trees.leaves[stage]:
            continue
        node, count = trees.leaves[stage] + part, counts[row] - trees.counts[stage, part]
        while node > 1:
            ratio, phase = trees.ratios[stage, node // 2], trees.phases[stage, node // 2]
            low, high = count, _NEVER
            while low < high:
                middle = (low + high) // 2
                right = _on_right(middle + 1, ratio, phase)
                if (right if node % 2 else middle + 1 - right) > count:
                    high = middle
                else:
                    low = middle + 1
            node, count = node // 2, low
        positions[row] = trees.firsts[stage] + count
    return positions


class LaneMatching:
    """Rearranges a part's pass a little, so that a position with one remainder has one lane.

    The other parts' positions lie between this one's, so its turns would reach every rank with
    every lane. Each run of its counts is matched by where the stage of the run's first has them. So
    a later change of weights cannot alter a run that has begun.
    """

    def __init__(self, trees: Trees, part: int, size: int, lanes: int) -> None:
        self._trees, self._part, self._size, self._length = trees, part, size, lanes * _MATCHED
        # Remainders that fall on one rank of any number that divides the lanes become neighbours.
        numbers, self._ranks, rest = np.arange(lanes), np.zeros(lanes, np.int64), lanes
        while rest > 1:
            factor = next(each for each in range(2, rest + 1) if not rest % each)
            numbers, digits = np.divmod(numbers, factor)
            self._ranks, rest = self._ranks * factor + digits, rest // factor
        self._matched = functools.lru_cache(16)(self._match)

    def indices_at(self, counts: Array) -> Array:
        """Where in its pass's order each count's sample is."""
        return self._through(counts, False) % self._size

    def counts_of(self, passes: int, indices: Array) -> Array:
        return self._through(passes * self._size + indices, True)

    def _through(self, counts: Array, is_inverse: bool) -> Array:
        found = np.empty_like(counts)
        for first, rows in by_part(counts - counts % self._size % self._length):
            found[rows] = first + self._matched(first)[is_inverse][counts[rows] - first]
        return found

    def _match(self, first: int) -> tuple[Array, Array]:
        run, lanes = np.arange(min(self._length, self._size - first % self._size)), len(self._ranks)
        positions = self._trees.positions_of(self._part, first + run, np.full_like(run, first))
        counts, indices = (
            np.argsort(self._ranks[each % lanes], kind="stable") for each in (positions, run)
        )
        return indices[counts.argsort()], counts[indices.argsort()]


class _Stretch(NamedTuple):
    """A part's counts from `first` on, while one budget holds."""

    first: int
    # Where they begin, and the order of that pass, which may have had other budgets.
    passes: int
    position: int
    order: pb.Order


class GroupedPart:
    """Under a budget, a part's count is of groups. A new budget groups the rest of a pass anew."""

    def __init__(self, plan: Plan, part: int, order: pb.Order, budgeting: Budgeting) -> None:
        budgeting.check_lengths(order)
        self._budgeting, self._stretches = budgeting, list[_Stretch]()
        for stage in plan.stages:
            last, count = self._stretches[-1:], plan.count_at(part, stage.first)
            if last and last[0].order.budget == stage.budget:
                continue
            (own := copy.copy(order)).budget, passes, position = stage.budget, 0, 0
            if count:
                ((_, before, passes, (position,)),) = self._runs(np.array([count]))
                own.earlier.extend([*before.earlier, before.budget, position] if position else ())
            self._stretches.append(_Stretch(count, passes, int(position), own))

    def at(self, counts: Array) -> tuple[Array, Array]:
        """The ids of these groups, one group after another, and their sizes."""
        sizes, found = np.empty_like(counts), []
        for rows, groups, order, passes, positions in self._groups(counts):
            ids, sizes[rows] = groups.at(order, passes, positions)
            found.append((rows, ids))
        offsets, every = offsets_of(sizes), np.empty(sizes.sum(), np.int64)
        for rows, ids in found:
            every[indices_in_runs(offsets[rows], sizes[rows])] = ids
        return every, sizes

    def sizes_at(self, counts: Array) -> Array:
        sizes = np.empty_like(counts)
        for rows, groups, order, passes, positions in self._groups(counts):
            sizes[rows] = groups.sizes_at(order, passes, positions)
        return sizes

    def _groups(self, counts: Array) -> Iterator[tuple[Array, Groups, pb.Order, int, Array]]:
        for rows, order, passes, positions in self._runs(counts):
            origin, groups = self._budgeting.groups_of(order, passes)
            yield rows, groups, order, passes, positions - origin

    def _runs(self, counts: Array) -> Iterator[tuple[Array, pb.Order, int, Array]]:
        """For each pass among these: their rows, its order and number, and their positions."""
        firsts = [each.first for each in self._stretches]
        numbers = np.array([bisect.bisect_right(firsts, count) - 1 for count in counts.tolist()])
        for number, rows in by_part(numbers):
            first, passes, position, order = self._stretches[number]
            places = counts[rows] - first + position
            is_first = places < (length := self._budgeting.count(order, passes))
            if is_first.any():
                yield rows[is_first], order, passes, places[is_first]
            if is_first.all():
                continue
            (whole := copy.copy(order)).ClearField("earlier")
            more, places = np.divmod(places[~is_first] - length, self._budgeting.count(whole, 0))
            for count, own in by_part(more):
                yield rows[~is_first][own], whole, passes + 1 + count, places[own]
