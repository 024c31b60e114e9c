"""For programs that run on two ranks: an unbroken run, one that is killed, and its resumption."""

import json
import os
import signal
import sys
from pathlib import Path

import feedline as fl

ROOT, PHASE = Path(sys.argv[1]), sys.argv[2]
SIZE = 65


def pipeline(*columns):
    return fl.Pipeline(fl.sources.Table(ROOT / "rows.jsonl", columns or ["x", "label"]))


def points():
    """With `x` as a dense field."""
    return fl.Pipeline(fl.sources.Table(ROOT / "rows.parquet"))


def report(rank, **values):
    for name, value in values.items():
        (ROOT / f"{name}.{rank}.json").write_text(json.dumps(value))


def weights_of(model):
    return [each.flatten().tolist() for each in model.parameters()]


def die():
    import torch.distributed

    torch.distributed.barrier()  # The checkpoint and the reports are whole.
    os.kill(os.getpid(), signal.SIGKILL)
