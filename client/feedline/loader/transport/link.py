"""One read stream to one worker, over either transport."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

from feedline.errors import FeedlineError, SpecError, UnavailableError
from feedline.fields import Array
from feedline.loader.transport.memory import PrivateBuffers, Segments
from feedline.loader.transport.service import Service
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint
from feedline.wire import frames, limits, local, status

_REDEEM_SECONDS = 5.0
_JOIN_SECONDS = 2.0
_DYING_SECONDS = 2.0


class Event(NamedTuple):
    """News from a link."""

    link: Link
    what: pb.Opened | pb.BatchResponse | FeedlineError
    buffer: Array | None
    # When it arrived. None if it may have lain unread.
    time: float | None


class Link:
    """Gives an Opened, then each response with its bytes, and at last the error that ended it.

    Its thread posts them, except that after Opened a local socket is read through `read_local`.
    """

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
        self._buffers = PrivateBuffers()
        self._needs_shared_memory = needs_shared_memory
        self._post = post
        self._pipe: local.Pipe | None = None
        self._closed = False
        # Bounded by the worker's credit.
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._requests.put(pb.ReadRequest(open=opening).SerializeToString())
        self._channel = service.connect_to(worker)
        self._service = service
        self._can_cancel = False
        # Why the worker's shared memory is out of reach, if it was asked for.
        self.memory_trouble = ""
        self._metadata = service.credentials.metadata
        self._call: Any = None
        self._thread = threading.Thread(target=self._run, name="feedline-link", daemon=True)
        _LINKS.add(self)

    def start(self) -> None:
        """Opens the stream. Keep the link first, so that it is closed even after a Ctrl-C here."""
        self._thread.start()

    @property
    def transport(self) -> str:
        return "grpc" if self._pipe is None else "shm"

    def send(self, request: pb.BatchRequest) -> None:
        """Only after Opened. If the link is broken, its next event says so."""
        if self._pipe is None:
            self._requests.put(pb.ReadRequest(batch_request=request).SerializeToString())
            return
        released, retired = self.segments.take_returns()
        request.released_segments.extend(released)
        request.retired_segments.extend(retired)
        with contextlib.suppress(OSError):
            self._pipe.send(request.SerializeToString())

    def cancel(self, ask_ids: list[int]) -> None:
        if ask_ids and self._can_cancel:
            self.send(pb.BatchRequest(cancelled=ask_ids))

    def explain(self) -> Any:
        """Begins a call that tells what the worker is doing for this Loader."""
        return self._service.explain(self._channel)

    def fileno(self) -> int:
        """Of the local socket, or -1."""
        return -1 if self._pipe is None else self._pipe.fileno()

    def read_local(self) -> Event:
        """The local socket's next response, or the error that ended it."""
        assert self._pipe is not None
        try:
            message, descriptor = self._pipe.receive(limits.BATCH_BYTES)
            response = pb.BatchResponse.FromString(message)
            if response.dropped_segments:
                self.segments.drop(response.dropped_segments)
            if descriptor is not None:
                self.segments.add(response.segment, descriptor)
            if response.segment:
                buffer = self.segments.lease(response.segment, response.size)
            else:
                buffer = self._buffers.take(response.size)
                self._pipe.receive_into(buffer.data)
        except OSError as error:
            return self._ended(error)
        return Event(self, response, buffer, None)

    def close(self) -> None:
        """May be called again if it was interrupted."""
        self._closed = True
        self._hang_up()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(_JOIN_SECONDS)
        self._channel.close()
        self._release()

    def _hang_up(self) -> None:
        self._requests.put(None)
        if self._call is not None:
            self._call.cancel()
        if self._pipe is not None:
            self._pipe.shut_down()

    def _release(self) -> None:
        if self._pipe is not None:
            self._pipe.close()
        self.segments.clear()
        self._buffers.clear()

    def _run(self) -> None:
        ended: Exception = UnavailableError("it closed the stream")
        try:
            # Here, where Ctrl-C cannot land: a channel with a half-begun call hangs as it closes.
            self._service.attachments.hand_over(self._channel, self._metadata)
            read: Any = self._channel.stream_stream(frames.READ_METHOD)
            self._call = read(iter(self._requests.get, None), metadata=self._metadata)
            if self._closed:
                self._hang_up()
            opened = pb.ReadResponse.FromString(next(self._call, b"")).opened
            if opened.stamp:
                self._can_cancel = bool(opened.version)
                self._attach(opened)
                self._post(Event(self, opened, None, time.monotonic()))
                if self._pipe is not None:
                    return
                for message in self._call:
                    self._post(self._read_remote(message))
        except Exception as error:
            ended = error
        self._hang_up()
        if not self._closed:
            self._post(self._ended(ended))

    def _ended(self, cause: Exception) -> Event:
        if isinstance(cause, grpc.RpcError):
            error = status.from_rpc(cause)
        elif isinstance(cause, FeedlineError):
            error = cause.with_traceback(None)
        elif isinstance(cause, OSError):
            error = UnavailableError(str(cause))
        else:
            error = FeedlineError(f"cannot read from worker {self.worker.name}: {cause!r}")
        return Event(self, error, None, time.monotonic())

    def _attach(self, opened: pb.Opened) -> None:
        try:
            if not opened.ticket:
                raise FileNotFoundError("it offers none")
            pipe = self._pipe = local.Pipe.redeem(opened.socket, opened.ticket, _REDEEM_SECONDS)
        except OSError as error:
            if not self._needs_shared_memory:
                is_dying = isinstance(error, TimeoutError | ConnectionError)
                self.memory_trouble = "" if is_dying else str(error)
                return
            if not isinstance(error, TimeoutError | ConnectionResetError) and self._stays_open():
                raise SpecError(
                    f'transport="shm" cannot reach the memory of worker {self.worker.name} on '
                    f'{self.worker.host} ({error}); use transport="auto"'
                ) from None
            raise
        # The gRPC stream's keepalive is what notices a frozen worker.
        if not self._call.add_callback(pipe.shut_down):
            pipe.shut_down()

    def _stays_open(self) -> bool:
        """A killed worker's Unix socket may be gone before gRPC has seen its stream end."""
        ended = threading.Event()
        return self._call.add_callback(ended.set) and not ended.wait(_DYING_SECONDS)

    def _read_remote(self, message: bytes) -> Event:
        response = pb.ReadResponse.FromString(message).response
        buffer = self._buffers.take(response.size)
        frames.read_into(response, buffer, self._call)
        return Event(self, response, buffer, time.monotonic())


_LINKS: weakref.WeakSet[Link] = weakref.WeakSet()


def _before_fork() -> None:
    for link in list(_LINKS):
        link.segments.before_fork()


def _after_fork_in_child() -> None:
    for link in list(_LINKS):
        link._release()
    _LINKS.clear()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
