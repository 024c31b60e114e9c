"""The Worker service: admits streams, and shares the threads and the memory among their jobs."""

from __future__ import annotations

import collections
import contextlib
import logging
import threading
from collections.abc import Iterator
from functools import partial

import grpc

from feedline.errors import FeedlineError, LimitError, SpecError, UnavailableError
from feedline.fields import Array
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import WorkerReport
from feedline.wire import limits, local, spec, status
from feedline.wire.arguments import check_name
from feedline_server.backends.base import Backend
from feedline_server.backends.sandbox import Sandbox
from feedline_server.batching.make import make_batch
from feedline_server.batching.recipe import Recipe
from feedline_server.batching.stages import Allocate, Tools
from feedline_server.readers.base import Reader
from feedline_server.readers.storage import Storage
from feedline_server.usercode.runner import Runner
from feedline_server.worker import caching
from feedline_server.worker.cache import Cache
from feedline_server.worker.handover import Handover
from feedline_server.worker.library import Library
from feedline_server.worker.pool import FairPool
from feedline_server.worker.settings import WorkerSettings
from feedline_server.worker.sharing import Sharing
from feedline_server.worker.stream import Make, Stream
from feedline_server.worker.totals import Totals

_log = logging.getLogger(__name__)
SERVICE_NAME = "feedline.v1.Worker"
# While jobs share steps, this part of the buffers' budget holds those.
_SHARING_PART = 4


