"""`Packed(online=True)`: rows from documents that are tokenized a slice at a time, as needed."""

from __future__ import annotations

import abc
import collections
import copy
import functools
import itertools
import json
import math
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from feedline.batch import Origin
from feedline.errors import SpecError
from feedline.fields import Array, Ragged
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.urls import redacted
from feedline_server.codecs import tokenizer
from feedline_server.digest import digest
from feedline_server.engine.batch import BatchState
from feedline_server.engine.compile import compile_fields
from feedline_server.engine.packing import (
    ROW_FIELDS,
    TOKENIZED,
    PackedReader,
    PackedRows,
    field_of_documents,
)
from feedline_server.engine.passes import Scan
from feedline_server.engine.prepare import tools_for
from feedline_server.engine.source_fields import source_schema
from feedline_server.jit.native import copy_runs
from feedline_server.ordering.online import OnlineRows, Slice
from feedline_server.ordering.packing import write_rows
from feedline_server.ordering.records import IdMap, even_cuts
from feedline_server.sources.base import (
    NoSamplesError,
    OpenContext,
    Placement,
    Reader,
    ReadOptions,
    SourceInfo,
    Unit,
    opens,
)
from feedline_server.sources.formats.documents import (
    SLICE_BYTES,
    Documents,
    Fault,
    Slices,
    documents_of,
)
from feedline_server.sources.origins import PathTest, origins_in, records_with
from feedline_server.storage.block_cache import Blocks
from feedline_server.storage.index import Index
from feedline_server.storage.piece_folders import shared_folder
from feedline_server.storage.pieces import Job, kept_pieces, note_needed, pieces_of
from feedline_server.storage.storage import Storage
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context, indexing_threads
from feedline_server.types.base import as_ragged, collated

# The rows that are tried when a pipeline is compiled.
_PROBED_ROWS = 16
# Of the blocks that are open in the middle: those of two groups.
_MOST_OPEN = 32
# For a source that does not state them: a document's size, and the slices of a block.
_DOCUMENT_BYTES, _BLOCK_SLICES = 2 << 10, 16
_SLICES, _TALLIES = "slices", "tallies"


@opens(pb.Packed)
def open_packed(source: pb.Packed, opening: OpenContext) -> Reader:
    return OnlineReader(source, opening) if source.online else PackedReader(source, opening)


@functools.cache
def _tokenizing() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(indexing_threads(), "tokenizing")


class OnlineReader(PackedRows):
    """Its records have no end. Which row each is depends on the order that it is `in`."""

    def __init__(self, source: pb.Packed, opening: OpenContext) -> None:
        super().__init__(source.length)
        opening = opening._replace(declared=[], layout=pb.LAYOUT_BLOCKS, is_scanned=True)
        documents = documents_of(source, opening)
        if documents is not None and not len(documents.sizes):
            raise NoSamplesError(f"Packed finds no documents in {documents.files.paths[0]} and on")
        self._source = source
        self._corpus = corpus = (
            _Files(source, opening, documents) if documents else _AnySource(source, opening)
        )
        self.rows = OnlineRows(corpus, source, None)
        ids = IdMap(_PROBED_ROWS)
        ids.record_count = limits.SAMPLES
        described = [source.length, source.split, source.seed if source.HasField("seed") else None]
        blocks, size = np.array([0, ids.record_count]), int(corpus.sizes.sum())
        self.info = SourceInfo(
            ids,
            self._schema,
            digest(b"online", json.dumps([corpus.fingerprint, corpus.work, described]).encode()),
            corpus.stamp,
            vocabulary=corpus.vocabulary,
            placement=Placement(blocks, size, corpus.is_remote),
            tokens_per_sample=source.length,
        )
        if isinstance(corpus, _AnySource):
            faults = "left_out", "more_left_out", "unreadable", "warnings"
            self.info = replace(self.info, **{n: getattr(corpus.part.info, n) for n in faults})
        if opening.storage.must_keep:
            corpus.index()

    def in_order(self, seed: int | None) -> OnlineReader:
        """With no seed, its rows are not shuffled."""
        twin = copy.copy(self)
        twin.rows = OnlineRows(self._corpus, self._source, seed)
        return twin

    def name(self, record: int) -> str:
        return f"packed row {record} of the documents from {self._corpus.name(0, 0)} on"

    def read_into(
        self, columns: Mapping[str, Any], rows: Array, records: Array, options: ReadOptions
    ) -> None:
        spans, corpus = self.rows.spans(records, options.context or Context()), self._corpus
        stored = np.empty(spans.writes[:, 1].sum(), corpus.dtype)
        copy_runs(spans.addresses, spans.writes[:, 1] * stored.itemsize, stored.view(np.uint8))
        spans.writes[:, 0] = rows[spans.writes[:, 0]]
        write_rows(stored, spans.writes, 0, corpus.pad, *(columns[name] for name in ROW_FIELDS))

    def origins(self, records: Array, context: Context) -> list[list[Origin]]:
        spans, found = self.rows.spans(records, context), [list[Origin]() for _ in records]
        stored = self._corpus.origins(*spans.places[:, :2].T)
        for (path, number), start, (row, _, length) in zip(
            stored, spans.places[:, 2].tolist(), spans.writes.tolist(), strict=True
        ):
            found[row].append(Origin(path, number, start, start + length))
        return found

    def documents_at(self, is_path: PathTest, row: int) -> list[tuple[int, int]]:
        """As `OnlineRows.rows_with` takes them."""
        return self._corpus.documents_at(is_path, row)


