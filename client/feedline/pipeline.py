"""A source and the ops to apply to its samples."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from feedline import _files, validation
from feedline.errors import SpecError
from feedline.ops._base import Op, messages_of
from feedline.ops._transforms import with_transforms_converted
from feedline.sources import Source
from feedline.spec.code import refusal_of
from feedline.spec.parts import as_stream, code_in, give_conversations, give_text, target_in
from feedline.v1 import pipeline_pb2

__all__ = ["Pipeline"]


class Pipeline:
    """A source, and the ops to apply to each of its samples.

    It is only a description: nothing is read until a Loader uses it.

    Examples:
        >>> pipeline = fl.Pipeline(
        ...     fl.sources.ImageFolder("data/shapes"),
        ...     [fl.ops.RandomResizedCrop(32), fl.ops.RandomFlip()],
        ... )
        >>> pipeline.save("train.yaml")
        >>> fl.Pipeline.load("train.yaml") == pipeline
        True

    Args:
        source: One of `feedline.sources`.
        ops: Those of `feedline.ops`, in the order in which they apply. A transform of
            torchvision's, timm's or Transformers' may stand for any of them, or for all.
        exif: Whether images are turned upright as their files state, or left as stored.
        geometry: Whether to add two fields that take a prediction back to its file.
            `original_size` is each image's height and width before the ops. `transform` is the
            3 by 3 matrix from a point `(x, y, 1)` of that image to the delivered one.
    """

    # A stored pickle may lack these.
    exif, geometry = True, False

    def __init__(
        self, source: Source, ops: Iterable[Op] = (), exif: bool = True, geometry: bool = False
    ) -> None:
        if not isinstance(source, Source):
            raise SpecError(f"{source!r} is not a source; use one of feedline.sources")
        if not isinstance(ops := with_transforms_converted(ops), Iterable):
            raise SpecError(f"ops must be a list, such as [{ops!r}]")
        for name, value in (("exif", exif), ("geometry", geometry)):
            if value not in (True, False):
                raise SpecError(f"{name} must be True or False, not {value!r}")
        self.source = source
        self.exif, self.geometry = bool(exif), bool(geometry)
        self.ops = tuple(ops)
        validation.check_pipeline(self.to_proto())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Pipeline:
        """Reads a pipeline file.

        Args:
            path: A YAML or JSON file. Its relative paths start from its own folder.
        """
        return cls(*_files.Parser(Path(path)).parse())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a pipeline file. A long list of ids goes in a .npy file beside it.

        Args:
            path: The file. It is JSON if the name ends in .json, and otherwise YAML.
        """
        if pickled := [each for each in code_in(self.to_proto()) if each.pickle]:
            raise SpecError(refusal_of(target_in(pickled[0]), "saved in a pipeline file"))
        _files.save(Path(path), self.source, self.ops, self.exif, self.geometry)

    def to_proto(self) -> pipeline_pb2.Pipeline:
        """The message that the RPCs take."""
        message = pipeline_pb2.Pipeline(
            source=as_stream(self.source._message),
            ops=messages_of(self.ops),
            ignore_exif=not self.exif,
            geometry=self.geometry,
        )
        if any(op.tokenize.field == "text" for op in message.ops):
            give_text(message.source)
        give_conversations(message.source, message.ops)
        return message

    @property
    def _attached(self) -> dict[str, bytes]:
        builders = (self.source, *self.ops)
        return {digest: data for each in builders for digest, data in each._attached.items()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and self.to_proto() == other.to_proto()

    def __hash__(self) -> int:
        return hash((self.source, self.ops))

    def __repr__(self) -> str:
        more = ", exif=False" * (not self.exif) + ", geometry=True" * self.geometry
        return f"Pipeline({self.source!r}, ops={list(self.ops)!r}{more})"
