"""Folders that say for themselves which of their files are the table."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import yaml  # type: ignore[import-untyped]

from feedline.errors import AccessError, DataError, SpecError
from feedline_server.storage.patterns import files_named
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
