"""Sources whose files name their own fields."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from feedline._builder import several
from feedline._checks import (
    check_field_names,
    check_paths,
    check_patterns,
)
from feedline._paths import PathLike, absolute
from feedline.errors import SpecError
from feedline.sources._base import Patterns, Source, patterns_of, with_one_list
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import check_choice, check_range

__all__ = ["LibSVM", "Parquet", "Table", "WebDataset"]


class LibSVM(Source):
    """`features`, a `Csr`, and `label`.

    As in scikit-learn, indices count from 1 unless the file has a 0. Give training and validation
    files the same `num_features` and `zero_based`, so that their columns agree.
    `query_id=True` adds each line's `qid` as a field.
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
    """Plain tars, named by a pattern with braces or globs, or by a list.

    By default the fields are `image`, `label` (from .cls), and the bytes of each other member of
    the first sample, by extension. `fields` chooses them: a dict from a field's name to its
    extension, or to several between semicolons; or a list of names.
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
    """The columns of files named by a pattern with braces or globs, or by a list.

    Lists are ragged, text and bytes are ragged uint8, and Hugging Face's images are decoded.
    """

    def __init__(self, pattern: Patterns, columns: Sequence[str] | None = None) -> None:
        super().__init__(**patterns_of(pattern), columns=several(columns or ()))

    def _written(self) -> dict[str, Any]:
        return with_one_list(super()._written())

    @staticmethod
    def _check(source: pb.Parquet) -> None:
        check_patterns(source.pattern, source.more_patterns)


class Table(Source):
    """The columns of CSV, TSV, JSON Lines, Parquet or Arrow files.

    `columns` chooses them: a list, or a dict from a field's name to its column. A column of paths
    that is declared as an image, a mask or a raster is read from under `root`, by default the
    table's folder. A null makes a bad sample, unless `fill_null` has a value for its column.

    `split` and `config` choose among those of a Hugging Face folder. `whole_files` gives each row
    all of its recording, though its columns state only a part.

    The rest are for a CSV file that is ambiguous. `header` names the columns of one that has no
    header, and `skip_rows` counts the lines above the header. With `quoting=False`, quotation marks
    are text. `extra_rows` is "skip" or "keep", for totals, footnotes and repeated headers.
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
