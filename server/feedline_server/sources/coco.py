"""COCO's JSON for detection. What pycocotools opens, it opens."""

from __future__ import annotations

import contextlib
import json
import math
import os
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from feedline.errors import DataError, printable
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.schema import ANNOTATED, field_of, schema_of
from feedline_server.sources.base import ONE_OFF, Opening, Reading, Samples, opens
from feedline_server.sources.image_files import ImageFiles, locate
from feedline_server.storage.index import Index, indexed
from feedline_server.storage.storage import Storage
from feedline_server.storage.text import decompressed

_Key = int | str


@opens(pb.Coco)
class CocoReader(ImageFiles):
    def __init__(self, source: pb.Coco, opening: Opening) -> None:
        storage, path = opening.storage, source.annotations
        index = indexed(storage, [path], "coco", lambda: _parse(path, storage))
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

    def read(self, records: Array, reading: Reading = ONE_OFF) -> Samples:
        samples = super().read(records, reading)
        classes = samples.columns["classes"]
        assert isinstance(classes, Ragged)
        classes.values = self._labels[classes.values]
        samples.columns["image_id"] = self._index["image_id"][records]
        samples.columns["original_size"] = self._index["sizes"][records, ::-1]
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


def _parse(path: str, storage: Storage) -> Index:
    with decompressed(storage, path) as file:
        try:
            document = json.load(file, object_hook=_without_outline)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not valid JSON: {error}; export it again") from None
    if not isinstance(document, dict) or not document.get("images"):
        raise DataError(f'{path} has no "images"; it must be a COCO instances file, not results')
    parser = _Parser(document)
    try:
        return parser.index(path)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path}, {parser.place}: {problem}; mend that entry") from None


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    entry.pop("segmentation", None)  # Most of the file, and of the memory.
    return entry


class _Parser:
    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document
        self._list, self._number = "images", 0
        # For each kind of oddity: how many entries have it, and the first.
        self._oddities: dict[str, tuple[int, str]] = {}
        # Why an image is bad, by its number.
        self._faults: dict[int, str] = {}

    @property
    def place(self) -> str:
        return f"{self._list}[{self._number}]"

    def index(self, path: str) -> Index:
        categories, entries = self._by_id("categories"), self._by_id("images")
        # Ids are numbers in COCO itself, and text from some tools.
        ordered = sorted(categories, key=lambda key: (isinstance(key, str), key))
        labels = {key: label for label, key in enumerate(ordered)}
        numbers = {key: number for number, key in enumerate(entries)}
        rows = [self._annotation(each, numbers, labels) for each in self._entries("annotations")]
        table = np.array([row for row in rows if row], np.float64).reshape(-1, 7)
        table = table[np.argsort(table[:, 0], kind="stable")]
        warnings = [
            f"{path}: {count} {what.format(f'such as {first}')}"
            for what, (count, first) in self._oddities.items()
        ]
        if not (numeric := all(isinstance(key, int) and abs(key) < 1 << 63 for key in entries)):
            warnings.append(f"{path}: its image ids are not numbers, so image_id counts from 0")
        return {
            "files": list(map(_file_name_of, entries.values())),
            "has_urls": not all(each.get("file_name") for each in entries.values()),
            "sizes": np.array(list(map(_size_of, entries.values())), np.int64),
            "image_id": np.array(list(entries if numeric else numbers.values()), np.int64),
            "offsets": offsets_of(
                np.bincount(table[:, 0].astype(np.int64), minlength=len(entries))
            ),
            "classes": table[:, 1].astype(np.int64),
            "iscrowd": table[:, 2].astype(np.int64),
            "boxes": table[:, 3:].astype(np.float32),
            "names": [printable(str(categories.get(key, {}).get("name", key))) for key in labels],
            "faults": [(number, f"in {path}, {fault}") for number, fault in self._faults.items()],
            "warnings": warnings,
        }

    def _entries(self, name: str) -> Iterator[Any]:
        self._list, self._number = name, 0
        for number, entry in enumerate(self._document.get(name) or ()):
            self._number = number
            yield entry

    def _note(self, what: str) -> None:
        count, first = self._oddities.get(what, (0, self.place))
        self._oddities[what] = count + 1, first

    def _by_id(self, name: str) -> dict[_Key, Any]:
        found = {}
        for entry in self._entries(name):
            if (key := _key(entry["id"])) in found:
                self._note(f"{name}, {{}}, have the id of an earlier one, and replace it")
            found[key] = entry
        return found

    def _annotation(
        self, entry: Any, images: dict[_Key, int], labels: dict[_Key, int]
    ) -> tuple[float, ...]:
        """A category that is not listed is added to the labels."""
        if (image := images.get(_key(entry["image_id"]))) is None:
            self._note('annotations, {}, are of no image among the "images", and are left out')
            return ()
        if not entry.get("bbox"):
            self._note("annotations have no bbox, {}, and are left out")
            return ()
        try:
            category, crowd = _key(entry["category_id"]), int(entry.get("iscrowd") or 0)
            x, y, width, height = box = [float(number) for number in entry["bbox"]]
            if not all(map(math.isfinite, box)):
                raise ValueError
        except (KeyError, TypeError, ValueError, OverflowError):
            shown = {key: entry.get(key) for key in ("category_id", "bbox", "iscrowd")}
            fault = f"{self.place} needs a category_id, and a bbox of four numbers: {shown!r:.200}"
            self._faults.setdefault(image, fault)
            self._note("annotations, {}, are malformed, which makes their images bad samples")
            return ()
        if category not in labels:
            self._note("categories that are used, {}, are not listed, and come last by their ids")
        if not (width and height):
            self._note("boxes, {}, have no area, and are left out")
        # A box that was drawn from right to left has a negative width.
        (x0, x1), (y0, y1) = sorted((x, x + width)), sorted((y, y + height))
        return image, labels.setdefault(category, len(labels)), crowd, x0, y0, x1, y1


def _key(value: Any) -> _Key:
    """7, 7.0 and "7" are one id."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() else value
    return int(value) if isinstance(value, int | float) and value % 1 == 0 else repr(value)


def _file_name_of(entry: Any) -> str:
    """LVIS has only URLs, which end in the folder and the name that COCO's archives use."""
    if name := entry.get("file_name"):
        return str(name)
    path = urllib.parse.urlsplit(str(entry.get("coco_url") or entry.get("url") or "")).path
    return "/".join(urllib.parse.unquote(path).strip("/").split("/")[-2:])


def _size_of(entry: Any) -> tuple[int, int]:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        width, height = (int(float(entry.get(side) or 0)) for side in ("width", "height"))
        if 0 < min(width, height) <= max(width, height) < 1 << 31:
            return width, height
    return 0, 0
