import collections
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline.errors import StateError
from feedline.loader.cursor import Cursor, Schedule, Steps
from feedline.loader.cursor import Order as CursorOrder
from feedline.v1.worker_pb2 import Order
from feedline.wire.shards import largest_batch, positions_in, shard_size
from feedline_server.ordering.order import ids_at
from support import shared

POLICIES = st.sampled_from(["partial", "pad", "drop"])


def order_of(size, seed=0, epoch=0, shuffle=True, contiguous_shards=0):
    order = Order(seed=seed, shuffle=shuffle, contiguous_shards=contiguous_shards)
    return ids_at(order, epoch, size, np.arange(size)).tolist()


def spans(cursor):
    """The rest of the epoch's steps."""
    steps = cursor.current.steps
    return [(steps.start_of(k), steps.start_of(k + 1)) for k in range(cursor.step, steps.stop)]


def start(size, global_batch_size, world_size, policy):
    schedule = Schedule(CursorOrder(0, True, 0), Steps(size, global_batch_size, world_size, policy))
    return Cursor.of(0, 0, schedule, schedule)


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1), st.integers(0, 99), st.integers(0, 9))
def test_an_order_is_a_permutation(size, seed, epoch, shards):
    assert sorted(order_of(size, seed, epoch, True, shards)) == list(range(size))


def test_the_order_that_checkpoints_rely_on_never_changes():
    assert order_of(10) == [9, 7, 5, 4, 2, 3, 8, 0, 6, 1]
    assert ids_at(Order(seed=7, shuffle=True), 3, 10**9, np.arange(3)).tolist() == [
        511743608,
        939936789,
        188856625,
    ]


def test_seed_and_epoch_are_separate_inputs():
    assert order_of(50, seed=1, epoch=0) != order_of(50, seed=0, epoch=1)


def test_each_order_of_a_tiny_set_is_about_as_likely():
    counts = collections.Counter(tuple(order_of(4, epoch=epoch)) for epoch in range(4800))
    assert len(counts) == 24
    assert 150 < min(counts.values()) <= max(counts.values()) < 250


def test_neighbours_are_not_kept_together():
    order = np.array(order_of(100_000))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.015
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.015


def test_shards_are_mxnets():
    for case in json.loads(shared("recordio/shard_table.json").read_text())["cases"]:
        size, count = case["n"], case["num_shards"]
        order = order_of(size, shuffle=False, contiguous_shards=count) if size else []
        for shard, (first, length) in enumerate(case["shards"]):
            assert shard_size(size, count, shard) == length
            assert order[shard::count] == list(range(first or 0, (first or 0) + length))


@given(st.integers(1, 400), st.integers(1, 9), st.integers(0, 30), st.integers(1, 3), POLICIES)
def test_the_steps_cover_an_epoch_as_the_policy_says(size, world_size, extra, per_rank, policy):
    step_size, num_shards = world_size + extra, world_size * per_rank
    steps = spans(start(size, step_size, world_size, policy))
    batches = [
        [
            positions_in(span, range(rank, num_shards, world_size), num_shards)
            for rank in range(world_size)
        ]
        for span in steps
    ]
    end = {"partial": size, "pad": size + -size % step_size, "drop": size - size % step_size}[
        policy
    ]
    assert len(steps) == -(-end // step_size)
    assert sorted(p for step in batches for batch in step for p in batch) == list(range(end))
    for step in batches:
        sizes = [len(batch) for batch in step]
        assert max(sizes) - min(sizes) <= 1
        assert sum(sizes) <= step_size if policy == "partial" else sum(sizes) == step_size
        assert min(sizes) > 0 or size < world_size * len(steps)


def test_a_short_last_step_is_evened_with_the_one_before():
    assert spans(start(50, 24, 4, "partial")) == [(0, 24), (24, 37), (37, 50)]
    assert spans(start(52, 24, 4, "partial")) == [(0, 24), (24, 48), (48, 52)]


@given(st.integers(1, 12), st.integers(1, 30), st.data())
def test_the_largest_batch_is_the_fullest_window(num_shards, step_size, data):
    shards = sorted(data.draw(st.sets(st.integers(0, num_shards - 1))))
    windows = [positions_in([at, at + step_size], shards, num_shards) for at in range(num_shards)]
    assert largest_batch(shards, num_shards, step_size) == max(map(len, windows))


@given(st.integers(1, 300), st.data())
def test_any_chain_of_resumes_covers_the_epoch_once(size, data):
    seen, state = [], None
    while state is None or state["epoch"] == 0:
        world_size = data.draw(st.integers(1, 5))
        cursor = start(size, world_size * data.draw(st.integers(1, 9)), world_size, "partial")
        cursor = cursor.restored(state, "f") if state else cursor
        taken = spans(cursor)[: data.draw(st.integers(1, 6))]
        seen += [position for span in taken for position in range(*span)]
        state = json.loads(json.dumps(cursor.advanced(len(taken)).to_state("f")))
    assert seen == list(range(size))


@pytest.mark.parametrize("size", [37, 39, 41, 43])
def test_a_state_from_data_of_nearly_the_same_size_is_refused(size):
    state = start(40, 8, 4, "partial").advanced(2).to_state("f")
    with pytest.raises(StateError, match=f"40 samples .* the loader has {size}"):
        start(size, 8, 4, "partial").restored(state, "f")


@pytest.mark.parametrize("samples", range(37, 47))
def test_evened_ranks_resume_only_on_data_that_gave_them_that_size(samples):
    state = start(40, 12, 4, "partial").advanced(2).to_state("f")
    cursor = start(samples - samples % 3, 12, 3, "partial")
    if samples - samples % 4 == 40:
        assert spans(cursor.restored(state, "f", evened_from=samples)) == [(24, 36), (36, 40)]
    else:
        with pytest.raises(StateError, match="other data"):
            cursor.restored(state, "f", evened_from=samples)


@pytest.mark.parametrize("policy", ["partial", "pad", "drop"])
@pytest.mark.parametrize("size", range(36, 49))
def test_the_same_global_batch_gives_the_same_steps_at_any_world_size(size, policy):
    for saved_on, resumed_on in [(2, 6), (6, 2), (4, 3)]:
        before = start(size, 12, saved_on, policy)
        for cut in range(1, before.remaining):
            state = before.advanced(cut).to_state("f")
            assert (
                spans(start(size, 12, resumed_on, policy).restored(state, "f"))
                == spans(before)[cut:]
            )