class _Corpus(abc.ABC):
    """Keeps the slices that it has tokenized: in a shared index, or else in the disk cache."""

    sizes: Array
    slice_counts: Array
    fingerprint: str
    stamp: str
    is_remote: bool

    def __init__(self, source: pb.Packed, storage: Storage) -> None:
        self._source, self._storage = source, storage
        self._tokenizer = tokenizer.opened(storage, source.tokenizer) if source.tokenizer else None
        self.pad, self.vocabulary = 0, list[str]()
        self.dtype: np.dtype[Any] = np.dtype(np.int64)
        if own := self._tokenizer:
            own.check_eos(source.eos)
            self.pad, self.vocabulary = own.pad, own.vocabulary
            self.dtype = np.dtype(np.uint16 if own.largest < 1 << 16 else np.int32)
        # All that a slice's tokens depend on besides its documents.
        self.work: list[object] = [
            own and own.digest,
            source.eos if source.HasField("eos") else None,
            None if source.split else source.length,
        ]
        self._loaded = Blocks(storage.loaders, self._load)
        # By block: the number of its last slice, once that has been met.
        self._lasts: dict[int, int] = {}
        self._tallies: list[list[int]] | None = None

    @abc.abstractmethod
    def name(self, block: int, number: int) -> str: ...

    @abc.abstractmethod
    def origins(self, blocks: Array, numbers: Array) -> list[tuple[str, int]]: ...

    @abc.abstractmethod
    def documents_at(self, is_path: PathTest, row: int) -> list[tuple[int, int]]: ...

    @abc.abstractmethod
    def _read(self, block: int, number: int) -> tuple[int, Ragged, dict[int, str], bool] | None:
        """A slice's first document, its tokens, its faults by place, and whether it is the last."""

    @abc.abstractmethod
    def _key_of(self, block: int) -> object: ...

    @abc.abstractmethod
    def _units(self) -> list[list[int]]:
        """The blocks whose tallies share a piece."""

    def slices(self, blocks: Sequence[int], numbers: range) -> list[list[Slice]]:
        # Processes and hosts that want the same window then begin with different slices.
        order = random.SystemRandom().sample(blocks, len(blocks))
        found = self._storage.loaders.wanted.map(partial(self._slices_of, numbers=numbers), order)
        return list(map(dict(zip(order, found, strict=True)).__getitem__, blocks))

    def tallies(self) -> list[list[int]] | None:
        if self._tallies is None:
            pieces = kept_pieces(self._quiet_storage(), _TALLIES, self._tally_jobs()) or ()
            self._tallies = [each for piece in pieces for each in piece.values["tokens"]]
        return self._tallies or None

    def index(self) -> None:
        """Builds every slice that the index lacks."""
        pieces = pieces_of(self._storage, _TALLIES, self._tally_jobs(), "tokenizing documents")
        self._tallies = [each for piece in pieces for each in piece.values["tokens"]]
        blocks = enumerate(self._tallies)
        note_needed(_SLICES, (self._key(b, n) for b, own in blocks for n in range(len(own))))

    def _tally_jobs(self) -> list[Job]:
        def of_block(block: int) -> list[int]:
            counts, is_last = list[int](), False
            while not is_last:
                made = self._load((block, len(counts)))
                counts.append(len(made["tokens"]))
                is_last = made["is_last"]
                self._storage.activity.advance()
            return counts

        def build(blocks: list[int]) -> Index:
            return {"tokens": list(self._storage.loaders.ahead.map(of_block, blocks))}

        return [
            Job([self._key(blocks[0], 0), len(blocks)], partial(build, blocks), 0)
            for blocks in self._units()
        ]

    def _slices_of(self, block: int, numbers: range) -> list[Slice]:
        found = []
        for number in numbers:
            if number > self._lasts.get(block, number):
                break
            made = self._loaded.loaded([(block, number)])[0].loaded()
            found.append(Slice._make(made[key] for key in Slice._fields))
            if found[-1].is_last:
                self._lasts[block] = number
        return found

    def _key(self, block: int, number: int) -> object:
        return [self._key_of(block), self.work, number]

    def _load(self, place: tuple[int, int]) -> Index:
        storage, job = self._quiet_storage(), Job(self._key(*place), partial(self._make, *place), 0)
        if storage.must_keep or shared_folder(storage) is not None:
            return pieces_of(storage, _SLICES, [job], "tokenizing")[0].whole()
        if indexed := kept_pieces(storage, _SLICES, [job]):
            return indexed[0].whole()
        return storage.cache.get(json.dumps(job.key), job.build, is_held=True)

    def _quiet_storage(self) -> Storage:
        """An Activity is for one thread."""
        (storage := copy.copy(self._storage)).activity = Activity()
        return storage

    def _make(self, block: int, number: int) -> Index:
        source, none = self._source, Ragged(np.empty(0, np.int64), np.empty((0, 1), np.int64))
        first, tokens, faults, is_last = self._read(block, number) or (0, none, {}, True)
        tokens = tokenizer.with_eos(tokens, source.eos) if source.HasField("eos") else tokens
        values, lengths = tokens.values, tokens.shapes[:, 0].copy()
        for row in () if source.split else np.flatnonzero(lengths > source.length).tolist():
            faults[row] = (
                f"it has {lengths[row]} tokens, and with split=False a document must fit in a row "
                f"of {source.length}"
            )
        if faults:
            is_sound = np.isin(np.arange(len(lengths)), list(faults), invert=True)
            values, lengths = values[is_sound.repeat(lengths)], lengths * is_sound
        named = [(first + row, str(why)) for row, why in sorted(faults.items())]
        return Slice(first, values.astype(self.dtype), lengths, named, is_last)._asdict()


