"""Sources of sound and of video."""

from __future__ import annotations

from collections.abc import Sequence

from feedline.sources._base import Source, class_folder
from feedline.spec.arguments import PathLike, check_class_folder

__all__ = ["AudioFolder", "VideoFolder"]


class AudioFolder(Source):
    """Recordings in a folder that has one subfolder for each class.

    The fields are `audio` (float32 mono), `sample_rate` and `label`. Samples are numbered by sorted
    class and then by path. The workers need the `audio` extra.

    Examples:
        >>> source = fl.sources.AudioFolder("data/sounds")

    Args:
        root: The folder. A class's files may be at any depth in its subfolder.
        classes: The subfolders' names, in the order of their labels. The default is all of them,
            sorted. For a validation folder, which may lack a class, pass the training Loader's
            `classes`.
        exclude: Patterns of the files and folders to leave out, such as `"*.wma"`. They match as in
            `ImageFolder`.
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
    """Video clips in a folder that has one subfolder for each class.

    The fields are `video` (RGB uint8 of shape `(frames, height, width, 3)`) and `label`. Samples
    are numbered by sorted class and then by path. The workers need the `video` extra.

    Examples:
        >>> pipeline = fl.Pipeline(fl.sources.VideoFolder("data/clips"), [fl.ops.SampleFrames(8)])

    Args:
        root: The folder. A class's files may be at any depth in its subfolder.
        classes: The subfolders' names, in the order of their labels. The default is all of them,
            sorted. For a validation folder, which may lack a class, pass the training Loader's
            `classes`.
        exclude: Patterns of the files and folders to leave out. They match as in `ImageFolder`.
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
