"""Has a reader fetch what one rank's coming batches want, where that is stored together."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from functools import partial
from typing import Protocol

from feedline.fields import Array
from feedline.v1 import worker_pb2 as pb
from feedline_server.sources.base import DEFAULT_OPTIONS, Reader, hold
from feedline_server.system.context import Context, on_own_thread

# Once this much of a window is done, the one before is dropped and the next is fetched.
_TURNING_SHARE = 1 / 4
_MOST_WINDOWS = 4
# The order and the shards, the epoch, and the window's first position.
_Key = tuple[bytes, int, int]


class Windows(Protocol):
    """As a Sampler has them."""

    def window_at(self, request: pb.BatchRequest, position: int) -> range | None: ...

    def records_in(self, request: pb.BatchRequest, window: range) -> Array: ...


class ReadAhead:
    def __init__(self, reader: Reader, sampler: Windows) -> None:
        self._reader, self._sampler = reader, sampler
        self._lock = threading.Lock()
        self._held: dict[_Key, Future[object]] = {}

    def around(self, request: pb.BatchRequest, context: Context) -> object:
        """What the request needs stays for as long as the result lives."""
        sampler, (start, *_, stop) = self._sampler, request.bounds
        if not self._reader.info.placement.reads_ahead or not request.shards:
            return None
        if (first := sampler.window_at(request, start)) is None:
            return None
        windows = [first]
        while windows[-1].stop < stop and (more := sampler.window_at(request, windows[-1].stop)):
            windows.append(more)
        needed = len(windows)
        is_turning = stop - windows[-1].start >= _TURNING_SHARE * len(windows[-1])
        if is_turning and (following := sampler.window_at(request, windows[-1].stop)):
            windows.append(following)
        owner = request.order.SerializeToString() + repr(list(request.shards)).encode()
        keys = [(owner, request.epoch, window.start) for window in windows]
        with self._lock:
            earlier = self._held
            wanted = {
                key: earlier.pop(key)
                if key in earlier
                else on_own_thread(partial(self._hold, request, window), "read-ahead")
                for key, window in zip(keys, windows, strict=True)
            }
            # Requests begin a little out of their order, so the window before stays for a while.
            is_past = start - first.start >= _TURNING_SHARE * len(first)
            others = [(key, each) for key, each in earlier.items() if key > keys[0] or not is_past]
            self._held = dict([*others, *wanted.items()][-_MOST_WINDOWS:])
        try:
            return [context.result_of(wanted[key]) for key in keys[:needed]]
        except Exception:
            with self._lock:
                self._held = {key: each for key, each in self._held.items() if key not in wanted}
            raise

    def _hold(self, request: pb.BatchRequest, window: range) -> object:
        return hold(self._reader, self._sampler.records_in(request, window), DEFAULT_OPTIONS)
