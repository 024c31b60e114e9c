"""Several readers as one, whose records are theirs, one reader's after another's."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.fields import Array, Ragged, offsets_of
from feedline_server.schema import MIXED, Field, Schema, Stored, field_of, probe_ids
from feedline_server.sources import agreement
from feedline_server.sources.agreement import DisagreementError
from feedline_server.sources.base import ONE_OFF, Reader, Reading, Samples, read_with_marks
from feedline_server.sources.merging import as_mixed_boxes, merged, rounded_rows
from feedline_server.storage.digest import digest
from feedline_server.system.refusing import refuse

# The field in which a Mix says which source a sample is from, and what a stored one then becomes.
SOURCE, _STORED_SOURCE = "source", "stored_source"


def by_part(numbers: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct number, and the rows that have it."""
    order = np.argsort(numbers, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ():
        yield int(numbers[rows[0]]), rows


class Joined(Reader):
    """`what` names it in messages. With no `kept`, the parts must have the same fields."""

    def __init__(
        self, what: str, parts: list[Reader], kept: Sequence[str], names_its_sources: bool = False
    ) -> None:
        self._what, self._parts, self._is_mix = what, parts, names_its_sources
        self._first_records = offsets_of(np.array([part.record_count for part in parts]))
        self.runs_code = any(part.runs_code for part in parts)
        self.fingerprint = digest(what.encode(), *(part.fingerprint.encode() for part in parts))
        self.stamp = digest(*(part.stamp.encode() for part in parts))
        self.opening = "".join(dict.fromkeys(part.opening for part in parts))
        self.correction = next((part.correction for part in parts if part.correction), "")
        self.warnings = agreement.shortened([each for part in parts for each in part.warnings])
        self.left_out = list(dict.fromkeys(tuple(f) for part in parts for f in part.left_out))
        self.unreadable = [fault for part in parts for fault in part.unreadable]
        self._stored = self._common_schema(kept)
        # By field: the names of its classes, and for each part how its numbers change.
        self._classes: dict[str, list[str]] = {}
        self._renumberings: dict[str, list[Array | None]] = {}
        for name in self._stored:
            self._unite_classes(name)
        self.classes = self._common_classes()
        self.vocabulary = self._common_vocabulary()
        self.reads_spans = all(part.reads_spans for part in parts)
        self.schema = dict(self._stored)
        self.names_its_sources = self._is_mix or (
            SOURCE in (kept or [SOURCE]) and any(part.names_its_sources for part in parts)
        )
        if self.names_its_sources:
            self._add_source_field()

    @property
    def parts(self) -> Sequence[Reader]:
        return self._parts

    @property
    def record_count(self) -> int:
        return int(self._first_records[-1])

    def records_of(self, ids: Array | None) -> Array:
        pairs = zip(self._first_records, self.parts, strict=False)
        return np.concatenate([first + part.records_of(None) for first, part in pairs])

    def read(self, records: Array, reading: Reading = ONE_OFF) -> Samples:
        names = [name for name in self.schema if reading.only is None or name in reading.only]
        only = [self._stored_name(name) for name in names]
        samples, places = Samples({}), []
        pieces: dict[str, list[Stored]] = {name: [] for name in names}
        for number, rows, own in list(self._among_records(records)) or [(0, records, records)]:
            seeds, spans = (None if a is None else a[rows] for a in (reading.seeds, reading.spans))
            asked = reading._replace(seeds=seeds, spans=spans, only=only)
            read = read_with_marks(self.parts[number], own, asked)
            for name in names:
                pieces[name].append(self._column_of(number, name, read, len(rows)))
            samples.failures |= {int(rows[row]): why for row, why in read.failures.items()}
            samples.code_seconds += read.code_seconds
            places.append(rows)
        samples.columns = {name: merged(self.schema[name], pieces[name], places) for name in names}
        return samples

    def name(self, record: int) -> str:
        ((number, _, own),) = self._among_records(np.array([record]))
        return self.parts[number].name(int(own[0]))

    def examples(self) -> list[Mapping[str, Array]]:
        found = (each for n in probe_ids(len(self.parts), 4) for each in self.parts[n].examples())
        return [{name: each[name] for name in each if name in self._stored} for each in found]

    def classes_of(self, name: str) -> Sequence[str]:
        is_own = name == SOURCE and self.names_its_sources
        return () if is_own else self._classes.get(self._stored_name(name), ())

    def for_job(self, runner: Any) -> Reader:
        twin = copy.copy(self)
        twin._parts = [part.for_job(runner) for part in self.parts]
        return twin

    def bytes_in_hand(self, records: Array) -> Array:
        return self._measured(records, lambda part, own: part.bytes_in_hand(own))

    def lengths(self, name: str, records: Array) -> Array:
        def of(part: Reader, own: Array) -> Array:
            shape = part.schema[stored].shape
            return part.lengths(stored, own) if shape[0] < 0 else np.array(shape[0])

        stored = self._stored_name(name)
        is_sparse = not self.schema[name].is_ragged
        return self._measured(records, (lambda p, own: p.lengths(name, own)) if is_sparse else of)

    def known_sizes(self) -> Array | None:
        known = [sizes for part in self.parts if (sizes := part.known_sizes()) is not None]
        return np.concatenate(known) if len(known) == len(self.parts) else None

    @staticmethod
    def _among(firsts: Array, numbers: Array) -> Iterator[tuple[int, Array, Array]]:
        """For each part that has any of these: its number, their rows, and their numbers in it."""
        for part, rows in by_part(np.searchsorted(firsts, numbers, "right") - 1):
            yield part, rows, numbers[rows] - firsts[part]

    def _among_records(self, records: Array) -> Iterator[tuple[int, Array, Array]]:
        return self._among(self._first_records, records)

    def _measured(self, records: Array, measure: Callable[[Reader, Array], Array]) -> Array:
        found = np.empty(len(records), np.int64)
        for number, rows, own in self._among_records(records):
            found[rows] = measure(self.parts[number], own)
        return found

    def _stored_name(self, name: str) -> str:
        return SOURCE if name == _STORED_SOURCE and name not in self._stored else name

    def _column_of(self, number: int, name: str, read: Samples, count: int) -> Stored:
        if name == SOURCE and self.names_its_sources:
            is_inner = not self._is_mix and self.parts[number].names_its_sources
            return (
                read.columns[name] if is_inner else np.full(count, number if self._is_mix else -1)
            )
        column: Any = read.columns[stored := self._stored_name(name)]
        own, common = self.parts[number].schema[stored], self._stored[stored]
        if common.encoding == MIXED:
            return as_mixed_boxes(own, column, read.failures)
        if (own.dtype.kind, common.dtype.kind) in (("i", "f"), ("u", "f")) and not (
            own.encoding or common.encoding
        ):
            for row in rounded_rows(column, common.dtype):
                read.failures.setdefault(
                    row, f"its {name} would be rounded, as another source has it as floats"
                )
        numbers = self._renumberings[stored][number] if stored in self._renumberings else None
        if numbers is None:
            return read.columns[stored]
        if isinstance(column, list) and self._stored[stored].shape:
            column = Ragged(np.concatenate([[], *column]), np.array([[*map(len, column)]], int).T)
        is_ragged = isinstance(column, Ragged)
        values = np.asarray(column.values if is_ragged else column).astype(np.int64)
        values, is_past = agreement.renumbered(values, numbers)
        rows = np.flatnonzero(is_past)
        for row in np.searchsorted(column.offsets, rows, "right") - 1 if is_ragged else rows:
            read.failures.setdefault(int(row), f"its {name} is not one of its source's classes")
        return Ragged(values, column.shapes) if is_ragged else values

    def _common_schema(self, kept: Sequence[str]) -> Schema:
        schemas = [
            {n: f for n, f in part.schema.items() if not (n == SOURCE and part.names_its_sources)}
            for part in self.parts
        ]
        is_stored = SOURCE in schemas[0]
        names = [name for name in kept if name != SOURCE or is_stored] or list(schemas[0])
        for number, schema in enumerate(schemas):
            if odd := [
                n for n in (*names, *(() if kept else schema)) if n not in schema.keys() & names
            ]:
                shared = [name for name in names if all(name in each for each in schemas)]
                raise SpecError(
                    f"the sources of a {self._what} differ in the field {odd[0]!r}: "
                    f"{self._called(0)} has {', '.join(schemas[0])}, and {self._called(number)} "
                    f"has {', '.join(schema)}. To keep those that all have, pass fields={shared}; "
                    "a Table's can be renamed with columns={field: column}"
                )
        common = {name: self._common_field([each[name] for each in schemas]) for name in names}
        return {
            n: f if f.follows in common else replace(f, follows=None) for n, f in common.items()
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
        field, lists = self._stored[name], [part.classes_of(name) for part in self.parts]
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
        lists = [part.classes for part in self.parts]
        if (first := next((n for n, names in enumerate(lists) if names), None)) is None:
            return ()
        own, part = list(lists[first]), self.parts[first]
        for name in part.schema:
            # Labels may count from above 0, and then a field's list begins with blanks.
            if list(part.classes_of(name))[-len(own) :] == own:
                united = self._classes.get(name, [])
                return list(itertools.dropwhile(re.compile(r"<\d+>").fullmatch, united))
        for other, names in enumerate(lists):
            if names and list(names) != own:
                remedy = "give them one vocabulary, or one list of classes"
                raise self._refusal("numbers", first, other, lists, remedy)
        return own

    def _common_vocabulary(self) -> Sequence[str]:
        lists = [part.vocabulary for part in self.parts]
        named = [number for number, words in enumerate(lists) if words]
        for other in named:
            if list(lists[other]) != list(lists[named[0]]):
                raise self._refusal("tokens", named[0], other, lists, "give them one tokenizer")
        return lists[named[0]] if named else ()

    def _add_source_field(self) -> None:
        if SOURCE in self.schema:
            if _STORED_SOURCE in self.schema:
                raise SpecError(f"a Mix adds the field {SOURCE!r}; leave one out with fields=")
            self.schema[_STORED_SOURCE] = replace(self.schema.pop(SOURCE), name=_STORED_SOURCE)
        self.schema[SOURCE] = field_of(SOURCE, np.int64)

    def _refusal(
        self, name: str, one: int, other: int, lists: Sequence[Sequence[str]], remedy: str
    ) -> SpecError:
        return SpecError(
            f"in a {self._what}, {self._called(one)} and {self._called(other)} name their {name} "
            f"differently: {agreement.difference(lists[one], lists[other])}; {remedy}"
        )

    def _called(self, number: int) -> str:
        return f"source {number} ({self.parts[number].name(0)})"
