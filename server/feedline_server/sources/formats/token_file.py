"""Files of tokens, which are read in place. A sample is a document."""

from __future__ import annotations

import copy
import io
import os
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import DataError, SpecError
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.urls import split_query
from feedline_server.codecs.arrays import hollow
from feedline_server.codecs.libraries import NPY_MAGIC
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
from feedline_server.sources.formats.indexed import ManyFiles
from feedline_server.storage.arrays import ArraySet, Mapped, MappedArrays, arrays_of, run_lengths_in
from feedline_server.storage.filesystem import MISSING
from feedline_server.storage.index import Index
from feedline_server.storage.patterns import files_named
from feedline_server.storage.pieces import DataFiles, Piece
from feedline_server.storage.ranges import FileRanges
from feedline_server.storage.storage import Storage
from feedline_server.system.refusing import refuse
from feedline_server.types.base import field_of, schema_of
from feedline_server.types.tokens import Tokens

_HEAD_BYTES = 4096
_MEGATRON_MAGIC, _MEGATRON_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# By the magic number and the version of llm.c's files, which begin with 256 int32.
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip", ".npz")
_SCANNED_AT_ONCE = 16 << 20


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    # The first token's byte.
    start: int
    tokens: int
    # Of each row of a 2-D array, or 0.
    row_tokens: int = 0
    # Whether the file or the user says what its type is.
    is_stated: bool = True


