"""`source.filter`: runs a user's function once on each sample, as the source is opened."""

from __future__ import annotations

from functools import partial

import numpy as np

from feedline.errors import DataError, SpecError, printable
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.v1.worker_pb2 import Timing
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState, Footprint, Tools, in_slices
from feedline_server.engine.compile import compile_fields
from feedline_server.engine.map_fields import with_inputs
from feedline_server.engine.stages import CallMap
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.sources.base import OpenContext, Reader, ReadOptions, opens
from feedline_server.sources.compose.subsets import runs_of_ids, selection
from feedline_server.types.base import Sparse, is_costly, listed
from feedline_server.usercode.policy import FILTER, Call, CodeFault

_AT_ONCE, _COSTLY_AT_ONCE = 4096, 64


@opens(pb.Filter)
def open_filter(source: pb.Filter, opening: OpenContext) -> Reader:
    part = opening.part(source.source)
    scan = _Scan(source, looked_at := opening.part_as_written(source.source, part), opening)
    count = _COSTLY_AT_ONCE if scan.is_costly else _AT_ONCE
    for ids in runs_of_ids(looked_at, f"filtering by {source.function}", opening, count):
        records = looked_at.info.ids.records_at(ids, 0)
        work = partial(scan.run, ids, records)
        in_slices(looked_at, scan.footprint, records, opening.context, work, scan.is_costly)
    if not len(kept := np.concatenate(scan.kept)):
        raise SpecError(
            f"filter({source.function}) keeps none of the {part.info.size} samples. It gets each "
            "field as a Map would: a class as its number, and text as a string"
            + "".join(f". Some cannot be read, such as {n}: {why}" for n, why in scan.faults[:1])
        )
    return selection(part, kept, left_out=[*part.info.left_out, *scan.faults])


class _Scan:
    def __init__(self, source: pb.Filter, reader: Reader, opening: OpenContext) -> None:
        for name in source.fields:
            if name not in reader.info.schema or isinstance(reader.info.schema[name].type, Sparse):
                raise SpecError(
                    f"filter cannot be given {name!r}, among {listed(reader.info.schema)}"
                )
        self._reader, self._context = reader, opening.context
        self._tools = Tools(CpuBackend(), Sandbox(), opening.runner, opening.storage)
        self._stages, read = compile_fields(
            source.source, source.fields, reader, self._tools, opening.context
        )
        self._reading = ReadOptions(ahead=True, context=opening.context, only=tuple(read))
        self.is_costly = reader.info.runs_code or is_costly(read)
        call = Call(source.function, role=FILTER, pickle=source.pickle)
        self._call = CallMap(with_inputs(call, read, source.fields), tuple(source.fields), ())
        self.footprint = Footprint()
        self.kept: list[Array] = []
        # The name and the fault of each sample that could not be given to the function.
        self.faults: list[tuple[str, str]] = []

    def run(self, ids: Array, records: Array, rows: slice) -> None:
        ids, records = ids[rows], records[rows]
        given = self._reader, records, self._tools, self._context, self.footprint
        batch = BatchState(*given, Draws(0, 0, ids), self._reading, Timing())
        for stage in self._stages:
            stage.run(batch)
        outcomes = self._call.outcomes(batch)
        for row, outcome in enumerate(outcomes):
            if isinstance(outcome, str):
                name = self._reader.name(int(records[row]))
                if isinstance(outcome, CodeFault) and row not in batch.failures:
                    sample = f"{printable(name)} (sample {ids[row]})"
                    raise DataError(f"a filter failed on {sample}: {outcome}. Fix that code")
                self.faults.append((name, outcome))
        self.kept.append(ids[[not isinstance(o, str) and bool(o[FILTER]) for o in outcomes]])
