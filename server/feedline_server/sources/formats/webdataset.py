"""WebDataset's tars. A sample is a run of members that share a key, and each is a field."""

from __future__ import annotations

import collections
import fnmatch
import functools
import os
import re
import tarfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, BinaryIO, cast

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.layout import Listed
from feedline_server.digest import digest
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    ReadOptions,
    Samples,
    SourceFile,
    lists,
    opens,
)
from feedline_server.sources.formats import strays
from feedline_server.sources.formats.folders import IMAGE_SUFFIXES
from feedline_server.sources.formats.indexed import ManyFiles
from feedline_server.sources.formats.recording_files import LONGEST_READ, members_of
from feedline_server.storage.arrays import arrays_of, run_lengths_in
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.index import Index
from feedline_server.storage.patterns import files_named
from feedline_server.storage.pieces import DataFiles
from feedline_server.storage.storage import Storage
from feedline_server.system.refusing import refuse
from feedline_server.types.base import (
    Field,
    List,
    Untyped,
    field_of,
    file_field,
    probe_ids,
)
from feedline_server.types.image import Image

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
# Enough for the first 8 samples, which the fingerprint looks into.
_FIRST_MEMBERS = 64
# The webdataset library decodes all these as whole numbers, by the last part of an extension.
CLASS_ENDINGS = ("cls", "cls2", "class")
_NUMBER_ENDINGS = (*CLASS_ENDINGS, "count", "index", "inx", "id")
# Stands for a member that is absent, or holds something else.
NO_NUMBER = -(1 << 63)


def ending_of(extension: str) -> str:
    return extension.rpartition(".")[2]


def may_be_number(extension: str) -> bool:
    return ending_of(extension) in _NUMBER_ENDINGS


def _index_of_tar(storage: Storage, path: str) -> Index:
    # The place and the fault of what looks like data, and is in no sample.
    faults: list[tuple[str, str]] = []
    with storage.stream(path) as file:
        starts = _Starts(file)
        tars = list(_tars_in(file, path, faults, starts.see))
        samples, stored = _Samples(starts, path), _Samples(starts, path)
        has_links = any(each.islnk() or each.issym() for members in tars for each in members)
        for members in tars:
            samples.add(_with_links_followed(members))
            stored.add([(each.name, each) for each in members if has_links and each.isreg()])
    # Checkpoints hold the fingerprint, which is defined by the members that are no links.
    fingerprint = (stored if has_links else samples).fingerprint()
    numbers = {each: samples.numbers(each) for each in samples.spans if may_be_number(each)}
    arrays = samples.arrays()
    sizes = sum((arrays[f"spans {each}"][:, 1].clip(0) for each in samples.spans), np.zeros(1))
    return arrays | {
        **{f"numbers {each}": own for each, own in numbers.items()},
        "numbered": [each for each, own in numbers.items() if (own != NO_NUMBER).any()],
        "extensions": list(samples.spans),
        "patterns": samples.patterns(),
        "count": len(samples.keys),
        "oversize": np.flatnonzero(sizes > limits.SAMPLE_BYTES).tolist(),
        "scattered": samples.scattered(),
        "fingerprint": fingerprint,
        "faults": samples.faults + faults,
    }


