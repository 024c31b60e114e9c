"""Mosaics: finds each sample's three partners, reads them, and joins their columns to its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline.fields import Array, offsets_of
from feedline_server.draws import Draws
from feedline_server.engine.batch import BatchState, Footprint
from feedline_server.engine.stages import Place, PlanScene, Stage, spatial_columns
from feedline_server.ops.base import PlannedOp
from feedline_server.ops.scenes import Mosaic
from feedline_server.ordering.order import permute
from feedline_server.ordering.records import IdMap, by_part
from feedline_server.sources.base import Reader, read_sizes, readers_in
from feedline_server.types.base import Renderer, SpatialColumn
from feedline_server.types.tiles import Canvas, Tiles, detached
from feedline_server.usercode.forms import COPIES

_PARTNERS = 3
# A sample draws this many, and takes the first three that are sound and differ from it.
_CANDIDATES = 16


@dataclass(frozen=True)
class PlanMosaic:
    """Draws a Mosaic, or an op that holds one."""

    op: PlannedOp[Any]
    place: Place
    # Those before it, which the partners go through too. The first reads them.
    stages: tuple[Stage, ...]
    is_stream: bool

    def run(self, batch: BatchState) -> None:
        assert batch.scope is not None and batch.scope.geometry is not None
        self.op.apply(batch.scope.geometry, batch.draws.at(*self.place), _Scene(batch, self))


@dataclass
class _Held:
    """The bytes that a batch's mosaics have taken."""

    footprint: Footprint
    rows: int
    size: int = 0

    def expect(self, size: int) -> None:
        self.size += size
        self.footprint.expect(self.size // COPIES, self.rows)  # These are never copied.


@dataclass
class _Scene(PlanScene):
    stage: PlanMosaic

    def make_mosaic(self, op: Mosaic, draws: Draws) -> None:
        batch, scope = self.batch, self.batch.scope
        assert scope is not None and scope.geometry is not None
        geometry, count = scope.geometry, len(batch.records)
        rows = np.setdiff1d(np.flatnonzero(geometry.active), list(batch.failures)).astype(np.int64)
        held, centres = _Held(batch.footprint, count), op.centres(draws)
        is_untouched = ~geometry.active & (not geometry.transforms)

        alone, columns = scope.fork(), spatial_columns(batch)
        assert alone.geometry is not None
        alone.geometry.active = geometry.active
        own = {name: detached(column, alone) for name, column in columns.items()}
        corners = op.place(alone.geometry, centres, np.zeros(count, np.int64))
        alone.geometry.fixed_size = None  # Those that get no mosaic keep their sizes.

        others, owners = self._partners(op, rows, draws, held), rows.repeat(_PARTNERS)
        assert others.scope is not None and others.scope.geometry is not None
        quarters = np.tile(np.arange(1, _PARTNERS + 1), len(rows))
        placed = op.place(others.scope.geometry, centres[owners], quarters)
        partners = Tiles(spatial_columns(others), owners, placed)

        canvas = Canvas(
            Tiles(own, np.arange(count), corners), partners, op.fill, is_untouched, held.expect
        )
        renderer = Renderer(batch.tools.backend, batch.context.run, batch.timing)
        geometry.sizes, geometry.origin = alone.geometry.sizes, op.origin
        for name in columns:
            batch.columns[name] = joined = canvas.joined(name, scope, renderer)
            assert isinstance(joined, SpatialColumn)
            scope.columns[name] = joined
        # It changes nothing, but tells each column that an op has decided its size.
        geometry.crop_or_pad(np.zeros(2, np.int64), op.canvas)

    def _partners(self, op: Mosaic, rows: Array, draws: Draws, held: _Held) -> BatchState:
        """Three for each of these rows, after the ops so far. Those that are bad are replaced."""
        batch, bad = self.batch, self.batch.bad_partners
        draws = replace(draws, ids=draws.ids[rows]).at(0)
        candidates = _candidates(batch.reader, batch.records[rows], draws, self.stage.is_stream)
        samples = [(draws.place, each) for each in draws.ids.tolist()]
        own_draws = replace(draws.of_items(np.full(len(rows), _PARTNERS)), place=())
        seeds = None if batch.options.seeds is None else own_draws.words(1)[:, 0]
        while True:
            chosen = [
                _choose(own, [record for record in drawn if (sample, record) not in bad.known])
                for sample, own, drawn in zip(
                    samples, batch.records[rows].tolist(), candidates.tolist(), strict=True
                )
            ]
            records, options = (
                np.ravel(chosen).astype(np.int64),
                batch.options._replace(seeds=seeds),
            )
            held.expect(int(read_sizes(batch.reader, records).sum()))
            others = replace(
                batch, records=records, draws=own_draws, options=options, columns={}, scope=None
            )
            self._prepare(others, op)
            keys = [
                (s, record) for s, three in zip(samples, chosen, strict=True) for record in three
            ]
            if not bad.learn(keys, others.failures):
                bad.watch(keys, others.failures, rows.repeat(_PARTNERS), batch.failures)
                return others

    def _prepare(self, others: BatchState, op: Mosaic) -> None:
        read, *later = self.stage.stages
        read.run(others)
        others.failures.update(others.bad_partners.crashes_in(others))
        for stage in later:
            stage.run(others)
        assert others.scope is not None and others.scope.geometry is not None
        for number, each in enumerate(op.earlier):
            draws = others.draws.at(*self.stage.place, number)
            each.apply(others.scope.geometry, draws, PlanScene(others))


def _choose(own: int, candidates: Sequence[int]) -> list[int]:
    """A source with too few samples has some come twice."""
    others = [record for record in dict.fromkeys(candidates) if record != own] or [own]
    return (others * _PARTNERS)[:_PARTNERS]


def _candidates(reader: Reader, records: Array, draws: Draws, is_stream: bool) -> Array:
    """For each sample, the records of some random samples of the same source.

    In a Stream they are of the sample's own part, so that each part keeps its weight. Where the
    source is read by blocks, they are of its own block, which its rank has at hand.
    """
    keys, found = draws.words(1)[:, 0], np.empty((len(records), _CANDIDATES), np.int64)
    parts = readers_in(reader) if is_stream else [reader]
    firsts = offsets_of(np.array([each.info.ids.record_count for each in parts]))
    for number, rows in by_part(np.searchsorted(firsts, records, "right") - 1):
        ids, placement = parts[number].info.ids, parts[number].info.placement
        # A Stream has one epoch, and a mixture in it must still go on to its other samples.
        epochs = draws.ids[rows] // ids.size * ids.varies if is_stream else 0 * rows + draws.epoch
        for epoch, same in by_part(epochs):
            drawn = ids.records_at(_shuffled(keys[rows[same]], ids.size), epoch)
            found[rows[same]] = firsts[number] + drawn.reshape(-1, _CANDIDATES)
        if placement.prefers_blocks and placement.blocks is not None:
            own = records[rows] - firsts[number]
            for same, drawn in _in_blocks(ids, placement.blocks, own, keys[rows]):
                found[rows[same]] = firsts[number] + drawn.reshape(-1, _CANDIDATES)
    return found


def _in_blocks(ids: IdMap, starts: Array, records: Array, keys: Array) -> list[tuple[Array, Array]]:
    """For each block that has enough samples to draw from: its rows, and their candidates."""
    found = []
    for block, rows in by_part(np.searchsorted(starts, records, "right") - 1):
        choice = ids.among(*starts[block : block + 2].tolist())
        if choice.size >= _CANDIDATES:
            found.append((rows, choice.records()[_shuffled(keys[rows], choice.size)]))
    return found


def _shuffled(keys: Array, size: int) -> Array:
    """The start of each key's permutation, end to end."""
    indices = np.tile(np.arange(_CANDIDATES) % size, len(keys))
    return permute(indices, np.full(len(indices), size), keys.repeat(_CANDIDATES))
