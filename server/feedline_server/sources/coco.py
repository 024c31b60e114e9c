"""COCO's JSON for detection, instances and keypoints."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import DataError, printable
from feedline.fields import Array, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.codecs.images import ABSENT, FORM, ORIENTATION, WIDTH, inspect
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    ReadOptions,
    Samples,
    opens,
    run_lengths,
)
from feedline_server.sources.coco_parser import (
    MALFORMED,
    NO_BOX,
    NO_IMAGE,
    SAME_ID,
    UNLISTED,
    parse,
)
from feedline_server.sources.coco_turns import Turn
from feedline_server.sources.image_files import ImageFiles, locate
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index, indexed
from feedline_server.system.refusing import refuse
from feedline_server.types.base import Field, field_of, file_field, schema_of
from feedline_server.types.geometry import OriginalSize
from feedline_server.types.keypoints import Keypoints
from feedline_server.types.masks import InstanceMasks


@opens(pb.Coco)
class CocoReader(ImageFiles):
    def __init__(self, source: pb.Coco, opening: OpenContext) -> None:
        storage, path = opening.storage, source.annotations
        wanted = [name for name in ("masks", "keypoints") if getattr(source, name)]
        index = indexed(
            storage, [path], "+".join(["coco 2", *wanted]), lambda: parse(source, storage)
        )
        files, missing = locate(storage, source.images, names := index.pop("files"))
        if len(missing) == files.count and index.get("has_urls"):
            files, missing = locate(storage, source.images, list(map(os.path.basename, names)))
        if len(missing) == files.count:
            raise DataError(
                f"{path}: none of its images exists, such as {files.path(0)}; "
                "pass the folder that its file names start from as images="
            )
        warnings = [
            f"{path}: {len(missing)} images do not exist, such as {files.path(n)}"
            for n in missing[:1]
        ]
        oddities = index["oddities"]
        _refuse_oddities(source, oddities)
        if MALFORMED in oddities:
            count, first = oddities[MALFORMED]
            warnings.append(
                f"{path}: {count} annotations, such as {first}, are malformed, which makes their "
                "images bad samples"
            )
        classes = list(source.classes) or index["names"]
        super().__init__(files, index, classes)
        self._drawn_on = source.drawn_on
        self._labels = source.first_class + _labels_by_name(index, classes, path)
        self._faults = dict(index.get("faults", ()))
        fingerprint = self.info.fingerprint
        if wanted:
            fingerprint = digest(fingerprint.encode(), index["shapes_digest"].encode())
        unused = [f"<{label}>" for label in range(source.first_class)]
        self.info = replace(
            self.info,
            schema=self.info.schema | schema_of(_more_fields(source, index)),
            fingerprint=fingerprint,
            classes_by_field={"classes": [*unused, *classes]},
            warnings=warnings,
            image_sizes=index["sizes"] if index["sizes"].all() else None,
        )

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        samples = super().read(records, options)
        classes = samples.columns["classes"]
        assert isinstance(classes, Ragged)
        classes.values = self._labels[classes.values]
        samples.columns["image_id"] = self._index["image_id"][records]
        samples.columns["original_size"] = self._index["sizes"][records, ::-1]
        if "masks" in self.info.schema:
            offsets, first = self._index["outline_offsets"], self._index["outlines"].ctypes.data
            sizes = run_lengths(offsets, records)
            samples.columns["masks"] = Blobs.copied_from(first + offsets[records], sizes)
        if "keypoints" in self.info.schema:
            samples.columns["keypoints"] = self._of_boxes("keypoints", records)
        for row, record in enumerate(records.tolist() if self._faults else ()):
            if record in self._faults:
                samples.failures.setdefault(row, self._faults[record])
        if options.wants("image"):
            self._match_turns(samples, records, options)
        return samples

    def _match_turns(self, samples: Samples, records: Array, options: ReadOptions) -> None:
        """Brings the annotations of each photograph that states a turn to its delivered pixels."""
        columns: dict[str, Any] = samples.columns
        table, masks = inspect(columns["image"], samples.failures)[0].table, {}
        has_shapes = any(map(options.wants, ("boxes", "masks", "keypoints")))
        for row in np.flatnonzero(
            (table[:, FORM] != ABSENT) & (table[:, ORIENTATION] > 1)
        ).tolist():
            turn = Turn(*table[row, WIDTH : ORIENTATION + 1].tolist())
            stated, boxes = columns["original_size"][row, ::-1], columns["boxes"][row]
            if stated.all() and sorted(stated) != sorted(turn.stored):
                continue  # It is a bad sample.
            drawn_on = self._drawn_on or turn.drawn_on(tuple(stated), boxes, options.exif)
            stated[:] = turn.upright if options.exif else turn.stored
            if not (has_shapes and len(boxes)):
                continue
            if not drawn_on:
                problem = (
                    f"{printable(self.name(int(records[row])))} states a turn in its EXIF data, "
                    "and its annotations do not show whether they were drawn before or after it. "
                    'Pass drawn_on="stored" or drawn_on="upright" to Coco, and see with '
                    "`feedline preview` that the boxes fit"
                )
                refuse(DataError(problem), "turned")
            elif (drawn_on == "upright") != options.exif:
                turn = turn if options.exif else turn.undone()
                turn.move_boxes(boxes)
                if "keypoints" in columns:
                    pairs = self.info.schema["keypoints"].type_as(Keypoints).flip_pairs
                    turn.move_points(columns["keypoints"][row], pairs)
                if "masks" in columns:
                    masks[row] = turn.moved_outlines(columns["masks"][row])
        if masks:
            columns["masks"] = Blobs.of(
                [masks.get(n, own) for n, own in enumerate(columns["masks"])]
            )


def _more_fields(source: pb.Coco, index: Index) -> Iterator[Field]:
    """The masks and keypoints count as declared, so that they keep their types through a Map."""
    yield field_of("image_id", np.int64)
    yield field_of("original_size", np.int64, (2,), OriginalSize())
    if source.masks:
        yield file_field("masks", InstanceMasks(follows="boxes"), is_declared=True)
    if source.keypoints:
        shape, pairs = (-1, *index["keypoints"].shape[1:]), index["flip_pairs"]
        pairs = None if pairs is None else tuple(map(tuple, pairs))
        keypoints = Keypoints(pairs, index["joints"], follows="boxes")
        yield field_of("keypoints", np.float32, shape, keypoints, is_declared=True)


def _refuse_oddities(source: pb.Coco, oddities: dict[str, tuple[int, str]]) -> None:
    skip = "pass skip_unusable=True to leave them out"
    for what, is_settled, problem in (
        (SAME_ID, False, "have the id of another entry; give each an id of its own"),
        (
            NO_IMAGE,
            source.skip_unusable,
            f'are of no image among the "images"; add those, or {skip}',
        ),
        (NO_BOX, source.skip_unusable, f"have no bbox, and no shape to make one of; {skip}"),
        (
            UNLISTED,
            bool(source.classes),
            'have a category that is not among the "categories"; add it there, or pass classes= '
            "with its id as its name",
        ),
    ):
        if what in oddities and not is_settled:
            count, first = oddities[what]
            refuse(DataError(f"{source.annotations}: {count} entries, such as {first}, {problem}"))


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
