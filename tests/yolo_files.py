"""Small data sets in YOLO's format."""

import numpy as np

import feedline as fl
from support import encode, picture, write_files

YAML = "train: images/train\nval: images/val\nnames: [cat, dog, owl]\n"
POSE = YAML + "kpt_shape: [2, 3]\nflip_idx: [1, 0]\n"


def yolo_source(root, labels, yaml=YAML, images=None, **options):
    """An image for each label file's text. None stands for no file."""
    images = images or [encode(picture(n, 40 + 4 * (n % 3), 30 + n)) for n in range(len(labels))]
    files = {f"images/train/{n:02}.jpg": each for n, each in enumerate(images)}
    for number, text in enumerate(labels):
        if text is not None:
            files[f"labels/train/{number:02}.txt"] = text if type(text) is bytes else text.encode()
    write_files(root, files | {"data.yaml": yaml.encode()})
    return fl.sources.Yolo(root / "data.yaml", **options)


def _lines(count, numbers):
    rng = np.random.default_rng(0)
    return [
        "".join(f"{k} {' '.join(map(str, numbers(rng)))}\n" for k in range(n % 4))
        for n in range(count)
    ]


def polygons(root, count, **options):
    """Sample n has n % 4 triangles."""
    corners = np.array([0, 0, 0.5, 0.1, 0.2, 0.5])
    labels = _lines(count, lambda rng: corners + np.tile(rng.uniform(0, 0.5, 2), 3))
    return yolo_source(root, labels, **options)


def poses(root, count, **options):
    def numbers(rng):
        x, y = rng.uniform(0.25, 0.75, 2)
        return x, y, 0.4, 0.3, x - 0.1, y, 2, x + 0.1, y + 0.1, 1

    return yolo_source(root, _lines(count, numbers), POSE, **options)
