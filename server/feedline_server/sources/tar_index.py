"""Indexes one tar: a sample is a run of adjacent members whose names share a key."""

from __future__ import annotations

import collections
import os
import re
import tarfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array, offsets_of
from feedline_server.sources import strays
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index
from feedline_server.storage.storage import Storage

# The webdataset library's rules: the key ends at the last component's first dot.
_NAME = re.compile(r"((?:.*/|)[^.]+)[.]([^/]*)")
_METADATA = re.compile(r"__[^/]*__($|/)")
_CLASS = re.compile(rb"(?:\xef\xbb\xbf)?\s*(-?\d{1,18})(?:\.0*)?\s*")
_COMPRESSED = {
    b"\x1f\x8b": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zX": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
}
_MOST_LINKS = 16
# The webdataset library decodes all these as whole numbers, by the last part of an extension.
CLASS_ENDINGS = ("cls", "cls2", "class")
_NUMBER_ENDINGS = (*CLASS_ENDINGS, "count", "index", "inx", "id")
# Stands for a member that is absent, or holds something else.
NO_NUMBER = -(1 << 63)


def ending_of(extension: str) -> str:
    return extension.rpartition(".")[2]


def may_be_number(extension: str) -> bool:
    return ending_of(extension) in _NUMBER_ENDINGS


def build(storage: Storage, path: str) -> Index:
    # The name and the fault of what looks like data, and is in no sample.
    faults: list[tuple[str, str]] = []
    with storage.stream(path) as file:
        tars = list(_tars_in(file, path, faults))
        samples, stored = _Samples(file, path), _Samples(file, path)
        has_links = any(each.islnk() or each.issym() for members in tars for each in members)
        for members in tars:
            samples.add(_with_links_followed(members))
            stored.add([(each.name, each) for each in members if has_links and each.isreg()])
    # Checkpoints hold the fingerprint, which is defined by the members that are no links.
    fingerprint = (stored if has_links else samples).fingerprint()
    return samples.arrays() | {
        **{
            f"numbers {each}": samples.numbers(each)
            for each in samples.spans
            if may_be_number(each)
        },
        "extensions": list(samples.spans),
        "count": len(samples.keys),
        "scattered": samples.scattered(),
        "fingerprint": fingerprint,
        "faults": samples.faults + faults,
    }


class _Samples:
    def __init__(self, file: BinaryIO, path: str) -> None:
        self._file, self._path = file, path
        self.keys: list[bytes] = []
        # By extension and then by sample, a member's offset and size.
        self.spans: dict[str, dict[int, tuple[int, int]]] = {}
        # By extension and then by sample, the number that a member holds.
        self._numbers: dict[str, dict[int, int]] = collections.defaultdict(dict)
        self.faults: list[tuple[str, str]] = []
        self._sampled: list[bytes] = []

    def add(self, members: Sequence[tuple[str, tarfile.TarInfo]]) -> None:
        """Takes one tar's members, each with its name."""
        first, notes = len(self.keys), _notes_among([n for n, each in members if each.isreg()])
        for name, member in members:
            if _is_hidden(name) or member.isdir():
                continue
            if name in notes or not member.isreg() or not (parts := _NAME.fullmatch(name)):
                self._leave_out(name, member)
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
            is_sampled, is_number = extension == "cls" or row < 8, may_be_number(extension)
            if is_sampled or is_number:
                self._file.seek(member.offset_data)
                start = self._file.read(min(member.size, 4096))
                self._sampled += [start] if is_sampled else []
                if is_number and (number := _CLASS.fullmatch(start)):
                    self._numbers[extension][row] = int(number[1])

    def _leave_out(self, name: str, member: tarfile.TarInfo) -> None:
        is_link = member.islnk() or member.issym()
        is_hidden = any(part.startswith(".") for part in os.path.normpath(name).split("/"))
        if (is_link or member.isreg()) and not (is_hidden or strays.is_note(name)):
            reason = "its name has no extension, so it is no field of any sample"
            if is_link:
                reason = f"it links to {member.linkname}, which is no sample's file in the tar"
            self.faults.append((f"{self._path}, member {name}", reason))

    def numbers(self, extension: str, otherwise: int = NO_NUMBER) -> Array:
        found = self._numbers[extension]
        return np.array([found.get(row, otherwise) for row in range(len(self.keys))], np.int64)

    def arrays(self) -> dict[str, Array]:
        rows = range(len(self.keys))
        return {
            "keys": np.frombuffer(b"".join(self.keys), np.uint8),
            "key_offsets": offsets_of(np.array([len(key) for key in self.keys], np.int64)),
            **{
                f"spans {extension}": np.array([at.get(row, (-1, -1)) for row in rows])
                for extension, at in self.spans.items()
            },
        }

    def fingerprint(self) -> str:
        keys, key_offsets, *spans = self.arrays().values()
        return digest(keys, key_offsets, self.numbers("cls", 0), *spans, *self._sampled)

    def scattered(self) -> str:
        """A key whose members lie apart, if there is one."""
        earlier: dict[bytes, int] = {}
        for row, key in enumerate(self.keys):
            other = earlier.setdefault(key, row)
            if other != row and not any(row in at and other in at for at in self.spans.values()):
                return key.decode(errors="replace")
        return ""


def _is_hidden(name: str) -> bool:
    return os.path.basename(name).startswith(".") or bool(_METADATA.match(name))


def _notes_among(names: Sequence[str]) -> set[str]:
    """Files such as README.md and classes.txt, which would be samples that lack every field.

    A lone caption among captioned images is no note. It is a sample that has lost its image.
    """
    members = [each for name in names if not _is_hidden(name) and (each := _NAME.fullmatch(name))]
    counts = collections.Counter(each[1] for each in members)
    lone = [each for each in members if counts[each[1]] == 1 and strays.is_note(each[0])]
    if 2 * len(lone) > len(counts):  # Then the samples are such files.
        return set()
    fields = {each[2].lower() for each in members if counts[each[1]] > 1} if lone else set()
    return {each[0] for each in lone if each[2].lower() not in fields or strays.is_note(each[1])}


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


def _tars_in(
    file: BinaryIO, path: str, faults: list[tuple[str, str]]
) -> Iterator[list[tarfile.TarInfo]]:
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
    # Less than a block holds no member, unless it is compressed.
    if len(block) == tarfile.BLOCKSIZE or block.startswith(tuple(_COMPRESSED)):
        rest = file.seek(0, os.SEEK_END) - place
        faults.append((f"{path}, from byte {place}", f"these {rest} bytes are no plain tar"))
