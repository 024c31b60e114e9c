"""Concat and Mix: several readers as one, whose records are theirs, end to end."""

from __future__ import annotations

import copy
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Csr, Ragged, offsets_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import layout
from feedline.wire.layout import Listed
from feedline.wire.rows import gather, places_of_items
from feedline_server.codecs.chat.columns import COLUMNS, IMAGES, has_conversation
from feedline_server.digest import digest
from feedline_server.jit.native import copy_runs
from feedline_server.ordering.records import Concatenated, IdMap, Mixed, among_parts
from feedline_server.sources import agreement
from feedline_server.sources.agreement import DisagreementError
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    Placement,
    Reader,
    ReadOptions,
    Samples,
    SourceInfo,
    Unit,
    examples_of,
    for_job,
    hold,
    last_tokens_in,
    lengths_in,
    opens,
    read_sizes,
    read_with_marks,
    units_in,
)
from feedline_server.storage.blobs import Blobs, merged_blobs
from feedline_server.system.refusing import refuse
from feedline_server.types.base import (
    Encoding,
    Field,
    List,
    Schema,
    Stored,
    Untyped,
    field_of,
    for_items,
    of_type,
    probe_ids,
)
from feedline_server.types.boxes import MixedBoxes


def merged(field: Field, pieces: Sequence[Any], places: Sequence[Array]) -> Any:
    """Each piece's rows go to its places, which together name each row once."""
    if isinstance(field.type, List):
        counts, item_places = places_of_items(pieces, places)
        return Listed(merged(field.item, [each.items for each in pieces], item_places), counts)
    count, forms = sum(map(len, places)), set(map(type, pieces))
    if field.encoding == Encoding.MIXED:
        encodings = np.concatenate([each.encodings for each in pieces])
        order = np.concatenate(places).argsort()
        return MixedBoxes(_merged_ragged(field, pieces, places), encodings[order])
    if forms == {Blobs}:
        return pieces[0] if len(pieces) == 1 else merged_blobs(pieces, places)
    if forms == {Csr}:
        packed = gather([{"": each} for each in pieces], places, lambda n: np.empty(n, np.uint8))
        return layout.unpack(*packed)[""]
    if forms == {Ragged} and field.encoding != Encoding.FILE:
        return _merged_ragged(field, pieces, places)
    if forms == {np.ndarray} and not field.is_ragged:
        dense = np.empty((count, *field.shape), field.dtype)
        for piece, rows in zip(pieces, places, strict=True):
            dense[rows] = piece
        return dense
    listed: list[Any] = [None] * count
    for piece, rows in zip(pieces, places, strict=True):
        for row, value in zip(rows.tolist(), piece, strict=True):
            listed[row] = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
    return listed


