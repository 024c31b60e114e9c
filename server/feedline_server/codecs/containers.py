"""Finds files of sound or video that were cut off. Their decoders would give what is left."""

from __future__ import annotations

import contextlib
import functools
import struct
import zlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

from feedline_server.storage.long_files import Data, Zeros, part_of, spliced
from feedline_server.system.refusing import Unsuited

_Order = Literal["little", "big"]
CUT_OFF = "it is cut off: it ends before its header says"
# A program that cannot go back, as in a pipe, states a size that is huge, or large and round.
_HUGE, _ROUND, _HEADER_BYTES = 0x7F000000, (10**8, 1 << 28), 1024
_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip", b"moof")
_EBML, _SEGMENT, _CLUSTER = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_TS_SYNC = 0x47
# The size of MPEG-TS's packets, and where the standard 188 bytes begin in each.
_TS_PACKETS = {188: 0, 192: 4, 204: 0}
_ASF, _ASF_PROPERTIES = (
    bytes.fromhex("3026b2758e66cf11"),
    bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365"),
)
_LONGEST_ASF_HEADER, _OGG_SPARE = 16 << 20, 1 << 16
_OGG_LAST_PAGE, _ONES = 4, 0xFFFFFFFF
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class BadMediaError(Exception):
    """The message is about the file, which it calls "it"."""

    @property
    def reason(self) -> str:
        return str(self)


class UnsuitedMediaError(BadMediaError):
    """The file is healthy, and the message says what to change so that it can be used."""

    @property
    def reason(self) -> str:
        return Unsuited(self)


@contextlib.contextmanager
def blaming_storage(data: Data) -> Iterator[None]:
    """A read that failed inside a library is no fault of the file's, whatever came of it."""
    try:
        yield
    finally:
        if fault := getattr(data, "fault", None):
            raise fault


def check_is_whole(data: Data) -> None:
    if not data:
        raise BadMediaError("it is empty")
    if data.startswith(b"OggS"):
        _check_ogg(data)
    elif _stated_size(data) > len(data):
        raise BadMediaError(CUT_OFF)


def _stated_size(data: Data) -> int:
    if data.startswith(b"RIFF"):
        return _end_of_chunk(data, (b"data", b"movi"), "little")
    if data.startswith(b"FORM"):
        return _end_of_chunk(data, (b"SSND",), "big")
    if data.startswith(b"RF64"):
        return 0 if (size := int.from_bytes(data[20:28], "little")) >> 62 else size
    if data.startswith(b"FLV"):
        return _end_of_tags(data)
    if data.startswith(_ASF) and (at := data.find(_ASF_PROPERTIES, 0, _LONGEST_ASF_HEADER)) > 0:
        return int.from_bytes(data[at + 40 : at + 48], "little")
    if data.startswith(_EBML):
        return _end_of_segment(data)
    return _end_of_boxes(data) if data[4:8] in _BOXES else 0


def is_placeholder(size: int) -> bool:
    """Whether a stated size only stands for "up to the end"."""
    near = size + _HEADER_BYTES
    return size >= _HUGE or any(near >= n and near % n <= 2 * _HEADER_BYTES for n in _ROUND)


def with_true_size(data: Data) -> Data:
    """A WAV whose header was written before its samples, and never again, says it has none."""
    if not data.startswith((b"RIFF", b"RF64")):
        return data
    at, size = _chunk(data, (b"data",), "little")
    if data.startswith(b"RF64") and at and not any(data[20:36]):
        sizes = struct.pack("<2Q", len(data) - 8, len(data) - at)
        return spliced(data[:20], sizes, part_of(data, 36))
    if data.startswith(b"RIFF") and at and (rest := len(data) - at) > _ONES:
        # No WAV can state so much. Its size is then a placeholder, or has overflowed.
        size = rest if size in (0, _ONES) or (rest - size) % (1 << 32) > 1 << 20 else size
        size += (rest - size) >> 32 << 32
        sizes = struct.pack(
            "<4sI4s4sI3QI", b"RF64", _ONES, b"WAVE", b"ds64", 28, at + 28 + size, size, 0, 0
        )
        return spliced(sizes, data[12 : at - 4], b"\xff" * 4, part_of(data, at))
    whole = int.from_bytes(data[4:8], "little")
    if not at or size or (whole + 8 > at and not is_placeholder(whole)):
        return data
    return spliced(data[: at - 4], (len(data) - at).to_bytes(4, "little"), part_of(data, at))


