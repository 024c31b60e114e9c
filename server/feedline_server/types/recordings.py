"""What sound and video share: files that are not read whole, spans, and what is known of a file."""

from __future__ import annotations

import collections
import functools
import importlib.metadata
import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from feedline.fields import Array
from feedline_server.storage.index import Index
from feedline_server.storage.long_files import Data, LongFile
from feedline_server.storage.pieces import find_index, keep_index
from feedline_server.types.base import Decoders, Stored

# A span may end this much after its recording, in seconds, as manifests round their times.
SLACK = 0.1
# A worker reads a file of a store whole to index it, if it is no larger. Its reads then overlap.
LARGEST_FETCHED_WHOLE = 16 << 20
# A smaller file on a disk is indexed again about as soon as its piece could be written.
_SMALLEST_KEPT = 16 << 20
_KNOWN_BYTES, _BYTES_OF_ENTRY = 128 << 20, 2048
# The longest wait for another batch that is indexing the same file. Its decoder may hang.
_TURN_SECONDS = 60.0
# A part of each piece's key. It changes whenever the same file would have another index.
_VERSION = 2
_ROWS_AT_ONCE = 32
_Result = TypeVar("_Result")


class Span(NamedTuple):
    """In seconds. It has an end or a duration, or with neither it reaches to the end."""

    start: float
    end: float = math.nan
    duration: float = math.nan
    # Whether it counts from the first frame of its file's video, which then decides if it fits.
    is_of_video: bool = False

    @property
    def stop(self) -> float:
        """NaN if it reaches to the end."""
        return self.start + self.duration if math.isnan(self.end) else self.end

    def fault_in(self, seconds: float, of_file: float = 0) -> str | None:
        """For a recording of this duration, in a file that may last longer."""
        if self.start < seconds and not self.stop > max(seconds, of_file) + SLACK:
            return None
        stop = "" if math.isnan(self.stop) else f" to {self.stop:.10g}"
        return f"its span, from {self.start:.10g}{stop} s, is outside its {seconds:.10g} s"


@dataclass(frozen=True, eq=False)
class Recording:
    """A row of a column of sound or video that is not simply a file's bytes, or an array."""

    data: Data | Array
    span: Span | None = None

    def __array__(self, *_: object, **__: object) -> Array:
        """For code that looks at a sample of any type, to which a long file shows no bytes."""
        if isinstance(self.data, bytes):
            return np.frombuffer(self.data, np.uint8)
        return self.data if isinstance(self.data, np.ndarray) else np.empty(0, np.uint8)


def recordings_in(column: Any) -> list[Recording]:
    return list(map(_recording_of, column))


def _recording_of(item: Any) -> Recording:
    """A file's bytes may come as an array."""
    if isinstance(item, Recording):
        return item
    if not isinstance(item, bytes) and (item := np.asarray(item)).dtype == np.uint8:
        item = item.tobytes() if item.ndim == 1 else item
    return Recording(item)


def has_recordings(column: Stored) -> bool:
    return isinstance(column, list) and any(isinstance(each, Recording) for each in column)


def for_rows(work: Callable[[int], _Result], files: Mapping[int, Any]) -> dict[int, _Result]:
    """Calls it for each row, side by side if any has a file in a store."""
    if len(files) < 2 or not any(isinstance(f, LongFile) and f.is_remote for f in files.values()):
        return {row: work(row) for row in files}
    # Not the store's own threads, on which each row's requests would go one after another.
    with ThreadPoolExecutor(min(len(files), _ROWS_AT_ONCE), "recordings") as pool:
        return dict(zip(files, pool.map(work, files), strict=True))


def whole_if_short(file: LongFile) -> LongFile:
    return file.holding([(0, len(file))]) if len(file) <= LARGEST_FETCHED_WHOLE else file


