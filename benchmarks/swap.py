"""A torch script with only its import changed, against torch's loader at its best `num_workers`.

Each run is a process of its own. It times whole epochs, as they are trained: the start of each is
a part of its time.
"""

import argparse
import functools
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Subset

from common import (
    BATCH,
    DATA,
    IS_TINY,
    SIDE,
    check_same_work,
    photographs,
    record,
    sized,
    spread,
    wait_until_quiet,
    work_of,
)
from own_data import PurePython


class Photographs(torch.utils.data.Dataset):
    def __init__(self, root, transform):
        self.files, self.transform = sorted(Path(root).glob("*/*")), transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        from PIL import Image

        return self.transform(Image.open(self.files[index]).convert("RGB")), index % 10


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.features, self.labels = torch.randn(count, 64), torch.arange(count) % 10

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.features[index], self.labels[index]


class Sentences(torch.utils.data.Dataset):
    def __init__(self, count):
        lengths = np.random.default_rng(0).integers(8, 128, count)
        self.tokens = [list(range(1, length)) for length in lengths.tolist()]

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return torch.tensor(self.tokens[index]), index % 2


def padded(samples):
    tokens, labels = zip(*samples, strict=True)
    return torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(labels)


def torchvisions():
    from torchvision import transforms

    steps = transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()
    last = transforms.ToTensor(), transforms.Normalize([0.45] * 3, [0.23] * 3)
    return transforms.Compose([*steps, *last])


def timms(**options):
    import timm

    return timm.data.create_transform(SIDE, True, re_prob=0.25, re_mode="pixel", **options)


def deits():
    return timms(auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic")


def folder(transform, root):
    from torchvision import datasets

    return datasets.ImageFolder(root, transform()), {}


def weighted(root):
    (dataset, _) = folder(torchvisions, root)
    weights = torch.rand(len(dataset))
    return dataset, {"sampler": torch.utils.data.WeightedRandomSampler(weights, len(dataset))}


# Each gives a data set, and the loader's arguments for it.
WORK = {
    "`ImageFolder`, torchvision's transform": functools.partial(folder, torchvisions),
    "`ImageFolder`, timm's transform": functools.partial(folder, timms),
    "`ImageFolder`, timm's RandAugment": functools.partial(folder, deits),
    "`ImageFolder`, `WeightedRandomSampler`": weighted,
    "A `Dataset` that decodes with Pillow": lambda root: (Photographs(root, torchvisions()), {}),
    "A `Dataset` of small tensors": lambda _: (Rows(sized(100_000, 64)), {}),
    "A `collate_fn` that pads": lambda _: (Sentences(sized(30_000, 64)), {"collate_fn": padded}),
    "A `Dataset` of pure Python": lambda _: (Subset(PurePython(), range(sized(1024, 32))), {}),
}


def trained(name, root, is_ours, workers, epochs):
    """The seconds to the first batch, each later epoch's rate, and what the batches are like."""
    torch.manual_seed(0)
    dataset, options = WORK[name](root)
    options |= {"shuffle": "sampler" not in options, "drop_last": True, "num_workers": workers}
    began = time.perf_counter()
    if is_ours:
        from feedline.torch import DataLoader
    else:
        from torch.utils.data import DataLoader
    loader = DataLoader(dataset, BATCH, persistent_workers=bool(workers), **options)
    first = next(batches := iter(loader))
    start = time.perf_counter() - began
    view = lambda batch: {"input": batch[0].movedim(1, -1), "label": batch[1]}  # noqa: E731
    work, rates = work_of(itertools.chain([first], batches), view), []
    for _ in range(epochs):
        began = time.perf_counter()
        rates.append(sum(len(labels) for _, labels in loader) / (time.perf_counter() - began))
    getattr(loader, "close", tuple)()
    return start, rates, work


def run(*arguments):
    if IS_TINY:
        return trained(*arguments)
    wait_until_quiet()
    command = [sys.executable, __file__, "--train", json.dumps(arguments)]
    return json.loads(subprocess.check_output(command))


def compare(name, root, rounds):
    counts = sized(sorted({0, cores := len(os.sched_getaffinity(0)), cores + 1}), [0])
    tried = {count: run(name, root, False, count, 1) for count in counts}
    best = max(tried, key=lambda count: tried[count][1])
    pairs = [
        [run(name, root, is_ours, best, sized(2, 1)) for is_ours in (True, False)]
        for _ in range(rounds)
    ]
    check_same_work(name, pairs[0][0][2], pairs[0][1][2])
    starts, rates = (
        [[figure(each) for each in side] for side in zip(*pairs, strict=True)]
        for figure in (lambda each: each[0], lambda each: statistics.mean(each[1]))
    )
    ratios = [a / b for a, b in zip(*rates, strict=True)]
    record("A changed import", name, "torch", f"torch, {best} workers", ratios)
    firsts = " and ".join(f"{statistics.median(each):.1f}" for each in starts)
    figures = *map(spread, rates), best, spread(ratios, "{:.2f}"), firsts
    print(f"| {name} |", *(f"{each} |" for each in figures), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    parser.add_argument(
        "--only", default=sized("", "Weighted|pads"), help="A pattern for the names of the work."
    )
    parser.add_argument("--train", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    os.environ.pop("FEEDLINE_ADDRESS", None)  # A torch data set needs a private server.
    if flags.train:
        print(json.dumps(trained(*json.loads(flags.train))))
        sys.exit()
    print("| Work | Samples/s | torch's | Its workers | Ratio | First batches, s |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        (place := Path(scratch, "a")).mkdir()
        files = photographs(DATA / "photos")
        for number in range(sized(2048, 32)):
            (place / f"{number}.jpg").symlink_to(files[number % len(files)][0])
        for each in WORK:
            if re.search(flags.only, each):
                compare(each, scratch, flags.rounds)
