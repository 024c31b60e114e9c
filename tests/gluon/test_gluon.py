import itertools
import re
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon.contrib.estimator import Estimator

import feedline as fl
from feedline import _dlpack
from feedline.gluon import DataLoader, GluonIterator
from support import MAGIC, ROOT, encode, picture, run_python, tinted_folder

DENSE, SPARSE = GluonIterator.DENSE_TAG, GluonIterator.SPARSE_TAG
FLOAT = [fl.ops.Resize((8, 8)), fl.ops.Normalize(0.5, 0.25)]


def ids(steps):
    return [[entry[0].asnumpy().tolist() for entry in step] for step in steps]


def test_ndarrays_equal_the_loaders_arrays(load):
    for (image, label), batch in zip(
        load(9, 4, FLOAT, kind=DataLoader), load(9, 4, FLOAT), strict=True
    ):
        assert (image.dtype, label.dtype) == (np.float32, np.int64)
        np.testing.assert_array_equal(image.asnumpy(), batch["image"])
        np.testing.assert_array_equal(label.asnumpy(), batch["label"])


def test_ragged_fields_and_extras(load):
    fields = ["weight", "image", "valid"]
    ((weight, images, valid),) = load(
        2, 3, [], kind=DataLoader, fields=fields, shuffle=False, last_batch="pad"
    )
    assert [image.shape for image in images] == [(24, 32, 3), (25, 33, 3), (24, 32, 3)]
    assert (weight.asscalar(), valid.asnumpy().tolist()) == (1, [1, 1, 0])


def test_an_empty_batch_keeps_its_shape(load):
    with pytest.warns(UserWarning, match="empty"):
        ((image, label),) = load(2, 1, kind=DataLoader, rank=2, world_size=3)
    assert (image.shape, label.shape) == ((0, 16, 16, 3), (0,))


def test_the_engine_may_read_a_batch_after_the_loop_has_moved_on(load):
    ops = [fl.ops.RandomResizedCrop(128), fl.ops.Normalize(0.5, 0.25)]
    loader, plain = load(26, 2, ops, kind=DataLoader), load(26, 2, ops)
    slow = mx.nd.ones((1500, 1500))
    for _ in range(4):
        slow = mx.nd.dot(slow, slow) / 1500
    copies = [mx.nd.broadcast_mul(image, slow[0, 0]) for _ in range(6) for image, _ in loader]
    for copy, batch in zip(copies, (batch for _ in range(6) for batch in plain), strict=True):
        np.testing.assert_array_equal(copy.asnumpy(), batch["image"])


def test_batches_that_mxnet_has_let_go_are_freed(load):
    with load(26, 2, kind=DataLoader) as loader:
        assert sum(image[1:].sum().asscalar() > 0 for _ in range(20) for image, _ in loader) == 260
        mx.nd.waitall()
        assert len(_dlpack._lent) < 20


def test_a_fork_with_operations_pending_does_not_hang(server, folder):
    code = """
import os, sys
import mxnet as mx
import feedline as fl, feedline.gluon
ops = [fl.ops.Resize((500, 500)), fl.ops.Normalize(0, 1)]
pipeline = fl.Pipeline(fl.sources.ImageFolder(sys.argv[1]), ops)
for image, _ in feedline.gluon.DataLoader(pipeline, 8, address=sys.argv[2]):
    pending = mx.nd.batch_dot(image[:, 0], image[:, 1])
    del image
    if (child := os.fork()) == 0:
        os._exit(0)
    print(os.waitpid(child, 0)[1])
"""
    assert run_python(code, folder(26), server.address).stdout.split() == ["0"] * 4


def test_estimator_fit_learns_and_advances_the_epochs(load):
    mx.random.seed(0)
    train, validation = load(9, 3, FLOAT, kind=DataLoader), load(9, 4, FLOAT, kind=DataLoader)
    net = gluon.nn.Dense(3)
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.05})
    estimator = Estimator(
        net, gluon.loss.SoftmaxCrossEntropyLoss(), trainer=trainer, context=mx.cpu()
    )
    estimator.fit(train, validation, epochs=30)
    assert train.epoch == 30
    assert estimator.val_metrics[0].get()[1] > 0.85


def test_the_iterator_gives_an_entry_for_each_device(ranks):
    contexts = [mx.cpu(0), mx.cpu(1)]
    step = next(GluonIterator(ranks(2, 9, 2, [], shuffle=False), [SPARSE, DENSE], ctx=contexts))
    assert [[image.shape[0] for image in images] for images, _ in step] == [[24, 26], [25, 27]]
    assert [label.context for _, label in step] == contexts


def test_the_iterator_resets_as_dali_does(ranks):
    iterator = GluonIterator(ranks(2, 12, 2, shuffle=False), fields=["ids"])
    assert len(iterator) == 3
    head = ids(itertools.islice(iterator, 1))
    with pytest.warns(UserWarning, match="ignored"):
        iterator.reset()
    whole = [[[0, 2], [1, 3]], [[4, 6], [5, 7]], [[8, 10], [9, 11]]]
    assert head + ids(iterator) == whole
    assert next(iterator, None) is None
    iterator.reset()
    assert ids(iterator) == whole


