"""Goes once through a source's documents, and keeps their counts of tokens, or the tokens too.

They are kept in pieces, each an index of its own, so a scan that is stopped loses only one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import DataError, printable
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1.worker_pb2 import Timing
from feedline_server.codecs.tokenizer import Tokenizer, texts_in
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState, Footprint, Tools
from feedline_server.engine.stages import Adapt, Open, Read
from feedline_server.jit.hashing import keys_of
from feedline_server.jit.native import copy_runs
from feedline_server.sources.base import Reader, ReadOptions, read_sizes
from feedline_server.sources.formats.indexed import RowsByFile
from feedline_server.storage import index
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context
from feedline_server.types.audio import rate_names
from feedline_server.types.base import Field, Schema, as_ragged, is_file
from feedline_server.types.json_arrays import adapted
from feedline_server.usercode.policy import CodeFault

# Of text, or of tokens as they are read.
PIECE_BYTES, _BYTES_AT_ONCE = 32 << 20, 2 << 20
_FIRST_AT_ONCE, _MOST_AT_ONCE, _MOST_OF_CODE_AT_ONCE = 16, 1 << 16, 256
_BYTES_PER_DOCUMENT = 16


class TokenScan:
    """`field` is as the source declares it. It holds tokens, or text for the `tokenizer`."""

    def __init__(
        self, reader: Reader, field: Field, tokenizer: Tokenizer | None, keeps_tokens: bool
    ) -> None:
        self._reader, self._field, self._tokenizer = reader, field, tokenizer
        self._keeps_tokens = keeps_tokens
        is_narrow = tokenizer is not None and tokenizer.largest < 1 << 16
        self._dtype = np.dtype(np.uint16 if is_narrow else np.int32 if tokenizer else field.dtype)
        self._at_once = _FIRST_AT_ONCE

    def run(
        self, activity: Activity, context: Context, spend: Callable[[int], None] = lambda _: None
    ) -> None:
        """`spend` is told of the bytes that are about to be worked on, and may raise."""
        reader, pieces, first = self._reader, [], 0
        records = reader.info.ids.records_of(None)
        doing = "tokenizing" if self._tokenizer else "reading the tokens of"
        source = [
            reader.name(int(records[0])),
            reader.info.arguments,
            reader.info.fingerprint,
            self._field.name,
        ]
        identity = [
            "token scan",
            *source,
            self._tokenizer and self._tokenizer.digest,
            self._keeps_tokens,
        ]
        with activity.stage(
            printable(f"{doing} documents, from {source[0]}"), len(records), "samples"
        ):
            while first < len(records):
                build = partial(self._piece, records[first:], activity, context, spend)
                before = activity.snapshot().done
                # What users' code gives may change unseen, so it is not kept.
                piece = (
                    build()
                    if reader.info.runs_code
                    else index.cached([*identity, first], reader.info.stamp, build, activity)
                )
                pieces.append(piece)
                first += len(piece["offsets"]) - 1
                activity.advance(
                    max(0, len(piece["offsets"]) - 1 - (activity.snapshot().done - before)),
                    "samples",
                )
        self._records = None if len(records) == reader.info.ids.record_count else records
        self._firsts = offsets_of(np.array([len(each["offsets"]) - 1 for each in pieces]))
        self._offsets = RowsByFile([each["offsets"] for each in pieces])
        self._lasts = RowsByFile([each["lasts"] for each in pieces])
        self.change: str = max(each["change"] for each in pieces)
        self._tokens = [each["tokens"] for each in pieces]
        self._addresses = np.array([each.ctypes.data for each in self._tokens])
        # The same however the pieces are cut.
        self.checksum: int = sum(each["checksum"] for each in pieces) % (1 << 64)
        self.bad_records = np.concatenate([each["bad"] for each in pieces])
        self.faults: list[list[str]] = [fault for each in pieces for fault in each["faults"]]
        del self._reader

    def lengths(self, records: Array) -> Array:
        pieces, rows = self._places(records)
        lengths: Array = self._offsets.take(pieces, rows + 1) - self._offsets.take(pieces, rows)
        return lengths

    def ends_in(self, records: Array, token: int) -> Array:
        """For a scan that keeps no tokens."""
        found: Array = self._lasts.take(*self._places(records)) == token
        return found

    def read(self, records: Array, spans: Array) -> Array:
        """Of each document, the tokens from a first one for a count, all end to end."""
        pieces, rows = self._places(records)
        size, firsts = self._dtype.itemsize, self._offsets.take(pieces, rows) + spans[:, 0]
        tokens = np.empty(spans[:, 1].sum(), self._dtype)
        copy_runs(
            self._addresses[pieces] + size * firsts, size * spans[:, 1], tokens.view(np.uint8)
        )
        return tokens

    def _places(self, records: Array) -> tuple[Array, Array]:
        numbers = records if self._records is None else np.searchsorted(self._records, records)
        pieces = np.searchsorted(self._firsts, numbers, "right") - 1
        return pieces, numbers - self._firsts[pieces]

    def _piece(
        self, records: Array, activity: Activity, context: Context, spend: Callable[[int], None]
    ) -> index.Index:
        """Of as many of the first records as fill it."""
        reader, most = (
            self._reader,
            _MOST_OF_CODE_AT_ONCE if self._reader.info.runs_code else _MOST_AT_ONCE,
        )
        lengths, kept, lasts = list[Array](), [np.empty(0, self._dtype)], [np.empty(0, np.int64)]
        faults: dict[int, str] = {}
        done = size = checksum = 0
        while done < len(records) and size < PIECE_BYTES:
            context.check()
            own = records[done : done + self._at_once]
            tokens, failures, taken = self._read(own, context, spend)
            lengths.append(tokens.shapes[:, 0])
            if self._keeps_tokens:
                kept.append(tokens.values.astype(self._dtype))
                checksum += _checksum(tokens, own)
            else:  # The -1 is for a document with no tokens.
                places = np.where(lengths[-1], tokens.offsets[1:], 0) - 1
                lasts.append(np.append(tokens.values.astype(np.int64), -1)[places])
            faults |= {int(own[row]): reason for row, reason in sorted(failures.items())}
            done, size = done + len(own), size + taken
            self._at_once = max(1, min(4 * len(own), len(own) * _BYTES_AT_ONCE // taken, most))
            activity.advance(len(own), "samples")
        return {
            "offsets": offsets_of(np.concatenate(lengths)),
            "tokens": np.concatenate(kept),
            "lasts": np.concatenate(lasts),
            "checksum": checksum,
            "change": self._tokenizer.change if self._tokenizer else "",
            "bad": np.array(list(faults), np.int64),
            "faults": [[reader.name(record), reason] for record, reason in faults.items()],
        }

    def _read(
        self, records: Array, context: Context, spend: Callable[[int], None]
    ) -> tuple[Ragged, dict[int, str], int]:
        """The documents' tokens, of which a bad one has none, and how many bytes were read."""
        field = self._field
        samples = self._reader.read(records, ReadOptions(True, context=context, only=[field.name]))
        refuse_faults_of_code(self._reader, records, samples.failures)
        stored: Any = adapted(field, samples.columns[field.name], failures := samples.failures)
        column = as_ragged(stored)
        spend(size := column.values.nbytes + _BYTES_PER_DOCUMENT * len(records))
        if self._tokenizer is not None:
            texts = texts_in(column, field.name, failures, is_file(field))
            column = self._tokenizer.encode_on_all_cores(texts, failures)
        if failures:
            is_sound = np.isin(np.arange(len(records)), list(failures), invert=True)
            values = column.values[np.repeat(is_sound, np.diff(column.offsets))]
            column = Ragged(values, column.shapes * is_sound[:, None])
        return column, failures, size


