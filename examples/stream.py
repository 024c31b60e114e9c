"""Starts the service, streams a few epochs to two ranks, and shows what each one got."""

import argparse
import contextlib
import importlib.resources
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from rich.progress import Progress

import feedline as fl

PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
RANKS = 2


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
    print("Starting the service. The first start compiles its kernels.")
    command = ["serve", "--listen=127.0.0.1:0", f"--data-root={data}", "--log-level=warning"]
    with subprocess.Popen(
        [sys.executable, "-m", "feedline_server", *command], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server.stdout.readline().removeprefix("ready: ").strip() or sys.exit(1)
        finally:
            server.terminate()


def stream(loaders, epochs):
    shares, began = [0] * RANKS, time.perf_counter()
    with Progress() as progress:
        bar = progress.add_task("", total=epochs * len(loaders[0]))
        for epoch in range(epochs):
            for batches in zip(*loaders, strict=True):
                shares = [n + len(batch.ids) for n, batch in zip(shares, batches, strict=True)]
                rate = sum(shares) / (time.perf_counter() - began)
                progress.update(bar, advance=1, description=f"epoch {epoch}, {rate:,.0f} images/s")
    print(f"{sum(shares):,} images of {len(loaders[0].classes)} classes at {rate:,.0f} images/s")
    for rank, share in enumerate(shares):
        print(f"rank {rank}: {share:,} images ({share / sum(shares):.1%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="one subfolder for each class")
    parser.add_argument("--epochs", type=int, default=10)
    flags = parser.parse_args()
    with contextlib.ExitStack() as stack:
        data = flags.folder or sample_folder(
            Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
        data = Path(data).expanduser()
        ops = [fl.ops.RandomResizedCrop(224), fl.ops.RandomFlip()]
        pipeline = fl.Pipeline(fl.sources.ImageFolder(data), ops)
        options = {
            "world_size": RANKS,
            "job": "demo",
            "address": stack.enter_context(service(data)),
        }
        # In real training each rank is a process, and its launcher gives it its number.
        loaders = [fl.Loader(pipeline, 32, rank=rank, **options) for rank in range(RANKS)]
        stream([stack.enter_context(loader) for loader in loaders], max(flags.epochs, 1))


if __name__ == "__main__":
    try:
        main()
    except fl.FeedlineError as error:
        sys.exit(f"Error: {error}")
