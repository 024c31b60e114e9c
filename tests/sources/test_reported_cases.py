"""Inputs like those of public reports against other loaders."""

import pytest

import feedline as fl
from direct import make, reader_of, values_of, warnings_of
from support import shared

sources = fl.sources


@pytest.fixture(autouse=True)
def _in_the_cases(monkeypatch):
    monkeypatch.chdir(shared("cases"))


def test_a_validation_file_that_lacks_a_category():
    folder = "coco_lacks_a_category"
    train = sources.Coco(f"{folder}/train.json", folder)
    validation = sources.Coco(f"{folder}/val.json", folder, reader_of(train).info.classes)
    joined = sources.Concat([sources.Coco(f"{folder}/val.json", folder), train])
    assert (values_of(validation)["classes"], values_of(joined)["classes"]) == ([[2]], [[2], [2]])


@pytest.mark.parametrize(
    ("source", "field", "expected"),
    [
        (lambda: sources.Coco("lvis/set.json", "lvis"), "boxes", [[[2, 4, 12, 10]]]),
        (lambda: sources.WebDataset("tars_joined/all.tar"), "label", 6),
        (lambda: sources.WebDataset("dotted_members/a.tar", {"label": "output.cls"}), "label", [7]),
        (lambda: sources.Table("second_image/a.parquet"), "annotation", 1),
        (lambda: sources.Parquet("nested_lists/a.parquet").select([1]), "bbox", [[[0, 0, 9, 9]]]),
        (lambda: sources.Table("hive_folders/set"), "label", [0, 1]),
        (lambda: sources.RecordIO("insightface/train.rec"), "label", [0, 0, 0, 1, 1, 1]),
        (lambda: sources.RecordIO(*(f"insightface/train.{e}" for e in ("rec", "idx"))), "label", 6),
        (lambda: sources.LibSVM("libsvm_labels/a"), "label", [[3, 7], [2]]),
    ],
)
def test_it_opens_whole_and_quietly(source, field, expected):
    got, failures = make(source())
    rows = [row.tolist() for row in got[field]]
    assert (len(rows) if isinstance(expected, int) else rows) == expected
    assert not failures
    assert not warnings_of(source())


@pytest.mark.parametrize(
    ("source", "bad"),
    [
        (lambda: sources.ImageMasks("voc/JPEGImages", "voc/SegmentationClass"), []),
        (lambda: sources.ImageMasks("mask_in_alpha/i", "mask_in_alpha/m"), [0]),
        (lambda: sources.WebDataset("tar_without_image/a.tar"), [5]),
        (lambda: sources.TextLines("stray_return/fr.txt"), []),
        (lambda: sources.Parquet("hive_folders/set/*/*.parquet"), []),
        (lambda: sources.Parquet("second_image/a.parquet"), []),
    ],
)
def test_only_its_bad_samples_fail_and_nothing_is_warned_of(source, bad):
    assert not warnings_of(source())
    assert list(make(source())[1]) == bad
