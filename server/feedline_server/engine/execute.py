"""Makes a batch: a pure function of the compiled pipeline and the Ask."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np

from feedline.errors import printable, printable_lines
from feedline.fields import Array, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout
from feedline.wire.layout import Listed
from feedline.wire.rows import gather
from feedline_server.draws import Draws
from feedline_server.engine.batch import Allocate, BatchState, in_slices
from feedline_server.engine.dropping import drop_rows
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.kernels.backend import Backend
from feedline_server.ordering.homes import homes_of
from feedline_server.ordering.sampler import grown
from feedline_server.sources.base import ReadOptions, WritesInPlace
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.context import Context
from feedline_server.system.refusing import Unsuited
from feedline_server.types.base import Encoding, Schema, rows_of
from feedline_server.types.spatial import PixelType
from feedline_server.usercode.policy import CodeFault


def make_batch(
    compiled: CompiledPipeline,
    ask: pb.Ask,
    allocate: Allocate,
    context: Context,
    backend: Backend | None = None,
) -> tuple[pb.Answer, Array]:
    """The bytes are in the last buffer that `allocate` gave. Any earlier one is no longer used.

    `backend` stands in for the pipeline's own, such as to put a cache before it.
    """
    reader, timing = compiled.reader, pb.Timing()
    with as_data_errors():
        ids, positions, valid, ends = compiled.sampler.rows(ask, answer := pb.Answer(), context)
    layout.check_size(len(ids) * compiled.dense_bytes)
    records = reader.info.ids.records_at(ids, ask.epoch)
    if ask.HasField("part"):
        is_in = homes_of(records, ask.part.homes) == ask.part.index
        ids, records, positions = ids[is_in], records[is_in], positions[is_in]
        valid, ends = valid[is_in], offsets_of(is_in)[ends]
    labels = {layout.IDS: ids, layout.VALID: valid}
    if ask.HasField("part"):
        labels[layout.POSITIONS] = positions
    if compiled.as_levels:
        labels[layout.MADE] = np.ones(len(ids), bool)
    pieces: list[layout.Packed] = []
    failures: dict[int, str] = {}
    crashes: set[int] = set()
    tools = replace(compiled.tools, backend=backend) if backend else compiled.tools
    ahead = bool(ask.order.shuffle_block) or not ask.order.shuffle

    def make_slice(rows: slice) -> None:
        draws, (read, *later) = Draws(ask.order.seed, ask.epoch, ids[rows]), compiled.program.stages
        options = ReadOptions(
            ahead, draws.words(1)[:, 0] if reader.info.runs_code else None, context
        )
        given = reader, records[rows], tools, context, compiled.footprint
        batch = BatchState(*given, draws, options, timing)
        read.run(batch)
        crashed = _crashes(ask, batch, compiled.program.source_schema)
        batch.failures.update(crashed)
        for stage in later:
            stage.run(batch)
        for name in compiled.as_levels:
            batch.columns[name].as_levels = True
        own = {name: column[rows] for name, column in labels.items()}
        room = allocate if len(draws.ids) == len(ids) else allocate_piece
        pieces.append(batch.render(compiled.schema, room, own))
        failures.update({rows.start + row: reason for row, reason in batch.failures.items()})
        crashes.update(rows.start + row for row in crashed)

    def allocate_piece(size: int) -> Array:
        layout.check_size(size + sum(len(each.buffer) for each in pieces))
        return np.empty(size, np.uint8)

    if compiled.is_as_read and isinstance(reader, WritesInPlace):
        pieces.append(
            _in_place(reader, records, labels, allocate, ReadOptions(ahead, None, context), timing)
        )
    else:
        in_slices(reader, compiled.footprint, records, context, make_slice, compiled.is_costly)
    packed = pieces[0] if len(pieces) == 1 else _joined(pieces, allocate)

    answer.timing.CopyFrom(timing)
    if ask.order.budget and not compiled.shared.lengths[ask.order.bucket_by].is_of_sound:
        failures = grown(packed, ask.order, ends) | failures
    kept = np.ones(len(ids), bool)
    for row, reason in sorted(failures.items()):
        kept[row] = False
        if valid[row]:  # A repeat that only pads is nobody's loss.
            answer.failures.add(
                step=int(np.searchsorted(ends, row, "right")),
                sample_id=int(ids[row]),
                sample=printable(reader.name(int(records[row]))),
                reason=printable_lines(reason),
                crashed=row in crashes,
                position=int(positions[row]),
                record=int(records[row]),
                in_code=isinstance(reason, CodeFault),
                in_pipeline=isinstance(reason, Unsuited),
            )
    if failures:
        drop_rows(packed, compiled.schema, kept, ask.keep_failed_rows)
        ends = ends if ask.keep_failed_rows else offsets_of(kept)[ends]
    answer.rows.extend(np.diff(ends, prepend=0).tolist())
    answer.columns.extend(packed.columns)
    answer.size = len(packed.buffer)
    return answer, packed.buffer


def _in_place(
    reader: WritesInPlace,
    records: Array,
    labels: dict[str, Array],
    allocate: Allocate,
    options: ReadOptions,
    timing: pb.Timing,
) -> layout.Packed:
    """Makes the samples in the outgoing buffer."""
    began, packed = time.perf_counter(), layout.pack(labels | reader.blanks(records), allocate)
    with as_data_errors():
        reader.read_into(layout.unpack(*packed), records, options)
    timing.read += time.perf_counter() - began
    return packed


def _joined(pieces: list[layout.Packed], allocate: Allocate) -> layout.Packed:
    columns = [layout.unpack(*each) for each in pieces]
    counts = [len(each[layout.IDS]) for each in columns]
    return gather(columns, np.split(np.arange(sum(counts)), np.cumsum(counts[:-1])), allocate)


def _crashes(ask: pb.Ask, batch: BatchState, schema: Schema) -> dict[int, str]:
    crashing = ask.crashing_ids
    known = np.flatnonzero(np.isin(batch.records, crashing)).tolist() if crashing else []
    crashes = dict.fromkeys(known, "it crashes or hangs the decoder")
    for name, field in schema.items() if ask.suspect else ():
        if field.encoding == Encoding.FILE and isinstance(field.item.type, PixelType):
            column, rows = batch.columns[name], np.arange(len(batch.records))
            if isinstance(column, Listed):
                column, rows = column.items, rows.repeat(column.counts)
            for row, data in zip(rows.tolist(), rows_of(column), strict=True):
                batch.context.check()
                if row not in crashes and (crash := batch.tools.sandbox.crash_of(data.tobytes())):
                    crashes[row] = crash
    return crashes
