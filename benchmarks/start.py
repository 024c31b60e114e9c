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

import numpy as np

from common import (
    DATA,
    IS_TINY,
    PHOTOS,
    sized,
    spread,
    subsampled,
    training_pipeline,
    wait_until_quiet,
)

TEXT = DATA / "text/wikitext2_valid.txt"
JOBS = ["Photographs", "The same in 4:2:0", "Lines of text", "Packed tokens", "A CSV table"]
# The clock starts before this file is imported, since that imports NumPy, as Feedline would.
TRAINER = """
import sys, time
began = time.perf_counter()
import start
start.first_batch(began, *sys.argv[1:])
"""


def write_data(folder):
    subsampled(PHOTOS, folder / "subsampled")
    rng = np.random.default_rng(0)
    rng.integers(0, 500, sized(10**7, 10**5), np.uint16).tofile(folder / "tokens.bin")
    names = ",".join(f"x{n}" for n in range(10))
    np.savetxt(
        folder / "table.csv", rng.random((10**4, 10)), "%.4f", ",", header=names, comments=""
    )


def first_batch(began, job, folder):
    import feedline as fl

    sources, folder = fl.sources, Path(folder)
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
    if is_new and not IS_TINY:  # Compiling alone would take most of a tiny run.
        variables["NUMBA_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    wait_until_quiet()
    command, here = [sys.executable, "-c", TRAINER, job, folder], Path(__file__).parent
    return float(subprocess.check_output(command, env=os.environ | variables, cwd=here))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    flags = parser.parse_args()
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
