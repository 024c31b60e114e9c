"""Opens a pipeline for a job, and wraps the making of its batches in the cache and in sharing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

from feedline.errors import DataChangedError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline_server.engine.batch import Allocate, Tools
from feedline_server.engine.execute import make_batch
from feedline_server.engine.opening import runs_code
from feedline_server.engine.pipeline import CompiledPipeline
from feedline_server.kernels.backend import Backend
from feedline_server.sources.base import Reader
from feedline_server.system.activity import Activity
from feedline_server.system.context import Context, on_own_thread
from feedline_server.worker import caching
from feedline_server.worker.cache import Cache
from feedline_server.worker.jobs_readers import JobsReaders
from feedline_server.worker.library import Library
from feedline_server.worker.settings import WorkerSettings
from feedline_server.worker.sharing import Sharing
from feedline_server.worker.stream import Make
from feedline_server.worker.tenants import Tenant
from feedline_server.worker.totals import Totals


class OpenPipelines:
    def __init__(self, settings: WorkerSettings, backend: Backend, sharing_bytes: int) -> None:
        self._backend = backend
        self._has_cache = settings.cache_bytes > 0
        self._library = Library(settings)
        self.attachments = self._library.attachments
        self.cache = Cache(settings.cache_bytes)
        self.sharing = Sharing(sharing_bytes)
        self.totals = Totals()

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
        with contextlib.ExitStack() as stack:
            if self._has_cache:
                cache = stack.enter_context(caching.cached(compiled, pipeline, self.cache))
            make: Make = partial(self._make_afresh, compiled, cache)
            if compiled.is_costly:
                same = pipeline.SerializeToString(deterministic=True), opening.global_batch_size
                work = *same, _identity(reader), compiled.program.ops_digest, compiled.as_levels
                shared = self.sharing.among(work, make, opening.replicas)
                make = stack.enter_context(shared)
            if cache is not None:
                make = cache.around(make, reader.info.ids.distinct_count)
            yield partial(self._make_counted, make)

    def _readers_for(self, source: pipeline_pb2.Source, tenant: Tenant) -> Library | JobsReaders:
        """Files are opened once for all jobs. Users' code runs in its own job's processes."""
        return JobsReaders(self._library, tenant) if runs_code(source) else self._library

    def _compile(
        self,
        pipeline: pipeline_pb2.Pipeline,
        reader: Reader,
        tenant: Tenant,
        context: Context,
        as_levels: bool = False,
    ) -> CompiledPipeline:
        storage, identity = self._library.storage.for_source(Activity()), _identity(reader)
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
        cache: caching.Caching | None,
        ask: pb.Ask,
        allocate: Allocate,
        context: Context,
    ) -> tuple[pb.Answer, Array]:
        answer, buffer = make_batch(compiled, ask, allocate, context, cache and cache.for_ask(ask))
        self.totals.count_work(answer.timing)
        return answer, buffer

    def _make_counted(
        self, make: Make, ask: pb.Ask, allocate: Allocate, context: Context
    ) -> tuple[pb.Answer, Array]:
        answer, buffer = make(ask, allocate, context)
        self.totals.count_answer(answer)
        return answer, buffer


def _identity(reader: Reader) -> tuple[str, ...]:
    """Readers with the same one give the same samples."""
    return reader.info.fingerprint, reader.info.stamp, reader.info.instance
