"""What a user might write, for the workers to import."""

import itertools
import os
import pathlib
import pickle
import random
import signal
import subprocess
import sys
import time
from os import getcwd  # noqa: F401

import numpy as np
from PIL import Image

from support import picture


class Numbers:
    classes = ("even", "odd")

    def __init__(self, size, fails=None, how="raise"):
        self.size, self.fails, self.how = size, fails, how

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.fails and self.how == "raise":
            raise KeyError("a missing thing")
        if index == self.fails and self.how == "exit":
            os._exit(3)
        longer = index == self.fails
        return {"x": np.full(2 + longer, index), "draws": [random.random(), np.random.rand()]}


def table(path):
    return [{"x": np.full(2, value)} for value in np.load(path)]


def pictures(size):
    return [(Image.fromarray(picture(n, 20 + n, 30)), n) for n in range(size)]


def large_pictures(size):
    return [{"image": np.zeros((2160, 3840, 3), np.uint8)}] * size


def torchvision_folder(root):
    import torchvision

    transforms = torchvision.transforms
    transform = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    return torchvision.datasets.ImageFolder(root, transform)


def gluon_arrays(size):
    import mxnet as mx

    dataset = mx.gluon.data.ArrayDataset(mx.nd.arange(2 * size).reshape(size, 2), np.arange(size))
    return dataset.transform_first(lambda x: x + mx.nd.random.uniform(shape=2))


def invert(sample, rng):
    return {**sample, "image": 255 - sample["image"], "noise": rng.random()}


def add_brightness(sample, rng):
    return {**sample, "brightness": sample["image"].mean()}


def darken(sample, rng):
    return {**sample, "image": sample["image"] // 2}


def dawdle(sample, rng):
    time.sleep(0.05)
    return sample


def same(sample, rng):
    return sample


class Segmented:
    classes = np.array(["a", "b"])

    def __init__(self, stacked=False):
        self.stacked = stacked

    def __len__(self):
        return 2

    def __getitem__(self, index):
        grey = picture(index, 9 + index, 7)[..., 0]
        image = Image.fromarray(grey.astype(np.uint16) * 257)
        return (image, {"masks": grey[None]}) if self.stacked else (image, grey)


def to_centres(sample, rng):
    boxes = sample["boxes"]
    centres = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    return sample | {"boxes": centres}


def note(folder, word):
    """Leaves a line for the test, which ends with this process's number."""
    with open(f"{folder}/notes", "a") as notes:
        print(word, os.getpid(), file=notes)


def leave_a_daemon(folder):
    """A grandchild in a session of its own, which outlives its parent and ignores SIGTERM."""
    if not (child := os.fork()):
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if daemon := os.fork():
            with open(f"{folder}/notes", "a") as notes:
                print("daemon", daemon, file=notes)
            os._exit(0)
        time.sleep(1e6)
    os.waitpid(child, 0)


class Troubled:
    """Sample `at` does `how`. It is none of those that are tried at the start."""

    def __init__(self, folder, how="", at=1, seconds=0.0, size=100):
        self.folder, self.how, self.at, self.seconds, self.size = folder, how, at, seconds, size
        note(folder, "factory")
        if how == "never loads":
            time.sleep(1e6)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        note(self.folder, f"sample-{index}")
        time.sleep(self.seconds)
        if index == self.at and self.how:
            leave_a_daemon(self.folder)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            TROUBLES[self.how]()
        return {"x": np.array([index])}


TROUBLES = {
    "sleeps": lambda: time.sleep(1e6),
    "holds the GIL": lambda: sum(itertools.count()),
    "stops": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "crashes": os.abort,
    "debugs": lambda: breakpoint(),
    "reads a line": input,
    "forks": lambda: os.fork() and os.wait(),
    "forks and raises": lambda: os.wait() if os.fork() else os.execvp("no-such-tool", ["tool"]),
    "spins in a child": lambda: subprocess.run([sys.executable, "-c", "while True: pass"]),
}


def hang_on_label_1(sample, rng):
    if sample["label"] == 1:
        time.sleep(1e6)
    return sample


def pickled(path):
    """The samples that a test has saved."""
    return pickle.loads(pathlib.Path(path).read_bytes())


def names_seen(sample, rng):
    return sample | {"seen": " ".join(sample)}


def halve(sample, rng):
    return sample | {"image": sample["image"][::2, ::2]}


def to_chw(sample, rng):
    return sample | {"image": sample["image"].transpose(2, 0, 1) / np.float32(255)}


def add_depth(sample, rng):
    return sample | {"depth": sample["image"][..., 0] * np.float32(0.5)}


def first_box(sample, rng):
    return {name: values[:1] for name, values in sample.items()}


def name_the_label(sample, rng):
    return {"label": ("even", "odd")[int(sample["label"]) % 2]}


def rename_boxes(sample, rng):
    return {"targets": sample["boxes"]}


def nothing(sample, rng):
    return {}


def load_picture(sample, rng):
    return {"image": picture(0)}


def add_small(sample, rng):
    return {"small": sample["image"][::2, ::2], "image": sample["image"]}


def narrow_mask(sample, rng):
    return sample | {"mask": sample["mask"].astype(np.uint8)}


def is_of_class_1(sample):
    return sample["label"] == 1


def is_wide(sample):
    assert list(sample) == ["image"]
    return sample["image"].shape[1] > 36


def has_boxes(sample):
    return len(sample["boxes"]) > 0


def is_named_owl(sample):
    return sample["label"] == "owl"


def shift(sample, rng, by, names=()):
    return sample | {"label": sample["label"] + by + len(names)}


def has_a_large_mask(sample):
    return sample["masks"].sum() > 50


class FlakyTokens:
    def __init__(self, error):
        self.error = {"RuntimeError": RuntimeError, "TimeoutError": TimeoutError}[error]

    def __len__(self):
        return 200

    def __getitem__(self, number):
        if number == 77:
            time.sleep(0.7)
            raise self.error("no answer")
        return {"tokens": [number] * (1 + number % 3)}


def types_seen(sample, rng):
    """The Python type of each value, and of a list's items."""

    def name(value):
        return [*map(name, value)] if isinstance(value, list) else type(value).__name__

    return {**sample, "seen": {key: name(value) for key, value in sample.items()}}


def first_turn(sample, rng):
    return {**sample, "first": sample["messages"][0]["content"].upper()}


def has_two_turns(sample):
    return len(sample["messages"]) == 2


def reverse_lists(sample, rng):
    return {key: value[::-1] if isinstance(value, list) else value for key, value in sample.items()}


def only_the_image(sample, rng):
    return {"image": sample["image"]}


def has_even_n(sample):
    return sample["n"] % 2 == 0


def doubled(sample, rng):
    n = int(sample["n"])
    return {"n": 2 * n, "pair": [n, -n], "grid": np.full((n % 3, 2), 0.5), "name": f"c{n % 3}"}


def noisy(sample, rng):
    return {"n": rng.random()}
