"""A table that is a folder of files, whose subfolders may be named `key=value`, as Hive's are."""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Collection, Sequence

from feedline.errors import DataError
from feedline_server.storage.patterns import check_distinct, files_named, files_under, split_pattern
from feedline_server.storage.storage import Storage

_NULL = "__HIVE_DEFAULT_PARTITION__"
# A folder stands for its files of the first of these kinds that it has.
_KINDS = ("parquet", "arrow|feather", "jsonl|ndjson", "csv|tsv")
# Hive's files have no suffix.
_MAY_BE_TABLE = re.compile(rf"\.({'|'.join(_KINDS)}|pq|parq)(\.\w+)?$|/[^./]*\d$", re.IGNORECASE)
Constants = dict[str, int | str | None]


def files_of(
    storage: Storage, patterns: Sequence[str], warnings: list[str]
) -> tuple[list[str], list[str]]:
    """Also gives, for each file, the start of its path that the user has spelt out."""
    paths, starts = [], []
    for pattern in patterns:
        start, rest = split_pattern(storage, pattern)
        is_folder = not rest and storage.is_folder(pattern)
        found = (
            _tables_in(storage, pattern, warnings) if is_folder else files_named(storage, [pattern])
        )
        paths += found
        starts += [start.rstrip("/")] * len(found)
    check_distinct(paths)
    return paths, starts


def _tables_in(storage: Storage, folder: str, warnings: list[str]) -> list[str]:
    # As for pyarrow, a name that begins with an underscore is not data.
    paths = [path for path in files_under(storage, folder) if "/_" not in path[len(folder) - 1 :]]
    for kind in _KINDS:
        form = re.compile(rf"\.({kind})(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
        if found := list(filter(form.search, paths)):
            if others := sorted(set(filter(_MAY_BE_TABLE.search, paths)).difference(found)):
                warnings.append(
                    f"{folder} is read for its files like {found[0]}, and not for {len(others)} "
                    f"such as {others[0]}. To have those too, give a list or a pattern"
                )
            return found
    raise DataError(f"{folder} has no Parquet, Arrow, JSON Lines or CSV files; give a pattern")


def partitions(
    paths: Sequence[str], starts: Sequence[str], named: Collection[str], texts: Collection[str]
) -> list[Constants]:
    """For each file, the columns that its folders give it.

    A folder that the user has spelt out counts only if it is `named`, or differs between the files.
    """
    every = [_pairs_in(os.path.dirname(path)) for path in paths]
    below = (_pairs_in(os.path.dirname(p)[len(s) :]) for p, s in zip(paths, starts, strict=True))
    meant = {*named, *(key for pairs in below for key in pairs)}
    found: list[Constants] = [{} for _ in paths]
    for key in dict.fromkeys(key for pairs in every for key in pairs):
        values = {pairs.get(key, _NULL) for pairs in every}
        if key not in meant and (len(values) == 1 or not all(key in pairs for pairs in every)):
            continue
        is_whole = key not in texts and all(
            re.fullmatch(r"-?\d{1,18}", v) for v in values - {_NULL}
        )
        for constants, pairs in zip(found, every, strict=True):
            value = pairs.get(key, _NULL)
            constants[key] = None if value == _NULL else int(value) if is_whole else value
    return found


def _pairs_in(folder: str) -> dict[str, str]:
    parts = (map(urllib.parse.unquote, part.partition("=")) for part in folder.split("/"))
    return {key: value for key, sign, value in parts if key and sign}
