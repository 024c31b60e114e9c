"""The order for `ResizeToBucket`, in which each batch has the samples of one bucket.

It goes through the plain order, and a step is made whenever a bucket has gathered a global batch.
So all the ranks have one shape at a step, and a step's samples lie close in the plain order. What
the buckets have left over comes last. Every step has the same number of positions, and in those
last steps some hold a repeat, or no sample.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feedline.errors import DataChangedError, SpecError
from feedline.fields import Array, indices_in_runs, offsets_of
from feedline.v1.worker_pb2 import Order
from feedline.wire import limits
from feedline.wire.arguments import check_choice, check_range
from feedline.wire.buckets import LAST_BATCHES
from feedline_server.digest import digest
from feedline_server.ordering.budgets import shared_out
from feedline_server.ordering.records import IdMap

_AT_ONCE = 1 << 20
# Of an epoch's positions that hold a repeat or no sample.
_MOST_SPARE = 1 << 26
EMPTY = -1
# Takes an order, an epoch and places in the plain order, and gives the ids.
Plain = Callable[[Order, int, Array], Array]


class _Cut(NamedTuple):
    """How samples are cut into steps."""

    step: int
    ranks: int
    last_batch: str

    def counted(self, counts: Array) -> tuple[Array, int]:
        """From each bucket's samples: its whole steps, and how many steps follow all those."""
        whole, rests = np.divmod(counts, self.step)
        if self.last_batch != "partial":
            return whole, int(np.count_nonzero(rests)) * (self.last_batch == "pad")
        # If too few are left to give each rank a sample, one more step is shared out with them.
        is_short = self._steps_for(rests) * self.ranks > rests.sum()
        if is_short and whole.any() and self.step >= 2 * self.ranks:
            whole[whole.argmax()] -= 1
        return whole, self._steps_for(counts - whole * self.step)

    def fewest_batches(self, rests: Array) -> Array:
        batches: Array = -(-rests // (self.step // self.ranks))
        return batches

    def _steps_for(self, rests: Array) -> int:
        return -(-int(self.fewest_batches(rests).sum()) // self.ranks)


class Arrangement(NamedTuple):
    """An epoch from the position `origin` on. Its arrays count from there."""

    origin: int
    step: int
    # For each position: its sample's place in the plain order, or EMPTY, and whether it counts.
    places: Array
    valid: Array
    # For each whole step, the place of its last sample. They ascend.
    times: Array
    # For each step and rank.
    buckets: Array

    def places_at(self, positions: Array) -> Array:
        """Of the samples that count."""
        rows = positions[(positions >= self.origin) & (positions < self.origin + len(self.places))]
        places: Array = self.places[rows - self.origin][self.valid[rows - self.origin]]
        return places.astype(np.int64)


class Bucketing:
    """`buckets_of` takes records, and gives each one's row of `sizes`, or -1 if it is not known."""

    def __init__(self, ids: IdMap, buckets_of: Callable[[Array], Array], sizes: Array) -> None:
        self._ids, self.sizes, self.varies = ids, sizes, ids.varies
        records = ids.records_of(None)
        self._buckets = np.zeros(ids.record_count, np.int16)
        for first in range(0, len(records), _AT_ONCE):
            own = records[first : first + _AT_ONCE]
            self._buckets[own] = buckets_of(own)
        # It fits a JSON number.
        self.digest = int(digest(known := self._buckets[records])[:12], 16)
        # The others will fail at their steps. In the largest bucket, they rarely add one.
        self._buckets[self._buckets < 0] = np.bincount(known[known >= 0], minlength=1).argmax()
        self._counts = functools.lru_cache(2)(self._count)
        # A resumed epoch, the next one, and the one that is being counted.
        self._arranged: dict[tuple[bytes, int], Arrangement] = {}
        self._arranging = threading.Lock()

    def count(self, order: Order, epoch: int, plain: Plain) -> int:
        """The positions of an epoch."""
        cut = _cuts_of(order)[-1][0]
        if order.earlier:
            # One more stands for what is dropped, so that a resume with no step left has a place.
            arranged = self.arranged(order, epoch, plain)
            return (
                arranged.origin + len(arranged.places) + (cut.last_batch == "drop" and cut.step > 1)
            )
        whole, more = cut.counted(counts := self._counts(epoch * self.varies))
        if not whole.sum() + more:
            raise SpecError(
                f'last_batch="drop" leaves no step: the largest bucket has {counts.max()} samples, '
                f'and a step takes {cut.step}. Lower the batch size, or use "partial" or "pad"'
            )
        return (int(whole.sum()) + more) * cut.step

    def warnings(self, order: Order) -> list[str]:
        counts = self._counts(0)
        small = np.flatnonzero((counts > 0) & (counts < order.bucket_step))
        if order.bucket_rest != "drop" or not len(small):
            return []
        width, height = self.sizes[small[0]].tolist()
        return [
            f'last_batch="drop" leaves out all {counts[small].sum()} samples of the buckets that '
            f"cannot fill a step of {order.bucket_step}, such as ({height}, {width}). Take those "
            'sizes out of ResizeToBucket, or use "partial" or "pad"'
        ]

    def arranged(self, order: Order, epoch: int, plain: Plain) -> Arrangement:
        if order.lengths_digest != self.digest:
            raise DataChangedError(
                "this worker puts the images in other buckets than the job began with; give all "
                "the workers the same data, and the permission to read it"
            )
        if (found := self._arranged.get(key := (order.SerializeToString(), epoch))) is not None:
            return found
        with self._arranging:
            if (found := self._arranged.get(key)) is None:
                found = self._arrange(order, epoch, plain)
                self._arranged = dict([*list(self._arranged.items())[-2:], (key, found)])
        return found

    def _count(self, epoch: int) -> Array:
        return np.bincount(self._of_epoch(epoch, lambda ids: ids))

    def _of_epoch(self, epoch: int, ids_at: Callable[[Array], Array]) -> Array:
        buckets = np.empty(size := self._ids.size, np.int16)
        for first in range(0, size, _AT_ONCE):
            ids = ids_at(np.arange(first, min(first + _AT_ONCE, size)))
            buckets[first : first + _AT_ONCE] = self._buckets[self._ids.records_at(ids, epoch)]
        return buckets

    def _arrange(self, order: Order, epoch: int, plain: Plain) -> Arrangement:
        buckets = self._of_epoch(epoch, functools.partial(plain, order, epoch))
        left: Array = np.arange(
            len(buckets), dtype=np.int32 if len(buckets) < 1 << 31 else np.int64
        )
        *earlier, (cut, _) = _cuts_of(order)
        origin = 0
        for former, stop in earlier:
            past = _arrangement(left, buckets, former, origin, order.lanes)
            check_range("where the batch size changed", stop, origin, origin + len(past.places))
            is_left = np.zeros(len(buckets), bool)
            is_left[left] = True
            is_left[past.places[: stop - origin][past.valid[: stop - origin]]] = False
            left, origin = np.flatnonzero(is_left).astype(left.dtype), stop
        return _arrangement(left, buckets, cut, origin, order.lanes)


def _cuts_of(order: Order) -> list[tuple[_Cut, int]]:
    """Each that the epoch has had, with the position up to which it held."""
    check_choice("last_batch", order.bucket_rest, *LAST_BATCHES)
    changes = len(order.earlier) / 4
    check_range("the changes of batch size in an epoch", changes, 0, limits.BUDGET_CHANGES)
    if len(order.earlier) % 4 or not set(order.earlier[2::4]) <= {*range(len(LAST_BATCHES))}:
        raise SpecError("the order's earlier batch sizes are damaged")
    cuts = [
        (_Cut(step, ranks, LAST_BATCHES[rest]), stop)
        for step, ranks, rest, stop in np.array(order.earlier, np.int64).reshape(-1, 4).tolist()
    ]
    cuts.append((_Cut(order.bucket_step, order.bucket_ranks, order.bucket_rest), 0))
    for cut, _ in cuts:
        check_range("bucket_ranks", cut.ranks, 1, limits.WORLD_SIZE)
        check_range("a bucketed step", cut.step, cut.ranks, limits.BATCH_SIZE)
    return cuts


def _arrangement(left: Array, buckets: Array, cut: _Cut, origin: int, lanes: int) -> Arrangement:
    """Of the samples at the ascending places that are `left`. `buckets` has one for every place."""
    own, step = buckets[left], cut.step
    members, counts = left[np.argsort(own, kind="stable")], np.bincount(own)
    starts, (whole, more) = offsets_of(counts)[:-1], cut.counted(counts)
    check_range("the positions for the buckets' last samples", more * step, 0, _MOST_SPARE)
    firsts = starts.repeat(whole) + step * indices_in_runs(0 * whole, whole)
    firsts = firsts[np.argsort(members[firsts + step - 1])]
    places = np.full((len(firsts) + more, step), EMPTY, left.dtype)
    table, last = places[: len(firsts)], places[len(firsts) :]
    # A step's columns, rank by rank.
    columns = np.argsort((origin + np.arange(step)) % cut.ranks, kind="stable")
    for row in range(0, len(firsts), count := -(-_AT_ONCE // step)):
        chosen = members[firsts[row : row + count, None] + np.arange(step)]
        if lanes > 1:  # So that a rank mostly reads its own lane's blocks.
            chosen[:, columns] = np.take_along_axis(
                chosen, np.argsort(chosen % lanes, axis=1, kind="stable"), axis=1
            )
        table[row : row + count] = chosen
    # The buckets that have samples left over, in the order of the first of those.
    rests, starts = counts - whole * step, starts + whole * step
    rest = np.flatnonzero(rests)
    rest = rest[np.argsort(members[starts[rest]])]
    by_rank = np.zeros((len(places), cut.ranks), np.int16)
    by_rank[: len(firsts)] = buckets[table[:, :1]]
    valid = np.ones(places.shape, bool)
    if more and cut.last_batch == "pad":
        # The repeats begin again from the bucket's first sample.
        indices = (counts - rests)[rest, None] + np.arange(step)
        last[:] = members[offsets_of(counts)[rest, None] + indices % counts[rest, None]]
        valid[len(firsts) :], by_rank[len(firsts) :] = indices < counts[rest, None], rest[:, None]
    elif more:
        sizes = shared_out(rests[rest], more * cut.ranks, cut.fewest_batches(rests[rest]))
        samples = members[indices_in_runs(starts[rest], rests[rest])]
        rows, ranks = np.divmod(np.arange(len(sizes)), cut.ranks)
        # A rank has the positions with one value of `position % ranks`.
        first = (ranks - origin - (len(firsts) + rows) * step) % cut.ranks
        within = first.repeat(sizes) + cut.ranks * indices_in_runs(0 * sizes, sizes)
        last[rows.repeat(sizes), within] = samples
        valid[len(firsts) :] = last != EMPTY
        leading = samples[offsets_of(sizes)[:-1].clip(max=len(samples) - 1)]
        by_rank[len(firsts) :] = buckets[leading].reshape(more, cut.ranks)
    times = members[firsts + step - 1]
    return Arrangement(origin, step, places.ravel(), valid.ravel(), times, by_rank)