class _Known:
    """What this process has lately learnt of files, by their content."""

    def __init__(self) -> None:
        self._lock, self._size = threading.Lock(), 0
        self._entries = collections.OrderedDict[object, tuple[Any, int]]()
        self._begun: dict[object, threading.Event] = {}

    def get(self, key: object) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: object, value: Any, size: int) -> None:
        with self._lock:
            self._size += size + _BYTES_OF_ENTRY - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size + _BYTES_OF_ENTRY
            while self._size > _KNOWN_BYTES and len(self._entries) > 1:
                self._size -= self._entries.popitem(last=False)[1][1]

    def begin(self, key: object) -> threading.Event | None:
        """None if the caller is the one to learn it, and must call `end`."""
        with self._lock:
            if (other := self._begun.get(key)) is None:
                self._begun[key] = threading.Event()
            return other

    def end(self, key: object) -> None:
        with self._lock:
            self._begun.pop(key).set()


KNOWN = _Known()


class Learning(NamedTuple):
    """Calls a decoder's function for a batch's files, but once for each content."""

    decoders: Decoders
    failures: dict[int, str]
    field: str

    def of(
        self,
        function: Callable[..., Index],
        arguments: Mapping[int, Sequence[Any]],
        fetched: Callable[[LongFile], LongFile] = whole_if_short,
        is_slow: Callable[[Index], bool] = bool,
    ) -> dict[int, Index]:
        """Each row's arguments begin with its file. A row that fails has no result.

        `fetched` gets what the function will read of a long file. Only a result that `is_slow`
        to learn again is kept in the index.
        """

        def learn(keys: Sequence[tuple[str, str]]) -> None:
            def find(row: int) -> Index | None:
                known: Index | None = KNOWN.get(key_at[row])
                if known is not None or row not in kept:
                    return known
                return find_index(files[row].storage, kind, _key_of(files[row]))

            def with_bytes(row: int) -> tuple[Any, ...]:
                file, *more = arguments[row]
                return fetched(file) if isinstance(file, LongFile) else file, *more

            key_at = {rows[key][0]: key for key in keys}
            files = {row: arguments[row][0] for row in key_at}
            kept = {row for row, file in files.items() if _is_worth_a_piece(file)}
            found = {row: each for row, each in for_rows(find, files).items() if each is not None}
            asked = for_rows(with_bytes, {n: f for n, f in files.items() if n not in found})
            new = self.decoders.call(function, self.field, asked)
            for row in (row for row in new if row in kept and is_slow(new[row])):
                keep_index(files[row].storage, kind, _key_of(files[row]), new[row])
            for row, key in key_at.items():
                if (own := found.get(row, new.get(row))) is None:
                    self.failures.update(dict.fromkeys(rows[key], self.failures[row]))
                else:
                    KNOWN.put(key, own, sum(each.nbytes for each in own.values()))
                    made.update(dict.fromkeys(rows[key], own))

        kind = f"{function.__module__.rpartition('.')[2]}-{function.__name__}"
        made, rows = dict[int, Index](), collections.defaultdict[tuple[str, str], list[int]](list)
        for row, (file, *_) in arguments.items():
            key = kind, file.key if isinstance(file, LongFile) else xxhash.xxh3_128_hexdigest(file)
            if (known := KNOWN.get(key)) is None:
                rows[key].append(row)
            else:
                made[row] = known
        others = {key: KNOWN.begin(key) for key in rows}
        own = [key for key, other in others.items() if other is None]
        try:
            learn(own)
        finally:
            for key in own:
                KNOWN.end(key)
        for key, other in others.items():
            if other and isinstance(arguments[rows[key][0]][0], LongFile):
                other.wait(_TURN_SECONDS)
        learn([key for key, other in others.items() if other])
        return made


def _is_worth_a_piece(file: Data) -> bool:
    return isinstance(file, LongFile) and (file.is_remote or len(file) >= _SMALLEST_KEPT)


def _key_of(file: LongFile) -> object:
    """Another version of a decoder may give other samples, or trim another number of them."""
    return [_VERSION, _versions_of_decoders(), file.key]


@functools.cache
def _versions_of_decoders() -> list[str]:
    found = (importlib.metadata.distributions(name=name) for name in ("av", "soundfile"))
    return [each.version for own in found for each in itertools.islice(own, 1)]
