"""This tree against another commit, taking turns in one run: `versus.py COMMIT`.

Each side is a trainer in a process of its own, with its own private server.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from common import (
    BATCH,
    DATA,
    IS_TINY,
    MEAN,
    PHOTOS,
    ROOT,
    SIDE,
    STD,
    index,
    photographs,
    sized,
    spread,
    wait_until_quiet,
    write_list,
)

# For each kind of work: what differs from training on the photographs, cold.
WORK = {
    "Photographs, cold": {},
    "The same as float32": {"ops": "float32"},
    "The same at batch 4": {"batch": 4},
    "With the index": {"index": True},
    "Cached": {"cache": "4GB"},
    "Cached, over gRPC": {"cache": "4GB", "transport": "grpc"},
    "Validation, cached": {"cache": "4GB", "ops": "validation"},
    "Through a `Map`": {"ops": "map"},
    "COCO with SSD's ops": {"source": "coco", "ops": "detection", "batch": 16},
    "Images with masks": {"source": "masks", "batch": 16},
    "Tokenized text, padded": {"source": "text", "ops": "none", "batch": 32},
    "LibSVM": {"source": "libsvm", "ops": "none"},
    "A `Dataset` of pure Python": {"source": "python", "ops": "none"},
}


def unchanged(sample, rng):
    return sample


def write_data(folder):
    from PIL import Image

    files = photographs(PHOTOS)
    Path(write_list(files * 100, folder)).rename(folder / "photos.lst")
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for number, (name, _) in enumerate(files):
        (folder / f"images/{number}.jpg").symlink_to(name)
        classes = Image.open(name).convert("L").point(lambda level: level // 64)
        classes.save(folder / f"masks/{number}.png")


def loader_for(work, folder):
    import feedline as fl

    ops, sources = fl.ops, fl.sources
    training = [ops.RandomResizedCrop(SIDE), ops.RandomFlip()]
    source = {
        "photos": sources.ImageList(folder / "photos.lst"),
        "coco": sources.Coco(DATA / "coco/instances.json", DATA / "coco/images"),
        "masks": sources.ImageMasks(folder / "images", folder / "masks"),
        "text": sources.TextLines(DATA / "text/wikitext2_valid.txt"),
        "libsvm": sources.LibSVM(DATA / "libsvm/agaricus.txt.test"),
        "python": sources.Dataset("own_data:PurePython"),
    }[work.get("source", "photos")]
    steps = {
        "none": [],
        "uint8": training,
        "float32": [*training, ops.Normalize(MEAN, STD)],
        "validation": [ops.Resize(256), ops.CenterCrop(SIDE)],
        "map": [*training, ops.Map("versus:unchanged")],
        "detection": [ops.RandomZoomOut(), ops.RandomIoUCrop(), ops.Resize((300, 300))],
    }[work.get("ops", "uint8")]
    options = {"transport": work.get("transport", "auto"), "padded": work.get("source") == "text"}
    return fl.Loader(fl.Pipeline(source, steps), work.get("batch", BATCH), **options)


def digest_of(batch):
    digest = hashlib.sha256()
    for column in batch.values():
        is_dense = isinstance(column, np.ndarray)
        parts = (getattr(column, name, None) for name in ("values", "shapes", "data", "indices"))
        for array in [column] if is_dense else (each for each in parts if each is not None):
            digest.update(array.tobytes())
    return digest.hexdigest()


def train(work, folder):
    """Prints the seconds to the first batch, and its digest. Then times a round for each line."""
    if work.get("index"):
        index(folder / "photos.lst")
    began = time.perf_counter()
    with loader_for(work, folder) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        first = next(batches)
        print(json.dumps([time.perf_counter() - began, digest_of(first)]), flush=True)
        for _ in sys.stdin:
            # The first uses up what was prefetched.
            for seconds in sized((0.5, 1.5), (0.01, 0.01)):
                began, cpu, samples = time.perf_counter(), time.process_time(), 0
                while (elapsed := time.perf_counter() - began) < seconds:
                    samples += len(next(batches).ids)
            memory = max(each.memory_info().rss for each in psutil.Process().children(True))
            figures = samples / elapsed, (time.process_time() - cpu) / samples, memory
            print(json.dumps(figures), flush=True)


@contextlib.contextmanager
def trainer(tree, work, folder):
    """Gives the seconds to its first batch, its digest, and a function that times one round."""

    def one_round():
        wait_until_quiet()
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    variables = {
        "PYTHONPATH": os.pathsep.join([f"{tree}/client", f"{tree}/server"]),
        "FEEDLINE_ADDRESS": "",
        "FEEDLINE_DEVICE": "cpu",
        "FEEDLINE_CACHE_BYTES": work.get("cache", "0"),
        "FEEDLINE_INDEX_DIR": tempfile.mkdtemp(dir=folder),
    }
    command = [sys.executable, __file__, "--train", json.dumps(work), folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    wait_until_quiet()
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        yield *json.loads(process.stdout.readline()), one_round


def compare(other, names, rounds, folder):
    for tree in sized((ROOT, other), ()):  # So that no start below compiles the kernels.
        with trainer(tree, {}, folder):
            pass
    print("| Work | Samples/s | Ratio | Trainer's CPU time, ratio | Worker's memory, ratio |")
    print("|---" * 5 + "|")
    starts = []
    for name in names:
        with (
            trainer(ROOT, WORK[name], folder) as (our_start, our_batch, ours),
            trainer(other, WORK[name], folder) as (their_start, their_batch, theirs),
        ):
            if our_batch != their_batch:
                sys.exit(f"{name}: the two commits give different first batches")
            pairs = [(ours(), theirs()) for _ in range(rounds + 1)][1:]
        starts.append(our_start / their_start)
        ratios = [spread([a[n] / b[n] for a, b in pairs], "{:.2f}") for n in range(3)]
        print(f"| {name} | {spread([a[0] for a, _ in pairs])} | {' | '.join(ratios)} |", flush=True)
    print(f"\nThe time to the first batch, as a ratio: {spread(starts, '{:.2f}')}")


def tree_of(commit):
    """It is kept, with the kernels that it compiles."""
    commit = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
    if not (tree := ROOT / ".venvs" / commit).exists():
        archive = subprocess.check_output(["git", "archive", commit, "client", "server"], cwd=ROOT)
        tree.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    return tree


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs=sized(None, "?"))
    parser.add_argument("--rounds", type=int, default=sized(5, 1))
    parser.add_argument(
        "--only", default=sized("", "cold"), help="A pattern for the names of the work."
    )
    parser.add_argument("--train", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.train:
        train(json.loads(flags.train), Path(flags.commit))
        sys.exit()
    other = ROOT if IS_TINY else tree_of(flags.commit)
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch))
        chosen = [name for name in WORK if re.search(flags.only, name)]
        compare(other, chosen, flags.rounds, Path(scratch))
