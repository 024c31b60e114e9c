"""Checks that a class's docstrings describe its arguments, and runs their examples."""

import doctest
import inspect
import re
import runpy
import sys

import feedline as fl
from feedline.loader.loader import BaseLoader
from support import ROOT

# Users make none of these.
ABSTRACT = (fl.sources.Source, fl.ops.Op)


def public(module):
    return [*filter(inspect.isclass, (getattr(module, name) for name in module.__all__))]


def make_data(monkeypatch, folder, *names):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["make_data.py", *names])
    runpy.run_path(str(ROOT / "examples/make_data.py"), run_name="__main__")


def own_members(kind):
    """An override has the meaning that its base class documents."""
    bases = [BaseLoader] if kind is fl.Loader else []
    for owner in [kind, *bases]:
        for name, member in vars(owner).items():
            member = getattr(member, "__func__", member)
            is_member = isinstance(member, property) or inspect.isfunction(member)
            is_override = any(name in vars(each) for each in owner.__mro__[1:])
            if is_member and not name.startswith("_") and not is_override:
                yield name, member


def undescribed_arguments(function, text):
    names = [*inspect.signature(function).parameters][1:] if inspect.isfunction(function) else []
    return [name for name in names if not re.search(rf"^ +\**{name}: ", text, re.MULTILINE)]


def check_described(kind):
    assert kind.__doc__ and f"class {kind.__name__}" in inspect.getsource(kind)
    if kind not in ABSTRACT and not issubclass(kind, BaseException):
        assert ">>> " in kind.__doc__, "it has no example"
        assert kind is fl.Batch or not undescribed_arguments(kind.__init__, kind.__doc__)
    for name, member in own_members(kind):
        assert member.__doc__, f"{name} has no docstring"
        assert not undescribed_arguments(member, member.__doc__), name


def check_examples(kind):
    """Also reads a batch of each pipeline, or else each source, that an example has made."""
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for owner in [kind, *(member for _, member in own_members(kind))]:
        example = doctest.DocTestParser().get_doctest(owner.__doc__, {"fl": fl}, "", None, 0)
        assert not runner.run(example, clear_globs=False).failed
        made = list(example.globs.values())
        for each in made:
            if isinstance(each, BaseLoader):
                each.close()
        pipelines = [each for each in made if isinstance(each, fl.Pipeline)]
        sources = [each for each in made if isinstance(each, fl.sources.Source)]
        for pipeline in pipelines or map(fl.Pipeline, sources):
            with fl.Loader(pipeline, 2) as loader:
                assert next(iter(loader)).valid.all()
