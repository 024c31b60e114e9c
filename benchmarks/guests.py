"""The jobs that come and go in crowd.py, and the code that they have the worker run."""

import contextlib
import io
import itertools
import os
import tarfile
import time
from pathlib import Path

import numpy as np

from common import PHOTOS, sized, training_pipeline

# Twenty in all.
KINDS = {
    "photographs": 3,
    "eight ranks with no name": 2,
    "4K photographs, batch 64": 2,
    "4K photographs, batch 256": 1,
    "3,000 tars": 2,
    "a Map that hangs": 1,
    "a Dataset that spins for ever": 1,
    "a Dataset that forks and crashes": 2,
    "a Map that sleeps 1 s a sample": 2,
    "a Map that computes 1 s a sample": 1,
    "a Dataset of 200 MB": 2,
    "a loop that always breaks": 1,
}
# These leave the cores to the others.
IDLE = ("a Map that hangs", "a Map that sleeps 1 s a sample")


def hang(sample, rng):
    time.sleep(1e6 * (rng.random() < 0.01))
    return sample


def sleep(sample, rng):
    time.sleep(1)
    return sample


def compute(sample, rng):
    until = time.process_time() + 1
    while time.process_time() < until:
        pass
    return sample


class Own:
    def __init__(self, trouble="", megabytes=0):
        self.trouble, self.table = trouble, np.ones(megabytes * 10**6 + 1, np.uint8)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if self.trouble == "spins" and index % 97 == 5:
            sum(itertools.count())
        if self.trouble == "crashes" and index % 97 == 5:
            if not os.fork():
                time.sleep(1e6)
            os._exit(1)
        return np.full(256, sum(n * n % 7 for n in range(20_000)) + int(self.table[0]), np.float32)


def make_data(folder, photos):
    from PIL import Image

    (folder / "4k/a").mkdir(parents=True)
    for number, (name, _) in enumerate(photos[: sized(16, 1)]):
        large = Image.open(name).resize(sized((3840, 2160), (384, 216)), Image.BICUBIC)
        grain = np.random.default_rng(number).normal(0, 4, (large.height, large.width, 1))
        grainy = Image.fromarray((np.asarray(large) + grain).clip(0, 255).astype(np.uint8))
        grainy.save(folder / f"4k/a/{number}.jpg", quality=92, progressive=number % 8 == 0)
        for copy in range(1, 64):
            os.link(folder / f"4k/a/{number}.jpg", folder / f"4k/a/{number}-{copy}.jpg")
    (folder / "tars").mkdir()
    for number in range(sized(3000, 3)):
        data, member = Path(photos[number % len(photos)][0]).read_bytes(), tarfile.TarInfo("a.jpg")
        member.size = len(data)
        with tarfile.open(folder / f"tars/{number}.tar", "w") as tar:
            tar.addfile(member, io.BytesIO(data))


def _pipeline_and_batch(kind, folder):
    import feedline as fl

    def own(**arguments):
        return fl.Pipeline(fl.sources.Dataset("guests:Own", **arguments)), 32

    def mapped(function):
        ops = [fl.ops.RandomResizedCrop(224), fl.ops.Map(f"guests:{function}")]
        return fl.Pipeline(fl.sources.ImageFolder(PHOTOS), ops), 8

    def plain(source, batch=32):
        return training_pipeline(source, "uint8"), batch

    return {
        "4K photographs, batch 64": plain(fl.sources.ImageFolder(folder / "4k"), 64),
        "4K photographs, batch 256": plain(fl.sources.ImageFolder(folder / "4k"), 256),
        "3,000 tars": plain(fl.sources.WebDataset(folder / "tars/*.tar")),
        "a Map that hangs": mapped("hang"),
        "a Dataset that spins for ever": own(trouble="spins"),
        "a Dataset that forks and crashes": own(trouble="crashes"),
        "a Map that sleeps 1 s a sample": mapped("sleep"),
        "a Map that computes 1 s a sample": mapped("compute"),
        "a Dataset of 200 MB": own(megabytes=200),
    }.get(kind) or plain(fl.sources.ImageList(folder / "photos.lst"))


def visit(kind, folder, address, seed, leave):
    """Reads until `leave` is set. Gives the Loaders' errors, which only troubled code may have."""
    import threading

    import feedline as fl

    pipeline, batch = _pipeline_and_batch(kind, folder)
    size, errors = 8 if kind.startswith("eight") else 1, []
    options = {"address": address, "seed": seed, "on_error": "skip", "max_skipped": 10**6}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(fl.Loader(pipeline, batch, rank=n, world_size=size, **options))
            for n in range(size)
        ]

        def read():
            try:
                for epoch in itertools.count():
                    for loader in ranks:
                        loader.set_epoch(epoch)
                    for _ in zip(*ranks, strict=True):
                        if kind == "a loop that always breaks":
                            break
            except Exception as error:
                errors.extend([error] * (not leave.is_set()))

        (reader := threading.Thread(target=read)).start()
        leave.wait()
    reader.join()
    return errors
