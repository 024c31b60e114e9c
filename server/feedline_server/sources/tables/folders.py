"""Finds the files of a table's split, and the columns that folders named `key=value` give."""

from __future__ import annotations

import glob
import os
import re
import urllib.parse
from collections.abc import Collection, Sequence
from typing import NamedTuple

from feedline.errors import DataError, SpecError
from feedline_server.sources.tables import manifests
from feedline_server.storage.patterns import check_distinct, files_named, files_under, split_pattern
from feedline_server.storage.storage import Storage
from feedline_server.system.refusing import refuse

_NULL = "__HIVE_DEFAULT_PARTITION__"
# A folder stands for its files of the first of these kinds that it has.
_KINDS = ("parquet", "arrow|feather", "jsonl|ndjson", "csv|tsv")
# Hive's files have no suffix.
_MAY_BE_TABLE = re.compile(rf"\.({'|'.join(_KINDS)}|pq|parq)(\.\w+)?$|/[^./]*\d$", re.IGNORECASE)
# The words by which Hugging Face knows a split in a path, and its names for shards.
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARD = re.compile(r"/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*$")
Constants = dict[str, int | str | None]
# The files of each split. Under "" are those that name none.
_Splits = dict[str, list[str]]


class TableFiles(NamedTuple):
    paths: list[str]
    # For each, the start of its path that the user has spelt out.
    starts: list[str]


def files_of(storage: Storage, patterns: Sequence[str], split: str, config: str) -> TableFiles:
    paths, starts, known = [], [], dict[str, None]()
    wanted = split.split("+") if split else []
    for pattern in patterns:
        start, rest = split_pattern(storage, pattern)
        is_folder, start = not rest and storage.is_folder(pattern), start.rstrip("/")
        if config and not is_folder:
            raise SpecError(f"config={config!r} needs a folder, and {pattern} is none")
        splits, found = (
            _in_folder(storage, start, config, wanted)
            if is_folder
            else _in_pattern(storage, start, rest, wanted)
        )
        names = [name for name in splits if name]
        known |= dict.fromkeys(names or ["train"])
        if wanted:
            chosen = [path for name in wanted for path in _of_split(splits, name)]
        else:
            # A pattern such as {train,test}-* asks for both.
            spelt = _splits_in(re.sub("[{,}]", "/", rest))
            if len(names) > 1 and not all(name in spelt or name in rest for name in names):
                refuse(
                    SpecError(
                        f"{pattern} has the splits {', '.join(names)}; choose with a Table's "
                        f'split=, such as "{min(names, key="train".__ne__)}", or join them with +'
                    )
                )
            named = {path: None for each in splits.values() for path in each}
            chosen = [path for path in found if path in named]
        paths += chosen
        starts += [start] * len(chosen)
    if unknown := [n for n in wanted if not {n, _SPLIT_OF_WORD.get(n)} & known.keys()]:
        raise SpecError(f"{patterns[0]} has no split={unknown[0]!r}; it has {', '.join(known)}")
    if not paths:
        raise DataError(f"{patterns[0]} holds no samples")
    check_distinct(paths)
    return TableFiles(paths, starts)


def _of_split(splits: _Splits, name: str) -> list[str]:
    if list(splits) == [""]:  # As for Hugging Face, files that name no split are for training.
        splits = {"train": splits[""]}
    return splits.get(name) or splits.get(_SPLIT_OF_WORD.get(name, name), [])


def _in_pattern(
    storage: Storage, start: str, rest: str, wanted: list[str]
) -> tuple[_Splits, list[str]]:
    """Also gives all the files that it matches."""
    paths = found = files_named(storage, [start + rest])
    markers = set[manifests.Marker]()
    if glob.has_magic(rest):
        markers = manifests.markers_near(storage, start, found)
        # A pattern that matches only the results of Hugging Face's `map` was written for them.
        if not all(map(manifests.CACHE.search, found)):
            paths = manifests.current(storage, found, markers, is_all=False)
    return _by_split(paths, start if rest else os.path.dirname(start), markers, wanted), found


def _in_folder(
    storage: Storage, folder: str, config: str, wanted: list[str]
) -> tuple[_Splits, list[str]]:
    """Also gives all the files that look like tables, or are listed as such."""
    every = files_under(storage, folder)
    manifests.check_format(storage, folder, every)
    # As for pyarrow, a name that begins with an underscore is not data.
    paths = [path for path in every if "/_" not in path[len(folder) :]]
    found, markers = list(filter(_MAY_BE_TABLE.search, paths)), manifests.markers_among(every)
    if "=" in os.path.basename(folder):  # One partition of a table.
        markers |= manifests.markers_near(storage, folder, found)
    has_card = f"{folder}/README.md" in every
    if has_card and (splits := manifests.splits_in_card(storage, folder, config)):
        # A card's pattern may match notes and media too.
        splits = {n: list(filter(_MAY_BE_TABLE.search, own)) or own for n, own in splits.items()}
        found = list(dict.fromkeys([*(path for own in splits.values() for path in own), *found]))
        if list(splits) != [""]:
            return splits, found
        paths = splits[""]
    elif config and (own := [path for path in paths if path.startswith(f"{folder}/{config}/")]):
        paths = own
    elif config not in ("", "default"):
        raise SpecError(f"{folder} has no config={config!r}, in a README.md or as a subfolder")
    is_all = all(marked.startswith(folder) for marked, _ in markers) and not config
    paths = _of_one_kind(manifests.current(storage, paths, markers, is_all), folder)
    return _by_split(paths, folder, markers, wanted), list(dict.fromkeys([*sorted(paths), *found]))


def _of_one_kind(paths: list[str], folder: str) -> list[str]:
    for kind in _KINDS:
        form = re.compile(rf"\.({kind})(\.(gz|bz2|xz|zstd?))?$", re.IGNORECASE)
        if found := list(filter(form.search, paths)):
            if others := sorted(set(filter(_MAY_BE_TABLE.search, paths)).difference(found)):
                refuse(
                    DataError(
                        f"{folder} has tables of several kinds, such as {found[0]} and "
                        f"{others[0]}; choose with pattern=, which may be a glob or a list"
                    )
                )
            return found
    raise DataError(f"{folder} has no Parquet, Arrow, JSON Lines or CSV files; give a pattern")


def _by_split(
    paths: list[str], start: str, markers: set[manifests.Marker], wanted: list[str]
) -> _Splits:
    """As Hugging Face has it: by a saved split's folder, a shard's name, or a word in the path."""
    below = [path[len(start) :] for path in paths]
    shards = [found[1] if (found := _SHARD.search(path)) else "" for path in below]
    if (start, manifests.SPLITS) in markers:
        names = [path.split("/")[1] for path in below]
    elif all(shards) and any(name in wanted or _splits_in(name) for name in shards):
        names = shards
    else:
        of_folders, of_files = (
            [next(iter(_splits_in(part_of(path))), "") for path in below]
            for part_of in (os.path.dirname, os.path.basename)
        )
        either = [one or other for one, other in zip(of_folders, of_files, strict=True)]
        names = max(of_folders, of_files, either, key=lambda own: len(set(own) - {""}))
        if not any(names) and os.path.basename(start) in wanted:  # It is that split's own folder.
            names = [os.path.basename(start)] * len(paths)
    splits: _Splits = {}
    for name, path in zip(names, paths, strict=True):
        splits.setdefault(name, []).append(path)
    return splits


def _splits_in(text: str) -> list[str]:
    # A folder named key=value gives a column.
    words = re.split(r"[-._ \d/*]", re.sub(r"[^/]*=[^/]*", "", text.lower()))
    return [_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD]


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
