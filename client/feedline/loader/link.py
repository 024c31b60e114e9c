"""One read stream to one worker, over either transport."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import grpc

from feedline.errors import FeedlineError, SpecError, UnavailableError
from feedline.fields import Array
from feedline.loader.memory import Buffers, Segments
from feedline.loader.service import Service
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint
from feedline.wire import frames, limits, local, status

_REDEEM_SECONDS = 5.0
_JOIN_SECONDS = 2.0


class Event(NamedTuple):
    """What a link's thread tells the trainer's."""

    link: Link
    what: pb.Opened | pb.Answer | FeedlineError
    buffer: Array | None
    time: float


class Link:
    """Posts an Opened, then each Answer with its bytes, and at last the error that ended it."""

    def __init__(
        self,
        service: Service,
        worker: Endpoint,
        opening: pb.Open,
        needs_shared_memory: bool,
        post: Callable[[Event], None],
    ) -> None:
        self.worker = worker
        self.segments = Segments()
        self._buffers = Buffers()
        self._needs_shared_memory = needs_shared_memory
        self._post = post
        self._pipe: local.Pipe | None = None
        self._closed = False
        # Bounded by the worker's credit.
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._requests.put(pb.ReadRequest(open=opening).SerializeToString())
        self._channel = service.connect_to(worker)
        read: Any = self._channel.stream_stream(frames.READ_METHOD)
        self._call = read(iter(self._requests.get, None), metadata=service.credentials.metadata)
        self._thread = threading.Thread(target=self._run, name="feedline-link", daemon=True)
        _LINKS.add(self)
        self._thread.start()

    @property
    def transport(self) -> str:
        return "grpc" if self._pipe is None else "shm"

    def send(self, ask: pb.Ask) -> None:
        """Only after Opened. If the link is broken, its thread reports that."""
        if self._pipe is None:
            self._requests.put(pb.ReadRequest(ask=ask).SerializeToString())
            return
        released, retired = self.segments.take_returns()
        ask.released_segments.extend(released)
        ask.retired_segments.extend(retired)
        with contextlib.suppress(OSError):
            self._pipe.send(ask.SerializeToString())

    def close(self) -> None:
        self._closed = True
        self._hang_up()
        if threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)
        self._channel.close()
        self._release()

    def _hang_up(self) -> None:
        self._requests.put(None)
        self._call.cancel()
        if self._pipe is not None:
            self._pipe.shut_down()

    def _release(self) -> None:
        if self._pipe is not None:
            self._pipe.close()
        self.segments.clear()
        self._buffers.clear()

    def _run(self) -> None:
        ended: FeedlineError = UnavailableError("it closed the stream")
        try:
            opened = pb.ReadResponse.FromString(next(self._call, b"")).opened
            if opened.stamp:
                self._attach(opened)
                self._post(Event(self, opened, None, time.monotonic()))
                answers = self._local_answers(self._pipe) if self._pipe else self._remote_answers()
                for answer, buffer in answers:
                    self._post(Event(self, answer, buffer, time.monotonic()))
                    del buffer  # Or this thread would keep the last batch's memory in use.
        except grpc.RpcError as error:
            ended = status.from_rpc(error)
        except OSError as error:
            ended = UnavailableError(str(error))
        except FeedlineError as error:
            ended = error
        except Exception as error:
            ended = FeedlineError(f"cannot read from worker {self.worker.name}: {error!r}")
        self._hang_up()
        if not self._closed:
            self._post(Event(self, ended.with_traceback(None), None, time.monotonic()))

    def _attach(self, opened: pb.Opened) -> None:
        try:
            if not opened.ticket:
                raise FileNotFoundError("it offers none")
            pipe = self._pipe = local.Pipe.redeem(opened.socket, opened.ticket, _REDEEM_SECONDS)
        except OSError as error:
            if not self._needs_shared_memory:
                return
            if self._call.is_active() and not isinstance(
                error, TimeoutError | ConnectionResetError
            ):
                raise SpecError(
                    f'transport="shm" cannot reach the memory of worker {self.worker.name} on '
                    f'{self.worker.host} ({error}); use transport="auto"'
                ) from None
            raise
        # The gRPC stream's keepalive is what notices a frozen worker.
        if not self._call.add_callback(pipe.shut_down):
            pipe.shut_down()

    def _remote_answers(self) -> Iterator[tuple[pb.Answer, Array]]:
        for message in self._call:
            answer = pb.ReadResponse.FromString(message).answer
            yield answer, self._receive(answer, lambda into: frames.read_into(into, self._call))

    def _local_answers(self, pipe: local.Pipe) -> Iterator[tuple[pb.Answer, Array]]:
        while True:
            message, descriptor = pipe.receive(limits.BATCH_BYTES)
            answer = pb.Answer.FromString(bytes(message))
            self.segments.drop(answer.dropped_segments)
            if descriptor is not None:
                self.segments.add(answer.segment, descriptor)
            if answer.segment:
                yield answer, self.segments.lease(answer.segment, answer.size)
            else:
                yield answer, self._receive(answer, lambda into: pipe.receive_into(into.data))

    def _receive(self, answer: pb.Answer, fill: Callable[[Array], None]) -> Array:
        buffer = self._buffers.take(answer.size)
        fill(buffer)
        return buffer


_LINKS: weakref.WeakSet[Link] = weakref.WeakSet()


def _before_fork() -> None:
    for link in list(_LINKS):
        link.segments.before_fork()


def _after_fork_in_child() -> None:
    for link in list(_LINKS):
        link._release()
    _LINKS.clear()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
