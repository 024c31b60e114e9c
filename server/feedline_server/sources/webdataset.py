"""WebDataset's tars: a sample is a run of adjacent members whose names share a key."""

from __future__ import annotations

import os
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from itertools import starmap
from typing import BinaryIO

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.schema import (
    FILE,
    Field,
    field_of,
    file_field,
    probe_ids,
    schema_of,
)
from feedline_server.sources.base import ONE_OFF, Opening, Reading, Samples, opens
from feedline_server.sources.image_folder import IMAGE_SUFFIXES
from feedline_server.sources.many_files import ManyFiles, RowsByFile
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.bulk import Paths, Reads
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage

# The webdataset library's rules: the key ends at the last component's first dot.
_NAME = re.compile(r"((?:.*/|)[^.]+)[.]([^/]*)")
_METADATA = re.compile(r"__[^/]*__($|/)")
_COMPRESSED = {
    b"\x1f\x8b": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zX": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
}
_IMAGE = ";".join(suffix[1:] for suffix in IMAGE_SUFFIXES)


@opens(pb.WebDataset)
class WebDatasetReader(ManyFiles):
    def __init__(self, source: pb.WebDataset, opening: Opening) -> None:
        storage = opening.storage
        super().__init__(source.pattern, storage, "tar", partial(_build, storage))
        first = next(index for index in self._indexes if index["count"])
        present = [e for e in first["extensions"] if first[f"spans {e}"][0, 1] >= 0]
        self._fields = {each.name: each.extensions for each in source.fields} or _default_fields(
            present
        )
        # For each field and tar, each sample's offset and size, or its number if it is a class.
        self._found = {
            name: RowsByFile(
                [self._find(file, name, extensions) for file in range(len(self._paths))]
            )
            for name, extensions in self._fields.items()
        }
        self.schema = schema_of(starmap(_field, self._fields.items()))
        self._tars = Paths.of(self._paths), np.array(self._versions, np.int64)
        self._warn_of_oversize(
            lambda index: sum(index[f"spans {e}"][:, 1].clip(0) for e in index["extensions"])
        )

    def name(self, sample_id: int) -> str:
        return self._name(*self._places(np.array([sample_id]))[0])

    def bytes_in_hand(self, ids: Array) -> Array:
        found = [by_file.take(*self._files_and_rows(ids)) for by_file in self._found.values()]
        return sum((each[:, 1] for each in found if each.ndim > 1), np.zeros(len(ids), np.int64))

    def read(self, ids: Array, reading: Reading = ONE_OFF) -> Samples:
        return Samples({name: self._column(name, ids, reading) for name in self._found})

    def read_field(self, name: str, ids: Array, reading: Reading) -> Samples:
        return Samples({name: self._column(name, ids, reading)})

    def examples(self) -> list[dict[str, Array]]:
        """Only its header tells whether an array beside an image is spatial. So it reads a few."""
        has_arrays = any(each.lower().endswith("npy") for each in self._fields.values())
        if not has_arrays or "image" not in self.schema:
            return []
        return [
            {
                name: np.frombuffer(row, np.uint8) if isinstance(row, bytes) else np.asarray(row)
                for name in self._found
                for row in self._column(name, np.array([sample_id]), ONE_OFF)
            }
            for sample_id in probe_ids(self.size)
        ]

    def lengths(self, name: str, ids: Array) -> Array:
        return self._found[name].take(*self._files_and_rows(ids))[:, 1]

    def _column(self, name: str, ids: Array, reading: Reading) -> Array | Blobs:
        files, rows = self._files_and_rows(ids)
        if (spans := self._found[name].take(files, rows)).ndim == 1:
            return spans
        storage, (paths, versions) = self._storage, self._tars

        def fetch(row: int) -> bytes:
            path, version = self._paths[files[row]], self._versions[files[row]]
            return storage.read(path, version, [spans[row].tolist()], reading.ahead)[0]

        rest = partial(storage.each, self._paths[0], fetch)
        return storage.read_batch(self._paths[0], Reads(paths, files, versions[files], spans), rest)

    def _name(self, file: int, row: int) -> str:
        index = self._indexes[file]
        key = index["keys"][index["key_offsets"][row] : index["key_offsets"][row + 1]]
        return f"{self._paths[file]}, key {key.tobytes().decode(errors='replace')}"

    def _find(self, file: int, name: str, extensions: str) -> Array:
        index = self._indexes[file]
        spans = np.full((index["count"], 2), -1)
        for extension in extensions.lower().split(";"):
            if (more := index.get(f"spans {extension}")) is not None:
                # One tar mostly has one kind, whose spans then stay in the shared index.
                absent = spans[:, 1:] < 0
                spans = more if absent.all() else np.where(absent, more, spans)
        if len(lacking := np.flatnonzero(spans[:, 1] < 0)):
            raise DataError(
                f"{self._name(file, lacking[0])} has no .{extensions.split(';')[0]} for the field "
                f"{name!r}; mend the tar, or choose what all samples have with fields="
            )
        classes: Array = index["classes"]
        return classes if extensions == "cls" else spans


