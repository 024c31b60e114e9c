"""From a source's ids to its records.

A record is one stored sample. A format's ids are its records. A subset or a mixture is only a map
from its own ids to the records of the sources under it, which are numbered end to end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, offsets_of
from feedline.wire import limits
from feedline_server.digest import digest
from feedline_server.ordering.mixture import Mixture

_MOST_BLOCKS = 1 << 20
_SEARCHED_AT_ONCE = 1 << 20


class Choice(NamedTuple):
    """The records of some range that a source may give."""

    size: int
    # Names the choice within the range. It is empty if all are chosen.
    key: str
    # Gives them, in ascending order.
    records: Callable[[], Array]


def even_cuts(size: int, count: int) -> Array:
    """The starts of about `count` equal runs, and then the end of the last."""
    count = max(1, min(count, size))
    each, longer = divmod(size, count)
    cuts: Array = (numbers := np.arange(count + 1)) * each + np.minimum(numbers, longer)
    return cuts


def where_in(values_at: Callable[[Array], Array], size: int, wanted: Array) -> Array:
    """The numbers below `size` whose values are among those wanted. It tries them all."""
    runs = (
        np.arange(first, min(first + _SEARCHED_AT_ONCE, size))
        for first in range(0, size if len(wanted) else 0, _SEARCHED_AT_ONCE)
    )
    return np.concatenate([wanted[:0], *(run[np.isin(values_at(run), wanted)] for run in runs)])


class IdMap:
    """Each id is its own record."""

    # Whether its ids mean other samples in each epoch.
    varies = False
    # Whether each id has a higher record than the one before.
    is_ascending = True

    def __init__(self, size: int) -> None:
        self.size = self.record_count = size

    @property
    def distinct_count(self) -> int:
        """About how many records it gives, over its epochs."""
        return min(self.size, self.record_count)

    def records_at(self, ids: Array, epoch: int) -> Array:
        return ids

    def ids_of(self, records: Array, epoch: int) -> Array:
        """All the ids that stand for any of these."""
        if type(self) is IdMap:
            return records
        return where_in(partial(self.records_at, epoch=epoch), self.size, records)

    def records_of(self, ids: Array | None) -> Array:
        """In ascending order, all that these ids may stand for in any epoch. None means all ids."""
        return np.arange(self.size) if ids is None else np.unique(ids)

    def among(self, first: int, stop: int) -> Choice:
        """The range lies in one format's records."""
        return Choice(stop - first, "", partial(np.arange, first, stop))

    def blocks(self, starts: Array) -> Array:
        """From the starts of blocks of records, to those of runs of ids that lie in few blocks."""
        return starts


class _Over(IdMap):
    def __init__(self, inner: IdMap, size: int) -> None:
        self._inner, self.size = inner, size
        self.record_count, self.varies = inner.record_count, inner.varies

    @cached_property
    def _records(self) -> Array:
        return self.records_of(None)

    def among(self, first: int, stop: int) -> Choice:
        own = self._records[slice(*np.searchsorted(self._records, [first, stop]))]
        return Choice(len(own), "" if len(own) == stop - first else digest(own - first), own.copy)


class Subset(_Over):
    def __init__(self, inner: IdMap, ids: Array) -> None:
        super().__init__(inner, len(ids))
        self._ids = ids

    @cached_property
    def is_ascending(self) -> bool:  # type: ignore[override]
        return self._inner.is_ascending and bool((np.diff(self._ids) > 0).all())

    def blocks(self, starts: Array) -> Array:
        inner = self._inner.blocks(starts)
        if (np.diff(self._ids) < 0).any():
            return even_cuts(self.size, len(inner) - 1)
        return np.unique(np.searchsorted(self._ids, inner))

    def records_at(self, ids: Array, epoch: int) -> Array:
        return self._inner.records_at(self._ids[ids], epoch)

    def records_of(self, ids: Array | None) -> Array:
        return self._inner.records_of(self._ids if ids is None else self._ids[ids])


class KeptRuns(_Over):
    """Some of each run of records, which are looked up as they are needed.

    `firsts` are the runs' starts. `take` gives a kept record, counted from its run's start, by
    that run and its place among those kept there.
    """

    def __init__(
        self,
        inner: IdMap,
        firsts: Array,
        kept: Sequence[tuple[int, str]],
        take: Callable[[Array, Array], Array],
        blocks: Array,
    ) -> None:
        """`kept` has each run's count and key, and `blocks` the starts of the ids' blocks."""
        self._first_ids = offsets_of(np.array([count for count, _ in kept], np.int64))
        super().__init__(inner, int(self._first_ids[-1]))
        self._firsts, self._kept, self._take, self._blocks = firsts, kept, take, blocks

    def records_at(self, ids: Array, epoch: int) -> Array:
        runs = np.searchsorted(self._first_ids, ids, "right") - 1
        records: Array = self._firsts[runs] + self._take(runs, ids - self._first_ids[runs])
        return records

    def records_of(self, ids: Array | None) -> Array:
        return self.records_at(np.arange(self.size) if ids is None else np.unique(ids), 0)

    def among(self, first: int, stop: int) -> Choice:
        run = int(np.searchsorted(self._firsts, first, "right")) - 1
        if self._firsts[run : run + 2].tolist() != [first, stop]:
            return super().among(first, stop)
        (count, key), ids = self._kept[run], self._first_ids[run : run + 2]
        return Choice(count, key * (count < stop - first), lambda: self.records_of(np.arange(*ids)))

    def blocks(self, starts: Array) -> Array:
        return self._blocks


