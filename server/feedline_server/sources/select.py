"""Some of a source's samples, the same in every epoch: select, take, repeat and split."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from feedline._parts import sources_in
from feedline.errors import SpecError
from feedline.fields import Array, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline_server.plan.splits import ids_of_part
from feedline_server.sources.base import Opening, Reader, opens
from feedline_server.sources.groups import groups_of, kept_if_large
from feedline_server.sources.wrapper import Wrapper
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index
from feedline_server.system.refusing import refuse

_INDEX_VERSION = 2


class Selection(Wrapper):
    """The samples with these ids. `ids_digest` is from `digest(ids)`."""

    def __init__(self, part: Reader, ids: Array, ids_digest: str | None = None) -> None:
        super().__init__(part)
        self._ids, self.size = ids, len(ids)
        self.fingerprint = digest(part.fingerprint.encode(), (ids_digest or digest(ids)).encode())

    def records_at(self, ids: Array, epoch: int) -> Array:
        return self.part.records_at(self._ids[ids], epoch)

    def records_of(self, ids: Array | None) -> Array:
        return self.part.records_of(self._ids if ids is None else self._ids[ids])


class _Cycle(Wrapper):
    """The first `size` samples, starting again at the end."""

    def __init__(self, part: Reader, size: int) -> None:
        super().__init__(part)
        self.size = size
        self.fingerprint = digest(b"cycle", part.fingerprint.encode(), np.array(size))

    def records_at(self, ids: Array, epoch: int) -> Array:
        return self.part.records_at(ids % self.part.size, epoch)

    def records_of(self, ids: Array | None) -> Array:
        if ids is None:
            return self.part.records_of(
                np.arange(self.size) if self.size < self.part.size else None
            )
        return self.part.records_of(ids % self.part.size)


@opens(pb.Select)
def open_select(source: pb.Select, opening: Opening) -> Reader:
    part = opening.part(source.source)
    ids = np.array(source.ids, np.int64) if source.ids else opening.attached[source.attached.digest]
    if ids.min() < 0 or ids.max() >= part.size:
        place = int(np.argmax((ids < 0) | (ids >= part.size)))
        raise SpecError(
            f"select was given the id {ids[place]}, at place {place} of its list, but the source "
            f"has {part.size} samples; its ids go from 0 to {part.size - 1}"
        )
    return Selection(part, ids)


@opens(pb.Take)
def open_take(source: pb.Take, opening: Opening) -> Reader:
    part = opening.part(source.source)
    return _Cycle(part, min(source.n, part.size))


@opens(pb.Repeat)
def open_repeat(source: pb.Repeat, opening: Opening) -> Reader:
    part = opening.part(source.source)
    return _Cycle(part, checked_size(source.n * part.size))


def checked_size(size: int) -> int:
    if size > limits.SAMPLES:
        raise SpecError(
            f"an epoch would have {size} samples, and the limit is {limits.SAMPLES}; to go on "
            "without end, use loader.stream()"
        )
    return size


@opens(pb.Split)
def open_split(source: pb.Split, opening: Opening) -> Reader:
    part = opening.part(source.source)
    looked_at = opening.part_as_written(source.source, part) if source.by else part
    build = partial(_split, source, looked_at, opening)
    found = kept_if_large(source, looked_at, opening, build, _INDEX_VERSION)
    if not len(found["ids"]):
        raise SpecError(
            f"part {source.part} of the split would be empty, as {source.fractions[source.part]:g} "
            f"of {found['distinct']} samples; give it a larger fraction"
        )
    selection = Selection(part, found["ids"], found["digest"])
    selection.unreadable = [*selection.unreadable, *found["faults"]]
    if found["distinct"] < part.size:
        selection.correction = "it split the repeats of one sample among several parts"
    return selection


def _split(source: pb.Split, reader: Reader, opening: Opening) -> Index:
    """It splits the distinct samples, and each takes its repeats with it."""
    _check_packed_once(source.source, opening)
    distinct = reader
    if _may_repeat(source.source):
        stored = _stored_samples([reader])
        _, firsts = np.unique(stored, return_index=True)
        if len(firsts) < reader.size:
            distinct = Selection(reader, firsts := np.sort(firsts))
    counts, members, faults = np.array([distinct.size]), None, list[tuple[str, str]]()
    if source.by:
        counts, members, _, faults = groups_of(distinct, source.by, opening)
    ids = ids_of_part(counts, members, source.fractions, source.part, source.seed)
    if distinct is not reader:
        ids = np.flatnonzero(np.isin(stored, stored[firsts[ids]]))
    return {"ids": ids, "digest": digest(ids), "distinct": distinct.size, "faults": faults}


def _check_packed_once(source: pb.Source, opening: Opening) -> None:
    """A packed row holds several documents, so no split of the rows keeps repeats together."""
    packed = [each.packed for each in sources_in(source) if each.HasField("packed")]
    packed = list({each.SerializeToString(deterministic=True): each for each in packed}.values())
    if len(packed) > 1 or any(_may_repeat(each.source) for each in packed):
        stored = _stored_samples([opening.open_part(each.source, []) for each in packed])
        if len(np.unique(stored)) < len(stored):
            refuse(
                SpecError(
                    "these packed rows hold some documents more than once, so the parts of a split "
                    "would share them; call split on the documents, and give each part to Packed"
                )
            )


def _may_repeat(source: pb.Source) -> bool:
    kinds = (each.WhichOneof("kind") for each in sources_in(source))
    return any(kind in ("repeat", "select", "concat") for kind in kinds)


def _stored_samples(readers: Sequence[Reader]) -> Array:
    """A number for each id of each reader in turn. Ids of one stored sample have the same."""
    found, end = [], 0
    starts_by_data: dict[object, int] = {}
    for reader in readers:
        starts, leaves = [], list(_leaves_of(reader))
        for leaf in leaves:
            starts.append(starts_by_data.setdefault(_data_of(leaf), end))
            end += leaf.record_count
        firsts = offsets_of(np.array([leaf.record_count for leaf in leaves]))[:-1]
        records = reader.records_at(np.arange(reader.size), 0)
        found.append(records + (starts - firsts)[np.searchsorted(firsts, records, "right") - 1])
    return np.concatenate(found)


def _leaves_of(reader: Reader) -> Iterator[Reader]:
    """The readers whose records, end to end, are this one's. One may come several times."""
    if not reader.parts:
        yield reader
    for part in reader.parts:
        yield from _leaves_of(part)


def _data_of(leaf: Reader) -> object:
    """The same for two readers of the same files, whatever fields and classes they give."""
    if leaf.runs_code or leaf.tokens_per_sample:  # Their samples' names do not tell them apart.
        return leaf.arguments
    return leaf.record_count, leaf.name(0), leaf.name(leaf.record_count - 1)