class _Files(_Corpus):
    """A document's number is its row in its file."""

    def __init__(self, source: pb.Packed, opening: OpenContext, documents: Documents) -> None:
        super().__init__(source, opening.storage)
        self._documents, self._files, self.sizes = documents, documents.files, documents.sizes
        self.slice_counts = documents.unpacked_sizes().clip(1) / SLICE_BYTES
        self.work.append(documents.work)
        self.fingerprint, self.is_remote = documents.fingerprint(), self._files.is_remote
        self.stamp = digest(np.array(self._files.versions))
        self._lock = threading.Lock()
        # By block: the number of its next slice, and what gives that.
        self._open: collections.OrderedDict[int, tuple[int, Slices]] = collections.OrderedDict()

    def name(self, block: int, number: int) -> str:
        return f"{self._path(block)}, row {number}"

    def origins(self, blocks: Array, numbers: Array) -> list[tuple[str, int]]:
        return list(zip(map(self._path, blocks), numbers.tolist(), strict=True))

    def documents_at(self, is_path: PathTest, row: int) -> list[tuple[int, int]]:
        own = (blocks for blocks in self._units() if is_path(self._path(blocks[0])))
        found = (max(b for b in blocks if self._documents.firsts[b] <= row) for blocks in own)
        return [(block, row) for block in found if self._documents.has(block, row)]

    def _path(self, block: int) -> str:
        return redacted(self._files.paths[self._documents.block_files[block]])

    def _key_of(self, block: int) -> object:
        file, first = int(self._documents.block_files[block]), int(self._documents.firsts[block])
        return [self._files.identity_of(file), first]

    def _units(self) -> list[list[int]]:
        files = self._documents.block_files.tolist()
        return [list(own) for _, own in itertools.groupby(range(len(files)), files.__getitem__)]

    def _read(self, block: int, number: int) -> tuple[int, Ragged, dict[int, str], bool] | None:
        def read() -> Index:
            return {"slice": next(itertools.islice(slices, number - reached, None), None)}

        with self._lock:
            was_open = self._open.pop(block, None)
        if was_open is None or was_open[0] > number:
            was_open = 0, self._documents.slices(block)
        reached, slices = was_open
        found = self._files.unchanged([int(self._documents.block_files[block])], read)["slice"]
        if found is None:
            return None
        if not found.is_last:
            with self._lock:
                self._open[block] = number + 1, slices
                if len(self._open) > _MOST_OPEN:
                    self._open.popitem(last=False)
        faults: dict[int, str] = {}
        return found.first, self._tokens_of(found.values(), faults), faults, found.is_last

    def _tokens_of(self, values: Sequence[Any], faults: dict[int, str]) -> Ragged:
        convert: Callable[[Any], Any] = _as_text if self._tokenizer else _as_tokens
        documents, name = [], self._documents.field
        for row, value in enumerate(values):
            if value is None:
                value = Fault(f"its {name} is null, which fill_null= could replace")
            try:
                documents.append(value if isinstance(value, Fault) else convert(value))
            except ValueError as error:
                documents.append(Fault(f"its {name} {error}"))
            if isinstance(documents[-1], Fault):
                faults[row], documents[-1] = documents[-1], convert("" if self._tokenizer else [])
        if self._tokenizer is None:
            lengths = np.fromiter(map(len, documents), np.int64)[:, None]
            return Ragged(np.concatenate([np.empty(0, np.int64), *documents]), lengths)
        return self._tokenizer.encode_all(documents, faults, _run)


