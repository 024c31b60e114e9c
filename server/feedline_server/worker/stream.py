"""One Read stream: takes requests, makes their batches side by side, and sends each."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import mmap
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from feedline.errors import FeedlineError, UnavailableError
from feedline.fields import Array
from feedline.v1 import worker_pb2 as pb
from feedline.wire import frames, limits, local, status
from feedline_server.engine.batch import Allocate
from feedline_server.kernels.backend import Transient
from feedline_server.system.context import Context
from feedline_server.system.tuning import thread_time

_log = logging.getLogger(__name__)
_IDLE_SECONDS = 10.0


@dataclass(eq=False)
class Buffer:
    memory: Array
    # 0 for private memory.
    segment: int = 0
    # Until it has been sent to the client.
    descriptor: int | None = None
    freed_at: float = 0.0


class SharedBuffers:
    """Never waits: a step that the trainer needs must not queue behind later ones.

    Past the stream's share, a batch gets private memory and travels as bytes. The stream's credit
    bounds how many such there are. They are used again, in place of shared ones, as fresh pages
    and a GPU's pinning cost several times the sending. No buffer ever serves a second stream.
    """

    def __init__(self, share: Callable[[], int]) -> None:
        self._share = share
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._free: list[Buffer] = []
        self._lent: dict[int, Buffer] = {}
        self._dropped: list[int] = []
        self._is_closed = False
        self.bytes = self._private_bytes = 0

    def take(self, size: int, shared: bool) -> Buffer:
        # Ragged batches vary in size. Rounding up lets a buffer serve the next ones too.
        unit = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
        rounded, share = max(unit, size + -size % unit), self._share()
        with self._lock:
            has_room = shared and self.bytes + rounded <= share
            fits = [e for e in self._free if size <= len(e.memory) and (e.segment or not has_room)]
            if best := min(
                fits, key=lambda each: (not each.segment, len(each.memory)), default=None
            ):
                self._free.remove(best)
                return best
            if self._free:
                self._discard(self._free.pop(0))
            shared = shared and self.bytes + rounded <= share
            self.bytes += rounded
        if shared:
            try:
                descriptor, mapping = local.create_segment(rounded)
                return Buffer(np.frombuffer(mapping, np.uint8), next(self._numbers), descriptor)
            except OSError as error:
                _log.warning("no shared memory for a batch, which goes as bytes: %s", error)
        with self._lock:
            self._private_bytes += rounded
        # Whole pages of its own, so that a GPU backend can pin it.
        mapping = (Transient if rounded > share else mmap.mmap)(-1, rounded, mmap.MAP_PRIVATE)
        if rounded > share:
            # Masks leave most pages unwritten, and those take no memory unless they are huge.
            with contextlib.suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_NOHUGEPAGE)
        return Buffer(np.frombuffer(mapping, np.uint8))

    def lend(self, buffer: Buffer) -> int | None:
        """Marks a segment as the client's. Once, returns a descriptor to send and close."""
        with self._lock:
            self._lent[buffer.segment] = buffer
            descriptor, buffer.descriptor = buffer.descriptor, None
            return descriptor

    def put_back(self, buffer: Buffer) -> None:
        buffer.freed_at = time.monotonic()
        with self._lock:
            if self._is_closed or self._is_surplus(buffer):
                self._discard(buffer)
            else:
                self._free.append(buffer)

    def take_back(self, released: Iterable[int], retired: Iterable[int]) -> None:
        for segment in retired:
            with self._lock:
                if buffer := self._lent.pop(segment, None):
                    self._discard(buffer)
        for segment in released:
            if buffer := self._lent.pop(segment, None):
                self.put_back(buffer)

    def take_dropped(self) -> list[int]:
        with self._lock:
            dropped, self._dropped = self._dropped, []
            return dropped

    def trim(self) -> None:
        with self._lock:
            for buffer in sorted(self._free, key=lambda each: not each.segment):
                if self._is_surplus(buffer):
                    self._free.remove(buffer)
                    self._discard(buffer)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._free:
                self._discard(self._free.pop())
            self._lent.clear()

    def _is_surplus(self, buffer: Buffer) -> bool:
        """Over the share, segments go first, since the trainer can keep those from the worker."""
        if self.bytes <= (share := self._share()):
            return False
        is_idle = time.monotonic() - buffer.freed_at > _IDLE_SECONDS
        return bool(buffer.segment) or self._private_bytes > share or is_idle

    def _discard(self, buffer: Buffer) -> None:
        self.bytes -= len(buffer.memory)
        self._private_bytes -= 0 if buffer.segment else len(buffer.memory)
        if buffer.descriptor is not None:
            os.close(buffer.descriptor)
        elif buffer.segment:
            self._dropped.append(buffer.segment)


