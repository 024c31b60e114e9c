"""A scan's bits, without the zero that a file has after each 0xFF."""

from __future__ import annotations

from feedline.fields import Array
from feedline_server.codecs.words import RUN, copy_until_ff
from feedline_server.jit.compiled import lean
from feedline_server.jit.native import prefetch

_FIRST_RESTART = 0xD0
# A batch's files do not fit in the caches, and each 0xFF ends the processor's own reading ahead.
_AHEAD = 1536


@lean
def unstuff(
    data: Array, start: int, enough: int, out: Array, restarts: Array
) -> tuple[int, int, int]:
    """Gives the number of bytes, or -1, the number of restarts, and where in `data` it ended.

    That is at a marker, or soon after `enough` bytes. `out` is as long as `data`.
    """
    at, size, count = start, 0, 0
    while size <= enough and at + 2 <= len(data):
        if at + RUN + 2 <= len(data):
            prefetch(data, at + _AHEAD)
            plain = copy_until_ff(out, size, data, at)
            if plain == RUN:
                at, size = at + RUN, size + RUN
                continue
            at, size = at + plain, size + plain
        elif data[at] != 0xFF:
            out[size] = data[at]
            at, size = at + 1, size + 1
            continue
        if data[at + 1] == 0:
            out[size] = 0xFF
            size += 1
        elif data[at + 1] == _FIRST_RESTART + count % 8 and count < len(restarts):
            restarts[count] = size
            count += 1
        elif data[at + 1] == 0xFF and at + 2 < len(data) and data[at + 2]:
            at -= 1  # Any number of 0xFF may come before a marker.
        else:
            return size, count, at
        at += 2
    return (size if size > enough else -1), count, at
