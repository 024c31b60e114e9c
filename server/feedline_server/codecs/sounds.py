"""Sound, a block at a time, through soxr and libsndfile or FFmpeg. Workers decode in a child."""

from __future__ import annotations

import array
import collections
import contextlib
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import needed
from feedline.fields import Array
from feedline.wire import limits
from feedline_server.codecs import clips, clocks, containers, ffmpeg
from feedline_server.codecs.containers import (
    CUT_OFF,
    BadMediaError,
    blaming_storage,
    check_is_whole,
    is_placeholder,
    with_true_size,
)
from feedline_server.codecs.packets import Listing, Runs
from feedline_server.storage.long_files import Data, Lazy, Range, Zeros, as_file, part_of, spliced

_LOSSLESS = (".wav", ".flac", ".aif", ".aiff", ".au", ".sph")
SUFFIXES = (*_LOSSLESS, ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac")
_VALUES_AT_ONCE = 1 << 20
_MP3_IN_WAV = b"fmt U\0"
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_UNKNOWN_LENGTH = (1 << 63) - 1
# In any other encoding, a sample depends on where decoding began.
_SEEKS_EXACTLY = re.compile(r"PCM_.*|FLOAT|DOUBLE|ULAW|ALAW")
# The encodings of WAV that need no library, by the bytes of a sample. Floats have a minus.
_WIDTHS = {"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": -4}
# The samples that each of a file's marks is for.
_MARKED = 1 << 13
# How many seconds before a span a lossy decoder begins, at each try.
_RUN_UPS = 0.5, 8.0
# An MP3's decoder adds in an order that depends on how many frames it has had.
_MP3_PHASES = 8
_MOST_ALIGNMENTS = 4096
# These fill some bands with noise, from a generator whose state no seek can restore. Within this
# many seconds of the start, they are decoded from there, and so have the same noise.
_WITH_NOISE, _NEAR_SECONDS = ("aac", "ac3", "eac3"), 60
# Matroska rounds its times to this many microseconds.
_ROUNDED_DELAY = 1000
_LOGGED_CUT = re.compile(r"^ *(?:riff|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)


class Step(NamedTuple):
    """Resamples to `rate` if it differs, and keeps `length` samples from `start`, or silence.

    Only a step that is not the first may have a negative start.
    """

    rate: int
    start: int
    length: int
    # If it has one, the samples are first put in their places by it. The first step has none.
    clock: Sequence[Sequence[int]] = ()


class Header(NamedTuple):
    length: int
    rate: int
    # Whether a seek gives the same samples as decoding from the start.
    seeks: int = False
    # If not 0, the size that an MP3 must seem to have for libsndfile to read all of it.
    padded: int = 0
    # For a WAV in one of `_WIDTHS`: where its samples begin, that width, and its channels.
    start: int = 0
    width: int = 0
    channels: int = 0
    # In the file of a video: the microseconds from its first frame to the first sample.
    delay: int = 0


class Seek(NamedTuple):
    """How to decode a part of a lossy file, and to know that the samples are right."""

    # The first sample of the marks that it has.
    start: int
    length: int
    checksums: list[int]
    # The place and the value of the loudest of those samples.
    peak: tuple[int, float]
    # What to decode at each try: packets, or a range of an MP3, or of an Ogg after its headers.
    tries: list[Runs | Range]
    headers: int
    # If its noise may differ: where `start` lies among the samples of the first try.
    offset: int | None = None

    def ranges(self) -> list[Range]:
        """Of the first try."""
        first = self.tries[0]
        return first.ranges() if isinstance(first, Runs) else [(0, self.headers), first]


class _Track:
    """Sound that only FFmpeg decodes, with as much of a SoundFile as this module uses."""

    subtype, channels = "FLOAT", 1

    def __init__(self, stream: Any, data: Data, is_listed: bool) -> None:
        self.format = "FLAC" if stream.container.format.name == "flac" else "other"
        # Of these formats, only FLAC states its length exactly.
        self._due = int.from_bytes(data[21:26], "big") % (1 << 36) if self.format == "FLAC" else 0
        self.listing = Listing(stream, data) if is_listed else None
        packets = ffmpeg.packets_of(stream)
        packets = packets if self.listing is None else map(self.listing.add, packets)
        frames = ffmpeg.sound_of(stream.codec_context, packets)
        # The samples of a packet, and those that the decoder left out at the start.
        self.framings: collections.Counter[tuple[int, int]] = collections.Counter()
        if self.listing is not None and stream.codec_context.name in _WITH_NOISE:
            frames = self._counted(frames, self.listing, self.framings)
        # A header may state half the rate that HE-AAC decodes to.
        if (first := next(frames, None)) is None:
            raise BadMediaError("it holds no sound")
        self.samplerate, self.first_time = first.sample_rate, ffmpeg.time_of(first, stream)
        self.has_video = any(s.type == "video" for s in ffmpeg.streams_of(stream.container))
        self._frames: Iterator[Any] = itertools.chain([first], frames)
        self._rest, self._stream = np.empty(0, np.float32), stream
        self._times, self._counts = array.array("d"), array.array("q")

    def note_times(self) -> None:
        """Before any read, for `clock`."""

        def noted(frame: Any) -> Any:
            time = ffmpeg.time_of(frame, self._stream)
            self._times.append(np.nan if time is None else time)
            self._counts.append(frame.samples)
            return frame

        self._frames = map(noted, self._frames)

    def clock(self) -> Array | None:
        times, tick = np.array(self._times), float(self._stream.time_base)
        return clocks.clock_of(times, np.array(self._counts), self.samplerate, tick)

    @staticmethod
    def _counted(frames: Iterator[Any], listing: Listing, framings: Any) -> Iterator[Any]:
        total = 0
        for frame in frames:
            total += frame.samples
            framings[frame.samples, len(listing) * frame.samples - total] += 1
            yield frame

    @property
    def framing(self) -> dict[str, Array]:
        """Empty unless all its frames have the same, but for a trimmed first and last."""
        usual = self.framings.most_common(1)
        is_even = usual and self.framings.total() - usual[0][1] <= 2
        return {"framing": np.array(usual[0][0])} if is_even else {}

    def skip(self, most: int) -> int:
        """Before any read, passes over whole frames unconverted. It gives their samples."""
        done = 0
        for frame in self._frames:
            if done + frame.samples > most:
                self._frames = itertools.chain([frame], self._frames)
                break
            done += frame.samples
        self._due -= done
        return done

    def read(self, count: int, dtype: str) -> Array:
        """In mono."""
        parts, held = [self._rest], len(self._rest)
        while held < count and (frame := next(self._frames, None)):
            rate, samples = frame.sample_rate, ffmpeg.samples_of(frame)
            if rate != self.samplerate:
                raise BadMediaError(
                    f"its rate changes from {self.samplerate} to {rate} Hz; encode it again"
                )
            parts.append(mono(samples))
            held, self._due = held + len(samples), self._due - len(samples)
        if held < count and self._due > 0:
            raise BadMediaError(CUT_OFF)
        block, self._rest = np.split(np.concatenate(parts), [count])
        return block


def header(data: Data) -> dict[str, Array]:
    """Its Header, and its `clock` if it is a video's sound with gaps or overlaps."""
    with blaming_storage(data), _opened(data) as (file, length, padded):
        if is_of_video := isinstance(file, _Track) and file.has_video:
            file.note_times()
        seeks = length is not None and file.seekable() and _SEEKS_EXACTLY.fullmatch(file.subtype)
        if length is None:  # Of a long file only parts are used, and the limit is on those.
            most = _UNKNOWN_LENGTH if isinstance(data, Lazy) else limits.SECONDS * file.samplerate
            length = sum(map(len, _blocks(file, most + 1)))
        found = Header(length, file.samplerate, bool(seeks), padded)
        if isinstance(file, _Track):
            found = found._replace(delay=_delay_of(file, data))
            if is_of_video and length and (clock := file.clock()) is not None:
                return {"header": np.array(found), "clock": clock}
        elif data.startswith((b"RIFF", b"RF64")) and file.subtype in _WIDTHS:
            start, width = containers.start_of_samples(data), _WIDTHS[file.subtype]
            if start + length * file.channels * abs(width) <= len(data) and _is_as_read(
                file,
                found := found._replace(start=start, width=width, channels=file.channels),
                data,
            ):
                return {"header": np.array(found)}
            found = found._replace(width=0)
        return {"header": np.array(found)}


def _is_as_read(file: Any, found: Header, data: Data) -> bool:
    """libsndfile mends some headers that misstate their encoding."""
    first, stop = bytes_of_wav(found, 0, count := min(found.length, 256))
    own = samples_of_wav(found, data[first:stop])
    return np.array_equal(own, mono(file.read(count, "float32")))


def bytes_of_wav(found: Header, start: int, count: int) -> Range:
    size = found.channels * abs(found.width)
    return found.start + start * size, found.start + (start + count) * size


def samples_of_wav(found: Header, data: bytes) -> Array:
    """As libsndfile converts them, in mono."""
    if found.width == 3:
        values = np.zeros((len(data) // 3, 4), np.uint8)
        values[:, 1:] = np.frombuffer(data, np.uint8).reshape(-1, 3)
        stored = values.view("<i4").ravel()
    else:
        stored = np.frombuffer(data, "<f4" if found.width < 0 else f"<i{found.width}")
    samples = stored.astype(np.float32)
    if found.width > 0:
        samples *= np.float32(0.5 ** (8 * stored.itemsize - 1))
    return mono(samples.reshape(-1, found.channels)) if found.channels > 1 else samples


def _delay_of(track: _Track, data: Data) -> int:
    of_video = clips.first_time(data) if track.has_video else None
    if of_video is None or track.first_time is None:
        return 0
    delay: int = round(10**6 * (track.first_time - of_video))
    return delay * (abs(delay) > _ROUNDED_DELAY)


def marks(data: Data, found: Header) -> dict[str, Array]:
    """What `seek_for` needs, from a decode of the whole file. Empty if it cannot be entered.

    A lossy decoder that begins late soon gives the same samples as one that began at the start,
    but need not. So each block has a checksum, and the place that decoding had reached.
    """
    rows = []
    with blaming_storage(data), _opened(data, found, is_listed=True) as (file, stated, _):
        listing, skipped = getattr(file, "listing", None), len(data) - len(_untagged(data))
        if listing is None and file.format not in ("MP3", "OGG"):
            return {}
        if stated is not None and file.seekable():
            file.seek(0)
        # Damage ends the marks, and spoils only the parts that reach it.
        with contextlib.suppress(Exception):
            for block in _exactly(file, found.length, _MARKED):
                place = skipped + file.name.tell() if listing is None else len(listing)
                peak = np.abs(block).argmax()
                rows.append((place, zlib.crc32(block.data), peak, block.view(np.int32)[peak]))
        made = {"marks": np.array(rows, np.int64).reshape(-1, 4)}
        if listing is not None:
            return made | own | file.framing if (own := listing.index()) else {}
        if file.format == "OGG" and skipped:
            return {}
        headers = containers.end_of_ogg_headers(data) if file.format == "OGG" else 0
        return made | {"headers": np.array(headers)}


def seek_for(index: Mapping[str, Array], found: Header, size: int, step: Step) -> Seek | None:
    """For a first step at the stored rate, in a file of this size that has these `marks`."""
    if "marks" not in index:
        return None
    places, headers = index["marks"][:, 0], int(index.get("headers", 0))
    first = min(step.start, found.length - 1) // _MARKED
    stop = -(-min(step.start + step.length, found.length) // _MARKED)
    if stop > len(places):
        return None
    own, tries = index["marks"][first:stop], list[Runs | Range]()
    # A decoder reads ahead of what it has given, by up to a page of Ogg.
    after = np.searchsorted(places, places[stop - 1], "right")
    for seconds in _RUN_UPS:
        before = first - 1 - int(seconds * found.rate) // _MARKED
        for _ in range(1 if "starts" in index else 2):
            before = int(np.searchsorted(places, places[before])) - 1 if before >= 0 else -1
        start = int(places[before]) if before >= 0 else 0
        if "starts" in index:
            end = int(places[after]) if after < len(places) else len(index["starts"])
            tries.append(Runs.of(index, size, [(start, end)]))
        elif start > headers:
            tries.append((start, int(places[after]) if after < len(places) else size))
    values = own[:, 3].astype(np.int32).view(np.float32)
    loudest, length = (
        int(np.abs(values).argmax()),
        min(stop * _MARKED, found.length) - first * _MARKED,
    )
    peak = loudest * _MARKED + int(own[loudest, 2]), float(values[loudest])
    seek = Seek(first * _MARKED, length, own[:, 1].tolist(), peak, tries, headers)
    if "framing" in index and seek.start > _NEAR_SECONDS * found.rate:
        (samples, left_out), runs = index["framing"].tolist(), tries[0]
        assert isinstance(runs, Runs)
        return seek._replace(
            tries=[runs], offset=seek.start + left_out - runs.runs[0].first * samples
        )
    return seek if tries else None


def decode(
    stored: Data, found: Header, steps: Sequence[Step], seek: Seek | None = None
) -> dict[str, Array]:
    """There is at least one step."""
    (first, *later), (length, rate) = steps, found[:2]
    with blaming_storage(stored):
        if seek and (samples := _sought(stored, seek)) is not None:
            steps = [first._replace(start=first.start - seek.start), *later]
            return {"samples": through([samples], rate, steps)}
        with _opened(stored, found) as (file, stated, _):
            can_seek = stated is not None and file.seekable()
            # Otherwise soundfile seeks after each read, which disturbs an MP3's decoder.
            file.seekable = bool
            start, stop = 0, length
            if first.rate == rate:
                stop = min(first.start + first.length, length)
            if can_seek and _SEEKS_EXACTLY.fullmatch(file.subtype):
                if (stop < length or later) and file.format == "FLAC":
                    file.seek(length - 1)  # So that a file that is cut off fails under every crop.
                    next(_exactly(file, 1))
                start = min(first.start, length - 1) if first.rate == rate else 0
            elif isinstance(file, _Track) and first.rate == rate:
                start = file.skip(min(first.start, length - 1))
            if can_seek:  # Even to 0, as soundfile.read does. That moves some Opus files' start.
                file.seek(start)
            steps = [first._replace(start=first.start - start), *later]
            return {"samples": through(_exactly(file, stop - start), rate, steps)}


def _sought(data: Data, seek: Seek) -> Array | None:
    """The samples of its marks, if any try gives them exactly, or but for their noise."""
    place, value = seek.peak
    for samples in (made for each in seek.tries for made in _decodings(data, each, seek.headers)):
        if seek.offset is not None:
            own = samples[seek.offset : seek.offset + seek.length]
            return own if len(own) == seek.length else None
        starts = np.flatnonzero(
            samples[place : max(len(samples) - seek.length + place + 1, 0)] == value
        )
        for start in starts[:_MOST_ALIGNMENTS].tolist():
            own = samples[start : start + seek.length]
            blocks = (own[at : at + _MARKED] for at in range(0, len(own), _MARKED))
            if all(zlib.crc32(a.data) == b for a, b in zip(blocks, seek.checksums, strict=True)):
                return own
    return None


def _decodings(data: Data, where: Runs | Range, headers: int) -> Iterator[Array]:
    """A decoder that begins in the middle may fail on its first packets, or on all."""
    with contextlib.suppress(Exception):
        if isinstance(where, Runs):
            frames = ffmpeg.sound_of(where.decoder(), where.packets(data, where.runs[0]))
            yield np.concatenate([mono(ffmpeg.samples_of(each)) for each in frames])
            return
        part = data[where[0] : where[1]]
        if headers:
            parts: Iterable[bytes] = [containers.as_ogg(data[:headers], part)]
        else:
            coded = containers.mp3_frames(part)
            parts = (b"".join(coded[phase:]) for phase in range(_MP3_PHASES))
        for each in parts:
            with _unheard(), _opened(each) as (file, length, _):
                samples = np.concatenate(list(_blocks(file, length or _UNKNOWN_LENGTH)))
            yield samples


@contextlib.contextmanager
def _unheard() -> Iterator[None]:
    """An MP3's decoder prints a complaint about each frame that refers to one it has not had."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def verify(data: Data) -> dict[str, Array]:
    """Decodes all of it, and keeps none."""
    found = Header(*header(data)["header"].tolist())
    with blaming_storage(data), _opened(data, found) as (file, stated, _):
        if stated is not None and file.seekable():
            file.seek(0)
        return {"blocks": np.array(sum(1 for _ in _exactly(file, found.length)))}


def _untagged(data: Data) -> Data:
    # Taggers put ID3 before any format, and libsndfile copes with that only in some.
    data = with_true_size(part_of(data, containers.after_tags(data)))
    is_mp3 = data[:4] == b"RIFF" and data[12:16] + data[20:22] == _MP3_IN_WAV
    return part_of(data, data.find(b"data") + 8) if is_mp3 else data


@contextlib.contextmanager
def _opened(
    data: Data, found: Header | None = None, is_listed: bool = False
) -> Iterator[tuple[Any, int | None, int]]:
    """Also gives its length, unless only decoding can tell, and what it was padded to.

    A long file whose header has been `found` is not checked again, as that may read all of it.
    """
    library = needed("soundfile", "audio", "audio")
    found = found if isinstance(data, Lazy) else None
    if not found:
        check_is_whole(with_true_size(part_of(data, containers.after_tags(data))))
    data, padded = _untagged(data), 0
    try:
        file = library.SoundFile(as_file(data))
    except library.LibsndfileError:
        file = None
    if file is None:
        with ffmpeg.opened(data, "audio") as stream:
            if stream.container.format.name == "mp3" and not found:  # With padding before it.
                containers.counted(data)  # It raises if that is cut off.
            track = _Track(stream, data, is_listed)
            if not found:
                _check_stated(track, data)
            yield track, None, 0
        return
    try:
        with contextlib.ExitStack() as stack:
            length = stack.enter_context(file).frames
            if file.format == "MP3" and found:
                length, padded = found.length, found.padded
            elif file.format == "MP3" and (counted := containers.counted(data)):
                # libsndfile would stop at its guess.
                length, padded = counted.samples, counted.size * (length < counted.samples)
            if padded:
                longer = spliced(data, Zeros(max(padded - len(data), 0)))
                file = stack.enter_context(library.SoundFile(as_file(longer)))
            if not found:
                _check_stated(file, data)
            yield file, None if length == _UNKNOWN_LENGTH else length, padded
    except library.LibsndfileError as error:
        raise BadMediaError(f"it is cut off or damaged ({error.error_string})") from None


def _check_stated(file: Any, data: Data) -> None:
    """What `check_is_whole` does not know of."""
    sizes = _LOGGED_CUT.findall(file.extra_info) if file.format in ("W64", "AU") else []
    if file.format == "NIST":
        sizes = [(n, file.frames) for n in re.findall(rb"sample_count -i (\d+)", data[:1024])]
    if any(int(stated) > int(found) and not is_placeholder(int(stated)) for stated, found in sizes):
        raise BadMediaError(CUT_OFF)
    at = 0
    while file.format == "FLAC" and (at := data.find(b"fLaC", at + 1)) > 0:
        if _FLAC_START.match(data[at : at + 8]):
            raise BadMediaError("it is several FLAC files end to end; encode it again")


def _blocks(file: Any, most: int, at_once: int = 0) -> Iterator[Array]:
    """In mono."""
    file.seekable, at_once = bool, at_once or max(1, _VALUES_AT_ONCE // file.channels)
    while most and len(block := file.read(min(most, at_once), "float32")):
        most -= len(block)
        if file.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(block).all():
            raise BadMediaError("it has samples that are NaN or infinite")
        yield mono(block)


def _exactly(file: Any, count: int, at_once: int = 0) -> Iterator[Array]:
    for block in _blocks(file, count, at_once):
        count -= len(block)
        yield block
    if count:
        raise BadMediaError(CUT_OFF)


def mono(values: Array) -> Array:
    """The mean of the channels, which come last. NumPy is slow along so short an axis."""
    if values.ndim == 1:
        return values
    mean: Array = sum(values.T[1:], values[:, 0]) / np.float32(values.shape[1])
    return mean


def by_clock(steps: Sequence[Step], found: Header, clock: Array) -> list[Step]:
    """Turns steps that count by the clock into those that begin with the samples as decoded."""
    (first, *later), rate = steps, found.rate
    if first.rate != rate:
        first, later = Step(rate, 0, clocks.length_of(clock)), list(steps)
    if not len(own := clocks.within(clock, first.start, first.length)):
        return [Step(rate, 0, 1), Step(rate, 1, first.length), *later]  # It is all silence.
    start, stop = int(own[0, 1]), int(own[-1, 1] + own[-1, 2])
    own[:, 1] -= start
    return [Step(rate, start, stop - start), Step(rate, 0, first.length, own.tolist()), *later]


def through(blocks: Iterable[Array], rate: int, steps: Sequence[Step]) -> Array:
    for step in steps:
        blocks = clocks.placed(blocks, step.clock) if step.clock else blocks
        blocks = _resampled(blocks, rate, step.rate) if step.rate != rate else blocks
        blocks, rate = _window(blocks, step.start, step.length), step.rate
    made = list(blocks)
    return made[0] if len(made) == 1 else np.concatenate([np.empty(0, np.float32), *made])


def _resampled(blocks: Iterable[Array], rate: int, wanted: int) -> Iterator[Array]:
    stream = needed("soxr", "audio", "Resample").ResampleStream(rate, wanted, 1)
    at_once = max(1, min(_VALUES_AT_ONCE // 16, _VALUES_AT_ONCE * rate // wanted))
    for block in blocks:
        for first in range(0, len(block), at_once):
            yield stream.resample_chunk(block[first : first + at_once])
    yield stream.resample_chunk(np.empty(0, np.float32), last=True)


def _window(blocks: Iterable[Array], start: int, count: int) -> Iterator[Array]:
    """It takes no more blocks than it needs."""
    if start < 0:
        yield (silence := np.zeros(min(-start, count), np.float32))
        start, count = 0, count - len(silence)
    for block in blocks:
        if len(part := block[start : start + count]):
            yield part
        start, count = max(0, start - len(block)), count - len(part)
        if not count:
            return
    yield np.zeros(count, np.float32)
