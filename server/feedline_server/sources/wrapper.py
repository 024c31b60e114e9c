"""A reader over one other reader."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from feedline.fields import Array
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    Reader,
    ReadOptions,
    Samples,
    examples_of,
    for_job,
    lengths_in,
    read_sizes,
    read_with_marks,
)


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
