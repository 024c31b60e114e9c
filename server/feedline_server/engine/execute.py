"""Makes a batch: a pure function of the compiled and the Ask."""

from __future__ import annotations

import itertools
import math

import numpy as np

from feedline.errors import SpecError, printable, printable_lines
from feedline.fields import Array, Column, Csr, Ragged, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout, limits, shards
from feedline.wire.arguments import check_range
from feedline.wire.rows import gather
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.engine.compile import CompiledPipeline
from feedline_server.engine.stages import Allocate
from feedline_server.plan.draws import Draws
from feedline_server.plan.homes import homes_of
from feedline_server.sources.base import Samples
from feedline_server.storage.objects import reading_ahead
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.context import Context


def make_batch(
    compiled: CompiledPipeline, ask: pb.Ask, allocate: Allocate, context: Context
) -> tuple[pb.Answer, Array]:
    """The bytes are in the last buffer that `allocate` gave. Any earlier one is no longer used."""
    reader, timing = compiled.reader, pb.Timing()
    ends = _step_ends(ask, compiled)
    positions = shards.positions_in(ask.bounds, ask.shards, ask.num_shards)
    with as_data_errors():
        ids = compiled.ids_at(ask.order, ask.epoch, positions, context)
    if ask.HasField("part"):
        is_in = homes_of(ids, ask.part.homes) == ask.part.index
        ids, positions, ends = ids[is_in], positions[is_in], offsets_of(is_in)[ends]
    labels = {layout.IDS: ids, layout.VALID: positions < reader.size}
    if ask.HasField("part"):
        labels[layout.POSITIONS] = positions
    pieces: list[layout.Packed] = []
    failures: dict[int, str] = {}
    crashes: set[int] = set()

    def make_slice(rows: slice) -> None:
        draws = Draws(ask.order.seed, ask.epoch, ids[rows])
        with (
            as_data_errors(),
            reading_ahead(bool(ask.order.shuffle_block) or not ask.order.shuffle),
        ):
            samples = reader.draw(draws.ids, draws.words(1)[:, 0], context, timing)
        crashed = _crashes(ask, draws.ids, samples, compiled.tools.sandbox, context)
        samples.failures.update(crashed)
        plan = compiled.stages.plan(samples, draws, context, timing)
        own = {name: column[rows] for name, column in labels.items()}
        room = allocate if len(draws.ids) == len(ids) else allocate_piece
        pieces.append(plan.render(own, compiled.tools.backend, context.run, room, timing))
        failures.update({rows.start + row: reason for row, reason in plan.failures.items()})
        crashes.update(rows.start + row for row in crashed)

    def allocate_piece(size: int) -> Array:
        layout.check_size(size + sum(len(each.buffer) for each in pieces))
        return np.empty(size, np.uint8)

    if compiled.is_costly:
        compiled.in_slices(ids, context, make_slice)
    else:
        make_slice(slice(0, len(ids)))
    packed = pieces[0] if len(pieces) == 1 else _joined(pieces, allocate)

    answer = pb.Answer(timing=timing)
    kept = np.ones(len(ids), bool)
    for row, reason in sorted(failures.items()):
        kept[row] = False
        if positions[row] < reader.size:  # A repeat that only pads is nobody's loss.
            answer.failures.add(
                step=int(np.searchsorted(ends, row, "right")),
                sample_id=int(ids[row]),
                sample=printable(reader.name(int(ids[row]))),
                reason=printable_lines(reason),
                crashed=row in crashes,
                position=int(positions[row]),
            )
    if failures:
        packed = layout.pack(_without(packed, compiled, kept, ask.keep_failed_rows), allocate)
        ends = ends if ask.keep_failed_rows else offsets_of(kept)[ends]
    answer.rows.extend(np.diff(ends, prepend=0).tolist())
    answer.columns.extend(packed.columns)
    answer.size = len(packed.buffer)
    return answer, packed.buffer


def _joined(pieces: list[layout.Packed], allocate: Allocate) -> layout.Packed:
    columns = [layout.unpack(*each) for each in pieces]
    counts = [len(each[layout.IDS]) for each in columns]
    return gather(columns, np.split(np.arange(sum(counts)), np.cumsum(counts[:-1])), allocate)


def _step_ends(ask: pb.Ask, compiled: CompiledPipeline) -> Array:
    """Checks the Ask before any work, and returns the row at which each step ends."""
    check_range("the number of steps", len(ask.bounds) - 1, 1, limits.STEPS_PER_ASK)
    check_range("num_shards", ask.num_shards, 1, limits.SHARDS)
    check_range("contiguous_shards", ask.order.contiguous_shards, 0, limits.SHARDS)
    if ask.HasField("part"):
        check_range("the number of parts", len(ask.part.homes), 1, limits.PARTS)
        check_range("a part's index", ask.part.index, 0, len(ask.part.homes) - 1)
    for values, stop in ((ask.bounds, 1 << 62), (ask.shards, ask.num_shards)):
        if any(a >= b for a, b in itertools.pairwise([*values, stop])):
            raise SpecError("an Ask's bounds and shards must ascend, and be in range")
    counts = shards.count_before(ask.bounds, ask.shards, ask.num_shards)
    samples = int(counts[-1] - counts[0])
    check_range("the batch size", samples, 0, limits.BATCH_SIZE)
    dense = [field for field in compiled.fields.values() if field.form == pb.FORM_DENSE]
    layout.check_size(samples * sum(math.prod(f.shape) * np.dtype(f.dtype).itemsize for f in dense))
    ends: Array = counts[1:] - counts[0]
    return ends


def _crashes(
    ask: pb.Ask, ids: Array, samples: Samples, sandbox: Sandbox, context: Context
) -> dict[int, str]:
    known = np.flatnonzero(np.isin(ids, ask.crashing_ids)).tolist() if ask.crashing_ids else []
    crashes = dict.fromkeys(known, "it crashes or hangs the decoder")
    for encoded in (samples.images, samples.masks) if ask.suspect else ():
        for row, data in enumerate(encoded or ()):
            context.check()
            if row not in crashes and isinstance(data, bytes) and (crash := sandbox.crash_of(data)):
                crashes[row] = crash
    return crashes


def _without(
    packed: layout.Packed, compiled: CompiledPipeline, kept: Array, leave_blanks: bool
) -> dict[str, Column]:
    """Copies of the columns, with the failed rows taken out, or left as zeros or as empty."""
    columns, rows = layout.unpack(*packed), kept | leave_blanks
    for name, column in columns.items():
        if isinstance(column, Ragged):
            values = column.values[np.repeat(kept, np.diff(column.offsets))]
            empty = np.maximum(compiled.fields[name].shape, 0)
            columns[name] = Ragged(values, np.where(kept[:, None], column.shapes, empty)[rows])
        elif not isinstance(column, Csr):  # No source of those has samples that can fail.
            if name not in (layout.IDS, layout.POSITIONS):
                column[~kept] = 0
            columns[name] = column[rows]
    return columns
