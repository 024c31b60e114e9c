"""COCO's JSON for detection, instances and keypoints."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DataError, printable
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.codecs import outlines
from feedline_server.codecs.arrays import REVERSED
from feedline_server.codecs.images import ABSENT, FORM, ORIENTATION, WIDTH, inspect
from feedline_server.codecs.outlines import Part
from feedline_server.digest import digest
from feedline_server.kernels.cpu.masks import draw_outlines
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    ReadOptions,
    Samples,
    opens,
    run_lengths,
)
from feedline_server.sources.formats.image_files import ImageFiles, locate
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import indexed
from feedline_server.storage.storage import Storage
from feedline_server.storage.text import decompressed
from feedline_server.system.refusing import refuse
from feedline_server.types.base import Field, field_of, file_field, schema_of
from feedline_server.types.geometry import OriginalSize
from feedline_server.types.keypoints import Keypoints
from feedline_server.types.masks import InstanceMasks

# How a name says its side: as the word, as a letter that stands alone, or as a capital at an end.
_SIDE = re.compile(
    r"(?i:left|right|(?<![a-z])[lr](?![a-z]))|^[LR](?=[A-Z][a-z])|(?<=[a-zA-Z])[LR]$"
)
# As in "lhip". Many words begin so, so one such pair alone is taken for chance.
_FIRST_LETTER = re.compile(r"^[lr]")
_OPPOSITES = {"left": "right", "right": "left", "l": "r", "r": "l"}


# The key that marks an annotation whose box comes from its shapes.
def with_box(entry: dict[str, Any]) -> dict[str, Any]:
    """Gives an annotation that has no box, or one of four zeros, the box of its shapes."""
    if entry.get("bbox") not in (None, [], [0, 0, 0, 0]) or "image_id" not in entry:
        return entry
    try:
        points = _points_of(entry)
    except (TypeError, ValueError, OverflowError):
        entry["bbox"] = entry.get("bbox") or "none, and its shape is malformed"
        return entry
    if len(points) and (sides := np.ptp(points, axis=0)).all():
        entry["bbox"] = [*points.min(axis=0), *sides]
    return entry


def _points_of(entry: dict[str, Any]) -> Array:
    """The corners of its polygons or of its runs, or else its labelled keypoints."""
    if not (shape := entry.get("segmentation")):
        points = np.array(entry.get("keypoints") or (), np.float64).reshape(-1, 3)
        return points[points[:, 2] > 0, :2]
    ends, _, height = outlines.parts_of(shape)[0]
    if not height:
        polygons = shape if isinstance(shape[0], list) else [shape]
        return np.concatenate([each for each in polygons if len(each) >= 6]).reshape(-1, 2)
    runs = np.column_stack([ends[:-1:2], ends[1::2] - 1])
    x, y = np.divmod(runs[runs[:, 0] <= runs[:, 1]], height)
    y[x[:, 0] < x[:, 1]] = 0, height - 1  # A run that goes on into the next column.
    # From the near corner of each run's first pixel to the far corner of its last.
    corners: Array = np.stack([x, y], axis=2) + np.array([[0.0], [1.0]])
    return corners.reshape(-1, 2)


def without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    if "segmentation" in entry or "keypoints" in entry:
        with_box(entry).pop("segmentation", None)  # Most of the file, and of the memory.
    return entry


def with_parts(entry: dict[str, Any]) -> dict[str, Any]:
    """Turns a segmentation into its parts, or into its fault, as soon as it has been read.

    As lists of floats, the polygons would take eight times the memory.
    """
    with_box(entry)
    if "segmentation" in entry:
        try:
            entry["segmentation"] = outlines.parts_of(entry["segmentation"])
        except ValueError as error:
            entry["segmentation"] = str(error)
    return entry


def checked_parts(entry: dict[str, Any], size: tuple[int, int]) -> list[outlines.Part]:
    """`size` is its image's stated one, or zeros. It raises ValueError, with what is wrong."""
    if isinstance(parts := entry.get("segmentation", "it has none"), str):
        raise ValueError(f"has no sound segmentation: {parts}")
    _, width, height = parts[0]
    # The stated sides may be those before the image is turned upright.
    if width and all(size) and sorted(size) != sorted((width, height)):
        raise ValueError(
            f"has an RLE of {width} by {height}, for an image of {size[0]} by {size[1]}"
        )
    return list(parts)


def outline_index(objects: Sequence[Sequence[outlines.Part]], offsets: Array) -> Index:
    """Image i has the objects from `offsets[i]` to the next."""
    files = [outlines.packed(objects[a:b]) for a, b in itertools.pairwise(offsets.tolist())]
    return {
        "outlines": np.frombuffer(b"".join(files), np.uint8),
        "outline_offsets": offsets_of(np.array([len(each) for each in files])),
    }


def joint_names(category: dict[str, Any]) -> list[str]:
    return [str(name) for name in category.get("keypoints") or ()]


def checked_points(entry: dict[str, Any], joints: int) -> Array:
    """`joints` is how many its category names, or 0. An object may have no points at all."""
    try:
        points = np.array(entry.get("keypoints") or (), np.float32).reshape(-1, 3)
        if np.isfinite(points).all() and (len(points) in (0, joints) or not joints):
            return points
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"needs an x, a y and a visibility for each of {joints or 'its'} keypoints: "
        f"{entry['keypoints']!r:.100}"
    )


