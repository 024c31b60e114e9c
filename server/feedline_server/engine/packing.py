"""`Packed`: another source's documents, laid end to end in rows of one length."""

from __future__ import annotations

import abc
import copy
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.batch import Origin
from feedline.errors import DataError, SpecError
from feedline.fields import Array, Ragged, indices_in_runs, offsets_of
from feedline.spec.parts import chats_in, parts_of, sources_in, takes_images
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import member_of
from feedline.wire.layout import Blank, check_size
from feedline_server.codecs import tokenizer
from feedline_server.digest import digest
from feedline_server.draws import key_of, mix
from feedline_server.engine.carried import Carried
from feedline_server.engine.passes import each_unit
from feedline_server.engine.prepare import Keeps, Prepared, tools_for
from feedline_server.engine.source_fields import source_schema
from feedline_server.ordering.lanes import spread
from feedline_server.ordering.order import shuffled
from feedline_server.ordering.packing import (
    STORED_TYPES,
    Places,
    cut_after,
    spans_in_parts,
    spans_in_rows,
    table_of,
    whole_in_rows,
    write_rows,
)
from feedline_server.ordering.records import IdMap, by_part, checked_size
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    LISTERS,
    NoSamplesError,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    SourceInfo,
    Unit,
    hold,
    last_tokens_in,
    lengths_in,
    read_sizes,
)
from feedline_server.sources.compose.subsets import kept_if_large
from feedline_server.sources.formats.documents import field_to_pack
from feedline_server.sources.formats.indexed import even_blocks
from feedline_server.sources.formats.tables.indexes import TableFiles
from feedline_server.sources.formats.token_file import TokenFileReader
from feedline_server.sources.origins import PathTest, origins_in, records_with
from feedline_server.storage.arrays import Arrays, arrays_of
from feedline_server.storage.block_cache import Blocks
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import Job, Piece, pieces_of
from feedline_server.system.context import Context
from feedline_server.types.base import (
    Field,
    List,
    Plain,
    Schema,
    field_of,
    holds_bytes,
    listed,
    probe_ids,
)
from feedline_server.types.tokens import Tokens

_AT_ONCE, _ENDS_AT_ONCE = 1 << 20, 1 << 16
# To read each document's end is to fetch all of a TokenFile. So a larger one is probed first.
_MOST_TOKENS_SEARCHED, _PROBED_DOCUMENTS = 1 << 28, 1024
ROW_FIELDS = {"tokens": np.int64, "segments": np.int32, "positions": np.int32}
# A block has about this many tokens, or rows if those are more, and at most about these documents.
_BLOCK_TOKENS, _BLOCK_ROWS, _BLOCK_DOCUMENTS = 1 << 20, 256, 1 << 14
# The name under which a tokenizer's tokens are kept. No field of a source has it.
TOKENIZED = ".tokens"
_MOST_NAMED = 100
# What the order takes a token's size to be.
_TOKEN_BYTES = 2


def stated_bytes(source: pb.Source, opening: OpenContext) -> int:
    """Of the files of text, tables, tokens and tars in it."""
    size = 0
    for each in sources_in(source):
        member, own = member_of(each), opening._replace(declared=list(each.declared))
        if isinstance(member, pb.Table | pb.Parquet):
            size += TableFiles(member, own).stated_bytes()
        elif not parts_of(each) and type(member) in LISTERS:
            paths = [file.path for file in own.files(member)]
            size += sum(version.size for version in opening.storage.versions(paths))
    return size


def packs_by_blocks(source: pb.Packed, opening: OpenContext) -> bool:
    if source.HasField("by_blocks"):
        return source.by_blocks
    is_whole = opening.layout == pb.LAYOUT_WHOLE
    return not is_whole and stated_bytes(source.source, opening) > limits.WHOLE_BYTES


def is_flat(source: pb.Packed, opening: OpenContext) -> bool:
    """Whether its rows are stretches of files of tokens, so that it needs no index."""
    files = source.source.token_file
    if opening.layout == pb.LAYOUT_WHOLE or not source.source.HasField("token_file"):
        return False
    is_as_stored = source.split and not (source.HasField("seed") or source.tokenizer)
    adds_eos = source.HasField("eos") and files.HasField("eos") and source.eos != files.eos
    return is_as_stored and not (adds_eos or source.source.declared or opening.files(files)[0].more)


