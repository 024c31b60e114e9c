import os

import keras
import pytest
import torch
from torch.utils import data

from common import EVEN, PHASE, die, evenly, points, report, rows
from feedline.torch import DataLoader

rank = int(os.environ["RANK"])
own = [(each["x"], each["label"]) for each in rows(EVEN)]


def model_of():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(3, "softmax")])
    model.compile(
        keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def ours(pipeline, **options):
    return DataLoader(pipeline, 8, fields=["x", "label"], as_tuple=True, **options)


def history(model, loader, **options):
    return model.fit(loader, validation_data=loader, shuffle=False, verbose=0, **options).history


def parity():
    sampler = data.DistributedSampler(own, int(os.environ["WORLD_SIZE"]), rank, shuffle=False)
    if PHASE == "first":
        with pytest.raises(ValueError, match="auto_shard_dataset = False"):
            history(model_of(), ours(points()))
        keras.distribution.distribution().auto_shard_dataset = False
    theirs = history(model_of(), data.DataLoader(own, 8, sampler=sampler), epochs=2)
    head = history(model := model_of(), ours(evenly(), shuffle=False))
    tail = history(model, ours(evenly(), shuffle=False), initial_epoch=1, epochs=2)
    return [{name: head[name] + tail[name] for name in head}, theirs]


if PHASE == "first":
    keras.distribution.initialize()
    keras.distribution.set_distribution(keras.distribution.DataParallel())
report(rank, **{f"parity_{PHASE}": parity()})
if PHASE == "first":
    die()
model, shuffled = model_of(), ours(points(), drop_last=True)
in_order = model.predict(torch.stack([each["x"] for each in rows()]), verbose=0)
report(rank, predicted=[model.predict(shuffled, verbose=0).tolist(), in_order.tolist()])
for _ in range(3):
    model.fit(shuffled, steps_per_epoch=2, shuffle=False, verbose=0)
report(rank, epoch=shuffled.epoch)
