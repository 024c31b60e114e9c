"""Opens a pipeline for a job, wraps the making of its batches, and counts them."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator
from functools import partial

from feedline.batch import Origin
from feedline.errors import DataChangedError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import WorkerReport
from feedline.v1.worker_pb2 import BatchResponse, Timing
from feedline_server.engine.batch import Allocate, Tools
from feedline_server.engine.collated import make_collated
from feedline_server.engine.execute import make_batch
from feedline_server.engine.opening import pin_urls, runs_code
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.kernels.backend import Backend
from feedline_server.sources.base import Reader
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context, on_own_thread
from feedline_server.worker import cache
from feedline_server.worker.cache import Cache, cached
from feedline_server.worker.readers import JobReaders, ReaderCache
from feedline_server.worker.settings import WorkerSettings
from feedline_server.worker.sharing import Sharing
from feedline_server.worker.stream import Make
from feedline_server.worker.tenants import Tenant


class Totals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._report = WorkerReport()

    def count_response(self, response: BatchResponse) -> None:
        report = self._report
        with self._lock:
            report.samples += sum(response.rows)
            report.sent_bytes += response.size
            report.failed_samples += len(response.failures)

    def count_work(self, timing: Timing) -> None:
        report = self._report
        with self._lock:
            report.stage_seconds["storage"] += timing.read
            report.stage_seconds["decode"] += timing.decode
            report.stage_seconds["augment"] += timing.augment

    def add_to(self, report: WorkerReport) -> None:
        with self._lock:
            report.MergeFrom(self._report)


class OpenPipelines:
    def __init__(self, settings: WorkerSettings, backend: Backend, sharing_bytes: int) -> None:
        self._backend = backend
        self._has_cache = settings.cache_bytes > 0
        self._readers = ReaderCache(settings)
        self.attachments = self._readers.attachments
        self.cache = Cache(settings.cache_bytes)
        self.sharing = Sharing(sharing_bytes)
        self.totals = Totals()

    def pin(self, pipeline: pipeline_pb2.Pipeline) -> dict[str, str]:
        """Has its URLs name for good what they name now. Gives those that it has changed."""
        return pin_urls(pipeline, self._readers.storage)

    def as_it_is_now(
        self, pipeline: pipeline_pb2.Pipeline, tenant: Tenant, caller: pb.Caller, context: Context
    ) -> CompiledPipeline:
        reader = self._readers_for(pipeline.source, tenant).as_it_is_now(
            pipeline.source, caller, context
        )
        return self._compile(pipeline, reader, tenant, context)

    def as_it_was(self, opening: pb.Open, tenant: Tenant, context: Context) -> Reader:
        source = opening.pipeline.source
        readers = self._readers_for(source, tenant)
        return readers.as_it_was(source, opening.fingerprint, opening.stamp, context)

    def origins(
        self, request: pb.TraceRequest, tenant: Tenant, context: Context
    ) -> list[list[Origin]]:
        reader = self.as_it_was(request.open, tenant, context)
        compiled = self._compile(request.open.pipeline, reader, tenant, context)
        return compiled.origins(request, context)

    @contextlib.contextmanager
    def maker(
        self, opening: pb.Open, reader: Reader, tenant: Tenant, context: Context
    ) -> Iterator[Make]:
        """Makes a stream's batches, by way of other jobs' and of the cache."""
        pipeline, cache = opening.pipeline, None
        compiled = self._compile(pipeline, reader, tenant, context, opening.as_levels)
        if opening.ops_digest not in ("", compiled.program.ops_digest):
            raise DataChangedError(
                "the tokenizer is not the one that the job began with: its file has changed, or "
                "this worker has another copy. Restore it, or start a new Loader"
            )
        if opening.collated:
            yield partial(
                self._make_counted, partial(self._make_collated, compiled, pipeline), reader
            )
            return
        with contextlib.ExitStack() as stack:
            if self._has_cache:
                cache = stack.enter_context(cached(compiled, pipeline, self.cache))
            make: Make = partial(self._make_afresh, compiled, cache)
            if compiled.is_costly:
                same = pipeline.SerializeToString(deterministic=True), opening.global_batch_size
                work = *same, _identity(reader), compiled.program.ops_digest, compiled.as_levels
                shared = self.sharing.among(work, make, opening.replicas)
                make = stack.enter_context(shared)
            if cache is not None:
                make = cache.around(make, reader.info.ids.distinct_count)
            yield partial(self._make_counted, make, reader)

    def _readers_for(self, source: pipeline_pb2.Source, tenant: Tenant) -> ReaderCache | JobReaders:
        """Files are opened once for all jobs. Users' code runs in its own job's processes."""
        return JobReaders(self._readers, tenant) if runs_code(source) else self._readers

    def _compile(
        self,
        pipeline: pipeline_pb2.Pipeline,
        reader: Reader,
        tenant: Tenant,
        context: Context,
        as_levels: bool = False,
    ) -> CompiledPipeline:
        storage, identity = self._readers.storage.for_source(Activity()), _identity(reader)
        tools = Tools(self._backend, tenant.sandbox, tenant.runner, storage)
        with tenant.opening(context):
            earlier = tenant.compiled.get(identity)
            prepare = partial(
                CompiledPipeline, pipeline, reader, tools, context, earlier, as_levels
            )
            compiled = context.result_of(on_own_thread(prepare))
            tenant.compiled = {identity: compiled.shared}
        return compiled

    def _make_afresh(
        self,
        compiled: CompiledPipeline,
        cache: cache.Caching | None,
        request: pb.BatchRequest,
        allocate: Allocate,
        context: Context,
    ) -> tuple[pb.BatchResponse, Array]:
        response, buffer = make_batch(
            compiled, request, allocate, context, cache and cache.for_request(request)
        )
        self.totals.count_work(response.timing)
        return response, buffer

    def _make_collated(
        self,
        compiled: CompiledPipeline,
        pipeline: pipeline_pb2.Pipeline,
        request: pb.BatchRequest,
        allocate: Allocate,
        context: Context,
    ) -> tuple[pb.BatchResponse, Array]:
        response, buffer = make_collated(compiled, pipeline.source, request, allocate, context)
        self.totals.count_work(response.timing)
        return response, buffer

    def _make_counted(
        self,
        make: Make,
        reader: Reader,
        request: pb.BatchRequest,
        allocate: Allocate,
        context: Context,
    ) -> tuple[pb.BatchResponse, Array]:
        response, buffer = make(request, allocate, context)
        self.totals.count_response(response)
        if traffic := reader.info.placement.traffic:
            counts = sum((each.take() for each in traffic), collections.Counter[str]())
            response.traffic.CopyFrom(pb.Traffic(**counts))
        return response, buffer


def _identity(reader: Reader) -> tuple[str, ...]:
    """Readers with the same one give the same samples."""
    return reader.info.fingerprint, reader.info.stamp, reader.info.instance
