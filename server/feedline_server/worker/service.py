"""The Worker service: admits streams, and shares the threads and the memory among jobs."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

import feedline
from feedline import validation
from feedline.errors import FeedlineError, LimitError, SpecError, UnavailableError, printable
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Refusal, WorkerReport
from feedline.v1.worker_pb2 import Caller
from feedline.wire import limits, local, status
from feedline.wire.arguments import check_name
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.engine.batch import Allocate
from feedline_server.kernels.backend import Backend
from feedline_server.storage import blocks
from feedline_server.system import tuning
from feedline_server.system.context import Context
from feedline_server.worker.handover import Handover
from feedline_server.worker.pipelines import OpenPipelines
from feedline_server.worker.sessions import Sessions
from feedline_server.worker.settings import WorkerSettings
from feedline_server.worker.stream import Made, Stream
from feedline_server.worker.tenants import Budgets, Tenant, Tenants

_Message = TypeVar("_Message", bound=Message)


def parsed(kind: type[_Message], message: bytes) -> _Message:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise SpecError(
            f"the request is no {kind.__name__}, or its ops are nested over {limits.NESTING} deep"
        ) from None


def check_known(request: Message, caller: Caller) -> None:
    if unknown := _first_unknown(request):
        theirs = f"version {caller.version[:40]}" if caller.version else "no version"
        raise SpecError(
            f"this worker, of Feedline {feedline.__version__}, does not know {unknown}, which a "
            f"client that states {theirs} has sent; upgrade the worker"
        )


def _first_unknown(message: Any) -> str | None:
    if isinstance(message, Caller):  # Nothing in it can change a batch.
        return None
    if len(unknowns := UnknownFieldSet(message)):
        return f"field {unknowns[0].field_number} of {message.DESCRIPTOR.name}"
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                if unknown := _first_unknown(each):
                    return unknown
    return None


_log = logging.getLogger(__name__)
_KEPT_SECONDS = 60.0
_MOST, _LONGEST_REASON = 16, 400


class Refusals:
    def __init__(self, log_level: int) -> None:
        self._log_level = log_level
        self._lock = threading.Lock()
        self._by_job: dict[str, tuple[str, float]] = {}

    def add(self, job: str, error: Exception) -> None:
        """It is logged once, however often the job's ranks try again."""
        first, *rest = str(error).strip().splitlines() or [""]
        # A traceback gives its cause on its last line.
        reason = printable(" ".join([first, *rest[-1:]])[:_LONGEST_REASON])
        job = printable(job[:200])
        with self._lock:
            known, _ = self._by_job.pop(job, ("", 0.0))
            self._by_job = dict([*self._by_job.items(), (job, (reason, time.monotonic()))][-_MOST:])
        if reason != known:
            about = {"event": "job_refused", "job": job}
            _log.log(self._log_level, "cannot serve job %r: %s", job, reason, extra=about)

    def recent(self) -> list[Refusal]:
        since = time.monotonic() - _KEPT_SECONDS
        with self._lock:
            self._by_job = {job: each for job, each in self._by_job.items() if each[1] > since}
            return [Refusal(job=job, reason=reason) for job, (reason, _) in self._by_job.items()]


SERVICE_NAME = "feedline.v1.Worker"
# While jobs share steps, this part of the outgoing batches' budget holds those.
_SHARING_PART = 3
_TIDY_SECONDS = 0.5


