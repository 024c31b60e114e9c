import subprocess
import sys

import mxnet as mx
import numpy as np

import feedline as fl
from feedline.gluon import DataLoader, GluonIterator
from support import ROOT, coco_file, encode, text_file


def figures(example, *arguments):
    """The last number of each line that an example prints."""
    command = [sys.executable, ROOT / "examples" / f"{example}.py", *arguments]
    printed = subprocess.check_output(command, text=True)
    return [float(line.split()[-1]) for line in printed.splitlines()]


def test_boxes_of_shape_0_by_4_survive(load, tmp_path):
    pipeline = fl.Pipeline(coco_file(tmp_path, [[], [(1, 1, 4, 4)]]))
    tags = [GluonIterator.SPARSE_TAG] * 2
    ((boxes, classes),) = next(
        GluonIterator(
            load(pipeline, 2, shuffle=False), tags, ctx=mx.cpu(1), fields=["boxes", "classes"]
        )
    )
    assert [each.shape for each in (*boxes, *classes)] == [(0, 4), (1, 4), (0,), (1,)]
    assert boxes[1].asnumpy().tolist() == [[1, 1, 5, 5]]


def test_a_sparse_field_is_a_csr_ndarray(load, tmp_path):
    (tmp_path / "a.svm").write_text("1 1:2 3:0.5\n0 2:1\n1\n")
    batches = list(
        load(fl.Pipeline(fl.sources.LibSVM(tmp_path / "a.svm")), 2, shuffle=False, kind=DataLoader)
    )
    assert all(isinstance(features, mx.nd.sparse.CSRNDArray) for features, _ in batches)
    assert [features.asnumpy().tolist() for features, _ in batches] == [
        [[2, 0, 0.5], [0, 1, 0]],
        [[0, 0, 0]],
    ]


def test_the_detector_learns(tmp_path):
    random = np.random.default_rng(0)
    corners = random.integers(4, 44, (40, 2)).tolist()
    coco_file(
        tmp_path,
        [[(x, y, 16, 16)] for x, y in corners] + [[]],
        encode(np.zeros((64, 64), np.uint8)),
    )
    for number, (x, y) in enumerate(corners):
        pixels = np.zeros((64, 64), np.uint8)
        pixels[y : y + 16, x : x + 16] = 255
        (tmp_path / f"{number}.jpg").write_bytes(encode(pixels))
    # A constant guess of one centre in 64 cells has a loss of 0.08.
    assert figures("gluon_detector", tmp_path / "instances.json", tmp_path)[-1] < 0.04


def test_the_language_model_learns(tmp_path):
    text_file(tmp_path / "a.txt", np.random.default_rng(0).integers(1, 20, 600))
    assert figures("gluon_language_model", tmp_path / "a.txt", tmp_path / "a.txt")[-1] < 2


def test_the_sparse_model_learns(tmp_path):
    lines = [f"{n % 2 * 2 - 1} {1 + n % 2}:1 {10 + n}:0.3\n" for n in range(200)]
    (tmp_path / "a.svm").write_text("".join(lines))
    assert figures("gluon_sparse_linear", tmp_path / "a.svm")[-1] == 1
