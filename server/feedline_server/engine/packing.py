"""`Packed`: another source's documents, laid end to end in rows of one length."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import DataError, SpecError
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.layout import Blank, check_size
from feedline_server.codecs.tokenizer import Tokenizer
from feedline_server.digest import digest
from feedline_server.draws import key_of
from feedline_server.engine.scans import TokenScan
from feedline_server.engine.source_fields import source_schema
from feedline_server.ordering.order import permute
from feedline_server.ordering.packing import (
    STORED_TYPES,
    Places,
    spans_in_rows,
    whole_in_rows,
    write_rows,
)
from feedline_server.ordering.records import IdMap, checked_size
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    SourceInfo,
    lengths_in,
    opens,
)
from feedline_server.sources.compose.subsets import kept_if_large
from feedline_server.storage import index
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
# To read each document's end is to fetch all the files. So larger ones are probed first.
_MOST_TOKENS_SEARCHED, _PROBED_DOCUMENTS = 1 << 28, 1024
_DTYPES = {"tokens": np.int64, "segments": np.int32, "positions": np.int32}


@opens(pb.Packed)
class PackedReader(Reader):
    """A record is a row."""

    def __init__(self, source: pb.Packed, opening: OpenContext) -> None:
        self._part = part = opening.open_part(source.source, [])
        self._length, self._eos = source.length, source.eos if source.HasField("eos") else None
        schema = source_schema(source.source, part, opening.context)
        field, tokenizer = _field_to_pack(source, schema), None
        self._name, self._pad, vocabulary = field.name, int(field.fill or 0), part.info.vocabulary
        self._left_out = part.info.left_out
        if source.tokenizer:
            tokenizer = Tokenizer(opening.storage, source.tokenizer)
            tokenizer.check_eos(source.eos)
            self._pad, vocabulary = tokenizer.pad, tokenizer.vocabulary
        elif vocabulary and source.eos >= len(vocabulary):
            raise SpecError(f"eos={source.eos} is not among the {len(vocabulary)} tokens")
        self._scan: TokenScan | None = None
        self._bad: Array = np.empty(0, np.int64)
        if tokenizer or not part.info.reads_spans:
            self._scan_with(TokenScan(part, field, tokenizer, keeps_tokens=True), opening)
        checksum = self._scan.checksum if self._scan else 0
        build = partial(self._lay_out, source, opening)
        found = kept_if_large(source, part, opening, build, checksum, "one eos")
        records, starts = found["records"], found["starts"]
        self._places = Places.of(records, starts[: len(records)], found.get("stops", starts[1:]))
        size = checked_size(-(-int(self._places.stops[-1]) // self._length))
        described = [self._length, -1 if self._eos is None else self._eos, checksum >> 1]
        self.info = SourceInfo(
            IdMap(size),
            {n: field_of(n, dtype, (self._length,), Plain()) for n, dtype in _DTYPES.items()},
            digest(part.info.fingerprint.encode(), found["digest"].encode(), np.array(described)),
            part.info.stamp,
            vocabulary=vocabulary,
            left_out=self._left_out,
            unreadable=part.info.unreadable,
            warnings=part.info.warnings,
            tokens_per_sample=found["tokens"] / size,
        )

    def name(self, record: int) -> str:
        first = np.searchsorted(self._places.stops, record * self._length, "right")
        return f"packed row {record}, from {self._part.name(int(self._places.records[first]))}"

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        check_size(16 * self._length * len(records))
        columns = {name: np.empty(b.shape, b.dtype) for name, b in self.blanks(records).items()}
        self.read_into(columns, records, options)
        return Samples(dict(columns))

    def blanks(self, records: Array) -> dict[str, Blank]:
        shape = len(records), self._length
        return {name: Blank(field.dtype, shape) for name, field in self.info.schema.items()}

    def read_into(self, columns: Mapping[str, Any], records: Array, options: ReadOptions) -> None:
        has_eos, rows = self._eos is not None, np.array(records, np.int64)
        documents, reads, spans = spans_in_rows(self._places, rows, self._length, has_eos)
        tokens = self._tokens(documents, reads, options)
        write_rows(
            tokens, spans, self._eos or 0, self._pad, *(columns[n] for n in self.info.schema)
        )

    def _tokens(self, records: Array, spans: Array, options: ReadOptions) -> Array:
        """In one of the types that `write_rows` has been compiled for."""
        if self._scan is not None:
            tokens = self._scan.read(records, spans)
            if not self._part.info.runs_code:  # It raises if the files have changed.
                self._part.read(records, ReadOptions(only=()))
        else:
            asked = ReadOptions(
                options.ahead, context=options.context, only=[self._name], spans=spans
            )
            column = self._part.read(records, asked).columns[self._name]
            assert isinstance(column, Ragged)
            tokens = np.asarray(column.values)
        return np.asarray(tokens, tokens.dtype if tokens.dtype in STORED_TYPES else np.int64)

    def _scan_with(self, scan: TokenScan, opening: OpenContext) -> None:
        storage, context = opening.storage, opening.context
        context.activity = storage.activity
        try:
            scan.run(storage.activity, context, partial(index.spend, storage))
        finally:
            context.activity = None
        self._scan, self._bad = scan, scan.bad_records
        self._left_out = [*self._left_out, *scan.faults]

    def _lay_out(self, source: pb.Packed, opening: OpenContext) -> index.Index:
        part, activity = self._part, opening.storage.activity
        index.spend(opening.storage, 8 * part.info.size)
        measure = self._scan.lengths if self._scan else partial(lengths_in, part, self._name)
        records, lengths = np.empty(part.info.size, np.int64), np.empty(part.info.size, np.int64)
        with activity.stage("packing the documents", part.info.size, "samples"):
            for first in range(0, part.info.size, _AT_ONCE):
                ids = np.arange(first, min(first + _AT_ONCE, part.info.size))
                records[ids] = own = part.info.ids.records_at(
                    _shuffled(ids, part.info.size, source), 0
                )
                lengths[ids] = measure(own)
                activity.advance(len(ids), "samples")
        if self._eos is not None:
            # A document's own eos is taken off, as each gets one when it is read.
            lengths += ~self._end_in_eos(records, lengths, opening)
        is_kept = (lengths > 0) & np.isin(records, self._bad, invert=True)
        if not is_kept.any():
            faults = "".join(f". {name} is bad: {reason}" for name, reason in self._left_out[:1])
            raise DataError(f"Packed finds no tokens in {part.name(0)} and on{faults}")
        records, lengths = records[is_kept], lengths[is_kept]
        if source.split:
            arrays = {"records": records, "starts": offsets_of(lengths)}
        else:
            self._refuse_long(records, lengths)
            order, starts = whole_in_rows(lengths, self._length)
            arrays = {"records": records[order], "starts": starts, "stops": starts + lengths[order]}
        return arrays | {"digest": digest(*arrays.values()), "tokens": int(lengths.sum())}

    def _refuse_long(self, records: Array, lengths: Array) -> None:
        if (count := np.count_nonzero(lengths > self._length)) == 0:
            return
        longest = int(lengths.argmax())
        raise DataError(
            f"{self._part.name(int(records[longest]))} has {lengths[longest]} tokens"
            f"{' with its eos' * (self._eos is not None)}, and with split=False a document must "
            f"fit in a row of {self._length}. {count} do not. Pass split=True, or a length of "
            f"{lengths[longest]}, or leave the long ones out with `select`"
        )

    def _end_in_eos(self, records: Array, lengths: Array, opening: OpenContext) -> Array:
        def end_in_eos(rows: Array, ahead: bool) -> Array:
            spans = np.column_stack([lengths[rows] - 1, np.ones_like(rows)])
            options = ReadOptions(ahead, context=opening.context)
            found: Array = self._tokens(records[rows], spans, options) == self._eos
            return found

        has_eos, rows = np.zeros(len(records), bool), np.flatnonzero(lengths)
        if self._scan is None and lengths.sum() > _MOST_TOKENS_SEARCHED:
            probed = rows[probe_ids(len(rows), _PROBED_DOCUMENTS)]
            rows = rows if end_in_eos(probed, False).any() else rows[:0]
        rows, activity = rows[np.argsort(records[rows])], opening.storage.activity
        with activity.stage("finding the documents that end in eos", len(rows), "samples"):
            for first in range(0, len(rows), _ENDS_AT_ONCE):
                opening.context.check()
                own = rows[first : first + _ENDS_AT_ONCE]
                has_eos[own] = end_in_eos(own, True)
                activity.advance(len(own), "samples")
        return has_eos


def _shuffled(ids: Array, size: int, source: pb.Packed) -> Array:
    if not source.HasField("seed"):
        return ids
    return permute(ids, np.full(len(ids), size), np.full(len(ids), key_of(b"packed", source.seed)))


def _field_to_pack(source: pb.Packed, schema: Schema) -> Field:
    """The named one, else the one with the usual name, else the only one that will do."""
    will_do: Callable[[Field], bool] = holds_bytes if source.tokenizer else _holds_tokens
    fitting = [n for n, f in schema.items() if will_do(f) and not isinstance(f.type, List)]
    usual = "text" if source.tokenizer else "tokens"
    name = source.field or (usual if usual in fitting or len(fitting) != 1 else fitting[0])
    if name not in fitting:
        wanted = "text" if source.tokenizer else "a list of whole numbers, or text with tokenizer="
        raise SpecError(
            f"Packed needs {name!r} to be {wanted}. Its source has {listed(schema)}; say which "
            "with field="
        )
    return schema[name]


def _holds_tokens(field: Field) -> bool:
    is_list = len(field.shape) == 1 and field.dtype.kind in "iu"
    return is_list and (isinstance(field.type, Tokens) or not holds_bytes(field))
