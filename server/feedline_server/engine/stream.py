"""`Stream`: opens its parts, and finds the samples that a plan gives each position."""

from __future__ import annotations

import copy
import functools
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.batch import Origin
from feedline.errors import DataChangedError, SpecError, printable, printable_lines
from feedline.fields import Array, indices_in_runs, offsets_of
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits, shards
from feedline.wire.layout import Blank
from feedline.wire.stream import GROUP_BITS, GROUPS, Bookmark, Plan
from feedline_server.draws import key_of, mix
from feedline_server.engine.measures import Measures
from feedline_server.engine.online import OnlineReader
from feedline_server.engine.packing import PackedReader, PackedRows
from feedline_server.engine.read_ahead import ReadAhead
from feedline_server.ordering.budgets import Budgeting, Chosen
from feedline_server.ordering.order import permute, unpermute
from feedline_server.ordering.records import Concatenated, IdMap, Shifted, by_part
from feedline_server.ordering.sampler import MOST_COMING, Rows, Sampler, positions_in, within_budget
from feedline_server.ordering.stream import GroupedPart, LaneMatching, Trees
from feedline_server.sources.base import OpenContext, Reader, ReadOptions, opens
from feedline_server.sources.compose.joined import Joined
from feedline_server.sources.origins import PathTest, origins_in, records_with
from feedline_server.system.context import Context

_GROUPS_AT_ONCE = 1 << 14


@opens(pipeline_pb2.Stream)
def open_stream(source: pipeline_pb2.Stream, opening: OpenContext) -> Reader:
    parts = list(map(opening.part, source.sources))
    is_packed = all(isinstance(part, PackedRows) for part in parts) and not source.fields
    is_alike = is_packed and all(part.info.schema == parts[0].info.schema for part in parts)
    return (_PackedStream if is_alike else StreamReader)(source, parts)


class StreamReader(Joined):
    """Without a plan it is a Concat of its parts, which is how the commands go through it."""

    def __init__(self, source: pipeline_pb2.Stream, parts: list[Reader]) -> None:
        self.names = list(source.names)
        super().__init__("Stream", parts, source.fields, Concatenated([p.info.ids for p in parts]))

    @property
    def first_records(self) -> Array:
        return self._first_records

    def with_parts(self, parts: list[Reader]) -> StreamReader:
        twin = copy.copy(self)
        twin._parts = parts
        return twin

    def _called(self, number: int) -> str:
        return f"the part {self.names[number]!r}"


class _PackedStream(StreamReader):
    """Each part writes its rows in place."""

    _parts: list[Any]

    def __init__(self, source: pipeline_pb2.Stream, parts: list[Reader]) -> None:
        super().__init__(source, parts)
        self._as_one = PackedReader.joined(parts) if parts[1:] else None

    def blanks(self, records: Array) -> dict[str, Blank]:
        blanks: dict[str, Blank] = self._parts[0].blanks(records)
        return blanks

    def read_into(
        self, columns: Mapping[str, Any], rows: Array, records: Array, options: ReadOptions
    ) -> None:
        if self._as_one is not None:
            self._as_one.read_into(columns, rows, records, options)
            return
        for number, places, own in self._among_records(records):
            self._parts[number].read_into(columns, rows[places], own, options)


class Streaming:
    """A Stream as one compiled pipeline has it."""

    def __init__(self, reader: StreamReader, measures: Measures) -> None:
        self.reader, self.measures = reader, measures
        self._planned = functools.lru_cache(2)(
            lambda order: Planned(reader, measures, pb.Order.FromString(order))
        )

    def planned(self, order: pb.Order, bookmarks: str = "") -> Planned:
        (found := self._planned(order.SerializeToString())).learn(bookmarks)
        return found

    def describe(self, description: pb.Description) -> None:
        for name, part in zip(self.reader.names, self.reader.parts(), strict=True):
            info, is_online = part.info, isinstance(part, OnlineReader)
            description.parts.add(
                name=name,
                fingerprint=info.fingerprint,
                size=0 if is_online else info.size,
                tokens_per_sample=info.tokens_per_sample,
                has_blocks=info.placement.blocks is not None and not is_online,
                prefers_blocks=info.placement.prefers_blocks,
            )

    def describe_groups(
        self, description: pb.Description, order: pb.Order, context: Context
    ) -> None:
        for number, part in enumerate(description.parts):
            budgeting = _budgeting(self.reader, self.measures, number, order.bucket_by, context)
            part.groups, part.lengths_digest = budgeting.count(order, 0), budgeting.digest
            is_of_sound = self.measures.shared.lengths[order.bucket_by].is_of_sound
            part.tokens_per_sample = 0 if is_of_sound else budgeting.mean_length
            description.unreadable.extend(budgeting.failures(order.budget))


