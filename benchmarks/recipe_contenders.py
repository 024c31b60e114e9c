"""The recipes of examples/ in each loader, timed whenever recipes.py asks, as in contenders.py."""

import contextlib
import io
import json
import os
import random
from pathlib import Path

import numpy as np

from common import BATCH, COCO, MEAN, ROOT, SIDE, STD, as_array, as_images, write_list
from contenders import CORES, REPEATS, answer, of_photographs, seen_as
from interfaces import batches_of

FILL = (124, 116, 104)


def recipe(name, source, folder):
    import feedline as fl

    os.environ |= {"FEEDLINE_DEVICE": "cpu", "FEEDLINE_CACHE_BYTES": "0"}
    os.environ["FEEDLINE_INDEX_DIR"] = folder
    saved = fl.Pipeline.load(ROOT / "examples" / f"{name}.yaml")
    return batches_of(fl.Pipeline(source, saved.ops), BATCH)


def listed(files, folder):
    import feedline as fl

    return fl.sources.ImageList(write_list(files, folder))


def deit(files, dtype, folder):
    return recipe("deit", listed(files, folder), folder)


def objects(images, boxes, masks):
    """A mask counts by its area, which takes far less time than its statistics."""
    areas = [np.array([np.count_nonzero(mask) for mask in each], np.int64) for each in masks]
    return {"image": as_images(images), "boxes": boxes, "areas of masks": areas}


@seen_as(lambda batch: objects(batch["image"], batch["boxes"], batch["masks"]))
def mask_rcnn(files, dtype, folder):
    import feedline as fl

    source = fl.sources.Coco(COCO / "instances.json", COCO / "images", masks=True, first_class=1)
    return recipe("mask_rcnn", source.repeat(REPEATS), folder)


def views(columns):
    return {f"view {number}": as_images(each) for number, each in enumerate(columns)}


@seen_as(lambda batch: views(batch[name] for name in sorted(batch) if name != "label"))
def dino(files, dtype, folder):
    return recipe("dino", listed(files, folder), folder)


def through_torch(load, count, collate=None):
    import torch

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return count

        def __getitem__(self, index):
            return load(index)

    torch.set_num_threads(1)
    options = {"num_workers": CORES, "persistent_workers": True, "drop_last": True}
    loader = torch.utils.data.DataLoader(Samples(), BATCH, True, collate_fn=collate, **options)
    while True:
        yield from loader


def opened(path, form):
    from PIL import Image
    from torchvision.io import decode_image

    return decode_image(str(path), "RGB") if form == "tensors" else Image.open(path).convert("RGB")


def normalizing():
    import torch
    from torchvision.transforms import v2

    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, True)]
    return [*steps, v2.ToPureTensor()]


def deit_torch(files, dtype, folder, form):
    from PIL import Image
    from timm.data import rand_augment_transform
    from torchvision.transforms import InterpolationMode, v2

    policy = v2.RandAugment(2, 9, interpolation=InterpolationMode.BILINEAR, fill=FILL)
    if form == "timm":
        settings = {"img_mean": FILL, "interpolation": Image.BILINEAR}
        policy = rand_augment_transform("rand-m9-mstd0.5-inc1", settings)
    crop = v2.RandomResizedCrop(SIDE, interpolation=InterpolationMode.BICUBIC)
    erase = v2.RandomErasing(0.25, value="random", inplace=True)
    transform = v2.Compose([crop, v2.RandomHorizontalFlip(), policy, *normalizing(), erase])
    return through_torch(lambda n: (transform(opened(files[n][0], form)), files[n][1]), len(files))


