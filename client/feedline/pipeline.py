"""A source and the ops to apply to its samples."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from feedline import _files
from feedline.errors import SpecError
from feedline.ops import Op, _messages
from feedline.sources import Source
from feedline.v1 import pipeline_pb2
from feedline.wire import spec

__all__ = ["Pipeline"]


class Pipeline:
    """A description only: nothing is read until a Loader uses it."""

    def __init__(self, source: Source, ops: Iterable[Op] = ()) -> None:
        if not isinstance(source, Source):
            raise SpecError(f"{source!r} is not a source; use one of feedline.sources")
        if not isinstance(ops, Iterable):
            raise SpecError(f"ops must be a list, such as [{ops!r}]")
        self.source = source
        self.ops = tuple(ops)
        spec.check_pipeline(self.to_proto())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Pipeline:
        """Reads a YAML or JSON file. Its relative paths start from its own folder."""
        return cls(*_files.Parser(Path(path)).parse())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON if the name ends in .json, and otherwise YAML."""
        _files.save(Path(path), self.source, self.ops)

    def to_proto(self) -> pipeline_pb2.Pipeline:
        """The message that the RPCs take."""
        return pipeline_pb2.Pipeline(source=self.source._message, ops=_messages(self.ops))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and (self.source, self.ops) == (other.source, other.ops)

    def __hash__(self) -> int:
        return hash((self.source, self.ops))

    def __repr__(self) -> str:
        return f"Pipeline({self.source!r}, ops={list(self.ops)!r})"