def start_of_samples(data: Data) -> int:
    """For a WAV file. It is 0 if it has none."""
    return _chunk(data, (b"data",), "little")[0]


def _chunk(data: Data, names: tuple[bytes, ...], order: _Order) -> tuple[int, int]:
    """Where the contents of the first with such a name begin, and their stated size, or zeros."""
    at = 12
    while at + 8 <= len(data):
        name, size = data[at : at + 4], int.from_bytes(data[at + 4 : at + 8], order)
        if (data[at + 8 : at + 12] if name == b"LIST" else name) in names:
            return at + 8, size
        at += 8 + size + size % 2
    return 0, 0


def _end_of_chunk(data: Data, names: tuple[bytes, ...], order: _Order) -> int:
    """Of the one that holds the samples. Writers get its size wrong, or that of the whole."""
    at, size = _chunk(data, names, order)
    # A cut leaves no size that fits the file, counted with or without the first 8 bytes.
    fits = {size, int.from_bytes(data[4:8], order)} & {len(data), len(data) - 8}
    return 0 if fits or is_placeholder(size) else at + size


def _boxes(data: Data) -> Iterator[tuple[bytes, int, int]]:
    """Each one's name, start and stop."""
    at = 0
    while at + 8 <= len(data):
        size, name = int.from_bytes(data[at : at + 4], "big"), data[at + 4 : at + 8]
        size = int.from_bytes(data[at + 8 : at + 16], "big") if size == 1 else size
        if size < 8 or (at + size > len(data) and name not in _BOXES):
            break  # It reaches to the end, or is a trailer that some cameras add.
        yield name, at, (at := at + size)


def _end_of_boxes(data: Data) -> int:
    return max((stop for _, _, stop in _boxes(data)), default=0)


def hollowed(data: Data) -> Data | None:
    """An MP4 with zeros for its packets' bytes, which can be listed without being fetched."""
    parts, at = list[Data](), 0
    for name, start, stop in _boxes(data) if data[4:8] in _BOXES else ():
        if name == b"moof":
            return None
        if name == b"mdat" and stop > start + 16:
            parts, at = [*parts, part_of(data, at, start + 16), Zeros(stop - start - 16)], stop
    return spliced(*parts, part_of(data, at)) if parts else None


def _end_of_segment(data: Data) -> int:
    """One that was written to a pipe states no size, but what lies inside it does."""
    if (at := data.find(_SEGMENT, 0, 256)) < 0:
        return 0
    while at < len(data) and data[at] >= 0x10:
        name = data[at : at + 9 - data[at].bit_length()]
        if (at := at + len(name)) >= len(data):
            return at + 1
        width = 9 - data[at].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[at : at + width], "big") & unknown
        at += width + (0 if size == unknown and name in (_SEGMENT, _CLUSTER) else size)
        if name == _SEGMENT and size != unknown:
            break
    return at


def ends_with_a_full_packet(data: Data, stream: int) -> bool:
    """For MPEG-TS. A frame's last packet is padded, unless the frame happens to fill it."""
    for size, first in _TS_PACKETS.items():
        if not len(data) % size and data[first] == data[first - size] == _TS_SYNC:
            for at in range(len(data) - size + first, -1, -size):
                has_payload, is_padded = data[at + 3] & 0x10, data[at + 3] & 0x20
                if has_payload and int.from_bytes(data[at + 1 : at + 3], "big") & 0x1FFF == stream:
                    # A frame's first packet may have the same flag for the sake of a clock.
                    return not is_padded or bool(data[at + 4] and data[at + 5])
    return True


