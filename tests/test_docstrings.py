"""The docstrings are the reference: each describes its arguments, and its example runs."""

import doctest
import importlib
import inspect
import re
import runpy
import sys

import pytest

import feedline as fl
from support import ROOT

MODULES = ["feedline", "feedline.sources", "feedline.ops"]
# Each needs a framework, and Gluon's have an environment of their own.
ADAPTERS = ["feedline.torch", "feedline.huggingface", "feedline.jax"]
DATA = ["shapes", "scenes", "corpus", "sounds", "clips", "formats"]


def public(module):
    found = (getattr(module, name) for name in module.__all__)
    return [each for each in found if inspect.isclass(each) or inspect.isfunction(each)]


def own_members(kind):
    """Also those of its internal bases, which have no page of their own."""
    bases = [each for each in kind.__mro__ if each.__module__.startswith("feedline")]
    for base in [kind, *(each for each in bases if each.__name__ == "BaseLoader")]:
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            if not name.startswith("_") and isinstance(member, property) | inspect.isfunction(member):
                yield name, member


def undescribed_arguments(function, text):
    if not inspect.isfunction(function):
        return []
    names = [*inspect.signature(function).parameters][1:]
    return [name for name in names if not re.search(rf"^ +\**{name}: ", text, re.MULTILINE)]


def check_described(kind):
    text = inspect.getdoc(kind)
    assert kind.__doc__ and f"class {kind.__name__}" in inspect.getsource(kind)
    is_made_by_users = not issubclass(kind, BaseException) and kind not in ABSTRACT
    if is_made_by_users:
        assert ">>> " in text, "it has no example"
        assert not undescribed_arguments(kind.__init__, text) or kind in DELIVERED
    for name, member in own_members(kind):
        assert (text := inspect.getdoc(getattr(kind, name))), f"{name} has no docstring"
        assert not undescribed_arguments(member, text), name


ABSTRACT, DELIVERED = (fl.sources.Source, fl.ops.Op), (fl.Batch,)


def check_examples(kind):
    """Also reads a batch of each source and pipeline that an example has made."""
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for owner in [kind, *(member for _, member in own_members(kind))]:
        names = {"fl": fl}
        example = doctest.DocTestParser().get_doctest(owner.__doc__ or "", names, "", None, 0)
        assert not runner.run(example, clear_globs=False).failed
        made = list(example.globs.values())
        pipelines = [each for each in made if isinstance(each, fl.Pipeline)]
        sources = [each for each in made if isinstance(each, fl.sources.Source)]
        for pipeline in pipelines or map(fl.Pipeline, sources):
            with fl.Loader(pipeline, 2) as loader:
                assert next(iter(loader)).valid.all()
        for each in made:
            if isinstance(each, fl.loader.loader.BaseLoader):
                each.close()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("examples"))
        patch.setattr(sys, "argv", ["make_data.py", *DATA])
        runpy.run_path(str(ROOT / "examples/make_data.py"), run_name="__main__")
    return root


KINDS = [each for name in MODULES for each in public(importlib.import_module(name))]


@pytest.mark.parametrize("kind", KINDS, ids=lambda each: each.__name__)
def test_it_is_described(kind):
    check_described(kind)


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES + ADAPTERS)
def test_the_examples_run(module, data, monkeypatch, subtests):
    monkeypatch.chdir(data)
    for kind in public(importlib.import_module(module)):
        with subtests.test(kind.__name__):
            check_described(kind)
            check_examples(kind)
