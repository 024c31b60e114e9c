"""One loader, in its own process and environment, timed whenever images.py asks.

Each does the same work: read, decode, antialiased random resized crop, flip, and for float32
normalize to CHW. Each yields the image array of a full batch, for ever.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from common import (
    BATCH,
    MEAN,
    SIDE,
    STD,
    as_images,
    image_field,
    index,
    photographs,
    planned,
    sized,
    training_pipeline,
    work_of,
    write_list,
)
from interfaces import batches_of, chosen

CORES = len(os.sched_getaffinity(0))
# An epoch's end costs some loaders a pause, which a real data set would make rare.
REPEATS = sized(100, 4)
LEAST_SECONDS = sized(float(os.environ.get("BENCH_SECONDS", 2)), 0)


def seen_as(view):
    """Gives a contender its `view` for `work_of`. None is for one that delivers no batch."""

    def decorate(contender):
        contender.view = view
        return contender

    return decorate


def feedline_pipeline(files, dtype, folder, worker_device, aid):
    """Also sets up the private server that will run it. `aid` is "index", "marks" or "cache"."""
    import feedline as fl

    listed = write_list(files, folder)
    if aid:  # A server that is already running would not have it.
        os.environ.pop("FEEDLINE_ADDRESS", None)
    os.environ["FEEDLINE_DEVICE"] = worker_device
    os.environ["FEEDLINE_INDEX_DIR"] = f"{listed}.indexes"
    os.environ["FEEDLINE_CACHE_BYTES"] = "16GB" if aid == "cache" else "0"
    os.environ["FEEDLINE_MARKS_BYTES"] = "1GiB" if aid == "marks" else "0"
    if aid == "index":
        index(listed)
    return training_pipeline(fl.sources.ImageList(listed), dtype)


def feedline(files, dtype, folder, worker_device="cpu", device="cpu", aid=""):
    pipeline = feedline_pipeline(files, dtype, folder, worker_device, aid)
    with contextlib.closing(batches_of(pipeline, BATCH, device=device)) as batches:
        for batch in batches:
            yield batch["image"]


def as_levels(batch):
    return {"image": (255 * (as_images(batch) * STD + MEAN)).round().astype("uint8")}


@seen_as(as_levels)
def feedline_float32(files, dtype, folder, *arguments):
    """For a comparison in which the others give uint8."""
    return feedline(files, "float32", folder, *arguments)


@seen_as(None)
def resnet_50(files, dtype, folder, worker_device=""):
    """Trains on the card: from Feedline, or with no device on a batch that is already there."""
    import torch
    import torchvision

    from feedline.torch import DataLoader

    if worker_device:
        pipeline = feedline_pipeline(files, "uint8", folder, worker_device, "index")
        loader = DataLoader(pipeline, BATCH, last_batch="drop", device="cuda")
    else:
        image = torch.randint(256, (BATCH, SIDE, SIDE, 3), dtype=torch.uint8, device="cuda")
        loader = [{"image": image, "label": torch.randint(9, (BATCH,), device="cuda")}]
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    while True:
        for batch in loader:
            with torch.autocast("cuda", torch.bfloat16):
                scores = model(batch["image"].permute(0, 3, 1, 2).bfloat16() / 64 - 2)
                loss = torch.nn.functional.cross_entropy(scores, batch["label"].long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss


def dali(files, dtype, folder, device="cpu", extra_threads=0, decodes="crop"):
    from nvidia.dali import fn, pipeline_def, types

    device_id = None if device == "cpu" else 0

    @pipeline_def(batch_size=BATCH, num_threads=CORES + int(extra_threads), device_id=device_id)
    def pipeline():
        names, labels = map(list, zip(*files, strict=True))
        data, label = fn.readers.file(files=names, labels=labels, random_shuffle=True)
        crop = {"random_area": [0.08, 1], "random_aspect_ratio": [3 / 4, 4 / 3]}
        if decodes == "whole":
            image = fn.random_resized_crop(fn.decoders.image(data), size=[SIDE, SIDE], **crop)
            return fn.flip(image, horizontal=fn.random.coin_flip()), label
        image = fn.decoders.image_random_crop(data, device=device, **crop)
        flip, size = fn.random.coin_flip(), {"resize_x": SIDE, "resize_y": SIDE, "antialias": True}
        # For each type, the flip is fused into an operator that is needed anyway.
        if dtype == "uint8":
            return fn.resize_crop_mirror(image, mirror=flip, **size), label
        mean, std = ([255 * value for value in each] for each in (MEAN, STD))
        image = fn.resize(image, **size)
        return fn.crop_mirror_normalize(
            image, dtype=types.FLOAT, mean=mean, std=std, mirror=flip
        ), label

    running = pipeline()
    running.build()
    while True:
        yield running.run()[0]


def v2_transforms(dtype):
    """Those that differ for each image, and those that do not."""
    import torch
    from torchvision.transforms import v2

    varying = v2.Compose([v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()])
    fixed = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    return varying, v2.Compose(fixed) if dtype == "float32" else lambda image: image


def torchvision_gpu(files, dtype, folder):
    """Its files are already in memory, which spares it the reading."""
    import torch
    from torchvision.io import ImageReadMode, decode_jpeg, read_file

    varying, fixed = v2_transforms(dtype)
    data = itertools.cycle([read_file(name) for name, _ in files[: len(files) // REPEATS]])
    while True:
        images = decode_jpeg(list(itertools.islice(data, BATCH)), ImageReadMode.RGB, "cuda")
        batch = fixed(torch.stack([varying(image) for image in images]))
        torch.cuda.synchronize()
        yield batch


@seen_as(None)
def nvimagecodec(files, dtype, folder, threads="1", fancy="1"):
    """Its decoding alone, of crops of the same sizes, from memory, into reused images."""
    import cupy
    from nvidia import nvimgcodec as codec

    images, geometry = planned(files[: 4 * BATCH])
    files = list(map(images.file, range(4 * BATCH)))
    streams = [
        codec.CodeStream(file).get_sub_code_stream(region=codec.Region(y, x, y + height, x + width))
        for file, (x, y, width, height) in zip(files, geometry.regions.tolist(), strict=True)
    ]
    options = f":fancy_upsampling={fancy} :enable_roi_fancy_upsampling={fancy}"
    own, parameters = threading.local(), codec.DecodeParams(apply_exif_orientation=False)

    def decode(first):
        if not vars(own):
            own.decoder, own.reused = codec.Decoder(options=options), {}
            own.stream = cupy.cuda.Stream(non_blocking=True)
        given = {
            "images": own.reused.get(first),
            "params": parameters,
            "cuda_stream": own.stream.ptr,
        }
        own.reused[first] = own.decoder.decode(streams[first : first + BATCH], **given)
        own.stream.synchronize()
        assert all(each is not None for each in own.reused[first])
        if given["images"] is None:  # Only once for each batch, so that it is hardly timed.
            sizes = [[each.width, each.height] for each in own.reused[first]]
            assert sizes == geometry.regions[first : first + BATCH, 2:].tolist()

    return _on_threads(decode, len(streams), int(threads))


@seen_as(None)
def decode_on_cpu(files, dtype, folder, aid=""):
    """The limit: Feedline's decoding of the crops alone, from memory, with nothing delivered."""
    from feedline_server.codecs.decode import decode_stored

    images, geometry = planned(files[: 32 * BATCH], bool(aid))
    regions = geometry.regions

    def decode(first):
        for row in range(first, first + BATCH):
            decode_stored(images, row, regions[row])

    return _on_threads(decode, len(regions), CORES)


