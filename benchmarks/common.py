"""What the benchmarks share."""

import contextlib
import itertools
import logging
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PHOTOS = ROOT.parent / "shared" / "data" / "photos"
BATCH, SIDE = int(os.environ.get("BENCH_BATCH", 64)), int(os.environ.get("BENCH_SIDE", 224))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# A trainer that does nothing is always starved.
logging.getLogger("feedline").setLevel(logging.ERROR)


def photographs(root):
    """Each file, with its label."""
    folders = sorted(path for path in Path(root).resolve().iterdir() if path.is_dir())
    files = [(p, n) for n, folder in enumerate(folders) for p in sorted(folder.iterdir())]
    found = [(str(p), n) for p, n in files if p.suffix in (".jpg", ".jpeg", ".png", ".webp")]
    if not found:
        sys.exit(f"{root} has no CLASS/*.jpg files; pass --data")
    return found


def subsampled(root, folder):
    """A copy of the photographs as cameras and the web have them: 4:2:0, at quality 90."""
    from PIL import Image

    for name, label in photographs(root):
        (place := Path(folder, f"{label:04}")).mkdir(parents=True, exist_ok=True)
        Image.open(name).save(place / Path(name).name, quality=90, subsampling="4:2:0")
    return folder


def made_up_photographs(folder, count):
    """Of ImageNet's usual size, in 4:4:4. As in nature, detail weakens with its frequency."""
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(375)[:, None], np.fft.rfftfreq(500)) + 0.004
    for number in range(count):
        waves = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(3, 375, 500))) / frequency**1.4)
        planes = (128 + waves / waves.std() * [[[55]], [[14]], [[14]]]).clip(0, 255)
        image = Image.merge("YCbCr", [Image.fromarray(each) for each in planes.astype(np.uint8)])
        (place := Path(folder, str(number % 4))).mkdir(parents=True, exist_ok=True)
        image.save(place / f"{number}.jpg", quality=92, subsampling="4:4:4")
    return folder


def training_pipeline(source, dtype):
    import feedline as fl

    ops = [fl.ops.RandomResizedCrop(SIDE), fl.ops.RandomFlip()]
    return fl.Pipeline(source, ops + [fl.ops.Normalize(MEAN, STD)] * (dtype == "float32"))


def write_list(files, folder):
    with tempfile.NamedTemporaryFile("w", suffix=".lst", dir=folder, delete=False) as out:
        out.writelines(f"{n}\t{label}\t{name}\n" for n, (name, label) in enumerate(files))
    return out.name


def crops_of(images):
    """The geometry that the training pipeline draws for a table of images."""
    import numpy as np

    import feedline as fl
    from feedline_server.draws import Draws
    from feedline_server.kernels.pixel_plan import PixelPlan
    from feedline_server.ops.base import op_of
    from feedline_server.transforms.plan import TransformPlan
    from feedline_server.types.base import file_field
    from feedline_server.types.image import Image as ImageType

    geometry, schema = (
        TransformPlan(images.upright_sizes),
        {"image": file_field("image", ImageType())},
    )
    pipeline = training_pipeline(fl.sources.ImageFolder(ROOT), "uint8").to_proto()
    for place, op in enumerate(pipeline.ops):
        op_of(op, schema, {}).apply(geometry, Draws(0, 0, np.arange(len(images.table)), (place,)))
    return PixelPlan(images.upright_sizes, geometry.transforms)


def planned(files, indexed=False):
    """The files in memory, and their crops."""
    import numpy as np

    from feedline_server.codecs.images import ADDRESS, LENGTH, inspect
    from feedline_server.codecs.jpeg.marks import marks_of
    from feedline_server.storage.blobs import Marks

    images, _ = inspect([Path(name).read_bytes() for name, _ in files])
    if indexed:
        marks, offsets = marks_of(images.table[:, ADDRESS], images.table[:, LENGTH])
        spans = np.column_stack([marks.ctypes.data + 8 * offsets[:-1], np.diff(offsets)])
        images.put_marks(slice(None), Marks(spans, marks))
    return images, crops_of(images)


def index(path):
    command = [sys.executable, "-m", "feedline_server", "index", path]
    subprocess.run(command, check=True, capture_output=True)


def wait_until_quiet():
    """The last contender goes on prefetching for a while."""
    import psutil

    for _ in range(50):
        if psutil.cpu_percent(0.2) < 25:
            return


def gil_seconds(pid, batches):
    """For a sample: how long a worker holds the GIL, by py-spy, while this takes its batches."""
    command = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
    command += ["--format=raw", "--rate=200", "--duration=10", "--pid", str(pid), "--output"]
    with (
        tempfile.NamedTemporaryFile() as out,
        subprocess.Popen([*command, out.name], stdout=subprocess.PIPE, text=True) as spy,
    ):
        began, samples = time.perf_counter(), 0
        while spy.poll() is None:
            samples += len(next(batches).ids)
        per_second = samples / (time.perf_counter() - began)
        # An error is a sample that found the GIL held, but could not read the stack.
        counts = re.search(r"Samples: (\d+) Errors: (\d+)", spy.stdout.read()).groups()
    return sum(map(int, counts)) / 2000 / per_second


def race(name, ours, theirs, batch_size, batches, rounds):
    streams = [itertools.chain.from_iterable(itertools.repeat(each)) for each in (ours, theirs)]
    rates = [[], []]
    for _ in range(rounds + 1):
        for stream, measured in zip(streams, rates, strict=True):
            wait_until_quiet()
            sum(1 for _ in itertools.islice(stream, batches // 2))  # Uses up what was prefetched.
            began = time.perf_counter()
            sum(1 for _ in itertools.islice(stream, batches))
            measured.append(batches * batch_size / (time.perf_counter() - began))
    leads = [a / b for a, b in zip(*rates, strict=True)][1:]
    print(
        f"| {name} | {spread(rates[0][1:])} | {spread(rates[1][1:])} | {spread(leads, '{:.2f}')} |"
    )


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
