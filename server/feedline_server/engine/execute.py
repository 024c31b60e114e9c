"""Makes a batch: a pure function of the compiled pipeline and the Ask."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np

from feedline.errors import printable, printable_lines
from feedline.fields import Array, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout
from feedline.wire.rows import gather
from feedline_server.engine.asking import grown, rows_asked
from feedline_server.engine.draft import Allocate, Draft
from feedline_server.engine.dropping import drop_rows
from feedline_server.engine.packing import PackedReader
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.engine.slices import in_slices
from feedline_server.kernels.backend import Backend
from feedline_server.kinds.base import KINDS, rows_of
from feedline_server.plan.draws import Draws
from feedline_server.plan.homes import homes_of
from feedline_server.schema import FILE, Schema
from feedline_server.sources.base import Reading
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.context import Context
from feedline_server.system.refusing import Unsuited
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
    ids, positions, valid, ends = rows_asked(compiled, ask, answer := pb.Answer(), context)
    records = reader.records_at(ids, ask.epoch)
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
        reading = Reading(ahead, draws.words(1)[:, 0] if reader.runs_code else None, context)
        given = reader, records[rows], tools, context, compiled.footprint
        draft = Draft(*given, draws, reading, timing)
        read.run(draft)
        crashed = _crashes(ask, draft, compiled.program.source_schema)
        draft.failures.update(crashed)
        for stage in later:
            stage.run(draft)
        for name in compiled.as_levels:
            draft.columns[name].as_levels = True
        own = {name: column[rows] for name, column in labels.items()}
        room = allocate if len(draws.ids) == len(ids) else allocate_piece
        pieces.append(draft.render(compiled.schema, room, own))
        failures.update({rows.start + row: reason for row, reason in draft.failures.items()})
        crashes.update(rows.start + row for row in crashed)

    def allocate_piece(size: int) -> Array:
        layout.check_size(size + sum(len(each.buffer) for each in pieces))
        return np.empty(size, np.uint8)

    if isinstance(reader, PackedReader) and compiled.is_as_read:
        pieces.append(
            _in_place(reader, records, labels, allocate, Reading(ahead, None, context), timing)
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
    reader: PackedReader,
    records: Array,
    labels: dict[str, Array],
    allocate: Allocate,
    reading: Reading,
    timing: pb.Timing,
) -> layout.Packed:
    """Packed rows cost as much to copy as to make, so they are made in the outgoing buffer."""
    began, packed = time.perf_counter(), layout.pack(labels | reader.blanks(records), allocate)
    with as_data_errors():
        reader.read_into(layout.unpack(*packed), records, reading)
    timing.read += time.perf_counter() - began
    return packed


def _joined(pieces: list[layout.Packed], allocate: Allocate) -> layout.Packed:
    columns = [layout.unpack(*each) for each in pieces]
    counts = [len(each[layout.IDS]) for each in columns]
    return gather(columns, np.split(np.arange(sum(counts)), np.cumsum(counts[:-1])), allocate)


def _crashes(ask: pb.Ask, draft: Draft, schema: Schema) -> dict[int, str]:
    crashing = ask.crashing_ids
    known = np.flatnonzero(np.isin(draft.records, crashing)).tolist() if crashing else []
    crashes = dict.fromkeys(known, "it crashes or hangs the decoder")
    for name, field in schema.items() if ask.suspect else ():
        if field.encoding == FILE and KINDS[field.kind].is_spatial:
            for row, data in enumerate(rows_of(draft.columns[name])):
                draft.context.check()
                if row not in crashes and (crash := draft.tools.sandbox.crash_of(data.tobytes())):
                    crashes[row] = crash
    return crashes