class PackedRows(Reader):
    """A record is a row."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._schema = {
            n: field_of(n, dtype, (length,), Plain()) for n, dtype in ROW_FIELDS.items()
        }

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        blanks = self.blanks(records)
        check_size(sum(math.prod(each.shape) * each.dtype.itemsize for each in blanks.values()))
        columns = {name: np.empty(each.shape, each.dtype) for name, each in blanks.items()}
        self.read_into(columns, np.arange(len(records)), records, options)
        return Samples(dict(columns))

    def blanks(self, records: Array) -> dict[str, Blank]:
        dense = (field for field in self._schema.values() if not isinstance(field.type, List))
        return {field.name: Blank(field.dtype, (len(records), *field.shape)) for field in dense}

    @abc.abstractmethod
    def read_into(
        self, columns: Mapping[str, Any], rows: Array, records: Array, options: ReadOptions
    ) -> None: ...


class PackedReader(PackedRows):
    """It knows where each document lies before the first row is read."""

    def __init__(self, source: pb.Packed, opening: OpenContext) -> None:
        super().__init__(source.length)
        opening = opening._replace(declared=[])
        by_blocks, flat = packs_by_blocks(source, opening), is_flat(source, opening)
        self._documents = documents = _Documents(source, opening, by_blocks, flat)
        self._schema |= documents.carried.schema(source.length)
        part = documents.part.info
        files = source.source.token_file
        self._cuts_after = files.eos if flat and files.HasField("eos") else None
        self._offsets_in = functools.lru_cache(4)(partial(_flat_offsets, documents.part))
        kind = _InBlocks if by_blocks and not flat else _Whole
        self._layout = layout = kind(source, documents, opening)
        self._spans = layout.spans
        if not layout.tokens:
            left_out = [*part.left_out, *documents.named(layout.faults)][:1]
            faults = "".join(f". {name} is bad: {reason}" for name, reason in left_out)
            faults += ". All are longer than a row" * bool(layout.too_long and not faults)
            raise NoSamplesError(
                f"Packed finds no tokens in {documents.part.name(0)} and on{faults}"
            )
        size = checked_size(-(-int(layout.starts[-1]) // self._length))
        described = [self._length, documents.eos if documents.has_eos else -1, layout.checksum >> 1]
        described += [] if self._cuts_after is None else [self._cuts_after]
        # The rows of a block of documents, or of a part of one that has a very long document.
        rows = np.unique(-(-layout.starts // self._length))
        length = 2 * _TOKEN_BYTES * _BLOCK_TOKENS if kind is _InBlocks else 0
        placement = replace(
            documents.reader.info.placement,
            blocks=even_blocks(
                rows, (np.diff(rows) * self._length * _TOKEN_BYTES).tolist(), length
            ),
            size=size * self._length * _TOKEN_BYTES,
            reads_ahead=by_blocks or documents.reads_ahead,
            prefers_blocks=by_blocks,
            is_relaid=flat or (by_blocks and not source.HasField("by_blocks")),
            probed=0,
        )
        faults_named = documents.named(layout.faults[:_MOST_NAMED])
        self.info = SourceInfo(
            IdMap(size),
            self._schema,
            digest(part.fingerprint.encode(), layout.digest.encode(), np.array(described)),
            part.stamp,
            vocabulary=documents.vocabulary,
            left_out=[*part.left_out, *faults_named],
            more_left_out=part.more_left_out + layout.bad - len(faults_named),
            too_long=layout.too_long,
            unreadable=part.unreadable,
            warnings=part.warnings,
            placement=placement,
            tokens_per_sample=layout.tokens / size,
        )

    @staticmethod
    def joined(readers: Sequence[Reader]) -> PackedReader | None:
        """Its `read_into` takes all their rows, end to end, for the cost of one reader's.

        It is None unless they are all files of tokens that are packed alike.
        """
        own = [each for each in readers if isinstance(each, PackedReader)]
        places = [each._layout.places for each in own if isinstance(each._layout, _Whole)]
        files = [r for each in own if isinstance(r := each._documents.reader, TokenFileReader)]
        kinds = {(p._length, p._cuts_after, p._documents.has_eos, p._documents.eos) for p in own}
        if not len(readers) == len(places) == len(files) or len(kinds) > 1:
            return None
        if (reader := TokenFileReader.joined(files)) is None:
            return None
        whole, sizes = (
            copy.copy(own[0]),
            np.array([[f.info.size for f in each] for each in (own, files)]),
        )
        whole._documents = copy.copy(whole._documents)
        whole._documents.reader = reader
        given = places, offsets_of(sizes[0]), offsets_of(sizes[1])
        whole._spans = _Several(*given, whole._length, whole._documents.has_eos).spans
        return whole

    def name(self, record: int) -> str:
        first = self._layout.spans(np.array([record])).records[0]
        return f"packed row {record}, from {self._documents.part.name(int(first))}"

    def hold(self, records: Array, options: ReadOptions) -> object:
        spans, documents = self._layout.spans(np.array(records, np.int64)), self._documents
        asked = ReadOptions(only=[documents.name], spans=spans.reads)
        carried = ReadOptions(only=[*documents.carried.per_token, *documents.carried.images])
        wanted = (each for each in (asked, carried) if each.only)
        return spans.held, [hold(documents.reader, spans.records, each) for each in wanted]

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        samples, documents = super().read(records, options), self._documents
        if not documents.carried.images:
            return samples
        spans = self._layout.spans(np.array(records, np.int64))
        per_row = np.bincount(spans.writes[:, 0], minlength=len(records))
        images = documents.carried.read_images(documents.reader, spans.records, per_row, options)
        return Samples(samples.columns | images.columns, images.failures)

    def read_sizes(self, records: Array) -> Array:
        if not self._documents.carried.images:
            return np.zeros(len(records), np.int64)
        spans = self._layout.spans(np.array(records, np.int64))
        sizes = read_sizes(self._documents.reader, spans.records)
        return np.bincount(spans.writes[:, 0], sizes, len(records)).astype(np.int64)

    def read_into(
        self, columns: Mapping[str, Any], rows: Array, records: Array, options: ReadOptions
    ) -> None:
        spans, documents = self._spans(np.array(records, np.int64)), self._documents
        asked = ReadOptions(context=options.context, only=[documents.name], spans=spans.reads)
        column = documents.reader.read(spans.records, asked).columns[documents.name]
        assert isinstance(column, Ragged)
        # In one of the types that `write_rows` has been compiled for.
        dtype = column.values.dtype if column.values.dtype in STORED_TYPES else np.int64
        arrays, spans.writes[:, 0] = (
            [columns[name] for name in ROW_FIELDS],
            rows[spans.writes[:, 0]],
        )
        write_rows(
            np.asarray(column.values, dtype), spans.writes, documents.eos, documents.pad, *arrays
        )
        if self._cuts_after is not None:
            cut_after(self._cuts_after, rows, *arrays)
        if documents.carried.per_token:
            documents.carried.write(documents.reader, columns, rows, spans[:3], asked)

    def origins(self, records: Array, context: Context) -> list[list[Origin]]:
        spans, found = self._layout.spans(records), [list[Origin]() for _ in records]
        stored = origins_in(self._documents.part, spans.records, context)
        for (origin,), record, (start, _), (row, _, length) in zip(
            stored, *(each.tolist() for each in spans[:3]), strict=True
        ):
            if self._cuts_after is None:
                found[row].append(origin._replace(start=start, stop=start + length))
                continue
            # The record is a whole file, and may have had an eos added.
            offsets = self._offsets_in(record)
            first, last = np.searchsorted(offsets, [start, start + length - 1], "right") - 1
            for number in range(first, last + 1):
                cuts = offsets[number : number + 2].clip(start, start + length) - offsets[number]
                found[row].append(Origin(origin.path, number, *cuts.tolist()))
        return found

    def records_with(self, is_path: PathTest, row: int, context: Context) -> Array:
        is_cut, found = self._cuts_after is not None, [np.empty(0, np.int64)]
        documents = records_with(self._documents.part, is_path, 0 if is_cut else row, context)
        for record, start, stop in self._layout.places_of(documents):
            if is_cut:
                offsets = self._offsets_in(record)[row : row + 2]
                if len(offsets) < 2 or start + offsets[0] >= stop:
                    continue
                start, stop = start + offsets[0], min(start + offsets[1], stop)
            found.append(np.arange(start // self._length, (stop - 1) // self._length + 1))
        return np.unique(np.concatenate(found))


def _flat_offsets(part: Reader, record: int) -> Array:
    """The last document of a flat file takes in any eos that follows it."""
    assert isinstance(part, TokenFileReader)
    offsets = part.documents_in(int(np.searchsorted(part.files()[1], record, "right")) - 1)
    return np.append(offsets[:-1], offsets[-1] + 1)


class _Laid(NamedTuple):
    """Documents in their order, with their lengths in the rows."""

    records: Array
    lengths: Array
    # The record and the fault of each that is bad, and so is left out.
    faults: list[tuple[int, str]]
    # How many were skipped, as they are longer than a row.
    too_long: int


class _Documents:
    """`part` is the source, and `reader` gives its tokens under `name`."""

    def __init__(
        self, source: pb.Packed, opening: OpenContext, by_blocks: bool, flat: bool
    ) -> None:
        self._source, self._opening = source, opening
        self.has_eos, self.eos = source.HasField("eos"), source.eos
        layout = pb.LAYOUT_BLOCKS if by_blocks else pb.LAYOUT_WHOLE
        # Images stay where they are, so a table of them is read again in each epoch.
        declared = (each for own in sources_in(source.source) for each in own.declared)
        has_images = any(each.is_list and each.kind == pb.KIND_IMAGE for each in declared)
        has_images |= any(map(takes_images, chats_in(source.source)))
        inner = opening._replace(layout=layout, is_scanned=not has_images or bool(source.tokenizer))
        if flat:
            self.part: Reader = TokenFileReader(source.source.token_file, inner, is_flat=True)
        else:
            self.part = inner.open_part(source.source, [])
        self.reader, part = self.part, self.part.info
        schema = source_schema(source.source, self.part, opening.context)
        field = field_of_documents(source, schema)
        self.name, self.pad, self.vocabulary = field.name, int(field.fill or 0), part.vocabulary
        packed = None if source.tokenizer else field
        self.carried = carried = Carried(packed, schema, self.part, opening.context)
        if carried.images and source.split:
            raise SpecError("Packed cannot split a document that has images; pass split=False")
        ops = []
        if source.tokenizer:
            own = tokenizer.opened(opening.storage, source.tokenizer)
            own.check_eos(source.eos)
            self.name, self.pad, self.vocabulary = TOKENIZED, own.pad, own.vocabulary
            op = pb.Tokenize(tokenizer=source.tokenizer, field=field.name, output=self.name)
            ops = [pb.Op(tokenize=op)]
        elif self.vocabulary and source.eos >= len(self.vocabulary):
            raise SpecError(f"eos={source.eos} is not among the {len(self.vocabulary)} tokens")
        # Those of which only a part of a sample cannot be read are copied into the index.
        self._is_copied = self.name not in part.span_fields
        copied = [name for name in carried.per_token if name not in part.span_fields]
        if self._is_copied or copied:
            read, made = ([name] * self._is_copied + copied for name in (field.name, self.name))
            given = schema, read, made, ops, tools_for(opening), opening.context
            self.reader = Prepared(self.part, *given, keeps=Keeps.TOKENS)
        self.reads_ahead = self.reader.info.placement.reads_ahead

    def named(self, faults: list[tuple[int, str]]) -> list[tuple[str, str]]:
        return [(self.part.name(record), reason) for record, reason in faults]

    def checksum(self) -> int:
        """Of the tokens that it has had made. The source's fingerprint covers any others."""
        if not self._is_copied:
            return 0
        assert isinstance(self.reader, Prepared)
        records = self.part.info.ids.records_of(None)
        runs = (records[first : first + _AT_ONCE] for first in range(0, len(records), _AT_ONCE))
        return sum(self.reader.checksum(self.name, each) for each in runs) % (1 << 64)

    def measured(self, records: Array) -> _Laid:
        """Without those that are bad or empty."""
        runs = (records[first : first + _AT_ONCE] for first in range(0, len(records), _AT_ONCE))
        lengths = np.concatenate([lengths_in(self.reader, self.name, each) for each in runs])
        empty = np.unique(records[lengths == 0])
        options = ReadOptions(only=[self.name], spans=np.zeros((len(empty), 2), np.int64))
        failures = self.reader.read(empty, options).failures
        faults = {int(empty[row]): str(reason) for row, reason in failures.items()}
        for row, reason in self.carried.mismatches(self.reader, records, lengths).items():
            faults.setdefault(int(records[row]), reason)
        stored, length = lengths.copy(), self._source.length
        if self.has_eos:
            # A document's own eos is taken off, as each gets one when it is read.
            lengths += ~self._end_in_eos(records, lengths)
        is_kept = (lengths > 0) & np.isin(records, list(faults), invert=True)
        is_long = is_kept & (lengths > length) & bool(self._source.too_long)
        if self._source.too_long == "truncate":
            long = records[is_long & (stored > length - self.has_eos)]
            cut = self.carried.faults_of_cut(self.reader, long, length - self.has_eos)
            faults |= {int(long[row]): reason for row, reason in cut.items()}
            is_kept &= np.isin(records, long[list(cut)], invert=True)
            lengths, is_long = lengths.clip(max=length), np.zeros_like(is_long)
        is_kept &= ~is_long
        return _Laid(records[is_kept], lengths[is_kept], sorted(faults.items()), int(is_long.sum()))

    def placed(self, records: Array, lengths: Array) -> Index:
        """The documents in the order of their places, with the first and the end of those."""
        length = self._source.length
        if self._source.split:
            return {"records": records, "starts": offsets_of(lengths)}
        if count := np.count_nonzero(lengths > length):
            longest = int(lengths.argmax())
            raise DataError(
                f"{self.part.name(int(records[longest]))} has {lengths[longest]} tokens"
                f"{' with its eos' * self.has_eos}, and with split=False a document must "
                f'fit in a row of {length}. {count} do not. Pass too_long="truncate" or '
                f'"skip", or split=True, or a length of {lengths[longest]}'
            )
        order = starts = lengths
        if len(lengths):
            order, starts = whole_in_rows(lengths, length, self.carried.is_of_chat)
        return {"records": records[order], "starts": starts, "stops": starts + lengths[order]}

    def _end_in_eos(self, records: Array, lengths: Array) -> Array:
        def end_in_eos(rows: Array) -> Array:
            found: Array = last_tokens_in(self.reader, self.name, records[rows]) == self.eos
            return found

        has_eos, rows = np.zeros(len(records), bool), np.flatnonzero(lengths)
        is_in_files = any(each.HasField("token_file") for each in sources_in(self._source.source))
        if is_in_files and self.reader is self.part and lengths.sum() > _MOST_TOKENS_SEARCHED:
            is_few = len(rows) < _ENDS_AT_ONCE
            rows = (
                rows
                if is_few or end_in_eos(rows[probe_ids(len(rows), _PROBED_DOCUMENTS)]).any()
                else rows[:0]
            )
        rows, activity = rows[np.argsort(records[rows])], self._opening.storage.activity
        with activity.stage("finding the documents that end in eos", len(rows), "samples"):
            for first in range(0, len(rows), _ENDS_AT_ONCE):
                own = rows[first : first + _ENDS_AT_ONCE]
                has_eos[own] = end_in_eos(own)
                activity.advance()
        return has_eos


