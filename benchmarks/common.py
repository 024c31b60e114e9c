"""What the benchmarks share: data, servers, timing, and the check that peers do the same work."""

import collections
import contextlib
import hashlib
import itertools
import json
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

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("BENCH_DATA", ROOT.parent / "shared" / "data"))
PHOTOS, COCO = DATA / "photos", DATA / "coco"
# Set by tiny.py. A script then runs its code and its checks once, and its figures mean nothing.
IS_TINY = bool(os.environ.get("BENCH_TINY"))
RECORDS = Path(tempfile.gettempdir() if IS_TINY else ROOT / "build", "ratios.jsonl")
BATCH = 8 if IS_TINY else int(os.environ.get("BENCH_BATCH", 64))
SIDE = 224 if IS_TINY else int(os.environ.get("BENCH_SIDE", 224))
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# A trainer that does nothing is always starved.
logging.getLogger("feedline").setLevel(logging.ERROR)
# No peer may report its use, or look for a newer version of itself.
os.environ |= dict.fromkeys(
    ["DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "LITDATA_DISABLE_VERSION_CHECK"], "1"
)


def sized(full, tiny):
    return tiny if IS_TINY else full


def is_installed(environment, needed_by):
    """Whether .venvs/ has it. If not, the output says what is left out."""
    if not (is_there := (ROOT / ".venvs" / environment / "bin").exists()):
        print(f"Left out {needed_by}: .venvs/{environment} is not installed", flush=True)
    return is_there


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


def made_up_photographs(folder, count, height=375, width=500):
    """Of ImageNet's usual size, in 4:4:4. As in nature, detail weakens with its frequency."""
    from PIL import Image

    rng = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 0.004
    for number in range(count):
        waves = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(3, height, width))) / frequency**1.4)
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

    for _ in range(sized(50, 0)):
        if psutil.cpu_percent(0.2) < 25:
            return


def gil_seconds(pid, batches):
    """For a sample: how long a worker holds the GIL, by py-spy, while this takes its batches."""
    seconds = sized(10, 1)
    command = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
    command += ["--format=raw", "--rate=200", f"--duration={seconds}"]
    command += ["--pid", str(pid), "--output"]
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
    return sum(map(int, counts)) / (200 * seconds) / per_second


# Peers draw their own crops and orders, so their values are compared by statistics. Each may differ
# by this share, for another library's filters and rounding,
TOLERANCE = 0.1
# and by this many standard errors, for the luck of the draw.
STANDARD_ERRORS = 5
# In place of a tolerance: the bytes must be the same, or the values need not be alike at all.
EXACT, ANY_VALUES = "exact", "any values"
CHECKED_SAMPLES = sized(512, 32)


class DifferentWorkError(Exception):
    pass


def as_array(value):
    """From any framework's tensor, on any device."""
    for method in ("as_cpu", "as_array", "cpu", "asnumpy", "get"):
        if hasattr(value, method):
            value = getattr(value, method)()
    return np.asarray(value)


def as_images(value):
    """With the channels last. A peer may use whichever layout is quicker for it."""
    images = as_array(value)
    return np.moveaxis(images, -3, -1) if images.shape[-3] < images.shape[-1] else images


def image_field(batch):
    """The usual `view`. A batch is a mapping, a sequence with the images first, or the images."""
    if hasattr(batch, "keys"):
        batch = batch["image"]
    return {"image": as_images(batch[0] if isinstance(batch, list | tuple) else batch)}


def work_of(batches, view=image_field, samples=CHECKED_SAMPLES):
    """Describes the next samples of a loader for `check_same_work`, in a form that JSON can hold.

    `view` takes a batch, and gives each field's samples as arrays. It is never timed.
    """
    counts, fields = [], collections.defaultdict(_Field)
    for batch in batches:
        columns = view(batch)
        (count,) = set(map(len, columns.values()))
        counts.append(count)
        for name, column in columns.items():
            for sample in column:
                fields[name].add(as_array(sample))
        if sum(counts) >= samples:
            break
    else:
        raise DifferentWorkError(f"a loader ended after {sum(counts)} of {samples} samples")
    described = {name: field.described() for name, field in fields.items()}
    return {"batch sizes": sorted(set(counts)), "fields": described}


