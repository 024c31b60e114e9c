"""Finds the files of a table's split, and the columns that their folders give."""

from __future__ import annotations

import contextlib
import glob
import itertools
import json
import os
import re
import urllib.parse
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import yaml  # type: ignore[import-untyped]

from feedline.errors import AccessError, DataError, SpecError
from feedline_server.storage.patterns import check_distinct, files_named, files_under, split_pattern
from feedline_server.storage.storage import Storage
from feedline_server.system.refusing import refuse

# What Hugging Face's `save_to_disk` writes for one split and for several, and Delta Lake's log.
_STATE, SPLITS, _INFO, _DELTA = "state.json", "dataset_dict.json", "dataset_info.json", "_delta_log"
_MARKERS = (_STATE, SPLITS, _INFO, _DELTA)
_MARKED = re.compile(rf"(.*)/({'|'.join(_MARKERS)})(/.*)?")
# What Hugging Face's `map` and `filter` leave beside the files that they read.
CACHE = re.compile(r"/cache-[^/]+\.arrow$")
_ICEBERG = re.compile(r"/metadata/[^/]+\.metadata\.json$")
_NAME_THE_FILES = "give a list of its current files as pattern="

# A folder, and the name of a manifest in it.
Marker = tuple[str, str]


def markers_among(paths: Sequence[str]) -> set[Marker]:
    return {(found[1], found[2]) for found in map(_MARKED.fullmatch, paths) if found}


def markers_near(storage: Storage, start: str, paths: Sequence[str]) -> set[Marker]:
    """For files that were not found by listing a whole folder."""
    folders = {os.path.dirname(path) for path in paths if path.endswith((".arrow", ".parquet"))}
    roots = {re.sub(r"(/[^/=]+=[^/]*)+$", "", folder) for folder in folders}
    found = set[Marker]()
    for root in (*roots, start) if roots and start not in roots else roots:
        with contextlib.suppress(AccessError, OSError):
            names = itertools.chain(*storage.at(root).entries(root, _MARKERS.__contains__))
            found |= {(root, name) for name in names}
    return found


def check_format(storage: Storage, folder: str, paths: Sequence[str]) -> None:
    if any(map(_ICEBERG.search, paths)) or storage.exists(f"{folder}/.hoodie"):
        problem = f"{folder} is an Iceberg or Hudi table, whose files may hold deleted rows"
        refuse(DataError(f"{problem}; {_NAME_THE_FILES}"))


def current(storage: Storage, paths: list[str], markers: set[Marker], is_all: bool) -> list[str]:
    """Without the files that a manifest disowns. With `is_all`, none that it lists may lack."""
    for folder, name in sorted(markers):
        own = {path for path in paths if path.startswith(f"{folder}/")}
        with _explained(f"{folder}/{name}"):
            listed = _listed(storage, folder, name, own) if own else None
        if listed is None:
            continue
        if is_all and (lost := listed - own):
            raise DataError(f"{folder}/{name} lists {min(lost)}, which does not exist")
        paths = [path for path in paths if path in listed or path not in own]
    return paths


def _listed(storage: Storage, folder: str, name: str, own: set[str]) -> set[str] | None:
    if name == _DELTA:
        return _in_delta_log(storage, folder)
    if name == _INFO:
        return {path for path in own if not CACHE.search(path)}
    if not any(path.endswith(".arrow") for path in own):
        return None
    stated = json.loads(_text_of(storage, f"{folder}/{name}"))
    if name == SPLITS:
        return {p for p in own if p[len(folder) + 1 :].partition("/")[0] in stated["splits"]}
    if "_data_files" not in stated:  # Other programs write a state.json too.
        return None
    if stated.get("_indices_data_files"):
        raise DataError(f"{folder} has rows that were filtered out; save it again with datasets")
    return {f"{folder}/{each['filename']}" for each in stated["_data_files"]}


def _in_delta_log(storage: Storage, folder: str) -> set[str] | None:
    log, live, is_plain = f"{folder}/{_DELTA}", dict[str, Any](), True
    _, commits = storage.at(log).entries(log, lambda name: bool(re.fullmatch(r"\d+\.json", name)))
    for commit in sorted(commits):
        actions = list(map(json.loads, _text_of(storage, f"{log}/{commit}").strip().split("\n")))
        # A commit may remove a file and add it again, in either order.
        for action in sorted(actions, key=lambda action: "add" in action):
            if "remove" in action:
                live.pop(action["remove"]["path"], None)
            elif "add" in action:
                live[action["add"]["path"]] = action["add"].get("deletionVector")
            elif "metaData" in action:
                settings = action["metaData"].get("configuration") or {}
                is_plain = settings.get("delta.columnMapping.mode", "none") == "none"
    is_whole = bool(commits) and int(max(commits).partition(".")[0]) == len(commits) - 1
    if is_whole and is_plain and not any(live.values()):
        return {f"{folder}/{urllib.parse.unquote(path)}" for path in live}
    problem, remedy = "its log has been shortened", _NAME_THE_FILES
    if is_whole:
        problem = "it has deletion vectors or mapped columns"
        remedy = "write its rows to plain Parquet files, and give those as pattern="
    refuse(DataError(f"the Delta table {folder} cannot be read, as {problem}; {remedy}"))
    return None