class _Starts:
    """The first bytes of members. Those that will be wanted are kept as the headers go by."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._kept: dict[int, bytes] = {}

    def see(self, number: int, member: tarfile.TarInfo) -> None:
        if member.isreg() and (number < _FIRST_MEMBERS or may_be_number(member.name.lower())):
            self._kept[member.offset_data] = self.of(member)

    def of(self, member: tarfile.TarInfo) -> bytes:
        if (start := self._kept.get(member.offset_data)) is None:
            self._file.seek(member.offset_data)
            start = self._file.read(min(member.size, 4096))
        return start


class _Samples:
    def __init__(self, starts: _Starts, path: str) -> None:
        self._starts, self._path = starts, path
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
                start = self._starts.of(member)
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
            self.faults.append((f"member {name}", reason))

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

    def patterns(self) -> list[tuple[list[str], int, int]]:
        """Each set of extensions that samples have, how many have it, and the first that does."""
        own: list[list[str]] = [[] for _ in self.keys]
        for extension, rows in self.spans.items():
            for row in rows:
                own[row].append(extension)
        counts = collections.Counter(map(tuple, own))
        firsts = {tuple(own[row]): row for row in reversed(range(len(own)))}
        return [(list(each), count, firsts[each]) for each, count in counts.items()]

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
    file: BinaryIO,
    path: str,
    faults: list[tuple[str, str]],
    see: Callable[[int, tarfile.TarInfo], None],
) -> Iterator[list[tarfile.TarInfo]]:
    """The members of each tar, as `cat` may have joined several."""
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(place := 0)
    try:
        while True:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                for number, member in enumerate(tar):
                    see(number, member)
                members = tar.getmembers()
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
        faults.append((f"from byte {place}", f"these {rest} bytes are no plain tar"))


_IMAGE = ";".join(suffix[1:] for suffix in IMAGE_SUFFIXES)
# Before an extension, it makes a name that no field has.
_MEMBER = "\0"


@lists(pb.WebDataset)
def _list_tars(source: pb.WebDataset, opening: OpenContext) -> list[SourceFile]:
    patterns = [source.pattern, *source.more_patterns]
    return list(map(SourceFile, files_named(opening.storage, patterns)))


@opens(pb.WebDataset)
class WebDatasetReader(ManyFiles):
    def __init__(self, source: pb.WebDataset, opening: OpenContext) -> None:
        storage, paths = opening.storage, [each.path for each in opening.files(source)]
        files = DataFiles(storage, paths)
        pieces = files.pieces("tar", lambda _: "", lambda n: _index_of_tar(storage, paths[n]))
        super().__init__(files, [each.values for each in pieces])
        self._arrays = functools.cache(arrays_of(storage, pieces).__getitem__)
        # For each set of extensions: how many samples have it, and the first tar and row that do.
        self._patterns: dict[frozenset[str], tuple[int, int, int]] = {}
        # How many samples have each extension, and which tars have it.
        self._counts: collections.Counter[str] = collections.Counter()
        self._tars: dict[str, Array] = collections.defaultdict(lambda: np.zeros(len(paths), bool))
        for file, summary in enumerate(self._summaries):
            for extension in summary["extensions"]:
                self._counts[extension] += 0
                self._tars[extension][file] = True
            for extensions, count, row in summary["patterns"]:
                before, *first = self._patterns.get(key := frozenset(extensions), (0, file, row))
                self._patterns[key] = before + count, first[0], first[1]
        for pattern, (count, _, _) in self._patterns.items():
            self._counts.update(dict.fromkeys(pattern, count))
        chosen = {each.name: each.extensions for each in source.fields}
        # For each list of members: their extensions, in order.
        self._lists = {
            name: members
            for name, kind in opening.declared_lists().items()
            if name in chosen or not chosen
            if (members := _members_of_list(name, kind, chosen.get(name, ""), self._counts))
        }
        in_lists = {each for members in self._lists.values() for each in members}
        fields = chosen or _default_fields(
            [e for e in self._usual_extensions() if e not in in_lists]
        )
        self._fields = {name: each for name, each in fields.items() if name not in self._lists}
        # For each field or member of a list: its extensions, of which the first present counts.
        wanted = self._fields | {_MEMBER + each: each for each in in_lists}
        self._found = {
            name: [each for each in extensions.lower().split(";") if each in self._counts]
            for name, extensions in wanted.items()
        }
        # Those whose long members are not read whole.
        kinds = pb.KIND_AUDIO, pb.KIND_VIDEO
        self._recordings = {name for name in self._fields if opening.is_declared(name, *kinds)}
        # The fields that are numbers.
        self._numbers: list[str] = []
        for name, extensions in self._fields.items():
            if not storage.has_some_files:  # The others may have what these lack.
                self._check_lacking(name)
            if _is_label(name, extensions) and not opening.is_declared(name, pb.KIND_TEXT):
                self._take_numbers(name, extensions)
        self.info = replace(
            self.info,
            schema={name: self._field(name) for name in (*fields, *self._lists)},
            left_out=[
                (f"{path}, {place}", fault)
                for path, summary in zip(paths, self._summaries, strict=True)
                for place, fault in summary["faults"]
            ],
        )
        if not (chosen or storage.has_some_files):
            self._check_all_taken()
        self._warn_of_oversize()

    def name(self, record: int) -> str:
        (file,), (row,) = self._files_and_rows(np.array([record]))
        return self._name(file, row)

    def read_sizes(self, records: Array) -> Array:
        places = self._files_and_rows(records)
        sizes = (self._read_spans(name, *places)[:, 1] for name in self._found)
        return sum(sizes, np.zeros(len(records), np.int64))

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        samples = Samples({})
        for name in filter(options.wants, self.info.schema):
            samples.columns[name] = self._column(name, records, options, samples.failures)
        return samples

    def examples(self) -> list[dict[str, Array]]:
        """Only its header tells whether an array beside an image is spatial. So it reads a few."""
        has_arrays = any(each.lower().endswith("npy") for each in self._fields.values())
        if self._lists or not has_arrays or "image" not in self.info.schema:
            return []
        return [
            {
                name: np.frombuffer(row, np.uint8) if isinstance(row, bytes) else np.asarray(row)
                for name in self._found
                for row in cast(Any, self._column(name, np.array([record]), DEFAULT_OPTIONS, {}))
            }
            for record in probe_ids(self.info.size)
        ]

    def lengths(self, name: str, records: Array) -> Array:
        return self._spans(name, *self._files_and_rows(records))[:, 1].clip(0)

    def hold(self, records: Array, options: ReadOptions) -> object:
        files, rows = self._files_and_rows(records)
        names = [n for n in self._fields if options.wants(n) and n not in self._numbers]
        names += [_MEMBER + e for n in filter(options.wants, self._lists) for e in self._lists[n]]
        if not names:
            return None
        spans = np.concatenate([self._read_spans(name, files, rows) for name in names])
        return self._ranges.hold(np.tile(files, len(names)), spans, np.tile(records, len(names)))

    def _work_on(self, file: int, fields: list[str]) -> object:
        stated = (self._lists.get(name) or self._fields.get(name) for name in fields)
        return ["tar", *stated, [name in self._numbers for name in fields]]

    def _spans(self, name: str, files: Array, rows: Array, key: str = "spans") -> Array:
        """Each sample's offset and size, or -1. With the key "numbers", what the member holds."""
        spans, numbers = np.full((len(rows), 2), -1), np.full(len(rows), NO_NUMBER)
        for extension in self._found[name]:
            own = np.flatnonzero(self._tars[extension][files] & (spans[:, 1] < 0))
            spans[own] = self._arrays(f"spans {extension}").take(files[own], rows[own])
            if key == "numbers":
                numbers[own] = self._arrays(f"numbers {extension}").take(files[own], rows[own])
        return numbers if key == "numbers" else spans

    def _read_spans(self, name: str, files: Array, rows: Array) -> Array:
        spans: Array = self._spans(name, files, rows).clip(0)
        return spans * (spans[:, 1:] <= LONGEST_READ) if name in self._recordings else spans

    def _column(
        self, name: str, records: Array, options: ReadOptions, failures: dict[int, str]
    ) -> Array | Blobs | Listed | list[Any]:
        files, rows = self._files_and_rows(records)
        if name in self._lists:
            members = [self._spans(_MEMBER + each, files, rows) for each in self._lists[name]]
            spans = np.stack(members, axis=1)
            counts = (is_present := spans[..., 1] >= 0).sum(axis=1)
            places = files.repeat(counts), spans[is_present], records.repeat(counts)
            return Listed(self._ranges.read(*places, options.is_scan), counts)
        spans = self._spans(name, files, rows)
        for row in np.flatnonzero(spans[:, 1] < 0).tolist():
            failures.setdefault(row, f"it has no {self._member_for(name)}")
        if name in self._numbers:
            numbers = self._spans(name, files, rows, "numbers")
            for row in np.flatnonzero(numbers == NO_NUMBER).tolist():
                member = self._fields[name].split(";")[0]
                failures.setdefault(row, f"its .{member} does not hold a class's number")
                numbers[row] = 0
            return numbers
        if name in self._recordings:
            return members_of(
                self._files, self._ranges, files, spans.clip(0), records, options.is_scan
            )
        spans[:, 1] = spans[:, 1].clip(0, options.first_bytes)
        return self._ranges.read(files, spans.clip(0), records, options.is_scan)

    def _name(self, file: int, row: int) -> str:
        files = np.array([file])
        span = run_lengths_in(self._arrays("key_offsets"), files, np.array([row]))
        key = self._arrays("keys").runs(files, *span)[0]
        return f"{self._paths[file]}, key {key.decode(errors='replace')}"

    def _field(self, name: str) -> Field:
        if name in self._lists:
            return field_of(name, np.uint8, (-1,), List(Untyped(is_file=True)))
        if name in self._numbers:
            return field_of(name, np.int64)
        if name == "image":
            return file_field(name, Image())
        extensions = self._fields[name].lower().split(";")
        holds_images = any(f".{each}".endswith(IMAGE_SUFFIXES) for each in extensions)
        return field_of(name, np.uint8, (-1,), Untyped(is_file=True, holds_images=holds_images))

    def _member_for(self, name: str) -> str:
        return f".{self._fields[name].split(';')[0]} for the field {name!r}"

    def _usual_extensions(self) -> list[str]:
        """Those of the first sample that most have, and an image and a class if it lacks those."""
        own: list[str] = next(each for each in self._summaries if each["count"])["patterns"][0][0]
        if all(self._counts[each] == self.info.size for each in own):
            return own
        images = [e for e, _ in self._counts.most_common() if f".{e}" in IMAGE_SUFFIXES]
        shares = {e: count / self.info.size for e, count in self._counts.items()}
        shares |= dict.fromkeys(images[:1], sum(shares[each] for each in images))
        if sum(each in images for each in own) == 1:
            shares[next(each for each in own if each in images)] = shares[images[0]]
        usual = [each for each in own if shares[each] >= 0.5] or [
            max(shares, key=shares.__getitem__)
        ]
        spare = ["cls", *images[:1]] if set(images).isdisjoint(usual) else ["cls"]
        return usual + [e for e in spare if e not in usual and shares.get(e, 0) >= 0.5]

    def _take_numbers(self, name: str, extensions: str) -> None:
        """Such members hold numbers, unless none does. Then they are names."""
        if not any(e in each["numbered"] for e in self._found[name] for each in self._summaries):
            return
        self._numbers.append(name)
        if extensions != "cls":
            self.info = replace(
                self.info, fingerprint=digest(self.info.fingerprint.encode(), b"numbers")
            )

    def _check_lacking(self, name: str) -> None:
        """A sample that lacks a field is bad, at its own step. This finds faults of a whole tar."""
        patterns = self._patterns.items()
        if not (lacking := [own for each, own in patterns if each.isdisjoint(self._found[name])]):
            return
        file, row = min(each[1:] for each in lacking)
        if key := self._summaries[file]["scattered"]:
            raise DataError(
                f"{self._paths[file]}: the members of a sample must be together, and those of "
                f"{key} lie apart; pack it again with `tar --sort=name`"
            )
        if len(lacking) == len(patterns):
            raise DataError(
                f"{self._name(file, row)} has no {self._member_for(name)}, nor has any other "
                f"sample; with fields=, choose among {', '.join(list(self._counts)[:50])}"
            )

    def _check_all_taken(self) -> None:
        """The default fields may leave out only a note that few samples have."""
        left = collections.Counter[str]()
        for pattern, (count, _, _) in self._patterns.items():
            taken = {next(filter(pattern.__contains__, own), "") for own in self._found.values()}
            left.update(dict.fromkeys(sorted(pattern - taken), count))
        lost = [
            (extension, count)
            for extension, count in (+left).most_common()
            if 2 * count >= self.info.size or not strays.is_note(f".{extension}")
        ]
        if lost:
            listed = ", ".join(f"{count} .{extension}" for extension, count in lost[:10])
            file = self._tars[lost[0][0]].argmax()
            more = {"label" if each == "cls" else each: each for each, _ in lost[:10]}
            refuse(
                DataError(
                    f"the tars, such as {self._paths[file]}, have members that would be in no "
                    f"field ({listed}), as the first sample or most samples lack them. To go "
                    f"without them, pass fields={self._fields}; to have them, add {more} to that"
                )
            )


