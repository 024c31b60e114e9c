"""Counts an MP3's frames. Without a Xing tag, libsndfile only guesses that from the first."""

from __future__ import annotations

import functools
from typing import NamedTuple

from feedline_server.codecs.containers import CUT_OFF, BadMediaError

# In kbit/s, by whether it is MPEG-1, and by its layer.
_BIT_RATES = {
    (True, 1): (32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_FRAMES_IN_A_ROW = 3


class Counted(NamedTuple):
    samples: int
    # How long the file would be, were all its frames as large as the first.
    size: int


def counted(data: bytes) -> Counted | None:
    """None if a tag states the length, which libsndfile then goes by."""
    first = at = _next_run(data, 0)
    (first_size, samples), count = _frame(data[at : at + 3]), 0
    while at < len(data):
        size = _frame(data[at : at + 3])[0]
        at, count = (at + size, count + 1) if size else (_next_run(data, at), count)
    if at > len(data):
        raise BadMediaError("it is cut off in the middle of a frame")
    head = data[first : first + 52]
    tag = max(head.find(b"Xing"), head.find(b"Info"))
    stated = int.from_bytes(head[tag + 8 : tag + 12], "big") if tag > 0 and head[tag + 7] & 1 else 0
    if not stated:
        count -= tag > 0
        return Counted(count * samples, first + (count + 2) * (first_size + 1)) if count else None
    # Encoders disagree on whether the tag's own frame counts.
    if count < stated:
        raise BadMediaError(CUT_OFF)
    if count > stated + 2:
        raise BadMediaError(
            f"it has {count} frames, and its header says {stated}. If it is several files end to "
            "end, encode it again"
        )
    return None


def after_tags(data: bytes, at: int = 0) -> int:
    """Where any ID3 tags that begin here end."""
    while data[at : at + 3] == b"ID3":
        at += 10 + sum(byte << 7 * n for n, byte in enumerate(data[at + 6 : at + 10][::-1]))
    return at


def _next_run(data: bytes, at: int) -> int:
    """Passes over tags and junk."""
    at = after_tags(data, at)
    while (at := data.find(b"\xff", at)) >= 0:
        end = at
        for _ in range(_FRAMES_IN_A_ROW):
            if not (size := _frame(data[end : end + 3])[0]):
                break
            if (end := end + size) == len(data):
                return at
        else:
            return at
        at += 1
    return len(data)


@functools.lru_cache(1024)
def _frame(head: bytes) -> tuple[int, int]:
    """The bytes and the samples of the frame that begins so, or zeros if none can."""
    if len(head) < 3 or head[0] != 0xFF or head[1] < 0xE0:
        return 0, 0
    version, layer = head[1] >> 3 & 3, 4 - (head[1] >> 1 & 3)
    bit_rate, rate, padding = head[2] >> 4, head[2] >> 2 & 3, head[2] >> 1 & 1
    if version == 1 or layer == 4 or bit_rate in (0, 15) or rate == 3:
        return 0, 0
    samples = 384 if layer == 1 else 576 if layer == 3 and version != 3 else 1152
    hertz, slot = (44100, 48000, 32000)[rate] // (4, 0, 2, 1)[version], 4 if layer == 1 else 1
    slots = 125 * samples * _BIT_RATES[version == 3, layer][bit_rate - 1] // hertz // slot
    return (slots + padding) * slot, samples