class WorkerService:
    def __init__(self, settings: WorkerSettings, backend: Backend, sandbox: Sandbox) -> None:
        self._settings = settings
        self._backend = backend
        self._budgets = Budgets.of(settings.buffer_bytes)
        self._pipelines = OpenPipelines(settings, backend, self._budgets.outgoing // _SHARING_PART)
        self._tenants = Tenants(settings, self._budgets, sandbox)
        self._sessions = Sessions()
        # A private server's trainer raises the same error, on the same terminal.
        self._refusals = Refusals(logging.DEBUG if settings.is_private else logging.WARNING)
        self._handover = Handover() if local.SUPPORTED else None
        self._changed = threading.Condition()
        self._streams: frozenset[Stream] = frozenset()
        self._streams_of: collections.Counter[str] = collections.Counter()
        # Why new streams are refused, if they are.
        self.refusal: str | None = None
        threading.Thread(target=self._keep_tidy, name="tidy", daemon=True).start()

    def handler(self) -> grpc.GenericRpcHandler:
        # Not the generated one: requests are checked as they are parsed, and Read gives bytes.
        unary = grpc.unary_unary_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler] = {  # type: ignore[type-arg]
            "Describe": unary(self._describe, None, pb.Description.SerializeToString),
            "Trace": unary(self._trace, None, pb.Origins.SerializeToString),
            "Attach": grpc.stream_unary_rpc_method_handler(
                self._attach, pb.AttachRequest.FromString, pb.Lacking.SerializeToString
            ),
            "Explain": unary(self._explain, pb.Caller.FromString, pb.Explanation.SerializeToString),
            "Leave": unary(self._leave, pb.Caller.FromString, pb.Left.SerializeToString),
            "Read": grpc.stream_stream_rpc_method_handler(self._read),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    def report(self) -> WorkerReport:
        tenants, cache, streams = self._tenants, self._pipelines.cache, self._streams
        report = WorkerReport(
            device=self._backend.device,
            threads=self._settings.threads,
            busy_seconds=tenants.pool.busy_seconds,
            streams=len(streams),
            draining=self.refusal is not None,
            buffer_bytes=sum(stream.buffers.bytes for stream in streams),
            cache_bytes=cache.bytes,
            cache_hits=cache.hits,
            cache_misses=cache.misses,
            shared_samples=self._pipelines.sharing.shared_samples,
            refusals=self._refusals.recent(),
            jobs=len(tenants.all),
            code_processes=sum(each.runner.process_count for each in tenants.all),
            working_bytes=tenants.memory.bytes,
        )
        self._pipelines.totals.add_to(report)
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

    def _describe(self, message: bytes, call: grpc.ServicerContext) -> pb.Description:
        with self._guarded(call), contextlib.ExitStack() as held:
            request = parsed(pb.DescribeRequest, message)
            pipeline, caller = request.pipeline, request.caller
            job = caller.job or f"unknown-{secrets.token_hex(4)}"
            with self._noting_refusal(job), contextlib.ExitStack() as during:
                check_known(request, caller)
                validation.check_pipeline(pipeline)
                pins = self._pipelines.pin(pipeline)
                tenant = held.enter_context(self._tenants.holding(job, pipeline))
                context = during.enter_context(self._context(tenant, caller, call))
                compiled = self._pipelines.as_it_is_now(pipeline, tenant, caller, context)
                description = compiled.describe(request.order, request.epoch, context)
                description.pins.update(pins)
                context.check()
            if caller.session:
                self._sessions.keep(caller.session, compiled.reader, held.pop_all())
            return description

    def _trace(self, message: bytes, call: grpc.ServicerContext) -> pb.Origins:
        with self._guarded(call):
            opening = (request := parsed(pb.TraceRequest, message)).open
            check_name("job", opening.job)
            check_known(request, opening.caller)
            validation.check_pipeline(opening.pipeline)
            with (
                self._tenants.holding(opening.job, opening.pipeline) as tenant,
                self._context(tenant, opening.caller, call) as context,
            ):
                found = self._pipelines.origins(request, tenant, context)
            reply, paths = pb.Origins(counts=map(len, found)), dict[str, int]()
            for path, row, start, stop in itertools.chain.from_iterable(found):
                number = paths.setdefault(path, len(paths))
                reply.origins.add(path=number, row=row, start=start, stop=stop)
            reply.paths.extend(map(os.fsencode, paths))
            return reply

    def _attach(self, parts: Iterator[pb.AttachRequest], call: grpc.ServicerContext) -> pb.Lacking:
        with self._guarded(call):
            return self._pipelines.attachments.receive(parts)

    def _explain(self, caller: pb.Caller, call: grpc.ServicerContext) -> pb.Explanation:
        with self._guarded(call):
            check_name("session", caller.session)
            return pb.Explanation(activities=self._sessions.activities(caller.session))

    def _leave(self, caller: pb.Caller, call: grpc.ServicerContext) -> pb.Left:
        with self._guarded(call):
            self._sessions.let_go(caller.session)
            return pb.Left()

    def _read(self, messages: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        with self._guarded(call), contextlib.ExitStack() as stack:
            first = parsed(pb.ReadRequest, next(messages, b""))
            if not first.HasField("open"):
                raise SpecError("a Read stream must begin with an Open")
            opening = first.open
            check_name("job", opening.job)
            with self._noting_refusal(opening.job):
                check_known(first, opening.caller)
                validation.check_pipeline(opening.pipeline)
                stream, stamp = self._open_stream(opening, call, stack)
            if not call.add_callback(stream.end):
                return
            opened = pb.Opened(stamp=stamp, version=feedline.__version__)
            if opening.shared_memory and self._handover is not None:
                opened.socket = self._handover.address
                opened.ticket = stack.enter_context(self._handover.ticket(stream.attach))
            yield pb.ReadResponse(opened=opened).SerializeToString()
            yield from stream.responses(
                pb.ReadRequest.FromString(each).batch_request for each in messages
            )

    def _open_stream(
        self, opening: pb.Open, call: grpc.ServicerContext, stack: contextlib.ExitStack
    ) -> tuple[Stream, str]:
        job, caller = opening.job, opening.caller
        self._check_room(job)
        tenant = stack.enter_context(self._tenants.holding(job, opening.pipeline))
        with self._context(tenant, caller, call) as context:
            reader = self._pipelines.as_it_was(opening, tenant, context)
            self._sessions.let_go(caller.session)
            make = stack.enter_context(self._pipelines.maker(opening, reader, tenant, context))

        def make_for_caller(
            batch_request: pb.BatchRequest, allocate: Allocate, context: Context
        ) -> Made:
            with self._noting_refusal(job), self._sessions.during(caller.session, tenant, context):
                check_known(batch_request, caller)
                return make(batch_request, allocate, context)

        def batches_to_fill(samples: int) -> int:
            threads = self._settings.threads  # One process makes the whole of a collated request.
            return threads if opening.collated else self._backend.batches_to_fill(threads, samples)

        stream: Stream = Stream(
            job,
            make_for_caller,
            partial(self._tenants.context, tenant, caller),
            batches_to_fill,
            self._settings.threads,
            lambda: self._share(tenant, stream),
        )
        stream.narrows = opening.narrows
        stack.enter_context(self._admitted(stream, tenant))
        return stream, reader.info.stamp

    @contextlib.contextmanager
    def _context(
        self, tenant: Tenant, caller: pb.Caller, call: grpc.ServicerContext
    ) -> Iterator[Context]:
        """For the work of opening, which is cancelled if the caller hangs up."""
        context = self._tenants.context(tenant, caller)
        if not call.add_callback(context.cancel):
            context.cancel()
        with self._sessions.during(caller.session, tenant, context):
            yield context

    def _share(self, tenant: Tenant, stream: Stream) -> int:
        """Equal among jobs and then among a job's streams, but never what others still hold."""
        budget = self._budgets.outgoing - self._pipelines.sharing.reserved_bytes
        jobs = sum(each.streams > 0 for each in self._tenants.all)
        others = sum(each.buffers.bytes for each in self._streams if each is not stream)
        return max(0, min(budget // max(jobs * tenant.streams, 1), budget - others))

    def _check_room(self, job: str) -> None:
        if self.refusal:
            raise UnavailableError(self.refusal)
        if len(self._streams) >= limits.STREAMS_PER_WORKER:
            raise LimitError(f"a worker takes {limits.STREAMS_PER_WORKER} streams; add workers")
        if self._streams_of[job] >= limits.STREAMS_PER_JOB:
            raise LimitError(f"a worker takes {limits.STREAMS_PER_JOB} ranks of a job; add workers")

    @contextlib.contextmanager
    def _admitted(self, stream: Stream, tenant: Tenant) -> Iterator[None]:
        with self._changed:
            self._check_room(stream.job)
            self._streams |= {stream}
            self._streams_of[stream.job] += 1
            tenant.streams += 1
        try:
            yield
        finally:
            stream.close()
            with self._changed:
                self._streams -= {stream}
                self._streams_of -= collections.Counter([stream.job])
                tenant.streams -= 1
                self._changed.notify_all()

    def _keep_tidy(self) -> None:
        seen, due = 0, 0
        while True:
            time.sleep(_TIDY_SECONDS)
            self._sessions.expire()
            self._pipelines.attachments.expire()
            self._trim()
            if seen != self._tenants.departures:
                # Twice, as a job's threads may still have been holding its memory the first time.
                seen, due = self._tenants.departures, 2
            if due:
                due -= 1
                gc.collect()
                if not self._tenants.all:
                    blocks.drop_kept()
                    self._tenants.pool.renew_threads()
                tuning.return_freed_memory(self._settings.threads)

    def _trim(self) -> None:
        """Shares shrink as jobs arrive, and an idle job would not notice."""
        for tenant in self._tenants.all:
            tenant.runner.trim()
        for stream in self._streams:
            stream.buffers.trim()

    @contextlib.contextmanager
    def _noting_refusal(self, job: str) -> Iterator[None]:
        try:
            yield
        except FeedlineError as error:
            if not isinstance(error, UnavailableError):
                self._refusals.add(job, error)
            raise

    @contextlib.contextmanager
    def _guarded(self, call: grpc.ServicerContext) -> Iterator[None]:
        try:
            self._settings.gate.admit("trainer", call)
            yield
        except grpc.RpcError:
            raise
        except Exception as error:
            if not isinstance(error, FeedlineError):
                _log.exception("a call failed")
            call.abort(*status.for_abort(error))
