"""Sources of sound and of video."""

from __future__ import annotations

from collections.abc import Sequence

from feedline._checks import check_class_folder
from feedline._paths import PathLike
from feedline.sources._base import Source, class_folder

__all__ = ["AudioFolder", "VideoFolder"]


class AudioFolder(Source):
    """`audio`, `sample_rate` and `label` from one subfolder for each class.

    Pass the training loader's `classes` to keep its labels in a folder that lacks some. `exclude`
    has patterns, such as "*.wma", of the files and folders that are no part of the data set.
    """

    def __init__(
        self,
        root: PathLike,
        classes: Sequence[str] | None = None,
        *,
        exclude: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(**class_folder(root, classes, exclude))

    _check = staticmethod(check_class_folder)


class VideoFolder(Source):
    """`video` and `label` from one subfolder for each class, with `AudioFolder`'s arguments."""

    def __init__(
        self,
        root: PathLike,
        classes: Sequence[str] | None = None,
        *,
        exclude: str | Sequence[str] | None = None,
    ) -> None:
        super().__init__(**class_folder(root, classes, exclude))

    _check = staticmethod(check_class_folder)
