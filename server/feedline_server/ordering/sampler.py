"""Finds the samples that a request stands for."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from feedline.errors import SpecError, printable
from feedline.fields import Array, Ragged, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout, limits, shards
from feedline.wire.arguments import check_range
from feedline_server.draws import key_of, mix
from feedline_server.ordering.budgets import Budgeting
from feedline_server.ordering.order import Buckets, Measure, ids_at
from feedline_server.ordering.records import IdMap
from feedline_server.system.context import Context

_EMPTY = (
    "some ranks get an empty batch at the end of each epoch, as no batch under this batch_budget "
    "has a sample for each of them"
)


class Rows(NamedTuple):
    ids: Array
    positions: Array
    valid: Array
    # The row at which each step ends.
    ends: Array


class Measures(Protocol):
    """What an order needs to know of the samples. The first call may read the whole data set."""

    def budgeting(self, name: str, context: Context) -> Budgeting: ...

    def to_bucket(self, name: str, context: Context) -> Measure: ...


class Sampler:
    def __init__(self, ids: IdMap, name_of: Callable[[int], str], measures: Measures) -> None:
        self._ids, self._name_of, self._measures = ids, name_of, measures
        self._buckets: dict[bytes, Buckets] = {}

    def rows(self, request: pb.BatchRequest, response: pb.BatchResponse, context: Context) -> Rows:
        """Checks the request before any work. What is known of its outcome goes in `answer`."""
        _check(request)
        if request.order.budget:
            budgeting = self._measures.budgeting(request.order.bucket_by, context)
            return _within_budget(budgeting, self._ids, self._name_of, request, response)
        counts = shards.count_before(request.bounds, request.shards, request.num_shards)
        check_range("the batch size", int(counts[-1] - counts[0]), 0, limits.BATCH_SIZE)
        positions = shards.positions_in(request.bounds, request.shards, request.num_shards)
        places = _places_of(positions, request, self._ids.size)
        ids = self.ids_at(request.order, request.epoch, places, context)
        return Rows(ids, positions, places < self._ids.size, counts[1:] - counts[0])

    def ids_at(self, order: pb.Order, epoch: int, positions: Array, context: Context) -> Array:
        if not order.bucket_by:
            return ids_at(order, epoch, self._ids.size, positions)
        key = order.SerializeToString()
        if (buckets := self._buckets.get(key)) is None:
            check_range("bucket_ranks", order.bucket_ranks, 1, limits.WORLD_SIZE)
            check_range("a bucketed step", order.bucket_step, order.bucket_ranks, limits.BATCH_SIZE)
            measure = self._measures.to_bucket(order.bucket_by, context)
            buckets = Buckets(order, self._ids.size, measure)
            # A resumed epoch and the next may differ, so two are enough.
            self._buckets = dict([*list(self._buckets.items())[-1:], (key, buckets)])
        return buckets.ids_at(epoch, positions)


def _within_budget(
    budgeting: Budgeting,
    ids: IdMap,
    name_of: Callable[[int], str],
    request: pb.BatchRequest,
    response: pb.BatchResponse,
) -> Rows:
    """A sample that is over the budget fails here, so it is never read."""
    order = request.order
    chosen = budgeting.choose(request)
    check_range("the batch size", len(chosen.ids), 0, limits.BATCH_SIZE)
    response.step_samples.extend(chosen.step_samples.tolist())
    fits = chosen.lengths <= budgeting.lengths.units(order.budget)
    for row in np.flatnonzero(~fits).tolist():
        record = int(ids.records_at(chosen.ids[row, None], request.epoch)[0])
        response.failures.add(
            step=int(np.searchsorted(chosen.ends, row, "right")),
            sample_id=int(chosen.ids[row]),
            sample=printable(name_of(record)),
            reason=budgeting.lengths.over(int(chosen.lengths[row]), order.budget),
            position=int(chosen.positions[row]),
            record=record,
        )
    if len(request.shards) and not np.diff(chosen.ends, prepend=0).all():
        response.notices.add(topic="empty", text=_EMPTY)
    ends = offsets_of(fits)[chosen.ends]
    return Rows(chosen.ids[fits], chosen.positions[fits], np.ones(ends[-1], bool), ends)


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
    if not request.order.bucket_by:
        return places
    # A bucketed step is balanced among the ranks, and stays so unless it is padded.
    is_padded = (positions >= request.bounds[-2]) & (request.bounds[-1] > size)
    return np.where(is_padded, places, positions)


def _check(request: pb.BatchRequest) -> None:
    check_range("the number of steps", len(request.bounds) - 1, 1, limits.STEPS_PER_REQUEST)
    check_range("num_shards", request.num_shards, 1, limits.SHARDS)
    check_range("contiguous_shards", request.order.contiguous_shards, 0, limits.SHARDS)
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
