"""Where samples come from. Workers open the paths, which are made absolute here."""

from __future__ import annotations

import os
from collections.abc import Sequence

from feedline._builder import Builder, several
from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2

__all__ = ["ImageFolder", "ImageList", "RecordIO", "Source"]

_Path = str | os.PathLike[str]


def _absolute(path: _Path | None) -> str | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise SpecError(f"{path!r} is not a path")
    # Not abspath, which would fold "link/.." into the wrong folder.
    return os.path.join(os.getcwd(), os.path.expanduser(path))


class Source(Builder):
    """The base of all sources."""

    _wrapper = pipeline_pb2.Source


class ImageFolder(Source):
    """`image` and `label` from one subfolder for each class, in torchvision's order.

    Pass the training loader's `classes` to keep its labels in a folder that lacks some.
    """

    def __init__(self, root: _Path, classes: Sequence[str] | None = None) -> None:
        super().__init__(
            root=_absolute(root), classes=None if classes is None else several(classes)
        )


class ImageList(Source):
    """`image` and `label` from an im2rec list: index, labels and path on each line.

    Paths are relative to `root`, by default the list's folder.
    """

    def __init__(self, lst: _Path, root: _Path | None = None) -> None:
        super().__init__(lst=_absolute(lst), root=_absolute(root))


class RecordIO(Source):
    """`image` and `label` from an MXNet .rec file, in the file's order.

    With `idx`, the records that it lists; without, all of them.
    """

    def __init__(self, rec: _Path, idx: _Path | None = None) -> None:
        super().__init__(rec=_absolute(rec), idx=_absolute(idx))
