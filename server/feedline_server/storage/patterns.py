"""Finds the files that patterns with braces and globs name."""

from __future__ import annotations

import fnmatch
import functools
import glob
import itertools
import math
import os
import re
from collections.abc import Sequence

from braceexpand import braceexpand

from feedline.errors import DataError, SpecError
from feedline.wire.urls import redacted, split_query
from feedline_server.storage.storage import Storage
from feedline_server.storage.stores.https import NAME_THE_FILES

_MOST_FILES, _MOST_GROUPS, _DEEPEST = 100_000, 4, 32


def files_named(storage: Storage, patterns: Sequence[str]) -> list[str]:
    """Each pattern's files in turn. Those of a glob are sorted."""
    paths: list[str] = []
    for pattern in patterns:
        if pattern.startswith("https://"):
            found = _on_the_web(storage, pattern)
        else:
            spelt, rest = split_pattern(storage, pattern)
            found = [path for each in _expanded(rest) for path in _matches(storage, spelt, each)]
        if not found:
            raise DataError(f"no file matches {pattern}")
        paths += found
    check_distinct(paths)
    return paths


def check_distinct(paths: Sequence[str]) -> None:
    seen: set[str] = set()
    for path in paths:
        if (plain := os.path.normpath(path)) in seen:
            raise SpecError(f"{redacted(path)} is named twice, which would repeat its samples")
        seen.add(plain)


def split_pattern(storage: Storage, pattern: str) -> tuple[str, str]:
    """The start that stands for itself, and the rest.

    A folder or a file that exists as it is spelt, such as `run [v2]`, is not a pattern.
    Nor is the query of an https:// URL.
    """
    place, query = split_query(pattern)
    parts = place.split("/")
    special = [n for n, part in enumerate(parts) if glob.has_magic(part) or set("{}") & set(part)]
    if not special:
        return pattern, ""
    longer = range(len(parts), special[0], -1)
    if pattern.startswith("https://"):  # There a brace that stands for itself is percent-encoded.
        longer = range(0)
    stop = next((n for n in longer if storage.at(pattern).exists("/".join(parts[:n]))), special[0])
    return "/".join(parts[:stop]), "".join(f"/{part}" for part in parts[stop:]) + query


def files_under(storage: Storage, folder: str) -> list[str]:
    return _matches(storage, folder.rstrip("/"), "/**")


def _on_the_web(storage: Storage, pattern: str) -> list[str]:
    """Each file has the pattern's query, as one signature may serve a whole folder."""
    place, query = split_query(pattern)
    found = [each + query for each in _expanded(place)]
    for url in found:
        # An IPv6 host is in brackets.
        is_glob = glob.has_magic("/".join(split_query(url)[0].split("/")[3:]))
        if is_glob and not storage.at(url).exists(url):
            raise SpecError(
                f"{redacted(pattern)} is a glob, and https:// has no listing; {NAME_THE_FILES}"
            )
    return found


def _expanded(pattern: str) -> list[str]:
    # Counted first, as the library builds each group whole before it gives a name.
    ranges = re.findall(r"\{(-?\d{1,30})\.\.(-?\d{1,30})", pattern)
    most = math.prod(abs(int(high) - int(low)) + 1 for low, high in ranges)
    if (
        pattern.count("{") > _MOST_GROUPS
        or most > _MOST_FILES
        or re.search(r"\d{31}\.\.|\.\.-?\d{31}", pattern)
    ):
        raise SpecError(
            f"{pattern} has over {_MOST_GROUPS} groups, or names over {_MOST_FILES} files"
        )
    try:
        names = list(itertools.islice(braceexpand(pattern, escape=False), _MOST_FILES + 1))
    except ValueError:
        raise SpecError(f"the braces of {pattern} do not match") from None
    if len(names) > _MOST_FILES:
        raise SpecError(f"{pattern} names over {_MOST_FILES} files")
    return names


def _matches(storage: Storage, spelt: str, rest: str) -> list[str]:
    parts = rest.split("/")
    first = next((n for n, part in enumerate(parts) if glob.has_magic(part)), None)
    if first is None:
        return [spelt + rest]
    found = [spelt + "/".join(parts[:first]) or "/"]
    for place, part in enumerate(parts[first:], first + 1):
        step = functools.partial(_matching, storage, part, wants_files=place == len(parts))
        found = [path for folder in found for path in step(folder)]
    return sorted(found)


def _matching(storage: Storage, part: str, folder: str, wants_files: bool) -> list[str]:
    if part == "**":
        if folder.count("/") > _DEEPEST:
            raise DataError(f"{folder} is over {_DEEPEST} folders deep; does a link loop?")
        folders, files = storage.at(folder).entries(folder, lambda name: True)
        here = [os.path.join(folder, name) for name in files] if wants_files else [folder]
        below = (_matching(storage, part, os.path.join(folder, n), wants_files) for n in folders)
        return here + [path for each in below for path in each]
    folders, files = storage.at(folder).entries(folder, lambda n: fnmatch.fnmatchcase(n, part))
    return [os.path.join(folder, name) for name in (files if wants_files else folders)]
