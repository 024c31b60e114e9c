"""Finds files of sound or video that were cut off. Their decoders would give what is left."""

from __future__ import annotations

import struct
import zlib

CUT_OFF = "it is cut off: it ends before its header says"
# What a program writes in place of a size when it cannot go back, as in a pipe.
_UNKNOWN_SIZES = range(0x7F000000, 1 << 32)
_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip", b"moof")
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF, _ASF_PROPERTIES = (
    bytes.fromhex("3026b2758e66cf11"),
    bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365"),
)
_OGG_LAST_PAGE, _ONES = 4, 0xFFFFFFFF
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class BadMediaError(Exception):
    """The message is about the file, which it calls "it"."""


def check_is_whole(data: bytes) -> None:
    if not data:
        raise BadMediaError("it is empty")
    if data.startswith(b"OggS"):
        _check_ogg(data)
    elif _stated_size(data) > len(data):
        raise BadMediaError(CUT_OFF)


def _stated_size(data: bytes) -> int:
    if data.startswith(b"RIFF"):
        return _end_of_chunk(data, (b"data", b"movi"), "little")
    if data.startswith(b"FORM"):
        return _end_of_chunk(data, (b"SSND",), "big")
    if data.startswith(b"RF64"):
        return int.from_bytes(data[20:28], "little")
    if data.startswith(b"FLV"):
        return _end_of_tags(data)
    if data.startswith(_ASF) and (at := data.find(_ASF_PROPERTIES)) > 0:
        return int.from_bytes(data[at + 40 : at + 48], "little")
    if data.startswith(_EBML):
        return _end_of_segment(data)
    return _end_of_boxes(data) if data[4:8] in _BOXES else 0


def _end_of_chunk(data: bytes, names: tuple[bytes, ...], order: str) -> int:
    """Of the one that holds the samples. The size of the whole is too often wrong."""
    at = 12
    while at + 8 <= len(data):
        size = int.from_bytes(data[at + 4 : at + 8], "big" if order == "big" else "little")
        name = data[at : at + 4]
        if (data[at + 8 : at + 12] if name == b"LIST" else name) in names:
            return 0 if size in _UNKNOWN_SIZES else at + 8 + size
        at += 8 + size + size % 2
    return 0


def _end_of_boxes(data: bytes) -> int:
    at = 0
    while at + 8 <= len(data):
        size, name = int.from_bytes(data[at : at + 4], "big"), data[at + 4 : at + 8]
        size = int.from_bytes(data[at + 8 : at + 16], "big") if size == 1 else size
        if size < 8 or (at + size > len(data) and name not in _BOXES):
            break  # It reaches to the end, or is a trailer that some cameras add.
        at += size
    return at


def _end_of_segment(data: bytes) -> int:
    at = data.find(_SEGMENT, 0, 256) + len(_SEGMENT)
    if not len(_SEGMENT) <= at < len(data):
        return 0
    width = 9 - data[at].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[at : at + width], "big") & unknown
    return 0 if size == unknown else at + width + size


def _end_of_tags(data: bytes) -> int:
    at = 13
    while at < len(data):
        at += 15 + int.from_bytes(data[at + 1 : at + 4], "big")
    stated = data[:4096].partition(b"\0\x08filesize\0")[2][:8]
    return max(at, int(struct.unpack(">d", stated)[0])) if len(stated) == 8 else at


def _check_ogg(data: bytes) -> None:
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


def _ogg_checksum(page: bytes) -> bytes:
    """It is zlib's, with the bits of each byte in the other order."""
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    return (zlib.crc32(mirrored, _ONES) ^ _ONES).to_bytes(4, "big").translate(_MIRRORED)
