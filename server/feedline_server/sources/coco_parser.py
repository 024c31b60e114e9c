"""Turns a COCO file into an index, and notes what is odd or malformed in it."""

from __future__ import annotations

import contextlib
import json
import math
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.errors import DataError, printable
from feedline.fields import Array, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.codecs.outlines import Part
from feedline_server.sources import coco_shapes as shapes
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage
from feedline_server.storage.text import decompressed

_Key = int | str
# What a file's entries may have wrong. Its index has the count and the first of each, and the
# reader decides what follows, since that depends on arguments that the index does not.
MALFORMED, NO_IMAGE, NO_BOX, UNLISTED, SAME_ID = (
    *("malformed", "no image", "no box", "unlisted", "same id"),
)


def parse(source: pb.Coco, storage: Storage) -> Index:
    path, hook = source.annotations, shapes.with_parts if source.masks else shapes.without_outline
    with decompressed(storage, path) as file:
        try:
            document = json.load(file, object_hook=hook)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not valid JSON: {error}; export it again") from None
    if not isinstance(document, dict) or not document.get("images"):
        raise DataError(f'{path} has no "images"; it must be a COCO instances file, not results')
    parser = _Parser(document, source)
    try:
        return parser.index(path)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path}, {parser.place}: {problem}; mend that entry") from None


class _Parser:
    def __init__(self, document: dict[str, Any], source: pb.Coco) -> None:
        self._document, self._source = document, source
        # For each annotation that is kept, if they are wanted: its mask's parts, and its points.
        self._parts: list[list[Part]] = []
        self._points: list[Array] = []
        self._list, self._number = "images", 0
        # For each kind of oddity: how many entries have it, and the first.
        self._oddities: dict[str, tuple[int, str]] = {}
        # Why an image is bad, by its number.
        self._faults: dict[int, str] = {}

    @property
    def place(self) -> str:
        return f"{self._list}[{self._number}]"

    def index(self, path: str) -> Index:
        categories = self._by_id("categories", lambda entry: entry.get("name"))
        entries = self._by_id("images", _file_name_of)
        # Ids are numbers in COCO itself, and text from some tools.
        ordered = sorted(categories, key=lambda key: (isinstance(key, str), key))
        labels = {key: label for label, key in enumerate(ordered)}
        numbers = {key: number for number, key in enumerate(entries)}
        sizes, rows = list(map(_size_of, entries.values())), []
        joints = {
            key: shapes.joint_names(categories[key]) for key in ordered if self._source.keypoints
        }
        for entry in self._entries("annotations"):
            if row := self._annotation(entry, numbers, labels):
                rows.append(row)
                named = joints.get(_key(entry["category_id"]), ())
                self._add_shapes(entry, image := int(row[0]), sizes[image], len(named))
        table = np.array(rows, np.float64).reshape(-1, 7)
        table = table[order := np.argsort(table[:, 0], kind="stable")]
        offsets = offsets_of(np.bincount(table[:, 0].astype(np.int64), minlength=len(entries)))
        shaped = self._shape_index(order.tolist(), offsets, list(joints.values()))
        numeric = all(isinstance(key, int) and abs(key) < 1 << 63 for key in entries)
        return shaped | {
            "files": list(map(_file_name_of, entries.values())),
            "has_urls": not all(each.get("file_name") for each in entries.values()),
            "sizes": np.array(sizes, np.int64),
            "image_id": np.array(list(entries if numeric else numbers.values()), np.int64),
            "offsets": offsets,
            "classes": table[:, 1].astype(np.int64),
            "iscrowd": table[:, 2].astype(np.int64),
            "boxes": table[:, 3:].astype(np.float32),
            "names": [printable(str(categories.get(key, {}).get("name", key))) for key in labels],
            "faults": [(number, f"in {path}, {fault}") for number, fault in self._faults.items()],
            "oddities": self._oddities,
        }

    def _add_shapes(self, entry: Any, image: int, size: tuple[int, int], joints: int) -> None:
        parts, points = [], np.empty((0, 3), np.float32)
        try:
            parts = shapes.checked_parts(entry, size) if self._source.masks else []
            points = shapes.checked_points(entry, joints) if self._source.keypoints else points
        except ValueError as error:
            self._fail(image, entry, str(error))
        self._parts += [parts] * self._source.masks
        self._points += [points] * self._source.keypoints

    def _shape_index(self, order: list[int], offsets: Array, names: list[list[str]]) -> Index:
        index, path = Index(), self._source.annotations
        if self._source.masks:
            if order and not any(self._parts):
                first = next(iter(self._faults.values()))
                raise DataError(f"{path} has no masks: {first}. Leave out masks=True")
            index |= shapes.outline_index([self._parts[number] for number in order], offsets)
        if self._source.keypoints:
            index |= shapes.keypoint_index([self._points[number] for number in order], names)
            if not index["keypoints"].shape[1]:
                raise DataError(
                    f"{path} has no keypoints; COCO has them in person_keypoints_*.json"
                )
        if index:
            arrays = [index[name] for name in ("outlines", "keypoints") if name in index]
            index["shapes_digest"] = digest(*arrays)
        return index

    def _fail(self, image: int, entry: Any, problem: str) -> None:
        named = f" (id {entry['id']!r:.40})" if "id" in entry else ""
        self._faults.setdefault(image, f"{self.place}{named} {problem}")
        self._note(MALFORMED)

    def _entries(self, name: str) -> Iterator[Any]:
        self._list, self._number = name, 0
        for number, entry in enumerate(self._document.get(name) or ()):
            self._number = number
            yield entry

    def _note(self, what: str, detail: str = "") -> None:
        count, first = self._oddities.get(what, (0, self.place + printable(detail)))
        self._oddities[what] = count + 1, first

    def _by_id(self, name: str, title_of: Callable[[Any], object]) -> dict[_Key, Any]:
        """An entry that only repeats an earlier one does no harm."""
        found: dict[_Key, Any] = {}
        for entry in self._entries(name):
            if (key := _key(entry["id"])) in found and title_of(found[key]) != title_of(entry):
                both = f"{title_of(found[key])!r:.80} and {title_of(entry)!r:.80}"
                self._note(SAME_ID, f" ({both} are both {key!r:.40})")
            found[key] = entry
        return found

    def _annotation(
        self, entry: Any, images: dict[_Key, int], labels: dict[_Key, int]
    ) -> tuple[float, ...]:
        """A category that is not listed is added to the labels."""
        if (image := images.get(_key(entry["image_id"]))) is None:
            self._note(NO_IMAGE)
            return ()
        if not entry.get("bbox"):
            # Tools write an empty list for a tag of the whole image, which has no box to lose.
            if entry.get("bbox") != [] or any(entry.get("keypoints") or ()):
                self._note(NO_BOX)
            return ()
        try:
            category, crowd = _key(entry["category_id"]), int(entry.get("iscrowd") or 0)
            x, y, width, height = box = [float(number) for number in entry["bbox"]]
            if not all(map(math.isfinite, box)):
                raise ValueError
        except (KeyError, TypeError, ValueError, OverflowError):
            shown = {key: entry.get(key) for key in ("category_id", "bbox", "iscrowd")}
            self._fail(
                image, entry, f"needs a category_id, and a bbox of four numbers: {shown!r:.200}"
            )
            return ()
        if category not in labels:
            self._note(UNLISTED, f" (of the category {category!r:.40})")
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