class _Spans(NamedTuple):
    """The parts of documents in some rows, as `spans_in_rows` gives them."""

    records: Array
    reads: Array
    writes: Array
    # What they were worked out from, which stays while this does.
    held: object = None


class _Whole:
    """All the documents are shuffled together, so it has a place for each in memory."""

    def __init__(self, source: pb.Packed, documents: _Documents, opening: OpenContext) -> None:
        def build() -> Index:
            size, storage = documents.part.info.size, opening.storage
            storage.spend(8 * size)
            with storage.activity.stage("packing the documents", size, "samples"):
                ids = np.arange(size)
                if source.HasField("seed"):
                    ids = shuffled(ids, size, key_of(b"packed", source.seed))
                laid = documents.measured(documents.part.info.ids.records_at(ids, 0))
                arrays = documents.placed(laid.records, laid.lengths)
            facts = {"tokens": int(laid.lengths.sum()), "checksum": documents.checksum()}
            faults = {"faults": laid.faults[:_MOST_NAMED], "bad": len(laid.faults)}
            facts["too_long"] = laid.too_long
            return arrays | facts | faults | {"digest": digest(*arrays.values())}

        found = kept_if_large(source, documents.reader, opening, build, "laid")
        records, starts = found["records"], found["starts"]
        self.places = Places.of(records, starts[: len(records)], found.get("stops", starts[1:]))
        self._length, self._has_eos = source.length, documents.has_eos
        self.tokens, self.bad, self.faults = found["tokens"], found["bad"], found["faults"]
        self.digest, self.checksum = found["digest"], found["checksum"]
        self.too_long = found["too_long"]
        # Of its one block, and then the end.
        self.starts = np.array([0, *self.places.stops[-1:]])

    def spans(self, rows: Array) -> _Spans:
        return _Spans(*spans_in_rows(self.places, rows, self._length, self._has_eos))

    def places_of(self, records: Array) -> list[list[int]]:
        """The record, the first place and the end of each of these that it has."""
        return _among(self.places, records)


