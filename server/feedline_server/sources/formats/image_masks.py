"""A folder of images and a folder of masks, paired by path without the suffix."""

from __future__ import annotations

import os

from feedline.errors import DataError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.digest import digest
from feedline_server.ordering.records import IdMap
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    SourceInfo,
    opens,
)
from feedline_server.sources.formats.folders import images_under, remedy_for_arrays, suffixes_of
from feedline_server.sources.formats.image_files import Files, table_of
from feedline_server.sources.formats.strays import lost_data
from feedline_server.storage.filesystem import Version
from feedline_server.storage.storage import Storage
from feedline_server.system.refusing import refuse
from feedline_server.types.base import Encoding, field_of, file_field, schema_of
from feedline_server.types.image import Image
from feedline_server.types.masks import Mask

# Each file's path and version.
_ByStem = dict[str, tuple[str, Version]]


@opens(pb.ImageMasks)
class ImageMasksReader(Reader):
    def __init__(self, source: pb.ImageMasks, opening: OpenContext) -> None:
        storage = opening.storage
        (images, _), (masks, others) = (
            _by_stem(root, storage, suffixes_of(name, opening), suffix)
            for name, root, suffix in (
                ("image", source.images, source.image_suffix),
                ("mask", source.masks, source.mask_suffix),
            )
        )
        if not images.keys() & masks.keys():
            raise DataError(
                f"no image in {source.images}, such as {min(images.values())[0]}, has a mask of "
                f"the same name in {source.masks}, such as {min(masks.values())[0]}. If their "
                "names end differently, pass those endings as image_suffix= and mask_suffix="
            )
        if not source.skip_unpaired:
            _refuse_lost_masks(source, images, masks, others)
        # Data sets such as VOC have masks for only some of their images.
        images = {stem: each for stem, each in images.items() if stem in masks}
        self._images, self._masks = (
            Files(storage, root, table_of(*zip(*(found[stem] for stem in images), strict=True)))
            for root, found in ((source.images, images), (source.masks, masks))
        )
        mask = Mask(has_default_fill=source.ignore_is_default)
        fields = [
            file_field("image", Image()),
            field_of(
                "mask", source.dtype, (-1, -1), mask, fill=source.ignore, encoding=Encoding.FILE
            ),
        ]
        self.info = SourceInfo(
            IdMap(len(images)),
            schema_of(fields),
            digest(*self._images.contents, *self._masks.contents),
            digest(self._images.times, self._masks.times),
        )

    def name(self, record: int) -> str:
        return f"{self._images.path(record)} with {self._masks.path(record)}"

    def path(self, record: int) -> str:
        return self._images.path(record)

    def read_sizes(self, records: Array) -> Array:
        sizes: Array = self._images.sizes(records) + self._masks.sizes(records)
        return sizes

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        images, failures = self._images.read(records, first_bytes=options.first_bytes)
        masks, mask_failures = self._masks.read(records, first_bytes=options.first_bytes)
        return Samples({"image": images, "mask": masks}, mask_failures | failures)


def _refuse_lost_masks(
    source: pb.ImageMasks, images: _ByStem, masks: _ByStem, others: list[str]
) -> None:
    skip = "or pass skip_unpaired=True to go without them"
    if alone := [path for stem, (path, _) in masks.items() if stem not in images]:
        problem = (
            f"{source.masks}: {len(alone)} masks, such as {alone[0]}, have no image of a known "
            f"format in {source.images}. Add or convert their images, {skip}"
        )
        refuse(DataError(problem))
    chosen = [path for path in others if _stem_of(path, source.mask_suffix) is not None]
    if lost := lost_data(chosen, (path for path, _ in masks.values())):
        problem = (
            f"{source.masks}: {len(lost)} files, such as {lost[0]}, look like masks but would be "
            f"left out. Convert them to PNG{remedy_for_arrays(lost)}; {skip}"
        )
        refuse(DataError(problem))


def _by_stem(
    root: str, storage: Storage, suffixes: tuple[str, ...], ending: str
) -> tuple[_ByStem, list[str]]:
    """Also gives the files that lack an image's suffix."""
    found: _ByStem = {}
    ignored: list[str] = []
    for path, version in sorted(images_under(root, "", storage, suffixes, ignored)):
        if (stem := _stem_of(path, ending)) is None:
            continue
        other, _ = found.setdefault(stem, (path, version))
        if other != path:
            raise DataError(
                f"{root} has both {other} and {path}, so pairs are unclear; move one, or choose "
                "with image_suffix= and mask_suffix="
            )
    if not found:
        which = f" whose names end in {ending!r}" if ending else ""
        raise DataError(f"{root} has no images{which}{remedy_for_arrays(ignored)}")
    return found, ignored


def _stem_of(path: str, ending: str) -> str | None:
    """The ending may be given with the file's suffix, or without."""
    bare = os.path.splitext(path)[0]
    for name in (path, bare) if ending else ():
        if name.lower().endswith(ending.lower()):
            return name[: -len(ending)]
    return None if ending else bare
