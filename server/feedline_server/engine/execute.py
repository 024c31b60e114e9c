"""Makes a batch: a pure function of the compiled pipeline and the request."""

from __future__ import annotations

import math
import time
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from feedline.errors import printable, printable_lines
from feedline.fields import Array, Csr, Ragged, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout
from feedline.wire.layout import Listed, WireColumn
from feedline.wire.rows import gather
from feedline.wire.urls import redacted
from feedline_server.draws import Draws
from feedline_server.engine.batch import Allocate, BadPartners, BatchState, in_slices
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.kernels.backend import Backend
from feedline_server.ordering.sampler import Rows, check_request, grown, homes_of
from feedline_server.sources.base import Reader, ReadOptions, WritesInPlace
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.context import Context
from feedline_server.system.refusing import Unsuited
from feedline_server.types.base import Encoding, Schema, rows_of
from feedline_server.types.spatial import PixelType
from feedline_server.usercode.policy import CodeFault


def make_batch(
    compiled: CompiledPipeline,
    request: pb.BatchRequest,
    allocate: Allocate,
    context: Context,
    backend: Backend | None = None,
) -> tuple[pb.BatchResponse, Array]:
    """The bytes are in the last buffer that `allocate` gave. Any earlier one is no longer used.

    `backend` stands in for the pipeline's own, such as to put a cache before it.
    """
    timing = (response := pb.BatchResponse()).timing
    check_request(request)
    with as_data_errors():
        reader, (ids, records, positions, valid, ends), held = compiled.rows(
            request, response, context
        )
    layout.check_size(len(ids) * compiled.dense_bytes)
    if request.HasField("part"):
        is_in = homes_of(records, request.part.homes) == request.part.index
        ids, records, positions = ids[is_in], records[is_in], positions[is_in]
        valid, ends = valid[is_in], offsets_of(is_in)[ends]
    labels = {layout.IDS: ids, layout.VALID: valid}
    if request.HasField("part"):
        labels[layout.POSITIONS] = positions
    if compiled.as_levels:
        labels[layout.MADE] = np.ones(len(ids), bool)
    drawn = positions if request.HasField("listed") else ids
    pieces: list[layout.Packed] = []
    failures: dict[int, str] = {}
    crashes: set[int] = set()
    wanted = [name for name in compiled.schema if name not in request.unwanted]
    tools = replace(compiled.tools, backend=backend) if backend else compiled.tools
    crashes_in = partial(_crashes, request, compiled.program.source_schema)

    def make_slice(rows: slice) -> None:
        bad_partners = BadPartners(crashes_in)
        draws, (read, *later) = (
            Draws(request.order.seed, request.epoch, drawn[rows]),
            compiled.program.stages,
        )
        options = ReadOptions(draws.words(1)[:, 0] if reader.info.runs_code else None, context)
        given = reader, records[rows], tools, context, compiled.footprint
        own = {name: column[rows] for name, column in labels.items()}
        room = allocate if len(draws.ids) == len(ids) else allocate_piece
        while True:
            batch = BatchState(*given, draws, options, timing, bad_partners=bad_partners)
            read.run(batch)
            batch.failures.update(crashed := crashes_in(batch))
            for stage in later:
                stage.run(batch)
            for name in compiled.as_levels:
                batch.columns[name].as_levels = True
            piece = batch.render(wanted, room, own)
            if not bad_partners.spoil_batch():
                break
        pieces.append(piece)
        failures.update({rows.start + row: reason for row, reason in batch.failures.items()})
        crashes.update(rows.start + row for row in crashed)

    def allocate_piece(size: int) -> Array:
        layout.check_size(size + sum(len(each.buffer) for each in pieces))
        return np.empty(size, np.uint8)

    if compiled.is_in_place:
        given = cast(WritesInPlace, reader), records, labels, allocate
        pieces.append(_in_place(*given, ReadOptions(context=context), timing))
    else:
        in_slices(reader, compiled.footprint, records, context, make_slice, compiled.is_costly)
    packed = pieces[0] if len(pieces) == 1 else _joined(pieces, allocate)

    del held
    if (
        request.order.budget
        and request.order.bucket_by in wanted
        and not compiled.shared.lengths[request.order.bucket_by].is_of_sound
    ):
        failures = grown(packed, request.order, ends) | failures
    if request.counts_tokens:
        with as_data_errors():
            response.step_tokens.extend(compiled.step_tokens(request, context))
    if failures:
        rows = Rows(ids, records, positions, valid, ends)
        report_failures(response, reader, rows, failures, crashes)
        kept = np.ones(len(ids), bool)
        kept[list(failures)] = False
        drop_rows(packed, compiled.schema, kept, request.keep_failed_rows)
        ends = ends if request.keep_failed_rows else offsets_of(kept)[ends]
    response.rows.extend(np.diff(ends, prepend=0).tolist())
    response.columns.extend(packed.columns)
    response.size = len(packed.buffer)
    return response, packed.buffer


def report_failures(
    response: pb.BatchResponse,
    reader: Reader,
    rows: Rows,
    failures: Mapping[int, str],
    crashes: Container[int] = (),
) -> None:
    for row, reason in sorted(failures.items()):
        if rows.valid[row]:  # A repeat that only pads is nobody's loss.
            response.failures.add(
                step=int(np.searchsorted(rows.ends, row, "right")),
                sample_id=int(rows.ids[row]),
                sample=printable(redacted(reader.name(int(rows.records[row])))),
                reason=printable_lines(redacted(reason)),
                crashed=row in crashes,
                position=int(rows.positions[row]),
                record=int(rows.records[row]),
                in_code=isinstance(reason, CodeFault),
                in_pipeline=isinstance(reason, Unsuited),
            )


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
        reader.read_into(layout.unpack(*packed), np.arange(len(records)), records, options)
    timing.read += time.perf_counter() - began
    return packed