def refuse_faults_of_code(reader: Reader, records: Array, failures: dict[int, str]) -> None:
    """Another worker might not meet the same fault, and would then plan other batches."""
    for row, reason in failures.items():
        if isinstance(reason, CodeFault):
            raise DataError(
                f"{printable(reader.name(int(records[row])))} must be read to plan the batches, "
                f"and {reason}\nFix that code, or leave the sample out with `select`"
            )


def _checksum(tokens: Ragged, records: Array) -> int:
    values = np.ascontiguousarray(tokens.values, np.int64)
    addresses = values.ctypes.data + 8 * tokens.offsets[:-1]
    keys = b"".join(keys_of(addresses, 8 * tokens.shapes[:, 0], records))
    return int(np.frombuffer(keys, np.uint64).sum())


_PIECE_SAMPLES, _SAMPLES_AT_ONCE, _SOUND_BYTES_AT_ONCE = 4096, 128, 32 << 20
# A bad file is kept as having no length, so the key must change when more files become readable.
_KEY = "durations 2"


class DurationScan:
    """`field` is as it is opened, and `schema` is the source's."""

    def __init__(self, reader: Reader, field: Field, schema: Schema, tools: Tools) -> None:
        self._reader, self._field, self._tools = reader, field, tools
        self._schema = {
            n: f for n, f in schema.items() if n in (field.name, *rate_names(field.name))
        }

    def run(self, activity: Activity, context: Context) -> None:
        reader, pieces = self._reader, []
        self._records = records = reader.info.ids.records_of(None)
        source = [
            reader.name(int(records[0])),
            reader.info.arguments,
            reader.info.fingerprint,
            self._field.name,
        ]
        with activity.stage(
            printable(f"measuring sounds, from {source[0]}"), len(records), "samples"
        ):
            for first in range(0, len(records), _PIECE_SAMPLES):
                build = partial(self._piece, records[first:][:_PIECE_SAMPLES], activity, context)
                # What users' code gives may change unseen, so it is not kept.
                kept = partial(
                    index.cached, [_KEY, *source, first], reader.info.stamp, build, activity
                )
                pieces.append((build if reader.info.runs_code else kept)()["headers"])
                activity.advance(
                    max(0, first + len(pieces[-1]) - activity.snapshot().done), "samples"
                )
        self._headers = np.concatenate(pieces)

    def rates_and_lengths(self, records: Array) -> tuple[Array, Array]:
        """A bad sample has no length."""
        rates, lengths = self._headers[np.searchsorted(self._records, records)].T
        return rates, lengths

    def _piece(self, records: Array, activity: Activity, context: Context) -> index.Index:
        headers, first = np.empty((len(records), 2), np.int64), 0
        options = ReadOptions(True, context=context, only=tuple(self._schema))
        while len(own := records[first : first + _SAMPLES_AT_ONCE]):
            own = own[
                : 1 + np.searchsorted(read_sizes(self._reader, own).cumsum(), _SOUND_BYTES_AT_ONCE)
            ]
            given = self._reader, own, self._tools, context, Footprint()
            batch = BatchState(*given, Draws(0, 0, own), options, Timing())
            for stage in (
                Read(),
                Adapt(tuple(self._schema.values())),
                Open(self._field, self._schema),
            ):
                stage.run(batch)
            refuse_faults_of_code(self._reader, own, batch.failures)
            sounds = batch.columns[self._field.name]
            headers[first:][: len(own)] = np.column_stack([sounds.rates, sounds.lengths])
            headers[first:][list(batch.failures)] = 1, 0
            first += len(own)
            activity.advance(len(own), "samples")
        return {"headers": headers}
