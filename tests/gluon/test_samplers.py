"""Gluon's samplers, against its own loader."""

import itertools
import json

import numpy as np
import pytest
from mxnet.gluon import contrib, data

from feedline.gluon import DataLoader

ROWS = data.ArrayDataset(np.arange(7, dtype=np.float32), np.arange(7))


def labels(batches):
    return [label.asnumpy().tolist() for _, label in batches]


@pytest.mark.parametrize("stop", [1, None])
@pytest.mark.parametrize("last_batch", ["keep", "discard", "rollover"])
def test_a_batch_sampler_gives_gluons_batches_through_a_resume(last_batch, stop):
    def made(kind):
        return kind(ROWS, batch_sampler=data.BatchSampler(data.SequentialSampler(7), 3, last_batch))

    theirs = made(data.DataLoader)
    with made(DataLoader) as before, made(DataLoader) as after:
        seen = labels(before) + labels(itertools.islice(before, stop))
        after.load_state_dict(json.loads(json.dumps(before.state_dict())))
        seen += [batch for _ in range(3 if stop else 2) for batch in labels(after)]
    assert seen == [batch for _ in range(4) for batch in labels(theirs)]


def test_fields_choose_and_order_a_pipelines_outputs_under_a_sampler(load):
    sampler = contrib.data.IntervalSampler(7, 3)
    loader = load(7, 4, kind=DataLoader, fields=["valid", "ids"], sampler=sampler)
    assert labels(loader) == list(data.BatchSampler(sampler, 4))
