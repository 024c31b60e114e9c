"""Builds a share of an index's pieces, so that a cluster's own engine can build them all."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from feedline.errors import printable
from feedline.spec.parts import declarations_of, parts_of, sources_in
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import member_of
from feedline_server.digest import digest
from feedline_server.engine.opening import open_reader, pin_urls
from feedline_server.engine.packing import is_flat, packs_by_blocks, stated_bytes
from feedline_server.sources.base import (
    LISTERS,
    FileChoice,
    NoSamplesError,
    OpenContext,
    Reader,
)
from feedline_server.sources.formats.documents import documents_of
from feedline_server.storage.pieces import Job, pieces_of
from feedline_server.storage.storage import LongBuildError, as_data_errors
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context
from feedline_server.tools.local_pipeline import command_storage, local_runner

# The files that are opened together, to be indexed: no more than this many, or this large.
_FILES_AT_ONCE, _BYTES_AT_ONCE = 64, 256 << 20


# These have one index, which one of the parts builds.
_INDEXED_WHOLE = (pb.Coco, pb.ImageList, pb.LibSVM, pb.RecordIO, pb.TextLines, pb.Yolo)


class PartDone(NamedTuple):
    files: int
    size: int
    # Of all the parts' files.
    total_size: int


def index_part(
    pipeline: bytes,
    path: Sequence[str],
    part: int,
    count: int,
    activity: Activity | None = None,
    threads: int = 1,
) -> PartDone:
    """Builds the pieces of every `count`-th file, from number `part` on.

    It opens a few files at a time, so it needs nothing from the other parts, and reads each file
    once. `pipeline` is a message's bytes, and `path` is where its Python is looked for.
    """
    message, activity = pb.Pipeline.FromString(pipeline), activity or Activity()
    storage, done, choice = command_storage(activity), PartDone(0, 0, 0), FileChoice()
    storage.must_keep = storage.has_some_files = True
    pin_urls(message, storage)
    runner = local_runner(threads, path)
    with contextlib.closing(runner), as_data_errors(), storage.objects.remembering():
        opening = OpenContext(
            storage, runner, Context(), {}, "", [], _open_no_part, pb.LAYOUT_BY_SIZE, False, choice
        )
        for number, chain in enumerate(_chains_in(message.source, opening)):
            *_, leaf = sources_in(chain)
            if not _goes_by_file(member := member_of(leaf)):
                if number % count == part:
                    open_reader(chain, storage, runner)
                continue
            found = opening._replace(declared=declarations_of(leaf)).files(member)
            sizes = [each.size for each in storage.versions([each.path for each in found])]
            own = range(part, len(found), count)
            with activity.stage(printable(f"indexing {found[0].path}"), len(own), "shards"):
                for numbers in _runs_of(own, sizes):
                    only = slice(numbers.start, numbers.stop, numbers.step)
                    with contextlib.suppress(NoSamplesError):
                        open_reader(chain, storage, runner, choice=FileChoice(choice.listed, only))
                    activity.advance(len(numbers), "shards")
            done = PartDone(
                *map(operator.add, done, [len(own), sum(sizes[part::count]), sum(sizes)])
            )
    return done


def is_last_part(pipeline: bytes, done: PartDone, part: int, count: int) -> bool:
    """Notes in the index that this part is done, and tells whether all the others are."""
    storage, run = command_storage(Activity()), [digest(pipeline), done.total_size, count]
    storage.must_keep = storage.has_some_files = True
    jobs = [Job([*run, number], dict, 1) for number in range(count)]
    pieces_of(storage, "parts", [jobs[part]], "finishing")
    storage.indexable_bytes = 0
    with contextlib.suppress(LongBuildError):
        return bool(pieces_of(storage, "parts", jobs, "finishing"))
    return False


def _open_no_part(source: pb.Source, declared: list[pb.Declaration]) -> Reader:
    raise AssertionError("listing files opens no source")


def _runs_of(numbers: range, sizes: Sequence[int]) -> Iterator[range]:
    while numbers:
        totals = np.cumsum([sizes[number] for number in numbers[:_FILES_AT_ONCE]])
        count = max(1, int(np.searchsorted(totals, _BYTES_AT_ONCE, "right")))
        yield numbers[:count]
        numbers = numbers[count:]


def _chains_in(source: pb.Source, opening: OpenContext) -> list[pb.Source]:
    """For each format in it that has an index: that under the work that goes file by file.

    What the size of all the files decides is stated in each, as a few of them would not show it.
    """
    found = {
        chain.SerializeToString(deterministic=True): chain
        for chain, _ in _with_work(source, opening)
    }
    return list(found.values())


def _with_work(source: pb.Source, opening: OpenContext) -> Iterator[tuple[pb.Source, bool]]:
    """Also gives whether each chain has the same samples as `source` has of those files."""
    member = member_of(source)
    if not parts_of(source):
        if _goes_by_file(member) or isinstance(member, _INDEXED_WHOLE):
            (chain := copy.deepcopy(source)).layout = pb.LAYOUT_WHOLE
            if stated_bytes(source, opening) > limits.WHOLE_BYTES:
                chain.layout = pb.LAYOUT_BLOCKS
            yield chain, True
        return
    if isinstance(member, pb.Packed) and member.online:
        # Over any other source, its slices depend on all the files, so the last part builds them.
        if not parts_of(member.source) and documents_of(member, opening) is not None:
            yield source, False
        else:
            yield from ((chain, False) for chain, _ in _with_work(member.source, opening))
        return
    if isinstance(member, pb.Packed) and is_flat(member, opening):
        return
    for part in parts_of(source):
        for chain, is_same in _with_work(part, opening):
            is_code = isinstance(member, pb.Filter) or any(
                op.HasField("map") for op in source.prepare.ops
            )
            # Users' code must not be given samples that the source leaves out.
            if isinstance(member, pb.Filter | pb.Prepare | pb.Packed) and (is_same or not is_code):
                outer = copy.deepcopy(source)
                member_of(outer).source.CopyFrom(chain)
                outer.layout = chain.layout
                if isinstance(member, pb.Packed):
                    outer.packed.by_blocks = packs_by_blocks(member, opening)
                    outer.packed.split |= not is_same
                yield outer, is_same and not isinstance(member, pb.Packed)
            else:
                yield (
                    chain,
                    is_same and isinstance(member, pb.Concat | pb.Mix | pb.Repeat | pb.Stream),
                )


def _goes_by_file(member: object) -> bool:
    return type(member) in LISTERS and (member.text if isinstance(member, pb.TextLines) else True)
