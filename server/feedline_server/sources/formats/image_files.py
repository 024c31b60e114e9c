"""What the sources of images share: their labels or boxes, and one file for each image."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from feedline.fields import Array, Ragged, offsets_of
from feedline.wire import limits
from feedline.wire.urls import EVERYWHERE, URL_STARTS, is_url
from feedline_server.digest import digest
from feedline_server.ordering.records import IdMap
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    Placement,
    Reader,
    ReadOptions,
    Samples,
    SourceInfo,
    run_lengths,
    runs,
    typed_labels,
)
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.bulk import Paths, Reads
from feedline_server.storage.filesystem import MISSING, Version
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage
from feedline_server.types.base import Encoding, Schema, field_of, file_field, schema_of
from feedline_server.types.boxes import Boxes, PerBox
from feedline_server.types.image import Image

_LABELS = ("label", "boxes", "classes", "iscrowd")
FORBIDDEN = "the worker has no permission to read it"


def label_index(values: Array, counts: Array, scalar: bool) -> Index:
    """`values` holds `counts[i]` labels for sample i."""
    values = typed_labels(values)
    if (counts != counts[0]).any():
        return {"offsets": offsets_of(counts), "label": values}
    return {"label": values if scalar else values.reshape(len(counts), -1)}


def parse_detection(label: Sequence[float] | Array) -> Array:
    """The rows of class, x0, y0, x1 and y1 in one of MXNet's detection labels."""
    numbers = np.asarray(label, np.float32)
    head, width = numbers[:2].tolist() if len(numbers) >= 2 else (0.0, 0.0)
    sound = head.is_integer() and width.is_integer() and 2 <= head <= len(numbers) and width >= 5
    if not sound or (len(numbers) - head) % width:
        raise ValueError(
            "a detection label must begin with the length of its header (2 or more) and of each "
            "box (5 or more), and whole boxes must follow the header"
        )
    rows = numbers[int(head) :].reshape(-1, int(width))[:, :5]
    rows = rows[~(rows[:, 0] < 0)]  # A negative class only pads.
    if not np.isfinite(rows).all() or (rows[:, 0] % 1).any():
        raise ValueError("a box's class must be a whole number, and its corners finite")
    if np.abs(rows[:, 1:]).max(initial=0) > 2:
        raise ValueError("a box's corners must be shares of the image's sides, from 0 to 1")
    return rows


def detection_index(parsed: Sequence[Array]) -> Index:
    rows = np.concatenate(parsed)
    return {
        "offsets": offsets_of(np.array([len(each) for each in parsed])),
        "boxes": rows[:, 1:].copy(),
        "classes": rows[:, 0].astype(np.int64),
        "relative_boxes": True,
    }


class LabelledImages(Reader):
    """Gives the fields of an index that the functions above, or the COCO reader, made."""

    _index: Index

    def lengths(self, name: str, records: Array) -> Array:
        return run_lengths(self._index["offsets"], records)

    def _labelled_schema(self) -> Schema:
        index, fields = self._index, [file_field("image", Image())]
        for name in filter(index.__contains__, _LABELS):
            dtype, shape = index[name].dtype, index[name].shape[1:]
            if name == "label":
                fields.append(field_of(name, dtype, (-1,) if "offsets" in index else shape))
            elif name == "boxes":
                encoding = Encoding.SHARES if index.get("relative_boxes") else Encoding.ANNOTATED
                fields.append(field_of(name, dtype, (-1, 4), Boxes(), encoding=encoding))
            else:
                fields.append(field_of(name, dtype, (-1,), PerBox(follows="boxes")))
        return schema_of(fields)

    def _labelled(self, records: Array, images: Blobs) -> Samples:
        index, samples = self._index, Samples({"image": images})
        if "offsets" in index:
            for name in filter(index.__contains__, _LABELS):
                samples.columns[name] = self._of_boxes(name, records)
        elif "label" in index:
            samples.columns["label"] = index["label"][records]
        return samples

    def _of_boxes(self, name: str, records: Array) -> Ragged:
        """An array of the index that has a run of entries for each sample."""
        chosen, lengths = runs(self._index["offsets"], records)
        values = self._index[name][chosen]
        shapes = np.column_stack([lengths, np.tile(values.shape[1:], (len(records), 1))])
        return Ragged(values.ravel(), shapes.astype(np.int64))

    def _label_arrays(self) -> list[Array]:
        names = ("label", "offsets", "boxes", "classes", "iscrowd")
        return [self._index[name] for name in names if name in self._index]


def table_of(paths: Sequence[str], versions: Sequence[Version]) -> Index:
    _, names, offsets = Paths.of(paths)
    return {"paths": names, "path_offsets": offsets, "versions": np.array(versions, np.int64)}


