"""Finds the bytes of a part of a long FLAC file, with no index.

Each frame states its first sample, so a few small reads narrow a place down. A seek table would
save one or two of them, and may be absent or stale, so it is not used.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools

import numpy as np

from feedline.fields import Array
from feedline_server.codecs import flac
from feedline_server.codecs.containers import after_tags
from feedline_server.storage.long_files import LongFile

_DEEPEST, _ID3V1_BYTES, _HEADERS_OF_FRAME = 24, 128, 128
# In a file that is several end to end, the frames at these shares of it are out of order.
_SHARES_TRIED = 0.28, 0.47, 0.58, 0.81
_MOST_POINTS = 2048


class _DeclinedError(Exception):
    """The file is unusual or damaged, and libsndfile has the last word."""


class FlacSeeker:
    """It keeps the frames that it has found, so later searches are shorter. Threads share it."""

    def __init__(self, file: LongFile) -> None:
        at = after_tags(file)
        if len(head := file[at : at + 42]) < 42 or head[:4] != b"fLaC" or head[4] & 0x7F:
            raise _DeclinedError
        word, block = int.from_bytes(head[18:26], "big"), int.from_bytes(head[10:12], "big")
        channels, depth, stated = (word >> 41 & 7) + 1, (word >> 36 & 31) + 1, word % (1 << 36)
        self.rate, self._form = word >> 44, np.array([channels, depth, block])
        # Of a frame, in bytes.
        self._largest = int.from_bytes(head[15:18], "big") or (
            block * channels * (depth + 1) // 8 + _HEADERS_OF_FRAME
        )
        at, is_last = at + 4, False
        while not is_last and len(own := file[at : at + 4]) == 4:
            at, is_last = at + 4 + int.from_bytes(own[1:], "big"), own[0] > 127
        if depth > _DEEPEST or at >= len(file):
            raise _DeclinedError
        end = len(file) - _ID3V1_BYTES * file.startswith(b"TAG", len(file) - _ID3V1_BYTES)
        places = [at + int(share * (end - at)) for share in (0, *_SHARES_TRIED)]
        last = max(at, end - 2 * self._largest)
        file = file.holding([*((n, n + 2 * self._largest) for n in places), (last, end)])
        frames = [self._frame_from(file, place) for place in places]
        # Each is a frame's first sample and its first byte. The last are those of the end.
        self._points = sorted({*(start for start, _ in frames), self._end(file, last, end)})
        self.length = self._points[-1][0]
        is_ascending = all(a[1] < b[1] for a, b in itertools.pairwise(self._points))
        if self._points[0] != (0, at) or stated not in (0, self.length) or not is_ascending:
            raise _DeclinedError

    @classmethod
    def of(cls, file: LongFile) -> FlacSeeker | None:
        with contextlib.suppress(_DeclinedError):
            return cls(file)
        return None

    def part(self, file: LongFile, start: int, count: int) -> Array | None:
        """Whole frames that hold these samples."""
        block = int(self._form[2])
        with contextlib.suppress(_DeclinedError):
            first = self._near(file, start, -(block + count // 16))
            stop = self._near(file, start + count, 2 * block + count // 4)
            return np.frombuffer(file.exactly(first, stop), np.uint8)
        return None

    def decode(self, part: Array, start: int, out: Array) -> bool:
        return bool(flac.decode_part(part, self._form, start, out))

    def _near(self, file: LongFile, sample: int, slack: int) -> int:
        """Where a frame begins, within `slack` of this sample and on that side of it."""
        points = self._points
        at = min(bisect.bisect_right(points, (sample, len(file))), len(points) - 1)
        low, high = points[at - 1 : at + 1]
        if not low[0] <= sample <= high[0]:  # Another thread has just added one.
            return self._near(file, sample, slack)
        for tries in itertools.count():
            best, room = low if slack < 0 else high, high[1] - low[1] - self._largest
            if abs(best[0] - sample) <= abs(slack) or room <= 1:
                break
            # A read finds the first frame after its start, so it aims a little early.
            share = (sample + (slack - self._form[2]) / 2 - low[0]) / (high[0] - low[0])
            # Silence takes few bytes, so guesses may be poor. Halving never is.
            place = int(share * (high[1] - low[1])) if tries < 3 or tries % 2 else room // 2
            for point in self._frame_from(file, low[1] + min(max(place, 1), room)):
                if not (low[0] < point[0] < high[0] and low[1] < point[1] < high[1]):
                    continue
                low, high = (point, high) if point[0] <= sample else (low, point)
                if len(points) < _MOST_POINTS:
                    bisect.insort(points, point)
            if high[1] - low[1] - self._largest == room:
                raise _DeclinedError
        return best[1]

    def _frame_from(self, file: LongFile, place: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The points at which the first frame from this byte on begins and ends."""
        part = np.frombuffer(file.exactly(place, place + 2 * self._largest), np.uint8)
        start, stop, sample, count = flac.first_frame(part, self._form)
        if not count:
            raise _DeclinedError
        return (sample, place + start), (sample + count, place + stop)

    def _end(self, file: LongFile, place: int, end: int) -> tuple[int, int]:
        """Anything after the last frame may be samples that would be lost."""
        part, point = np.frombuffer(file.exactly(place, end), np.uint8), (0, place)
        while point[1] < end:
            _, stop, sample, count = flac.first_frame(part[point[1] - place :], self._form)
            if not count:
                raise _DeclinedError
            point = sample + count, point[1] + stop
        return point
