"""Some of a source's samples: select, take, repeat, split and balance."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import Message

from feedline.errors import DataError, SpecError, printable
from feedline.fields import Array, offsets_of
from feedline.spec.parts import sources_in
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.digest import digest
from feedline_server.ordering.records import Balanced, Cycle, Subset, checked_size
from feedline_server.ordering.splits import ids_of_part
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    Reader,
    ReadOptions,
    Samples,
    Unit,
    examples_of,
    for_job,
    hold,
    last_tokens_in,
    lengths_in,
    opens,
    read_sizes,
    read_with_marks,
    readers_in,
    units_in,
)
from feedline_server.storage import index
from feedline_server.storage.index import Index
from feedline_server.system.refusing import refuse
from feedline_server.types.base import Encoding, List, listed


class Wrapper(Reader):
    """It has its part's records, so that costs nothing. `changes` are to its part's SourceInfo."""

    def __init__(self, part: Reader, **changes: Any) -> None:
        self.part, self.info = part, replace(part.info, seeks=None, **changes)

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        return read_with_marks(self.part, records, options)

    def name(self, record: int) -> str:
        return self.part.name(record)

    def parts(self) -> Sequence[Reader]:
        return [self.part]

    def examples(self) -> Sequence[Mapping[str, Any]]:
        return examples_of(self.part)

    def for_job(self, runner: Any) -> Reader:
        twin = copy.copy(self)
        twin.part = for_job(self.part, runner)
        return twin

    def read_sizes(self, records: Array) -> Array:
        return read_sizes(self.part, records)

    def lengths(self, name: str, records: Array) -> Array:
        return lengths_in(self.part, name, records)

    def last_tokens(self, name: str, records: Array) -> Array:
        return last_tokens_in(self.part, name, records)

    def hold(self, records: Array, options: ReadOptions) -> object:
        return hold(self.part, records, options)

    def units(self, fields: Collection[str]) -> list[Unit]:
        return units_in(self.part, fields)


_AT_ONCE, _OF_CODE_AT_ONCE = 1 << 16, 64
# Fewer take less time to choose from again than to look up.
_FEWEST_KEPT = 100_000


class Groups(NamedTuple):
    """They come in the order of their first samples, which no numbering of classes changes."""

    counts: Array
    # The ids, group after group.
    members: Array
    # The group of the samples whose class cannot be read, if there are any.
    unreadable: int | None
    # The name and the fault of each of those.
    faults: list[tuple[str, str]]


def kept_if_large(
    choice: Message,
    reader: Reader,
    opening: OpenContext,
    build: Callable[[], index.Index],
    *more: object,
) -> index.Index:
    """`more` is whatever else it depends on."""
    if reader.info.runs_code or reader.info.size < _FEWEST_KEPT:
        return build()
    identity = [choice.DESCRIPTOR.name, digest(choice.SerializeToString(deterministic=True))]
    state = [reader.info.fingerprint, reader.info.stamp, *more]
    return index.cached(identity, state, build, opening.storage.activity)


def runs_of_ids(reader: Reader, doing: str, opening: OpenContext, count: int) -> Iterator[Array]:
    """All the ids in turn, with the progress shown."""
    activity, context = opening.storage.activity, opening.context
    try:
        with activity.stage(printable(doing), reader.info.size, "samples"):
            for first in range(0, reader.info.size, count):
                context.check()
                context.activity = activity
                yield (ids := np.arange(first, min(first + count, reader.info.size)))
                activity.advance(len(ids), "samples")
    finally:
        context.activity = None


def groups_of(reader: Reader, name: str, opening: OpenContext) -> Groups:
    if (field := reader.info.schema.get(name)) is None:
        raise SpecError(f"by={name!r} is none of the source's fields, {listed(reader.info.schema)}")
    is_text = field.dtype == np.uint8 and len(field.shape) == 1 and field.encoding != Encoding.FILE
    if isinstance(field.type, List) or (not is_text and field.shape not in ((), (1,))):
        raise SpecError(f"by= needs one class for each sample, as a number or a name, not {field}")
    numbers: dict[Any, int] = {}
    faults = []
    codes = np.empty(reader.info.size, np.int32)
    options = ReadOptions(is_scan=True, context=opening.context, only=[name])
    count = _OF_CODE_AT_ONCE if reader.info.runs_code else _AT_ONCE
    for ids in runs_of_ids(reader, f"grouping the samples by {name}", opening, count):
        samples = reader.read(records := reader.info.ids.records_at(ids, 0), options)
        column: Any = samples.columns[name]
        values = [bytes(row).strip() for row in column] if is_text else _whole(column, name)
        for row, reason in sorted(samples.failures.items()):
            values[row] = None
            faults.append((reader.name(int(records[row])), reason))
        codes[ids] = [numbers.setdefault(value, len(numbers)) for value in values]
    return Groups(np.bincount(codes), np.argsort(codes, kind="stable"), numbers.get(None), faults)


def _whole(column: Any, name: str) -> list[Any]:
    values = np.ravel(column)
    if values.dtype.kind == "f" and (is_odd := values != np.rint(values)).any():
        raise SpecError(
            f"by={name!r} needs classes, but it holds {values[is_odd][0]}; put such values in bins "
            "first, as a column of their own"
        )
    whole: list[Any] = values.tolist()
    return whole


_INDEX_VERSION = 2


def selection(part: Reader, ids: Array, ids_digest: str | None = None, **changes: Any) -> Reader:
    """The samples with these ids. `ids_digest` is from `digest(ids)`."""
    fingerprint = digest(part.info.fingerprint.encode(), (ids_digest or digest(ids)).encode())
    return Wrapper(part, ids=Subset(part.info.ids, ids), fingerprint=fingerprint, **changes)


def _cycle(part: Reader, size: int) -> Reader:
    fingerprint = digest(b"cycle", part.info.fingerprint.encode(), np.array(size))
    return Wrapper(part, ids=Cycle(part.info.ids, size), fingerprint=fingerprint)


@opens(pb.Select)
def open_select(source: pb.Select, opening: OpenContext) -> Reader:
    part = opening.part(source.source)
    ids = np.array(source.ids, np.int64) if source.ids else opening.attached[source.attached.digest]
    if ids.min() < 0 or ids.max() >= part.info.size:
        place = int(np.argmax((ids < 0) | (ids >= part.info.size)))
        raise SpecError(
            f"select was given the id {ids[place]}, at place {place} of its list, but the source "
            f"has {part.info.size} samples; its ids go from 0 to {part.info.size - 1}"
        )
    return selection(part, ids)


@opens(pb.Take)
def open_take(source: pb.Take, opening: OpenContext) -> Reader:
    part = opening.part(source.source)
    return _cycle(part, min(source.n, part.info.size))


@opens(pb.Repeat)
def open_repeat(source: pb.Repeat, opening: OpenContext) -> Reader:
    part = opening.part(source.source)
    return _cycle(part, checked_size(source.n * part.info.size))


@opens(pb.Split)
def open_split(source: pb.Split, opening: OpenContext) -> Reader:
    part = opening.part(source.source)
    looked_at = opening.part_as_written(source.source, part) if source.by else part
    build = partial(_split, source, looked_at, opening)
    found = kept_if_large(source, looked_at, opening, build, _INDEX_VERSION)
    if not len(found["ids"]):
        raise SpecError(
            f"part {source.part} of the split would be empty, as {source.fractions[source.part]:g} "
            f"of {found['distinct']} samples; give it a larger fraction"
        )
    unreadable = [*part.info.unreadable, *found["faults"]]
    return selection(part, found["ids"], found["digest"], unreadable=unreadable)


def _split(source: pb.Split, reader: Reader, opening: OpenContext) -> Index:
    """It splits the distinct samples, and each takes its repeats with it."""
    _check_packed_once(source.source, opening)
    distinct = reader
    if _may_repeat(source.source):
        stored = _stored_samples([reader])
        _, firsts = np.unique(stored, return_index=True)
        if len(firsts) < reader.info.size:
            distinct = selection(reader, firsts := np.sort(firsts))
    counts, members, faults = np.array([distinct.info.size]), None, list[tuple[str, str]]()
    if source.by:
        counts, members, _, faults = groups_of(distinct, source.by, opening)
    ids = ids_of_part(counts, members, source.fractions, source.part, source.seed)
    if distinct is not reader:
        ids = np.flatnonzero(np.isin(stored, stored[firsts[ids]]))
    return {"ids": ids, "digest": digest(ids), "distinct": distinct.info.size, "faults": faults}


def _check_packed_once(source: pb.Source, opening: OpenContext) -> None:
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
            end += leaf.info.ids.record_count
        firsts = offsets_of(np.array([leaf.info.ids.record_count for leaf in leaves]))[:-1]
        records = reader.info.ids.records_at(np.arange(reader.info.size), 0)
        found.append(records + (starts - firsts)[np.searchsorted(firsts, records, "right") - 1])
    return np.concatenate(found)


def _leaves_of(reader: Reader) -> Iterator[Reader]:
    """The readers whose records, end to end, are this one's. One may come several times."""
    if not readers_in(reader):
        yield reader
    for part in readers_in(reader):
        yield from _leaves_of(part)


