"""Sound, a block at a time, through soxr and libsndfile or FFmpeg. Workers decode in a child."""

from __future__ import annotations

import contextlib
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import needed
from feedline.fields import Array
from feedline.wire import limits
from feedline_server.codecs import containers, ffmpeg
from feedline_server.codecs.containers import (
    CUT_OFF,
    BadMediaError,
    check_is_whole,
    is_placeholder,
    with_true_size,
)

_LOSSLESS = (".wav", ".flac", ".aif", ".aiff", ".au", ".sph")
SUFFIXES = (*_LOSSLESS, ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac")
_VALUES_AT_ONCE = 1 << 20
_MP3_IN_WAV = b"fmt U\0"
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_UNKNOWN_LENGTH = (1 << 63) - 1
# In any other encoding, a sample depends on where decoding began.
_SEEKS_EXACTLY = re.compile(r"PCM_.*|FLOAT|DOUBLE|ULAW|ALAW")
_LOGGED_CUT = re.compile(r"^ *(?:riff|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)


class Step(NamedTuple):
    """Resamples to `rate` if it differs, and keeps `length` samples from `start`, or silence."""

    rate: int
    start: int
    length: int


class _Track:
    """Sound that only FFmpeg decodes, with as much of a SoundFile as this module uses."""

    subtype, channels = "FLOAT", 1

    def __init__(self, stream: Any, data: bytes) -> None:
        self.format = "FLAC" if stream.container.format.name == "flac" else "other"
        # Of these formats, only FLAC states its length exactly.
        self._due = int.from_bytes(data[21:26], "big") % (1 << 36) if self.format == "FLAC" else 0
        if stream.container.format.name == "mp3":  # With padding before it.
            containers.counted(data)  # It raises if that is cut off.
        frames = ffmpeg.sound_of(stream)
        # A header may state half the rate that HE-AAC decodes to.
        if (first := next(frames, None)) is None:
            raise BadMediaError("it holds no sound")
        self.samplerate = first[0]
        self._frames, self._rest = itertools.chain([first], frames), np.empty(0, np.float32)

    def read(self, count: int, dtype: str) -> Array:
        """In mono."""
        parts, held = [self._rest], len(self._rest)
        while held < count and (frame := next(self._frames, None)):
            rate, samples = frame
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


def header(data: bytes) -> dict[str, Array]:
    with _opened(data) as (file, length):
        if length is None:
            length = sum(map(len, _blocks(file, limits.SECONDS * file.samplerate + 1)))
        return {"header": np.array([length, file.samplerate])}


def decode(stored: bytes, length: int, rate: int, steps: Sequence[Step]) -> dict[str, Array]:
    """`length` and `rate` are as stored. There is at least one step."""
    first, *later = steps
    with _opened(stored) as (file, stated):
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
        if can_seek:  # Even to 0, as soundfile.read does. That moves the start of some Opus files.
            file.seek(start)
        steps = [first._replace(start=first.start - start), *later]
        return {"samples": through(_exactly(file, stop - start), rate, steps)}


def verify(data: bytes) -> dict[str, Array]:
    """Decodes all of it, and keeps none."""
    length = int(header(data)["header"][0])
    with _opened(data) as (file, stated):
        if stated is not None and file.seekable():
            file.seek(0)
        return {"blocks": np.array(sum(1 for _ in _exactly(file, length)))}


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[tuple[Any, int | None]]:
    """Also gives its length, unless only decoding can tell."""
    library = needed("soundfile", "audio", "audio")
    # Taggers put ID3 before any format, and libsndfile copes with that only in some.
    check_is_whole(data := with_true_size(data[containers.after_tags(data) :]))
    if data[:4] == b"RIFF" and data[12:16] + data[20:22] == _MP3_IN_WAV:
        data = data[data.find(b"data") + 8 :]
    try:
        file = library.SoundFile(io.BytesIO(data))
    except library.LibsndfileError:
        file = None
    if file is None:
        with ffmpeg.opened(data, "audio") as stream:
            _check_stated(track := _Track(stream, data), data)
            yield track, None
        return
    try:
        with contextlib.ExitStack() as stack:
            length = stack.enter_context(file).frames
            if file.format == "MP3" and (found := containers.counted(data)):
                if length < found.samples:  # libsndfile would stop at its guess.
                    longer = io.BytesIO(data.ljust(found.size, b"\0"))
                    file = stack.enter_context(library.SoundFile(longer))
                length = found.samples
            _check_stated(file, data)
            yield file, None if length == _UNKNOWN_LENGTH else length
    except library.LibsndfileError as error:
        raise BadMediaError(f"it is cut off or damaged ({error.error_string})") from None


def _check_stated(file: Any, data: bytes) -> None:
    """What `check_is_whole` does not know of."""
    sizes = _LOGGED_CUT.findall(file.extra_info) if file.format in ("W64", "AU") else []
    if file.format == "NIST":
        sizes = [(n, file.frames) for n in re.findall(rb"sample_count -i (\d+)", data[:1024])]
    if any(int(stated) > int(found) and not is_placeholder(int(stated)) for stated, found in sizes):
        raise BadMediaError(CUT_OFF)
    if file.format == "FLAC" and _FLAC_START.search(data, 1):
        raise BadMediaError("it is several FLAC files end to end; encode it again")


def _blocks(file: Any, most: int) -> Iterator[Array]:
    """In mono."""
    file.seekable, at_once = bool, max(1, _VALUES_AT_ONCE // file.channels)
    while most and len(block := file.read(min(most, at_once), "float32")):
        most -= len(block)
        if file.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(block).all():
            raise BadMediaError("it has samples that are NaN or infinite")
        yield mono(block)


def _exactly(file: Any, count: int) -> Iterator[Array]:
    for block in _blocks(file, count):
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


def through(blocks: Iterable[Array], rate: int, steps: Sequence[Step]) -> Array:
    for step in steps:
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
    for block in blocks:
        if len(part := block[start : start + count]):
            yield part
        start, count = max(0, start - len(block)), count - len(part)
        if not count:
            return
    yield np.zeros(count, np.float32)
