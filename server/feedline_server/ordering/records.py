"""From a source's ids to its records.

A record is one stored sample. A format's ids are its records. A subset or a mixture is only a map
from its own ids to the records of the sources under it, which are numbered end to end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, offsets_of
from feedline.wire import limits
from feedline_server.ordering.mixture import Mixture


class IdMap:
    """Each id is its own record."""

    # Whether its ids mean other samples in each epoch.
    varies = False

    def __init__(self, size: int) -> None:
        self.size = self.record_count = size

    @property
    def distinct_count(self) -> int:
        """About how many records it gives, over its epochs."""
        return min(self.size, self.record_count)

    def records_at(self, ids: Array, epoch: int) -> Array:
        return ids

    def records_of(self, ids: Array | None) -> Array:
        """In ascending order, all that these ids may stand for in any epoch. None means all ids."""
        return np.arange(self.size) if ids is None else np.unique(ids)


class _Over(IdMap):
    def __init__(self, inner: IdMap, size: int) -> None:
        self._inner, self.size = inner, size
        self.record_count, self.varies = inner.record_count, inner.varies


class Subset(_Over):
    def __init__(self, inner: IdMap, ids: Array) -> None:
        super().__init__(inner, len(ids))
        self._ids = ids

    def records_at(self, ids: Array, epoch: int) -> Array:
        return self._inner.records_at(self._ids[ids], epoch)

    def records_of(self, ids: Array | None) -> Array:
        return self._inner.records_of(self._ids if ids is None else self._ids[ids])


class Cycle(_Over):
    """The first `size` samples, starting again at the end."""

    def records_at(self, ids: Array, epoch: int) -> Array:
        return self._inner.records_at(ids % self._inner.size, epoch)

    def records_of(self, ids: Array | None) -> Array:
        if ids is not None:
            return self._inner.records_of(ids % self._inner.size)
        is_part = self.size < self._inner.size
        return self._inner.records_of(np.arange(self.size) if is_part else None)


class Balanced(_Over):
    """Draws evenly from groups. Group n has `counts[n]` of the `members`, from `firsts[n]` on."""

    def __init__(self, inner: IdMap, members: Array, firsts: Array, counts: Array) -> None:
        super().__init__(inner, inner.size)
        self._members, self._firsts, self.varies = members, firsts, True
        self._mixture = Mixture(counts.tolist(), [1] * len(counts), self.size)

    def records_at(self, ids: Array, epoch: int) -> Array:
        drawn = self._mixture.draw(ids, epoch)
        return self._inner.records_at(self._members[self._firsts[drawn.sources] + drawn.ids], epoch)

    def records_of(self, ids: Array | None) -> Array:
        return self._inner.records_of(None)


def every_record(inner: IdMap) -> IdMap:
    """Each sample that a mixture may give, once."""
    return Subset(IdMap(inner.record_count), inner.records_of(None))


class _Several(IdMap):
    def __init__(self, parts: Sequence[IdMap], size: int) -> None:
        self._parts, self.size = parts, size
        self._first_records = offsets_of(np.array([part.record_count for part in parts]))
        self.record_count = int(self._first_records[-1])

    def records_of(self, ids: Array | None) -> Array:
        pairs = zip(self._first_records, self._parts, strict=False)
        return np.concatenate([first + part.records_of(None) for first, part in pairs])


class Concatenated(_Several):
    def __init__(self, parts: Sequence[IdMap]) -> None:
        super().__init__(parts, checked_size(sum(part.size for part in parts)))
        self._first_ids = offsets_of(np.array([part.size for part in parts]))
        self.varies = any(part.varies for part in parts)

    def records_at(self, ids: Array, epoch: int) -> Array:
        records = np.empty(len(ids), np.int64)
        for number, rows, own in among_parts(self._first_ids, ids):
            records[rows] = self._first_records[number] + self._parts[number].records_at(own, epoch)
        return records

    def records_of(self, ids: Array | None) -> Array:
        if ids is None:
            return super().records_of(None)
        found = [
            self._first_records[number] + self._parts[number].records_of(own)
            for number, _, own in among_parts(self._first_ids, ids)
        ]
        return np.concatenate(found)


class Mixed(_Several):
    varies = True

    def __init__(self, parts: Sequence[IdMap], weights: Sequence[float], size: int) -> None:
        """A `size` of 0 stands for the sum of the parts'."""
        sizes = [part.size for part in parts]
        super().__init__(parts, size or checked_size(sum(sizes)))
        self.mixture = Mixture(sizes, weights, self.size)

    @property
    def distinct_count(self) -> int:
        return min(self.record_count, sum(part.distinct_count for part in self._parts))

    def records_at(self, ids: Array, epoch: int) -> Array:
        drawn, records = self.mixture.draw(ids, epoch), np.empty(len(ids), np.int64)
        for number, rows in by_part(drawn.sources):
            part, first = self._parts[number], self._first_records[number]
            # Each pass over a part is one of its own epochs, so a mixture in it is used up too.
            for count, own in by_part(drawn.passes[rows] * part.varies):
                records[rows[own]] = first + part.records_at(drawn.ids[rows[own]], count)
        return records


def among_parts(firsts: Array, numbers: Array) -> Iterator[tuple[int, Array, Array]]:
    """For each part that has any of these: its number, their rows, and their numbers in it."""
    for part, rows in by_part(np.searchsorted(firsts, numbers, "right") - 1):
        yield part, rows, numbers[rows] - firsts[part]


def by_part(numbers: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct number, and the rows that have it."""
    order = np.argsort(numbers, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ():
        yield int(numbers[rows[0]]), rows


def checked_size(size: int) -> int:
    if size > limits.SAMPLES:
        raise SpecError(
            f"an epoch would have {size} samples, and the limit is {limits.SAMPLES}; to go on "
            "without end, use loader.stream()"
        )
    return size
