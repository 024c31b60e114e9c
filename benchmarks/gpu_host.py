"""A whole worker's CPU time and GIL for an indexed image, with a GPU that does nothing.

It reads the files, does all that the CUDA backend does on the host, and serves a trainer.
"""

import argparse
import contextlib
import itertools
import os
import tempfile
import time
from pathlib import Path

import psutil

import feedline as fl
from common import (
    PHOTOS,
    feedline,
    gil_seconds,
    index,
    photographs,
    sized,
    spread,
    subsampled,
    training_pipeline,
    write_list,
)

BATCH = sized(256, 8)
# For the worker's process.
IDLE_CARD = """
import sys
if "feedline_server.process.worker" in sys.orig_argv:
    import gpu_host
    from feedline_server.kernels import choose
    choose.backend_for_worker = gpu_host.idle_backend
"""


class IdleQueue:
    capacity = 1 << 28
    until_done = contextlib.nullcontext

    def __init__(self):
        import numpy as np

        self._staging = np.zeros(self.capacity, np.uint8)

    def reserve(self, sent, scratch):
        return self._staging[:sent], 0

    def upload(self, *_):
        pass

    clear = launch = download = upload


def idle_backend(device, gpu_memory, marks_bytes, threads):
    from feedline_server.kernels.cuda.backend import QUEUES, CudaBackend

    return CudaBackend("cuda:0", [IdleQueue() for _ in range(QUEUES)], marks_bytes, threads)


def measure(title, root, folder, rounds):
    index(listed := write_list(photographs(root) * 100, folder))
    pipeline = training_pipeline(fl.sources.ImageList(listed), "uint8")
    flags = "--listen=127.0.0.1:0", f"--data-root={root}", f"--data-root={folder}", "--workers=1"
    with (
        feedline("serve", *flags) as (process, address),
        fl.Loader(pipeline, BATCH, address=address) as loader,
    ):
        (worker,), batches = psutil.Process(process.pid).children(), loader.stream()
        times = []
        for _ in range(1 + rounds):
            began, cpu = time.perf_counter(), sum(worker.cpu_times()[:2])
            samples = sum(len(each.ids) for each in itertools.islice(batches, sized(200, 2)))
            cpu, seconds = sum(worker.cpu_times()[:2]) - cpu, time.perf_counter() - began
            times.append((1e6 * cpu / samples, samples / seconds))
        cpu, rates = zip(*times[1:], strict=True)
        gil = 1e6 * gil_seconds(worker.pid, batches)
    print(f"| {title} | {spread(cpu)} | {gil:.1f} | {spread(rates)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(5, 1))
    rounds = parser.parse_args().rounds
    print("| Photographs | CPU time, µs | The GIL, µs | Images/s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(IDLE_CARD)
        path = folder, os.path.dirname(__file__), os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        os.environ["FEEDLINE_INDEX_DIR"] = f"{folder}/indexes"
        roots = [("4:4:4", PHOTOS), ("4:2:0", subsampled(PHOTOS, f"{folder}/data"))]
        for title, root in roots[: sized(None, 1)]:
            measure(title, root, folder, rounds)
