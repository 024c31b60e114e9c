"""A rank's standing connection to the coordinator, kept by a background thread.

The thread answers fences while the trainer is busy, perhaps inside an all-reduce. The trainer
waits for the coordinator only to join, and at a fence.
"""

from __future__ import annotations

import copy
import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from feedline.errors import FeedlineError, JobError, UnavailableError, WaitTimeoutError
from feedline.loader.cursor import Cursor
from feedline.loader.ownership import Ownership
from feedline.loader.transport.service import Service
from feedline.v1 import coordinator_pb2 as pb
from feedline.v1.coordinator_pb2 import Place, Start
from feedline.wire import limits, status
from feedline.wire.channel import host_name

_REPORT_SECONDS = 2.0
_RETRY_SECONDS = 0.1
_LEAVE_SECONDS = _START_SECONDS = 1.0


class Membership:
    def __init__(
        self,
        service: Service,
        job: str,
        spec: pb.JobSpec,
        rank: int,
        progress: Callable[[], pb.Progress],
    ) -> None:
        self._service = service
        self._join = pb.Join(
            job=job, spec=spec, rank=rank, session=service.caller.session, host=host_name()
        )
        self._progress = progress
        # Always taken directly: the Condition's own `with` is Python code, in which a Ctrl-C
        # would leave the lock held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._closed = threading.Event()
        self._call: Any = None
        self._failure: FeedlineError | None = None
        self.ownership = Ownership(rank, spec.world_size, spec.num_shards, spec.replicas or 1)
        # The last workers known: an empty view may only mean that the coordinator is new.
        self.workers: list[pb.Endpoint] = []
        self.standby: list[pb.Endpoint] = []
        self.crashing_ids: frozenset[int] = frozenset()
        self.trouble = "it has not answered"
        self._thread = threading.Thread(target=self._run, name="feedline-membership", daemon=True)

    def join(self, timeout: float) -> None:
        """Call `close` afterwards, even if this fails or is interrupted."""
        self._thread.start()
        with self._lock:
            if not self._changed.wait_for(
                lambda: self.ownership.generation or self._failure, timeout
            ):
                raise WaitTimeoutError(
                    f"waited {timeout:g} s to join job {self._join.job!r} at "
                    f"{self._service.address}: {self.trouble}"
                )
        self.check()

    def check(self) -> None:
        if self._failure is not None:
            # A copy, as a traceback on the kept one would keep the Loader alive for ever.
            raise copy.copy(self._failure)

    def claim(
        self, cursor: Cursor, following: Cursor, shards: tuple[int, ...], timeout: float
    ) -> bool:
        """Records a step as delivered, unless a move has changed its shards."""
        point = (cursor.epoch, cursor.position)
        ownership = self.ownership
        with self._lock:
            if ownership.fence is not None and not self._changed.wait_for(
                lambda: self._failure or not ownership.is_fenced(point), timeout
            ):
                raise WaitTimeoutError(
                    f"waited {timeout:g} s for the coordinator at {self._service.address} to say "
                    f"whether shards move at epoch {cursor.epoch}, step {cursor.step}: "
                    f"{self.trouble or 'another rank of the move has not come back'}"
                )
            self.check()
            if ownership.shards_at(point) != shards:
                return False
            ownership.deliver(point, (following.epoch, following.position, following.step))
            return True

    def check_start(self, start: pb.Start) -> None:
        """Raises if another rank began elsewhere."""
        start.job, start.rank, start.session = self._join.job, self._join.rank, self._join.session
        if self.trouble:  # With no coordinator, training goes on.
            return
        try:
            metadata = self._service.credentials.metadata
            self._service.coordinator.CheckStart(start, timeout=_START_SECONDS, metadata=metadata)
        except grpc.RpcError as error:
            if isinstance(failure := status.from_rpc(error), JobError):
                raise failure from None
        except ValueError:  # The channel was closed under the call.
            self.check()

    def note_crashing(self, *sample_ids: int) -> None:
        with self._lock:
            known = sorted(self.crashing_ids.union(sample_ids))
            self.crashing_ids = frozenset(known[: limits.CRASHING_IDS])

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._failure = self._failure or FeedlineError("the Loader was closed")
            self._changed.notify_all()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(_LEAVE_SECONDS if not self.trouble else 0)
            if self._call is not None:
                self._call.cancel()
            self._thread.join(_LEAVE_SECONDS)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                self._attend()
            except UnavailableError as error:
                self.trouble = str(error)
                self._service.replicas.try_next()
            except FeedlineError as error:
                with self._lock:
                    self._failure = self._failure or error
                    self._changed.notify_all()
                return
            self._closed.wait(_RETRY_SECONDS)

    def _attend(self) -> None:
        ended = threading.Event()
        self._service.keep_running()
        try:
            self._call = self._service.coordinator.Attend(
                self._reports(ended), metadata=self._service.credentials.metadata
            )
            for view in self._call:
                self._apply(view)
        except grpc.RpcError as error:
            raise status.from_rpc(error) from None
        except ValueError:  # The channel was closed under the call.
            raise UnavailableError("the connection was closed") from None
        finally:
            if self._call is not None:
                self._call.cancel()
            with self._lock:
                ended.set()
                self._changed.notify_all()

    def _apply(self, view: pb.RankView) -> None:
        with self._lock:
            self.ownership.apply(view, self._progress().next)
            if view.workers:
                self.workers, self.standby = list(view.workers), list(view.standby)
            self.note_crashing(*view.crashing_ids)
            self.trouble = ""
            self._changed.notify_all()

    def _reports(self, ended: threading.Event) -> Iterator[pb.RankReport]:
        ownership = self.ownership
        with self._lock:
            report = self._report()
            report.join.CopyFrom(self._join)
            report.join.generation = ownership.generation
            report.join.moves.extend(ownership.moves)
        while not ended.is_set():
            yield report
            if report.leaving:
                return
            due = time.monotonic() + _REPORT_SECONDS
            with self._lock:
                while not (ended.is_set() or self._closed.is_set()):
                    held = ownership.fence.id if ownership.fence else ""
                    if held != report.fence.id or not self._changed.wait(due - time.monotonic()):
                        break
                report = self._report()

    def _report(self) -> pb.RankReport:
        return pb.RankReport(
            fence=self.ownership.fence,
            progress=self._progress(),
            leaving=self._closed.is_set(),
            crashing_ids=self.crashing_ids,
        )