def _data_of(leaf: Reader) -> object:
    """The same for two readers of the same files, whatever fields and classes they give."""
    if (
        leaf.info.runs_code or leaf.info.tokens_per_sample
    ):  # Their samples' names do not tell them apart.
        return leaf.info.arguments
    return leaf.info.ids.record_count, leaf.name(0), leaf.name(leaf.info.ids.record_count - 1)


@opens(pb.Balance)
def open_balance(source: pb.Balance, opening: OpenContext) -> Reader:
    part = opening.part(source.source)
    looked_at = opening.part_as_written(source.source, part)
    build = partial(_classes_of, looked_at, source.by, opening)
    found = kept_if_large(source, looked_at, opening, build, _INDEX_VERSION)
    return Wrapper(
        part,
        ids=Balanced(part.info.ids, found["members"], found["firsts"], found["counts"]),
        fingerprint=digest(b"balance", part.info.fingerprint.encode(), found["digest"].encode()),
        left_out=[*part.info.left_out, *found["faults"]],
    )


def _classes_of(reader: Reader, name: str, opening: OpenContext) -> Index:
    counts, members, unreadable, faults = groups_of(reader, name, opening)
    firsts = offsets_of(counts)[:-1]
    if unreadable is not None:
        counts, firsts = np.delete(counts, unreadable), np.delete(firsts, unreadable)
        if not len(counts):
            raise DataError(f"balance can read no sample's {name}; {': '.join(faults[0])}")
    arrays = {"counts": counts, "firsts": firsts, "members": members}
    return {**arrays, "digest": digest(*arrays.values()), "faults": faults}