def layout_of(path: str, head: bytes, size: int, given: str) -> Layout:
    """`head` is the file's first bytes. `given` is the user's type, for a file that states none."""
    dtype = np.dtype(given or "uint16")
    if path.lower().endswith(_COMPRESSED):
        raise DataError(f"{path} is compressed, and tokens are read in place; unpack it first")
    if head.startswith(_MEGATRON_MAGIC):
        raise DataError(f"{path} is Megatron's .idx; name its .bin, and keep this beside that")
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12))
    if head.startswith(NPY_MAGIC):
        layout = _npy_layout(path, head)
    elif path.lower().endswith(".npy") and not given:
        raise DataError(
            f"{path} has no .npy header. If it holds bare tokens, as Dolma's files do, pass the "
            'dtype= that it was written with, such as "uint16" or "uint32"'
        )
    elif (magic, version) in _LLM_C_TYPES:
        layout = Layout(np.dtype(_LLM_C_TYPES[magic, version]), 1024, count)
    elif size % dtype.itemsize:
        raise DataError(
            f"{path} has {size} bytes, which is no whole number of {dtype.name}. Pass the dtype= "
            "that it was written with, or copy it again if it was cut short"
        )
    else:
        return Layout(dtype, 0, size // dtype.itemsize, is_stated=bool(given))
    if (stated := layout.start + layout.tokens * layout.dtype.itemsize) != size:
        raise DataError(f"{path} has {size} bytes, and its header says {stated}; copy it again")
    return layout


def _npy_layout(path: str, head: bytes) -> Layout:
    formats = np.lib.format
    try:
        is_first = formats.read_magic(stream := io.BytesIO(head)) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
    except Exception as error:  # NumPy's parser raises many kinds.
        raise DataError(f"{path} has no sound .npy header ({error}); copy it again") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or is_fortran:
        raise DataError(
            f"{path} holds {dtype} of shape {shape}. Tokens are whole numbers, in one list or in "
            "rows in C order"
        )
    return Layout(dtype, stream.tell(), shape[0] * (*shape, 1)[1], (*shape, 0)[1])


def megatron_documents(storage: Storage, idx: str, path: str, size: int) -> tuple[Layout, Array]:
    """Also gives each document's first token, and then the end of the last."""
    with storage.stream(idx) as file:
        data = file.read()
    magic, version, code, count, documents = _MEGATRON_HEADER.unpack(data[:34].ljust(34))
    if (magic, version) != (_MEGATRON_MAGIC, 1) or code not in _MEGATRON_TYPES:
        raise DataError(
            f"{idx} is not Megatron's index of whole numbers, in version 1. To read {path} "
            "without it, move it away"
        )
    at, dtype = _MEGATRON_HEADER.size, np.dtype(_MEGATRON_TYPES[code])
    if len(data) < at + 12 * count + 8 * documents:
        raise DataError(f"{idx} is cut short; copy it again")
    lengths, pointers = (
        np.frombuffer(data, "<i4", count, at),
        np.frombuffer(data, "<i8", count, at + 4 * count),
    )
    firsts, offsets = np.frombuffer(data, "<i8", documents, at + 12 * count), offsets_of(lengths)
    if offsets[-1] * dtype.itemsize != size:
        raise DataError(
            f"{idx} is for {offsets[-1] * dtype.itemsize} bytes of {dtype.name}, and {path} has "
            f"{size}. It is the index of another file, or one was cut short; copy both again"
        )
    is_in_order = firsts[:1].tolist() == [0] and (np.diff(firsts, append=count) >= 0).all()
    if not is_in_order or (lengths < 0).any() or (pointers != offsets[:-1] * dtype.itemsize).any():
        raise DataError(f"{idx} is damaged: its sequences do not follow each other; copy it again")
    # A sequence that was put in no document is one by itself.
    return Layout(dtype, 0, int(offsets[-1])), np.append(offsets[firsts], offsets[firsts[-1] + 1 :])


def documents_by_eos(storage: Storage, path: str, layout: Layout, eos: int) -> Array:
    """As those of `megatron_documents`. It reads the whole file."""
    ends, done = [np.zeros(1, np.int64)], 0
    with storage.stream(path) as file:
        file.seek(layout.start)
        while data := file.read(_SCANNED_AT_ONCE):
            tokens = np.frombuffer(data, layout.dtype, len(data) // layout.dtype.itemsize)
            ends.append(np.flatnonzero(tokens == eos) + (done + 1))
            done += len(tokens)
    offsets = np.concatenate(ends)
    return offsets if offsets[-1] == layout.tokens else np.append(offsets, layout.tokens)


# The fingerprint takes this many runs of a file's tokens, of this length.
_PROBES, _PROBED_TOKENS = 8, 512
# The upper half of a uint32 token is under this, in a vocabulary of up to a million.
_UPPER_HALF_LIMIT = 16
# Of tokens. A shorter file may well be one document with no eos.
_LONGEST_WITHOUT_EOS = 1 << 16
# Of tokens, for an eos in files that are not indexed.
_MOST_SEARCHED = 1 << 25
_NOT_TOKENS = (".json", ".jsonl", ".txt", ".md", ".pkl", ".yaml", ".csv", ".py")


@lists(pb.TokenFile)
def _list_token_files(source: pb.TokenFile, opening: OpenContext) -> list[SourceFile]:
    """Each has the path of its .idx, if it has one."""
    found = _files_of(opening.storage, [source.pattern, *source.more_patterns])
    if signed := [path for path in found if split_query(path)[1] and not source.dtype]:
        raise SpecError(
            f"{signed[0]} has a query, so an .idx beside it cannot be found. If it has none, pass "
            "the dtype= that it was written with; otherwise give a URL with no query"
        )
    return [SourceFile(path, idx) for path, idx in found.items()]


@opens(pb.TokenFile)
class TokenFileReader(ManyFiles):
    """If it `is_flat`, it looks for no eos. Each file is then one sample, and needs no index."""

    def __init__(self, source: pb.TokenFile, opening: OpenContext, is_flat: bool = False) -> None:
        storage, found = opening.storage, opening.files(source)
        files = DataFiles(storage, [each.path for each in found])
        self._source, self._eos = source, source.eos if source.HasField("eos") else None
        if found[0].more:
            summaries, arrays = _by_idx(files, [each.more or "" for each in found])
        elif self._eos is not None and not is_flat:
            summaries, arrays = _by_eos(files, source)
        else:
            summaries, arrays = _by_layout(files, source, is_flat)
        super().__init__(files, summaries)
        types = {each["dtype"]: path for path, each in zip(files.paths, summaries, strict=True)}
        if len(types) > 1:
            shown = " and ".join(f"{path} has {np.dtype(name)}" for name, path in types.items())
            raise DataError(f"{shown}; give each type a TokenFile of its own, and Concat those")
        self._dtype, self._offsets = np.dtype(summaries[0]["dtype"]), arrays["offsets"]
        self._starts, self._lasts = (
            np.array([each[key] for each in summaries], np.int64) for key in ("start", "last")
        )
        self._ends_at_eos = self._eos is not None and not (found[0].more or is_flat)
        schema = schema_of([field_of("tokens", np.int64, (-1,), Tokens())])
        self.info = replace(self.info, schema=schema, span_fields=frozenset(schema))
        is_long = max(each["tokens"] for each in summaries) > _LONGEST_WITHOUT_EOS
        if is_long and self._eos is not None and not found[0].more and not self._has_eos(is_flat):
            refuse(
                SpecError(
                    f"eos={source.eos} is nowhere in {source.pattern}; pass the id of the token "
                    "that ends its documents, or leave out eos= if each file is one document"
                )
            )

    @staticmethod
    def joined(readers: Sequence[TokenFileReader]) -> TokenFileReader | None:
        """It reads all their records, end to end, in one call. None unless they are alike."""
        offsets = [each._offsets for each in readers if isinstance(each._offsets, MappedArrays)]
        kinds = {(each._dtype, each._ranges.is_remote) for each in readers}
        if len(offsets) < len(readers) or kinds != {(readers[0]._dtype, False)}:
            return None
        whole = copy.copy(readers[0])
        whole._paths = [path for each in readers for path in each._paths]
        versions = [version for each in readers for version in each._files.versions]
        whole._ranges = FileRanges(whole._storage, whole._paths, versions)
        whole._firsts = offsets_of(np.concatenate([np.diff(each._firsts) for each in readers]))
        whole._starts = np.concatenate([each._starts for each in readers])
        whole._offsets = MappedArrays.joined(offsets)
        return whole

    def name(self, record: int) -> str:
        (file,), (row,) = self._files_and_rows(np.array([record]))
        return f"{self._paths[file]}, document {row}"

    def examples(self) -> list[dict[str, Array]]:
        return [{"tokens": hollow((1,), np.int64)}]

    def documents_in(self, file: int) -> Array:
        """Where the documents of a flat file begin, and the last ends. It takes a pass over it."""
        files = DataFiles(self._storage, [self._paths[file]])
        offsets: Array = _pieces_by_eos(files, self._source)[0].whole()["offsets"]
        return offsets

    def lengths(self, name: str, records: Array) -> Array:
        return run_lengths_in(self._offsets, *self._files_and_rows(records))[1]

    def last_tokens(self, name: str, records: Array) -> Array:
        files, _ = self._files_and_rows(records)
        lasts, is_inner = self._lasts[files], records + 1 < self._firsts[files + 1]
        if self._ends_at_eos:
            lasts[is_inner] = self._source.eos
        else:
            ends = self.lengths(name, inner := records[is_inner]) - 1
            options = ReadOptions(spans=np.column_stack([ends, np.ones_like(ends)]), is_scan=True)
            lasts[is_inner] = self.read(inner, options).columns[name].values
        return lasts

    def hold(self, records: Array, options: ReadOptions) -> object:
        files, spans = self._spans(records, options, {})
        return self._ranges.hold(files, self._in_bytes(files, spans))

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        if not options.wants("tokens"):
            self._ranges.check_unchanged(self._files_and_rows(records)[0])
            return Samples({})
        files, spans = self._spans(records, options, failures := dict[int, str]())
        blobs = self._ranges.read(files, self._in_bytes(files, spans), is_scan=options.is_scan)
        tokens = blobs.joined().view(self._dtype)
        # Spans are about to be copied anyway, so they stay as narrow as they are stored.
        tokens = tokens.astype(np.int64) if options.spans is None else tokens
        return Samples({"tokens": Ragged(tokens, spans[:, 1:].copy())}, failures)

    def _spans(
        self, records: Array, options: ReadOptions, failures: dict[int, str]
    ) -> tuple[Array, Array]:
        """Each sample's file, and the first and the count of the tokens to read there."""
        files, rows = self._files_and_rows(records)
        if options.spans is not None:
            firsts = self._offsets.take(files, rows) + options.spans[:, 0]
            return files, np.column_stack([firsts, options.spans[:, 1]])
        firsts, counts = run_lengths_in(self._offsets, files, rows)
        for row in np.flatnonzero(8 * counts > limits.SAMPLE_BYTES).tolist():
            failures[row] = (
                f"its {counts[row]} tokens are over the limit for a sample. Cut it into rows "
                "with Packed, or say where documents end with eos="
            )
            counts[row] = 0
        return files, np.column_stack([firsts, counts])

    def _in_bytes(self, files: Array, spans: Array) -> Array:
        spans = spans * self._dtype.itemsize
        spans[:, 0] += self._starts[files]
        return spans

    def _work_on(self, file: int, fields: list[str]) -> object:
        return ["tokens", self._summaries[file]["fingerprint"], self._dtype.str]

    def _has_eos(self, is_flat: bool) -> bool:
        if self._eos in self._lasts or not is_flat:
            return self._eos in self._lasts or any(each["count"] > 1 for each in self._summaries)
        searched = 0
        for record in range(self.info.size):
            length, first = int(self.lengths("tokens", records := np.array([record]))[0]), 0
            while first < length and searched < _MOST_SEARCHED:
                count = min(max(searched, 1 << 12), length - first)
                options = ReadOptions(spans=np.array([[first, count]]), is_scan=True)
                if self._eos in self.read(records, options).columns["tokens"].values:
                    return True
                first, searched = first + count, searched + count
        return False


def _files_of(storage: Storage, patterns: list[str]) -> dict[str, str | None]:
    """Each file of tokens, and its .idx. Megatron names such a pair without the suffixes."""

    def existing(paths: list[str]) -> set[str]:
        found = {p for p in paths if storage.exists(p)}
        remote = [p for p in paths if storage.at(p) is not storage.at("/")]
        versions = storage.at(remote[0]).versions(remote) if remote else []
        return found | {
            p for p, version in zip(remote, versions, strict=True) if version != MISSING
        }

    named = files_named(storage, patterns)
    stems = {
        path: path.removesuffix(".idx") for path in named if not path.endswith((".bin", ".npy"))
    }
    pairs = existing([f"{stem}.bin" for stem in stems.values()])
    paths = [f"{stems[p]}.bin" if p in stems and f"{stems[p]}.bin" in pairs else p for p in named]
    wanted = {path: f"{path[:-4]}.idx" for path in paths if path.endswith(".bin")}
    there = existing(list(wanted.values()))
    for path in stems.keys() - paths:
        if f"{stems[path]}.idx" not in there:
            raise DataError(f"there is no {stems[path]}.idx, which tells how to read its .bin")
    if others := [path for path in paths if path.lower().endswith(_NOT_TOKENS)]:
        raise DataError(f"{others[0]} is not a file of tokens; end the pattern in .bin or .npy")
    if there and (bare := [path for path, idx in wanted.items() if idx not in there]):
        raise DataError(
            f"{bare[0]} has no .idx, and {min(there)} is there for another; restore it, or give "
            "the two kinds a TokenFile each, and Concat those"
        )
    return {path: wanted[path] if wanted.get(path) in there else None for path in paths}


_Indexed = tuple[list[Index], ArraySet]


def _by_idx(files: DataFiles, idxs: list[str]) -> _Indexed:
    def build(number: int) -> Index:
        size = files.versions[number].size
        return _documents(*megatron_documents(storage, idxs[number], files.paths[number], size))

    def summary(number: int) -> Index:
        own = pieces[number].values
        layout = Layout(np.dtype(own["dtype"]), own["start"], own["tokens"])
        return _with_probes(own, _probed(files, number, layout)[1])

    storage = files.storage
    pieces = DataFiles(storage, idxs).pieces("megatron", lambda n: files.versions[n].size, build)
    return storage.each(idxs[0], summary, range(len(idxs))), arrays_of(storage, pieces)


def _by_eos(files: DataFiles, source: pb.TokenFile) -> _Indexed:
    pieces = _pieces_by_eos(files, source)
    return [each.values for each in pieces], arrays_of(files.storage, pieces)


def _pieces_by_eos(files: DataFiles, source: pb.TokenFile) -> list[Piece]:
    def build(number: int) -> Index:
        layout, tokens = _layout_and_probes(files, number, source, source.dtype)
        offsets = documents_by_eos(files.storage, files.paths[number], layout, source.eos)
        return _with_probes(_documents(layout, offsets), tokens)

    def work_of(number: int) -> object:
        return [source.dtype, source.eos, os.path.splitext(files.paths[number])[1].lower()]

    return files.pieces("documents", work_of, build)


def _by_layout(files: DataFiles, source: pb.TokenFile, is_flat: bool) -> _Indexed:
    def index_of(number: int) -> Index:
        # The first file tells whether the type is the right one, so the others' ends will do.
        probes = 2 if is_flat and number else _PROBES
        layout, tokens = _layout_and_probes(files, number, source, source.dtype, probes)
        step = 0 if source.HasField("eos") else layout.row_tokens
        offsets = np.arange(0, layout.tokens + 1, step or max(layout.tokens, 1))
        return _with_probes(_documents(layout, offsets), tokens)

    indexes = files.storage.each(files.paths[0], index_of, range(len(files.paths)))
    return indexes, Mapped(indexes)


def _layout_and_probes(
    files: DataFiles, number: int, source: pb.TokenFile, dtype: str, probes: int = 0
) -> tuple[Layout, Array]:
    path, version = files.paths[number], files.versions[number]
    head = bytes(files.storage.fetch(path, version, 0, min(_HEAD_BYTES, version.size)))
    layout = layout_of(path, head, version.size, dtype)
    places, tokens = _probed(files, number, layout, probes or _PROBES, head)
    if not layout.is_stated and (wider := _wider_type(places, tokens, layout.tokens)):
        advice = f'pass dtype="{wider}", or dtype="uint16" if that is what it holds'
        problem = f"{path} states no type, and its tokens look like {wider}"
        refuse(DataError(f"{problem}; {advice}"), wider)
        return _layout_and_probes(files, number, source, wider, probes)
    if source.eos > np.iinfo(layout.dtype).max:
        raise SpecError(
            f"eos={source.eos} cannot be in {path}, which is read as {layout.dtype}; pass "
            "another eos=, or the dtype= that it was written with"
        )
    return layout, tokens


def _documents(layout: Layout, offsets: Array) -> Index:
    stored = {"dtype": layout.dtype.str, "start": layout.start, "tokens": layout.tokens}
    return stored | {"offsets": offsets, "count": len(offsets) - 1, "digest": digest(offsets)}


def _with_probes(index: Index, tokens: Array) -> Index:
    tokens = tokens.astype(np.int64)
    fingerprint = digest(index["digest"].encode(), tokens)
    return index | {"fingerprint": fingerprint, "last": int(tokens[-1]) if len(tokens) else -1}


def _probed(
    files: DataFiles, number: int, layout: Layout, probes: int = _PROBES, head: bytes = b""
) -> tuple[Array, Array]:
    """The places and the tokens of a few runs from all over the file, its end among them.

    To hash all of it would take as long as an epoch. `head` is its first bytes.
    """

    def run_at(first: int) -> Any:
        start, path = layout.start + first * size, files.paths[number]
        if start + count * size <= len(head):
            return head[start : start + count * size]
        return files.storage.fetch(path, files.versions[number], start, count * size)

    count, size = min(_PROBED_TOKENS, layout.tokens), layout.dtype.itemsize
    firsts = sorted({(layout.tokens - count) * n // (probes - 1) for n in range(probes)})
    runs = files.storage.each(files.paths[number], run_at, firsts)
    places = np.add.outer(firsts, np.arange(count)).ravel()
    return places, np.frombuffer(b"".join(runs), layout.dtype)


def _wider_type(places: Array, halves: Array, total: int) -> str:
    """Wider tokens that are read as uint16 have next to nothing in each upper part."""
    for name, parts in ("int64", 4), ("uint32", 2):
        lowest, second = halves[places % parts == 0], halves[places % parts == 1]
        lowest, upper = lowest[lowest > 0], second.max(initial=0)
        # A few small numbers may take turns with zeros by chance.
        is_enough = len(lowest) >= 32 or (len(lowest) >= 3 and lowest.max() > 255)
        is_empty_above = upper < _UPPER_HALF_LIMIT and not halves[places % parts > 1].any()
        if not total % parts and is_enough and is_empty_above and np.median(lowest) > upper:
            return name
    return ""
