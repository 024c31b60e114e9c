"""MXNet's RecordIO.

A record is one or more parts: the magic number, a word of flag and length, and data padded to four
bytes. The writer splits a record wherever it holds the magic number, and leaves that number out.
A record begins with a header, whose flag, if positive, counts the float32 labels that follow.
"""

from __future__ import annotations

import array
import struct
from collections.abc import Callable, Sequence

import numpy as np

from feedline.errors import DataError
from feedline.fields import Array
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire import limits
from feedline_server.digest import digest
from feedline_server.ordering.records import IdMap
from feedline_server.sources.base import (
    DEFAULT_OPTIONS,
    OpenContext,
    Placement,
    ReadOptions,
    Samples,
    SourceInfo,
    opens,
    typed_labels,
)
from feedline_server.sources.formats.image_files import (
    LabelledImages,
    detection_index,
    label_index,
    parse_detection,
)
from feedline_server.sources.formats.indexed import even_blocks
from feedline_server.storage import text
from feedline_server.storage.blobs import Blobs
from feedline_server.storage.index import Index
from feedline_server.storage.pieces import indexed
from feedline_server.storage.ranges import FileRanges
from feedline_server.storage.storage import Storage
from feedline_server.storage.text import BadLines
from feedline_server.system.refusing import refuse

_MAGIC_NUMBER = 0xCED7230A
_MAGIC = struct.pack("<I", _MAGIC_NUMBER)
_PART = struct.Struct("<4sI")
_HEADER = struct.Struct("<IfQQ")
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)

# Takes a size and an offset.
_ReadAt = Callable[[int, int], bytes]


@opens(pb.RecordIO)
class RecordIOReader(LabelledImages):
    def __init__(self, source: pb.RecordIO, opening: OpenContext) -> None:
        storage = opening.storage
        self._path = source.rec
        self._version = storage.version(source.rec)

        def scan() -> Index:
            with storage.stream(source.rec) as file:

                def read_at(size: int, offset: int) -> bytes:
                    file.seek(offset)
                    return file.read(size)

                return _scan(source, read_at, self._version.size, storage)

        paths = [path for path in (source.rec, source.idx) if path]
        self._index = indexed(storage, paths, "rec", source.detection, scan)
        if source.idx and not source.partial:
            _check_not_cut_off(source, self._index["spans"], self._version.size)
        if faces := _insightface_images(self._index):
            self._index = faces
        self._spans = self._index["spans"]
        self._ranges = FileRanges(storage, [source.rec], [self._version])
        size, is_remote = self._version.size, self._ranges.is_remote
        blocks = even_blocks(np.array([0, len(self._spans)]), [size])
        self.info = SourceInfo(
            IdMap(len(self._spans)),
            self._labelled_schema(),
            self._index["fingerprint"],
            digest(np.array(self._version)),
            placement=Placement(blocks, size, is_remote, is_remote),
        )

    def name(self, record: int) -> str:
        return f"{self._path}, record {record} at byte {self._spans[record, 0]}"

    def files(self) -> tuple[list[str], Array]:
        return [self._path], np.array([0, len(self._spans)])

    def read_sizes(self, records: Array) -> Array:
        sizes: Array = self._spans[records, 1]
        return sizes

    def read(self, records: Array, options: ReadOptions = DEFAULT_OPTIONS) -> Samples:
        if not options.wants("image"):
            return self._labelled(records, Blobs.of([]))
        spans = self._spans[records]
        if options.first_bytes is not None:
            # With room for the record's header and labels.
            spans[:, 1] = spans[:, 1].clip(max=options.first_bytes + 1024)
        images = self._ranges.read(0 * records, spans, records, options.is_scan)
        _keep_payloads(images, spans[:, 1] < self._spans[records, 1])
        return self._labelled(records, images)

    def hold(self, records: Array, options: ReadOptions) -> object:
        if not options.wants("image"):
            return None
        return self._ranges.hold(0 * records, self._spans[records], records)


