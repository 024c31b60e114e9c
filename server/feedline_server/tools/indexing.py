"""Builds a data set's indexes ahead of training."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from feedline.fields import Array
from feedline.spec.parts import declarations_of
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.buckets import has_buckets
from feedline.wire.urls import is_url
from feedline_server.codecs.jpeg.marks import marks_of
from feedline_server.sources.base import (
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
from feedline_server.tools.local_pipeline import LocalPipeline
from feedline_server.types.audio import Audio, rate_field_of
from feedline_server.types.base import List, of_type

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
    """Keeps the counts that a budget or bucketing needs of each Chat or Tokenize before any Map."""
    ops = list(itertools.takewhile(lambda op: not op.HasField("map"), pipeline.ops))
    names = [op.tokenize.output for op in ops if op.HasField("tokenize")]
    if not (names := names + ["tokens" for op in ops if op.HasField("chat")]):
        return {}
    compiled = opened.compile(pb.Pipeline(source=pipeline.source, ops=ops))
    names = [name for name in names if name not in of_type(compiled.schema, List)]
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


def measure_images(opened: LocalPipeline, pipeline: pb.Pipeline) -> None:
    """Keeps the sizes that `bucket_by` needs for ResizeToBucket."""
    if has_buckets(pipeline.ops) and not opened.reader.info.runs_code:
        compiled = opened.compile(pipeline)
        with shown(compiled.shared.activity):
            compiled.measures.image_sizes(Context())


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
