"""Pipelines and images on which to compare a backend with the CPU's."""

import numpy as np
from PIL import Image

import feedline as fl
from direct import make, source_of
from support import encode, picture

ops = fl.ops
TRAINING = [ops.RandomResizedCrop((40, 56)), ops.RandomFlip()]
PIPELINES = {
    "none": [],
    "training": TRAINING,
    "ragged": [ops.Resize(24, max_size=90), ops.RandomFlip()],
    "validation": [ops.Resize(36, max_size=900), ops.CenterCrop(32)],
    "padded": [ops.RandomCrop(30, padding=7, pad_if_needed=True, fill=(1, 2, 3)), ops.RandomFlip()],
    "outside": [ops.Crop(5000, 5000, 4, 4)],
    "bicubic": [ops.RandomResizedCrop(35, interpolation="bicubic")],
    "jitter": [ops.CenterCrop(40), ops.ColorJitter(0.4, 0.4, 0.4, 0.3), ops.RandomGrayscale(0.3)],
    "blur": [ops.Resize((2, 30)), ops.RandomApply([ops.GaussianBlur((9, 5))], 0.8)],
    "chosen": [
        ops.CenterCrop(40),
        ops.RandomChoice([ops.RandomSolarize(99, 1), ops.ScaleJitter(30)]),
    ],
    "erased": [ops.Resize((20, 30)), ops.RandomErasing(0.9, value=(1, 2, 3))],
    "noise": [ops.Resize((20, 30)), ops.RandomErasing(0.9, value="random")],
    "policy": [ops.Resize((24, 30)), ops.RandAugment(12, 11, fill=7), ops.RandomCrop(19)],
    "wide policy": [ops.CenterCrop(33), *[ops.TrivialAugmentWide(interpolation="bilinear")] * 5],
    "turned": [
        ops.CenterCrop((30, 41)),
        ops.RandomRotation(180, "bilinear", expand=True, fill=(200, 100, 0)),
        ops.RandomResizedCrop(20),
    ],
    "views": [
        ops.RandomFlip(),
        ops.RandomGrayscale(),
        ops.Views(
            {"a": TRAINING, "b": [ops.CenterCrop(9), ops.RandAugment()], "c": [ops.Resize(7, 50)]}
        ),
    ],
    "one pixel": [ops.Resize((1, 1))],
    "two passes": [ops.CenterCrop(50), ops.RandomFlip(), ops.RandomResizedCrop(33)],
}
SIZES = [(1, 1), (1, 3001), (2999, 1), (2, 2), (257, 255), (640, 31)]


def lossless(root, sizes=SIZES):
    """Noise, which hides no misplaced tap, in a format that every decoder reads alike."""
    random = np.random.default_rng(0)
    return source_of(
        root, [encode(random.integers(0, 256, (h, w, 3), np.uint8), "BMP") for w, h in sizes]
    )


def mixed(root):
    """JPEGs in each orientation, among what only the CPU decodes and what nothing does."""
    files = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        files.append(encode(picture(orientation, 83, 61), exif=exif, subsampling=orientation % 3))
    files[2:2] = [
        encode(picture(0), "PNG"),
        b"",
        encode(Image.fromarray(picture(1)).convert("CMYK")),
    ]
    return source_of(
        root, [*files, encode(picture(2, 99, 99), "PNG")[:900], encode(picture(3)[..., 0])]
    )


def assert_same(source, pipeline, backend, **options):
    """Every field has the same bytes, and every bad sample the same reason."""
    ours, failed = make(source, pipeline, backend, **options)
    theirs, failures = make(source, pipeline, **options)
    assert failed == failures, failed.items() ^ failures.items()
    assert ours.keys() == theirs.keys()
    for name, column in ours.items():
        values = (getattr(each, "values", each) for each in (column, theirs[name]))
        np.testing.assert_array_equal(*values, strict=True)