def _budgeting(
    reader: StreamReader, measures: Measures, number: int, name: str, context: Context
) -> Budgeting:
    if (ids := reader.parts()[number].info.ids).varies:
        raise SpecError(
            f"under a batch_budget, the part {reader.names[number]!r} cannot be a Mix or a "
            "balance, whose passes differ; make each of its sources a part of the Stream"
        )
    return measures.budgeting(
        name, context, number, Shifted(ids, int(reader.first_records[number]))
    )


class _Windows:
    """A part's counts, as ReadAhead wants an epoch's positions."""

    def __init__(self, part: _Part, trees: Trees) -> None:
        self._part, self._trees, self._size = part, trees, part.reader.info.size

    def window_at(self, request: pb.BatchRequest, position: int) -> range | None:
        before = position - position % self._size
        window = self._part.sampler.window_at(request, position - before)
        return window and range(before + window.start, before + window.stop)

    def records_in(self, request: pb.BatchRequest, window: range) -> Array:
        part = self._part
        counts = np.arange(window.start, window.stop if len(window) <= MOST_COMING else 0)
        owners = self._trees.positions_of(part.place, counts) % request.num_shards
        counts = counts if request.blocked else counts[np.isin(owners, request.shards)]
        ids, passes = part.ids_at(counts), window.start // self._size
        return np.unique(part.reader.info.ids.records_at(np.sort(ids), passes))


class _Part(NamedTuple):
    # In the plan, and among the reader's.
    place: int
    number: int
    reader: Reader
    # Of each of its passes, whose number is the epoch.
    order: pb.Order
    sampler: Sampler
    matching: LaneMatching | None

    def ids_at(self, counts: Array) -> Array:
        passes, indices = np.divmod(counts, self.reader.info.size)
        indices = self.matching.indices_at(counts) if self.matching else indices
        ids = np.empty_like(counts)
        for number, rows in by_part(passes):
            ids[rows] = self.sampler.ids_at(self.order, number, indices[rows], Context())
        return ids