def _joined(pieces: list[layout.Packed], allocate: Allocate) -> layout.Packed:
    columns = [layout.unpack(*each) for each in pieces]
    counts = [len(each[layout.IDS]) for each in columns]
    return gather(columns, np.split(np.arange(sum(counts)), np.cumsum(counts[:-1])), allocate)


def _crashes(request: pb.BatchRequest, schema: Schema, batch: BatchState) -> dict[int, str]:
    crashing = request.crashing_ids
    known = np.flatnonzero(np.isin(batch.records, crashing)).tolist() if crashing else []
    crashes = dict.fromkeys(known, "it crashes or hangs the decoder")
    for name, field in schema.items() if request.suspect else ():
        if field.encoding == Encoding.FILE and isinstance(field.item.type, PixelType):
            column, rows = batch.columns[name], np.arange(len(batch.records))
            if isinstance(column, Listed):
                column, rows = column.items, rows.repeat(column.counts)
            for row, data in zip(rows.tolist(), rows_of(column), strict=True):
                batch.context.check()
                if row not in crashes and (crash := batch.tools.sandbox.crash_of(data.tobytes())):
                    crashes[row] = crash
    return crashes


def drop_rows(packed: layout.Packed, schema: Schema, kept: Array, leave_blanks: bool) -> None:
    """With `leave_blanks` the other rows stay, as zeros or as empty. Each array keeps its place."""
    for described, column in zip(packed.columns, layout.unpack(*packed).values(), strict=True):
        if described.name in (layout.IDS, layout.POSITIONS) and leave_blanks:
            continue
        shape = schema[described.name].shape if described.name in schema else ()
        arrays = _kept_arrays(column, shape, kept, leave_blanks)
        for description, array in zip(described.arrays, arrays, strict=True):
            description.shape[:] = array.shape


def _kept_arrays(
    column: WireColumn, shape: tuple[int, ...], kept: Array, leave_blanks: bool
) -> list[Array]:
    rows = kept | leave_blanks
    if isinstance(column, Listed):
        items = _kept_arrays(column.items, shape, kept.repeat(column.counts), False)
        return [*items, _put(column.counts, (column.counts * kept)[rows])]
    if isinstance(column, Ragged):
        shapes = np.where(kept[:, None], column.shapes, np.maximum(shape, 0))[rows]
        return [_closed_up(column.values, column.offsets, kept), _put(column.shapes, shapes)]
    if isinstance(column, Csr):
        indptr = offsets_of((np.diff(column.indptr) * kept)[rows])
        arrays = [_closed_up(each, column.indptr, kept) for each in (column.data, column.indices)]
        return [*arrays, _put(column.indptr, indptr)]
    if leave_blanks:
        column[~kept] = 0
        return [column]
    _closed_up(column.reshape(-1), np.arange(len(column) + 1) * math.prod(column.shape[1:]), kept)
    return [column[: kept.sum()]]


def _put(room: Array, values: Array) -> Array:
    room[: len(values)], room[len(values) :] = values, 0
    return values


def _closed_up(values: Array, offsets: Array, kept: Array) -> Array:
    """Moves the kept rows of a flat array to its start. NumPy needs no copy for that."""
    edges, size = np.flatnonzero(np.diff(kept, prepend=False, append=False)), 0
    for start, stop in offsets[edges].reshape(-1, 2).tolist():
        values[size : size + stop - start] = values[start:stop]
        size += stop - start
    values[size:] = 0  # A bad sample's room may still hold what an earlier batch left there.
    return values[:size]


class ResponseStep(NamedTuple):
    """One of the steps of a response."""

    response: pb.BatchResponse
    buffer: Array
    number: int


def join(steps: Sequence[ResponseStep], allocate: Allocate) -> tuple[pb.BatchResponse, Array]:
    """Copies them, and gives what making them together would have."""
    joined, parts = pb.BatchResponse(), []
    for place, (response, buffer, number) in enumerate(steps):
        first, rows = sum(response.rows[:number]), response.rows[number]
        columns = layout.unpack(buffer, response.columns)
        parts.append({name: column[first : first + rows] for name, column in columns.items()})
        joined.rows.append(rows)
        joined.step_samples.extend(response.step_samples[number : number + 1])
        joined.step_sides.extend(response.step_sides[2 * number : 2 * number + 2])
        joined.step_tokens.extend(response.step_tokens[number : number + 1])
        joined.bookmarks.extend(response.bookmarks[number : number + 1])
        for failure in response.failures:
            if failure.step == number:
                joined.failures.append(failure)
                joined.failures[-1].step = place
        joined.notices.extend(response.notices)
        joined.timing.read += response.timing.read / len(response.rows)
        joined.timing.decode += response.timing.decode / len(response.rows)
        joined.timing.augment += response.timing.augment / len(response.rows)
    places = np.split(np.arange(sum(joined.rows)), np.cumsum(joined.rows[:-1], dtype=np.int64))
    packed = gather(parts, places, allocate)
    joined.columns.extend(packed.columns)
    joined.size = len(packed.buffer)
    return joined, packed.buffer
