"""Made-up COCO files, and their masks as pycocotools draws them."""

import json

from pycocotools import mask as rle

import feedline as fl
from support import encode, picture, write_files

WIDTH, HEIGHT = 61, 47


def coco(root, images, categories=({"id": 1, "name": "a"},), size=(WIDTH, HEIGHT), **options):
    """`images` has a list of annotations for each. Their boxes cover the image, unless they say."""
    image = options.pop("image", None)
    stated = {"width": size[0], "height": size[1]} if options.pop("states_size", True) else {}
    document = {
        "images": [{"id": n, "file_name": "a.png", **stated} for n in range(len(images))],
        "categories": list(categories),
        "annotations": [
            {"id": 700 + 10 * n + k, "image_id": n, "category_id": 1, "bbox": [0, 0, *size]} | each
            for n, own in reversed(list(enumerate(images)))
            for k, each in enumerate(own)
        ],
    }
    files = {
        "a.json": json.dumps(document).encode(),
        "a.png": image or encode(picture(0, *size), "PNG"),
    }
    return fl.sources.Coco(write_files(root, files) / "a.json", root, **options)


def drawn(segmentation, width=WIDTH, height=HEIGHT):
    """As `COCO.annToMask`."""
    if isinstance(segmentation, list):
        return rle.decode(rle.merge(rle.frPyObjects(segmentation, height, width)))
    is_plain = isinstance(segmentation["counts"], list)
    return rle.decode(rle.frPyObjects(segmentation, height, width) if is_plain else segmentation)
