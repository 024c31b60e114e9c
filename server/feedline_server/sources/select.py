"""Some of a source's samples, the same in every epoch: select, take, repeat and split."""

from __future__ import annotations

from functools import partial

import numpy as np

from feedline._parts import sources_in
from feedline.errors import SpecError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline_server.plan.splits import ids_of_part
from feedline_server.sources.base import Opening, Reader, opens
from feedline_server.sources.groups import groups_of, kept_if_large
from feedline_server.sources.wrapper import Wrapper
from feedline_server.storage.digest import digest
from feedline_server.storage.index import Index

_SPLIT_OF_REPEATS = (
    "a source is split after `repeat`, so its parts share samples; split first, and repeat a part"
)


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
    reader = _Cycle(part, min(source.n, part.size))
    if source.n > part.size:
        short = (
            f"take({source.n}) gives the {part.size} samples that there are; for more, repeat it"
        )
        reader.warnings = [*reader.warnings, short]
    return reader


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
    found = kept_if_large(source, looked_at, opening, partial(_split, source, looked_at, opening))
    if not len(found["ids"]):
        raise SpecError(
            f"part {source.part} of the split would be empty, as {source.fractions[source.part]:g} "
            f"of {part.size} samples; give it a larger fraction"
        )
    selection = Selection(part, found["ids"], found["digest"])
    if any(each.HasField("repeat") for each in sources_in(source.source)):
        selection.warnings = [*selection.warnings, _SPLIT_OF_REPEATS]
    return selection


def _split(source: pb.Split, reader: Reader, opening: Opening) -> Index:
    counts, members = np.array([reader.size]), None
    if source.by:
        counts, members, _ = groups_of(reader, source.by, opening)
    ids = ids_of_part(counts, members, source.fractions, source.part, source.seed)
    return {"ids": ids, "digest": digest(ids)}
