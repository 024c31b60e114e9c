"""`Table` against Hugging Face's `datasets`, on folders that it wrote."""

import importlib

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from direct import reader_of, sound, values_of
from support import picture

pytestmark = pytest.mark.slow
CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/b-*
  - split: holdout
    path: [en/a-0.parquet]
- config_name: fr
  data_dir: fr
---
"""


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield importlib.import_module("datasets")


@pytest.fixture
def part(datasets):
    def of(first, count=5):
        numbers = range(first, first + count)
        columns = {
            "n": list(numbers),
            "score": [n / 4 + 0.125 for n in numbers],
            "text": [f'é, "{n}"\nand\t{"so " * (n % 3)}on' for n in numbers],
        }
        return datasets.Dataset.from_dict(columns)

    return of


def same(theirs, folder, **options):
    assert values_of(fl.sources.Table(folder, **options)) == theirs.flatten().to_dict()


def test_a_saved_folder_after_map_and_filter(datasets, part, tmp_path):
    rows = part(0).map(lambda row: {"ids": [*range(row["n"])], "meta": {"twice": 2 * row["n"]}})
    rows.save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"n": -1}).filter(lambda row: True)
    assert list(tmp_path.glob("cache-*"))
    same(datasets.load_from_disk(tmp_path), tmp_path)
    # Saving again leaves the old shards behind.
    rows.select([3, 1]).save_to_disk(tmp_path)
    same(datasets.load_from_disk(tmp_path), tmp_path)


def test_saved_splits(datasets, part, tmp_path):
    datasets.DatasetDict(stale=part(30)).save_to_disk(tmp_path)
    datasets.DatasetDict(train=part(0), unsupervised=part(10)).save_to_disk(tmp_path)
    with pytest.raises(fl.SpecError, match="has the splits train, unsupervised;"):
        reader_of(fl.sources.Table(tmp_path))
    for split, theirs in datasets.load_from_disk(tmp_path).items():
        same(theirs, tmp_path, split=split)


@pytest.mark.parametrize(
    "names",
    [
        [f"data/{s}-0000{n}-of-00002.parquet" for s in ("train_sft", "gen") for n in range(2)],
        ["train.csv", "dev.csv", "my-test1.csv"],
        ["training/a.jsonl", "training/b.jsonl", "eval/a.jsonl"],
    ],
)
def test_splits_by_their_names(datasets, part, tmp_path, names):
    for number, name in enumerate(names):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        getattr(part(10 * number), f"to_{path.suffix[1:].removesuffix('l')}")(path)
    splits = datasets.load_dataset(str(tmp_path))
    assert len(splits) > 1
    for split, theirs in splits.items():
        same(theirs, tmp_path, split=split)


def test_the_configurations_of_a_card(datasets, part, tmp_path):
    for number, name in enumerate(["en/a-0", "en/b-0", "en/b-1", "en/c", "fr/train", "fr/test"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        part(10 * number).to_parquet(tmp_path / f"{name}.parquet")
    (tmp_path / "README.md").write_text(CARD)
    with pytest.raises(fl.SpecError, match="configurations en, fr; choose with config="):
        reader_of(fl.sources.Table(tmp_path, split="train"))
    for config in ("en", "fr"):
        for split, theirs in datasets.load_dataset(str(tmp_path), config).items():
            same(theirs, tmp_path, config=config, split=split)
    (tmp_path / "README.md").write_text(CARD.replace("dir: fr", "dir: fr\n  default: true"))
    same(datasets.load_dataset(str(tmp_path), split="test"), tmp_path, split="test")


def test_images_and_classes(datasets, tmp_path):
    images = [Image.fromarray(picture(n)) for n in range(4)]
    features = datasets.Features(
        a=datasets.Image(), b=datasets.Image(), label=datasets.ClassLabel(names=["owl", "cat"])
    )
    columns = {"a": images[:2], "b": images[2:], "label": ["cat", "owl"]}
    theirs = datasets.Dataset.from_dict(columns, features)
    theirs.save_to_disk(tmp_path / "saved"), theirs.to_parquet(tmp_path / "a.parquet")
    for source in fl.sources.Table(tmp_path / "saved"), fl.sources.Parquet(tmp_path / "a.parquet"):
        ours = sound(source)
        assert list(reader_of(source).info.classes) == features["label"].names
        for name in columns:
            np.testing.assert_array_equal(list(ours[name]), [np.array(x) for x in theirs[name]])
