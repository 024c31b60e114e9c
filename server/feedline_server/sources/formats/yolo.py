"""YOLO's data sets: a YAML file, the images of each split, and a label file for each image."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import yaml  # type: ignore[import-untyped]

from feedline.errors import AccessError, DataError, FeedlineError, SpecError, printable
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.urls import EVERYWHERE, is_url, split_query
from feedline_server.codecs import outlines
from feedline_server.codecs.images import inspect
from feedline_server.digest import digest
from feedline_server.sources.base import DEFAULT_OPTIONS, OpenContext, ReadOptions, Samples, opens
from feedline_server.sources.formats import strays
from feedline_server.sources.formats.folders import IMAGE_SUFFIXES, images_under
from feedline_server.sources.formats.image_files import Files, ImageFiles, located, table_of
from feedline_server.sources.formats.yolo_labels import Labels
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.filesystem import MISSING, Version
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import TRANSIENT, Job, pieces_of
from feedline_server.storage.seeks import SeekIndex
from feedline_server.storage.storage import Storage
from feedline_server.storage.text import lines
from feedline_server.system.refusing import refuse
from feedline_server.types.base import Field, field_of, file_field, schema_of
from feedline_server.types.keypoints import Keypoints
from feedline_server.types.masks import InstanceMasks

_MOST_YAML_BYTES, _MOST_CLASSES, _MOST_JOINTS = 4 << 20, 1 << 20, 10_000
_VALIDATION = ("val", "valid", "validation")
_NULLS: tuple[object, ...] = (None, "", "null", "Null", "NULL", "~", [])
# The last folder of that name in a path.
_IMAGES = re.compile(r"(.*/)(images|Images)(?=/)", re.DOTALL)
_LABELS_AT_ONCE = 1024
# Reading a small file takes as long as indexing this many bytes.
_BYTES_PER_FILE = 4096
_Found = list[tuple[str, Version]]


class DataSet:
    """What the YAML file says. Nothing in it is run, such as a `download` script."""

    def __init__(self, path: str, storage: Storage) -> None:
        self.path, self._storage = path, storage
        if not is_url(path) and storage.is_folder(path):
            raise SpecError(
                f"{path} is a folder; give Yolo its YAML file, such as {path}/data.yaml"
            )
        with storage.stream(path) as file:
            text = file.read(_MOST_YAML_BYTES + 1)
        try:
            if len(text) > _MOST_YAML_BYTES:
                raise ValueError(f"it is over {_MOST_YAML_BYTES} bytes")
            # This loader leaves all as text, so that classes may be called `no` and `007`.
            document = yaml.load(text, yaml.BaseLoader)
            if not isinstance(document, dict):
                raise ValueError("it must have keys, such as train, val and names")
            self._keys = {key: value for key, value in document.items() if value not in _NULLS}
            self.names = self._names()
            self.joints, self.width = self._keypoint_shape()
            self.flip_pairs = self._flip_pairs()
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            problem = " ".join(str(error).split())
            raise DataError(f"{path} is not a YOLO data set's file: {problem}") from None

    def _names(self) -> dict[int, str]:
        stated = _whole_numbers("nc", [self._keys["nc"]])[0] if "nc" in self._keys else None
        names = self._keys.get("names") or list(map(str, range(min(stated or 0, _MOST_CLASSES))))
        if isinstance(names, dict):
            numbers, names = _whole_numbers("the keys of names", list(names)), list(names.values())
        else:
            numbers = list(range(len(names)))
        if not (names and isinstance(names, list) and all(isinstance(n, str) for n in names)):
            raise ValueError("it needs names, as a list of the classes or a dict by their numbers")
        if stated not in (None, len(names), max(numbers) + 1):
            raise ValueError(f"its nc is {stated}, and it has {len(names)} names; make them agree")
        if max(numbers) >= _MOST_CLASSES:
            raise ValueError(f"its classes must be numbered below {_MOST_CLASSES}")
        return dict(zip(numbers, map(printable, names), strict=True))

    def _keypoint_shape(self) -> tuple[int, int]:
        if "kpt_shape" not in self._keys:
            return 0, 0
        shape = _whole_numbers("kpt_shape", self._keys["kpt_shape"])
        if shape[1:] not in ([2], [3]) or not 0 < shape[0] <= _MOST_JOINTS:
            raise ValueError(f"kpt_shape must be [keypoints, 2 or 3], with up to {_MOST_JOINTS}")
        return shape[0], shape[1]

    def _flip_pairs(self) -> tuple[tuple[int, int], ...] | None:
        if self.joints < 2 or "flip_idx" not in self._keys:
            return () if self.joints < 2 else None
        others = _whole_numbers("flip_idx", self._keys["flip_idx"])
        joints = list(range(self.joints))
        if sorted(others) != joints or [others[each] for each in others] != joints:
            raise ValueError(
                f"flip_idx must give each of the {self.joints} keypoints its mirror image, in pairs"
            )
        return tuple((one, other) for one, other in enumerate(others) if one < other)

    def images(self, split: str) -> _Found:
        keys = [split, *(_VALIDATION if split in _VALIDATION else ())]
        entries = next((self._keys[key] for key in keys if key in self._keys), None)
        entries = [entries] if isinstance(entries, str) else entries
        if not isinstance(entries, list) or not all(isinstance(each, str) for each in entries):
            known = [key for key in ("train", *_VALIDATION, "test") if key in self._keys]
            raise SpecError(
                f"{self.path} names no folder or list of images for the split {split!r}; "
                + (f"pass one of {known} as split=" if known else "add that key")
            )
        return [each for entry in entries for each in self._images_of(entry)]

    def _images_of(self, entry: str) -> _Found:
        places = list(dict.fromkeys(self._places(entry)))
        root, place = next((each for each in places if self._exists(each[1])), ("", ""))
        if not place:
            tried = ", ".join(dict.fromkeys(place for _, place in places))
            raise DataError(
                f"{self.path} names {entry!r}, which the worker finds at none of {tried}; mend "
                "that entry or the file's `path`, and see that the data roots allow it"
            )
        is_folder = self._storage.is_folder(place)
        if not (found := self._in_folder(place) if is_folder else self._in_list(place, root)):
            raise DataError(f"{place} has no images; they must end in {' '.join(IMAGE_SUFFIXES)}")
        return found

    def _places(self, entry: str) -> Iterator[tuple[str, str]]:
        """Where an entry may be, the likeliest first, each after the folder that it starts from.

        A relative `path` is from a folder that only Ultralytics' settings know. That is usually
        beside the file, or above it. A `path` may also be that of another machine.
        """
        folder, entry = posixpath.dirname(split_query(self.path)[0]), entry.replace("\\", "/")
        roots = [folder]
        if isinstance(stated := self._keys.get("path"), str):
            starts = (".", "..", "datasets", "../datasets")
            roots[:0] = [_joined(_joined(folder, start), stated) for start in starts]
        # Roboflow writes ../train/images for a folder beside the file, or begins with that folder.
        bare = entry.removeprefix("../").removeprefix(f"{posixpath.basename(folder)}/")
        entries = [bare, entry] if "roboflow" in self._keys else [entry, bare]
        return ((root, _joined(root, each)) for root in roots for each in entries)

    def _exists(self, path: str) -> bool:
        with contextlib.suppress(AccessError):  # A guess may lie outside the data roots.
            return self._storage.at(path).exists(path)
        return False

    def _in_folder(self, folder: str) -> _Found:
        others: list[str] = []
        with self._storage.activity.stage(f"listing {folder}", unit="files"):
            found = sorted(images_under(folder, "", self._storage, IMAGE_SUFFIXES, others))
        if lost := strays.lost_data(others, (path for path, _ in found)):
            problem = (
                f"{folder}: {len(lost)} files, such as {lost[0]}, look like data but would be left "
                f"out, as images must end in one of {' '.join(IMAGE_SUFFIXES)}. Convert them"
            )
            refuse(DataError(problem))
        return [(posixpath.join(folder, path), version) for path, version in found]

    def _in_list(self, path: str, root: str) -> _Found:
        listed = [line for _, line in lines(self._storage, path)]
        folder = posixpath.dirname(split_query(path)[0])
        # CVAT begins each line with data/, which its export does not have.
        for start, prefix in dict.fromkeys([(folder, ""), (root, ""), (folder, "data/")]):
            paths = [_joined(start, line.removeprefix(prefix)) for line in listed]
            found = list(zip(*located(self._storage, "", paths), strict=True))
            if not found or any(version != MISSING for _, version in found):
                return found
        raise DataError(
            f"{path}: none of its images exists, such as {_joined(folder, listed[0])}; its paths "
            "must be absolute, or start from its own folder"
        )


def _whole_numbers(name: str, values: Any) -> list[int]:
    if not (isinstance(values, list) and all(isinstance(n, str) and n.isdecimal() for n in values)):
        raise ValueError(f"{name} must be whole numbers from 0")
    return list(map(int, values))


def _joined(folder: str, path: str) -> str:
    """A store knows no `.` or `..`. On a disk, `..` after a link must stay."""
    path = os.path.expanduser(path.replace("\\", "/"))
    if is_url(path):
        return path
    whole = posixpath.join(folder, path)
    if is_url(whole):
        scheme, mark, rest = whole.partition("://")
        return scheme + mark + posixpath.normpath(rest)
    return "/" + "/".join(part for part in whole.split("/") if part not in ("", "."))


def _labels_of(images: list[str], storage: Storage) -> _Found:
    """Each image's label file: under `labels` in place of `images`, or else beside the image."""

    def in_labels(found: re.Match[str]) -> str:
        return found[1] + ("labels" if found[2].islower() else "Labels")

    stems = [strays.stem_of(split_query(path)[0]) for path in images]
    usual = [_IMAGES.sub(in_labels, stem, count=1) for stem in stems]
    found: _Found = [(stem + ".txt", MISSING) for stem in usual]
    folders, labelled = list(map(posixpath.dirname, stems)), set[str]()
    for own in usual, stems:
        # A folder that has labels in the usual place may have other notes beside its images.
        numbers = [n for n, folder in enumerate(folders) if folder not in labelled]
        for ending in ".txt", ".TXT":
            numbers = [n for n in numbers if found[n][1] == MISSING]
            paths, versions = located(storage, "", [own[n] + ending for n in numbers])
            for number, path, version in zip(numbers, paths, versions, strict=True):
                if version != MISSING:
                    found[number] = path, version
                    labelled.add(folders[number])
    return found


