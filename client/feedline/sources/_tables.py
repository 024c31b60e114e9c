"""Sources whose files name their own fields."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from feedline.errors import SpecError
from feedline.sources._base import Patterns, Source, patterns_of, with_one_list
from feedline.spec.arguments import (
    PathLike,
    absolute,
    check_field_names,
    check_paths,
    check_patterns,
)
from feedline.spec.builder import several
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import check_choice, check_range

__all__ = ["LibSVM", "Parquet", "Table", "WebDataset"]


class LibSVM(Source):
    """Sparse features in LibSVM's text format.

    The fields are `features`, a float32 `Csr`, and `label`. Labels such as `3,7` make `label`
    ragged. Samples are numbered by line. Give training and validation files the same `num_features`
    and `zero_based`, so that their columns agree.

    Examples:
        >>> source = fl.sources.LibSVM("data/formats/train.svm", num_features=32, zero_based=False)
        >>> with fl.Loader(fl.Pipeline(source), 4) as loader:
        ...     next(iter(loader))["features"].shape
        (4, 32)

    Args:
        path: The file.
        num_features: The number of columns. By default the highest index in the file decides it.
        zero_based: Whether indices count from 0. By default they count from 1 unless the file has
            an index 0, as in scikit-learn. If you give only `num_features`, a file that does not
            show where its indices count from is refused.
        query_id: Adds the field `qid`, with each line's query id.
    """

    def __init__(
        self,
        path: PathLike,
        num_features: int | None = None,
        zero_based: bool | None = None,
        query_id: bool = False,
    ) -> None:
        given = {"num_features": num_features, "zero_based": zero_based}
        super().__init__(path=absolute(path), **given, query_id=query_id or None)

    @staticmethod
    def _check(source: pb.LibSVM) -> None:
        check_paths(path=source.path)
        if source.HasField("num_features"):
            check_range("num_features", source.num_features, 1, 1 << 62)


class WebDataset(Source):
    """Samples in tar files, in the layout of the webdataset library.

    A sample is a run of adjacent members whose names differ only in their extensions. Samples are
    numbered by tar and then by their place in it. The tars must not be compressed.

    Examples:
        >>> fields = {"image": "jpg;png", "label": "cls"}
        >>> source = fl.sources.WebDataset("data/formats/train-*.tar", fields)

    Args:
        pattern: A tar, a pattern with braces or globs such as `"train-{000..127}.tar"`, or a list
            of those.
        fields: A dict from each field's name to its extension, or to several with semicolons
            between them, of which the first that a sample has is used. A list of names will do for
            `image`, `label` and fields that are named as their extensions. A sample that lacks a
            field is bad. The default is the first sample's members that most samples have: `image`,
            `label` (from .cls), and the bytes of each other one under its extension.
    """

    def __init__(
        self, pattern: Patterns, fields: Mapping[str, str] | Sequence[str] | None = None
    ) -> None:
        if not isinstance(fields, Mapping):
            usual = {"image": "jpg;jpeg;png;webp", "label": "cls"}
            fields = {name: usual.get(name, name) for name in several(fields or ())}
        self._fields = dict(fields)
        listed = [{"name": name, "extensions": each} for name, each in fields.items()]
        super().__init__(**patterns_of(pattern), fields=listed)

    def _written(self) -> dict[str, Any]:
        return with_one_list(super()._written()) | {"fields": self._fields}

    @staticmethod
    def _check(source: pb.WebDataset) -> None:
        check_patterns(source.pattern, source.more_patterns)
        check_field_names([field.name for field in source.fields])


class Parquet(Source):
    """The rows of Parquet files, with a field for each column.

    It is a `Table`, without that source's other arguments.

    Examples:
        >>> source = fl.sources.Parquet("data/formats/*.parquet", columns=["caption", "sides"])

    Args:
        pattern: A file, a pattern with braces or globs, or a list of those.
        columns: The columns to read. By default all are read.
    """

    def __init__(self, pattern: Patterns, columns: Sequence[str] | None = None) -> None:
        super().__init__(**patterns_of(pattern), columns=several(columns or ()))

    def _written(self) -> dict[str, Any]:
        return with_one_list(super()._written())

    @staticmethod
    def _check(source: pb.Parquet) -> None:
        check_patterns(source.pattern, source.more_patterns)


class Table(Source):
    """The rows of CSV, TSV, JSON Lines, Parquet or Arrow files, with a field for each column.

    Numbers are dense, lists are ragged, and text and bytes are ragged uint8. Hugging Face's images,
    audio and video are decoded. Use `declare` for a column of paths or of class names. Samples are
    numbered by file and then by row. The workers need the `table` extra.

    The arguments from `delimiter` on are needed only for a CSV or TSV file that is ambiguous. The
    error then names the line and the argument to pass.

    Examples:
        >>> table = fl.sources.Table("data/formats/labels.csv", {"image": "path", "label": "label"})
        >>> source = table.declare({"image": "image", "label": "class"})
        >>> pipeline = fl.Pipeline(source, [fl.ops.RandomResizedCrop(32)])

    Args:
        pattern: A file, a pattern with braces or globs, a folder, or a list of those. On S3, a
            folder ends in a slash.
        columns: A list of the columns to read, or a dict from each field's name to its column. By
            default all are read.
        root: The folder that the paths in the table start from. The default is the table's own.
        fill_null: A dict from a column to the number, text or list that stands for a null in it.
            Without one, a null makes a bad sample.
        split: The split to read from a folder or a pattern that has several, such as `"train"`.
            `"train+validation"` joins two.
        config: The configuration to read from a Hugging Face folder that has several.
        whole_files: Gives each row the whole of its audio or video file, even if columns such as
            `start` and `end` state only a part of it. By default such a table is refused.
        delimiter: The character between cells. By default it is found from the file.
        decimal: The decimal mark, `"."` or `","`. By default it is found from the file.
        header: The columns' names, for a file that has no header.
        skip_rows: The number of lines above the header, or above the first row if there is no
            header.
        quoting: `True` if cells may be in quotes, and `False` if quotation marks are part of the
            text. By default it is found from the file.
        extra_rows: What to do with rows that look like totals, footnotes or repeated headers:
            `"skip"` or `"keep"`. By default they are refused.
    """

    def __init__(
        self,
        pattern: Patterns,
        columns: Sequence[str] | Mapping[str, str] | None = None,
        root: PathLike | None = None,
        fill_null: Mapping[str, Any] | None = None,
        *,
        split: str | None = None,
        config: str | None = None,
        whole_files: bool = False,
        delimiter: str | None = None,
        decimal: str | None = None,
        header: Sequence[str] | None = None,
        skip_rows: int | None = None,
        quoting: bool | None = None,
        extra_rows: str | None = None,
    ) -> None:
        fields = None
        if isinstance(columns, Mapping):
            fields, columns = list(columns), list(columns.values())
        super().__init__(
            **patterns_of(pattern),
            columns=None if columns is None else several(columns),
            fields=fields,
            root=absolute(root),
            fill_null=None if fill_null is None else _as_json(fill_null),
            delimiter=delimiter,
            decimal=decimal,
            header=None if header is None else several(header),
            skip_rows=skip_rows,
            quoting=quoting,
            extra_rows=extra_rows,
            split=None if split is None else str(split),  # It may be a `datasets.Split`.
            config=config,
            whole_files=whole_files,
        )

    def _written(self) -> dict[str, Any]:
        written = with_one_list(super()._written())
        if fields := written.pop("fields", None):
            written["columns"] = dict(zip(fields, written["columns"], strict=True))
        if not written["whole_files"]:
            del written["whole_files"]
        if "fill_null" in written:
            written["fill_null"] = json.loads(written["fill_null"])
        return written

    @staticmethod
    def _check(source: pb.Table) -> None:
        check_patterns(source.pattern, source.more_patterns)
        check_paths(pattern=source.pattern, root=source.root)
        check_field_names(source.fields or source.columns)
        check_field_names(source.header)
        if len(source.fields) not in (0, len(source.columns)):
            raise SpecError("it needs one field's name for each column")
        check_range("skip_rows", source.skip_rows, 0, 1 << 62)
        if source.extra_rows:
            check_choice("extra_rows", source.extra_rows, "skip", "keep")
        if source.decimal:
            check_choice("decimal", source.decimal, ".", ",")
        if len(source.delimiter.encode()) > 1 or source.delimiter in ('"', "\n", "\r", "\0"):
            raise SpecError(
                f'delimiter must be one character such as ";", not {source.delimiter!r}'
            )
        try:
            _as_json(json.loads(source.fill_null or "{}"))
        except (ValueError, RecursionError):
            raise SpecError(_FILL_NULL) from None


_FILL_NULL = 'fill_null must be a dict from a column to a number, text or list, such as {"age": -1}'


def _as_json(fills: Any) -> str:
    try:
        if not any(isinstance(value, Mapping | None) for value in fills.values()):
            return json.dumps(dict(fills), sort_keys=True, default=lambda value: value.tolist())
    except (AttributeError, TypeError):
        pass
    raise SpecError(_FILL_NULL)