def _on_threads(make_batch, images, threads):
    firsts = itertools.cycle(range(0, images, BATCH))
    with ThreadPoolExecutor(threads) as pool:
        ahead = collections.deque(pool.submit(make_batch, next(firsts)) for _ in range(2 * threads))
        while True:
            yield ahead.popleft().result()
            ahead.append(pool.submit(make_batch, next(firsts)))


def spdl(files, dtype, folder):
    import numpy as np
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    scale = (1 / 255 / np.float32(STD))[:, None, None]
    shift = (np.float32(MEAN) / np.float32(STD))[:, None, None]

    def load(file):
        packets = spdl.io.demux_image(file[0])
        whole_width, whole_height = width, height = packets.width, packets.height
        for _ in range(10):
            area = whole_width * whole_height * random.uniform(0.08, 1)
            ratio = (4 / 3) ** random.uniform(-1, 1)
            sides = round((area * ratio) ** 0.5), round((area / ratio) ** 0.5)
            if sides[0] <= whole_width and sides[1] <= whole_height:
                width, height = sides
                break
        x, y = random.randint(0, whole_width - width), random.randint(0, whole_height - height)
        steps = [f"crop={width}:{height}:{x}:{y}", f"scale={SIDE}:{SIDE}:flags=bilinear"]
        steps += ["hflip"] * random.getrandbits(1) + ["format=rgb24"]
        return spdl.io.decode_packets(packets, filter_desc=",".join(steps))

    def collate(frames):
        images = spdl.io.to_numpy(spdl.io.convert_frames(frames))
        if dtype == "uint8":
            return images
        images = np.multiply(images.transpose(0, 3, 1, 2), scale, order="C")
        return np.subtract(images, shift, out=images)

    builder = PipelineBuilder().add_source(itertools.cycle(random.sample(files, len(files))))
    builder = (
        builder.pipe(load, concurrency=2 * CORES, max_failures=0)
        .aggregate(BATCH)
        .pipe(collate)
        .add_sink(2)
    )
    pipeline = builder.build(num_threads=CORES + 1)
    with pipeline.auto_stop():
        yield from pipeline


