"""Files that cannot be read at random, such as text, and so are unpacked into columns."""

from __future__ import annotations

import enum
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline_server.ordering.lanes import BLOCK_BYTES
from feedline_server.sources.base import OpenContext, Placement
from feedline_server.sources.formats.indexed import even_blocks
from feedline_server.storage.arrays import ArraySet, InBlocks, Mapped, Ranged, wholes_of
from feedline_server.storage.block_cache import Blocks
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import DataFiles


class Keeping(enum.Enum):
    """Where the columns are."""

    # In the index, which every process maps.
    WHOLE = enum.auto()
    # In the index, from which they are read by range.
    RANGED = enum.auto()
    # Nowhere. A file is unpacked when it is read, as it is only gone through once.
    SCANNED = enum.auto()
    # In Parquet's row groups, each of which is unpacked when it is read.
    GROUPS = enum.auto()


class Unpacked(NamedTuple):
    keeping: Keeping
    # For each file. If they are kept whole, it has the arrays too.
    summaries: list[Index]
    # Takes the fields that are wanted, or None for all.
    columns: Callable[[frozenset[str] | None], ArraySet]
    # It has "lines", for the files that have any.
    lines: ArraySet
    is_by_blocks: bool


def is_by_blocks(layout: pb.Layout.ValueType, stated_bytes: Callable[[], int]) -> bool:
    if layout == pb.LAYOUT_BY_SIZE:
        return stated_bytes() > limits.WHOLE_BYTES
    return layout == pb.LAYOUT_BLOCKS


def keeping_for(opening: OpenContext, by_blocks: bool) -> Keeping:
    return Keeping.SCANNED if opening.is_scanned else Keeping.RANGED if by_blocks else Keeping.WHOLE


def unpacked(
    files: DataFiles,
    kind: str,
    work_of: Callable[[int], object],
    build: Callable[[int], Index],
    keeping: Keeping,
    by_blocks: bool,
    is_shared: bool = True,
) -> Unpacked:
    """A file's index has its columns under keys with a space in them."""

    def load(number: int) -> Index:
        make, content = partial(files.unchanged, [number], partial(build, number)), contents[number]
        key = json.dumps([kind, content, work_of(number)])
        return storage.cache.get(key, make, is_held=True) if content else make()

    def summary(number: int) -> Index:
        made = blocks.loaded([number])[0].loaded()
        return {key: each for key, each in made.items() if " " not in key}

    storage, contents = files.storage, files.contents
    columns: ArraySet
    if keeping is Keeping.SCANNED and any(contents):
        columns = InBlocks(blocks := Blocks(storage.loaders, load))
        pieces = files.pieces(f"{kind}-summary", work_of, summary)
        summaries = [each.values for each in pieces]
        return Unpacked(keeping, summaries, lambda _: columns, Ranged(storage, pieces), by_blocks)
    pieces = files.pieces(kind, work_of, build, is_shared)
    if keeping is Keeping.RANGED:
        summaries, columns = [each.values for each in pieces], Ranged(storage, pieces)
    else:
        keeping, columns = Keeping.WHOLE, Mapped(summaries := wholes_of(storage, pieces))
    return Unpacked(keeping, summaries, lambda _: columns, columns, by_blocks)


def placement_of(
    found: Unpacked, files: DataFiles, firsts: Array, groups: Array | None = None, size: int = 0
) -> Placement:
    """`firsts` has each file's first record. `groups` has that of each row group, of this size."""
    placement = Placement(size=size or files.size, is_remote=files.is_remote)
    if found.keeping is Keeping.SCANNED:
        placement = replace(placement, probed=int(firsts[firsts > 0][0]))
    if not found.is_by_blocks:
        return placement
    sizes = [each.size for each in files.versions]
    blocks = even_blocks(firsts, sizes, BLOCK_BYTES) if groups is None else np.unique(groups)
    return replace(
        placement,
        blocks=blocks,
        reads_ahead=found.keeping is not Keeping.WHOLE,
        prefers_blocks=True,
        is_relaid=True,
        probed=int(blocks[1]),
    )
