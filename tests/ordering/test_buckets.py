"""The order in which each batch has one bucket, with no images."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.v1.worker_pb2 import Order
from feedline.wire.buckets import LAST_BATCHES
from feedline_server.ordering.buckets import EMPTY, Bucketing
from feedline_server.ordering.order import ids_at
from feedline_server.ordering.records import IdMap


def bucketing_of(buckets):
    def plain(order, epoch, places):
        return ids_at(order, epoch, len(buckets), places.astype(np.int64))

    return Bucketing(IdMap(len(buckets)), buckets.__getitem__, np.ones((9, 2), int)), plain


def order_of(bucketing, step, ranks, rest, earlier=(), lanes=0):
    cut = {"bucket_step": step, "bucket_ranks": ranks, "bucket_rest": rest, "earlier": earlier}
    return Order(seed=3, shuffle=True, lengths_digest=bucketing.digest, lanes=lanes, **cut)


CUTS = st.tuples(
    st.integers(1, 5), st.integers(1, 4), st.integers(0, 3), st.sampled_from(LAST_BATCHES[:2])
)


@settings(max_examples=80)
@given(st.integers(1, 120), st.lists(st.tuples(CUTS, st.floats(0, 1)), min_size=1, max_size=4))
def test_each_sample_comes_once_in_a_batch_of_its_bucket_through_any_resumes(size, runs):
    buckets = np.random.default_rng(size).geometric(0.4, size).clip(max=8)
    (bucketing, plain), earlier, seen, position = bucketing_of(buckets), [], [], 0
    for number, ((each, ranks, odd, rest), share) in enumerate(runs, 1):
        step = each * ranks + odd % ranks
        order = order_of(bucketing, step, ranks, rest, earlier, lanes=size % 3)
        arranged, left = bucketing.arranged(order, 1, plain), size - len(seen)
        steps, spare = divmod(bucketing.count(order, 1, plain) - position, step)
        assert not spare and len(arranged.places) == steps * step
        for row in range(steps if number == len(runs) else int(share * steps)):
            positions = np.arange(position, position := position + step)
            for rank in range(ranks):
                places = arranged.places[positions[positions % ranks == rank] - arranged.origin]
                assert rest == "partial" or EMPTY not in places
                own = set(buckets[plain(order, 1, places[places != EMPTY])])
                assert own <= {arranged.buckets[row, rank]}
                assert own or each == 1 or not len(arranged.times), (left, step, ranks)
            assert rest == "partial" or len(set(arranged.buckets[row])) == 1
            seen += plain(order, 1, arranged.places_at(positions)).tolist()
        earlier += [step, ranks, LAST_BATCHES.index(rest), position]
        if len(seen) == size:
            break
    assert sorted(seen) == list(range(size))


def test_the_order_is_the_one_that_checkpoints_count_on():
    bucketing, plain = bucketing_of(np.array([0, 1, 1, 0, 2, 1, 1, 0, 1, 1, 0, 1, 1, 0]))
    places = bucketing.arranged(order := order_of(bucketing, 4, 2, "partial"), 0, plain).places
    ids = np.where(places == EMPTY, EMPTY, plain(order, 0, places.clip(0)))
    assert ids.reshape(-1, 4).tolist() == [
        [6, 11, 2, 8],
        [7, 3, 0, 10],
        [1, 12, 9, 5],
        [4, 13, -1, -1],
    ]
