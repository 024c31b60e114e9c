"""`source.column`, against what a Loader gives and what was written."""

import json

import numpy as np
import pytest

import feedline as fl
from support import image_folder

ROWS = [{"n": n / 2, "name": f"é{n % 3}", "list": [n] * n, "note": {"a": [n]}} for n in range(5)]


@pytest.fixture
def column(server):
    return lambda source, name: source.column(name, address=server.address)


def test_labels_come_without_their_images_on_any_rank(column, tmp_path, monkeypatch):
    for each in image_folder(tmp_path, 7).glob("*/*"):
        each.write_bytes(b"no image")
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    source = fl.sources.ImageFolder(tmp_path)
    assert column(source, "label").tolist() == [0, 0, 0, 1, 1, 2, 2]
    turned = fl.sources.ImageFolder(tmp_path, classes=["c2", "c1", "c0"])
    assert column(turned, "label").tolist() == [2, 2, 2, 1, 1, 0, 0]
    assert column(source.select([6, 0, 6]), "label").tolist() == [2, 0, 2]


def test_each_kind_of_small_field(column, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS * 2000)))
    source = fl.sources.Table(tmp_path / "a.jsonl").declare({"note": "json"})
    for name in ROWS[0]:
        found = [np.asarray(each).tolist() for each in column(source, name)]
        assert found == [row[name] for row in ROWS] * 2000
    named = source.take(3).declare(classes={"name": ["é2", "é0", "é1"]})
    assert column(named, "name").tolist() == [1, 2, 0]


def test_what_has_no_column_is_refused(column, folder):
    source = fl.sources.ImageFolder(folder(9))
    for data, name, words in [
        (source, "image", "with a Loader"),
        (source, "lable", "'lable'.*image, label"),
        (source.balance(), "label", "each of its parts"),
    ]:
        with pytest.raises(fl.SpecError, match=words) as caught:
            column(data, name)
        assert "Concat" not in str(caught.value)
