"""Groups of samples under a budget. Each is one position of the order, and one rank's batch.

Samples are sorted into classes by how many of their length fit in the budget, and then cut into
groups. So the groups' sizes follow from the lengths alone, and no group depends on the number of
ranks. Each epoch shuffles the samples within their classes, and then the groups.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import functools
import heapq
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from feedline.errors import DataChangedError, SpecError, printable
from feedline.fields import Array, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.v1.worker_pb2 import Order
from feedline.wire import limits, shards
from feedline.wire.arguments import check_range
from feedline_server.digest import digest
from feedline_server.draws import key_of, mix
from feedline_server.ordering.order import permute
from feedline_server.ordering.records import IdMap

# A class holds the counts that agree in this many of their highest bits, so within 1 in 16.
_BITS = 5
_STEPS = 1 << _BITS - 1


class Groups:
    def __init__(self, lengths: Array, budget: int, ids: Array | None = None) -> None:
        """`lengths` has one for each of `ids`, which by default are all the samples'."""
        fitting = np.minimum(budget // lengths.clip(1), limits.BATCH_SIZE)
        # Samples over the budget are bad. They are spread among the others, so that no rank meets
        # them all at once, and no batch is left empty if that can be helped.
        if len(bad := np.flatnonzero(fitting == 0)):
            hosts = fitting[fitting > 1] if fitting.max() > 1 else np.ones(1, np.int64)
            fitting[bad] = hosts[np.arange(len(bad)) * len(hosts) // len(bad)]
        shifts = np.maximum(np.frexp(fitting.astype(np.float32))[1] - _BITS, 0)
        classes = (_STEPS * shifts + (fitting >> shifts)).astype(np.int16)
        members = np.argsort(classes, kind="stable")
        # Their places in this list are called slots.
        self._members = members if ids is None else ids[members]
        self._class_starts = offsets_of(np.bincount(classes))
        # For each run of groups of one size: its first slot, that size, and how many it has.
        runs, slot = [], 0
        for number, stop in enumerate(self._class_starts[1:].tolist()):
            if slot < stop:
                shift = max(number // _STEPS - 1, 0)
                size = number - _STEPS * shift << shift
                runs.append((slot, size, count := -(-(stop - slot) // size)))
                slot += size * count
        self._slots, self._sizes, counts = np.array(runs, np.int64).reshape(-1, 3).T
        self._firsts = offsets_of(counts)
        self.count = int(self._firsts[-1])

    def at(self, order: Order, epoch: int, positions: Array) -> tuple[Array, Array]:
        """The ids of the groups at these positions, one group after another, and their sizes."""
        slots, sizes = self._spans(self._numbers(order, epoch, positions))
        slots = np.arange(sizes.sum()) + np.repeat(slots - offsets_of(sizes)[:-1], sizes)
        if order.shuffle:
            classes = np.searchsorted(self._class_starts, slots, "right") - 1
            starts, stops = self._class_starts[classes], self._class_starts[classes + 1]
            keys = key_of(b"classes", order.seed, epoch) ^ mix(classes.astype(np.uint64))
            slots = starts + permute(slots - starts, stops - starts, keys)
        return self._members[slots], sizes

    def positions_of(self, order: Order, epoch: int, ids: Array) -> Array:
        """Of the groups that have these samples. It goes through them all."""
        found, step = [ids[:0]], max(1, _AT_ONCE // int(self._sizes.max()))
        for first in range(0, self.count, step):
            positions = np.arange(first, min(first + step, self.count))
            members, sizes = self.at(order, epoch, positions)
            found.append(positions.repeat(sizes)[np.isin(members, ids)])
        return np.concatenate(found)

    def sizes_at(self, order: Order, epoch: int, positions: Array) -> Array:
        return self._spans(self._numbers(order, epoch, positions))[1]

    def _numbers(self, order: Order, epoch: int, positions: Array) -> Array:
        """The largest group comes last, as the last step may have to share it among the ranks."""
        last = self.count - 1
        ending = np.arange(max(last - 1, 0), last + 1)[::-1]
        largest = ending[self._spans(ending)[1].argmax()]
        numbers, is_early = np.full(len(positions), largest), positions < last
        early = positions[is_early]
        if order.shuffle:
            key = key_of(b"groups", order.seed, epoch)
            early = permute(early, np.full(len(early), last), np.full(len(early), key))
        numbers[is_early] = early + (early >= largest)
        return numbers

    def _spans(self, numbers: Array) -> tuple[Array, Array]:
        """Each group's first slot, and its size."""
        runs = np.searchsorted(self._firsts, numbers, "right") - 1
        slots = self._slots[runs] + (numbers - self._firsts[runs]) * self._sizes[runs]
        return slots, np.minimum(self._sizes[runs], len(self._members) - slots)


def shared_out(sizes: Array, ranks: int, fewest: Array | int = 1) -> Array:
    """Cuts groups of these sizes into a part for each rank, and gives the parts' sizes in turn.

    Each group has at least its `fewest` parts.
    """
    counts = np.broadcast_to(fewest, sizes.shape).tolist()
    # The next cut goes where it leaves the largest parts, so a part is empty only if one must be.
    heap = [(-sizes[number] / (parts + 1), number, parts) for number, parts in enumerate(counts)]
    heapq.heapify(heap)
    for _ in range(ranks - sum(counts)):
        _, number, parts = heap[0]
        heapq.heapreplace(heap, (-sizes[number] / (parts + 2), number, parts + 1))
    in_turn = sorted((number, parts) for _, number, parts in heap)
    return np.concatenate([np.diff(np.arange(n + 1) * sizes[at] // n) for at, n in in_turn])


_AT_ONCE = 1 << 20


class Chosen(NamedTuple):
    ids: Array
    records: Array
    # Of each sample's group.
    positions: Array
    # For each step: the row at which it ends, and its samples on all the ranks.
    ends: Array
    step_samples: Array


class SampleLengths(Protocol):
    """How long each sample will be, in the units that the groups are planned in."""

    @property
    def faults(self) -> list[list[str]]: ...

    def delivered(self, records: Array) -> Array: ...

    def units(self, budget: float) -> int: ...

    def over(self, length: int, budget: float) -> str: ...


class Budgeting:
    """The samples of a request whose positions are groups under a budget."""

    def __init__(self, ids: IdMap, name_of: Callable[[int], str], lengths: SampleLengths) -> None:
        self._ids, self._name_of, self.lengths = ids, name_of, lengths
        # Whether each epoch has other samples, and so another number of groups.
        self.varies = ids.varies
        records, digests = ids.records_of(None), []
        self._longest = self._longest_record = total = 0
        for first in range(0, len(records), _AT_ONCE):
            own = lengths.delivered(records[first : first + _AT_ONCE]).astype(np.int64)
            digests.append(digest(own).encode())
            total += int(own.sum())
            if own.max() > self._longest:
                self._longest, self._longest_record = (
                    int(own.max()),
                    int(records[first + own.argmax()]),
                )
        self.mean_length = total / len(records)
        # It fits a JSON number.
        self.digest = int(digest(*digests)[:12], 16)
        # A resumed epoch, the next one, and the one that is being counted.
        self._groups = functools.lru_cache(3)(self._plan)

    def count(self, order: pb.Order, epoch: int) -> int:
        """The positions of an epoch."""
        origin, groups = self.groups_of(order, epoch)
        return origin + groups.count

    def failures(self, budget: float) -> list[pb.Failure]:
        """One sample that is known to be bad, if any is, so that a Loader can raise at once."""
        faults = self.lengths.faults[:1]
        if not faults and self._longest > self.lengths.units(budget):
            name = self._name_of(self._longest_record)
            faults = [[name, self.lengths.over(self._longest, budget)]]
        return [pb.Failure(sample=printable(name), reason=printable(why)) for name, why in faults]

    def choose(self, request: pb.BatchRequest) -> Chosen:
        order, epoch, bounds = request.order, request.epoch, np.array(request.bounds, np.int64)
        self.check_lengths(order)
        origin, groups = self.groups_of(order, epoch)
        counts = shards.count_before(bounds, request.shards, request.num_shards)
        if (
            request.HasField("part")
            or np.diff(counts).max() > 1
            or np.diff(bounds).max() > limits.WORLD_SIZE
            or not origin <= bounds[0] <= bounds[-2] < origin + groups.count
        ):
            raise SpecError(
                "under a budget, each step must be in the epoch, and give a rank one group"
            )
        positions = shards.positions_in(request.bounds, request.shards, request.num_shards)
        end = origin + groups.count
        is_shared = (positions >= bounds[-2]) & (bounds[-1] > end)
        ids, sizes = groups.at(order, epoch, positions[~is_shared] - origin)
        if is_shared.any():  # The last step has fewer groups than ranks.
            pooled, pooled_sizes = groups.at(order, epoch, np.arange(bounds[-2], end) - origin)
            cuts = offsets_of(shared_out(pooled_sizes, int(bounds[-1] - bounds[-2])))
            own = pooled[slice(*cuts[positions[-1] - bounds[-2] :][:2])]
            ids, sizes = np.append(ids, own), np.append(sizes, len(own))
        everyones = groups.sizes_at(
            order, epoch, np.arange(bounds[0], min(bounds[-1], end)) - origin
        )
        step_samples = np.diff(offsets_of(everyones)[bounds.clip(max=end) - bounds[0]])
        records, ends = self._ids.records_at(ids, epoch), offsets_of(sizes)[counts[1:] - counts[0]]
        return Chosen(ids, records, np.repeat(positions, sizes), ends, step_samples)

    def check_lengths(self, order: pb.Order) -> None:
        if order.lengths_digest != self.digest:
            raise DataChangedError(
                f"this worker finds other lengths of {order.bucket_by!r} than the job began with; "
                "give all the workers the same data, code and version of the tokenizers library"
            )

    def groups_of(self, order: pb.Order, epoch: int) -> tuple[int, Groups]:
        """The first position under the order's own budget, and the groups from there on."""
        check_range("batch_budget", order.budget, limits.LEAST_BUDGET, limits.BUDGET)
        check_range(
            "the changes of budget in an epoch", len(order.earlier) / 2, 0, limits.BUDGET_CHANGES
        )
        if order.earlier:
            return self._groups(
                order.budget, epoch, tuple(order.earlier), order.seed, order.shuffle
            )
        return self._groups(order.budget, epoch if self.varies else 0, (), 0, False)

    def _plan(
        self, budget: float, epoch: int, earlier: tuple[float, ...], seed: int, shuffle: bool
    ) -> tuple[int, Groups]:
        size, order = self._ids.size, pb.Order(seed=seed, shuffle=shuffle)
        lengths, ids, origin = np.empty(size, np.int64), None, 0
        for first in range(0, size, _AT_ONCE):
            own = np.arange(first, min(first + _AT_ONCE, size))
            lengths[own] = self.lengths.delivered(self._ids.records_at(own, epoch))
        for former, stop in zip(earlier[::2], map(int, earlier[1::2]), strict=False):
            check_range("an earlier budget", former, limits.LEAST_BUDGET, limits.BUDGET)
            groups = Groups(
                lengths if ids is None else lengths[ids], self.lengths.units(former), ids
            )
            check_range("where a budget changed", stop, origin, origin + groups.count - 1)
            ids = np.sort(groups.at(order, epoch, np.arange(stop - origin, groups.count))[0])
            origin = stop
        return origin, Groups(
            lengths if ids is None else lengths[ids], self.lengths.units(budget), ids
        )
