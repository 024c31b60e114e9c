"""The docstrings are the reference: each describes its arguments, and its example runs."""

import importlib
import pickle

import pytest

import feedline as fl
from docstrings import check_described, check_examples, make_data, public

MODULES = ["feedline", "feedline.sources", "feedline.ops"]
# Gluon's are checked in its own environment.
ADAPTERS = ["feedline.torch", "feedline.huggingface", "feedline.jax"]
KINDS = [each for name in MODULES for each in public(importlib.import_module(name))]


@pytest.mark.parametrize("kind", KINDS, ids=lambda each: each.__name__)
def test_it_is_described(kind):
    check_described(kind)


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES + ADAPTERS)
def test_the_examples_run(module, tmp_path, monkeypatch, subtests):
    names = "shapes", "scenes", "yolo", "corpus", "chats", "sounds", "clips", "recordings"
    make_data(monkeypatch, tmp_path, *names, "formats")
    for kind in public(importlib.import_module(module)):
        with subtests.test(kind.__name__):
            check_described(kind)
            check_examples(kind)


def test_a_pickle_names_no_module_of_a_source_or_an_op():
    pipeline = fl.Pipeline(fl.sources.ImageFolder("photos").take(3), [fl.ops.RandomFlip()])
    data = pickle.dumps(pipeline)
    assert pickle.loads(data) == pipeline
    assert b"feedline.sources" not in data and b"feedline.ops" not in data
    assert b"feedline.spec.builder" in data and b"_unfilled" in data, "stored pickles name these"