def has_whole_packets(data: Data) -> bool:
    """For MPEG-TS."""
    return any(not len(data) % size for size in _TS_PACKETS)


def _end_of_tags(data: Data) -> int:
    at = 13
    while at < len(data):
        at += 15 + int.from_bytes(data[at + 1 : at + 4], "big")
    stated = data[:4096].partition(b"\0\x08filesize\0")[2][:8]
    return max(at, int(struct.unpack(">d", stated)[0])) if len(stated) == 8 else at


def _check_ogg(data: Data) -> None:
    """A decoder skips a page that is damaged or missing, which would shift all that follows."""
    at, following = 0, None
    while len(head := data[at : at + 27]) == 27:
        stop = at + 27 + head[26] + sum(data[at + 27 : at + 27 + head[26]])
        if stop > len(data):
            break
        serial, number = struct.unpack_from("<2I", head, 14)
        if _ogg_checksum(data[at:stop]) != head[22:26]:
            raise BadMediaError(f"it is damaged: its page at byte {at} has a wrong checksum")
        is_last, is_more = head[5] & _OGG_LAST_PAGE, data.startswith(b"OggS", stop)
        if following not in (None, (serial, number)) or (is_last and is_more):
            raise BadMediaError("it lacks a page, or is several Ogg streams; encode it again")
        if is_last:
            return
        at, following = stop, (serial, number + 1)
    raise BadMediaError("it is cut off: its last page is missing")


def _ogg_pages(data: Data) -> Iterator[bytes]:
    """The whole ones, from the first that it finds."""
    at = data.find(b"OggS")
    while at >= 0 and len(head := data[at : at + 27]) == 27:
        page = data[at : at + 27 + head[26] + sum(data[at + 27 : at + 27 + head[26]])]
        is_whole = _ogg_checksum(page) == head[22:26]
        yield from [page] * is_whole
        at = data.find(b"OggS", at + (len(page) if is_whole else 1))


def end_of_ogg_headers(data: Data) -> int:
    """Pages of headers state the time 0, or none."""
    at = 0
    for page in _ogg_pages(data):
        if struct.unpack_from("<q", page, 6)[0] > 0:
            break
        at += len(page)
    return at


def as_ogg(headers: bytes, part: bytes) -> bytes:
    """A file of the pages in a part of one."""
    pages = [bytearray(page) for data in (headers, part) for page in _ogg_pages(data)]
    # With a later end, a decoder trims nothing.
    struct.pack_into("<q", pages[-1], 6, struct.unpack_from("<q", pages[-1], 6)[0] + _OGG_SPARE)
    pages[-1][5] |= _OGG_LAST_PAGE
    for number, page in enumerate(pages):
        page[18:22] = number.to_bytes(4, "little")
        page[22:26] = _ogg_checksum(bytes(page))
    return b"".join(pages)


def _ogg_checksum(page: bytes) -> bytes:
    """It is zlib's, with the bits of each byte in the other order."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    return (zlib.crc32(mirrored, _ONES) ^ _ONES).to_bytes(4, "big").translate(_MIRRORED)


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


def counted(data: Data) -> Counted | None:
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


def mp3_frames(part: bytes) -> list[bytes]:
    """The whole frames in a part of an MP3."""
    at, frames = _next_run(part, 0), []
    while (size := _frame(part[at : at + 3])[0]) and at + size <= len(part):
        frames.append(part[at : (at := at + size)])
    return frames


def after_tags(data: Data, at: int = 0) -> int:
    """Where any ID3 tags that begin here end."""
    while data[at : at + 3] == b"ID3":
        at += 10 + sum(byte << 7 * n for n, byte in enumerate(data[at + 6 : at + 10][::-1]))
    return at


def _next_run(data: Data, at: int) -> int:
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