def _run(tasks: Sequence[Callable[[], None]]) -> None:
    list(_tokenizing().map(lambda task: task(), tasks))


def _as_text(value: Any) -> str:
    try:
        text = value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        raise ValueError(f"is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if not isinstance(text, str):
        raise ValueError("is not text")
    return text


def _as_tokens(value: Any) -> Array:
    try:
        tokens = np.asarray(value)
        if tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not len(tokens)):
            return tokens.astype(np.int64)
    except ValueError:
        pass
    raise ValueError("is not a list of whole numbers")


class _AnySource(_Corpus):
    """It is opened as ever, and only its tokenizing is left for later. A number is an id."""

    def __init__(self, source: pb.Packed, opening: OpenContext) -> None:
        super().__init__(source, opening.storage)
        self.part = part = opening.open_part(source.source, [])
        info, self._tools = part.info, tools_for(opening)
        schema = source_schema(source.source, part, opening.context)
        field, ops = field_of_documents(source, schema), []
        if source.tokenizer:
            op = pb.Tokenize(tokenizer=source.tokenizer, field=field.name, output=TOKENIZED)
            ops = [pb.Op(tokenize=op)]
        else:
            self.pad, self.vocabulary = int(field.fill or 0), list(info.vocabulary)
            if self.vocabulary and source.eos >= len(self.vocabulary):
                raise SpecError(f"eos={source.eos} is not among the {len(self.vocabulary)} tokens")
        self._program = compile_fields(schema, [field.name], ops, part, self._tools, Context())
        self._field = self._program.schema[TOKENIZED if ops else field.name]
        placement, size = info.placement, info.size
        each = placement.size // info.ids.record_count or _DOCUMENT_BYTES
        self._step = max(1, SLICE_BYTES // each)
        starts = even_cuts(size, math.ceil(size / (self._step * _BLOCK_SLICES)))
        if placement.blocks is not None:  # A block of its own is then read only once.
            own = info.ids.blocks(placement.blocks)
            starts = np.unique(own[np.searchsorted(own, starts)])
        self._starts, self.sizes = starts, np.diff(starts) * each
        self.slice_counts = np.diff(starts) / self._step
        self.work.append([field.name, self._step, digest(starts)])
        self.fingerprint, self.stamp = info.fingerprint, info.stamp
        self.is_remote = placement.is_remote

    def name(self, block: int, number: int) -> str:
        return self.part.name(int(self.part.info.ids.records_at(np.array([number]), 0)[0]))

    def origins(self, blocks: Array, numbers: Array) -> list[tuple[str, int]]:
        records = self.part.info.ids.records_at(np.ascontiguousarray(numbers), 0)
        return [(each.path, each.row) for (each,) in origins_in(self.part, records, Context())]

    def documents_at(self, is_path: PathTest, row: int) -> list[tuple[int, int]]:
        ids = self.part.info.ids.ids_of(records_with(self.part, is_path, row, Context()), 0)
        blocks = np.searchsorted(self._starts, ids, "right") - 1
        return list(zip(blocks.tolist(), ids.tolist(), strict=True))

    def _key_of(self, block: int) -> object:
        # Other arguments may take another column from the same files.
        return [self.part.info.arguments, self.fingerprint, self.stamp, block]

    def _units(self) -> list[list[int]]:
        return [list(range(len(self.sizes)))]

    def _read(self, block: int, number: int) -> tuple[int, Ragged, dict[int, str], bool] | None:
        def take(batch: BatchState) -> None:
            done = sum(map(len, parts))
            faults.update({done + row: why for row, why in batch.failures.items()})
            column: Any = collated(self._field, batch.columns[self._field.name])
            parts.append(as_ragged(column))

        start, stop = self._starts[block : block + 2].tolist()
        if not (ids := range(start, stop)[number * self._step :][: self._step]):
            return None
        parts, faults, program = list[Ragged](), dict[int, str](), self._program
        records = self.part.info.ids.records_at(np.array(ids), 0)
        scan = Scan(self.part, program.stages, program.read, self._tools, Context(), False)
        scan.batches(Unit(0, len(ids), "", 0), records, take)
        tokens = tokenizer.joined(parts)
        tokens = Ragged(tokens.values.astype(np.int64), tokens.shapes)
        return ids.start, tokens, faults, ids.stop == stop
