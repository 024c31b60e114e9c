"""A folder of images and a folder of masks, paired by path without the suffix."""

from __future__ import annotations

import os

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.schema import (
    FILE,
    Field,
    file_field,
    schema_of,
)
from feedline_server.sources.base import ONE_OFF, Opening, Reader, Reading, Samples, opens
from feedline_server.sources.image_files import Files, table_of
from feedline_server.sources.image_folder import images_under, remedy_for_arrays, suffixes_of
from feedline_server.storage.digest import digest
from feedline_server.storage.filesystem import Version
from feedline_server.storage.storage import Storage


@opens(pb.ImageMasks)
class ImageMasksReader(Reader):
    def __init__(self, source: pb.ImageMasks, opening: Opening) -> None:
        storage = opening.storage
        images, masks = (
            _by_stem(root, storage, suffixes_of(name, opening))
            for name, root in (("image", source.images), ("mask", source.masks))
        )
        if unpaired := [path for stem, (path, _) in images.items() if stem not in masks]:
            raise DataError(
                f"{len(unpaired)} images, such as {os.path.join(source.images, unpaired[0])}, have "
                f"no mask of the same name in {source.masks}; add the masks or move the images"
            )
        if spare := [path for stem, (path, _) in masks.items() if stem not in images]:
            self.warnings = [
                f"{source.masks}: {len(spare)} masks, such as {spare[0]}, have no image"
            ]
        self._images, self._masks = (
            Files(storage, root, table_of(*zip(*(found[stem] for stem in images), strict=True)))
            for root, found in ((source.images, images), (source.masks, masks))
        )
        self.size = len(images)
        self.fingerprint = digest(*self._images.contents, *self._masks.contents)
        self.stamp = digest(self._images.times, self._masks.times)
        mask = Field("mask", np.dtype(source.dtype), (-1, -1), "mask", FILE, source.ignore)
        self.schema = schema_of([file_field("image", "image"), mask])

    def name(self, sample_id: int) -> str:
        return f"{self._images.path(sample_id)} with {self._masks.path(sample_id)}"

    def bytes_in_hand(self, ids: Array) -> Array:
        sizes: Array = self._images.sizes(ids) + self._masks.sizes(ids)
        return sizes

    def read(self, ids: Array, reading: Reading = ONE_OFF) -> Samples:
        images, failures = self._images.read(ids, reading.ahead)
        masks, mask_failures = self._masks.read(ids, reading.ahead)
        return Samples({"image": images, "mask": masks}, mask_failures | failures)


def _by_stem(
    root: str, storage: Storage, suffixes: tuple[str, ...]
) -> dict[str, tuple[str, Version]]:
    found: dict[str, tuple[str, Version]] = {}
    ignored: list[str] = []
    for path, version in sorted(images_under(root, "", storage, suffixes, ignored)):
        other, _ = found.setdefault(os.path.splitext(path)[0], (path, version))
        if other != path:
            raise DataError(f"{root} has both {other} and {path}, so pairs are unclear; move one")
    if not found:
        raise DataError(f"{root} has no images{remedy_for_arrays(ignored)}")
    return found
