"""What the benchmarks share."""

import contextlib
import statistics
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PHOTOS = ROOT.parent / "shared" / "data" / "photos"
BATCH, SIDE = 64, 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photographs(root):
    """Each file, with its label."""
    folders = sorted(path for path in Path(root).iterdir() if path.is_dir())
    found = [(str(p), n) for n, folder in enumerate(folders) for p in sorted(folder.glob("*.jp*g"))]
    if not found:
        sys.exit(f"{root} has no CLASS/*.jpg files; pass --data")
    return found


def training_pipeline(source, dtype):
    import feedline as fl

    ops = [fl.ops.RandomResizedCrop(SIDE), fl.ops.RandomFlip()]
    return fl.Pipeline(source, ops + [fl.ops.Normalize(MEAN, STD)] * (dtype == "float32"))


def spread(values, form="{:,.0f}"):
    low, middle, high = (form.format(f(values)) for f in (min, statistics.median, max))
    return f"{middle} ({low} to {high})"


@contextlib.contextmanager
def feedline(*arguments):
    """Runs a command of the server, and gives its process and address once it is ready."""
    command = [sys.executable, "-m", "feedline_server", *map(str, arguments), "--log-level=warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[1]
        finally:
            process.terminate()
