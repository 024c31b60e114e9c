"""Opens a pipeline for a job, and wraps the making of its batches in the cache and in sharing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial

from feedline.fields import Array
from feedline.v1 import pipeline_pb2
from feedline.v1 import worker_pb2 as pb
from feedline_server.engine.compile import CompiledPipeline
from feedline_server.engine.execute import make_batch
from feedline_server.engine.stages import Allocate, Tools
from feedline_server.kernels.backend import Backend
from feedline_server.sources.base import Reader
from feedline_server.system.context import POLL_SECONDS, Context, on_own_thread
from feedline_server.usercode.dataset import DatasetReader
from feedline_server.worker import caching
from feedline_server.worker.cache import Cache
from feedline_server.worker.library import Library, check_matches, matches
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
        self.cache = Cache(settings.cache_bytes)
        self.sharing = Sharing(sharing_bytes)
        self.totals = Totals()

    def as_it_is_now(
        self, pipeline: pipeline_pb2.Pipeline, tenant: Tenant, caller: pb.Caller, context: Context
    ) -> CompiledPipeline:
        if not pipeline.source.HasField("dataset"):
            reader = self._library.as_it_is_now(pipeline.source, context)
            return self._compile(pipeline, reader, self._backend, tenant, context)
        with _locked(tenant, context):
            # A job's ranks share one run of its factory. A rank that comes again wants a new one.
            is_back = tenant.sessions.get(caller.rank, caller.session) != caller.session
            if tenant.data_set is None or is_back:
                self._open_data_set(pipeline.source, tenant, context)
            tenant.sessions[caller.rank] = caller.session
            assert tenant.data_set is not None
            reader = tenant.data_set
        return self._compile(pipeline, reader, self._backend, tenant, context)

    def as_it_was(self, opening: pb.Open, tenant: Tenant, context: Context) -> Reader:
        source, expected = opening.pipeline.source, (opening.fingerprint, opening.stamp)
        if not source.HasField("dataset"):
            return self._library.as_it_was(source, *expected, context)
        with _locked(tenant, context):
            # Jobs that start together all take the last one's opening, and so can share steps.
            latest = self._library.latest(source) if opening.stamp and not tenant.streams else None
            if isinstance(latest, DatasetReader) and matches(latest, *expected):
                tenant.data_set = latest.run_by(tenant.runner)
                self._library.remember(source, tenant.data_set)
            if tenant.data_set is None or not matches(tenant.data_set, *expected):
                self._open_data_set(source, tenant, context)
            assert tenant.data_set is not None
            check_matches(tenant.data_set, *expected)
            return tenant.data_set

    @contextlib.contextmanager
    def maker(
        self, opening: pb.Open, reader: Reader, tenant: Tenant, context: Context
    ) -> Iterator[Make]:
        """Makes a stream's batches, by way of other jobs' and of the cache."""
        pipeline, backend = opening.pipeline, self._backend
        with contextlib.ExitStack() as stack:
            if self._has_cache:
                cached = caching.cached(backend, self.cache, pipeline, reader.fingerprint)
                backend = stack.enter_context(cached)
            compiled = self._compile(pipeline, reader, backend, tenant, context)
            make: Make = partial(self._make_afresh, compiled)
            if compiled.is_costly:
                same = pipeline.SerializeToString(deterministic=True), opening.global_batch_size
                make = stack.enter_context(self.sharing.among((*same, _identity(reader)), make))
            if compiled.has_images and isinstance(backend, caching.Caching):
                make = backend.around(make, reader.size)
            yield partial(self._make_counted, make)

    def _open_data_set(self, source: pipeline_pb2.Source, tenant: Tenant, context: Context) -> None:
        tenant.data_set, tenant.sessions = DatasetReader(source.dataset, tenant.runner, context), {}
        self._library.remember(source, tenant.data_set)

    def _compile(
        self,
        pipeline: pipeline_pb2.Pipeline,
        reader: Reader,
        backend: Backend,
        tenant: Tenant,
        context: Context,
    ) -> CompiledPipeline:
        tools, identity = Tools(backend, tenant.sandbox, tenant.runner), _identity(reader)
        with _locked(tenant, context):
            prepare = partial(
                CompiledPipeline, pipeline, reader, tools, context, tenant.forms.get(identity)
            )
            compiled = context.result_of(on_own_thread(prepare))
            tenant.forms = {identity: compiled.stages.forms}
        return compiled

    def _make_afresh(
        self, compiled: CompiledPipeline, ask: pb.Ask, allocate: Allocate, context: Context
    ) -> tuple[pb.Answer, Array]:
        answer, buffer = make_batch(compiled, ask, allocate, context)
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
    return reader.fingerprint, reader.stamp, reader.opening


@contextlib.contextmanager
def _locked(tenant: Tenant, context: Context) -> Iterator[None]:
    while not tenant.opening.acquire(timeout=POLL_SECONDS):
        context.check()
    try:
        yield
    finally:
        tenant.opening.release()
