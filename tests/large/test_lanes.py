"""The order by blocks."""

import collections

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.v1.worker_pb2 import Order
from feedline_server.ordering.lanes import Lanes, spread


def lanes_of(starts, size=1 << 20, **order):
    return Lanes(Order(**{"shuffle": True, "lanes": 1} | order), np.asarray(starts), size)


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=90),
    st.integers(1, 9),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 1 << 20, 1 << 34]),
)
def test_it_is_a_permutation(blocks, count, shuffle, is_contiguous, size):
    starts, total = np.cumsum([0, *blocks]), sum(blocks)
    order = {"lanes": count, "shuffle": shuffle, "contiguous_shards": count * is_contiguous}
    ids = lanes_of(starts, size, **order).ids_at(3, np.arange(total))
    assert sorted(ids) == list(range(total))
    if is_contiguous:
        runs = np.array_split(np.arange(total), count)
        assert all(sorted(ids[lane::count]) == list(runs[lane]) for lane in range(count))


def test_only_the_blocks_at_the_cuts_are_in_two_lanes():
    ids = lanes_of(np.arange(0, 100_001, 100), lanes=7).ids_at(0, np.arange(100_000))
    owners = collections.Counter(b for lane in range(7) for b in set(ids[lane::7] // 100))
    assert len(owners) == 1000 and owners.total() <= 1006


def test_a_window_has_a_bounded_size_and_every_class_of_data_that_is_stored_by_class():
    lanes = lanes_of(np.arange(0, 200_001, 100), 2000 * (8 << 20), lanes=2)
    ids = lanes.ids_at(0, np.arange(0, 200_000, 2))
    windows = np.split(ids, lanes.windows[1:])
    counts = [len(set(each // 100)) for each in windows]
    assert counts[:3] == [4, 8, 16] and max(counts) <= 34 and counts[-1] >= 30
    for window in windows[3:]:
        shares = np.bincount(window // 20_000, minlength=10) / len(window)
        assert shares.min() > 0.05 and shares.max() < 0.16


def test_each_block_is_as_likely_to_come_first():
    firsts = np.bincount([spread(12, np.uint64(key))[0] for key in range(3000)])
    assert len(firsts) == 12 and firsts.min() > 150 and firsts.max() < 420


def test_it_never_changes():
    lanes = lanes_of(np.arange(0, 10_001, 10), lanes=3, seed=7)
    assert lanes.ids_at(2, np.array([0, 1, 2, 3, 5000, 9999])).tolist() == [
        3728,
        4486,
        5413,
        8224,
        6577,
        4283,
    ]
