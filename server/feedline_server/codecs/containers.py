"""Finds files of sound or video that were cut off. Their decoders would give what is left."""

from __future__ import annotations

CUT_OFF = "it is cut off: it ends before its header says"
# What a program writes in place of a size when it cannot go back, as in a pipe.
_UNKNOWN_SIZES = range(0x7F000000, 1 << 32)
_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip", b"moof")
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_OGG_LAST_PAGE, _LONGEST_OGG_PAGE = 4, 65307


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


def _check_ogg(data: bytes) -> None:
    at = data.rfind(b"OggS\0", max(0, len(data) - _LONGEST_OGG_PAGE))
    head = data[at : at + 27] if at >= 0 else b""
    if len(head) < 27 or at + 27 + head[26] + sum(data[at + 27 :][: head[26]]) > len(data):
        raise BadMediaError(CUT_OFF)
    if not head[5] & _OGG_LAST_PAGE:
        raise BadMediaError("it is cut off: its last page is missing")
