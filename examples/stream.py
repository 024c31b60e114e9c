"""Starts the service, streams photographs to two ranks, and says what they got and how fast."""

import argparse
import collections
import contextlib
import importlib.resources
import logging
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

import feedline as fl

PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
RANKS, BATCH, SECONDS = 2, 32, 20
# The rate is that of these last seconds. In a new installation, a slower decoder serves at first.
RECENT_SECONDS = 3
console = Console(markup=False, highlight=False, soft_wrap=True)


def sample_folder(root):
    """scikit-image's photographs as JPEGs, each a class with a hundred copies."""
    for name in PHOTOGRAPHS:
        folder = root / Path(name).stem
        folder.mkdir(parents=True)
        with Image.open(importlib.resources.files("skimage") / "data" / name) as image:
            image.convert("RGB").save(folder / "0.jpg", quality=90)
        for copy in range(1, 100):
            shutil.copy(folder / "0.jpg", folder / f"{copy}.jpg")
    return root


@contextlib.contextmanager
def service(data):
    command = ["serve", "--listen=127.0.0.1:0", f"--data-root={data}", "--log-level=error"]
    with subprocess.Popen(
        [sys.executable, "-m", "feedline_server", *command], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server.stdout.readline().removeprefix("ready: ").strip() or sys.exit(1)
        finally:
            server.terminate()


def stream(loaders, steps):
    """Gives the sample ids, by epoch, step and rank, and the last rate."""
    epochs, began, images = collections.defaultdict(list), time.perf_counter(), 0
    recent = collections.deque([(began, 0)])
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=1)
        for batches in zip(*(loader.stream() for loader in loaders), strict=True):
            epochs[batches[0].epoch].append([batch.ids for batch in batches])
            images += sum(len(batch.ids) for batch in batches)
            recent.append((now := time.perf_counter(), images))
            while now - recent[1][0] > RECENT_SECONDS:
                recent.popleft()
            rate = (images - recent[0][1]) / (now - recent[0][0])
            words = f"epoch {batches[0].epoch:3}  {rate:6,.0f} images/s"
            done = sum(map(len, epochs.values())) / steps if steps else (now - began) / SECONDS
            bar.update(task, completed=done, description=words)
            if done >= 1:
                break
    return list(epochs.values()), rate


def report(epochs, rate):
    shares = np.sum([[len(ids) for ids in step] for steps in epochs for step in steps], axis=0)
    console.print(f"Streamed {shares.sum():,} images, lately at {rate:,.0f} images/s.")
    for rank, share in enumerate(shares):
        console.print(f"  rank {rank}: {share:,} images ({share / shares.sum():.1%})")
    seen = [np.concatenate([ids for step in steps for ids in step]) for steps in epochs]
    repeats = sum(len(ids) - len(np.unique(ids)) for ids in seen)
    console.print(f"Epochs begun: {len(epochs)}. Images that came twice within one: {repeats}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="one subfolder for each class")
    parser.add_argument("--epochs", type=int, default=0, help=f"by default, {SECONDS} s of them")
    flags = parser.parse_args()
    if flags.folder and not Path(flags.folder).expanduser().is_dir():
        sys.exit(f"Error: {flags.folder} is not a folder")
    # A loop with no model always waits for its data, which a Loader would warn of.
    logging.getLogger("feedline").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        data = flags.folder or sample_folder(
            Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        data = Path(data).expanduser()
        ops = [fl.ops.RandomResizedCrop(224), fl.ops.RandomFlip()]
        pipeline, began = fl.Pipeline(fl.sources.ImageFolder(data), ops), time.perf_counter()
        console.print("Starting the service. A new installation first compiles a few kernels.")
        address = stack.enter_context(service(data))
        # In real training each rank is a process, and its launcher gives it its number.
        options = {"world_size": RANKS, "job": "demo", "address": address}
        loaders = [
            stack.enter_context(fl.Loader(pipeline, BATCH, rank=rank, **options))
            for rank in range(RANKS)
        ]
        first = next(iter(loaders[0]))["image"]
        loaders[0].set_epoch(0)
        console.print(
            f"The first batch came after {time.perf_counter() - began:.1f} s: {len(first)} random "
            f"crops of 224 by 224, from photographs in {len(loaders[0].classes)} classes."
        )
        report(*stream(loaders, max(flags.epochs, 0) * len(loaders[0])))


if __name__ == "__main__":
    try:
        main()
    except fl.FeedlineError as error:
        sys.exit(f"Error: {error}")
