"""The arithmetic of a plan, against exact fractions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.wire.stream import Part, Plan, Stage
from feedline_server.ordering.order import permute, unpermute
from feedline_server.ordering.stream import LaneMatching, Trees


def plan_of(*stages):
    parts = tuple(Part(str(n), n, "", 1000) for n in range(len(stages[-1][1])))
    return Plan.of(Plan(parts, tuple(Stage(f, tuple(w), *more) for f, w, *more in stages)).text)


def weights(count):
    each = st.one_of(st.integers(0, 5), st.floats(1e-4, 1))
    return st.lists(each, min_size=count, max_size=count).filter(any)


schedules = st.integers(1, 12).flatmap(
    lambda count: st.lists(st.tuples(st.integers(1, 60), weights(count)), min_size=1, max_size=8)
)


@settings(max_examples=150)
@given(schedules)
def test_each_count_stays_near_its_share_through_a_schedule(schedule):
    firsts = [0, *itertools.accumulate(length for length, _ in schedule)]
    plan = plan_of(*zip(firsts, (own for _, own in schedule), strict=False))
    each = np.concatenate([np.tile(np.divide(own, sum(own)), (n, 1)) for n, own in schedule])
    parts, counts = (trees := Trees.of(plan)).locate(positions := np.arange(firsts[-1]))
    taken = np.eye(each.shape[1])[parts].cumsum(axis=0)
    assert each[positions, parts].all()
    assert (taken[positions, parts] == counts + 1).all()
    assert np.abs(taken - each.cumsum(axis=0)).max() <= max(
        1, math.log2(each.shape[1]) * (each.shape[1] > 3)
    )
    for part in range(each.shape[1]):
        assert (trees.positions_of(part, counts[parts == part]) == positions[parts == part]).all()
        assert plan.count_at(part, firsts[-1]) == taken[-1, part]


@settings(max_examples=50)
@given(st.integers(2, 100).flatmap(weights), st.integers(0, (1 << 48) - 100))
def test_the_client_and_the_worker_agree_far_into_a_stream(own, position):
    plan = plan_of((0, own))
    parts, counts = Trees.of(plan).locate(positions := position + np.arange(50))
    for at, part, count in zip(positions.tolist(), parts.tolist(), counts.tolist(), strict=True):
        assert (plan.count_at(part, at), plan.count_at(part, at + 1)) == (count, count + 1)
        share = at * Fraction(own[part]) / sum(map(Fraction, own))
        assert abs(count - share) <= max(1, math.log2(len(own)))


def test_checkpoints_depend_on_these_values():
    parts, _ = Trees.of(plan_of((0, [5, 3, 2]), (6, [1, 0, 1]))).locate(np.arange(12))
    assert parts.tolist() == [1, 0, 2, 0, 1, 0, 0, 2, 0, 2, 0, 2]


@pytest.mark.parametrize("size", [1, 2, 17, 1000])
def test_a_permutation_is_undone(size):
    given = np.full(size, size), np.full(size, 7, np.uint64)
    assert unpermute(permute(np.arange(size), *given), *given).tolist() == list(range(size))


@pytest.mark.parametrize(
    ("own", "lanes", "ranks"), [([1], 8, 8), ([7, 3], 8, 4), ([5, 2, 4], 12, 3)]
)
def test_a_rank_keeps_to_its_own_lanes_among_other_parts(own, lanes, ranks):
    trees, counts = Trees.of(plan_of((0, own))), np.arange(size := 24_000)
    indices = (matching := LaneMatching(trees, 0, size, lanes)).indices_at(counts)
    assert sorted(indices) == counts.tolist()
    assert (matching.counts_of(0, indices) == counts).all()
    owners = trees.positions_of(0, counts) % ranks
    most = sum(np.bincount(owners[indices % lanes == lane]).max() for lane in range(lanes))
    assert most > 0.75 * size


def test_a_change_of_weights_alters_no_earlier_lane():
    before, after = plan_of((0, [7, 3])), plan_of((0, [7, 3]), (1000, [1, 4], True))
    counts = np.arange(2048)
    one, other = (LaneMatching(Trees.of(p), 0, 5000, 8).indices_at(counts) for p in (before, after))
    assert (one == other).all()
