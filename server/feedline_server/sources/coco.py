"""COCO's JSON for detection."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from feedline.errors import DataError, printable
from feedline.fields import Array, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.schema import (
    ANNOTATED,
    field_of,
    schema_of,
)
from feedline_server.sources.base import ONE_OFF, Opening, Reading, Samples, opens
from feedline_server.sources.image_files import ImageFiles, locate
from feedline_server.storage.index import Index, indexed
from feedline_server.storage.storage import Storage


@opens(pb.Coco)
class CocoReader(ImageFiles):
    def __init__(self, source: pb.Coco, opening: Opening) -> None:
        storage = opening.storage
        path = source.annotations
        index = indexed(storage, [path], "coco", lambda: _parse(path, storage))
        files, missing = locate(storage, source.images, index.pop("files"))
        if len(missing) == files.count:
            raise DataError(
                f"{path}: none of its images exists, such as {files.path(0)}; "
                "pass the folder that its file names start from as images="
            )
        lost = [
            f"{path}: {len(missing)} images do not exist, such as {files.path(n)}"
            for n in missing[:1]
        ]
        super().__init__(files, index, index["names"], [*index["warnings"], *lost])
        self.schema |= schema_of(
            [
                field_of("image_id", np.int64),
                field_of("original_size", np.int64, (2,), kind="original size", encoding=ANNOTATED),
            ]
        )

    def read(self, ids: Array, reading: Reading = ONE_OFF) -> Samples:
        samples = super().read(ids, reading)
        samples.columns["image_id"] = self._index["image_id"][ids]
        samples.columns["original_size"] = self._index["sizes"][ids, ::-1]
        return samples

    def known_sizes(self) -> Array | None:
        sizes: Array = self._index["sizes"]
        return sizes if sizes.all() else None


def _parse(path: str, storage: Storage) -> Index:
    with storage.stream(path) as file:
        try:
            document = json.load(file, object_hook=_without_outline)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not valid JSON: {error}; export it again") from None
    if not isinstance(document, dict) or not document.get("images"):
        raise DataError(f'{path} has no "images"; it must be a COCO instances file, not results')
    place = ["the file", 0]

    def entries(name: str) -> Iterator[Any]:
        place[:] = name, 0
        for place[1], entry in enumerate(document.get(name) or ()):
            yield entry

    with _explained(path, place):
        names = _by_id(entries("categories"), lambda entry: printable(str(entry["name"])))
        # Ids are numbers in COCO itself, and text from some tools.
        ordered = sorted(names, key=lambda key: (isinstance(key, str), key))
        label_of = {key: label for label, key in enumerate(ordered)}
        images = _by_id(entries("images"), _image)
        number_of = {key: number for number, key in enumerate(images)}
        rows = [_annotation(entry, number_of, label_of) for entry in entries("annotations")]
    table = np.array([row for row in rows if row], np.float64).reshape(-1, 7)
    table = table[np.argsort(table[:, 0], kind="stable")]
    warnings = []
    if len(table) < len(rows):
        warnings.append(
            f"{path}: {len(rows) - len(table)} annotations have no bbox, and are left out"
        )
    if not (numeric := all(isinstance(key, int) and abs(key) < 1 << 63 for key in images)):
        warnings.append(f"{path}: its image ids are not numbers, so image_id counts from 0")
    return {
        "files": [name for name, *_ in images.values()],
        "sizes": np.array([size for _, *size in images.values()], np.int64),
        "image_id": np.array(list(images if numeric else number_of.values()), np.int64),
        "offsets": offsets_of(np.bincount(table[:, 0].astype(np.int64), minlength=len(images))),
        "classes": table[:, 1].astype(np.int64),
        "iscrowd": table[:, 2].astype(np.int64),
        "boxes": table[:, 3:].astype(np.float32),
        "names": [names[key] for key in ordered],
        "warnings": warnings,
    }


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)  # Most of the file, and of the memory.
    return entry


@contextmanager
def _explained(path: str, place: list[Any]) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path}, {place[0]}[{place[1]}]: {problem}; mend that entry") from None


def _key(value: Any) -> int | str:
    """7, 7.0 and "7" are one id."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() else value
    if int(value) != value:
        raise ValueError(f"{value!r} is not an id")
    return int(value)


def _by_id(entries: Iterator[Any], convert: Any) -> dict[int | str, Any]:
    found = {}
    for entry in entries:
        if (key := _key(entry["id"])) in found:
            raise ValueError(f"an earlier entry has the id {key!r} too")
        found[key] = convert(entry)
    return found


def _image(entry: Any) -> tuple[str, int, int]:
    name = entry["file_name"]
    if not isinstance(name, str) or "\0" in name:
        raise ValueError(f"{name!r} is not a file's name")
    width, height = (int(float(entry.get(side) or 0)) for side in ("width", "height"))
    return (
        (name, width, height)
        if 0 < min(width, height) <= max(width, height) < 1 << 31
        else (name, 0, 0)
    )


def _annotation(entry: Any, images: dict[Any, int], labels: dict[Any, int]) -> tuple[float, ...]:
    image, category = _key(entry["image_id"]), _key(entry["category_id"])
    if image not in images:
        raise ValueError(f'its image_id {image!r} is not among the "images"')
    if category not in labels:
        raise ValueError(f'its category_id {category!r} is not among the "categories"')
    if not entry.get("bbox"):
        return ()
    box = [float(number) for number in entry["bbox"]]
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise ValueError(f"its bbox {box} is not x, y, width and height")
    x, y, width, height = box
    # A box that was drawn from right to left has a negative width.
    (x0, x1), (y0, y1) = sorted((x, x + width)), sorted((y, y + height))
    return images[image], labels[category], int(entry.get("iscrowd") or 0), x0, y0, x1, y1
