"""Finds a data set's bad samples, in child processes, as one may crash a decoder."""

from __future__ import annotations

import contextlib
import queue
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import FeedlineError
from feedline.pipeline import Pipeline
from feedline.v1 import pipeline_pb2
from feedline.v1.worker_pb2 import BatchResponse, Order, Timing
from feedline_server.codecs import clips, sounds
from feedline_server.codecs.libraries import complaint_about
from feedline_server.engine.batch import BatchDecoders, Footprint
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.sources.base import ReadOptions
from feedline_server.storage.storage import as_data_errors
from feedline_server.system.child_process import Helper, HelperEndedError, parent_connection
from feedline_server.system.context import Context
from feedline_server.system.refusing import collecting, refuse
from feedline_server.tools.local_pipeline import LocalPipeline, make
from feedline_server.types.audio import Audio
from feedline_server.types.base import Encoding, FieldType, of_type, rows_of
from feedline_server.types.image import Image
from feedline_server.types.recordings import recordings_in
from feedline_server.types.video import Video

_IMAGES_AT_ONCE, _OTHERS_AT_ONCE = 32, 1024
_HANG_SECONDS = 120.0
_QUEUED_PER_PROCESS = 64
_VERIFIERS: dict[type[FieldType], Callable[..., Any]] = {Audio: sounds.verify, Video: clips.verify}


class SampleFault(NamedTuple):
    id: int
    sample: str
    cause: str


def open_all(source: pipeline_pb2.Source, attached: Mapping[str, bytes]) -> LocalPipeline:
    """What is packed online has no end, so it is packed ahead, which meets every document."""
    for each in source.stream.sources:
        if each.packed.online:
            each.packed.online, each.packed.by_blocks = False, True
    return LocalPipeline(source, attached)


def scan(
    pipeline: Pipeline,
    compiled: CompiledPipeline,
    processes: int,
) -> Iterator[tuple[int, list[SampleFault]]]:
    """For each run of ids, in order: its length, and what is wrong in it."""
    idle: queue.LifoQueue[Helper] = queue.LifoQueue()
    given = pipeline.to_proto().SerializeToString(), pipeline._attached, sys.path
    for _ in range(processes):
        idle.put(Helper("feedline_server.tools.scan", given))

    def ask(helper: Helper, ids: range) -> list[SampleFault]:
        try:
            reply = helper.ask(ids, _HANG_SECONDS)
        except HelperEndedError as error:
            if not ids:
                raise FeedlineError(f"the scan's process cannot start ({error})") from None
            ask(helper, range(0))
            if len(ids) == 1:
                cause = f"it crashes or hangs the decoder ({error})"
                return [SampleFault(ids[0], _name_of(compiled, ids[0]), cause)]
            return [found for each in ids for found in ask(helper, range(each, each + 1))]
        if isinstance(reply, FeedlineError):
            raise reply
        faults, refusals = reply
        for topic, refusal in refusals.items():
            refuse(refusal, topic)
        return [SampleFault(*each) for each in faults]

    def examine(ids: range) -> tuple[int, list[SampleFault]]:
        with contextlib.ExitStack() as stack:
            stack.callback(idle.put, helper := idle.get())
            return len(ids), ask(helper, ids)

    everything = range(compiled.reader.info.size)
    count = _IMAGES_AT_ONCE if compiled.is_costly else _OTHERS_AT_ONCE
    with ThreadPoolExecutor(processes) as pool:
        for first in everything[:: (span := count * processes * _QUEUED_PER_PROCESS)]:
            part = everything[first : first + span]
            yield from pool.map(examine, [part[n : n + count] for n in range(0, len(part), count)])


def _examine(compiled: CompiledPipeline, ids: range) -> list[tuple[int, str, str]]:
    causes: dict[int, str] = {}
    stored = compiled.program.source_schema
    for name in of_type(stored, Image) if ids else ():
        if stored[name].encoding == Encoding.FILE:
            with as_data_errors():
                records = compiled.reader.info.ids.records_at(np.array(ids), 0)
                samples = compiled.reader.read(records, ReadOptions(only=[name]))
            files = (each.tobytes() for each in rows_of(samples.columns[name]))
            causes |= {
                n: cause for n, data in zip(ids, files, strict=True) if (cause := _damage(data))
            }
    for name in of_type(stored, *_VERIFIERS) if ids else ():
        if stored[name].encoding == Encoding.FILE:
            causes |= _undecodable(compiled, name, ids)
    response = make(compiled, ids, Order())[0] if ids else BatchResponse()
    causes |= {failure.sample_id: failure.reason for failure in response.failures}
    return [(n, _name_of(compiled, n), cause) for n, cause in sorted(causes.items())]


def _undecodable(compiled: CompiledPipeline, name: str, ids: range) -> dict[int, str]:
    """A Loader decodes only a part of a sound or a video, so it may meet a fault late or never."""
    reader, causes = compiled.reader, {}
    verify = _VERIFIERS[type(compiled.program.source_schema[name].type)]
    for sample_id in ids:
        records = reader.info.ids.records_at(np.array([sample_id]), 0)
        with as_data_errors():
            samples = reader.read(records, ReadOptions(only=[name]))
        given = reader, records, Context(), Footprint(), samples.failures, Timing()
        item = recordings_in(samples.columns[name])[0]
        # A span is decoded whole as the sample is made, and its file may have thousands.
        if item.span is None:
            BatchDecoders(compiled.tools.runner, *given).call(verify, name, {0: (item.data,)})
        if samples.failures:
            causes[sample_id] = samples.failures[0]
    return causes


def _name_of(compiled: CompiledPipeline, sample_id: int) -> str:
    return compiled.reader.name(
        int(compiled.reader.info.ids.records_at(np.array([sample_id]), 0)[0])
    )


def _damage(data: bytes) -> str | None:
    """What libjpeg only warns of, so that a Loader would deliver garbled pixels."""
    if not data.startswith(b"\xff\xd8"):
        return None
    complaint = complaint_about(data) or ""
    is_damage = complaint.startswith(("Corrupt JPEG", "Premature end"))
    return f"it decodes, but is damaged ({complaint})" if is_damage else None


def _serve() -> None:
    parent, compiled = parent_connection(), None
    with contextlib.suppress(EOFError, OSError), collecting() as refusals:
        serialized, attached, sys.path[:] = parent.recv()
        pipeline = pipeline_pb2.Pipeline.FromString(serialized)
        while True:
            ids = parent.recv()
            try:
                if compiled is None:
                    opened = open_all(pipeline.source, attached).of_every_record()
                    compiled = opened.compile(pipeline)
                parent.send((_examine(compiled, ids), refusals))
            except FeedlineError as error:
                parent.send(error)


if __name__ == "__main__":
    _serve()
