"""The host's CPU time for an indexed image: the CUDA backend's, with a device that does nothing.

Each backend starts from the bytes in memory. The time covers the index's checksums, the headers,
the crops, and all that the backend does.
"""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from common import PHOTOS, SIDE, crops_of, photographs, spread, subsampled
from feedline_server.codecs.images import inspect
from feedline_server.codecs.jpeg.marks import marks_of
from feedline_server.kernels.backend import Output, Rendering
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.kernels.cuda.backend import CudaBackend
from feedline_server.kernels.probe import run_in_turn
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.seeks import SeekIndex

BATCH, BATCHES, ROUNDS = 256, 4, 7


class IdleLane:
    capacity = 1 << 28
    until_done = contextlib.nullcontext

    def __init__(self):
        self._staging = np.zeros(self.capacity, np.uint8)

    def reserve(self, sent, scratch):
        return self._staging[:sent], 0

    def upload(self, *_):
        pass

    clear = launch = download = upload


def times_for(root):
    """Microseconds for an image in each round, by backend."""
    files = [Path(name).read_bytes() for name, _ in photographs(root)]
    ids = np.random.default_rng(0).integers(0, len(files), (BATCHES, BATCH))
    batches, everything = [Blobs.of([files[n] for n in each]) for each in ids], Blobs.of(files)
    marks, offsets = marks_of(everything.addresses, everything.sizes)
    seeks = SeekIndex(str(root), "", "", len(files))
    seeks.write(0, list(map(seeks.entry, files, np.split(marks, offsets[1:-1]))))
    out, places = np.empty(BATCH * 3 * SIDE**2, np.uint8), np.arange(BATCH + 1) * 3 * SIDE**2
    backends = {"cuda": CudaBackend("cuda:0", [IdleLane()], 0), "cpu": CpuBackend()}
    times = {name: [] for name in backends}
    for _ in range(1 + ROUNDS):
        for name, backend in backends.items():
            began = time.process_time()
            for own, blobs in zip(ids, batches, strict=True):
                images, _ = inspect(blobs)
                images.put_marks(slice(None), seeks.marks_for(own, blobs))
                backend.render(
                    Rendering(images, [Output(crops_of(images), out, places)]), run_in_turn
                )
            times[name].append((time.process_time() - began) / ids.size * 1e6)
    return times["cuda"][1:], times["cpu"][1:]


if __name__ == "__main__":
    print("| Photographs | CUDA backend, µs | CPU backend, µs | Share |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEEDLINE_INDEX_DIR"] = f"{folder}/indexes"
        for title, root in {"4:4:4": PHOTOS, "4:2:0": subsampled(PHOTOS, f"{folder}/data")}.items():
            cuda, cpu = times_for(root)
            shares = [ours / theirs for ours, theirs in zip(cuda, cpu, strict=True)]
            print(f"| {title} | {spread(cuda)} | {spread(cpu)} | {spread(shares, '{:.1%}')} |")
