"""`sources.Dataset` on code that holds the GIL, against torch's loader."""

import argparse

import numpy as np

import feedline as fl
from common import BATCH, race, sized


class PurePython:
    """About a millisecond of Python for each sample."""

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return np.full(256, sum(n * n % 7 for n in range(20_000)), np.float32), index % 10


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    flags = parser.parse_args()
    print("| Work | Samples/s | The peer | Ratio |\n|---|---|---|---|")
    python(flags.rounds)
