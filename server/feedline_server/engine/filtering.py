"""`source.filter`: runs a user's function once on each sample, and keeps which it has passed."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from feedline.errors import DataError, SpecError, printable
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.digest import digest
from feedline_server.engine.batch import BatchState
from feedline_server.engine.compile import compile_fields
from feedline_server.engine.map_fields import with_inputs
from feedline_server.engine.passes import Done, Scan, each_unit
from feedline_server.engine.prepare import tools_for
from feedline_server.engine.source_fields import source_schema
from feedline_server.engine.stages import CallMap
from feedline_server.ordering.records import KeptRuns
from feedline_server.sources.base import NoSamplesError, OpenContext, Reader, Unit, opens
from feedline_server.sources.compose.subsets import Wrapper, selection
from feedline_server.storage.arrays import arrays_of, wholes_of
from feedline_server.storage.index import Index
from feedline_server.types.base import Sparse, is_costly, listed
from feedline_server.usercode.policy import FILTER, Call, CodeFault

_AT_ONCE = 4096
# Of the samples that cannot be read: how many a piece names, and how many the source does.
_MOST_NAMED = 100


@opens(pb.Filter)
def open_filter(source: pb.Filter, opening: OpenContext) -> Reader:
    part = opening.part(source.source)
    # A large source's ids are looked up as they are needed. Any other's fingerprint has them all.
    is_large = part.info.placement.is_relaid and part.info.ids.is_ascending
    done = _Filtering(source, opening.part_as_written(source.source, part), opening, is_large).run()
    found = [(u, piece.values) for u, piece in zip(done.units, done.pieces, strict=True) if piece]
    places = [(unit.first + row, why) for unit, each in found for row, why in each["faults"]]
    faults = [(part.name(record), why) for record, why in places[:_MOST_NAMED]]
    if not any(each["kept"] for _, each in found):
        raise (NoSamplesError if opening.storage.has_some_files else SpecError)(
            f"filter({source.function}) keeps none of the {part.info.size} samples. It gets each "
            "field as a Map would: a class as its number, and text as a string"
            + "".join(f". Some cannot be read, such as {n}: {why}" for n, why in faults[:1])
        )
    changes: dict[str, Any] = {
        "left_out": [*part.info.left_out, *faults],
        "more_left_out": part.info.more_left_out + sum(e["bad"] for _, e in found) - len(faults),
    }
    if is_large:
        return _looked_up(part, done, opening, changes)
    wholes = wholes_of(opening.storage, list(filter(None, done.pieces)))
    kept = np.concatenate(
        [u.first + own["rows"] for (u, _), own in zip(found, wholes, strict=True)]
    )
    records = part.info.ids.records_at(np.arange(part.info.size), 0)
    return selection(part, np.flatnonzero(np.isin(records, kept)), **changes)


def _looked_up(part: Reader, done: Done, opening: OpenContext, changes: dict[str, Any]) -> Reader:
    kept = [(each.values["kept"], each.header.digest) if each else (0, "") for each in done.pieces]
    starts, before = [], 0
    for piece in filter(None, done.pieces):
        starts.append(before + np.array(piece.values["blocks"], np.int64))
        before += piece.values["kept"]
    take = arrays_of(opening.storage, done.pieces)["rows"].take
    blocks = np.unique(np.concatenate([[0, before], *starts]))
    ids = KeptRuns(part.info.ids, done.firsts, kept, take, blocks)
    fingerprint = digest(part.info.fingerprint.encode(), repr(kept).encode())
    return Wrapper(part, ids=ids, fingerprint=fingerprint, **changes)


class _Filtering:
    def __init__(
        self, source: pb.Filter, reader: Reader, opening: OpenContext, is_large: bool
    ) -> None:
        for name in source.fields:
            if name not in reader.info.schema or isinstance(reader.info.schema[name].type, Sparse):
                raise SpecError(
                    f"filter cannot be given {name!r}, among {listed(reader.info.schema)}"
                )
        self._source, self._reader, self._is_large = source, reader, is_large
        self._blocks = reader.info.placement.blocks if is_large else None
        schema, context = source_schema(source.source, reader, opening.context), opening.context
        call = Call(source.function, role=FILTER, pickle=source.pickle)
        stages, read, *_ = compile_fields(
            schema, source.fields, (), reader, tools_for(opening), context
        )
        self._tools = tools = tools_for(opening, [call])
        self._call = CallMap(with_inputs(call, read, source.fields), tuple(source.fields), ())
        self._scan = Scan(reader, stages, read, tools, context, is_costly(read))
        self._read = read
        self._work = digest(repr([self._call.call, read, tools.runner.digest]).encode())

    def run(self) -> Done:
        def work_of(unit: Unit) -> object:
            return [self._work, digest(self._block_starts(unit) - unit.first)]

        given = self._reader, list(self._read), "filter", work_of, self._build, self._tools.storage
        try:
            return each_unit(*given, f"filtering by {self._source.function}", is_exact=True)
        finally:
            self._scan.finish()

    def _block_starts(self, unit: Unit) -> Array:
        if self._blocks is None:
            return np.empty(0, np.int64)
        return self._blocks[slice(*np.searchsorted(self._blocks, [unit.first, unit.stop]))]

    @functools.cached_property
    def _first_ids(self) -> tuple[Array, Array]:
        """The records, and the first id of each, which seeds the function."""
        info = self._reader.info
        return np.unique(info.ids.records_at(np.arange(info.size), 0), return_index=True)

    def _build(self, unit: Unit, records: Array) -> Index:
        def take(batch: BatchState) -> None:
            outcomes = self._call.outcomes(batch)
            for row, outcome in enumerate(outcomes):
                if isinstance(outcome, CodeFault):
                    sample = f"{printable(batch.name_of(row))} (sample {batch.draws.ids[row]})"
                    raise DataError(f"a filter failed on {sample}: {outcome}. Fix that code")
                if isinstance(outcome, str):
                    faults.append((int(batch.records[row]) - unit.first, str(outcome)))
            is_kept = [not isinstance(each, str) and bool(each[FILTER]) for each in outcomes]
            kept.append(batch.records[is_kept])

        kept: list[Array] = []
        faults: list[tuple[int, str]] = []
        ids = records
        if not self._is_large:
            every, firsts = self._first_ids
            ids = firsts[np.searchsorted(every, records)]
        self._scan.batches(unit, records, take, ids, _AT_ONCE)
        blocks = np.searchsorted(passed := np.concatenate(kept), self._block_starts(unit))
        index = {"rows": passed - unit.first, "kept": len(passed), "blocks": blocks.tolist()}
        return self._scan.marked(index | {"faults": faults[:_MOST_NAMED], "bad": len(faults)})
