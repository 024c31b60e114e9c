"""Open Loaders must agree on the numbers of their classes, words and features."""

import pytest

import feedline as fl
from support import encode, picture, write_files

sources = fl.sources


@pytest.fixture
def opened(load):
    def of(source):
        loader = load(fl.Pipeline(source), 8, shuffle=False)
        len(loader)
        return loader

    return of


@pytest.fixture
def classed(tmp_path):
    def of(names, **options):
        files = {f"{name}/0.jpg": encode(picture(0)) for name in names.split()}
        return sources.ImageFolder(write_files(tmp_path / names, files), **options)

    return of


def test_a_folder_that_lacks_a_class_needs_the_classes(opened, classed):
    train = opened(classed("ant bee cat"))
    with pytest.raises(fl.SpecError, match=r"'cat' is 1 of 2 in this one, and 2 of 3.*classes="):
        opened(classed("ant cat"))
    (batch,) = opened(classed("ant cat", classes=train.classes))
    assert batch["label"].tolist() == [0, 2]


def test_it_is_refused_in_either_order_and_only_while_both_are_open(opened, classed):
    validation = opened(classed("ant cat"))
    with pytest.raises(fl.SpecError, match="two open Loaders"):
        opened(classed("ant bee cat"))
    validation.close()
    opened(classed("ant bee cat"))


@pytest.mark.parametrize(
    ("names", "classes"), [("ant bee", None), ("cat dog emu", None), ("ant cat", ["cat", "ant"])]
)
def test_the_same_numbers_other_classes_and_stated_ones_are_accepted(
    opened, classed, names, classes
):
    opened(classed("ant bee cat"))
    opened(classed(names, classes=classes))


def test_class_columns_are_compared_each_with_its_own(opened, tmp_path):
    write_files(tmp_path, {"a.csv": b"x,y\nred,green\nred,red\n", "b.csv": b"x,y\nred,red\n"})
    kinds = {"x": "class", "y": "class"}
    train, validation = (sources.Table(tmp_path / f"{n}.csv").declare(kinds) for n in "ab")
    opened(train), opened(train.take(1))
    with pytest.raises(fl.SpecError, match=r"declare\(classes=\{'y'"):
        opened(validation)
    (batch,) = opened(validation.declare(classes={"y": ["green", "red"]}))
    assert batch["y"].tolist() == [1]


def test_a_text_with_the_training_words_needs_the_vocabulary(opened, tmp_path):
    write_files(tmp_path, {"a": b"the cat and the dog\n", "b": b"dog and cat\n", "c": b"le chat\n"})
    train = opened(sources.TextLines(tmp_path / "a"))
    with pytest.raises(fl.SpecError, match="vocabulary="):
        opened(sources.TextLines(tmp_path / "b"))
    opened(sources.TextLines(tmp_path / "b", vocabulary=train.vocabulary))
    opened(sources.TextLines(tmp_path / "c"))


def test_libsvm_files_that_seem_to_count_differently_need_zero_based(opened, tmp_path):
    write_files(tmp_path, {"a": b"1 0:1 3:4\n", "b": b"1 1:7 3:4\n"})
    for zero_based in (True, None):
        with (
            opened(sources.LibSVM(tmp_path / "a", 4, zero_based)),
            pytest.raises(fl.SpecError, match="zero_based="),
        ):
            opened(sources.LibSVM(tmp_path / "b", 4))
    opened(sources.LibSVM(tmp_path / "a", 4))
    opened(sources.LibSVM(tmp_path / "b", 4, zero_based=True))