def _check_none_is_misnamed(images: _Found, labels: _Found, storage: Storage) -> None:
    """Or an image would be trained on as background, though its labels are there."""
    likely: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for (image, _), (label, version) in zip(images, labels, strict=True):
        if version == MISSING:
            folder, name = posixpath.split(label)
            slips = name, f"{name}.txt", f"{posixpath.basename(image)}.txt"
            likely[folder] |= {each.lower(): name for each in slips}
    used = {path for path, version in labels if version != MISSING}
    for folder, names in likely.items():
        found: list[str] = []
        with contextlib.suppress(FeedlineError, OSError):  # It may be absent, or have no listing.
            found = [path for path, _ in images_under(folder, "", storage, (".txt",), [])]
        slipped = (n for n in sorted(found) if n.lower() in names and f"{folder}/{n}" not in used)
        if name := next(slipped, ""):
            remedy = f"rename it, and any like it, to {names[name.lower()]}"
            refuse(DataError(f"{folder}/{name} is not the name of its image's labels; {remedy}"))


def _files_of(found: _Found, storage: Storage) -> Files:
    """They are named from their common folder on, so that a copy elsewhere is the same data."""
    paths, versions = zip(*found, strict=True)
    root, slash, _ = os.path.commonprefix(paths).rpartition("/")  # noqa: RUF071
    if not (root + slash).startswith(EVERYWHERE):
        raise DataError(f"{min(paths)} and {max(paths)} must be on one disk or store")
    return Files(storage, root + slash, table_of([p[len(root) + 1 :] for p in paths], versions))


