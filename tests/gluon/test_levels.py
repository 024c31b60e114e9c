"""Normalizing in the trainer, with another CPU context in place of a card."""

import mxnet as mx
import pytest

import feedline as fl
from feedline.gluon import DataLoader
from support import encode, picture, write_files

ops, MEAN = fl.ops, (0.485, 0.456, 0.406)
CROP = ops.RandomResizedCrop((9, 21))


def bits_of(value):
    if isinstance(value, list | tuple):
        return list(map(bits_of, value))
    return value.dtype, value.shape, value.asnumpy().tobytes()


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([CROP, ops.Normalize(MEAN, 0.3)], {"last_batch": "pad"}),
        ([CROP, ops.Normalize(MEAN, 0.3, "float16", "HWC")], {}),
        ([ops.Normalize(MEAN, 0.3)], {}),
        ([ops.Normalize(MEAN, 0.3)], {"padded": {"image": -7.5}, "last_batch": "pad"}),
    ],
)
def test_the_values_are_the_workers(load, tmp_path, monkeypatch, steps, options):
    monkeypatch.setattr(mx.context, "num_gpus", lambda: 2)
    monkeypatch.setattr(mx, "gpu", mx.cpu)
    files = {f"a/{n}.jpg": encode(picture(n, 30 + n, 20 + n % 3)) for n in range(9)}
    root = write_files(tmp_path, files | {"a/5.jpg": b"bad"})
    ours, theirs = (
        load(root, 4, steps, DataLoader, on_error="skip", device=each, **options)
        for each in ("cuda:1", "cpu")
    )
    assert bits_of(list(ours)) == bits_of(list(theirs))
    assert ours._connected()._as_levels