def splits_in_card(storage: Storage, folder: str, config: str) -> dict[str, list[str]] | None:
    """The files of each split, if the folder's README.md has Hugging Face's `configs`.

    The files of a configuration that lists none are under "".
    """
    card = f"{folder}/README.md"
    found = re.match(r"\s*---\s*\n(.*?)\n---", _text_of(storage, card), re.DOTALL)
    if not found or not re.search(r"^configs:", found[1], re.MULTILINE):
        return None
    with _explained(card):
        configs = {str(each["config_name"]): each for each in yaml.safe_load(found[1])["configs"]}
        names = ", ".join(list(configs)[:100])
        if config and config not in configs:
            raise SpecError(f"{card} has no config={config!r}; it has {names}")
        defaults = [name for name, each in configs.items() if each.get("default")]
        chosen = [config] if config else defaults or list(configs.keys() & {"default"} or configs)
        # A download may hold only some of them.
        held = filter(None, (_files_of(storage, folder, configs[name]) for name in chosen))
        if not (splits := next(held, None)) and config:
            raise DataError(f"none of the files that {card} lists for {chosen[0]!r} exists")
        if next(held, None):
            refuse(SpecError(f"{folder} has the configurations {names}; choose with config="))
        return splits


def _files_of(storage: Storage, folder: str, config: dict[str, Any]) -> dict[str, list[str]]:
    root, splits = os.path.join(folder, config.get("data_dir") or ""), dict[str, list[str]]()
    unnamed = "train" if config.get("data_files") else ""
    for each in _as_list(config.get("data_files") or "**"):
        split, patterns = (
            (unnamed, each) if isinstance(each, str) else (each["split"], each["path"])
        )
        for pattern in _as_list(patterns):
            # To Hugging Face, "**.csv" is in any subfolder.
            pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern.removeprefix("./"))
            with contextlib.suppress(DataError, FileNotFoundError):
                paths = files_named(storage, [os.path.join(root, pattern)])
                storage.version(paths[0])
                splits.setdefault(str(split), []).extend(paths)
    return splits


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text_of(storage: Storage, path: str) -> str:
    with storage.stream(path) as file:
        return file.read().decode("utf-8-sig", "replace")


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except (DataError, SpecError):
        raise
    except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise DataError(f"{path} is damaged ({error!r:.200}); {_NAME_THE_FILES}") from None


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
    markers = set[Marker]()
    if glob.has_magic(rest):
        markers = markers_near(storage, start, found)
        # A pattern that matches only the results of Hugging Face's `map` was written for them.
        if not all(map(CACHE.search, found)):
            paths = current(storage, found, markers, is_all=False)
    return _by_split(paths, start if rest else os.path.dirname(start), markers, wanted), found


def _in_folder(
    storage: Storage, folder: str, config: str, wanted: list[str]
) -> tuple[_Splits, list[str]]:
    """Also gives all the files that look like tables, or are listed as such."""
    every = files_under(storage, folder)
    check_format(storage, folder, every)
    # As for pyarrow, a name that begins with an underscore is not data.
    paths = [path for path in every if "/_" not in path[len(folder) :]]
    found, markers = list(filter(_MAY_BE_TABLE.search, paths)), markers_among(every)
    if "=" in os.path.basename(folder):  # One partition of a table.
        markers |= markers_near(storage, folder, found)
    has_card = f"{folder}/README.md" in every
    if has_card and (splits := splits_in_card(storage, folder, config)):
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
    paths = _of_one_kind(current(storage, paths, markers, is_all), folder)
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


def _by_split(paths: list[str], start: str, markers: set[Marker], wanted: list[str]) -> _Splits:
    """As Hugging Face has it: by a saved split's folder, a shard's name, or a word in the path."""
    below = [path[len(start) :] for path in paths]
    shards = [found[1] if (found := _SHARD.search(path)) else "" for path in below]
    if (start, SPLITS) in markers:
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
