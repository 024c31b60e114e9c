"""Builds a data set's indexes ahead of training."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from feedline.errors import printable
from feedline.fields import Array
from feedline.spec.parts import declarations_of, parts_of, sources_in
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline.wire.arguments import member_of
from feedline.wire.urls import is_url
from feedline_server.codecs.jpeg.marks import marks_of
from feedline_server.engine.opening import open_reader, pin_urls
from feedline_server.engine.packing import is_flat, packs_by_blocks, stated_bytes
from feedline_server.sources.base import (
    LISTERS,
    FileChoice,
    NoSamplesError,
    OpenContext,
    Reader,
    ReadOptions,
    seekable_field,
)
from feedline_server.sources.formats import folders
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.filesystem import cache_folder
from feedline_server.storage.seeks import IDS_PER_FILE, SeekIndex
from feedline_server.storage.storage import Storage, as_data_errors
from feedline_server.system.activity import Activity, once_on_host, shown
from feedline_server.system.context import Context
from feedline_server.tools.local_pipeline import LocalPipeline, command_storage, local_runner
from feedline_server.types.audio import Audio, rate_field_of
from feedline_server.types.base import of_type

_IMAGES_PER_TASK = 32


class Built(NamedTuple):
    marked: int
    size: int
    # Samples that an earlier run had done.
    kept: int


def save_listing(source: pb.Source) -> None:
    """Before the source is opened, so that it is opened as it is now."""
    folder = source.image_folder
    if not source.HasField("image_folder") or is_url(folder.root):
        return
    with as_data_errors():
        found = folders.scan(folder, Storage(["/"]))
    if len(found["label"]) >= folders.FEWEST_FILES:
        folders.save(folder, found)
    else:
        folders.discard(folder)


def count_tokens(opened: LocalPipeline, pipeline: pb.Pipeline) -> dict[str, int]:
    """Keeps the counts that a budget or bucketing needs of each Tokenize before any Map."""
    ops = list(itertools.takewhile(lambda op: not op.HasField("map"), pipeline.ops))
    if not (names := [op.tokenize.output for op in ops if op.HasField("tokenize")]):
        return {}
    compiled = opened.compile(pb.Pipeline(source=pipeline.source, ops=ops))
    with shown(compiled.shared.activity):
        measured = {name: compiled.measures.lengths_of(name, Context()) for name in names}
    records = opened.reader.info.ids.records_of(None)
    return {name: int(each.before_ops(records).sum()) for name, each in measured.items()}


def measure_sounds(opened: LocalPipeline, source: pb.Source) -> dict[str, float]:
    """Keeps the durations that a budget or bucketing needs. Gives each field's seconds in all."""
    is_declared = any(each.kind == pb.KIND_AUDIO for each in declarations_of(source))
    if opened.reader.info.runs_code or not (
        is_declared or of_type(opened.reader.info.schema, Audio)
    ):
        return {}
    compiled = opened.compile(pb.Pipeline(source=source))
    names = [name for name, field in compiled.schema.items() if rate_field_of(field)]
    with shown(compiled.shared.activity):
        measured = {name: compiled.measures.lengths_of(name, Context()) for name in names}
    records = opened.reader.info.ids.records_of(None)
    return {name: each.before_ops(records).sum() / 1e6 for name, each in measured.items()}


