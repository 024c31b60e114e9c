"""For programs that run in phases.

"first" has two ranks, and is killed. "second" resumes on two, and "alone" on one.
"""

import json
import os
import signal
import sys
from pathlib import Path

import feedline as fl

ROOT, PHASE = Path(sys.argv[1]), sys.argv[2]
SIZE, EVEN = 65, 64


def pipeline(*columns):
    return fl.Pipeline(fl.sources.Table(ROOT / "rows.jsonl", columns or ["x", "label"]))


def points():
    """With `x` as a dense field."""
    return fl.Pipeline(fl.sources.Table(ROOT / "rows.parquet"))


def rows(count=SIZE):
    """The same as `points`, for a framework's own loader."""
    import torch

    lines = map(json.loads, (ROOT / "rows.jsonl").read_text().splitlines()[:count])
    return [
        {"x": torch.tensor(each["x"]), "label": each["label"], "ids": n}
        for n, each in enumerate(lines)
    ]


def evenly():
    """As many points as the ranks share evenly, since other loaders repeat some of the rest."""
    return fl.Pipeline(points().source.take(EVEN))


def report(rank, **values):
    for name, value in values.items():
        (ROOT / f"{name}.{rank}.json").write_text(json.dumps(value))


def weights_of(model):
    return [each.flatten().tolist() for each in model.parameters()]


def die():
    import torch.distributed

    torch.distributed.barrier()  # The checkpoint and the reports are whole.
    os.kill(os.getpid(), signal.SIGKILL)
