"""Bucketed images with captions from img2dataset's tars, against webdataset with torchvision.

The peer is tried with Pillow and with tensors, at each number of workers, on the smaller images.
It races at its best.
"""

import argparse
import collections
import io
import itertools
import json
import math
import os
import tempfile
import time

import numpy as np
import torch
import webdataset
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms.v2 import functional

import feedline as fl
from common import DATA, as_images, photographs, race, record, sized
from feedline.torch import DataLoader

# At a side of 1024, these are some of SDXL's.
SHAPES = [(16, 16), (14, 18), (18, 14), (13, 19), (19, 13), (12, 21), (21, 12)]
# A square bucket's side, the photographs along an image's side, the samples, and a round's batches.
WORK = [(512, 1, 3600, 40), (1024, 3, 960, 14)]
TARS, BATCH = 12, sized(16, 2)


def scores_well(sample):
    return (sample["json"]["aesthetic"] or 0) >= 5


def pictures(tiles, count):
    """JPEGs as img2dataset encodes them. Larger ones are tiled, which keeps the detail natural."""
    rng, names = np.random.default_rng(0), [name for name, _ in photographs(DATA / "photos")]
    for number in range(count):
        first = Image.open(names[number * 7 % len(names)])
        image = Image.new("RGB", (tiles * first.width, tiles * first.height))
        for x, y in itertools.product(range(tiles), repeat=2):
            tile = Image.open(rng.choice(names)).resize(first.size) if x or y else first
            image.paste(tile, (x * first.width, y * first.height))
        image.save(stream := io.BytesIO(), "JPEG", quality=95, subsampling="4:2:0")
        yield stream.getvalue()


def write_tars(folder, tiles, count):
    rng, files = np.random.default_rng(0), itertools.cycle(pictures(tiles, sized(96, 8)))
    for shard in range(TARS):
        with webdataset.TarWriter(f"{folder}/{shard:05}.tar") as tar:
            for number in range(count // TARS):
                key, caption = f"{shard:05}{number:04}", "a flower " * rng.integers(2, 12)
                score = rng.uniform(4.5, 8) if number % 20 else None
                row = {"aesthetic": score, "caption": caption, "key": key, "error_message": None}
                row = json.dumps(row, indent=4)
                tar.write({"__key__": key, "jpg": next(files), "txt": caption, "json": row})
    return [f"{folder}/{shard:05}.tar" for shard in range(TARS)]


def made(sample, sizes, with_pillow):
    """The levels of one sample. They are normalized for a whole batch at once, which is quicker."""
    if with_pillow:
        image = Image.open(io.BytesIO(sample["jpg"]))
        image = image if image.mode == "RGB" else image.convert("RGB")
    else:
        data = torch.frombuffer(bytearray(sample["jpg"]), dtype=torch.uint8)
        image = decode_jpeg(data, ImageReadMode.RGB, apply_exif_orientation=True)
    height, width = functional.get_size(image)
    size = min(sizes, key=lambda each: abs(math.log(each[0] * width / (each[1] * height))))
    covering = max(size[0], height * size[1] // width), max(size[1], width * size[0] // height)
    top, left = (int(torch.randint(a - b + 1, ())) for a, b in zip(covering, size, strict=True))
    image = functional.crop(functional.resize(image, covering), top, left, *size)
    image = functional.horizontal_flip(image) if torch.rand(()) < 0.5 else image
    image = functional.pil_to_tensor(image) if with_pillow else image
    return image, sample["txt"].decode(), [height, width, top, left, *size]


def peer(tars, sizes, is_float, with_pillow, workers):
    def in_buckets(samples):
        waiting = collections.defaultdict(list)
        for sample in samples:
            (own := waiting[sample[0].shape]).append(sample)
            if len(own) == BATCH:
                images, captions, time_ids = zip(*waiting.pop(sample[0].shape), strict=True)
                # Into shared memory, as torch's own collation does in a worker.
                images = torch.utils.data.default_collate(images)
                if is_float:
                    levels, images = images, torch.empty(images.shape).share_memory_()
                    images.copy_(levels).div_(127.5).sub_(1)
                yield {"image": images, "txt": captions, "time_ids": torch.tensor(time_ids)}

    samples = (
        webdataset.WebDataset(tars, resampled=True, shardshuffle=False)
        .select(lambda sample: scores_well({"json": json.loads(sample["json"])}))
        .shuffle(100, initial=sized(100, 1))
        .map(lambda sample: made(sample, sizes, with_pillow))
        .compose(in_buckets)
    )
    return torch.utils.data.DataLoader(samples, None, num_workers=workers)


def rate_of(loader, batches):
    stream = iter(loader)
    # It has to gather samples for all its buckets first.
    sum(1 for _ in itertools.islice(stream, sized(2 + 2 * loader.num_workers, 1)))
    began = time.perf_counter()
    return sum(1 for _ in itertools.islice(stream, batches)) / (time.perf_counter() - began)


def view(batch):
    """Parts of one size, as the two may have met other buckets, and the images' area."""
    images = as_images(batch["image"])

    kept = sized(256, 32)
    return {"image": images[:, :kept, :kept], "area": np.full(len(images), images[0].size)}


def best_peer(tars, sizes, is_float):
    """Whether it has Pillow, and its number of workers."""
    cores = len(os.sched_getaffinity(0))
    counts = sized(sorted({max(1, cores // 2), cores, cores + 1}), [1])
    return max(
        itertools.product([True, False], counts),
        key=lambda each: rate_of(peer(tars, sizes, is_float, *each), sized(18, 1)),
    )


def compare(tars, sizes, is_float, best, batches, rounds):
    source = fl.sources.WebDataset(tars).declare({"txt": "text", "json": "json"})
    ops = [fl.ops.RandomFlip(), fl.ops.ResizeToBucket(sizes, "random")]
    ops += [fl.ops.Normalize(0.5, 0.5)] * is_float
    pipeline = fl.Pipeline(source.filter(scores_well, ["json"]), ops, geometry=True)
    name = f"{sizes[0][0]} as {'float32' if is_float else 'uint8'}"
    name += f"; the peer has {'Pillow' if best[0] else 'tensors'} and {best[1]} workers"
    with DataLoader(pipeline, BATCH, bucket_by="image", last_batch="drop") as ours:
        theirs = peer(tars, sizes, is_float, *best)
        leads = race(name, ours, theirs, BATCH, batches, rounds, [view, view])
    record("Buckets", name.partition(";")[0], "torch", "webdataset", leads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    flags, best = parser.parse_args(), {}
    os.environ.pop("FEEDLINE_ADDRESS", None)  # The filter is a function of this script.
    print("| Buckets | Samples/s | The peer | Ratio |\n|---|---|---|---|")
    for side, tiles, count, batches in sized(WORK, [(64, 1, 96, 1)]):
        sizes = [(height * side // 16, width * side // 16) for height, width in SHAPES]
        with tempfile.TemporaryDirectory() as folder:
            tars = write_tars(folder, tiles, count)
            for is_float in sized([True, False], [True]):
                best[is_float] = best.get(is_float) or best_peer(tars, sizes, is_float)
                compare(tars, sizes, is_float, best[is_float], batches, flags.rounds)
