"""One loader, in its own process and environment, timed whenever images.py asks.

Each does the same work: read, decode, antialiased random resized crop, flip, and for float32
normalize to CHW. Each yields the image array of a full batch, for ever.
"""

import itertools
import os
import sys
import time

from common import BATCH, MEAN, SIDE, STD, photographs, training_pipeline

CORES = len(os.sched_getaffinity(0))
# An epoch's end costs some loaders a pause, which a real data set would make rare.
REPEATS = 100


def write_list(files, folder):
    path = os.path.join(folder, f"{os.getpid()}.lst")
    with open(path, "w") as out:
        out.writelines(f"{n}\t{label}\t{name}\n" for n, (name, label) in enumerate(files))
    return path


def feedline(files, dtype, folder, worker_device="cpu", device="cpu"):
    import feedline as fl

    os.environ["FEEDLINE_DEVICE"] = worker_device
    pipeline = training_pipeline(fl.sources.ImageList(write_list(files, folder)), dtype)
    with fl.Loader(pipeline, BATCH, last_batch="drop", device=device) as loader:
        while True:
            for batch in loader:
                yield batch["image"]


def dali(files, dtype, folder, device="cpu", extra_threads=0):
    from nvidia.dali import fn, pipeline_def, types

    device_id = None if device == "cpu" else 0

    @pipeline_def(batch_size=BATCH, num_threads=CORES + int(extra_threads), device_id=device_id)
    def pipeline():
        names, labels = map(list, zip(*files, strict=True))
        data, label = fn.readers.file(files=names, labels=labels, random_shuffle=True)
        image = fn.decoders.image_random_crop(
            data, device=device, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3]
        )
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

    random = v2.Compose([v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()])
    fixed = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    return random, v2.Compose(fixed) if dtype == "float32" else lambda image: image


def torchvision_gpu(files, dtype, folder):
    """Its files are already in memory, which spares it the reading."""
    import torch
    from torchvision.io import ImageReadMode, decode_jpeg, read_file

    random, fixed = v2_transforms(dtype)
    data = itertools.cycle([read_file(name) for name, _ in files[: len(files) // REPEATS]])
    while True:
        images = decode_jpeg(list(itertools.islice(data, BATCH)), ImageReadMode.RGB, "cuda")
        batch = fixed(torch.stack([random(image) for image in images]))
        torch.cuda.synchronize()
        yield batch


def decode_only(files, dtype, folder):
    """The limit: nvImageCodec on crops of the same sizes, from memory, into reused images."""
    import cupy
    import numpy as np

    import feedline as fl
    from feedline_server.backends import codec, headers
    from feedline_server.geometry import draws, ops, scene

    images = []
    for name, _ in files[: 10 * BATCH]:
        with open(name, "rb") as file:
            images.append(headers.inspect(file.read()))
    planned = scene.Scene(np.array([(image.width, image.height) for image in images]))
    pipeline = training_pipeline(fl.sources.ImageFolder(folder), dtype).to_proto()
    ops.apply(pipeline.ops, planned, draws.Draws(0, 0, np.arange(len(images))))
    regions = planned.passes[0].regions().tolist()
    streams = [
        codec.region_stream(i.data, region) for i, region in zip(images, regions, strict=True)
    ]
    decoder, reused = codec.library().Decoder(options=codec.OPTIONS), {}
    for first in itertools.cycle(range(0, len(streams), BATCH)):
        batch = streams[first : first + BATCH]
        reused[first] = decoder.decode(batch, images=reused.get(first), params=codec.parameters())
        cupy.cuda.Device().synchronize()
        yield reused[first]


def torch_loader(files, dtype, folder):
    import torch
    from torchvision.io import decode_image, read_file

    torch.set_num_threads(1)
    random, fixed = v2_transforms(dtype)

    class Photographs(torch.utils.data.Dataset):
        def __len__(self):
            return len(files)

        def __getitem__(self, index):
            name, label = files[index]
            return fixed(random(decode_image(read_file(name), mode="RGB"))), label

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


def main(data, folder, dtype, name, *arguments):
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    batches = globals()[name](photographs(data) * REPEATS, dtype, folder, *arguments)
    for line in sys.stdin:
        unmeasured, measured = map(int, line.split())
        # What was prefetched while others ran must not count.
        for _ in itertools.islice(batches, unmeasured):
            pass
        began, cpu = time.perf_counter(), time.process_time()
        for _ in itertools.islice(batches, measured):
            pass
        rate = measured * BATCH / (time.perf_counter() - began)
        print(rate, (time.process_time() - cpu) / measured, file=results)
    batches.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