def keypoint_index(objects: Sequence[Array], names: Sequence[Sequence[str]]) -> Index:
    """An object with fewer joints than the most gets points that nobody has labelled."""
    joints = max(map(len, (*objects, *names)), default=0)
    table = np.zeros((len(objects), joints, 3), np.float32)
    for row, points in zip(table, objects, strict=True):
        row[: len(points)] = points
    pairs = {_flip_pairs(each) for each in names if each}
    return {
        "keypoints": table,
        "flip_pairs": None if len(pairs) > 1 else list(next(iter(pairs), ())),
        "joints": " / ".join(dict.fromkeys(" ".join(each).lower() for each in names if each)),
    }


def _flip_pairs(names: Sequence[str]) -> tuple[tuple[int, int], ...]:
    def pairs_by(side: re.Pattern[str]) -> tuple[tuple[int, int], ...]:
        mirrored = (side.sub(lambda found: _OPPOSITES[found[0].lower()], name) for name in names)
        others = enumerate(places.get(name.lower(), -1) for name in mirrored)
        return tuple((place, other) for place, other in others if place < other)

    places = {name.lower(): place for place, name in enumerate(names)}
    by_letter = pairs_by(_FIRST_LETTER)
    return pairs_by(_SIDE) or (by_letter if len(by_letter) > 1 else ())


_Key = int | str
# What a file's entries may have wrong. Its index has the count and the first of each, and the
# reader decides what follows, since that depends on arguments that the index does not.
MALFORMED, NO_IMAGE, NO_BOX, UNLISTED, SAME_ID = (
    *("malformed", "no image", "no box", "unlisted", "same id"),
)


def parse(source: pb.Coco, storage: Storage) -> Index:
    path, hook = source.annotations, with_parts if source.masks else without_outline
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
        joints = {key: joint_names(categories[key]) for key in ordered if self._source.keypoints}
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
            "faults": list(self._faults.items()),
            "oddities": self._oddities,
        }

    def _add_shapes(self, entry: Any, image: int, size: tuple[int, int], joints: int) -> None:
        parts, points = [], np.empty((0, 3), np.float32)
        try:
            parts = checked_parts(entry, size) if self._source.masks else []
            points = checked_points(entry, joints) if self._source.keypoints else points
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
            index |= outline_index([self._parts[number] for number in order], offsets)
        if self._source.keypoints:
            index |= keypoint_index([self._points[number] for number in order], names)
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


# Annotations of a photograph whose EXIF data states a turn. Some tools show the annotator the
# stored pixels, and some the upright picture.

# Boxes often reach a little past their image's edge.
_SLACK = 1.05


class Turn(NamedTuple):
    """From a picture of this size, as an EXIF orientation states it."""

    width: int
    height: int
    orientation: int

    @property
    def stored(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def upright(self) -> tuple[int, int]:
        return self.stored[::-1] if self.orientation > 4 else self.stored

    def undone(self) -> Turn:
        return Turn(*self.upright, {6: 8, 8: 6}.get(self.orientation, self.orientation))

    def drawn_on(self, stated: tuple[int, ...], boxes: Array, exif: bool) -> str:
        """ "stored" or "upright", or nothing if the stated size and the boxes do not tell."""
        reach = boxes[:, 2:].max(axis=0, initial=0)
        fits_stored, fits_upright = (
            bool((reach <= _SLACK * np.array(size)).all()) for size in (self.stored, self.upright)
        )
        # Only a tool that applies the turn states the upright size. Any may state the stored one.
        states_upright = stated == self.upright != self.stored
        if fits_stored and not fits_upright:
            return "" if states_upright and exif else "stored"
        if states_upright or (fits_upright and not fits_stored):
            return "upright"
        # With exif=False, the user has said that the stored pixels are the picture.
        return "" if exif else "stored"

    def move_boxes(self, boxes: Array) -> None:
        boxes[:] = np.sort(self._moved(boxes.reshape(-1, 2, 2)), axis=1).reshape(-1, 4)

    def move_points(self, points: Array, flip_pairs: Sequence[tuple[int, int]] | None) -> None:
        is_labelled = points.any(axis=2)
        points[is_labelled, :2] = self._moved(points[is_labelled, :2])
        for one, other in (flip_pairs or ()) if self.orientation in (2, 4, 5, 7) else ():
            points[:, [one, other]] = points[:, [other, one]]

    def moved_outlines(self, data: bytes) -> bytes:
        """As runs, since a turned polygon would not cover the very same pixels."""
        own, objects = outlines.unpacked(data), []
        sizes = own.parts[:, outlines.WIDTH : outlines.HEIGHT + 1]
        if (sizes.any(axis=1) & (sizes != self.stored).any(axis=1)).any():
            return data  # Its runs are of another picture, and are checked against that.
        mask = np.empty((1, self.height, self.width), np.uint8)
        for number in range(own.objects):
            draw_outlines(own, np.array([number]), np.array(self.stored), [], 0, mask)
            turned = np.flip(mask[0], tuple(np.flatnonzero(REVERSED[self.orientation])))
            columns = (turned if self.orientation > 4 else turned.T).ravel()
            ends = np.flatnonzero(np.diff(columns, prepend=np.uint8(0)))
            objects.append([outlines.Part(np.append(ends, len(columns)), *self.upright)])
        return outlines.packed(objects)

    def _moved(self, points: Array) -> Array:
        points = np.where(REVERSED[self.orientation][::-1], self.stored - points, points)
        return points[..., ::-1] if self.orientation > 4 else points


@opens(pb.Coco)
class CocoReader(ImageFiles):
    def __init__(self, source: pb.Coco, opening: OpenContext) -> None:
        storage, path = opening.storage, source.annotations
        wanted = [name for name in ("masks", "keypoints") if getattr(source, name)]
        index = indexed(storage, [path], "coco", wanted, lambda: parse(source, storage))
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
        self._faults = {n: f"in {path}, {fault}" for n, fault in index.get("faults", ())}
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
