"""What a user might write, for the workers to import."""

import os
import random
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