def _check_not_cut_off(source: pb.RecordIO, spans: Array, size: int) -> None:
    """An idx with gaps is a chosen subset. One that lists all up to some point may be cut off."""
    end = int(spans[-1].sum())
    if spans[:, 1].sum() == end < size:
        refuse(
            DataError(
                f"{source.idx} stops after {len(spans)} records, and leaves out the last "
                f"{size - end} bytes of {source.rec}. To read them all, leave out idx=; if only "
                "those are wanted, pass partial=True"
            )
        )


def _scan(source: pb.RecordIO, read_at: _ReadAt, size: int, storage: Storage) -> Index:
    """Reads every header, since the labels' type depends on them all."""
    spans, flags, labels, boxes = array.array("q"), array.array("q"), bytearray(), []
    with BadLines(source.idx) as bad:
        listed = _listed_offsets(source.idx, size, storage, bad) if source.idx else None
        pending = iter(sorted(listed or ()))
        end = 0
        while (offset := end if listed is None else next(pending, size)) < size:
            try:
                if offset < end:
                    raise ValueError("it lies inside the record before")
                parts, end = _parts(read_at, offset, size)
                flag, label = _labels(read_at, parts)
                if source.detection:
                    boxes.append(parse_detection(np.frombuffer(label, "<f4")))
            except ValueError as error:
                fault = f"{source.rec} has no sound record at byte {offset}: {error}"
                if listed is None:  # Nothing tells where the next begins.
                    raise DataError(f"{fault}; pack it again") from None
                remedy = "check that the two belong together, or pack it again"
                bad.add(listed[offset], f"{fault}; {remedy}")
                continue
            spans.extend((offset, min(end, size) - offset))
            flags.append(flag)
            labels += label
    if not flags:
        raise DataError(f"{source.idx or source.rec} holds no records")
    table, values = np.array(spans).reshape(-1, 2), np.frombuffer(labels, "<f4")
    sampled = [read_at(min(n, 4096), at) for at, n in table[:: -(-len(table) // 64)].tolist()]
    index = {"spans": table, "fingerprint": digest(table, values, *sampled)}
    if source.detection:
        return index | detection_index(boxes)
    return index | label_index(values, np.maximum(flags, 1), scalar=not any(flags))


def _insightface_images(index: Index) -> Index | None:
    """The index of only the images, if the file is laid out as InsightFace's are.

    Those have a header and a record for each person, with two labels and no image. The header's
    labels are the keys of the first person and of the end, where the images' keys begin at 1.
    """
    spans, labels = index["spans"], index.get("label")
    is_empty = spans[:, 1] == _PART.size + _HEADER.size + 8
    if labels is None or not is_empty.any() or is_empty.all():
        return None
    width = labels.size // len(spans)
    offsets = index["offsets"] if "offsets" in index else width * np.arange(len(spans) + 1)
    firsts, values = offsets[:-1], labels.ravel()
    if (np.diff(offsets)[is_empty] != 2).any():
        return None
    pairs = values[firsts[is_empty, None] + [0, 1]].astype(np.float32)
    if not (pairs == np.array([1 + (~is_empty).sum(), len(spans)], np.float32)).all(axis=1).any():
        return None
    return {
        "spans": spans[~is_empty],
        "label": typed_labels(values[firsts[~is_empty]]),
        "fingerprint": index["fingerprint"],
    }


def _listed_offsets(idx: str, size: int, storage: Storage, bad: BadLines) -> dict[int, int]:
    """The line of each offset."""
    lines: dict[int, int] = {}
    for number, line in text.lines(storage, idx, bad):
        words = line.split()
        if len(words) != 2 or not words[1].isdecimal() or len(words[1]) > 30:
            problem = f"{line[:60]!r} is not a key and an offset, separated by a tab"
        elif (offset := int(words[1])) >= size:
            problem = f"offset {offset} is past the end of the .rec file, which has {size} bytes"
        elif lines.setdefault(offset, number) != number:
            problem = f"offset {offset} is also on line {lines[offset]}"
        else:
            continue
        bad.add(number, f"{problem}; mend it, or leave out idx=")
    return lines


def _parts(read_at: _ReadAt, offset: int, size: int) -> tuple[list[tuple[int, int]], int]:
    """The offset and length of the data of each part of a record, and where the record ends."""
    parts: list[tuple[int, int]] = []
    while True:
        magic, word = _PART.unpack(read_at(_PART.size, offset).ljust(_PART.size, b"\0"))
        flag, length, start = word >> 29, word & (1 << 29) - 1, offset + _PART.size
        if magic != _MAGIC and start <= size:
            raise ValueError("the magic number of RecordIO is not there")
        if start + length > size:
            raise ValueError("the file ends in the middle of it")
        if flag not in ((_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)):
            raise ValueError("its parts are out of order")
        parts.append((start, length))
        offset = start + length + -length % 4
        if offset - parts[0][0] > limits.SAMPLE_BYTES:
            raise ValueError(f"it is over the limit of {limits.SAMPLE_BYTES} bytes")
        if flag in (_WHOLE, _LAST):
            return parts, offset


def _joined(read_at: _ReadAt, parts: list[tuple[int, int]], count: int) -> bytes:
    """A record's first `count` bytes."""
    pieces, missing = [], count
    for start, length in parts:
        if missing <= -len(_MAGIC):
            break
        pieces.append(read_at(max(0, min(length, missing)), start))
        missing -= length + len(_MAGIC)
    return _MAGIC.join(pieces)[:count]


def _labels(read_at: _ReadAt, parts: list[tuple[int, int]]) -> tuple[int, bytes]:
    header = _joined(read_at, parts, _HEADER.size)
    if len(header) < _HEADER.size:
        raise ValueError("it is too short for an image record's header")
    flag = _HEADER.unpack(header)[0]
    if not flag:
        return 0, header[4:8]
    labels = _joined(read_at, parts, _HEADER.size + 4 * flag)[_HEADER.size :]
    if len(labels) < 4 * flag:
        raise ValueError(f"it is too short for the {flag} labels that its header counts")
    return flag, labels


def _keep_payloads(records: Blobs, is_cut: Array) -> None:
    """Narrows each record to its payload. Nearly all have one part, and need no copy.

    Of a record that `is_cut`, it keeps what it has of the first part's.
    """
    # The magic number, the part's flag and length, and the header's flag.
    magic, word, labels = records.memory[records.starts[:, None] + np.arange(12)].view("<u4").T
    end, start = (
        _PART.size + word.astype(np.int64),
        _PART.size + _HEADER.size + 4 * labels.astype(np.int64),
    )
    is_whole = (magic == _MAGIC_NUMBER) & (word >> 29 == _WHOLE) & (start <= end)
    is_whole = is_whole & (end <= records.sizes) | is_cut
    end = np.minimum(end, records.sizes)
    start = np.minimum(start, end)
    for row in np.flatnonzero(~is_whole).tolist():
        records.put(row, _payload(records[row]))
    records.starts = records.starts + start * is_whole
    records.sizes = np.where(is_whole, end - start, records.sizes)


def _payload(record: bytes) -> bytes:
    def read_at(size: int, offset: int) -> bytes:
        return record[offset : offset + size]

    whole = _joined(read_at, _parts(read_at, 0, len(record))[0], len(record))
    return whole[_HEADER.size + 4 * _HEADER.unpack_from(whole)[0] :]


def encode(key: int, labels: Sequence[float], payload: bytes) -> bytes:
    """One record, as MXNet writes it."""
    if len(labels) == 1:
        data = _HEADER.pack(0, labels[0], key, 0) + payload
    else:
        data = _HEADER.pack(len(labels), 0, key, 0) + np.array(labels, "<f4").tobytes() + payload
    if len(data) >= 1 << 29:
        raise ValueError("it is over the 512 MiB that a record holds")
    cuts = 4 * np.flatnonzero(np.frombuffer(data, "S4", len(data) // 4) == _MAGIC)
    parts = [
        data[start:stop] for start, stop in zip([0, *cuts + 4], [*cuts, len(data)], strict=True)
    ]
    flags = [_FIRST, *[_MIDDLE] * (len(parts) - 2), _LAST] if len(parts) > 1 else [_WHOLE]
    written = (_PART.pack(_MAGIC, f << 29 | len(p)) + p for f, p in zip(flags, parts, strict=True))
    return b"".join(written) + bytes(-len(data) % 4)
