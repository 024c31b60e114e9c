"""Groups of samples under a budget. Each is one position of the order, and one rank's batch.

Samples are sorted into classes by how many of their length fit in the budget, and then cut into
groups. So the groups' sizes follow from the lengths alone, and no group depends on the number of
ranks. Each epoch shuffles the samples within their classes, and then the groups.

Checkpoints depend on these exact values: a change needs a new checkpoint version.
"""

from __future__ import annotations

import heapq

import numpy as np

from feedline.fields import Array, offsets_of
from feedline.v1.worker_pb2 import Order
from feedline.wire import limits
from feedline_server.plan.keys import key_of, mix
from feedline_server.plan.order import permute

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


def shared_out(sizes: Array, ranks: int) -> Array:
    """Cuts groups of these sizes into a part for each rank, and gives the parts' sizes in turn."""
    # The next cut goes where it leaves the largest parts, so a part is empty only if one must be.
    heap = [(-size / 2, number, 1) for number, size in enumerate(sizes.tolist())]
    heapq.heapify(heap)
    for _ in range(ranks - len(sizes)):
        _, number, parts = heap[0]
        heapq.heapreplace(heap, (-sizes[number] / (parts + 2), number, parts + 1))
    in_turn = sorted((number, parts) for _, number, parts in heap)
    return np.concatenate([np.diff(np.arange(n + 1) * sizes[at] // n) for at, n in in_turn])