class WorkerService:
    def __init__(self, settings: WorkerSettings, backend: Backend, sandbox: Sandbox) -> None:
        self._settings = settings
        self._backend = backend
        self._runner = Runner(settings.code, settings.threads)
        self._library = Library(
            Storage(settings.data_roots, settings.disk_cache_bytes), self._runner
        )
        self._pool = FairPool(settings.threads)
        self._cache = Cache(settings.cache_bytes)
        self._sharing = Sharing(settings.buffer_bytes // _SHARING_PART)
        self._sandbox = sandbox
        self._handover = Handover() if local.SUPPORTED else None
        self._changed = threading.Condition()
        self._streams: set[Stream] = set()
        self._streams_of: collections.Counter[str] = collections.Counter()
        # Why new streams are refused, if they are.
        self.refusal: str | None = None
        self._totals = Totals()

    def handler(self) -> grpc.GenericRpcHandler:
        # Not the generated one: Read gives bytes that are already serialized.
        methods: dict[str, grpc.RpcMethodHandler] = {  # type: ignore[type-arg]
            "Describe": grpc.unary_unary_rpc_method_handler(
                self._describe, pb.DescribeRequest.FromString, pb.Description.SerializeToString
            ),
            "Read": grpc.stream_stream_rpc_method_handler(self._read, pb.ReadRequest.FromString),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    def report(self) -> WorkerReport:
        report = WorkerReport(threads=self._settings.threads, busy_seconds=self._pool.busy_seconds)
        with self._changed:
            report.streams, report.draining = len(self._streams), self.refusal is not None
            report.buffer_bytes = sum(stream.buffers.bytes for stream in self._streams)
        report.cache_bytes, report.shared_samples = self._cache.bytes, self._sharing.shared_samples
        report.cache_hits, report.cache_misses = self._cache.hits, self._cache.misses
        self._totals.add_to(report)
        return report

    def refuse_streams(self, reason: str | None) -> None:
        """With a reason, also winds down the open streams. None admits new ones again."""
        with self._changed:
            self.refusal = reason
            for stream in self._streams if reason else ():
                threading.Thread(target=stream.wind_down, args=(reason,), daemon=True).start()

    def wait_until_idle(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._streams, timeout)

    def _describe(
        self, request: pb.DescribeRequest, context: grpc.ServicerContext
    ) -> pb.Description:
        with self._guarded(context):
            spec.check_pipeline(request.pipeline)
            reader = self._library.as_it_is_now(request.pipeline.source)
            return Recipe(request.pipeline, reader, self._tools("", self._backend)).describe()

    def _read(
        self, requests: Iterator[pb.ReadRequest], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        with self._guarded(context), contextlib.ExitStack() as stack:
            first = next(requests, None)
            if first is None or not first.HasField("open"):
                raise SpecError("a Read stream must begin with an Open")
            job, pipeline = first.open.job, first.open.pipeline
            check_name("job", job)
            spec.check_pipeline(pipeline)
            self._check_room(job)
            reader = self._library.as_it_was(
                pipeline.source, first.open.fingerprint, first.open.stamp
            )
            stream = Stream(
                job,
                stack.enter_context(self._maker(first.open, reader)),
                partial(self._backend.batches_to_fill, self._settings.threads),
                partial(self._share, job),
            )
            stack.enter_context(self._admitted(stream))
            if not context.add_callback(stream.end):
                return
            opened = pb.Opened(stamp=reader.stamp)
            if first.open.shared_memory and self._handover is not None:
                opened.socket = self._handover.address
                opened.ticket = stack.enter_context(self._handover.ticket(stream.attach))
            yield pb.ReadResponse(opened=opened).SerializeToString()
            yield from stream.responses(requests)

    def _tools(self, job: str, backend: Backend) -> Tools:
        return Tools(backend, partial(self._pool.run, job), self._sandbox, self._runner)

    @contextlib.contextmanager
    def _maker(self, opening: pb.Open, reader: Reader) -> Iterator[Make]:
        """Makes a stream's batches, by way of other jobs' and of the cache."""
        pipeline, backend = opening.pipeline, self._backend

        def make_afresh(ask: pb.Ask, allocate: Allocate) -> tuple[pb.Answer, Array]:
            self._pool.begin_batch()
            answer, buffer = make_batch(recipe, ask, allocate)
            self._totals.count_work(answer.timing)
            return answer, buffer

        def make_counted(ask: pb.Ask, allocate: Allocate) -> tuple[pb.Answer, Array]:
            answer, buffer = make(ask, allocate)
            self._totals.count_answer(answer)
            return answer, buffer

        with contextlib.ExitStack() as stack:
            if self._settings.cache_bytes:
                cached = caching.cached(backend, self._cache, pipeline, reader.fingerprint)
                backend = stack.enter_context(cached)
            recipe = Recipe(pipeline, reader, self._tools(opening.job, backend))
            make: Make = make_afresh
            if recipe.is_costly:
                same = pipeline.SerializeToString(deterministic=True), opening.global_batch_size
                data = (reader.fingerprint, reader.stamp) if reader.sees_changes else reader
                make = stack.enter_context(self._sharing.among((*same, data), make))
            if recipe.has_images and isinstance(backend, caching.Caching):
                make = backend.around(make, reader.size)
            yield make_counted

    def _share(self, job: str) -> int:
        """Equal among jobs, and then among a job's streams."""
        budget = self._settings.buffer_bytes - self._sharing.reserved_bytes
        return budget // max(len(self._streams_of) * self._streams_of[job], 1)

    def _check_room(self, job: str) -> None:
        if self.refusal:
            raise UnavailableError(self.refusal)
        if len(self._streams) >= limits.STREAMS_PER_WORKER:
            raise LimitError(f"a worker takes {limits.STREAMS_PER_WORKER} streams; add workers")
        if self._streams_of[job] >= limits.STREAMS_PER_JOB:
            raise LimitError(f"a worker takes {limits.STREAMS_PER_JOB} ranks of a job; add workers")

    @contextlib.contextmanager
    def _admitted(self, stream: Stream) -> Iterator[None]:
        with self._changed:
            self._check_room(stream.job)
            self._streams.add(stream)
            self._streams_of[stream.job] += 1
        try:
            yield
        finally:
            stream.close()
            with self._changed:
                self._streams.remove(stream)
                self._streams_of -= collections.Counter([stream.job])
                self._changed.notify_all()

    @contextlib.contextmanager
    def _guarded(self, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            self._settings.gate.admit("trainer", context)
            yield
        except grpc.RpcError:
            raise
        except Exception as error:
            if not isinstance(error, FeedlineError):
                _log.exception("a call failed")
            context.abort(*status.for_abort(error))
