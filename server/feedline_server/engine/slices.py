"""Cuts a batch that would take too much memory into slices."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feedline.fields import Array
from feedline.wire.layout import check_size
from feedline_server.sources.base import Reader
from feedline_server.system.context import Context
from feedline_server.usercode.forms import COPIES

# About the most that one batch has in hand at once. A larger one is made in slices.
SLICE_BYTES = 128 << 20


class TooLargeError(Exception):
    """These samples would take too much memory together. The Footprint now tells how much."""


@dataclass
class Footprint:
    """The bytes that a sample has lately taken between stages."""

    per_sample: int = 0

    def note(self, size: int, rows: int) -> None:
        if rows:
            self.per_sample = max(COPIES * size // rows, int(0.9 * self.per_sample))

    def expect(self, size: int, rows: int) -> None:
        """Before the bytes are taken, within `in_slices`."""
        self.note(size, rows)
        if rows > 1 and COPIES * size > 1.5 * SLICE_BYTES:
            raise TooLargeError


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
