"""Seconds from `import feedline` to a private server's first batch, for several kinds of job.

A new installation has no compiled kernels, and each round of it gets an empty folder for them.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import PHOTOS, spread, subsampled, training_pipeline, wait_until_quiet

TEXT = PHOTOS.parent / "text/wikitext2_valid.txt"
JOBS = ["Photographs", "The same in 4:2:0", "Lines of text", "Packed tokens", "A CSV table"]


def write_data(folder):
    import numpy as np

    subsampled(PHOTOS, folder / "subsampled")
    rng = np.random.default_rng(0)
    rng.integers(0, 500, 10**7, np.uint16).tofile(folder / "tokens.bin")
    names = ",".join(f"x{n}" for n in range(10))
    np.savetxt(
        folder / "table.csv", rng.random((10**4, 10)), "%.4f", ",", header=names, comments=""
    )


def first_batch(job, folder):
    began = time.perf_counter()
    import feedline as fl

    sources = fl.sources
    pipelines = [
        lambda: training_pipeline(sources.ImageFolder(PHOTOS), "float32"),
        lambda: training_pipeline(sources.ImageFolder(folder / "subsampled"), "float32"),
        lambda: fl.Pipeline(sources.TextLines(TEXT)),
        lambda: fl.Pipeline(sources.Packed(sources.TokenFile(folder / "tokens.bin", eos=0), 2048)),
        lambda: fl.Pipeline(sources.Table(folder / "table.csv")),
    ]
    with fl.Loader(pipelines[JOBS.index(job)](), 64) as loader:
        next(iter(loader))
        print(time.perf_counter() - began)


def seconds_for(job, folder, is_new):
    variables = {"FEEDLINE_INDEX_DIR": tempfile.mkdtemp(dir=folder)}
    if is_new:
        variables["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    wait_until_quiet()
    command = [sys.executable, __file__, "--job", job, folder]
    return float(subprocess.check_output(command, env=os.environ | variables))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.job:
        first_batch(flags.job[0], Path(flags.job[1]))
        sys.exit()
    subprocess.run([sys.executable, "-m", "feedline_server.engine.warm"], check=True)
    print("| Job | In a new installation, s | With compiled kernels, s |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder))
        for job in JOBS:
            times = (
                [seconds_for(job, folder, is_new) for _ in range(flags.rounds)]
                for is_new in (True, False)
            )
            print(f"| {job} |", *(f"{spread(each, '{:.1f}')} |" for each in times), flush=True)