def build_seeks(
    reader: Reader, seeks: SeekIndex, threads: int, advance: Callable[[int], None]
) -> Built:
    """Each file appears whole, so a run that is cut short loses only the one in hand."""

    def mark(ids: Array) -> list[tuple[Array, int]]:
        with as_data_errors():
            images = reader.read(ids, ReadOptions(is_scan=True, only=[name])).columns[name]
        assert isinstance(images, Blobs)
        marks, offsets = marks_of(images.addresses, images.sizes)
        advance(len(ids))
        return list(map(seeks.entry, images, np.split(marks, offsets[1:-1])))

    name, marked, kept = seekable_field(reader) or "", 0, 0
    firsts = range(0, reader.info.size, IDS_PER_FILE)
    cache_folder().mkdir(0o700, parents=True, exist_ok=True)
    seeks.folder.mkdir(parents=True, exist_ok=True)
    with once_on_host(seeks.folder / "lock", Activity()), ThreadPoolExecutor(threads) as pool:
        for number, first in enumerate(firsts):
            ids = np.arange(first, min(first + IDS_PER_FILE, reader.info.size))
            if (part := seeks.has(number)) is None:
                tasks = np.split(ids, range(_IMAGES_PER_TASK, len(ids), _IMAGES_PER_TASK))
                part = seeks.write(
                    number, [e for entries in pool.map(mark, tasks) for e in entries]
                )
            else:
                kept += len(ids)
                advance(len(ids))
            marked += int(np.count_nonzero(np.diff(part["offsets"])))
        seeks.finish(len(firsts))
    return Built(marked, sum(path.stat().st_size for path in seeks.folder.iterdir()), kept)


# The files that are opened together, to be indexed: no more than this many, or this large.
_FILES_AT_ONCE, _BYTES_AT_ONCE = 64, 256 << 20


class PartDone(NamedTuple):
    files: int
    size: int


def index_part(
    pipeline: bytes,
    part: int,
    count: int,
    activity: Activity | None = None,
    threads: int = 1,
) -> PartDone:
    """Builds the pieces of every `count`-th file, from number `part` on.

    It opens a few files at a time, so it needs nothing from the other parts, and reads each file
    once. `pipeline` is a message's bytes.
    """
    message, activity = pb.Pipeline.FromString(pipeline), activity or Activity()
    storage, done = command_storage(activity), PartDone(0, 0)
    storage.must_keep = storage.has_some_files = True
    pin_urls(message, storage)
    with (
        contextlib.closing(local_runner(threads)) as runner,
        as_data_errors(),
        storage.objects.remembering(),
    ):
        choice = FileChoice()
        given = storage, runner, Context(), {}, "", [], _open_no_part
        opening = OpenContext(*given, pb.LAYOUT_BY_SIZE, False, choice)
        for chain in _chains_in(message.source, opening):
            *_, leaf = sources_in(chain)
            choice.only = slice(None)
            found = opening._replace(declared=declarations_of(leaf)).files(member_of(leaf))
            sizes = [each.size for each in storage.versions([each.path for each in found])]
            own = range(part, len(found), count)
            with activity.stage(printable(f"indexing {found[0].path}"), len(own), "files"):
                for numbers in _runs_of(own, sizes):
                    choice.only = slice(numbers.start, numbers.stop, numbers.step)
                    with contextlib.suppress(NoSamplesError):
                        open_reader(chain, storage, runner, choice=choice)
                    activity.advance(len(numbers), "files")
            choice.only = slice(None)
            done = PartDone(done.files + len(own), done.size + sum(sizes[n] for n in own))
    return done


def _open_no_part(source: pb.Source, declared: list[pb.Declaration]) -> Reader:
    raise AssertionError("listing files opens no source")


def _runs_of(numbers: range, sizes: Sequence[int]) -> Iterator[range]:
    while numbers:
        totals = np.cumsum([sizes[number] for number in numbers[:_FILES_AT_ONCE]])
        count = max(1, int(np.searchsorted(totals, _BYTES_AT_ONCE, "right")))
        yield numbers[:count]
        numbers = numbers[count:]


def _chains_in(source: pb.Source, opening: OpenContext) -> list[pb.Source]:
    """For each format in it that has a list of files: that under the work that goes file by file.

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
        if type(member) in LISTERS and not _has_one_index(member):
            (chain := copy.deepcopy(source)).layout = pb.LAYOUT_WHOLE
            if stated_bytes(source, opening) > limits.WHOLE_BYTES:
                chain.layout = pb.LAYOUT_BLOCKS
            yield chain, True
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
                yield chain, is_same and isinstance(member, pb.Concat | pb.Mix | pb.Repeat)


def _has_one_index(member: object) -> bool:
    """The words of TextLines are counted over all its files."""
    return isinstance(member, pb.TextLines) and not member.text
