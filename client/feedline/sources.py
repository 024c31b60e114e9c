"""Where samples come from. Workers open the paths, which are made absolute here."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline._builder import Builder, several, target_of
from feedline.errors import SpecError
from feedline.v1 import pipeline_pb2

__all__ = [
    "Coco",
    "Dataset",
    "ImageFolder",
    "ImageList",
    "ImageMasks",
    "LibSVM",
    "Parquet",
    "RecordIO",
    "Source",
    "TextLines",
    "WebDataset",
]

_Path = str | os.PathLike[str]


def _absolute(path: _Path | None) -> str | None:
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise SpecError(f"{path!r} is not a path")
    if os.fspath(path).startswith("s3://"):
        return os.fspath(path)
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

    def _written(self) -> dict[str, Any]:
        return {key.removesuffix("_of"): value for key, value in super()._written().items()}


class LibSVM(Source):
    """`features`, a `Csr`, and `label`.

    As in scikit-learn, indices count from 1 unless the file has a 0. Give training and validation
    files the same `num_features` and `zero_based`, so that their columns agree.
    """

    def __init__(
        self, path: _Path, num_features: int | None = None, zero_based: bool | None = None
    ) -> None:
        super().__init__(path=_absolute(path), num_features=num_features, zero_based=zero_based)


class WebDataset(Source):
    """Plain tars, named by a pattern with braces or globs.

    By default the fields are `image`, `label` (from .cls), and the bytes of each other member of
    the first sample, by extension. `fields` chooses them: a dict from a field's name to its
    extension, or to several between semicolons; or a list of names.
    """

    def __init__(
        self, pattern: _Path, fields: Mapping[str, str] | Sequence[str] | None = None
    ) -> None:
        if not isinstance(fields, Mapping):
            usual = {"image": "jpg;jpeg;png;webp", "label": "cls"}
            fields = {name: usual.get(name, name) for name in several(fields or ())}
        self._fields = dict(fields)
        listed = [{"name": name, "extensions": each} for name, each in fields.items()]
        super().__init__(pattern=_absolute(pattern), fields=listed)

    def _written(self) -> dict[str, Any]:
        return super()._written() | {"fields": self._fields}


class Parquet(Source):
    """The columns of files named by a pattern with braces or globs.

    Lists are ragged, text and bytes are ragged uint8, and Hugging Face's images are decoded.
    """

    def __init__(self, pattern: _Path, columns: Sequence[str] | None = None) -> None:
        super().__init__(pattern=_absolute(pattern), columns=several(columns or ()))


class Dataset(Source):
    """Any map-style data set, Gluon's and torch's included, which `factory(**args)` makes.

    `factory` is "module:name", or the function or class itself. A field is dense if a few samples
    agree on its shape; `ragged` names those that may vary all the same.
    """

    def __init__(
        self, factory: str | Callable[..., Any], *, ragged: Sequence[str] = (), **args: Any
    ) -> None:
        try:
            arguments = json.dumps(args, sort_keys=True, default=os.fspath)
        except (TypeError, ValueError):
            raise SpecError(
                "Dataset: the arguments must be numbers, text, paths, lists or dicts; "
                "make anything else inside the factory"
            ) from None
        super().__init__(factory=target_of(factory), arguments=arguments, ragged=several(ragged))

    def _written(self) -> dict[str, Any]:
        written = super()._written()
        return {**json.loads(written.pop("arguments")), **written}
