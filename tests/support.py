"""Helpers for the tests: made-up data, real server processes, and waiting on conditions."""

import collections
import contextlib
import functools
import hashlib
import io
import itertools
import json
import os
import select
import socket
import struct
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import feedline as fl

ROOT = Path(__file__).resolve().parents[1]
COMMAND = [sys.executable, "-m", "feedline_server"]
MAGIC = struct.pack("<I", 0xCED7230A)
AUGMENT = [fl.ops.RandomResizedCrop(16), fl.ops.RandomFlip()]


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the outside data set {name} is absent")
    return path


def picture(number, width=40, height=30):
    """Smooth, and different for each number."""
    y, x = np.mgrid[:height, :width]
    phases = np.random.default_rng(number).uniform(0, 6, 3)
    waves = [np.sin(x / (3 + c) + y / (5 - c) + phases[c]) for c in range(3)]
    return (127 + 120 * np.stack(waves, axis=2)).astype(np.uint8)


def encode(pixels, form="JPEG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(stream := io.BytesIO(), form, **options)
    return stream.getvalue()


def npy(values):
    np.save(stream := io.BytesIO(), values)
    return stream.getvalue()


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def image_folder(root, count, classes=3):
    """Sample i has the label `i * classes // count`, and a size of its own."""
    images = (encode(picture(i, 32 + i % 9, 24 + i % 7)) for i in range(count))
    return write_files(
        root, {f"c{i * classes // count}/{i:05}.jpg": d for i, d in enumerate(images)}
    )


def record(payload, label=0.0):
    """One whole RecordIO record."""
    if isinstance(label, list):
        header = struct.pack(f"<IfQQ{len(label)}f", len(label), 0, 0, 0, *label)
    else:
        header = struct.pack("<IfQQ", 0, label, 0, 0)
    data = header + payload
    return MAGIC + struct.pack("<I", len(data)) + data + bytes(-len(data) % 4)


def ids_of(batches):
    return [batch.ids.tolist() for batch in batches]


def summary(batch):
    """All that a batch is, in a form that compares."""
    hashed = hashlib.sha256()
    for value in batch.values():
        parts = {fl.Ragged: ("values", "shapes"), fl.Csr: ("data", "indices", "indptr")}
        for array in [getattr(value, name) for name in parts.get(type(value), ())] or [value]:
            hashed.update(array.tobytes())
    rows = batch.ids.tolist(), batch.valid.tolist()
    return batch.epoch, batch.step, *rows, batch.weight, hashed.hexdigest()


def forever(loader):
    while True:
        yield from loader


def wait_until(condition, timeout=30.0):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def ip(*arguments):
    subprocess.run(["ip", *" ".join(arguments).split()], check=True, capture_output=True)


def totals(address, name):
    """A count in the workers' last reports."""
    with fl.Admin(address) as admin:
        return sum(worker["report"][name] for worker in admin.workers())


def share_of_hits(address, batches):
    """In the workers' caches, over the next few thousand samples."""

    def counts():
        with fl.Admin(address) as admin:
            reports = [worker["report"] for worker in admin.workers()]
        return np.sum([(each["cache_hits"], each["cache_misses"]) for each in reports], axis=0)

    before = counts()
    while (since := counts() - before).sum() < 4000:
        collections.deque(itertools.islice(batches, 20), 0)
    return since[0] / since.sum()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def patched(folder, code):
    """The variables of a process that runs this code first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])}


def before_each_read(condition):
    """Code for `patched`. Each local read, compiled or not, fails if the expression holds."""
    return f"""
import ctypes, errno, os, time
from feedline_server.jit.native import LIBC

def pread(*arguments, real=os.pread):
    if {condition}:
        raise OSError(errno.EIO, "Input/output error")
    return real(*arguments)

kind = ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int, *[ctypes.c_ssize_t] * 3)
in_c = kind(("pread", LIBC))
os.pread, LIBC.pread = pread, kind(lambda *arguments: -1 if {condition} else in_c(*arguments))
"""


def slow_disk(seconds):
    return before_each_read(f"time.sleep({seconds})")


def command(*arguments, **variables):
    words, environment = [*COMMAND, *map(str, arguments)], os.environ | variables
    return subprocess.run(words, capture_output=True, text=True, timeout=120, env=environment)


def without_progress(stderr):
    """A start that takes over 2 s shows its progress, and on a busy machine any start may."""
    return "".join(each for each in stderr.splitlines(True) if not each.startswith("Feedline is "))


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done


def torchrun_command(ranks, *arguments):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, *launch, f"--nproc-per-node={ranks}", *map(str, arguments)]


def torchrun(ranks, *arguments, **variables):
    """Gives what the ranks printed."""
    words = torchrun_command(ranks, *arguments)
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


@functools.cache
def _own_ports():
    """A block of ports, which is this process's while it holds the first.

    They are below those that the system hands out, so nothing takes one while its server is down.
    """
    for first in range(20_000, 32_000, 200):
        with contextlib.suppress(OSError):
            claim = socket.create_server(("127.0.0.1", first))
            return claim, itertools.cycle(range(first + 1, first + 200))
    raise OSError("every block of ports is taken")


def free_ports(count):
    def is_free(port):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True

    return [*itertools.islice(filter(is_free, _own_ports()[1]), count)]


class Server:
    """One `feedline` command, as a real process."""

    def __init__(self, *arguments, env=None, prefix=()):
        self.arguments = [*map(str, arguments)]
        self._env = {**os.environ, "FEEDLINE_LOG_LEVEL": "warning"}
        self._env |= env or {}
        self._prefix = prefix
        self.process = None

    def start(self, wait=True):
        command = [*self._prefix, *COMMAND, *self.arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=self._env)
        return self.wait_ready() if wait else self

    def wait_ready(self):
        assert select.select([self.process.stdout], [], [], 120)[0], "it never became ready"
        self.address = self.process.stdout.readline().removeprefix("ready: ").strip()
        assert self.address, "it ended before it was ready"
        if self.arguments[0] != "worker":  # A restart keeps the port.
            self.arguments[self.arguments.index("--listen") + 1] = self.address
        return self

    def children(self):
        return [each for each in psutil.Process(self.process.pid).children() if not has_ended(each)]

    def kill(self):
        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            for each in family:
                try:
                    each.kill()
                except psutil.NoSuchProcess:
                    continue
            self.process.wait()
            wait_until(lambda: all(map(has_ended, family)))
        self.process.stdout.close()


class Servers:
    """Starts servers on loopback that read under one root, and kills them at the end."""

    def __init__(self, root):
        self._root = root
        self._started = []

    def start(self, *arguments, wait=True, **options):
        self._started.append(Server(*arguments, **options))
        return self._started[-1].start(wait)

    def serve(self, *flags, listen=None, **options):
        listen = listen or f"127.0.0.1:{free_ports(1)[0]}"
        return self.start("serve", "--listen", listen, "--data-root", self._root, *flags, **options)

    def coordinator(self, *flags, listen=None, **options):
        listen = listen or f"127.0.0.1:{free_ports(1)[0]}"
        return self.start("coordinator", "--listen", listen, *flags, **options)

    def worker(self, coordinator, name, *flags, **options):
        flags = ("--name", name, "--data-root", self._root, "--threads", 1, *flags)
        return self.start("worker", "--coordinator", coordinator.address, *flags, **options)

    def workers(self, coordinator, *names, **options):
        starting = [self.worker(coordinator, name, wait=False, **options) for name in names]
        return [each.wait_ready() for each in starting]

    def close(self):
        for server in self._started:
            server.kill()


def tinted_folder(root):
    """Three classes that a small network can tell apart: each has one weak channel."""
    tints = 1 - 0.6 * np.eye(3)
    images = {n: (picture(n, 64, 48) * tints[n % 3]).astype(np.uint8) for n in range(100)}
    return write_files(root, {f"c{n % 3}/{n}.jpg": encode(each) for n, each in images.items()})


def coco_file(root, boxes, image=None):
    """One image for each list of x, y, width and height. Box k has class k % 3."""
    image = image or encode(picture(0))
    document = {
        "images": [{"id": 100 + n, "file_name": f"{n}.jpg"} for n in range(len(boxes))],
        "categories": [{"id": n, "name": f"c{n}"} for n in (17, 3, 10)],
        "annotations": [
            {"image_id": 100 + n, "category_id": 3 + 7 * (k % 3), "bbox": box}
            for n, each in enumerate(boxes)
            for k, box in enumerate(each)
        ],
    }
    files = {f"{n}.jpg": image for n in range(len(boxes))}
    write_files(root, {**files, "instances.json": json.dumps(document).encode()})
    return fl.sources.Coco(root / "instances.json", root)


def text_file(path, lengths):
    """Line n has `lengths[n]` words."""
    path.write_text("".join(" ".join([f"w{n % 50}"] * k) + "\n" for n, k in enumerate(lengths)))
    return fl.sources.TextLines(path)


def tokenizer_file(root, **changes):
    """A byte-level BPE as GPT-2's is, with a few merges. `changes` are to its JSON."""
    letters = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ġ", "w"), ("Ġ", "Ġ")]
    words = ["<|end|>", *letters, *map("".join, merges)]
    document = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "model": {"type": "BPE", "vocab": {w: n for n, w in enumerate(words)}, "merges": merges},
    }
    write_files(root, {"tokenizer.json": json.dumps(document | changes).encode()})
    return root / "tokenizer.json"


def tar_file(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path
