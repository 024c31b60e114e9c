"""One Read stream: takes Asks, makes their batches side by side, and sends the Answers."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from feedline.errors import FeedlineError, UnavailableError
from feedline.fields import Array
from feedline.v1 import worker_pb2 as pb
from feedline.wire import frames, limits, local, status
from feedline_server.engine.batch import Allocate
from feedline_server.system.context import Context
from feedline_server.system.scheduling import thread_time
from feedline_server.worker.buffers import Buffer, SharedBuffers

_log = logging.getLogger(__name__)
_LARGE_BYTES = 16 << 20
# At once, by a stream: in work, waiting, with the trainer, and on their way back.
_BUFFERS_IN_USE = 8
_WIND_DOWN_SECONDS = 3.0
_SLOW_READ_SECONDS, _MOST_READ_AHEAD = 0.015, 4

Made = tuple[pb.Answer, Array]
Make = Callable[[pb.Ask, Allocate, Context], Made]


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
        # Asks beyond the credit wait here, so that a cancellation behind them is still heard.
        self._queued: collections.deque[tuple[pb.Ask, Context, float]] = collections.deque()
        # Each unanswered Ask's id, by its context.
        self._unanswered: dict[Context, int] = {}
        self._has_warned = False
        self._accepting = True
        self._pipe: local.Pipe | None = None
        # Bounded by the credit. None ends the stream.
        self._outbox: queue.SimpleQueue[tuple[pb.Answer, Buffer | None] | None] = (
            queue.SimpleQueue()
        )

    def responses(self, asks: Iterable[pb.Ask]) -> Iterator[bytes]:
        """Serves the stream, on the RPC's own thread, until it ends."""
        self._listen(asks)
        while (item := self._outbox.get()) is not None:
            answer, buffer = item
            try:
                yield from frames.write(answer, buffer.memory[: answer.size] if buffer else None)
            finally:
                self._finish(buffer)

    def attach(self, pipe: local.Pipe) -> None:
        """From now on, Asks and Answers go through the local socket."""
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
            self._send(pb.Answer(error=status.to_message(UnavailableError(reason))), None)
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

    def _local_asks(self, pipe: local.Pipe) -> Iterator[pb.Ask]:
        try:
            pipe.accept_ticket()
            while True:
                message, descriptor = pipe.receive(limits.SPEC_BYTES)
                if descriptor is not None:
                    os.close(descriptor)
                yield pb.Ask.FromString(message)
        finally:
            pipe.shut_down()
            pipe.close()

    def _listen(self, asks: Iterable[pb.Ask]) -> None:
        def listen() -> None:
            # However the asks end, the client has gone or broken the protocol.
            with contextlib.suppress(Exception):
                for ask in asks:
                    self._accept(ask)
                with self._changed:
                    self._changed.wait_for(lambda: not self._in_work or not self._accepting)
            self.end()

        threading.Thread(target=listen, name="asks", daemon=True).start()

    def _accept(self, ask: pb.Ask) -> None:
        arrived = time.perf_counter()
        self.buffers.take_back(ask.released_segments, ask.retired_segments)
        with self._changed:
            for context, ask_id in self._unanswered.items():
                if ask_id in ask.cancelled:
                    context.cancel()
            if ask.cancelled and not ask.bounds:
                return
            self._changed.wait_for(lambda: len(self._queued) < limits.CREDIT or not self._accepting)
            if self._accepting:
                self._unanswered[context := self._new_context()] = ask.id
                self._queued.append((ask, context, arrived))
                self._start_queued()

    def _start_queued(self) -> None:
        while self._accepting and self._queued and self._in_work < self._credit:
            self._in_work += 1
            self._makers.submit(self._answer, *self._queued.popleft())

    def _answer(self, ask: pb.Ask, context: Context, arrived: float) -> None:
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
            answer, _ = self._make(ask, allocate, context)
            self._credit = self._credit_after(answer)
        except MemoryError:
            answer = pb.Answer(error=status.to_message(UnavailableError("it is out of memory")))
        except Exception as error:
            if not isinstance(error, FeedlineError):
                _log.exception("cannot make a batch for job %r", self.job)
            answer = pb.Answer(error=status.to_message(error))
        context.charge(thread_time() - cpu_began)
        with self._changed:
            del self._unanswered[context]
        if answer.HasField("error") and taken:
            self.buffers.put_back(taken.pop())
        answer.ask_id, answer.credit = ask.id, self._credit
        answer.best_size = self._share() // _BUFFERS_IN_USE
        answer.timing.elapsed = time.perf_counter() - arrived
        self._send(answer, taken[0] if taken else None)

    def _credit_after(self, answer: pb.Answer) -> int:
        # Beyond what fills the backend: one Ask being read, and one on its way out.
        spare = 1 if len(answer.rows) > 1 and answer.size > _LARGE_BYTES else 2
        timing, busy = answer.timing, self._batches_to_fill(sum(answer.rows))
        # And as many as can be made in the time that storage takes to answer one.
        if timing.read > _SLOW_READ_SECONDS and (making := timing.decode + timing.augment):
            spare += min(int(timing.read * self._threads / making + 0.5), _MOST_READ_AHEAD)
        # The other half of the share is for batches that wait for the trainer, or are with it.
        affordable = self._share() // 2 // max(answer.size, 1)
        if (
            not affordable
            and answer.size > _LARGE_BYTES
            and len(answer.rows) == 1
            and not self._has_warned
        ):
            self._has_warned = True
            _log.warning(
                "a rank of job %r has batches of %d MB, over half its share of --buffer-bytes; "
                "it gets one at a time, and the worker may pass its bound on memory",
                *(self.job, answer.size // 10**6),
                extra={"event": "over_budget", "job": self.job},
            )
        return max(1, min(busy + spare, affordable, limits.CREDIT))

    def _send(self, answer: pb.Answer, buffer: Buffer | None) -> None:
        if self._pipe is None:
            self._outbox.put((answer, buffer))
            return
        descriptor = None
        if buffer is not None and buffer.segment:
            answer.segment, descriptor, buffer = buffer.segment, self.buffers.lend(buffer), None
        answer.dropped_segments.extend(self.buffers.take_dropped())
        try:
            body = buffer.memory[: answer.size] if buffer else None
            self._pipe.send(answer.SerializeToString(), descriptor, body)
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
