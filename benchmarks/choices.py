"""Subsets, mixtures and manifests: their rates against a plain folder's, and their scale."""

import argparse
import itertools
import multiprocessing
import os
import resource
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import feedline as fl
from common import BATCH, PHOTOS, photographs, race, sized, training_pipeline
from feedline.v1.worker_pb2 import Order
from feedline_server.engine.opening import open_reader
from feedline_server.ordering.order import ids_at
from feedline_server.storage.storage import Storage

COPIES, KINDS = sized(40, 10), {"path": "image", "label": "class"}
sources = fl.sources


def write_folders(root):
    """Ten folders of classes, one that has all their images, and a manifest of that."""
    rows = ["path,label"]
    for copy, (name, label) in itertools.product(range(COPIES), photographs(PHOTOS)):
        for folder in ("all", f"part{copy % 10}"):
            (place := root / folder / f"class{label}").mkdir(parents=True, exist_ok=True)
            (place / f"{copy}-{Path(name).name}").symlink_to(name)
        rows.append(f"all/class{label}/{copy}-{Path(name).name},class{label}")
    (root / "all.csv").write_text("\n".join(rows))
    return rows[1:]


def images_in(batch):
    return {"image": batch["path" if "path" in batch else "image"]}


def rates(root, rounds):
    plain, size = sources.ImageFolder(root / "all"), COPIES * len(photographs(PHOTOS))
    parts = [sources.ImageFolder(root / f"part{n}") for n in range(10)]
    print("| Source | Images/s | `ImageFolder` | Ratio |\n" + "|---" * 4 + "|")
    for name, source in {
        "`select`": plain.select(np.random.default_rng(0).permutation(size)[: size // 2]),
        "`split`, then `balance`": plain.split([0.9, 0.1], by="label")[0].balance(),
        "`Mix` of 2 folders": sources.Mix(parts[:2], [3, 1], size),
        "`Mix` of 10 folders": sources.Mix(parts, range(1, 11)),
        "A CSV manifest": sources.Table(root / "all.csv").declare(KINDS),
    }.items():
        pipelines = (training_pipeline(each, "uint8") for each in (source, plain))
        ours, theirs = (fl.Loader(each, BATCH, last_batch="drop") for each in pipelines)
        with ours, theirs:
            race(name, ours, theirs, BATCH, 48, rounds, [images_in] * 2)


def huge_mixture(root):
    count = sized(1000, 3)
    for number in range(count):
        (root / f"{number}.svm").write_text(f"{number} 1:1\n" * 10)
    parts = [sources.LibSVM(root / f"{number}.svm").repeat(10**5) for number in range(count)]
    pipeline = fl.Pipeline(sources.Mix(parts, range(1, count + 1)))
    reader = open_reader(pipeline.to_proto().source, Storage(["/"]))

    def plan(epoch):
        positions = np.arange(reader.info.size - BATCH, reader.info.size)
        return reader.info.ids.records_at(
            ids_at(Order(shuffle=True), epoch, reader.info.size, positions), epoch
        )

    plan(0)
    tracemalloc.start()
    plan(10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    what = f"{reader.info.size:,} samples from {count:,} sources"
    print(f"\nPlanning a step of {what}: {peak / 1e6:.2f} MB")
    with fl.Loader(pipeline, BATCH) as loader:
        next(loader.stream())
        for epoch, step in ((0, 100), (0, len(loader) - 100), (10**12, len(loader) // 2)):
            loader.set_epoch(epoch, step)
            state, began = loader.state_dict(), time.perf_counter()
            loader.load_state_dict(state)
            next(loader.stream())
            print(
                f"Resuming at epoch {epoch:,}, step {step:,}: {time.perf_counter() - began:.2f} s"
            )


def opened(path):
    """The seconds that it takes, and the process's most memory."""
    source, began = sources.Table(path).declare(KINDS), time.perf_counter()
    open_reader(fl.Pipeline(source).to_proto().source, Storage(["/"]))
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def long_manifests(root, rows):
    print("\n| Rows | MB | First open, s | Its memory, MB | To the first batch once indexed, s |")
    print("|---" * 5 + "|")
    for count in sized([10**6, 10**7], [100]):
        with open(path := root / f"{count}.csv", "w") as file:
            file.write("path,label\n")
            file.writelines(f"{row}\n" for row in itertools.islice(itertools.cycle(rows), count))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, memory = fresh.submit(opened, path).result()
        pipeline = training_pipeline(sources.Table(path).declare(KINDS), "uint8")
        began = time.perf_counter()
        with fl.Loader(pipeline, BATCH) as loader:
            next(iter(loader))
            indexed = time.perf_counter() - began
        size = path.stat().st_size / 1e6
        print(f"| {count:,} | {size:,.0f} | {seconds:.1f} | {memory:,.0f} | {indexed:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(7, 1))
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEEDLINE_INDEX_DIR"] = f"{scratch}/indexes"
        listed = write_folders(Path(scratch))
        if flags.rounds:
            rates(Path(scratch), flags.rounds)
        huge_mixture(Path(scratch))
        long_manifests(Path(scratch), listed)
