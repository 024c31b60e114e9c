"""Goes once through the headers of a source's sounds, and keeps each one's length and rate.

They are kept in pieces, each an index of its own, so a scan that is stopped loses only one.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from feedline.errors import printable
from feedline.fields import Array
from feedline.v1.worker_pb2 import Timing
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState, Footprint, Tools
from feedline_server.engine.stages import Adapt, Open, Read
from feedline_server.engine.token_scan import refuse_faults_of_code
from feedline_server.sources.base import Reader, ReadOptions, read_sizes
from feedline_server.storage import index
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context
from feedline_server.types.audio import rate_names
from feedline_server.types.base import Field, Schema

_PIECE_SAMPLES, _SAMPLES_AT_ONCE, _BYTES_AT_ONCE = 4096, 128, 32 << 20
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
            own = own[: 1 + np.searchsorted(read_sizes(self._reader, own).cumsum(), _BYTES_AT_ONCE)]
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
