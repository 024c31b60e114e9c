"""im2rec's .lst: an index, one or more labels and a path on each line, between tabs."""

from __future__ import annotations

import functools
import math
import os
import stat
from collections.abc import Callable

import numpy as np

from feedline.errors import DataError
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.readers.base import typed_labels
from feedline_server.readers.image_files import MISSING, ImageFiles
from feedline_server.readers.storage import Storage, Version, is_missing


def open_image_list(source: pb.ImageList, storage: Storage) -> ImageFiles:
    root = source.root or os.path.dirname(source.lst)
    check_folder = functools.cache(storage.check)
    paths, versions, missing = [], [], []
    labels: list[list[float]] = []
    for number, line in storage.lines(source.lst):
        try:
            numbers, path = _parse(line)
            if labels and len(numbers) != len(labels[0]):
                raise ValueError(
                    f"it has {len(numbers)} labels, and the first has {len(labels[0])}"
                )
        except ValueError as error:
            raise DataError(
                f"{source.lst}, line {number}: {error}; each line must be an index, the same "
                "number of labels and a path, separated by tabs"
            ) from None
        version = _version(os.path.join(root, path), storage, check_folder)
        if version == MISSING and "\\" in path:  # A list that was made on Windows.
            path = path.replace("\\", "/")
            version = _version(os.path.join(root, path), storage, check_folder)
        if version == MISSING:
            missing.append(f"{os.path.join(root, path)} on line {number}")
        paths.append(path)
        versions.append(version)
        labels.append(numbers)
    if not paths:
        raise DataError(f"{source.lst} lists no images")
    if len(missing) == len(paths):
        raise DataError(
            f"{source.lst}: none of its files exists, such as {missing[0]}; "
            "pass the folder that its paths start from as root="
        )
    table = typed_labels(np.array(labels))
    lost = [f"{source.lst}: {len(missing)} files do not exist, such as {m}" for m in missing[:1]]
    label = table[:, 0] if table.shape[1] == 1 else table
    return ImageFiles(storage, root, paths, versions, label, warnings=lost)


def _parse(line: str) -> tuple[list[float], str]:
    if "\t" in line:
        *cells, path = (cell.strip() for cell in line.split("\t"))
    else:
        # With spaces alone, the path begins at the first word that is not a number.
        words = line.split()
        count = next((i for i, word in enumerate(words) if not _is_number(word)), len(words) - 1)
        *cells, path = line.split(None, count)
    if len(cells) < 2:
        raise ValueError(f"it does not begin with an index and a label ({line[:60]!r})")
    for cell in cells:
        if not _is_number(cell):
            raise ValueError(f"{cell[:40]!r} is not a number")
    if _is_number(path) and "." in path:
        raise ValueError("it has no path")
    if len(path) > 2 and path[0] == path[-1] == '"':  # As spreadsheets quote it.
        path = path[1:-1].replace('""', '"')
    return [float(cell) for cell in cells[1:]], path


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text)) and "_" not in text
    except ValueError:
        return False


def _version(path: str, storage: Storage, check_folder: Callable[[str], None]) -> Version:
    check_folder(os.path.dirname(path))
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            storage.check(path)
            status = os.stat(path)
    except OSError as error:
        if is_missing(error):
            return MISSING
        raise
    return Version.of(status) if stat.S_ISREG(status.st_mode) else MISSING
