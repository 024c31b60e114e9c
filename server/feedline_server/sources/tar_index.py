"""Indexes one tar: a sample is a run of adjacent members whose names share a key."""

from __future__ import annotations

import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array, offsets_of
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage

# The webdataset library's rules: the key ends at the last component's first dot.
_NAME = re.compile(r"((?:.*/|)[^.]+)[.]([^/]*)")
_METADATA = re.compile(r"__[^/]*__($|/)")
_LITTER = re.compile(r"(.*/|)(\._[^/]*|\.DS_Store)|__MACOSX/.*")
_CLASS = re.compile(rb"(?:\xef\xbb\xbf)?\s*(-?\d{1,18})(?:\.0*)?\s*")
_COMPRESSED = {
    b"\x1f\x8b": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zX": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
}
_MOST_LINKS = 16


def build(storage: Storage, path: str) -> Index:
    warnings: list[str] = []
    with storage.stream(path) as file:
        tars = list(_tars_in(file, path, warnings))
        samples, stored = _Samples(file, path), _Samples(file, path)
        has_links = any(each.islnk() or each.issym() for members in tars for each in members)
        for members in tars:
            samples.add(_with_links_followed(members))
            stored.add([(each.name, each) for each in members if has_links and each.isreg()])
    if samples.left_out:
        warnings.append(
            f"{path}: {len(samples.left_out)} members, such as {samples.left_out[0]}, are in no "
            "sample, as they are hidden, have no extension, or are neither files nor links to one"
        )
    # Checkpoints of version 0.1 have the fingerprint without the links.
    fingerprint = (stored if has_links else samples).fingerprint()
    correction = ""
    if any(tars[1:]):
        correction = f"it read only the first of the tars that are joined in {path}"
    elif has_links and len(stored.keys) != len(samples.keys):
        correction = f"it left out the links in {path}"
    return samples.arrays() | {
        "odd_classes": np.array(samples.odd_classes, np.int64),
        "extensions": list(samples.spans),
        "count": len(samples.keys),
        "scattered": samples.scattered(),
        "fingerprint": fingerprint,
        "correction": correction,
        "warnings": warnings,
    }


class _Samples:
    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path = file, path
        self.keys: list[bytes] = []
        # By extension and then by sample, a member's offset and size.
        self.spans: dict[str, dict[int, tuple[int, int]]] = {}
        self._classes: dict[int, int] = {}
        # The samples whose .cls is not a number, and the members that belong to no sample.
        self.odd_classes: list[int] = []
        self.left_out: list[str] = []
        self._sampled: list[bytes] = []

    def add(self, members: Sequence[tuple[str, tarfile.TarInfo]]) -> None:
        """Takes one tar's members, each with its name."""
        first = len(self.keys)
        for name, member in members:
            is_hidden = os.path.basename(name).startswith(".") or _METADATA.match(name)
            if is_hidden or not member.isreg() or not (parts := _NAME.fullmatch(name)):
                self.left_out += [] if member.isdir() or _LITTER.fullmatch(name) else [name]
                continue
            key, extension = parts[1].encode(errors="surrogateescape"), parts[2].lower()
            if len(self.keys) == first or self.keys[-1] != key:
                self.keys.append(key)
            row, span = len(self.keys) - 1, (member.offset_data, member.size)
            if (
                self.spans.setdefault(extension, {}).setdefault(row, span) != span
                or member.issparse()
            ):
                raise DataError(
                    f"{self._path} has {name} twice, or as a sparse file; pack it again"
                )
            if extension == "cls" or row < 8:
                self._file.seek(member.offset_data)
                self._sampled.append(start := self._file.read(min(member.size, 4096)))
            if extension == "cls":
                number = _CLASS.fullmatch(start)
                self._classes[row] = int(number[1]) if number else 0
                self.odd_classes += [] if number else [row]

    def arrays(self) -> dict[str, Array]:
        rows = range(len(self.keys))
        return {
            "keys": np.frombuffer(b"".join(self.keys), np.uint8),
            "key_offsets": offsets_of(np.array([len(key) for key in self.keys], np.int64)),
            "classes": np.array([self._classes.get(row, 0) for row in rows], np.int64),
            **{
                f"spans {extension}": np.array([at.get(row, (-1, -1)) for row in rows])
                for extension, at in self.spans.items()
            },
        }

    def fingerprint(self) -> str:
        return digest(*self.arrays().values(), *self._sampled)

    def scattered(self) -> str:
        """A key whose members lie apart, if there is one."""
        earlier: dict[bytes, int] = {}
        for row, key in enumerate(self.keys):
            other = earlier.setdefault(key, row)
            if other != row and not any(row in at and other in at for at in self.spans.values()):
                return key.decode(errors="replace")
        return ""


def _with_links_followed(members: list[tarfile.TarInfo]) -> list[tuple[str, tarfile.TarInfo]]:
    """tar stores a file once, and its other names as links. Only those within the tar count."""
    by_name = {os.path.normpath(each.name): each for each in members}

    def target_of(member: tarfile.TarInfo) -> tarfile.TarInfo:
        for _ in range(_MOST_LINKS):
            if not (member.islnk() or member.issym()):
                break
            folder = os.path.dirname(member.name) if member.issym() else ""
            member = by_name.get(os.path.normpath(os.path.join(folder, member.linkname)), member)
        return member

    return [(each.name, target_of(each)) for each in members]


def _tars_in(file: BinaryIO, path: str, warnings: list[str]) -> Iterator[list[tarfile.TarInfo]]:
    """The members of each tar, as `cat` may have joined several."""
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(place := 0)
    try:
        while True:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                members = list(tar)
            # The library takes a damaged or missing header for the end, and would lose the rest.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it is cut off or damaged at byte {tar.offset}")
            yield members
            while (block := file.read(tarfile.BLOCKSIZE)) and not any(block):
                pass
            file.seek(place := file.tell() - len(block))
            if block[257:262] != b"ustar":
                break
    except tarfile.TarError as error:
        if tool := next((t for magic, t in _COMPRESSED.items() if start.startswith(magic)), ""):
            raise DataError(
                f"{path} is compressed, so it cannot be read at random; make a plain tar of it "
                f"with `{tool} --keep`"
            ) from None
        raise DataError(f"{path} is not a sound tar: {error}; copy or pack it again") from None
    if block:
        rest = file.seek(0, os.SEEK_END) - place
        warnings.append(f"{path}: {rest} bytes after its end are no tar, and are left out")
