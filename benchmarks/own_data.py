"""A Dataset that holds the GIL, and torchvision's ImageFolder, against torch's loader."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import feedline as fl
from common import BATCH, DATA, SIDE, photographs, race, sized


class PurePython:
    """About a millisecond of Python for each sample."""

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return np.full(256, sum(n * n % 7 for n in range(20_000)), np.float32), index


def fields(batch):
    return dict(enumerate(batch.values() if hasattr(batch, "values") else batch))


def python(rounds):
    from feedline.torch import DataLoader
    from ragged import peer

    with DataLoader(fl.Pipeline(fl.sources.Dataset("own_data:PurePython")), BATCH) as ours:
        race(
            "a Dataset, against torch's DataLoader",
            ours,
            peer(PurePython(), BATCH, None),
            BATCH,
            64,
            rounds,
            [fields, fields],
            tolerance=0,
        )


def image_folder(rounds):
    """The script is the same for both, but for its import."""
    import timm
    import torch
    from torchvision import datasets, transforms

    import feedline.torch

    os.environ.pop("FEEDLINE_ADDRESS", None)  # A torch data set needs a private server.
    steps = transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()
    last = transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.23] * 3)
    recipes = {
        "torchvision's": transforms.Compose([*steps, *last]),
        "timm's": timm.data.create_transform(SIDE, is_training=True, re_prob=0.25, re_mode="pixel"),
    }
    options = {"shuffle": True, "drop_last": True, "num_workers": 2, "persistent_workers": True}
    files, starts = photographs(DATA / "photos"), []
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "a")).mkdir()
        for number in range(sized(20_000, 64)):
            (folder / f"{number}.jpg").symlink_to(files[number % len(files)][0])
        for name, transform in recipes.items():
            dataset, loaders = datasets.ImageFolder(root, transform), []
            # torch's first, as it forks.
            for kind in torch.utils.data.DataLoader, feedline.torch.DataLoader:
                began = time.perf_counter()
                loaders.append(kind(dataset, BATCH, **options))
                next(iter(loaders[-1]))
                starts.append(time.perf_counter() - began)
            with loaders[1] as ours:
                race(f"ImageFolder with {name} transform", ours, loaders[0], BATCH, 32, rounds)
    print(f"\nTo the first batch: Feedline {starts[1]:.1f} s, torch {starts[0]:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    flags = parser.parse_args()
    print("| Work | Samples/s | The peer | Ratio |\n|---|---|---|---|")
    python(flags.rounds)
    image_folder(flags.rounds)