# Jumps after this many batches are the program's own affair.
_WATCHED_BATCHES = 32


class StartCheck:
    """The batches before an early jump were a peek, and the rank begins where it has jumped to."""

    def __init__(self, membership: Membership, has_peers: bool) -> None:
        self._membership = membership
        self._left_to_watch = _WATCHED_BATCHES if has_peers else 0
        self._start = Start()
        self._earlier: list[Start] = []
        self._next: Cursor | None = None
        self._taken = 0

    def before(self, cursor: Cursor) -> None:
        if not self._left_to_watch:
            return
        if cursor != self._next:
            if self._taken > 1:
                self._start.batches = self._taken
                self._start.ClearField("earlier")
                self._earlier.append(self._start)
            order = hashlib.sha256(repr(cursor.current.order).encode()).hexdigest()[:16]
            place = Place(epoch=cursor.epoch, position=cursor.position, step=cursor.step)
            self._start, self._taken = Start(place=place, order=order, earlier=self._earlier), 0
        self._start.batches = self._taken + 1
        # At batches 1, 2, 4 and so on, since each report is compared with every other rank's.
        if self._start.batches.bit_count() == 1:
            self._membership.check_start(self._start)

    def after(self, following: Cursor) -> None:
        self._next, self._taken = following, self._taken + 1
        self._left_to_watch = max(0, self._left_to_watch - 1)
