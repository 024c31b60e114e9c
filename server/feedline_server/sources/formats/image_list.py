"""im2rec's .lst: an index, one or more labels and a path on each line, between tabs."""

from __future__ import annotations

import math
import os
import statistics
from typing import Any

import numpy as np

from feedline.errors import DataError
from feedline.v1 import pipeline_pb2 as pb
from feedline_server.sources.base import OpenContext, opens
from feedline_server.sources.formats.image_files import (
    ImageFiles,
    detection_index,
    label_index,
    locate,
    parse_detection,
)
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import indexed
from feedline_server.storage.storage import Storage
from feedline_server.storage.text import BadLines, lines

_FORM = "each line must be an index, its labels and a path, separated by tabs"


@opens(pb.ImageList)
def open_image_list(source: pb.ImageList, opening: OpenContext) -> ImageFiles:
    lst, storage = source.lst, opening.storage
    index = indexed(storage, [lst], "lst", source.detection, lambda: _build(source, storage))
    files, missing = locate(storage, source.root or os.path.dirname(lst), index.pop("files"))
    if len(missing) == files.count:
        raise DataError(
            f"{lst}: none of its files exists, such as {files.path(0)} on line "
            f"{index['lines'][0]}; pass the folder that its paths start from as root="
        )
    return ImageFiles(files, index)


def _build(source: pb.ImageList, storage: Storage) -> Index:
    paths, numbers = [], []
    labels: list[Any] = []
    with BadLines(source.lst) as bad:
        for number, line in lines(storage, source.lst, bad):
            try:
                _, label, path = parse_line(line)
                labels.append(parse_detection(label) if source.detection else label)
            except ValueError as error:
                bad.add(number, f"{error}; {_FORM}")
                continue
            paths.append(path)
            numbers.append(number)
        if labels and not source.detection:
            usual = statistics.mode(map(len, labels))
            for number, count in zip(numbers, map(len, labels), strict=True):
                if count != usual:
                    fault = f"it has {count} labels, and the others {usual}"
                    bad.add(number, f"{fault} (for boxes, pass detection=True); {_FORM}")
    if not paths:
        raise DataError(f"{source.lst} lists no images")
    listing = {"files": paths, "lines": np.array(numbers)}
    if source.detection:
        return listing | detection_index(labels)
    table = np.array(labels)
    counts = np.full(len(table), table.shape[1])
    return listing | label_index(table.ravel(), counts, scalar=table.shape[1] == 1)


def parse_line(line: str) -> tuple[float, list[float], str]:
    """The index, the labels and the path."""
    if "\t" in line:
        *cells, path = (_unquoted(cell.strip()) for cell in line.split("\t"))
    else:
        # With spaces alone, the path begins at the first word that is not a number.
        words = line.split()
        count = next((i for i, word in enumerate(words) if not _is_number(word)), len(words) - 1)
        *cells, path = map(_unquoted, line.split(None, count))
    if len(cells) < 2:
        raise ValueError(f"it does not begin with an index and a label ({line[:60]!r})")
    for cell in cells:
        if not _is_number(cell):
            raise ValueError(f"{cell[:40]!r} is not a number")
    if _is_number(path) and "." in path:
        raise ValueError("it has no path")
    return float(cells[0]), [float(cell) for cell in cells[1:]], path


def _unquoted(cell: str) -> str:
    """As spreadsheets quote it."""
    return cell[1:-1].replace('""', '"') if len(cell) > 2 and cell[0] == cell[-1] == '"' else cell


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text)) and "_" not in text
    except ValueError:
        return False
