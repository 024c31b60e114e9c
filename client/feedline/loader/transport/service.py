"""The way to a coordinator and its workers, at an address or on the private server."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import grpc

from feedline.errors import (
    DataChangedError,
    FeedlineError,
    SpecError,
    UnavailableError,
    WaitTimeoutError,
)
from feedline.loader.cursor import Order
from feedline.loader.transport.embedded import PrivateServer
from feedline.pipeline import Pipeline
from feedline.spec.code import is_out_of_reach, pickled, refusal_of
from feedline.spec.parts import attachments_in, code_in, target_in
from feedline.v1 import coordinator_pb2, coordinator_pb2_grpc, worker_pb2
from feedline.v1 import worker_pb2 as pb
from feedline.v1.activity_pb2 import Activity
from feedline.v1.coordinator_pb2 import Endpoint
from feedline.v1.pipeline_pb2 import Attachment
from feedline.v1.worker_pb2_grpc import WorkerStub
from feedline.wire import child, status
from feedline.wire.auth import Credentials
from feedline.wire.channel import connect, host_name, resolve
from feedline.wire.progress import Display, described
from feedline.wire.replicas import Replicas

_CHUNK_BYTES = 1 << 20
_Reply = TypeVar("_Reply")


class Attachments:
    def __init__(self, pipeline: Pipeline, is_private: bool) -> None:
        self.message, self._data = pipeline.to_proto(), pipeline._attached
        self._attachments = attachments_in(self.message.source)
        self.pickles: dict[str, bytes] = {}
        for code in code_in(self.message):
            target = target_in(code)
            if code.pickle and not is_private:
                refusal = refusal_of(target, "sent to a shared server")
                raise SpecError(
                    f"{refusal}; then start the workers with --allow-module. Or leave out address= "
                    "and FEEDLINE_ADDRESS, as a private server takes any object"
                )
            if is_private and not code.pickle and is_out_of_reach(target):
                found = getattr(sys.modules["__main__"], target.partition(":")[2])
                args = json.loads(getattr(code, "arguments", "") or "{}")
                data = pickled(code.DESCRIPTOR.name, found, args, target)
                code.pickle, self._data = data.digest or "", self._data | data.attached
            if code.pickle:
                names = code.pickle, code.pickle + child.MAY_FORK
                self.pickles |= {name: self._data[name] for name in names if name in self._data}

    def hand_over(self, channel: grpc.Channel, metadata: Any, timeout: float | None = None) -> None:
        """Sends a worker the lists that it lacks. Closing the channel ends the wait."""
        if not self._attachments:
            return
        attach = WorkerStub(channel).Attach
        named = (pb.AttachRequest(attachment=each) for each in self._attachments)
        if lacking := set(attach(named, timeout=timeout, metadata=metadata).digests):
            wanted = (each for each in self._attachments if each.digest in lacking)
            attach(self._chunks(wanted), timeout=timeout, metadata=metadata)

    def _chunks(self, attachments: Iterable[Attachment]) -> Iterator[pb.AttachRequest]:
        for each in attachments:
            data = self._data[each.digest]
            for start in range(0, len(data), _CHUNK_BYTES):
                yield pb.AttachRequest(attachment=each, data=data[start : start + _CHUNK_BYTES])


_ASK_SECONDS = 0.25


class Wait:
    """With `outlasts_code`, it waits until code that hangs is ended, to skip its sample."""

    def __init__(self, timeout: float, outlasts_code: bool = False) -> None:
        self._timeout = timeout
        self._outlasts_code = outlasts_code
        self.interval = min(_ASK_SECONDS, timeout / 8)
        self._ask_at = time.monotonic() + self.interval
        self.deadline = time.monotonic() + timeout
        # Why work that had shown progress last failed, and whether it has failed so twice.
        self._failure, self._is_stuck, self._has_advanced = "", False, False
        self._display = Display()
        self._calls: list[Any] = []
        self._heard: list[Activity] = []

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self.deadline

    def ask(self, explain: Callable[[], Iterable[Any]]) -> None:
        """Call it often. `explain` begins Explain calls, and it never waits for those."""
        if self._calls and all(call.done() for call in self._calls):
            if replies := [call.result() for call in self._calls if not call.exception()]:
                self.hear([activity for reply in replies for activity in reply.activities])
            self._calls = []
        if not self._calls and time.monotonic() >= self._ask_at:
            self._ask_at, self._calls = time.monotonic() + self.interval, list(explain())

    def failed(self, trouble: str) -> None:
        """Work that begins again and fails alike each time would show progress for ever."""
        if not self._is_stuck and (self._has_advanced or not self._failure):
            self._is_stuck = self._has_advanced and trouble == self._failure
            self._failure, self._has_advanced = trouble, False

    def hear(self, activities: Sequence[Activity]) -> None:
        activities = [each for each in activities if not (self._is_stuck and each.advances)]
        now, known = time.monotonic(), {each.advances for each in self._heard}
        self._heard = list(activities)
        for each in activities:
            if each.advances and each.advances not in known:
                self._has_advanced = True
                self.deadline = max(self.deadline, now + self._timeout)
            elif self._outlasts_code and each.seconds_left > 0:
                self.deadline = max(self.deadline, now + each.seconds_left + self._timeout)
        if advancing := [each for each in activities if each.advances]:
            self._display.show(max(advancing, key=lambda each: each.total > 0))
        else:
            self._display.close()

    def error(self, awaited: str, trouble: str) -> WaitTimeoutError:
        doing = "; ".join(
            f"it has got no further with {described(each)}" if each.advances else described(each)
            for each in self._heard
        )
        cause = self._failure if self._is_stuck else doing or trouble
        return WaitTimeoutError(f"waited {self._timeout:g} s for {awaited}: {cause}")

    def close(self) -> None:
        self._display.close()
        for call in self._calls:
            call.cancel()


_OPENING = "a worker to open the data set"
_RETRY_SECONDS = 0.03
_EXPLAIN_SECONDS, _LEAVE_SECONDS = 2.0, 0.5


class Service:
    def __init__(
        self,
        address: str | None,
        credentials: Credentials,
        caller: worker_pb2.Caller,
        attachments: Attachments,
    ) -> None:
        self.private, self.attachments = None, attachments
        if address is None:
            self.private = PrivateServer.acquire(attachments.pickles)
            address, credentials = self.private.address, Credentials()
        self.address = address
        self.credentials = credentials
        self.caller = caller
        # For each host, the times of the data set's files when this Loader first saw them.
        self.stamps: dict[str, str] = {}
        # Of the files that the ops read, when this Loader first asked.
        self.ops_digest = ""
        # The worker that described the pipeline, and so keeps it open for this Loader.
        self.describer: Endpoint | None = None
        self.replicas = Replicas(address, credentials)

    @property
    def coordinator(self) -> coordinator_pb2_grpc.CoordinatorStub:
        return coordinator_pb2_grpc.CoordinatorStub(self.replicas.channel)

    def keep_running(self) -> None:
        if self.private is not None:
            self.private.keep_running()

    def connect_to(self, worker: Endpoint) -> grpc.Channel:
        address = resolve(worker.address, self.replicas.address)
        return connect(address, self.credentials, worker.tls_name)

    def explain(self, channel: grpc.Channel) -> Any:
        """Begins the call."""
        method, metadata = WorkerStub(channel).Explain, self.credentials.metadata
        return method.future(self.caller, timeout=_EXPLAIN_SECONDS, metadata=metadata)

    def describe(
        self,
        request: worker_pb2.DescribeRequest,
        wait: Wait,
        known: Callable[[], Sequence[Endpoint]] = tuple,
    ) -> worker_pb2.Description:
        def ask(worker: Endpoint) -> worker_pb2.Description:
            reply: worker_pb2.Description = self._call_at(worker, "Describe", request, wait)
            self.stamps.setdefault(worker.host, reply.stamp)
            self.describer = worker
            return reply

        return self._ask_nearest(ask, wait, known)

    def trace(
        self, request: worker_pb2.TraceRequest, wait: Wait, known: Callable[[], Sequence[Endpoint]]
    ) -> worker_pb2.Origins:
        def ask(worker: Endpoint) -> worker_pb2.Origins:
            request.open.stamp = self.stamps.get(worker.host, "")
            reply: worker_pb2.Origins = self._call_at(worker, "Trace", request, wait)
            return reply

        return self._ask_nearest(ask, wait, known)

    def _ask_nearest(
        self, ask: Callable[[Endpoint], _Reply], wait: Wait, known: Callable[[], Sequence[Endpoint]]
    ) -> _Reply:
        """Asks the nearest worker that can serve it, waiting for the service to come up.

        While `known` gives any workers, the coordinator is not needed.
        """
        awaited, trouble = f"the coordinator at {self.address}", "it has not answered"
        while not wait.is_over:
            self.keep_running()
            try:
                found = coordinator_pb2.FindWorkersResponse(workers=known())
                found = found if found.workers else self._find_workers(wait)
            except UnavailableError as error:
                self.replicas.try_next()
                if not wait.is_over:
                    awaited, trouble = f"the coordinator at {self.address}", str(error)
            else:
                if found.workers:
                    try:
                        return self._ask_any(found.workers, ask, wait)
                    except UnavailableError as error:
                        # The last try is cut short, and says less than one that has failed.
                        if not (wait.is_over and awaited == _OPENING):
                            awaited, trouble = _OPENING, str(error)
                            wait.failed(trouble)
                else:
                    awaited = "a worker"
                    trouble = f"the coordinator at {self.address} has none that serves"
                    wait.hear(found.starting)
            time.sleep(_RETRY_SECONDS)
        raise wait.error(awaited, trouble)

    def close(self) -> None:
        if self.describer is not None:
            with self.connect_to(self.describer) as channel, contextlib.suppress(grpc.RpcError):
                metadata = self.credentials.metadata
                WorkerStub(channel).Leave(self.caller, timeout=_LEAVE_SECONDS, metadata=metadata)
        self.replicas.close()
        if self.private is not None:
            self.private.release(self.attachments.pickles)

    def _find_workers(self, wait: Wait) -> coordinator_pb2.FindWorkersResponse:
        try:
            return self.coordinator.FindWorkers(
                coordinator_pb2.FindWorkersRequest(host=host_name()),
                timeout=max(0.0, wait.deadline - time.monotonic()),
                metadata=self.credentials.metadata,
            )
        except grpc.RpcError as error:
            raise status.from_rpc(error) from None

    def _ask_any(
        self, workers: Sequence[Endpoint], ask: Callable[[Endpoint], _Reply], wait: Wait
    ) -> _Reply:
        """A refusal may be one worker's own fault, so it is raised only if they all refuse."""
        errors: list[tuple[str, FeedlineError]] = []
        for worker in workers:
            try:
                return ask(worker)
            except FeedlineError as error:
                errors.append((worker.name, error))
            if wait.is_over:
                break
        if any(isinstance(error, UnavailableError) for _, error in errors):
            raise UnavailableError("; ".join(f"worker {name}: {error}" for name, error in errors))
        raise errors[0][1]

    def _call_at(self, worker: Endpoint, method: str, request: Any, wait: Wait) -> Any:
        with self.connect_to(worker) as channel:
            metadata = self.credentials.metadata
            try:
                self.attachments.hand_over(
                    channel, metadata, max(0.0, wait.deadline - time.monotonic())
                )
            except grpc.RpcError as error:
                raise status.from_rpc(error) from None
            call = getattr(WorkerStub(channel), method).future(request, metadata=metadata)
            while not wait.is_over:
                try:
                    return call.result(_RETRY_SECONDS)
                except grpc.FutureTimeoutError:
                    wait.ask(lambda: [self.explain(channel)])
                except grpc.RpcError as error:
                    raise status.from_rpc(error) from None
        raise UnavailableError("it has not answered")


