"""Sources of sound and of video."""

from __future__ import annotations

from collections.abc import Sequence

from feedline._builder import several
from feedline._checks import check_class_folder
from feedline._paths import PathLike, absolute
from feedline.sources._base import Source

__all__ = ["AudioFolder", "VideoFolder"]


class AudioFolder(Source):
    """`audio`, `sample_rate` and `label` from one subfolder for each class.

    Pass the training loader's `classes` to keep its labels in a folder that lacks some.
    """

    def __init__(self, root: PathLike, classes: Sequence[str] | None = None) -> None:
        super().__init__(root=absolute(root), classes=None if classes is None else several(classes))

    _check = staticmethod(check_class_folder)


class VideoFolder(Source):
    """`video` and `label` from one subfolder for each class. `classes` is as in `AudioFolder`."""

    def __init__(self, root: PathLike, classes: Sequence[str] | None = None) -> None:
        super().__init__(root=absolute(root), classes=None if classes is None else several(classes))

    _check = staticmethod(check_class_folder)
