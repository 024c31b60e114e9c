"""What the benchmarks share."""

import contextlib
import logging
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PHOTOS = ROOT.parent / "shared" / "data" / "photos"
BATCH, SIDE = 64, 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# A trainer that does nothing is always starved.
logging.getLogger("feedline").setLevel(logging.ERROR)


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


def write_list(files, folder):
    with tempfile.NamedTemporaryFile("w", suffix=".lst", dir=folder, delete=False) as out:
        out.writelines(f"{n}\t{label}\t{name}\n" for n, (name, label) in enumerate(files))
    return out.name


def planned(files):
    """The files in memory, and the crops that the training pipeline draws for them."""
    import numpy as np

    import feedline as fl
    from feedline_server.backends.headers import inspect
    from feedline_server.geometry import draws, ops, scene

    images = [inspect(Path(name).read_bytes()) for name, _ in files]
    crops = scene.Scene(np.array([image.upright_size for image in images]))
    pipeline = training_pipeline(fl.sources.ImageFolder(ROOT), "uint8").to_proto()
    ops.apply(pipeline.ops, crops, draws.Draws(0, 0, np.arange(len(images))))
    return images, crops


def index(path):
    command = [sys.executable, "-m", "feedline_server", "index", path]
    subprocess.run(command, check=True, capture_output=True)


def wait_until_quiet():
    """The last contender goes on prefetching for a while."""
    import psutil

    for _ in range(50):
        if psutil.cpu_percent(0.2) < 25:
            return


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


@contextlib.contextmanager
def etcd():
    """Runs one, and gives what --state takes."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        clients, peers = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in (a, b))
    command = [ROOT / ".venvs/etcd/bin/etcd", f"--listen-peer-urls={peers}"]
    command += [f"--{kind}-client-urls={clients}" for kind in ("listen", "advertise")]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([*command, f"--data-dir={folder}"], stderr=subprocess.DEVNULL) as process,
    ):
        try:
            yield clients.replace("http", "etcd")
        finally:
            process.kill()