def _among(places: Places, records: Array) -> list[list[int]]:
    rows = np.flatnonzero(np.isin(places.records, records))
    found: list[list[int]] = np.column_stack([each[rows] for each in places]).tolist()
    return found


class _Several:
    """The places of several readers, whose rows and documents are numbered end to end."""

    def __init__(
        self, places: list[Places], firsts: Array, first_records: Array, length: int, has_eos: bool
    ) -> None:
        self._places, self._table = places, table_of(places, first_records)
        self._firsts, self._length, self._has_eos = firsts, length, has_eos

    def spans(self, rows: Array) -> _Spans:
        ascending = rows[order := np.argsort(rows)]
        bounds = np.searchsorted(ascending, self._firsts)
        own = ascending - self._firsts[:-1].repeat(np.diff(bounds))
        spans = _Spans(*spans_in_parts(self._table, bounds, own, self._length, self._has_eos))
        spans.writes[:, 0] = order[spans.writes[:, 0]]
        return spans


class _InBlocks:
    """Blocks are shuffled, and the documents within each. It has only the blocks in memory.

    A piece has, for each document of a unit: its record, and its first place and its end in its
    block. Checkpoints depend on these exact places.
    """

    def __init__(self, source: pb.Packed, documents: _Documents, opening: OpenContext) -> None:
        self._source, self._documents = source, documents
        pieces, firsts = self._pieces(opening)
        values = [each.values for each in pieces]
        self.tokens, self.bad = (sum(each[key] for each in values) for key in ("tokens", "bad"))
        self.too_long = sum(each.get("too_long", 0) for each in values)
        pairs = zip(firsts.tolist(), values, strict=True)
        self.faults = [(first + row, why) for first, each in pairs for row, why in each["faults"]]
        hashes = [documents.reader.info.fingerprint, *(each.header.digest for each in pieces)]
        self.digest, self.checksum = digest(repr(hashes).encode()), 0
        counts, sizes = (
            np.fromiter(itertools.chain.from_iterable(each[key] for each in values), np.int64)
            for key in ("counts", "sizes")
        )
        per_piece = np.array([len(each["counts"]) for each in values])
        owners, before = np.repeat(np.arange(len(pieces)), per_piece), offsets_of(counts)
        rows, order = before[:-1] - before[offsets_of(per_piece)[owners]], np.arange(len(counts))
        if source.HasField("seed") and len(counts):
            order = spread(len(counts), key_of(b"packed blocks", source.seed))
        # Each block's first place, and then the end.
        self.starts = offsets_of(sizes[order])
        table = np.column_stack([owners, rows, counts, firsts[owners]])[order]
        arrays = arrays_of(opening.storage, pieces)["places"]
        # The record that each block's piece counts from.
        self._firsts = table[:, 3]
        self._blocks = Blocks(opening.storage.loaders, partial(_block, arrays, table, self.starts))

    def spans(self, rows: Array) -> _Spans:
        length, has_eos = self._source.length, self._documents.has_eos
        firsts = np.searchsorted(self.starts, rows * length, "right") - 1
        stops = np.searchsorted(self.starts[:-1], (rows + 1) * length)
        owners = np.repeat(np.arange(len(rows)), stops - firsts)
        parts = list(by_part(indices_in_runs(firsts, stops - firsts)))
        blocks = self._blocks.loaded([number for number, _ in parts])
        found = [spans_in_rows(Places.of(rows[:0], rows[:0], rows[:0]), rows[:0], length, has_eos)]
        for block, (_, pairs) in zip(blocks, parts, strict=True):
            own, places = owners[pairs], Places.of(**block.loaded())
            found.append(spans_in_rows(places, rows[own], length, has_eos))
            found[-1][2][:, 0] = own[found[-1][2][:, 0]]
        records, reads, writes = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(writes[:, 0], kind="stable")
        return _Spans(records[order], reads[order], writes[order], blocks)

    def places_of(self, records: Array) -> list[list[int]]:
        firsts = np.unique(self._firsts)
        pieces = firsts[np.searchsorted(firsts, records, "right") - 1]
        return [
            each
            for number in np.flatnonzero(np.isin(self._firsts, pieces)).tolist()
            for each in _among(Places.of(**self._blocks.loaded([number])[0].loaded()), records)
        ]

    def _pieces(self, opening: OpenContext) -> tuple[list[Piece], Array]:
        """Also gives the record that each counts from."""
        source, reader, storage = self._source, self._documents.reader, opening.storage
        (work := copy.deepcopy(source)).ClearField("source")
        for name in ("tokenizer", "field", "by_blocks"):
            work.ClearField(name)
        doing, written = "packing the documents", work.SerializeToString(deterministic=True).hex()
        if reader.info.ids.is_ascending:
            names = [self._documents.name, *self._documents.carried.per_token]
            given = names, "packing", written, self._build, storage, doing
            done = each_unit(reader, *given, is_exact=True)
            firsts = done.firsts[:-1][[each is not None for each in done.pieces]]
            return list(filter(None, done.pieces)), firsts
        # Its documents come twice or in another order, so a piece is for a run of its ids.
        info, name = reader.info, self._documents.name
        key = [info.arguments, info.fingerprint, info.stamp, name, written]

        def build(first: int) -> Index:
            ids = np.arange(first, min(first + _AT_ONCE, reader.info.size))
            return self._build(Unit(0, 0, "", 0), reader.info.ids.records_at(ids, 0))

        jobs = [
            Job(None if info.runs_code else [*key, first], partial(build, first), 8 * _AT_ONCE)
            for first in range(0, reader.info.size, _AT_ONCE)
        ]
        return pieces_of(storage, "packing", jobs, doing), np.zeros(len(jobs), np.int64)

    def _build(self, unit: Unit, records: Array) -> Index:
        source, (records, lengths, faults, too_long) = (
            self._source,
            self._documents.measured(records),
        )
        total, most = int(lengths.sum()), max(_BLOCK_TOKENS, _BLOCK_ROWS * source.length)
        count = max(math.ceil(total / most), math.ceil(len(records) / _BLOCK_DOCUMENTS), 1)
        shares = np.arange(count) * (total // count)
        cuts = np.union1d(np.searchsorted(offsets_of(lengths), shares), [len(records)]).tolist()
        places, sizes = [np.empty((0, 3), np.int64)], []
        for number, (low, high) in enumerate(itertools.pairwise(cuts)):
            order = np.arange(high - low)
            if source.HasField("seed"):
                key = mix(np.array([key_of(b"packed", source.seed, number) ^ np.uint64(total)]))[0]
                order = shuffled(order, len(order), key)
            own = self._documents.placed(records[low:high][order], lengths[low:high][order])
            stops = own.get("stops", own["starts"][1:])
            places.append(
                np.column_stack([own["records"] - unit.first, own["starts"][: len(stops)], stops])
            )
            sizes.append(int(stops[-1]) + (0 if source.split else -int(stops[-1]) % source.length))
        return {
            "places": np.concatenate(places),
            "counts": np.diff(cuts).tolist(),
            "sizes": sizes,
            "tokens": total,
            "faults": [(record - unit.first, why) for record, why in faults[:_MOST_NAMED]],
            "bad": len(faults),
        } | ({"too_long": too_long} if too_long else {})  # Fingerprints hold a digest of all this.


def _block(arrays: Arrays, table: Array, starts: Array, number: int) -> Index:
    piece, row, count, first = table[number, :, None]
    places = arrays.runs(piece, row, count).memory.view(np.int64).reshape(-1, 3)
    offsets = first[0], starts[number], starts[number]
    return {name: places[:, n] + offsets[n] for n, name in enumerate(Places._fields)}


def field_of_documents(source: pb.Packed, schema: Schema) -> Field:
    will_do: Callable[[Field], bool] = holds_bytes if source.tokenizer else _holds_tokens
    if not (source.field or source.tokenizer or "tokens" in schema) and "chosen_tokens" in schema:
        raise SpecError("Packed cannot keep a pair together; batch pairs with a batch_budget")
    fitting = {n: will_do(f) and not isinstance(f.type, List) for n, f in schema.items()}
    return schema[field_to_pack(source, fitting, listed(schema))]


def _holds_tokens(field: Field) -> bool:
    is_list = len(field.shape) == 1 and field.dtype.kind in "iu"
    return is_list and (isinstance(field.type, Tokens) or not holds_bytes(field))
