"""A pipeline opened in this process, with the user's own rights and no service."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.errors import SpecError
from feedline.loader.steering import first_plan
from feedline.spec.parts import with_layout
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import JobSpec
from feedline.wire.layout import unpack
from feedline.wire.urls import EVERYWHERE
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.engine.batch import Tools
from feedline_server.engine.execute import make_batch
from feedline_server.engine.opening import open_reader
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.kernels.backend import Backend
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.ordering.records import every_record
from feedline_server.sources.compose.subsets import Wrapper
from feedline_server.storage.storage import Storage
from feedline_server.system.activity import Activity, shown
from feedline_server.system.context import Context
from feedline_server.system.sizes import size
from feedline_server.usercode.policy import Policy
from feedline_server.usercode.runner import Runner


def local_runner(threads: int, path: Sequence[str] = ()) -> Runner:
    folders = tuple(map(os.path.abspath, [*sys.path, *path]))
    return Runner(Policy(None, folders, argv=("feedline",)), threads)


def command_storage(activity: Activity) -> Storage:
    """With a private server's disk cache."""
    try:
        cache_bytes = size(os.environ.get("FEEDLINE_DISK_CACHE_BYTES", "4GiB"))
    except ValueError as error:
        raise SpecError(f"FEEDLINE_DISK_CACHE_BYTES: {error}") from None
    return Storage(EVERYWHERE, cache_bytes).for_source(activity)


class LocalPipeline:
    """Each batch is made on the thread that asks for it, and `threads` may ask at once."""

    def __init__(
        self,
        source: pipeline_pb2.Source,
        attached: Mapping[str, bytes],
        threads: int = 1,
        must_keep: bool = False,
        layout: pipeline_pb2.Layout.ValueType = pipeline_pb2.LAYOUT_BY_SIZE,
    ) -> None:
        self.threads = threads
        self._runner = local_runner(threads)
        (activity := Activity("opening the data set")).watch_this_thread()
        self._storage = storage = command_storage(activity)
        storage.must_keep = must_keep
        with_layout(source := copy.deepcopy(source), layout)
        with shown(activity):
            ids = {digest: np.frombuffer(data, "<i8") for digest, data in attached.items()}
            self.reader = open_reader(source, storage, self._runner, attached=ids)

    def of_every_record(self) -> LocalPipeline:
        """From now on it has each sample once that any epoch of a mixture may have."""
        if (ids := self.reader.info.ids).varies:
            self.reader = Wrapper(self.reader, ids=every_record(ids))
        return self

    def compile(
        self, pipeline: pipeline_pb2.Pipeline, backend: Backend | None = None
    ) -> CompiledPipeline:
        return CompiledPipeline(pipeline, self.reader, self.tools(backend), Context())

    def tools(self, backend: Backend | None = None) -> Tools:
        return Tools(backend or CpuBackend(), Sandbox(), self._runner, self._storage)


def order_of(
    compiled: CompiledPipeline, pipeline: pipeline_pb2.Pipeline, seed: int, shuffle: bool
) -> pb.Order:
    """As a new Loader has it."""
    order = pb.Order(seed=seed, shuffle=shuffle)
    if pipeline.source.HasField("stream"):
        spec = JobSpec(pipeline=pipeline, shuffle=shuffle)
        order.stream = first_plan(spec, compiled.describe()).text
    return order


def make(
    compiled: CompiledPipeline, positions: range, order: pb.Order, epoch: int = 0
) -> tuple[pb.BatchResponse, dict[str, Any]]:
    bounds = [positions.start, positions.stop]
    request = pb.BatchRequest(order=order, epoch=epoch, bounds=bounds, num_shards=1, shards=[0])
    response, buffer = make_batch(
        compiled, request, lambda size: np.empty(size, np.uint8), Context()
    )
    return response, unpack(buffer, response.columns)
