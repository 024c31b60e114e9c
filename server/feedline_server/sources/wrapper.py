"""A reader over one other reader."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.fields import Array
from feedline_server.sources.base import ONE_OFF, Reader, Reading, Samples, read_with_marks


class Wrapper(Reader):
    """It has its part's records, so that costs nothing. A subclass changes what it must."""

    def __init__(self, part: Reader) -> None:
        self.part = part
        self.size, self.schema, self.classes = part.size, part.schema, part.classes
        self.fingerprint, self.stamp, self.opening = part.fingerprint, part.stamp, part.opening
        self.runs_code, self.names_its_sources = part.runs_code, part.names_its_sources
        self.warnings, self.correction = part.warnings, part.correction
        self.left_out, self.unreadable = part.left_out, part.unreadable
        self.reads_spans, self.tokens_per_sample = part.reads_spans, part.tokens_per_sample
        self.vocabulary, self.arguments = part.vocabulary, part.arguments

    @property
    def parts(self) -> Sequence[Reader]:
        return [self.part]

    @property
    def record_count(self) -> int:
        return self.part.record_count

    def records_at(self, ids: Array, epoch: int) -> Array:
        return self.part.records_at(ids, epoch)

    def records_of(self, ids: Array | None) -> Array:
        return self.part.records_of(ids)

    def read(self, records: Array, reading: Reading = ONE_OFF) -> Samples:
        return read_with_marks(self.part, records, reading)

    def name(self, record: int) -> str:
        return self.part.name(record)

    def examples(self) -> Sequence[Mapping[str, Array]]:
        return self.part.examples()

    def classes_of(self, name: str) -> Sequence[str]:
        return self.part.classes_of(name)

    def for_job(self, runner: Any) -> Reader:
        twin = copy.copy(self)
        twin.part = self.part.for_job(runner)
        return twin

    def bytes_in_hand(self, records: Array) -> Array:
        return self.part.bytes_in_hand(records)

    def lengths(self, name: str, records: Array) -> Array:
        return self.part.lengths(name, records)

    def known_sizes(self) -> Array | None:
        return self.part.known_sizes()