def _parse(data_set: DataSet, files: Files, is_absent: Array, storage: Storage) -> Index:
    labels = Labels(data_set.names.keys(), data_set.joints, data_set.width)
    is_transient = False
    for first in range(0, files.count, _LABELS_AT_ONCE):
        numbers = np.arange(first, min(first + _LABELS_AT_ONCE, files.count))
        texts, failures = files.read(numbers)
        for row, number in enumerate(numbers.tolist()):
            if row in failures and not is_absent[number]:
                labels.add_fault(f": {failures[row]}")
                is_transient = True  # A file's permissions may be mended with no change to it.
            else:
                labels.add(texts[row])
        storage.activity.advance(
            int(files.sizes(numbers).sum()) + _BYTES_PER_FILE * len(numbers), "bytes"
        )
    return labels.index() | {TRANSIENT: True} if is_transient else labels.index()


@opens(pb.Yolo)
class YoloReader(ImageFiles):
    def __init__(self, source: pb.Yolo, opening: OpenContext) -> None:
        storage = opening.storage
        data_set = DataSet(source.yaml, storage)
        images = data_set.images(source.split)
        found = _labels_of([path for path, _ in images], storage)
        self._labels = labels = _files_of(found, storage)
        is_absent = np.array([version == MISSING for _, version in found])
        _check_none_is_misnamed(images, found, storage)
        if is_absent.all() and source.split in ("train", *_VALIDATION):
            problem = (
                f"{source.yaml}: no image of the split {source.split!r} has a label file, such as "
                f"{labels.path(0)}. Put the labels there, or an empty file if none has objects"
            )
            refuse(DataError(problem))
        state = digest(os.fsencode(labels.path(0)), *labels.contents, labels.times)
        key = [state, sorted(data_set.names), data_set.joints, data_set.width]
        size = int(labels.sizes(np.arange(labels.count)).sum()) + _BYTES_PER_FILE * labels.count
        job = Job(key, partial(_parse, data_set, labels, is_absent, storage), size)
        index = pieces_of(storage, "yolo", [job], f"reading the labels of {source.yaml}")[0].whole()
        names = [data_set.names.get(n, f"<{n}>") for n in range(max(data_set.names) + 1)]
        super().__init__(_files_of(images, storage), index, names)
        self._faults: dict[int, str] = dict(index["faults"])
        has_masks = source.masks if source.HasField("masks") else bool(len(index["corners"]))
        shapes = (index[name] for name in ("corners", "corner_offsets", "keypoints"))
        more = json.dumps([data_set.flip_pairs, sorted(self._faults)]).encode()
        fingerprint = digest(self.info.fingerprint.encode(), more, *shapes)
        stamp = digest(self.info.stamp.encode(), labels.times)
        self.info = replace(
            self.info,
            schema=self.info.schema | schema_of(_more_fields(data_set, has_masks)),
            fingerprint=fingerprint,
            stamp=stamp,
            classes_by_field={"classes": names},
            warnings=list(self._warnings(source.yaml, images)),
            # Each split has its own, though they share the one path.
            seeks=SeekIndex(f"{source.yaml}#{source.split}", fingerprint, stamp, len(images)),
        )

    def _warnings(self, path: str, images: _Found) -> Iterable[str]:
        if missing := [image for image, version in images if version == MISSING]:
            yield f"{path}: {len(missing)} images do not exist, such as {missing[0]}"
        if self._faults:
            yield (
                f"{path}: {len(self._faults)} images are bad samples for their labels, such as "
                f"{self._fault_of(min(self._faults))}"
            )

    def _fault_of(self, record: int) -> str:
        return self._labels.path(record) + self._faults[record]

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        # These are in pixels, so they need the image's size.
        shaped = [n for n in ("masks", "keypoints") if n in self.info.schema and options.wants(n)]
        samples = super().read(records, options._replace(only=None) if shaped else options)
        for row, record in enumerate(records.tolist() if self._faults else ()):
            if record in self._faults:
                samples.failures.setdefault(row, f"in {self._fault_of(record)}")
        if not shaped:
            return samples
        sizes = inspect(samples.columns["image"], samples.failures, options.exif)[0].upright_sizes
        if "masks" in shaped:
            pairs = zip(records.tolist(), sizes, strict=True)
            samples.columns["masks"] = Blobs.of([self._outlines(*pair) for pair in pairs])
        if "keypoints" in shaped:
            samples.columns["keypoints"] = points = self._of_boxes("keypoints", records)
            each_size = sizes.repeat(points.shapes[:, :2].prod(axis=1), axis=0)
            points.values.reshape(-1, 3)[:, :2] *= each_size
        return samples

    def _outlines(self, record: int, size: Array) -> bytes:
        """An object that has only a box has that for its polygon."""
        index, objects = self._index, []
        for number in range(*index["offsets"][record : record + 2]):
            corners = index["corners"][slice(*index["corner_offsets"][number : number + 2])]
            if not len(corners):
                corners = index["boxes"][number, [0, 1, 2, 1, 2, 3, 0, 3]]
            objects.append([outlines.polygon_of((corners.reshape(-1, 2) * size).ravel())])
        return outlines.packed(objects)


def _more_fields(data_set: DataSet, has_masks: bool) -> Iterator[Field]:
    """They count as declared, so that they keep their types through a Map."""
    if has_masks:
        yield file_field("masks", InstanceMasks(follows="boxes"), is_declared=True)
    if data_set.joints:
        keypoints = Keypoints(data_set.flip_pairs, follows="boxes")
        shape = (-1, data_set.joints, 3)
        yield field_of("keypoints", np.float32, shape, keypoints, is_declared=True)