class _Field:
    def __init__(self):
        self._dtypes, self._shapes, self._digest = set(), set(), hashlib.sha256()
        self._statistics = collections.defaultdict(list)

    def add(self, sample):
        self._dtypes.add(sample.dtype.name)
        self._shapes.add(sample.shape)
        self._digest.update(repr(sample.shape).encode() + sample.tobytes())
        found, values = {"size": sample.size}, sample.astype(np.float64)
        if values.size:
            found |= {"mean": values.mean(), "deviation": values.std()}
        if values.ndim >= 3 and values.size:
            # This shows a resize with no antialiasing, and the next a swap of channels.
            found["roughness"] = np.abs(np.diff(values, axis=-3)).mean()
            for channel in range(values.shape[-1]):
                found[f"mean of channel {channel}"] = values[..., channel].mean() - found["mean"]
        for name, value in found.items():
            self._statistics[name].append(value)

    def described(self):
        sides = itertools.zip_longest(*self._shapes)
        return {
            "dtype": sorted(self._dtypes),
            "shape": [each[0] if len(set(each)) == 1 else "varies" for each in sides],
            "digest": self._digest.hexdigest(),
            "statistics": {
                name: [float(np.mean(each)), float(np.std(each) / len(each) ** 0.5)]
                for name, each in self._statistics.items()
            },
        }


def check_same_work(name, ours, theirs, tolerance=TOLERANCE, fields=None):
    """Raises unless two results of `work_of` agree. `fields` are all that `theirs` is to have."""

    def expect(what, our_value, their_value):
        if our_value != their_value:
            raise DifferentWorkError(f"{name} differs in {what}: {their_value}, not {our_value}")

    expect("its batch sizes", ours["batch sizes"], theirs["batch sizes"])
    expect("its fields", sorted(fields or ours["fields"]), sorted(theirs["fields"]))
    for field, their in theirs["fields"].items():
        our = ours["fields"][field]
        for key in ["dtype", "shape"] + ["digest"] * (tolerance == EXACT):
            expect(f"the {key} of {field}", our[key], their[key])
        if tolerance == EXACT:
            continue
        share = TOLERANCE if tolerance == ANY_VALUES else tolerance
        for key in ["size"] if tolerance == ANY_VALUES else our["statistics"]:
            (a, a_error), (b, b_error) = our["statistics"][key], their["statistics"][key]
            # A mean may be near 0, so it is measured against how far the values spread.
            scale = our["statistics"]["deviation"][0] if key.startswith("mean") else a
            allowed = share * scale + STANDARD_ERRORS * np.hypot(a_error, b_error)
            if not abs(a - b) <= allowed:
                raise DifferentWorkError(
                    f"{name} differs in the {key} of {field}: {b:.4g}, not {a:.4g} ± {allowed:.2g}"
                )


def check_close(name, ours, theirs, tolerance):
    """For two arrays that are made of the same input. `tolerance` bounds every difference."""
    ours, theirs = as_array(ours), as_array(theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        found, wanted = (f"{each.dtype}{list(each.shape)}" for each in (theirs, ours))
        raise DifferentWorkError(f"{name} gives {found}, not {wanted}")
    if not (most := np.abs(ours.astype(np.float64) - theirs).max()) <= tolerance:
        raise DifferentWorkError(f"{name} differs by up to {most:.4g}, and may by {tolerance}")


def race(name, ours, theirs, batch_size, batches, rounds, views=None, tolerance=TOLERANCE):
    """Checks and times two loaders in this process. `views` has one for each, as for `work_of`."""
    streams = [itertools.chain.from_iterable(itertools.repeat(each)) for each in (ours, theirs)]
    our_view, their_view = views or [image_field] * 2
    # Theirs first. A worker that torch forks while a thread of gRPC is at work may abort.
    their_work, our_work = work_of(streams[1], their_view), work_of(streams[0], our_view)
    check_same_work(name, our_work, their_work, tolerance)
    if (sizes := our_work["batch sizes"]) != [batch_size]:
        raise DifferentWorkError(f"{name} has batches of {sizes}, which count as {batch_size}")
    batches = sized(batches, 1)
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
    return leads


def record(feature, size, interface, peer, ratios):
    """Keeps a ratio for the table that survey.py ends with. A later one replaces an earlier."""
    RECORDS.parent.mkdir(exist_ok=True)
    with RECORDS.open("a") as file:
        print(json.dumps([feature, size, interface, peer, statistics.median(ratios)]), file=file)


def recorded():
    return (
        [json.loads(each) for each in RECORDS.read_text().splitlines()] if RECORDS.exists() else []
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