class Planned:
    """A Stream under one order. The plan may have parts that the reader no longer does."""

    def __init__(self, reader: StreamReader, measures: Measures, order: pb.Order) -> None:
        self._order, self._measures = order, measures
        self.plan = plan = Plan.of(order.stream)
        if bool(order.budget) != bool(plan.stages[0].budget):
            raise SpecError("the stream's plan and its order differ in their budgets")
        self._trees, readers = Trees.of(plan), list(reader.parts())
        self._parts: dict[int, _Part] = {}
        self._seeds = np.array([key_of(b"part", order.seed, p.key) for p in plan.parts], np.uint64)
        for place, number in _numbers_of(plan, reader).items():
            seed, lanes, own = int(self._seeds[place]), plan.parts[place].lanes, readers[number]
            if isinstance(own, OnlineReader):
                # Bookmarks are a client's word, so a job shares its tables with no other.
                key = number, seed if order.shuffle else None
                own = measures.shared.online.get(key) or own.in_order(key[1])
                readers[number] = own = measures.shared.online.setdefault(key, own)
            ids, placement = own.info.ids, own.info.placement
            self._parts[place] = _Part(
                place,
                number,
                own,
                pb.Order(
                    seed=seed, shuffle=order.shuffle, lanes=lanes, shuffle_block=order.shuffle_block
                ),
                Sampler(ids, own.name, measures, placement.blocks, placement.size),
                LaneMatching(self._trees, place, ids.size, lanes) if lanes else None,
            )
        self.reader = reader.with_parts(readers)
        self._online = {
            n: p.reader for n, p in self._parts.items() if isinstance(p.reader, OnlineReader)
        }
        self._read_aheads = {
            place: ReadAhead(part.reader, _Windows(part, self._trees))
            for place, part in self._parts.items()
            if part.reader.info.placement.reads_ahead and not order.budget
        }
        # By place: its size, its first record, and whether it needs more than a plain shuffle.
        self._sizes, self._firsts = np.ones((2, len(plan.parts)), np.int64)
        self._is_special, self._is_mapped = np.ones((2, len(plan.parts)), bool)
        for place, part in self._parts.items():
            self._sizes[place] = part.reader.info.size
            self._firsts[place] = reader.first_records[part.number]
            self._is_special[place] = place in self._online or part.matching or order.shuffle_block
            self._is_mapped[place] = type(part.reader.info.ids) is not IdMap
        self._grouped: dict[int, GroupedPart] = {}
        self._learned = ""

    def learn(self, bookmarks: str) -> None:
        if not bookmarks or bookmarks == self._learned:
            return
        try:
            by_key = {k: list(map(Bookmark.of, own)) for k, own in json.loads(bookmarks).items()}
        except (AttributeError, RecursionError, TypeError, ValueError):
            raise SpecError("the stream's bookmarks are damaged") from None
        for place, reader in self._online.items():
            reader.rows.learn(by_key.get(str(self.plan.parts[place].key), ()))
        self._learned = bookmarks

    def rows(
        self, request: pb.BatchRequest, response: pb.BatchResponse, context: Context
    ) -> tuple[Rows, object]:
        """What they need stays for as long as the second result lives."""
        if request.bounds[-1] > (GROUPS if self._order.budget else limits.SAMPLES):
            raise SpecError("a request reaches past the end of its stream")
        positions, ends = positions_in(request)
        if self._order.budget:
            return self._groups(request, response, positions, ends, context), None
        ids = positions
        # As in an epoch, a rank keeps its lanes.
        if request.blocked and not any(part.lanes for part in self.plan.parts):
            ids = shards.in_blocks(positions, request.bounds, request.num_shards)
        places, counts = self._trees.locate(ids)
        rows = Rows(ids, self._records(places, counts), positions, np.ones(len(ids), bool), ends)
        held = [self._read_ahead(place, request, context) for place in self._read_aheads]
        if self._online:
            began = time.perf_counter()
            held.append(self._prepare(rows, places, counts, response, context))
            response.bookmarks.extend(self._bookmarks(stop, context) for stop in request.bounds[1:])
            response.timing.decode += time.perf_counter() - began
        return rows, held

    def ids_in(self, positions: Array, context: Context) -> tuple[Array, Array]:
        """Of the samples at these positions, and each one's place in the plan."""
        places, counts = self._trees.locate(positions)
        if not self._order.budget:
            return positions, places
        sizes = np.ones_like(counts)
        for place, rows in by_part(places):
            if place in self._parts:
                sizes[rows] = self._grouped_part(place, context).sizes_at(counts[rows])
        return indices_in_runs(positions << GROUP_BITS, sizes), places.repeat(sizes)

    def has(self, place: int) -> bool:
        return place in self._parts

    def records_at(self, ids: Array, context: Context) -> Array:
        if not self._order.budget:
            return self._records(*self._trees.locate(ids))
        positions, rows = np.unique(ids >> GROUP_BITS, return_inverse=True)
        records, sizes = self._members(positions, context)
        if ((within := ids & (1 << GROUP_BITS) - 1) >= sizes[rows]).any():
            raise SpecError("an id is none of this stream's")
        found: Array = records[offsets_of(sizes)[rows] + within]
        return found

    def origins(self, ids: Array, context: Context) -> list[list[Origin]]:
        return origins_in(self.reader, self.records_at(ids, context), context)

    def positions_with(
        self, is_path: PathTest, row: int, stop: int, context: Context
    ) -> Array | None:
        """Those before `stop` that hold a stored sample. None if no part has it."""
        found = []
        for place, part in self._parts.items():
            count = self.plan.count_at(place, stop)
            if online := self._online.get(place):
                documents = online.documents_at(is_path, row)
                counts = [n for d in documents for n in online.rows.rows_with(*d, count, context)]
                found += [self._trees.positions_of(place, np.array(counts, np.int64))] * bool(
                    documents
                )
            elif len(records := records_with(part.reader, is_path, row, context)):
                every = np.concatenate(
                    [records[:0], *self._counts_of(part, records, count, context)]
                )
                found.append(self._trees.positions_of(place, every[every < count]))
        return np.unique(np.concatenate(found)) if found else None

    def _counts_of(
        self, part: _Part, records: Array, stop: int, context: Context
    ) -> Iterator[Array]:
        mapping, size = part.reader.info.ids, part.reader.info.size
        ids, passes = mapping.ids_of(records, 0), -(-stop // size)
        if self._order.budget:
            for first in range(0, stop, _GROUPS_AT_ONCE):
                counts = np.arange(first, min(first + _GROUPS_AT_ONCE, stop))
                members, sizes = self._grouped_part(part.place, context).at(counts)
                yield counts.repeat(sizes)[np.isin(members, ids)]
        elif not (self._is_special[part.place] or mapping.varies):
            yield self._plain_counts(
                part.place, np.arange(passes).repeat(len(ids)), np.tile(ids, passes)
            )
        else:
            for number in range(passes):
                ids = mapping.ids_of(records, number) if mapping.varies else ids
                if not self._is_special[part.place]:
                    yield self._plain_counts(part.place, np.full_like(ids, number), ids)
                    continue
                indices = part.sampler.positions_of(part.order, number, ids, context)
                matching = part.matching
                yield matching.counts_of(number, indices) if matching else number * size + indices

    def _plain_counts(self, place: int, passes: Array, ids: Array) -> Array:
        places = np.full_like(ids, place)
        if self._order.shuffle:
            ids = unpermute(ids, self._sizes[places], self._keys(places, passes))
        counts: Array = passes * self._sizes[place] + ids
        return counts

    def _keys(self, places: Array, passes: Array) -> Array:
        return mix(self._seeds[places] ^ mix(passes.astype(np.uint64)))

    def _records(self, places: Array, counts: Array) -> Array:
        """All the plain parts are shuffled in one call, so that many cost no more than one."""
        passes, ids = np.divmod(counts, sizes := self._sizes[places])
        if self._order.shuffle:
            ids = permute(ids, sizes, self._keys(places, passes))
        others = np.flatnonzero((self._is_special | self._is_mapped)[places])
        for place, own in by_part(places[others]):
            part, rows = self._part(place), others[own]
            if self._is_special[place]:
                ids[rows] = counts[rows] if place in self._online else part.ids_at(counts[rows])
            mapping = part.reader.info.ids
            for number, same in by_part(passes[rows] * mapping.varies):
                ids[rows[same]] = mapping.records_at(ids[rows[same]], number)
        records: Array = self._firsts[places] + ids
        return records

    def _part(self, place: int) -> _Part:
        if place not in self._parts:
            raise DataChangedError(
                f"the pipeline no longer has the part {self.plan.parts[place].name!r} as it was "
                "then; use the pipeline of that time"
            )
        return self._parts[place]

    def _read_ahead(self, place: int, request: pb.BatchRequest, context: Context) -> object:
        bounds = [self.plan.count_at(place, request.bounds[end]) for end in (0, -1)]
        own = pb.BatchRequest(
            order=self._parts[place].order,
            bounds=bounds,
            shards=request.shards if bounds[0] < bounds[1] else (),
            num_shards=request.num_shards,
            blocked=request.blocked and not any(part.lanes for part in self.plan.parts),
        )
        return self._read_aheads[place].around(own, context)

    def _prepare(
        self, rows: Rows, places: Array, counts: Array, response: pb.BatchResponse, context: Context
    ) -> object:
        """A bad document is in no row, so it is reported with the first of its window."""
        held = []
        for place, own in by_part(places):
            if (reader := self._online.get(place)) is None:
                continue
            held.append(reader.rows.prepare(counts[own], context))
            faults = reader.rows.faults
            for row in (each for each in own.tolist() if counts[each] in faults) if faults else ():
                for name, reason in faults[counts[row]].items():
                    response.failures.add(
                        step=int(np.searchsorted(rows.ends, row, "right")),
                        sample_id=int(rows.ids[row]),
                        sample=printable(name),
                        reason=printable_lines(reason),
                        position=int(rows.positions[row]),
                    )
        return held

    def _bookmarks(self, position: int, context: Context) -> str:
        """Of the last row that any rank has had, so that all their checkpoints are the same."""
        marks = {
            self.plan.parts[place].key: reader.rows.bookmark(count - 1, context)
            for place, reader in self._online.items()
            if (count := self.plan.count_at(place, position))
        }
        return json.dumps(marks)

    def _groups(
        self,
        request: pb.BatchRequest,
        response: pb.BatchResponse,
        positions: Array,
        ends: Array,
        context: Context,
    ) -> Rows:
        bounds = np.array(request.bounds, np.int64)
        is_one_each = np.diff(ends, prepend=0).max() <= 1
        if request.HasField("part") or not is_one_each or np.diff(bounds).max() > limits.WORLD_SIZE:
            raise SpecError("under a budget, each step must give a rank one group")
        records, sizes = self._members(positions, context)
        places, counts = self._trees.locate(np.arange(bounds[0], bounds[-1]))
        for place, rows in by_part(places):
            counts[rows] = self._grouped_part(place, context).sizes_at(counts[rows])
        chosen = Chosen(
            indices_in_runs(positions << GROUP_BITS, sizes),
            records,
            positions.repeat(sizes),
            offsets_of(sizes)[ends],
            np.diff(offsets_of(counts)[bounds - bounds[0]]),
        )
        lengths = self._measures.lengths_of(self._order.bucket_by, context)
        return within_budget(chosen, lengths, self.reader.name, request, response)

    def _members(self, positions: Array, context: Context) -> tuple[Array, Array]:
        """The records of these groups, one group after another, and their sizes."""
        places, counts = self._trees.locate(positions)
        sizes, found = np.empty_like(counts), []
        for place, rows in by_part(places):
            ids, sizes[rows] = self._grouped_part(place, context).at(counts[rows])
            found.append(
                self._firsts[place] + self._parts[place].reader.info.ids.records_at(ids, 0)
            )
        order, records = np.argsort(places, kind="stable"), np.empty(sizes.sum(), np.int64)
        rows = indices_in_runs(offsets_of(sizes)[order], sizes[order])
        records[rows] = np.concatenate([records[:0], *found])
        return records, sizes

    def _grouped_part(self, place: int, context: Context) -> GroupedPart:
        if place not in self._grouped:
            part, name = self._part(place), self._order.bucket_by
            budgeting = _budgeting(self.reader, self._measures, part.number, name, context)
            order = copy.copy(part.order)
            order.bucket_by, order.lengths_digest = name, self.plan.parts[place].lengths_digest
            self._grouped[place] = GroupedPart(self.plan, place, order, budgeting)
        return self._grouped[place]


def _numbers_of(plan: Plan, reader: StreamReader) -> dict[int, int]:
    """For each place in the plan whose data the reader has, its number there."""
    fingerprints = [part.info.fingerprint for part in reader.parts()]
    named, found = dict(zip(reader.names, range(len(fingerprints)), strict=True)), {}
    for place, part in enumerate(plan.parts):
        number = named.get(part.name)
        if number is not None and fingerprints[number] == part.fingerprint:
            found[place] = number
    # A pipeline from before a part was renamed still has its data.
    others = {fingerprints[n]: n for n in set(named.values()) - set(found.values())}
    for place, part in enumerate(plan.parts):
        if place not in found and part.fingerprint in others:
            found[place] = others.pop(part.fingerprint)
    return found
