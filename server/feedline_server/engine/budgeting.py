"""The samples of an Ask whose positions are groups under a budget."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from feedline.errors import DataChangedError, SpecError, printable
from feedline.fields import Array, offsets_of
from feedline.v1 import worker_pb2 as pb
from feedline.wire import limits, shards
from feedline.wire.arguments import check_range
from feedline_server.engine.lengths import Lengths
from feedline_server.plan.budgets import Groups, shared_out
from feedline_server.sources.base import Reader
from feedline_server.sources.mix import varies
from feedline_server.storage.digest import digest

_AT_ONCE = 1 << 20


class Chosen(NamedTuple):
    ids: Array
    # For each sample: its group's position, and how long it will be.
    positions: Array
    lengths: Array
    # For each step: the row at which it ends, and its samples on all the ranks.
    ends: Array
    step_samples: Array


class Budgeting:
    def __init__(self, reader: Reader, lengths: Lengths) -> None:
        self._reader, self.lengths = reader, lengths
        # Whether each epoch has other samples, and so another number of groups.
        self.varies = varies(reader)
        records, digests = reader.records_of(None), []
        self._longest = self._longest_record = 0
        for first in range(0, len(records), _AT_ONCE):
            own = lengths.delivered(records[first : first + _AT_ONCE]).astype(np.int64)
            digests.append(digest(own).encode())
            if own.max() > self._longest:
                self._longest, self._longest_record = (
                    int(own.max()),
                    int(records[first + own.argmax()]),
                )
        # It fits a JSON number.
        self.digest = int(digest(*digests)[:12], 16)
        # A resumed epoch, the next one, and the one that is being counted.
        self._groups = functools.lru_cache(3)(self._plan)

    def count(self, order: pb.Order, epoch: int) -> int:
        """The positions of an epoch."""
        origin, groups = self._groups_of(order, epoch)
        return origin + groups.count

    def failures(self, budget: float) -> list[pb.Failure]:
        """One sample that is known to be bad, if any is, so that a Loader can raise at once."""
        faults = self.lengths.faults[:1]
        if not faults and self._longest > self.lengths.units(budget):
            name = self._reader.name(self._longest_record)
            faults = [[name, self.lengths.over(self._longest, budget)]]
        return [pb.Failure(sample=printable(name), reason=printable(why)) for name, why in faults]

    def choose(self, ask: pb.Ask) -> Chosen:
        order, epoch, bounds = ask.order, ask.epoch, np.array(ask.bounds, np.int64)
        if order.lengths_digest != self.digest:
            raise DataChangedError(
                f"this worker finds other lengths of {order.bucket_by!r} than the job began with; "
                "give all the workers the same data, code and version of the tokenizers library"
            )
        origin, groups = self._groups_of(order, epoch)
        counts = shards.count_before(bounds, ask.shards, ask.num_shards)
        if (
            ask.HasField("part")
            or np.diff(counts).max() > 1
            or np.diff(bounds).max() > limits.WORLD_SIZE
            or not origin <= bounds[0] <= bounds[-2] < origin + groups.count
        ):
            raise SpecError(
                "under a budget, each step must be in the epoch, and give a rank one group"
            )
        positions = shards.positions_in(ask.bounds, ask.shards, ask.num_shards)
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
        lengths = self.lengths.delivered(self._reader.records_at(ids, epoch))
        ends = offsets_of(sizes)[counts[1:] - counts[0]]
        return Chosen(ids, np.repeat(positions, sizes), lengths, ends, step_samples)

    def _groups_of(self, order: pb.Order, epoch: int) -> tuple[int, Groups]:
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
        """The first position under this budget, and the groups from there on."""
        size, order = self._reader.size, pb.Order(seed=seed, shuffle=shuffle)
        lengths, ids, origin = np.empty(size, np.int64), None, 0
        for first in range(0, size, _AT_ONCE):
            own = np.arange(first, min(first + _AT_ONCE, size))
            lengths[own] = self.lengths.delivered(self._reader.records_at(own, epoch))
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