def test_auto_reset_and_a_state(ranks):
    one, other = (GluonIterator(ranks(2, 12, 2), auto_reset=True, fields=["ids"]) for _ in range(2))
    assert ids(one) != ids(itertools.islice(one, len(one)))
    next(iter(one))
    other.load_state_dict(one.state_dict())
    assert (one.state_dict()["epoch"], ids(other), ids(other)) == (2, ids(one), ids(one))


@pytest.mark.parametrize(("auto_reset", "then"), [(False, 0), ("no", 0), ("yes", 1)])
def test_each_loop_over_the_iterator_is_an_epoch(load, auto_reset, then):
    iterator = GluonIterator(load(8, 2), auto_reset=auto_reset, fields=["ids"])
    assert [len(list(iterator)) for _ in range(3)] == [4, 4, 4]
    assert len(next(iterator, [])) == then


def test_whole_numbers_that_mxnet_lacks_are_widened():
    tops = {kind: min(np.iinfo(kind).max, 2**63 - 1) for kind in ("i2", "u2", "u4", "u8")}
    source = fl.sources.Dataset([{kind: np.array(top, kind) for kind, top in tops.items()}])
    with DataLoader(source, 1) as loader:
        assert [each.asscalar() for each in next(iter(loader))] == list(tops.values())


def test_batchify_fn_gets_samples_as_gluons_own_would(load):
    options = {"kind": DataLoader, "num_workers": 4, "last_batch": "discard"}
    stacked = load(9, 4, FLOAT, batchify_fn=gluon.data.dataloader.default_batchify_fn, **options)
    assert len(stacked) == 2 and repr([*map(tuple, stacked)]) == repr(
        [*load(9, 4, FLOAT, **options)]
    )


def doubled(values):
    return values * 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: gluon.data.ArrayDataset(mx.nd.arange(10).reshape(5, 2), np.arange(5)),
        lambda: gluon.data.ArrayDataset(np.eye(5), np.arange(5)).transform_first(doubled),
        lambda: gluon.data.SimpleDataset([[n, n + 1, 7] for n in range(5)]),
        lambda: [((np.ones(2) * n, np.ones(3)), n) for n in range(5)],
        lambda: mx.nd.arange(10).reshape(5, 2),
    ],
)
def test_it_takes_the_data_sets_that_gluons_loader_takes(make):
    def flat(value):
        is_array = isinstance(value, mx.nd.NDArray)
        return [value.asnumpy().tolist()] if is_array else [a for each in value for a in flat(each)]

    expected = list(gluon.data.DataLoader(make(), 2))
    with DataLoader(make(), 2) as bare, DataLoader(fl.sources.Dataset(make()), 2, False) as wrapped:
        assert (repr(list(bare)), flat(wrapped)) == (repr(expected), flat(expected))


def test_mistakes_with_the_iterator_are_named(load):
    with pytest.raises(fl.SpecError, match="differ in seed"):
        GluonIterator([load(9, 2, rank=rank, world_size=2, seed=rank) for rank in range(2)])
    with pytest.raises(fl.SpecError, match="its own rank"):
        GluonIterator([load(9, 2), load(9, 2)])
    with pytest.raises(fl.SpecError, match="image is ragged"):
        next(GluonIterator([load(9, 2, [])], [DENSE, DENSE]))


def test_records_that_mxnet_splits_at_the_magic_number(load, tmp_path):
    magic_label = np.frombuffer(MAGIC, np.float32)[0]
    writer = mx.recordio.MXRecordIO(str(tmp_path / "a.rec"), "w")
    for number in range(3):
        header = mx.recordio.IRHeader(0, [number, magic_label, magic_label], 0xCED7230A, 0)
        data = encode(picture(number), "PNG")
        writer.write(mx.recordio.pack(header, data + bytes(-len(data) % 4) + MAGIC))
    writer.close()
    (batch,) = load(fl.Pipeline(fl.sources.RecordIO(tmp_path / "a.rec")), 3, shuffle=False)
    assert batch["label"].tolist() == [[number, magic_label, magic_label] for number in range(3)]
    assert all((image == picture(number)).all() for number, image in enumerate(batch["image"]))


def test_the_example_learns(tmp_path):
    command = [sys.executable, ROOT / "examples" / "gluon_classifier.py", tinted_folder(tmp_path)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.findall(r"accuracy (\S+)", printed)[-1]) > 0.9


def test_a_stream_is_skipped_and_resumed_with_new_weights(load, folder):
    def pipeline(weight):
        parts = {name: fl.sources.ImageFolder(folder(n)) for name, n in (("a", 5), ("b", 9))}
        return fl.Pipeline(fl.sources.Stream(parts, {"a": weight, "b": 1}), FLOAT)

    first = GluonIterator(load(pipeline(1), 4), fields=["ids"])
    first.skip(5)
    assert ids(itertools.islice(first, 1)) == [[[20, 21, 22, 23]]]
    second = load(pipeline(3), 4, kind=DataLoader, fields=["ids"])
    second.load_state_dict(first.state_dict(), allow_changes=True)
    assert next(iter(second))[0].asnumpy().tolist() == [24, 25, 26, 27]
    assert second.stats()["parts"]["a"]["samples"] == 15
