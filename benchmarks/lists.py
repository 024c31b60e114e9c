"""Lists of images in Parquet, against single images and against Hugging Face's datasets."""

import argparse
import tempfile
from pathlib import Path

import datasets
import torch
from torchvision.transforms import v2

import feedline as fl
from common import BATCH, PHOTOS, SIDE, photographs, race, record, sized, training_pipeline

ITEMS = 4


def write_tables(folder):
    files = [{"bytes": Path(name).read_bytes(), "path": None} for name, _ in photographs(PHOTOS)]
    files = (files * 6)[: 4 * BATCH]
    lists = [files[first : first + ITEMS] for first in range(0, len(files), ITEMS)]
    for name, rows, feature in (
        ("single", files, datasets.Image()),
        ("lists", lists, [datasets.Image()]),
    ):
        table = datasets.Dataset.from_dict({"image": rows}, datasets.Features({"image": feature}))
        table.to_parquet(f"{folder}/{name}.parquet")
    return table


def stack(samples):
    crop = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    return torch.stack([crop(image.convert("RGB")) for each in samples for image in each["image"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        table = write_tables(folder)
        lists = fl.sources.Table(f"{folder}/lists.parquet").declare({"image": "list[image]"})
        single = fl.sources.Table(f"{folder}/single.parquet")
        theirs = torch.utils.data.DataLoader(
            table, BATCH // ITEMS, True, num_workers=2, collate_fn=stack, persistent_workers=True
        )
        with (
            fl.Loader(training_pipeline(lists, "uint8"), BATCH // ITEMS) as ours,
            fl.Loader(training_pipeline(single, "uint8"), BATCH) as plain,
        ):
            print("| Against | Lists, images/s | Theirs | Ratio |\n" + "|---" * 4 + "|")
            race("Single images", ours, plain, BATCH, 32, rounds)
            leads = race("datasets with torchvision", ours, theirs, BATCH, 32, rounds)
    record("Lists of images", "4 photographs", "NumPy", "datasets", leads)


if __name__ == "__main__":
    main()
