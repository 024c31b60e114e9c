"""Finds the samples that a request stands for."""

from __future__ import annotations

import copy
import itertools
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from feedline.errors import SpecError, printable
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout, limits, shards
from feedline.wire.arguments import check_range
from feedline_server.draws import key_of, mix
from feedline_server.ordering.buckets import EMPTY, Arrangement, Bucketing
from feedline_server.ordering.budgets import Budgeting, Chosen, SampleLengths
from feedline_server.ordering.lanes import Lanes
from feedline_server.ordering.order import BLOCKS_MIXED, Buckets, Measure, ids_at, positions_of
from feedline_server.ordering.records import IdMap, by_part, where_in
from feedline_server.system.context import Context

# With no shuffle, a window has this much.
_IN_ORDER_BYTES, _IN_ORDER_SAMPLES = 32 << 20, 1 << 18
# Of a rank's samples in a window. With more, nothing is fetched ahead.
MOST_COMING = 1 << 23
_EMPTY = (
    "some ranks get an empty batch at the end of each epoch, as no batch under this batch_budget "
    "has a sample for each of them"
)
_EMPTY_IN_BUCKETS = (
    "some batches will be empty: the buckets' last samples do not reach all the ranks. "
    'last_batch="pad" or "drop" avoids that'
)


class Rows(NamedTuple):
    ids: Array
    records: Array
    positions: Array
    valid: Array
    # The row at which each step ends.
    ends: Array


class Measures(Protocol):
    """What an order needs to know of the samples. The first call may read the whole data set."""

    def budgeting(self, name: str, context: Context) -> Budgeting: ...

    def bucketing(self, name: str, context: Context) -> Bucketing: ...

    def to_bucket(self, name: str, context: Context) -> Measure: ...