def torch_loader(files, dtype, folder):
    import torch
    from torchvision.io import decode_image, read_file

    torch.set_num_threads(1)
    varying, fixed = v2_transforms(dtype)

    class Photographs(torch.utils.data.Dataset):
        def __len__(self):
            return len(files)

        def __getitem__(self, index):
            name, label = files[index]
            return fixed(varying(decode_image(read_file(name), mode="RGB"))), label

    loader = torch.utils.data.DataLoader(
        Photographs(), BATCH, True, num_workers=CORES, persistent_workers=True, drop_last=True
    )
    while True:
        for image, _ in loader:
            yield image


def image_record_iter(files, dtype, folder):
    import mxnet as mx

    path = os.path.join(folder, f"{os.getpid()}.rec")
    writer = mx.recordio.MXRecordIO(path, "w")
    for number, (name, label) in enumerate(files[: 10 * len(files) // REPEATS]):
        with open(name, "rb") as file:
            writer.write(mx.recordio.pack(mx.recordio.IRHeader(0, label, number, 0), file.read()))
    writer.close()
    scales = {}
    for channel, mean, std in zip("rgb", MEAN, STD, strict=True) if dtype == "float32" else ():
        scales |= {f"mean_{channel}": 255 * mean, f"std_{channel}": 255 * std}
    batches = mx.io.ImageRecordIter(
        path_imgrec=path,
        data_shape=(3, SIDE, SIDE),
        batch_size=BATCH,
        dtype=dtype,
        shuffle=True,
        rand_mirror=True,
        random_resized_crop=True,
        min_random_area=0.08,
        max_random_area=1,
        min_aspect_ratio=3 / 4,
        max_aspect_ratio=4 / 3,
        inter_method=3,  # Area: the only one of its methods that antialiases.
        preprocess_threads=CORES,
        verbose=False,
        **scales,
    )
    while True:
        for batch in batches:
            batch.data[0].wait_to_read()
            yield batch.data[0]
        batches.reset()


def tf_data(files, dtype, folder):
    import tensorflow as tf

    def load(name, label):
        data = tf.io.read_file(name)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(data),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(data, tf.concat([corner[:2], size[:2]], 0), channels=3)
        image = tf.image.random_flip_left_right(
            tf.image.resize(image, (SIDE, SIDE), antialias=True)
        )
        if dtype == "uint8":
            return tf.saturate_cast(image, tf.uint8), label
        return (image / 255 - MEAN) / STD, label  # HWC, which is what TensorFlow trains on.

    dataset = tf.data.Dataset.from_tensor_slices(tuple(map(list, zip(*files, strict=True))))
    dataset = dataset.shuffle(len(files)).repeat().map(load, tf.data.AUTOTUNE)
    for image, _ in dataset.batch(BATCH, drop_remainder=True).prefetch(2):
        yield image


def of_photographs(contenders, data, folder, dtype, name, *arguments):
    contender = contenders[name]
    return contender, contender(photographs(data) * REPEATS, dtype, folder, *arguments)


def start(*arguments):
    """Each module of contenders has this. It gives the one that is named, and its batches."""
    return of_photographs(globals(), *arguments)


def described(contender, batches, samples):
    view = getattr(contender, "view", image_field)
    if chosen() != "NumPy":  # It has the same batches in another form, as adapters.py checks.
        next(batches)
        return None
    return view and work_of(batches, view, samples)


def timed(batches, unmeasured, measured):
    """The samples per second, and this process's CPU seconds for a batch."""
    # What was prefetched while others ran must not count.
    for _ in itertools.islice(batches, unmeasured):
        pass
    began, cpu, count = time.perf_counter(), time.process_time(), 0
    while count < measured or time.perf_counter() - began < LEAST_SECONDS:
        count += sum(1 for _ in itertools.islice(batches, sized(4, 1)))
    return count * BATCH / (time.perf_counter() - began), (time.process_time() - cpu) / count


def answer(start):
    """Each line of the input has the arguments of `described` if it is the first, or of `timed`."""
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    contender, batches = start(*sys.argv[1:])
    print(json.dumps(described(contender, batches, int(input()))), file=results)
    for line in sys.stdin:
        print(json.dumps(timed(batches, *map(int, line.split()))), file=results)
    batches.close()


if __name__ == "__main__":
    answer(start)