def as_mixed_boxes(field: Field, column: Any, failures: dict[int, str]) -> MixedBoxes:
    """`field` is that of the reader that gave the column."""
    if isinstance(column, MixedBoxes):
        return column
    if not field.encoding:
        rows = [np.asarray(each, np.float32) for each in column]
        for row, boxes in enumerate(rows):
            if boxes.size % 4 or (boxes.size and boxes.shape[1:] not in ((), (4,))):
                failures.setdefault(row, f"its {field.name} are {boxes.shape}, not (boxes, 4)")
                rows[row] = boxes[:0]
        shapes = np.array([(each.size // 4, 4) for each in rows], np.int64).reshape(-1, 2)
        column = Ragged(np.concatenate([[], *map(np.ravel, rows)]), shapes)
    return MixedBoxes(column, np.full(len(column), field.encoding))


def rounded_rows(column: Any, dtype: np.dtype[Any]) -> list[int]:
    """The rows that have a whole number which this type of float does not hold."""
    exact = 2 ** (np.finfo(dtype).nmant + 1)
    values = column.values if isinstance(column, Ragged) else column
    if isinstance(values, np.ndarray) and not ((values > exact) | (values < -exact)).any():
        return []
    rows = map(np.asarray, column)
    return [n for n, each in enumerate(rows) if each.astype(dtype).tolist() != each.tolist()]


def _merged_ragged(field: Field, pieces: Sequence[Ragged], places: Sequence[Array]) -> Ragged:
    order, width = np.concatenate(places).argsort(), field.dtype.itemsize
    values = np.concatenate([each.values for each in pieces], dtype=field.dtype, casting="unsafe")
    shapes = np.concatenate([each.shapes for each in pieces])
    sizes, out = shapes.prod(axis=1) * width, np.empty_like(values)
    copy_runs(values.ctypes.data + offsets_of(sizes)[order], sizes[order], out.view(np.uint8))
    return Ragged(out, shapes[order])


# The field in which a Mix says which source a sample is from, and what a stored one then becomes.
SOURCE, _STORED_SOURCE = "source", "stored_source"
# The records of a block, for a part that has no blocks beside one that has.
_LOOSE_BLOCK = 64


@opens(pb.Concat)
def open_concat(source: pb.Concat, opening: OpenContext) -> Reader:
    parts = list(map(opening.part, source.sources))
    reader = Joined("Concat", parts, source.fields, Concatenated([p.info.ids for p in parts]))
    if all(tokens := [part.info.tokens_per_sample for part in parts]):
        average = np.average(tokens, weights=[part.info.size for part in parts])
        reader.info = replace(reader.info, tokens_per_sample=float(average))
    return reader


@opens(pb.Mix)
def open_mix(source: pb.Mix, opening: OpenContext) -> Reader:
    parts, weights, average = list(map(opening.part, source.sources)), list(source.weights), 0.0
    if all(tokens := [part.info.tokens_per_sample for part in parts]):
        # The weights are shares of the tokens, so shorter or emptier rows come more often.
        weights = [w * (tokens[0] / own) for w, own in zip(weights, tokens, strict=True)]
        average = float(np.average(tokens, weights=weights))
    ids = Mixed([part.info.ids for part in parts], weights, source.size)
    reader = Joined("Mix", parts, source.fields, ids)
    fingerprint = digest(reader.info.fingerprint.encode(), ids.mixture.identity)
    reader.info = replace(reader.info, fingerprint=fingerprint, tokens_per_sample=average)
    return reader


@dataclass(frozen=True)
class _SourceNumber(Untyped):
    """The type of the field that a Mix adds."""


def _names_its_sources(reader: Reader) -> bool:
    return bool(of_type(reader.info.schema, _SourceNumber))


class Joined(Reader):
    """`what` names it in messages. With no `kept`, the parts must have the same fields."""

    def __init__(self, what: str, parts: list[Reader], kept: Sequence[str], ids: IdMap) -> None:
        self._what, self._parts, self._is_mix = what, parts, isinstance(ids, Mixed)
        infos = [part.info for part in parts]
        self._first_records = offsets_of(np.array([info.ids.record_count for info in infos]))
        self._stored = self._common_schema(kept)
        # By field: the names of its classes, and for each part how its numbers change.
        self._classes: dict[str, list[str]] = {}
        self._renumberings: dict[str, list[Array | None]] = {}
        for name in self._stored:
            self._unite_classes(name)
        classes, vocabulary = self._common_classes(), self._common_vocabulary()
        has_source = self._is_mix or (
            SOURCE in (kept or [SOURCE]) and any(map(_names_its_sources, parts))
        )
        schema = _with_source_field(self._stored) if has_source else self._stored
        named = [name for name in schema if not (name == SOURCE and has_source)]
        sizes = [info.image_sizes for info in infos if info.image_sizes is not None]
        self.info = SourceInfo(
            ids,
            schema,
            digest(what.encode(), *(info.fingerprint.encode() for info in infos)),
            digest(*(info.stamp.encode() for info in infos)),
            instance="".join(dict.fromkeys(info.instance for info in infos)),
            classes=classes,
            classes_by_field={n: self._classes.get(self._stored_name(n), ()) for n in named},
            vocabulary=vocabulary,
            left_out=list(dict.fromkeys(tuple(f) for info in infos for f in info.left_out)),
            unreadable=[fault for info in infos for fault in info.unreadable],
            warnings=agreement.shortened([each for info in infos for each in info.warnings]),
            more_left_out=sum(info.more_left_out for info in infos),
            too_long=sum(info.too_long for info in infos),
            placement=_joined_placement(infos, self._first_records),
            applied=frozenset().union(*(info.applied for info in infos)),
            span_fields=frozenset(schema).intersection(*(info.span_fields for info in infos)),
            image_sizes=np.concatenate(sizes) if len(sizes) == len(parts) else None,
        )

    def parts(self) -> Sequence[Reader]:
        return self._parts

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        names = [name for name in self.info.schema if options.only is None or name in options.only]
        only = [self._stored_name(name) for name in names]
        samples, places = Samples({}), []
        pieces: dict[str, list[Stored | Listed]] = {name: [] for name in names}
        for number, rows, own in list(self._among_records(records)) or [(0, records, records)]:
            seeds, spans = (None if a is None else a[rows] for a in (options.seeds, options.spans))
            asked = options._replace(seeds=seeds, spans=spans, only=only)
            read = read_with_marks(self._parts[number], own, asked)
            for name in names:
                pieces[name].append(self._column_of(number, name, read, len(rows)))
            samples.failures |= {int(rows[row]): why for row, why in read.failures.items()}
            samples.code_seconds += read.code_seconds
            places.append(rows)
        samples.columns = {
            name: merged(self.info.schema[name], pieces[name], places) for name in names
        }
        return samples

    def name(self, record: int) -> str:
        ((number, _, own),) = self._among_records(np.array([record]))
        return self._parts[number].name(int(own[0]))

    def examples(self) -> list[Mapping[str, Array]]:
        found = (
            each for n in probe_ids(len(self._parts), 4) for each in examples_of(self._parts[n])
        )
        return [{name: each[name] for name in each if name in self._stored} for each in found]

    def for_job(self, runner: Any) -> Reader:
        twin = copy.copy(self)
        twin._parts = [for_job(part, runner) for part in self._parts]
        return twin

    def read_sizes(self, records: Array) -> Array:
        return self._measured(records, read_sizes)

    def lengths(self, name: str, records: Array) -> Array:
        def of(part: Reader, own: Array) -> Array:
            shape = part.info.schema[stored].shape
            return lengths_in(part, stored, own) if shape[0] < 0 else np.array(shape[0])

        stored = self._stored_name(name)
        is_sparse = not self.info.schema[name].is_ragged
        return self._measured(
            records, (lambda p, own: lengths_in(p, name, own)) if is_sparse else of
        )

    def last_tokens(self, name: str, records: Array) -> Array:
        return self._measured(records, lambda part, own: last_tokens_in(part, name, own))

    def hold(self, records: Array, options: ReadOptions) -> object:
        only = [self._stored_name(name) for name in self.info.schema if options.wants(name)]
        return [
            hold(self._parts[number], own, options._replace(only=only, spans=spans))
            for number, rows, own in self._among_records(records)
            for spans in [None if options.spans is None else options.spans[rows]]
        ]

    def units(self, fields: Collection[str]) -> list[Unit]:
        """A part's keys are its own unless a field is changed here, so its pieces serve too."""
        units, stored = [], [self._stored_name(name) for name in fields]
        for number, (first, part) in enumerate(zip(self._first_records, self._parts, strict=False)):
            changes = [self._classes[name] for name in stored if name in self._renumberings]
            changes += [[self._what, str(number)]] * (SOURCE in fields)
            work = digest(json.dumps(changes).encode())
            for unit in units_in(part, [name for name in stored if name in part.info.schema]):
                unit = unit._replace(first=int(first) + unit.first, stop=int(first) + unit.stop)
                units.append(unit.with_work(work) if changes else unit)
        return units

    def _among_records(self, records: Array) -> Iterator[tuple[int, Array, Array]]:
        return among_parts(self._first_records, records)

    def _measured(self, records: Array, measure: Callable[[Reader, Array], Array]) -> Array:
        found = np.empty(len(records), np.int64)
        for number, rows, own in self._among_records(records):
            found[rows] = measure(self._parts[number], own)
        return found

    def _stored_name(self, name: str) -> str:
        return SOURCE if name == _STORED_SOURCE and name not in self._stored else name

    def _column_of(self, number: int, name: str, read: Samples, count: int) -> Any:
        if isinstance(self.info.schema[name].type, _SourceNumber):
            is_inner = not self._is_mix and _names_its_sources(self._parts[number])
            return (
                read.columns[name] if is_inner else np.full(count, number if self._is_mix else -1)
            )
        convert = partial(self._converted, number, name)
        return for_items(read.columns[self._stored_name(name)], read.failures, convert)

    def _converted(self, number: int, name: str, column: Any, failures: dict[int, str]) -> Any:
        """From a part's form of a column to the one that all the parts share."""
        stored = self._stored_name(name)
        own, common = self._parts[number].info.schema[stored], self._stored[stored]
        if common.encoding == Encoding.MIXED:
            return as_mixed_boxes(own, column, failures)
        if (own.dtype.kind, common.dtype.kind) in (("i", "f"), ("u", "f")) and not (
            own.encoding or common.encoding
        ):
            for row in rounded_rows(column, common.dtype):
                failures.setdefault(
                    row, f"its {name} would be rounded, as another source has it as floats"
                )
        numbers = self._renumberings[stored][number] if stored in self._renumberings else None
        if numbers is None:
            return column
        if isinstance(column, list) and self._stored[stored].shape:
            column = Ragged(np.concatenate([[], *column]), np.array([[*map(len, column)]], int).T)
        is_ragged = isinstance(column, Ragged)
        values = np.asarray(column.values if is_ragged else column).astype(np.int64)
        values, is_past = agreement.renumbered(values, numbers)
        rows = np.flatnonzero(is_past)
        for row in np.searchsorted(column.offsets, rows, "right") - 1 if is_ragged else rows:
            failures.setdefault(int(row), f"its {name} is not one of its source's classes")
        return Ragged(values, column.shapes) if is_ragged else values

    def _common_schema(self, kept: Sequence[str]) -> Schema:
        schemas = [
            {n: f for n, f in part.info.schema.items() if not isinstance(f.type, _SourceNumber)}
            for part in self._parts
        ]
        is_stored = SOURCE in schemas[0]
        names = [name for name in kept if name != SOURCE or is_stored] or list(schemas[0])
        if unknown := [name for name in names if not any(name in each for each in schemas)]:
            raise SpecError(f"there is no field {unknown[0]!r} among {', '.join(schemas[0])}")
        for number, schema in enumerate(schemas):
            if odd := [
                n for n in (*names, *(() if kept else schema)) if n not in schema.keys() & names
            ]:
                shared = [name for name in names if all(name in each for each in schemas)]
                remedy = (
                    "The conversations need that field, so give one Table a list of all the files"
                    if has_conversation(shared) and odd[0] in (*COLUMNS, *IMAGES)
                    else f"To keep those that all have, pass fields={shared}; a Table's can be "
                    "renamed with columns={field: column}"
                )
                raise SpecError(
                    f"the sources of a {self._what} differ in the field {odd[0]!r}: "
                    f"{self._called(0)} has {', '.join(schemas[0])}, and {self._called(number)} "
                    f"has {', '.join(schema)}. {remedy}"
                )
        common = {name: self._common_field([each[name] for each in schemas]) for name in names}
        return {
            n: f if f.follows in (None, *common) else f.with_type(follows=None)
            for n, f in common.items()
        }

    def _common_field(self, fields: Sequence[Field]) -> Field:
        common = fields[0]
        for number, field in enumerate(fields):
            try:
                common = agreement.common_field(common, field)
            except DisagreementError as error:
                raise SpecError(
                    f"the sources of a {self._what} differ: {self._called(0)} has {fields[0]}, and "
                    f"{self._called(number)} has {field}; {error}"
                ) from None
        return common

    def _unite_classes(self, name: str) -> None:
        field, lists = self._stored[name], [part.info.classes_of(name) for part in self._parts]
        if not (named := [number for number, names in enumerate(lists) if names]):
            return
        first = list(lists[named[0]])
        other = next((number for number in named if list(lists[number]) != first), None)
        unnamed = [number for number, names in enumerate(lists) if not names]
        remedy = f"Name them with .declare(classes={{{name!r}: [...]}})"
        try:
            self._classes[name] = united = agreement.united_names([lists[n] for n in named])
            if other is not None and (
                field.dtype.kind not in "iu" or field.shape not in ((), (-1,))
            ):
                raise DisagreementError(f"{field} cannot be numbered again; give all one list")
            if other is not None and unnamed:
                raise DisagreementError(f"{self._called(unnamed[0])} has no names. {remedy}")
        except DisagreementError as error:
            assert other is not None
            raise self._refusal(name, named[0], other, lists, str(error)) from None
        if other is not None:
            self._renumberings[name] = [agreement.renumbering(names, united) for names in lists]
            self._stored[name] = replace(field, dtype=np.dtype(np.int64))
        elif unnamed and united != [str(place) for place in range(len(united))]:
            refuse(
                SpecError(
                    f"in a {self._what}, {self._called(named[0])} names its classes, such as "
                    f"{united[0][:60]!r}, but {self._called(unnamed[0])} has no names for its "
                    f"{name}, so its numbers may stand for other classes. {remedy}"
                )
            )

    def _common_classes(self) -> Sequence[str]:
        lists = [part.info.classes for part in self._parts]
        if (first := next((n for n, names in enumerate(lists) if names), None)) is None:
            return ()
        own, part = list(lists[first]), self._parts[first]
        for name in part.info.schema:
            # Labels may count from above 0, and then a field's list begins with blanks.
            if list(part.info.classes_of(name))[-len(own) :] == own:
                united = self._classes.get(name, [])
                return list(itertools.dropwhile(re.compile(r"<\d+>").fullmatch, united))
        for other, names in enumerate(lists):
            if names and list(names) != own:
                remedy = "give them one vocabulary, or one list of classes"
                raise self._refusal("numbers", first, other, lists, remedy)
        return own

    def _common_vocabulary(self) -> Sequence[str]:
        lists = [part.info.vocabulary for part in self._parts]
        named = [number for number, words in enumerate(lists) if words]
        for other in named:
            if list(lists[other]) != list(lists[named[0]]):
                raise self._refusal("tokens", named[0], other, lists, "give them one tokenizer")
        return lists[named[0]] if named else ()

    def _refusal(
        self, name: str, one: int, other: int, lists: Sequence[Sequence[str]], remedy: str
    ) -> SpecError:
        return SpecError(
            f"in a {self._what}, {self._called(one)} and {self._called(other)} name their {name} "
            f"differently: {agreement.difference(lists[one], lists[other])}; {remedy}"
        )

    def _called(self, number: int) -> str:
        return f"source {number} ({self._parts[number].name(0)})"


def _joined_placement(infos: Sequence[SourceInfo], firsts: Array) -> Placement:
    placements, blocks = [info.placement for info in infos], None
    if any(each.blocks is not None for each in placements):
        starts = [
            first + (np.arange(0, count, _LOOSE_BLOCK) if own.blocks is None else own.blocks[:-1])
            for first, count, own in zip(firsts, np.diff(firsts), placements, strict=False)
        ]
        blocks = np.concatenate([*starts, firsts[-1:]])
    return Placement(
        blocks,
        sum(each.size for each in placements),
        any(each.is_remote for each in placements),
        any(each.reads_ahead for each in placements),
        any(each.prefers_blocks for each in placements),
        any(each.is_relaid for each in placements),
        min((each.probed for each in placements if each.probed), default=0),
        tuple(dict.fromkeys(traffic for each in placements for traffic in each.traffic)),
    )


def _with_source_field(schema: Schema) -> Schema:
    schema = dict(schema)
    if SOURCE in schema:
        if _STORED_SOURCE in schema:
            raise SpecError(f"a Mix adds the field {SOURCE!r}; leave one out with fields=")
        schema[_STORED_SOURCE] = replace(schema.pop(SOURCE), name=_STORED_SOURCE)
    return schema | {SOURCE: field_of(SOURCE, np.int64, (), _SourceNumber())}