_LARGE_BYTES = 16 << 20
# At once, by a stream: in work, waiting, with the trainer, and on their way back.
_BUFFERS_IN_USE = 8
_WIND_DOWN_SECONDS = 3.0
_SLOW_READ_SECONDS, _MOST_READ_AHEAD = 0.015, 4

Made = tuple[pb.BatchResponse, Array]
Make = Callable[[pb.BatchRequest, Allocate, Context], Made]


class Stream:
    def __init__(
        self,
        job: str,
        make: Make,
        new_context: Callable[[], Context],
        batches_to_fill: Callable[[int], int],
        threads: int,
        share: Callable[[], int],
    ) -> None:
        self.job = job
        # Whether the client can widen arrays again.
        self.narrows = False
        self.buffers = SharedBuffers(share)
        self._make = make
        self._new_context = new_context
        self._batches_to_fill = batches_to_fill
        self._threads = threads
        self._share = share
        self._makers = ThreadPoolExecutor(limits.CREDIT, "batch")
        self._changed = threading.Condition()
        self._credit = 1
        self._in_work = 0
        # Requests beyond the credit wait here, so that a cancellation behind them is still heard.
        self._queued: collections.deque[tuple[pb.BatchRequest, Context, float]] = (
            collections.deque()
        )
        # Each unanswered request's id, by its context.
        self._unanswered: dict[Context, int] = {}
        self._has_warned = False
        self._accepting = True
        self._pipe: local.Pipe | None = None
        # Bounded by the credit. None ends the stream.
        self._outbox: queue.SimpleQueue[tuple[pb.BatchResponse, Buffer | None] | None] = (
            queue.SimpleQueue()
        )

    def responses(self, asks: Iterable[pb.BatchRequest]) -> Iterator[bytes]:
        """Serves the stream, on the RPC's own thread, until it ends."""
        self._listen(asks)
        while (item := self._outbox.get()) is not None:
            response, buffer = item
            try:
                yield from frames.write(
                    response, buffer.memory[: response.size] if buffer else None
                )
            finally:
                self._finish(buffer)

    def attach(self, pipe: local.Pipe) -> None:
        """From now on, requests and responses go through the local socket."""
        with self._changed:
            if not self._accepting:
                pipe.close()
                return
            self._pipe = pipe
        self._listen(self._local_asks(pipe))

    def wind_down(self, reason: str) -> None:
        """Answers what is in work, and then tells the client to go elsewhere."""
        with self._changed:
            if not self._accepting:
                return
            self._accepting = False
            finished = self._changed.wait_for(lambda: not self._in_work, _WIND_DOWN_SECONDS)
            self._in_work += finished
        if finished:
            self._send(pb.BatchResponse(error=status.to_message(UnavailableError(reason))), None)
        self.end()  # An idle trainer would not hang up, and can still read what was sent.

    def end(self) -> None:
        with self._changed:
            self._accepting = False
            self._changed.notify_all()
            for context in self._unanswered:
                context.cancel()
        if self._pipe is not None:
            self._pipe.shut_down()
        self._outbox.put(None)

    def close(self) -> None:
        """It does not wait for the work in hand, which may be stuck in a read."""
        self.end()
        self._makers.shutdown(wait=False)
        while not self._outbox.empty():
            if item := self._outbox.get():
                self._finish(item[1])
        self.buffers.close()

    def _local_asks(self, pipe: local.Pipe) -> Iterator[pb.BatchRequest]:
        try:
            pipe.accept_ticket()
            while True:
                message, descriptor = pipe.receive(limits.SPEC_BYTES)
                if descriptor is not None:
                    os.close(descriptor)
                yield pb.BatchRequest.FromString(message)
        finally:
            pipe.shut_down()
            pipe.close()

    def _listen(self, asks: Iterable[pb.BatchRequest]) -> None:
        def listen() -> None:
            # However the asks end, the client has gone or broken the protocol.
            with contextlib.suppress(Exception):
                for request in asks:
                    self._accept(request)
                with self._changed:
                    self._changed.wait_for(lambda: not self._in_work or not self._accepting)
            self.end()

        threading.Thread(target=listen, name="asks", daemon=True).start()

    def _accept(self, request: pb.BatchRequest) -> None:
        arrived = time.perf_counter()
        self.buffers.take_back(request.released_segments, request.retired_segments)
        with self._changed:
            for context, request_id in self._unanswered.items():
                if request_id in request.cancelled:
                    context.cancel()
            if request.cancelled and not request.bounds:
                return
            self._changed.wait_for(lambda: len(self._queued) < limits.CREDIT or not self._accepting)
            if self._accepting:
                self._unanswered[context := self._new_context()] = request.id
                self._queued.append((request, context, arrived))
                self._start_queued()

    def _start_queued(self) -> None:
        while self._accepting and self._queued and self._in_work < self._credit:
            self._in_work += 1
            self._makers.submit(self._answer, *self._queued.popleft())

    def _answer(self, request: pb.BatchRequest, context: Context, arrived: float) -> None:
        taken: list[Buffer] = []

        def allocate(size: int) -> Array:
            if taken:
                self.buffers.put_back(taken.pop())
            taken.append(self.buffers.take(size, shared=self._pipe is not None))
            return taken[0].memory[:size]

        cpu_began = thread_time()
        try:
            context.wait_for_turn()
            context.check()
            response, buffer = self._make(request, allocate, context)
            if self.narrows and self._pipe is None:
                frames.narrow(response, buffer)
            self._credit = self._credit_after(response)
        except MemoryError:
            response = pb.BatchResponse(
                error=status.to_message(UnavailableError("it is out of memory"))
            )
        except Exception as error:
            if not isinstance(error, FeedlineError):
                _log.exception("cannot make a batch for job %r", self.job)
            response = pb.BatchResponse(error=status.to_message(error))
        context.charge(thread_time() - cpu_began)
        with self._changed:
            del self._unanswered[context]
        if response.HasField("error") and taken:
            self.buffers.put_back(taken.pop())
        response.request_id, response.credit = request.id, self._credit
        response.best_size = self._share() // _BUFFERS_IN_USE
        response.timing.elapsed = time.perf_counter() - arrived
        self._send(response, taken[0] if taken else None)

    def _credit_after(self, response: pb.BatchResponse) -> int:
        # Beyond what fills the backend: one request being read, and one on its way out.
        spare = 1 if len(response.rows) > 1 and response.size > _LARGE_BYTES else 2
        timing, busy = response.timing, self._batches_to_fill(sum(response.rows))
        # And as many as can be made in the time that storage takes to answer one.
        if timing.read > _SLOW_READ_SECONDS and (making := timing.decode + timing.augment):
            spare += min(int(timing.read * self._threads / making + 0.5), _MOST_READ_AHEAD)
        # The other half of the share is for batches that wait for the trainer, or are with it.
        affordable = self._share() // 2 // max(response.size, 1)
        if (
            not affordable
            and response.size > _LARGE_BYTES
            and len(response.rows) == 1
            and not self._has_warned
        ):
            self._has_warned = True
            _log.warning(
                "a rank of job %r has batches of %d MB, over half its share of --buffer-bytes; "
                "it gets one at a time, and the worker may pass its bound on memory",
                *(self.job, response.size // 10**6),
                extra={"event": "over_budget", "job": self.job},
            )
        return max(1, min(busy + spare, affordable, limits.CREDIT))

    def _send(self, response: pb.BatchResponse, buffer: Buffer | None) -> None:
        if self._pipe is None:
            self._outbox.put((response, buffer))
            return
        descriptor = None
        if buffer is not None and buffer.segment:
            response.segment, descriptor, buffer = buffer.segment, self.buffers.lend(buffer), None
        response.dropped_segments.extend(self.buffers.take_dropped())
        try:
            body = buffer.memory[: response.size] if buffer else None
            self._pipe.send(response.SerializeToString(), descriptor, body)
        except OSError:
            self.end()
        finally:
            if descriptor is not None:
                os.close(descriptor)
            self._finish(buffer)

    def _finish(self, buffer: Buffer | None) -> None:
        if buffer is not None:
            self.buffers.put_back(buffer)
        with self._changed:
            self._in_work -= 1
            self._start_queued()
            self._changed.notify_all()