def _field(name: str, extensions: str) -> Field:
    if extensions == "cls":
        return field_of(name, np.int64)
    if name == "image":
        return file_field(name, "image")
    is_media = any(f".{each}".endswith(IMAGE_SUFFIXES) for each in extensions.lower().split(";"))
    return field_of(name, np.uint8, (-1,), looks_like=FILE * is_media)


def _default_fields(extensions: list[str]) -> dict[str, str]:
    images = [each for each in extensions if f".{each}" in IMAGE_SUFFIXES]
    fields = {"image": _IMAGE} if len(images) == 1 else {"image": images[0]} if images else {}
    fields |= {"label": "cls"} if "cls" in extensions else {}
    return fields | {e: e for e in extensions if e not in (*images[:1], "cls")}


def _build(storage: Storage, path: str) -> Index:
    keys: list[bytes] = []
    spans: dict[str, dict[int, tuple[int, int]]] = {}
    classes: dict[int, int] = {}
    sampled = []
    with storage.stream(path) as file:
        for member in _members(file, path):
            hidden = os.path.basename(member.name).startswith(".")  # Such as macOS adds.
            if (
                hidden
                or _METADATA.match(member.name)
                or not (parts := _NAME.fullmatch(member.name))
            ):
                continue
            key, extension = parts[1].encode(errors="surrogateescape"), parts[2].lower()
            if keys[-1:] != [key]:
                keys.append(key)
            row, span = len(keys) - 1, (member.offset_data, member.size)
            if spans.setdefault(extension, {}).setdefault(row, span) != span or member.issparse():
                raise DataError(
                    f"{path} has {member.name} twice, or as a sparse file; pack it again"
                )
            if extension == "cls" or row < 8:
                file.seek(member.offset_data)
                sampled.append(start := file.read(min(member.size, 4096)))
                if extension == "cls" and not re.fullmatch(rb"\s*-?\d{1,18}\s*", start):
                    raise DataError(f"{path}: {member.name} does not hold a class's number")
                classes[row] = int(start) if extension == "cls" else classes.get(row, 0)
    rows = range(len(keys))
    index = {
        "keys": np.frombuffer(b"".join(keys), np.uint8),
        "key_offsets": offsets_of(np.array([len(key) for key in keys], np.int64)),
        "classes": np.array([classes.get(row, 0) for row in rows], np.int64),
        **{
            f"spans {e}": np.array([at.get(row, (-1, -1)) for row in rows])
            for e, at in spans.items()
        },
    }
    fingerprint = digest(*index.values(), *sampled)
    return {**index, "extensions": list(spans), "count": len(keys), "fingerprint": fingerprint}


def _members(file: BinaryIO, path: str) -> Iterator[tarfile.TarInfo]:
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            yield from (member for member in tar if member.isreg())
            # The library takes a damaged or missing header for the end, and would lose the rest.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it is cut off or damaged at byte {tar.offset}")
    except tarfile.TarError as error:
        if tool := next(
            (tool for magic, tool in _COMPRESSED.items() if start.startswith(magic)), ""
        ):
            raise DataError(
                f"{path} is compressed, so it cannot be read at random; make a plain tar of it "
                f"with `{tool} --keep`"
            ) from None
        raise DataError(f"{path} is not a sound tar: {error}; copy or pack it again") from None
