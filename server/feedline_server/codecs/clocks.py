"""Places a video's sound by its timestamps, which may leave gaps or overlap.

A clock has a row for each unbroken part of the sound: its place in samples from the sound's start,
its first sample as decoded, and its count. Both places ascend.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from feedline.fields import Array, offsets_of

# In seconds. A file may have been copied from one that rounded its times to milliseconds.
_ROUNDING = 0.002
# Recorders stamp their packets unevenly, so a shift must last this many, or else these seconds.
_LASTING_FRAMES, _LASTING_SECONDS = 16, 0.5
# A step back of over these seconds is a clock that begins again. The video's frames are then
# counted, so the samples must be too.
_LONGEST_STEP_BACK = 0.1
_SILENCE_AT_ONCE = 1 << 20


def clock_of(times: Array, counts: Array, rate: int, tick: float) -> Array | None:
    """From each decoded frame's time, or NaN, and its samples. None if counting them is right."""
    firsts, timed = offsets_of(counts), np.flatnonzero(~np.isnan(times))
    if np.isnan(times[0]) or (np.diff(times[timed]) < -_LONGEST_STEP_BACK).any():
        return None
    shifts = np.rint((times[timed] - times[0]) * rate) - firsts[timed]
    tolerance = (_ROUNDING + tick) * rate
    if np.abs(shifts).max() <= tolerance:
        return None
    lasting = int(np.clip(_LASTING_SECONDS * rate * len(timed) / firsts[-1], 1, _LASTING_FRAMES))
    ahead = sliding_window_view(np.pad(shifts, (0, lasting - 1), "edge"), lasting)
    parts, shift = [(0, 0)], 0
    for first, least, most in zip(firsts[timed], ahead.min(axis=1), ahead.max(axis=1), strict=True):
        if least > shift + tolerance or most < shift - tolerance:
            shift = int(least if least > shift else most)
            parts.append((first + shift, first))
    if len(parts) == 1:
        return None
    places, starts = np.array(parts, np.int64).T
    lengths = np.diff(starts, append=firsts[-1])
    # A part ends where a later one begins. What that drops is mostly an encoder's padding.
    lengths[:-1] = np.minimum(
        lengths[:-1], np.minimum.accumulate(places[:0:-1])[::-1] - places[:-1]
    )
    return np.column_stack([places, starts, lengths]).compress(lengths > 0, axis=0)


def length_of(clock: Array) -> int:
    return max(int(clock[-1, 0] + clock[-1, 2]), 1)


def within(clock: Array, start: int, length: int) -> Array:
    """The clock of a window of it."""
    places = clock[:, 0].clip(start, start + length)
    counts = (clock[:, 0] + clock[:, 2]).clip(start, start + length) - places
    parts = np.column_stack([places - start, clock[:, 1] + places - clock[:, 0], counts])
    return parts.compress(counts > 0, axis=0)


def placed(blocks: Iterable[Array], clock: Sequence[Sequence[int]]) -> Iterator[Array]:
    """The decoded samples at their places, with silence between."""
    blocks, block, taken, made = iter(blocks), np.empty(0, np.float32), 0, 0
    for place, first, count in clock:
        for at in range(made, place, _SILENCE_AT_ONCE):
            yield np.zeros(min(place - at, _SILENCE_AT_ONCE), np.float32)
        while True:
            yield block[max(first - taken, 0) : first + count - taken]
            if first + count <= taken + len(block):
                break
            taken, block = taken + len(block), next(blocks)
        made = place + count