class Sampler:
    """`blocks` has the starts of the source's blocks of records, which take `size` bytes."""

    def __init__(
        self,
        ids: IdMap,
        name_of: Callable[[int], str],
        measures: Measures,
        blocks: Array | None = None,
        size: int = 0,
    ) -> None:
        self._ids, self._name_of, self._measures = ids, name_of, measures
        self._blocks, self._size = blocks, size
        # By their orders. A resumed epoch and the next may differ, so two are enough.
        self._buckets: dict[bytes, list[Buckets]] = {}
        self._lanes: dict[bytes, Lanes] = {}

    def rows(self, request: pb.BatchRequest, response: pb.BatchResponse, context: Context) -> Rows:
        """For a request that has been checked. What is known of its outcome goes in `response`."""
        if request.order.budget:
            budgeting = self._measures.budgeting(request.order.bucket_by, context)
            chosen = budgeting.choose(request)
            return within_budget(chosen, budgeting.lengths, self._name_of, request, response)
        if request.order.bucket_rest:
            return self._rows_of_buckets(request, response, context)
        positions, ends = positions_in(request)
        places = _places_of(positions, request, self._ids.size)
        ids = self.ids_at(request.order, request.epoch, places, context)
        records = self._ids.records_at(ids, request.epoch)
        return Rows(ids, records, positions, places < self._ids.size, ends)

    def _rows_of_buckets(
        self, request: pb.BatchRequest, response: pb.BatchResponse, context: Context
    ) -> Rows:
        order, epoch, bounds = request.order, request.epoch, np.array(request.bounds, np.int64)
        bucketing = self._measures.bucketing(order.bucket_by, context)
        origin, step, places, valid, _, buckets = bucketing.arranged(order, epoch, self._plain)
        first, offset = divmod(int(bounds[0]) - origin, step)
        steps = slice(first, first + len(bounds) - 1)
        if offset or (np.diff(bounds) != step).any() or not 0 <= first < steps.stop <= len(buckets):
            raise SpecError("with buckets, each step must be one of the epoch's")
        counted = valid.reshape(-1, step)[steps]
        response.step_samples.extend(counted.sum(axis=1).tolist())
        rank = request.shards[0] % order.bucket_ranks if request.shards else 0
        response.step_sides.extend(bucketing.sizes[buckets[steps, rank], ::-1].ravel().tolist())
        positions, ends = positions_in(request)
        is_held = places[positions - origin] != EMPTY
        positions, ends = positions[is_held], offsets_of(is_held)[ends]
        if request.shards and not np.diff(ends, prepend=0).all() and not counted.all():
            response.notices.add(topic="empty", text=_EMPTY_IN_BUCKETS)
        ids = self._plain(order, epoch, places[positions - origin].astype(np.int64))
        return Rows(
            ids, self._ids.records_at(ids, epoch), positions, valid[positions - origin], ends
        )

    def _arranged(self, order: pb.Order, epoch: int, context: Context) -> Arrangement:
        bucketing = self._measures.bucketing(order.bucket_by, context)
        return bucketing.arranged(order, epoch, self._plain)

    def count(self, order: pb.Order, epoch: int, context: Context) -> int:
        """The positions of an epoch."""
        if order.budget:
            return self._measures.budgeting(order.bucket_by, context).count(order, epoch)
        if order.bucket_rest:
            bucketing = self._measures.bucketing(order.bucket_by, context)
            return bucketing.count(order, epoch, self._plain)
        return self._ids.size

    def positions_of(self, order: pb.Order, epoch: int, ids: Array, context: Context) -> Array:
        """Where an epoch has these samples, in any order."""
        size = self._ids.size
        if order.bucket_rest:
            places = where_in(partial(self._plain, order, epoch), size, ids)
            arranged = self._arranged(order, epoch, context)
            return arranged.origin + np.flatnonzero(
                np.isin(arranged.places, places) & arranged.valid
            )
        if order.budget:
            origin, groups = self._measures.budgeting(order.bucket_by, context).groups_of(
                order, epoch
            )
            return origin + groups.positions_of(order, epoch, ids)
        if order.lanes and not order.bucket_by:
            return self._lanes_of(order).positions_of(epoch, ids)
        if order.bucket_by or order.contiguous_shards or order.shuffle_block:
            return where_in(partial(self.ids_at, order, epoch, context=context), size, ids)
        return positions_of(order, epoch, size, ids)

    def ids_in(self, order: pb.Order, epoch: int, positions: Array, context: Context) -> Array:
        """Of all the samples at those of these positions that are within the epoch."""
        if order.bucket_rest:
            return self._plain(
                order, epoch, self._arranged(order, epoch, context).places_at(positions)
            )
        if not order.budget:
            return self.ids_at(order, epoch, positions[positions < self._ids.size], context)
        budgeting = self._measures.budgeting(order.bucket_by, context)
        budgeting.check_lengths(order)
        origin, groups = budgeting.groups_of(order, epoch)
        return groups.at(order, epoch, positions[positions < origin + groups.count] - origin)[0]

    def ids_at(self, order: pb.Order, epoch: int, positions: Array, context: Context) -> Array:
        if not order.bucket_by:
            return self._plain(order, epoch, positions)
        if (buckets := self._buckets.get(key := order.SerializeToString())) is None:
            buckets = self._bucketed(order, self._measures.to_bucket(order.bucket_by, context))
            self._buckets = dict([*list(self._buckets.items())[-1:], (key, buckets)])
        index, lanes = np.divmod(positions % self._ids.size, len(buckets))
        ids = np.empty(len(positions), np.int64)
        for lane, rows in by_part(lanes):
            ids[rows] = buckets[lane].ids_at(epoch, index[rows])
        return ids

    def _bucketed(self, order: pb.Order, measure: Measure) -> list[Buckets]:
        """Each lane is bucketed by itself, so that its samples stay its own."""

        def plain(lane: int, epoch: int, index: Array) -> Array:
            return self._plain(order, epoch, index * count + lane)

        check_range("bucket_ranks", order.bucket_ranks, 1, limits.WORLD_SIZE)
        check_range("a bucketed step", order.bucket_step, order.bucket_ranks, limits.BATCH_SIZE)
        count, own, size = order.lanes, copy.copy(order), self._ids.size
        if count > 1 and not order.bucket_step % count:
            own.bucket_step, own.bucket_ranks = order.bucket_step // count, 1
        else:
            count = 1
        return [
            Buckets(own, shards.shard_size(size, count, lane), measure, partial(plain, lane))
            for lane in range(min(count, size))
        ]

    def _plain(self, order: pb.Order, epoch: int, positions: Array) -> Array:
        if order.lanes:
            return self._lanes_of(order).ids_at(epoch, positions)
        return ids_at(order, epoch, self._ids.size, positions)

    def _lanes_of(self, order: pb.Order) -> Lanes:
        if (lanes := self._lanes.get(key := order.SerializeToString())) is None:
            if self._blocks is None:
                raise SpecError("an order with lanes needs a source that has blocks")
            starts = self._ids.blocks(self._blocks)
            # A block of ids is fetched with all the records around it.
            size = self._size * (len(starts) - 1) // (len(self._blocks) - 1)
            if self._ids.varies:
                size = self._size * self._ids.size // self._ids.record_count
            lanes = Lanes(order, starts, size)
            self._lanes = dict([*list(self._lanes.items())[-1:], (key, lanes)])
        return lanes

    def window_at(self, request: pb.BatchRequest, position: int) -> range | None:
        """The stretch of positions around this one whose samples are stored close together."""
        order = request.order
        if order.budget or (order.bucket_by and not (order.lanes or order.bucket_rest)):
            return None
        if not order.bucket_rest:
            return self._plain_window(order, position)
        # Those of the whole steps that end in one window of the plain order.
        origin, step, _, _, times, _ = self._arranged(order, request.epoch, Context())
        if not 0 <= (number := (position - origin) // step) < len(times):
            return None
        if (window := self._plain_window(order, int(times[number]))) is None:
            return None
        return range(*origin + step * np.searchsorted(times, [window.start, window.stop]))

    def _plain_window(self, order: pb.Order, position: int) -> range | None:
        if position >= (size := self._ids.size):
            return None
        if order.lanes:
            lanes = self._lanes_of(order)
            number = np.searchsorted(lanes.windows, position // lanes.count, "right") - 1
            start, *stop = (lanes.count * lanes.windows[number : number + 2]).tolist()
            return range(start, *stop or [size])
        if not order.shuffle:
            samples = max(1, _IN_ORDER_BYTES * self._ids.record_count // max(self._size, 1))
            length = min(samples, _IN_ORDER_SAMPLES) * max(order.contiguous_shards, 1)
        elif order.shuffle_block:
            length = order.shuffle_block * BLOCKS_MIXED * max(order.contiguous_shards, 1)
        else:
            return None
        return range(start := position - position % length, min(start + length, size))

    def records_in(self, request: pb.BatchRequest, window: range) -> Array:
        """Those that the request's shards have in a window, in ascending order."""
        if len(window) * len(request.shards) // request.num_shards > MOST_COMING:
            return np.empty(0, np.int64)
        bounds = [window.start, window.stop]
        if request.blocked and not (request.order.lanes or request.order.bucket_rest):
            step = request.bounds[1] - request.bounds[0]
            first = window.start - (window.start - request.bounds[0]) % step
            bounds = list(range(max(first, 0), window.stop + step, step))
        places = shards.positions_in(bounds, request.shards, request.num_shards)
        if len(bounds) > 2:
            places = shards.in_blocks(places, bounds, request.num_shards)
        if request.order.bucket_rest:
            places = self._arranged(request.order, request.epoch, Context()).places_at(places)
        ids = self._plain(request.order, request.epoch, places[places < self._ids.size])
        return np.unique(self._ids.records_at(np.sort(ids), request.epoch))


def positions_in(request: pb.BatchRequest) -> tuple[Array, Array]:
    """Those of its shards, and the row at which each step ends."""
    counts = shards.count_before(request.bounds, request.shards, request.num_shards)
    check_range("the batch size", int(counts[-1] - counts[0]), 0, limits.BATCH_SIZE)
    positions = shards.positions_in(request.bounds, request.shards, request.num_shards)
    return positions, counts[1:] - counts[0]


def within_budget(
    chosen: Chosen,
    measured: SampleLengths,
    name_of: Callable[[int], str],
    request: pb.BatchRequest,
    response: pb.BatchResponse,
) -> Rows:
    """A sample that is over the budget fails here, so it is never read."""
    order, lengths = request.order, measured.delivered(chosen.records)
    check_range("the batch size", len(chosen.ids), 0, limits.BATCH_SIZE)
    response.step_samples.extend(chosen.step_samples.tolist())
    fits = lengths <= measured.units(order.budget)
    for row in np.flatnonzero(~fits).tolist():
        record = int(chosen.records[row])
        response.failures.add(
            step=int(np.searchsorted(chosen.ends, row, "right")),
            sample_id=int(chosen.ids[row]),
            sample=printable(name_of(record)),
            reason=measured.over(int(lengths[row]), order.budget),
            position=int(chosen.positions[row]),
            record=record,
        )
    if len(request.shards) and not np.diff(chosen.ends, prepend=0).all():
        response.notices.add(topic="empty", text=_EMPTY)
    ends = offsets_of(fits)[chosen.ends]
    kept = chosen.ids[fits], chosen.records[fits], chosen.positions[fits]
    return Rows(*kept, np.ones(ends[-1], bool), ends)


def grown(packed: layout.Packed, order: pb.Order, ends: Array) -> dict[int, str]:
    """The samples that would take a batch over the budget, as users' code has made them longer."""
    column, sizes = layout.unpack(*packed)[order.bucket_by], np.diff(ends, prepend=0)
    assert isinstance(column, Ragged)
    rows = np.flatnonzero(column.shapes[:, 0] * np.repeat(sizes, sizes) > order.budget)
    reason = f"its {order.bucket_by} have grown since they were measured, and pass the batch_budget"
    return dict.fromkeys(rows.tolist(), reason)


def _places_of(positions: Array, request: pb.BatchRequest, size: int) -> Array:
    """Where in the epoch's order each position's sample is."""
    if not request.blocked:
        return positions
    places = shards.in_blocks(positions, request.bounds, request.num_shards)
    if not (request.order.bucket_by or request.order.lanes):
        return places
    # A rank keeps its lane, and its share of a bucketed step, unless the step is padded.
    is_padded = (positions >= request.bounds[-2]) & (request.bounds[-1] > size)
    return np.where(is_padded, places, positions)


def check_request(request: pb.BatchRequest) -> None:
    check_range("the number of steps", len(request.bounds) - 1, 1, limits.STEPS_PER_REQUEST)
    check_range("num_shards", request.num_shards, 1, limits.SHARDS)
    check_range("contiguous_shards", request.order.contiguous_shards, 0, limits.SHARDS)
    check_range("lanes", request.order.lanes, 0, limits.WORLD_SIZE)
    if request.HasField("part"):
        check_range("the number of parts", len(request.part.homes), 1, limits.PARTS)
        check_range("a part's index", request.part.index, 0, len(request.part.homes) - 1)
    for values, stop in ((request.bounds, 1 << 62), (request.shards, request.num_shards)):
        if any(a >= b for a, b in itertools.pairwise([*values, stop])):
            raise SpecError("a request's bounds and shards must ascend, and be in range")


def homes_of(ids: Array, names: Sequence[str]) -> Array:
    """By rendezvous hashing: a worker that comes or goes moves no sample between two others."""
    words = mix(ids.astype(np.uint64))
    homes, best = np.zeros(len(ids), np.int64), np.zeros(len(ids), np.uint64)
    for index, name in enumerate(names):
        scores = mix(words ^ key_of(b"home", zlib.crc32(name.encode())))
        homes[scores > best] = index
        np.maximum(best, scores, out=best)
    return homes
