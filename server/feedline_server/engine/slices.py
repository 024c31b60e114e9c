"""Cuts a batch that would take too much memory into slices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from feedline.fields import Array
from feedline.wire.layout import check_size
from feedline_server.engine.draft import SLICE_BYTES, Footprint, TooLargeError
from feedline_server.sources.base import Reader
from feedline_server.system.context import Context


def in_slices(
    reader: Reader,
    footprint: Footprint,
    records: Array,
    context: Context,
    work: Callable[[slice], None],
    is_costly: bool = True,
) -> None:
    """Calls `work` for runs of these samples in turn, each within the context's memory."""
    if not is_costly:
        work(slice(0, len(records)))
        return
    read_bytes, first = reader.bytes_in_hand(records), 0
    if not reader.runs_code:
        check_size(int(read_bytes.sum()))
    while True:
        needs = np.cumsum(read_bytes[first:] + footprint.per_sample)
        least, whole = needs[[0, -1]].tolist() if len(needs) else (0, 0)
        with context.memory(max(least, min(whole, SLICE_BYTES)), least) as granted:
            stop = first + int(np.searchsorted(needs, granted, "right"))
            with contextlib.suppress(TooLargeError):
                work(slice(first, stop))
                first = stop
        if first == len(records):
            return