class GroupCounter:
    """`first` is the request that the Loader began with, and `described` its answer."""

    def __init__(
        self, service: Service, first: pb.DescribeRequest, described: pb.Description
    ) -> None:
        self._service, self._first, self._described = service, first, described
        self.known_workers: Callable[[], Sequence[Endpoint]] = tuple
        self._asked = functools.lru_cache(64)(self._ask)

    def __call__(self, order: Order, epoch: int) -> int:
        """Only a mixture's later epochs, and a change of budget, take a call."""
        is_as_first = not (order.earlier or (self._described.groups_vary and epoch))
        return self._described.groups if is_as_first else self._asked(order, epoch)

    def _ask(self, order: Order, epoch: int) -> int:
        first, service = self._first, self._service
        request = pb.DescribeRequest(
            pipeline=first.pipeline, caller=first.caller, order=pb.Order(**vars(order)), epoch=epoch
        )
        with contextlib.closing(Wait(first.caller.timeout)) as wait:
            found = service.describe(request, wait, self.known_workers)
        if (found.fingerprint, found.lengths_digest) != (
            self._described.fingerprint,
            order.lengths_digest,
        ):
            raise DataChangedError(
                "the data set or the tokenizer has changed since the job began; restore it, or "
                "start a new Loader on the new data"
            )
        return found.groups