class Files:
    def __init__(self, storage: Storage, root: str, table: Index, is_remote: bool = False) -> None:
        """`is_remote` says that the paths are URLs, whatever the root is."""
        self._storage = storage
        self._place = URL_STARTS[0] if is_remote else root
        self.is_remote = is_url(self._place)
        self._paths = Paths(os.path.join(root, ""), table["paths"], table["path_offsets"])
        self._versions = table["versions"]
        self.count = len(self._versions)
        # What a copy has too, and what it does not.
        self.contents: tuple[Array, ...] = *self._paths[1:], self._versions[:, 0]
        self.times = self._versions[:, 1]

    def path(self, number: int) -> str:
        return self._paths.path(number)

    def has_path(self, numbers: Array | int) -> Array:
        offsets = self._paths.offsets
        return np.asarray(offsets[numbers + 1] > offsets[numbers])

    def sizes(self, records: Array) -> Array:
        """0 for those that `read` will fail."""
        sizes = self._versions[records, 0]
        return np.where(sizes > limits.SAMPLE_BYTES, 0, sizes.clip(0))

    def read(
        self, records: Array, is_hashed: bool = False, first_bytes: int | None = None
    ) -> tuple[Blobs, dict[int, str]]:
        """Each file's bytes, and the failures by row."""
        versions = self._versions[records]
        failures: dict[int, str] = {}

        def read(row: int) -> bytes:
            version = Version._make(versions[row].tolist())
            if version == MISSING:
                failures[row] = "there is no such file"
            elif version.size > limits.SAMPLE_BYTES:
                failures[row] = f"it is over the limit of {limits.SAMPLE_BYTES} bytes"
            else:
                try:
                    path = self.path(records[row])
                    return self._storage.read(path, version, [spans[row].tolist()])[0]
                except PermissionError:
                    failures[row] = FORBIDDEN
            return b""

        # No file has a negative size, so `read` gets those that are too large or missing.
        sizes = np.where(versions[:, 0] > limits.SAMPLE_BYTES, -1, versions[:, 0])
        wanted = np.column_stack([sizes, versions[:, 1]])
        spans = np.column_stack([np.zeros_like(sizes), sizes.clip(0, first_bytes)])
        rest = partial(self._storage.each, self._place, read)
        reads = Reads(self._paths, records, wanted, spans, is_hashed)
        return self._storage.read_batch(self._place, reads, rest), failures


class ImageFiles(LabelledImages):
    def __init__(self, files: Files, index: Index, classes: Sequence[str] = ()) -> None:
        self._files, self._index = files, index
        self.info = SourceInfo(
            IdMap(files.count),
            self._labelled_schema(),
            digest(*files.contents, *self._label_arrays()),
            digest(files.times),
            classes=classes,
            placement=Placement(is_remote=files.is_remote),
        )

    def name(self, record: int) -> str:
        return self._files.path(record)

    def read_sizes(self, records: Array) -> Array:
        return self._files.sizes(records)

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        if not options.wants("image"):
            return self._labelled(records, Blobs.of([]))
        has_seeks = self.info.seeks is not None and not self.info.seeks.is_absent
        images, failures = self._files.read(records, has_seeks, options.first_bytes)
        samples = self._labelled(records, images)
        samples.failures = failures
        return samples


def locate(storage: Storage, root: str, listed: Sequence[str]) -> tuple[Files, list[int]]:
    """The files that a list names, and the numbers of those that do not exist."""
    paths, versions = located(storage, root, listed)
    missing = [number for number, version in enumerate(versions) if version == MISSING]
    return Files(storage, root, table_of(paths, versions)), missing


def located(storage: Storage, root: str, listed: Sequence[str]) -> tuple[list[str], list[Version]]:
    """Each path as it is to be opened, and its file's version."""

    def versions_of(paths: Sequence[str]) -> list[Version]:
        prefix, found = os.path.join(root, ""), dict[str, Version]()
        whole = [p if not p or p.startswith(EVERYWHERE) else prefix + p for p in paths]
        for start in EVERYWHERE:
            own = [path for path in whole if path.startswith(start) and "\0" not in path]
            found.update(zip(own, storage.at(start).versions(own) if own else (), strict=True))
        return [found.get(path, MISSING) for path in whole]

    paths, versions = list(listed), versions_of(listed)
    # A list that was made on Windows.
    retried = [n for n, path in enumerate(listed) if versions[n] == MISSING and "\\" in path]
    for number in retried:
        paths[number] = paths[number].replace("\\", "/")
    for number, version in zip(retried, versions_of([paths[n] for n in retried]), strict=True):
        versions[number] = version
    return paths, versions
