"""COCO's JSON for detection, instances and keypoints. What pycocotools opens, it opens."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.schema import ANNOTATED, field_of, file_field, schema_of
from feedline_server.sources.base import ONE_OFF, Opening, Reading, Samples, opens, run_lengths
from feedline_server.sources.coco_parser import parse
from feedline_server.sources.image_files import ImageFiles, locate
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index, indexed


@opens(pb.Coco)
class CocoReader(ImageFiles):
    def __init__(self, source: pb.Coco, opening: Opening) -> None:
        storage, path = opening.storage, source.annotations
        wanted = [name for name in ("masks", "keypoints") if getattr(source, name)]
        index = indexed(
            storage, [path], "+".join(["coco", *wanted]), lambda: parse(source, storage)
        )
        files, missing = locate(storage, source.images, names := index.pop("files"))
        if len(missing) == files.count and index.get("has_urls"):
            files, missing = locate(storage, source.images, list(map(os.path.basename, names)))
        if len(missing) == files.count:
            raise DataError(
                f"{path}: none of its images exists, such as {files.path(0)}; "
                "pass the folder that its file names start from as images="
            )
        lost = [
            f"{path}: {len(missing)} images do not exist, such as {files.path(n)}"
            for n in missing[:1]
        ]
        classes = list(source.classes) or index["names"]
        super().__init__(files, index, classes, [*index["warnings"], *lost])
        self._first_class = source.first_class
        self._labels = source.first_class + _labels_by_name(index, classes, path)
        self._faults = dict(index.get("faults", ()))
        self.schema |= schema_of(
            [
                field_of("image_id", np.int64),
                field_of("original_size", np.int64, (2,), kind="original size", encoding=ANNOTATED),
            ]
        )
        # As if declared, so that they keep their kinds through a Map.
        of_boxes = {"follows": "boxes", "is_declared": True}
        if source.masks:
            self.schema["masks"] = file_field("masks", "instance-masks", **of_boxes)
        if source.keypoints:
            shape, pairs = (
                (-1, *index["keypoints"].shape[1:]),
                tuple(map(tuple, index["flip_pairs"])),
            )
            self.schema["keypoints"] = field_of(
                "keypoints",
                np.float32,
                shape,
                kind="keypoints",
                flip_pairs=pairs,
                unit=index["joints"],
                **of_boxes,
            )
        if wanted:
            self.fingerprint = digest(self.fingerprint.encode(), index["shapes_digest"].encode())

    def read(self, records: Array, reading: Reading = ONE_OFF) -> Samples:
        samples = super().read(records, reading)
        classes = samples.columns["classes"]
        assert isinstance(classes, Ragged)
        classes.values = self._labels[classes.values]
        samples.columns["image_id"] = self._index["image_id"][records]
        samples.columns["original_size"] = self._index["sizes"][records, ::-1]
        if "masks" in self.schema:
            offsets, first = self._index["outline_offsets"], self._index["outlines"].ctypes.data
            sizes = run_lengths(offsets, records)
            samples.columns["masks"] = Blobs.copied_from(first + offsets[records], sizes)
        if "keypoints" in self.schema:
            samples.columns["keypoints"] = self._of_boxes("keypoints", records)
        for row, record in enumerate(records.tolist() if self._faults else ()):
            if record in self._faults:
                samples.failures.setdefault(row, self._faults[record])
        return samples

    def classes_of(self, name: str) -> Sequence[str]:
        unused = [f"<{label}>" for label in range(self._first_class)]
        return [*unused, *self.classes] if name == "classes" else ()

    def known_sizes(self) -> Array | None:
        sizes: Array = self._index["sizes"]
        return sizes if sizes.all() else None


def _labels_by_name(index: Index, classes: Sequence[str], path: str) -> Array:
    """For each of the file's categories, its place among the classes."""
    names = index["names"]
    if list(classes) == names:
        return np.arange(len(names))
    places = {name: place for place, name in enumerate(classes)}
    for name in (names[label] for label in np.unique(index["classes"])):
        if classes.count(name) != 1:
            raise DataError(
                f"{path} has boxes of the category {name!r}, which classes= must name once"
            )
    return np.array([places.get(name, 0) for name in names], np.int64)
