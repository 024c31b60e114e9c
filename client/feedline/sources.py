"""Where samples come from. Workers open the paths, which are made absolute here."""

from __future__ import annotations

import os
from collections.abc import Sequence

from feedline._builder import Builder, several
from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2

__all__ = [
    "Coco",
    "ImageFolder",
    "ImageList",
    "ImageMasks",
    "LibSVM",
    "RecordIO",
    "Source",
    "TextLines",
]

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

    Paths are relative to `root`, by default the list's folder. With `detection`, the labels are
    MXNet's for detection, and the fields are `image`, `boxes` and `classes`.
    """

    def __init__(self, lst: _Path, root: _Path | None = None, detection: bool = False) -> None:
        super().__init__(lst=_absolute(lst), root=_absolute(root), detection=detection)


class RecordIO(Source):
    """`image` and `label` from an MXNet .rec file, in the file's order.

    With `idx`, the records that it lists; without, all of them. With `detection`, the fields are
    `image`, `boxes` and `classes`.
    """

    def __init__(self, rec: _Path, idx: _Path | None = None, detection: bool = False) -> None:
        super().__init__(rec=_absolute(rec), idx=_absolute(idx), detection=detection)


class Coco(Source):
    """`image`, `boxes`, `classes`, `iscrowd`, `image_id` and `original_size` (height and width).

    Classes count from 0, in the order of the categories' ids.
    """

    def __init__(self, annotations: _Path, images: _Path) -> None:
        super().__init__(annotations=_absolute(annotations), images=_absolute(images))


class ImageMasks(Source):
    """`image` and `mask`, from two folders whose files have the same names but for the suffix.

    Padding gives a mask the class `ignore`. `dtype` is "uint8", "int32" or "int64".
    """

    def __init__(
        self, images: _Path, masks: _Path, ignore: int = 255, dtype: str = "uint8"
    ) -> None:
        super().__init__(
            images=_absolute(images), masks=_absolute(masks), ignore=ignore, dtype=dtype
        )


class TextLines(Source):
    """`tokens` from each line that is not blank.

    `tokenizer` is a Hugging Face tokenizer.json. Without one, the tokens are the words between
    white space: 0 is "<pad>", 1 is "<unk>", and the file's words follow, commonest first. For
    validation, pass the training loader's `vocabulary`, or the training text's path.
    """

    def __init__(
        self,
        path: _Path,
        tokenizer: _Path | None = None,
        vocabulary: _Path | Sequence[str] | None = None,
    ) -> None:
        words: dict[str, object] = {"vocabulary": vocabulary}
        if isinstance(vocabulary, str | os.PathLike):
            words = {"vocabulary_of": _absolute(vocabulary)}
        elif not isinstance(vocabulary, Sequence | None):
            raise SpecError("vocabulary must be a list with the word of each token, or a path")
        super().__init__(path=_absolute(path), tokenizer=_absolute(tokenizer), **words)


class LibSVM(Source):
    """`features`, a `Csr`, and `label`.

    As in scikit-learn, indices count from 1 unless the file has a 0. Give training and validation
    files the same `num_features` and `zero_based`, so that their columns agree.
    """

    def __init__(
        self, path: _Path, num_features: int | None = None, zero_based: bool | None = None
    ) -> None:
        super().__init__(path=_absolute(path), num_features=num_features, zero_based=zero_based)