def deit_dali(files, dtype, folder, extra_threads=0):
    """It erases with zeros, which is less work than noise."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    threads, (names, labels) = CORES + int(extra_threads), map(list, zip(*files, strict=True))

    @pipeline_def(batch_size=BATCH, num_threads=threads, device_id=None, enable_conditionals=True)
    def pipeline():
        data, label = fn.readers.file(files=names, labels=labels, random_shuffle=True)
        image = fn.decoders.image_random_crop(
            data, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        image = fn.resize_crop_mirror(
            image, size=[SIDE, SIDE], interp_type=types.INTERP_CUBIC, mirror=fn.random.coin_flip()
        )
        image = rand_augment(image, 2, 9, shape=[SIDE, SIDE], fill_value=FILL[1])
        mean, std = ([255 * value for value in each] for each in (MEAN, STD))
        image = fn.crop_mirror_normalize(image, dtype=types.FLOAT, mean=mean, std=std)
        if fn.random.coin_flip(probability=0.25):
            corner, size = (fn.random.uniform(range=r, shape=2) for r in ([0, 0.6], [0.15, 0.55]))
            image = fn.erase(image, anchor=corner, shape=size, normalized=True, axis_names="HW")
        return image, label

    running = pipeline()
    running.build()
    while True:
        yield running.run()[0]


def objects_of_torch(batch):
    images, boxes, _, masks, counts = map(as_array, batch)
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    return objects(images, *(np.split(each, counts.cumsum()[:-1]) for each in (corners, masks)))


@seen_as(objects_of_torch)
def mask_rcnn_torch(files, dtype, folder, form):
    import torch
    from pycocotools.coco import COCO as Annotations
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    with contextlib.redirect_stdout(io.StringIO()):
        coco = Annotations(COCO / "instances.json")
    entries = json.loads(Path(COCO / "instances.json").read_text())["images"]
    crop = v2.RandomCrop(1024, pad_if_needed=True, fill={tv_tensors.Mask: 0, "others": FILL})
    steps = [v2.ScaleJitter((1024, 1024)), crop, v2.RandomHorizontalFlip()]
    transform = v2.Compose([*steps, v2.SanitizeBoundingBoxes(), v2.ToImage(), v2.ToPureTensor()])

    def load(index):
        entry = entries[index % len(entries)]
        notes, size = coco.imgToAnns[entry["id"]], (entry["height"], entry["width"])
        boxes = torch.tensor([each["bbox"] for each in notes]).reshape(-1, 4)
        masks = np.empty((len(notes), *size), np.uint8)
        for mask, note in zip(masks, notes, strict=True):
            mask[...] = coco.annToMask(note)
        target = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYWH", canvas_size=size),
            "labels": torch.tensor([each["category_id"] for each in notes], dtype=torch.int64),
        }
        if notes:  # torchvision cannot resize an empty stack.
            target["masks"] = tv_tensors.Mask(masks)
        return transform(opened(COCO / "images" / entry["file_name"], form), target)

    def collate(samples):
        """Few tensors a batch, each made in shared memory, which is the quickest way out."""

        def joined(tensors):
            shape = sum(map(len, tensors)), *tensors[0].shape[1:]
            storage = tensors[0]._typed_storage()._new_shared(int(np.prod(shape)))
            return torch.cat(tensors, out=tensors[0].new(storage).view(shape))

        images, targets = zip(*samples, strict=True)
        names = ("boxes", "labels", "masks")
        columns = [joined([each[name] for each in targets if name in each]) for name in names]
        return joined([each[None] for each in images]), *columns, [len(t["boxes"]) for t in targets]

    return through_torch(load, REPEATS * len(entries), collate)


@seen_as(lambda batch: views(batch[0]))
def dino_torch(files, dtype, folder, form):
    from PIL import ImageFilter
    from torchvision.transforms import InterpolationMode, v2

    def blur_by_pillow(image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))

    def view(side, scale, blurs, *more):
        blur = v2.GaussianBlur(9) if form == "tensors" else blur_by_pillow
        return v2.Compose(
            [
                v2.RandomResizedCrop(side, scale, interpolation=InterpolationMode.BICUBIC),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([blur], blurs),
                *more,
                *normalizing(),
            ]
        )

    large = view(224, (0.4, 1), 1), view(224, (0.4, 1), 0.1, v2.RandomSolarize(128, 0.2))
    transforms = [*large, *[view(96, (0.05, 0.4), 0.5)] * 8]

    def load(index):
        image = opened(files[index][0], form)
        return [each(image) for each in transforms], files[index][1]

    return through_torch(load, len(files))


def start(*arguments):
    return of_photographs(globals(), *arguments)


if __name__ == "__main__":
    answer(start)
