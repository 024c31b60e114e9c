"""What all sources share."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from typing import TypeVar

from feedline._builder import Builder
from feedline._declarations import declarations, written
from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2 as pb

PathLike = str | os.PathLike[str]
_Source = TypeVar("_Source", bound="Source")


class Source(Builder):
    """The base of all sources."""

    _wrapper = pb.Source

    def declare(
        self: _Source,
        kinds: Mapping[str, str] | None = None,
        classes: Mapping[str, Sequence[str]] | None = None,
        flip_pairs: Mapping[str, Sequence[Sequence[int]]] | None = None,
        follows: Mapping[str, str] | None = None,
    ) -> _Source:
        """Returns a new source whose fields have these kinds, such as `{"depth": "raster"}`.

        `classes` fixes the names of a class field, as a validation set needs. `flip_pairs` says
        which keypoints change places under a flip. `follows` says which boxes a field belongs to,
        where a sample has several fields of boxes.
        """
        declared = declarations(self._message.declared, kinds, classes, flip_pairs, follows)
        twin = copy.copy(self)
        twin._message = copy.deepcopy(self._message)
        twin._message.ClearField("declared")
        twin._message.declared.extend(declared)
        return twin

    def __repr__(self) -> str:
        given = written(self._message.declared).items()
        arguments = ", ".join(f"{key}={value!r}" for key, value in given)
        return super().__repr__() + (f".declare({arguments})" if arguments else "")


def absolute(path: PathLike | None) -> str | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise SpecError(f"{path!r} is not a path")
    if os.fspath(path).startswith("s3://"):
        return os.fspath(path)
    # Not abspath, which would fold "link/.." into the wrong folder.
    return os.path.join(os.getcwd(), os.path.expanduser(path))
