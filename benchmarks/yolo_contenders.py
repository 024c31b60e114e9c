"""YOLO's default training recipe in Feedline and in Ultralytics' own loader, for yolo.py."""

import contextlib
import io
import os
import sys
from pathlib import Path

import numpy as np

from common import BATCH, ROOT, as_array, as_images
from contenders import answer, seen_as

SIZE = 640
# `make bench` installs it here without its dependencies, so that it uses this environment's torch.
PEER = Path(os.environ.get("BENCH_ULTRALYTICS", ROOT / ".venvs" / "ultralytics"))


@seen_as(lambda batch: {"image": as_images(batch["image"]), "boxes": batch["boxes"]})
def feedline(data, folder, aid=""):
    """`aid` is "cache", or "nothing" for not even the marks that a worker keeps."""
    import feedline as fl

    if aid:  # A server that is already running would not have it.
        os.environ.pop("FEEDLINE_ADDRESS", None)
    os.environ["FEEDLINE_DEVICE"] = "cpu"
    os.environ["FEEDLINE_INDEX_DIR"] = f"{folder}/indexes"
    os.environ["FEEDLINE_CACHE_BYTES"] = "2GB" if aid == "cache" else "0"
    os.environ["FEEDLINE_MARKS_BYTES"] = "0" if aid == "nothing" else "1GiB"
    pipeline = fl.Pipeline(fl.sources.Yolo(data), fl.Pipeline.load(ROOT / "examples/yolo.yaml").ops)
    with fl.Loader(pipeline, BATCH, last_batch="drop") as loader:
        for batch in loader.stream():
            assert batch.epoch < 290, "the recipe has closed its mosaic"
            yield batch


def in_pixels(batch):
    """Its boxes are centres and sides, in shares, and those of a whole batch are in one array."""
    (centres, sides), rows = np.split(as_array(batch["bboxes"]), 2, 1), as_array(batch["batch_idx"])
    boxes = np.hstack([centres - sides / 2, centres + sides / 2]) * np.float32(SIZE)
    images = as_images(batch["img"])
    return {"image": images, "boxes": [boxes[rows == row] for row in range(len(images))]}


@seen_as(in_pixels)
def ultralytics(data, folder, workers, cache=""):
    """As its trainer builds it. It may not reach the network, or install anything."""
    (settings_folder := Path(folder, f"settings-{workers}{cache}")).mkdir(exist_ok=True)
    os.environ |= {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(settings_folder),
        "YOLO_VERBOSE": "false",
    }
    sys.path.append(str(PEER))
    # It adds more ops where this is installed, which by default it is not.
    sys.modules["albumentations"] = None
    from ultralytics import settings

    settings.update({"sync": False})
    import yaml
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    # Its own check of this file would download a font.
    names = dict(enumerate(yaml.safe_load(Path(data).read_text())["names"]))
    described = {"names": names, "nc": len(names), "channels": 3}
    options = get_cfg(overrides={"imgsz": SIZE, "cache": cache or False})
    with contextlib.redirect_stdout(io.StringIO()):  # Its progress bar.
        images = build_yolo_dataset(options, f"{Path(data).parent}/images/train", BATCH, described)
    loader = build_dataloader(images, BATCH, int(workers), drop_last=True, pin_memory=False)
    if loader.num_workers != int(workers):  # It allows no more than there are cores.
        print(f"Ultralytics uses {loader.num_workers} workers, not {workers}", file=sys.stderr)
    while True:
        yield from loader


def start(data, folder, name, *arguments):
    return globals()[name], globals()[name](data, folder, *arguments)


if __name__ == "__main__":
    answer(start)