def _is_label(name: str, extensions: str) -> bool:
    """A member such as .id may be text that only looks like a number, unless it is the label."""
    return all(
        may_be_number(each) if name == "label" else ending_of(each) in CLASS_ENDINGS
        for each in extensions.lower().split(";")
    )


def _members_of_list(name: str, kind: str, stated: str, present: Collection[str]) -> list[str]:
    """The extensions of a list's members, or none if one member holds it as a JSON array.

    "jpg" also stands for "0.jpg" and "left.jpg". Those that are not all spelt out are sorted, with
    numbers in their numeric order.
    """

    def matching(stated: str) -> list[str]:
        patterns = stated.lower().split(";")
        wide = [*patterns, *(f"*.{each}" for each in patterns)]
        found = [each for each in present if any(fnmatch.fnmatchcase(each, p) for p in wide)]
        if set(found) <= set(patterns):
            return sorted(found, key=patterns.index)
        return sorted(found, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(20), each))

    stated = "" if stated == name else stated
    members = matching(stated or f"{name};{name}.*;{name}_*;{name}[0-9]*")
    if kind == "image" and not stated and name in ("image", "images"):
        members = members or matching(_IMAGE)
    is_one_array = len(members) == 1 and ending_of(members[0]) == "json"
    return [] if is_one_array else members


def _default_fields(extensions: list[str]) -> dict[str, str]:
    images = [each for each in extensions if f".{each}" in IMAGE_SUFFIXES]
    fields = {"image": _IMAGE} if len(images) == 1 else {"image": images[0]} if images else {}
    fields |= {"label": "cls"} if "cls" in extensions else {}
    return fields | {e: e for e in extensions if e not in (*images[:1], "cls")}
