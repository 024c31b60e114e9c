"""Beside Gluon's own DataLoader. It is not in parity/, as it needs MXNet's environment."""

import itertools

import mxnet as mx
import numpy as np
import pytest

import feedline.gluon

POINTS = np.random.default_rng(0).normal(size=(48, 2)).astype(np.float32)
DATA = mx.gluon.data.ArrayDataset(POINTS, np.arange(48, dtype=np.float32))


def as_rank(monkeypatch, rank, size):
    monkeypatch.setenv("HOROVOD_RANK", str(rank)), monkeypatch.setenv("HOROVOD_SIZE", str(size))


def losses(steps):
    """Each step has a batch for each rank, whose gradients are summed."""
    (net := mx.gluon.nn.Dense(1)).initialize(mx.init.One())
    trainer, seen = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1}), []
    for batches in steps:
        with mx.autograd.record():
            parts = [mx.gluon.loss.L2Loss()(net(x), y).mean() for x, y in batches]
            total = mx.nd.add_n(*parts)
        total.backward()
        trainer.step(len(batches))
        seen += [each.asscalar() for each in parts]
    return seen


def ids(batches):
    return [int(n) for _, labels in batches for n in labels.asnumpy()]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_losses_are_the_same_through_a_stop_and_a_resume(ranks):
    def ours():
        options = {"world_size": ranks, "sharding": "contiguous"}
        return [feedline.gluon.DataLoader(DATA, 4, rank=n, **options) for n in range(ranks)]

    theirs = [mx.gluon.data.DataLoader(DATA.shard(ranks, n), 4) for n in range(ranks)]
    before, after = ours(), ours()
    head = list(itertools.islice(zip(*before, strict=True), 2))
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    assert losses([*head, *zip(*after, strict=True)]) == losses(zip(*theirs, strict=True))
    (alone := feedline.gluon.DataLoader(DATA, 5)).load_state_dict(before[0].state_dict())
    assert sorted(ids(itertools.chain(*head, alone))) == list(range(48))


def test_only_a_shuffled_data_set_that_is_not_a_shard_is_sharded(monkeypatch):
    as_rank(monkeypatch, 1, 2)
    shard = DATA.shard(2, 1).transform_first(abs)
    assert ids(feedline.gluon.DataLoader(DATA, 4)) == list(range(48))
    assert sorted(ids(feedline.gluon.DataLoader(shard, 4, shuffle=True))) == list(range(24, 48))
    assert len(ids(feedline.gluon.DataLoader(DATA, 4, shuffle=True))) == 24


def test_a_data_set_that_changes_between_epochs_gives_the_new_samples():
    loader = feedline.gluon.DataLoader(rows := [(0, 0), (1, 1)], 2)
    assert ids(loader) == [0, 1]
    rows.append((2, 2))
    assert (len(loader), ids(loader)) == (2, [0, 1, 2])