class Cycle(_Over):
    """The first `size` samples, starting again at the end."""

    @property
    def is_ascending(self) -> bool:  # type: ignore[override]
        return self._inner.is_ascending and self.size <= self._inner.size

    def among(self, first: int, stop: int) -> Choice:
        if self.size >= self._inner.size:
            return self._inner.among(first, stop)
        if type(self._inner) is not IdMap:
            return super().among(first, stop)
        count = min(max(self.size - first, 0), stop - first)
        key = f"first {count}" * (count < stop - first)
        return Choice(count, key, partial(np.arange, first, first + count))

    def blocks(self, starts: Array) -> Array:
        inner, passes = self._inner.blocks(starts)[:-1], -(-self.size // self._inner.size)
        if passes * len(inner) > _MOST_BLOCKS:
            return even_cuts(self.size, _MOST_BLOCKS)
        tiled = np.add.outer(np.arange(passes) * self._inner.size, inner).ravel()
        return np.append(tiled[tiled < self.size], self.size)

    def records_at(self, ids: Array, epoch: int) -> Array:
        return self._inner.records_at(ids % self._inner.size, epoch)

    def ids_of(self, records: Array, epoch: int) -> Array:
        starts = np.arange(0, self.size, self._inner.size)
        ids: Array = np.add.outer(starts, self._inner.ids_of(records, epoch)).ravel()
        return ids[ids < self.size]

    def records_of(self, ids: Array | None) -> Array:
        if ids is not None:
            return self._inner.records_of(ids % self._inner.size)
        is_part = self.size < self._inner.size
        return self._inner.records_of(np.arange(self.size) if is_part else None)


class Shifted(_Over):
    """One of several parts, with the records that it has among them all."""

    def __init__(self, inner: IdMap, first: int) -> None:
        super().__init__(inner, inner.size)
        self._first = first

    def records_at(self, ids: Array, epoch: int) -> Array:
        return self._first + self._inner.records_at(ids, epoch)

    def records_of(self, ids: Array | None) -> Array:
        return self._first + self._inner.records_of(ids)


class Balanced(_Over):
    """Draws evenly from groups. Group n has `counts[n]` of the `members`, from `firsts[n]` on."""

    is_ascending = False

    def __init__(self, inner: IdMap, members: Array, firsts: Array, counts: Array) -> None:
        super().__init__(inner, inner.size)
        self._members, self._firsts, self.varies = members, firsts, True
        self._mixture = Mixture(counts.tolist(), [1] * len(counts), self.size)

    def records_at(self, ids: Array, epoch: int) -> Array:
        drawn = self._mixture.draw(ids, epoch)
        return self._inner.records_at(self._members[self._firsts[drawn.sources] + drawn.ids], epoch)

    def records_of(self, ids: Array | None) -> Array:
        return self._inner.records_of(None)

    def blocks(self, starts: Array) -> Array:
        return even_cuts(self.size, len(starts) - 1)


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

    def among(self, first: int, stop: int) -> Choice:
        number = int(np.searchsorted(self._first_records, first, "right")) - 1
        start = int(self._first_records[number])
        own = self._parts[number].among(first - start, stop - start)
        return own._replace(records=lambda: start + own.records())

    def _blocks_of_parts(self, starts: Array) -> list[Array]:
        edges = np.searchsorted(starts, self._first_records)
        return [
            part.blocks(starts[low : high + 1] - starts[low])
            for part, low, high in zip(self._parts, edges, edges[1:], strict=False)
        ]


class Concatenated(_Several):
    def __init__(self, parts: Sequence[IdMap]) -> None:
        super().__init__(parts, checked_size(sum(part.size for part in parts)))
        self._first_ids = offsets_of(np.array([part.size for part in parts]))
        self.varies = any(part.varies for part in parts)

    @property
    def is_ascending(self) -> bool:  # type: ignore[override]
        return all(part.is_ascending for part in self._parts)

    def blocks(self, starts: Array) -> Array:
        pairs = zip(self._first_ids, self._blocks_of_parts(starts), strict=False)
        return np.unique(np.concatenate([first + own for first, own in pairs]))

    def records_at(self, ids: Array, epoch: int) -> Array:
        records = np.empty(len(ids), np.int64)
        for number, rows, own in among_parts(self._first_ids, ids):
            records[rows] = self._first_records[number] + self._parts[number].records_at(own, epoch)
        return records

    def ids_of(self, records: Array, epoch: int) -> Array:
        found = [
            self._first_ids[number] + self._parts[number].ids_of(own, epoch)
            for number, _, own in among_parts(self._first_records, records)
        ]
        return np.concatenate([records[:0], *found])

    def records_of(self, ids: Array | None) -> Array:
        if ids is None:
            return super().records_of(None)
        found = [
            self._first_records[number] + self._parts[number].records_of(own)
            for number, _, own in among_parts(self._first_ids, ids)
        ]
        return np.concatenate(found)


class Mixed(_Several):
    varies, is_ascending = True, False

    def __init__(self, parts: Sequence[IdMap], weights: Sequence[float], size: int) -> None:
        """A `size` of 0 stands for the sum of the parts'."""
        sizes = [part.size for part in parts]
        super().__init__(parts, size or checked_size(sum(sizes)))
        self.mixture = Mixture(sizes, weights, self.size)

    def blocks(self, starts: Array) -> Array:
        """A run of ids takes from every part, so it is long enough to use up most of its blocks."""
        count = sum(len(each) - 1 for each in self._blocks_of_parts(starts))
        drawn = count * self.size // sum(part.size for part in self._parts)
        return even_cuts(self.size, min(drawn // (2 * len(self._parts)), _MOST_BLOCKS))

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
