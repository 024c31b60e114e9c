"""Sources whose files name their own fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from feedline._builder import several
from feedline._checks import (
    check_field_names,
    check_paths,
)
from feedline.sources._base import PathLike, Source, absolute
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import check_range

__all__ = ["LibSVM", "Parquet", "WebDataset"]


class LibSVM(Source):
    """`features`, a `Csr`, and `label`.

    As in scikit-learn, indices count from 1 unless the file has a 0. Give training and validation
    files the same `num_features` and `zero_based`, so that their columns agree.
    """

    def __init__(
        self, path: PathLike, num_features: int | None = None, zero_based: bool | None = None
    ) -> None:
        super().__init__(path=absolute(path), num_features=num_features, zero_based=zero_based)

    @staticmethod
    def _check(source: pb.LibSVM) -> None:
        check_paths(path=source.path)
        if source.HasField("num_features"):
            check_range("num_features", source.num_features, 1, 1 << 62)


class WebDataset(Source):
    """Plain tars, named by a pattern with braces or globs.

    By default the fields are `image`, `label` (from .cls), and the bytes of each other member of
    the first sample, by extension. `fields` chooses them: a dict from a field's name to its
    extension, or to several between semicolons; or a list of names.
    """

    def __init__(
        self, pattern: PathLike, fields: Mapping[str, str] | Sequence[str] | None = None
    ) -> None:
        if not isinstance(fields, Mapping):
            usual = {"image": "jpg;jpeg;png;webp", "label": "cls"}
            fields = {name: usual.get(name, name) for name in several(fields or ())}
        self._fields = dict(fields)
        listed = [{"name": name, "extensions": each} for name, each in fields.items()]
        super().__init__(pattern=absolute(pattern), fields=listed)

    def _written(self) -> dict[str, Any]:
        return super()._written() | {"fields": self._fields}

    @staticmethod
    def _check(source: pb.WebDataset) -> None:
        check_paths(pattern=source.pattern)
        check_field_names([field.name for field in source.fields])


class Parquet(Source):
    """The columns of files named by a pattern with braces or globs.

    Lists are ragged, text and bytes are ragged uint8, and Hugging Face's images are decoded.
    """

    def __init__(self, pattern: PathLike, columns: Sequence[str] | None = None) -> None:
        super().__init__(pattern=absolute(pattern), columns=several(columns or ()))

    @staticmethod
    def _check(source: pb.Parquet) -> None:
        check_paths(pattern=source.pattern)
