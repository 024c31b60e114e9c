import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.v1.worker_pb2 import Order
from feedline_server.ordering.order import Buckets, ids_at
from support import coco_file, encode, picture, shared, text_file, write_files

LENGTHS = np.random.default_rng(0).geometric(0.1, 403)


def buckets(lengths, step, ranks, shuffle=True):
    order = Order(shuffle=shuffle, bucket_by="tokens", bucket_step=step, bucket_ranks=ranks)
    return Buckets(
        order,
        len(lengths),
        lambda ids, _: (lengths[ids], lengths[ids]),
        lambda epoch, positions: ids_at(order, epoch, len(lengths), positions),
    )


def steps_of(loaders, count=None):
    steps = itertools.islice(zip(*loaders, strict=True), count)
    return [sorted(i for batch in step for i in batch.ids[batch.valid].tolist()) for step in steps]


@pytest.fixture
def pipeline(tmp_path):
    return fl.Pipeline(text_file(tmp_path / "a.txt", LENGTHS))


@given(st.integers(1, 3000), st.integers(1, 6), st.integers(0, 20), st.booleans())
def test_the_order_is_a_permutation_however_it_is_asked_for(size, ranks, extra, shuffle):
    order = buckets(
        np.random.default_rng(size).integers(1, 50, size), ranks + extra, ranks, shuffle
    )
    whole = order.ids_at(1, np.arange(size))
    assert sorted(whole) == list(range(size))
    assert order.ids_at(1, np.arange(size)[3::7]).tolist() == whole[3::7].tolist()


def test_the_order_that_checkpoints_rely_on_never_changes():
    assert buckets(np.arange(11) * 7 % 11, 4, 2).ids_at(0, np.arange(11)).tolist() == [
        2,
        5,
        0,
        8,
        3,
        9,
        7,
        4,
        1,
        6,
        10,
    ]


def test_drop_favours_no_length_and_steps_come_in_no_order():
    lengths = np.arange(103)
    epochs = np.array([buckets(lengths, 10, 2).ids_at(e, np.arange(103)) for e in range(600)])
    assert epochs[:, 100:].mean() == pytest.approx(51, abs=2)
    assert len(np.unique(epochs[:, 100:])) == 103
    assert np.abs(epochs[:, :100].reshape(600, 10, 10).mean(axis=(0, 2)) - 51).max() < 4


def test_real_text_is_padded_little_and_ranks_weigh_alike(ranks):
    source = fl.sources.TextLines(shared("text/wikitext2_test_sentences.txt"))
    loaders = ranks(4, fl.Pipeline(source), 32, bucket_by="tokens", padded=True, address=None)
    steps = list(zip(*loaders, strict=True))
    totals = np.array([[batch["tokens_lengths"].sum() for batch in step] for step in steps])
    assert 1 - totals.sum() / sum(batch["tokens"].size for step in steps for batch in step) < 0.1
    assert (totals.max(axis=1) / totals.mean(axis=1)).mean() < 1.03


@pytest.mark.parametrize("policy", ["partial", "pad", "drop"])
def test_each_sample_comes_once_in_equal_steps(ranks, pipeline, policy):
    loaders = ranks(4, pipeline, 5, bucket_by="tokens", last_batch=policy)
    seen = list(itertools.chain(*steps_of(loaders)))
    assert len(seen) == len(set(seen)) == (400 if policy == "drop" else 403)


@pytest.mark.parametrize(("world_size", "batch_size"), [(3, 8), (5, 3)])
def test_a_resume_at_another_size_gives_the_rest_once(ranks, pipeline, world_size, batch_size):
    before = ranks(2, pipeline, 12, bucket_by="tokens")
    after, fresh = (ranks(world_size, pipeline, batch_size, bucket_by="tokens") for _ in range(2))
    head = steps_of(before, 5)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    whole = head + steps_of(after)
    assert sorted(itertools.chain(*whole)) == list(range(403))
    for loader in before:
        loader.set_epoch(0)  # A loop that was left early has ended its epoch.
    assert world_size * batch_size != 24 or whole == steps_of(before)
    steps_of(fresh)
    assert steps_of(after) == steps_of(fresh)


def test_images_go_by_aspect_ratio_and_boxes_by_count(load, tmp_path):
    sizes = [(60, 20), (20, 60), (30, 30)]
    write_files(tmp_path, {f"a/{n:02}.jpg": encode(picture(n, *sizes[n % 3])) for n in range(24)})
    for batch in load(tmp_path, 4, [fl.ops.Resize(10)], bucket_by="image"):
        assert len(np.unique(batch["image"].shapes, axis=0)) == 1
    source = coco_file(tmp_path / "coco", [[(1, 1, 2, 2)] * (n % 3) for n in range(12)])
    for batch in load(fl.Pipeline(source), 4, bucket_by="boxes"):
        assert len(set(map(len, batch["boxes"]))) == 1


@pytest.mark.parametrize("options", [{"bucket_by": "token"}, {"padded": ["token"]}])
def test_a_wrong_field_lists_the_ragged_ones(load, pipeline, options):
    with pytest.raises(fl.SpecError, match="ragged fields are: tokens"):
        len(load(pipeline, 2, **options))
