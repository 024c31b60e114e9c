"""How many steps one request holds."""

from __future__ import annotations

from typing import NamedTuple

from feedline.v1.worker_pb2 import BatchResponse
from feedline.wire import limits


class _Bundle(NamedTuple):
    """The most that one request holds."""

    steps: int
    seconds: float
    size: int


# A request costs each end a few hundred microseconds, so small batches travel many to a request. In
# shared memory, or in parts, even large ones travel a few.
_SMALL = _Bundle(limits.STEPS_PER_REQUEST, seconds=0.01, size=4 << 20)
_SMALL_IN_MEMORY = _SMALL._replace(size=16 << 20)
_LARGE = _Bundle(4, seconds=0.6, size=112 << 20)


def steps_after(response: BatchResponse, parts: int, max_batch_size: int) -> int:
    """How many steps the next requests should hold, going by this response."""
    steps, timing = len(response.rows), response.timing
    seconds = max((timing.read + timing.decode + timing.augment) / steps, 1e-6)
    size = max(response.size / steps, 1)
    bundle = _SMALL_IN_MEMORY if response.segment else _SMALL
    small = min(bundle.steps, bundle.seconds / seconds, bundle.size / size)
    large = min(_LARGE.steps, _LARGE.seconds / seconds, _LARGE.size / size / parts)
    most = min(4 * steps, limits.BATCH_SIZE // max_batch_size)
    most = min(most, int(response.best_size // size)) if response.best_size else most
    best = max(small, large) if response.segment or parts > 1 else small
    return max(1, int(min(most, best)))
