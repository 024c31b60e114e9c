"""Turns the answers to a run into its steps."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from feedline.errors import FeedlineError
from feedline.fields import Array
from feedline.loader.requests import Reply, Run
from feedline.loader.scheduler import Delivery
from feedline.loader.transport.link import Link
from feedline.loader.transport.memory import PrivateBuffers, detach_small
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout, rows, shards
from feedline.wire.layout import WireColumn


class Payload(NamedTuple):
    buffer: Array
    link: Link


def steps_of(run: Run, num_shards: int, memory: PrivateBuffers) -> list[Delivery]:
    """Raises the error that a worker gave in their place, if any did."""
    replies = run.replies
    for reply in replies:
        if reply.error is not None:
            raise reply.error
    failures = [failure for each in replies for failure in each.response.failures]
    if len(replies) == 1:
        response, (buffer, link) = replies[0].response, replies[0].payload
        if response.segment:
            buffer = link.segments.hand_out(response.segment, buffer)
        columns = layout.unpack(buffer, response.columns)
    else:
        expected = shards.positions_in(run.bounds, run.shards, num_shards)
        columns = _merge(replies, failures, expected, memory)
        failures.sort(key=lambda failure: failure.position)
    columns = detach_small(columns)
    step_samples = list(replies[0].response.step_samples) or [0] * run.count
    if run.count == 1:
        return [Delivery(columns, failures, run.shards, step_samples[0])]
    sizes = map(sum, zip(*(each.response.rows for each in replies), strict=True))
    return [
        Delivery(
            {name: column[start:stop] for name, column in columns.items()},
            [failure for failure in failures if failure.step == step],
            run.shards,
            step_samples[step],
        )
        for step, (start, stop) in enumerate(
            itertools.pairwise(itertools.accumulate(sizes, initial=0))
        )
    ]


def _merge(
    replies: Sequence[Reply],
    failures: Sequence[pb.Failure],
    expected: Array,
    memory: PrivateBuffers,
) -> dict[str, WireColumn]:
    """Trusts no worker's idea of its part: each position must come once, or have failed."""
    pieces = [layout.unpack(each.payload.buffer, each.response.columns) for each in replies]
    positions = [cast(Array, piece.pop(layout.POSITIONS, expected)) for piece in pieces]
    made = np.sort(np.concatenate(positions))
    left_out = np.setdiff1d(np.array([each.position for each in failures], np.int64), made)
    if not np.array_equal(np.sort(np.concatenate([made, left_out])), expected):
        names = ", ".join(sorted({each.payload.link.worker.name for each in replies}))
        raise FeedlineError(
            f"the parts of a batch from {names} do not add up to it; give those workers the same "
            "version of Feedline"
        )
    places = [np.searchsorted(made, each) for each in positions]
    return layout.unpack(*rows.gather(pieces, places, memory.take))
