"""A worker's peak memory with 100 instance masks in each of a batch's 64 images."""

import itertools
import json
import re
import tempfile
import time
from pathlib import Path

import psutil

import feedline as fl
from common import COCO, feedline, sized

BUFFER_BYTES, BATCH, INSTANCES = 1 << 30, sized(64, 4), sized(100, 3)
ops = fl.ops
WORK = {
    "256 by 256": [ops.RandomResizedCrop(256, scale=(0.9, 1))],
    "As stored, about 640 by 480": [ops.RandomFlip()],
    "640 by 640": [ops.Resize((640, 640)), ops.RandomFlip()],
    "512 by 512, turned": [ops.Resize((512, 512)), ops.RandomRotation(10)],
}


def crowded(folder):
    """Each image has polygons of the others too. One is malformed, and so leaves each batch."""
    document = json.loads((COCO / "instances.json").read_text())
    polygons = itertools.cycle(each for each in document["annotations"] if not each["iscrowd"])
    images = itertools.islice(itertools.cycle(document["images"]), BATCH)
    document["images"] = [image | {"id": number} for number, image in enumerate(images)]
    document["annotations"] = [
        next(polygons) | {"image_id": number // INSTANCES, "bbox": [0, 0, 999, 999]}
        for number in range(BATCH * INSTANCES)
    ]
    document["annotations"][0]["segmentation"] = [[1, 2, 3]]
    (folder / "crowded.json").write_text(json.dumps(document))
    return fl.sources.Coco(folder / "crowded.json", COCO / "images", masks=True)


def peak_of(process):
    family = [process := psutil.Process(process.pid), *process.children(recursive=True)]
    states = (Path(f"/proc/{each.pid}/status").read_text() for each in family)
    return max(1024 * int(re.search(r"VmHWM:\s*(\d+)", each)[1]) for each in states)


if __name__ == "__main__":
    print(f"The bound is {(BUFFER_BYTES + (1 << 30)) / 1e6:,.0f} MB.\n")
    print(
        "| Size | A batch's masks, MB | Worker's peak, MB | Seconds a batch |\n" + "|---" * 4 + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        source = crowded(Path(scratch))
        flags = "--data-root=/", f"--buffer-bytes={BUFFER_BYTES}", "--cache-bytes=0", "--device=cpu"
        for name, steps in list(WORK.items())[: sized(None, 1)]:
            with (
                feedline("serve", "--listen=127.0.0.1:0", *flags) as (server, address),
                fl.Loader(
                    fl.Pipeline(source, steps), BATCH, address=address, on_error="skip"
                ) as loader,
            ):
                next(batches := loader.stream())
                began = time.perf_counter()
                sizes = [each["masks"].values.nbytes for each in itertools.islice(batches, 4)]
                seconds, peak = (time.perf_counter() - began) / len(sizes), peak_of(server)
            print(f"| {name} | {max(sizes) / 1e6:,.0f} | {peak / 1e6:,.0f} | {seconds:.1f} |")
