"""Opens a file's bytes with FFmpeg, and decodes the sound that libsndfile cannot."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline.errors import needed
from feedline.fields import Array
from feedline.wire import limits
from feedline_server.codecs.containers import (
    CUT_OFF,
    BadMediaError,
    UnsuitedMediaError,
    has_whole_packets,
)
from feedline_server.storage.long_files import Data, as_file

DECODING = {"max_pixels": str(limits.FRAME_PIXELS), "threads": "1"}
# Opening decodes a few frames, to learn what some headers tell by themselves.
WITHOUT_FRAMES = DECODING | {"skip_frame": "all"}
# None of these formats is a playlist, and with no protocol none can open a file or an address.
_CONFINED = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,"
    "aac,ac3,eac3,aiff,amr,au,caf,flac,mp3,nistsphere,ogg,w64,wav,wv",
    "protocol_whitelist": "none",
}
_IMAGE = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}", re.DOTALL)
_FORMATS = {"audio": "sound in WAV, FLAC, MP3, M4A", "video": "video in MP4, WebM, AVI"}


def library(kind: str) -> Any:
    return needed("av", kind, kind)


@contextlib.contextmanager
def opened(
    data: Data,
    kind: str,
    options: Mapping[str, str] = DECODING,
    form: str | None = None,
    is_parsed: bool = True,
) -> Iterator[Any]:
    """Gives its first stream of this kind, "audio" or "video". `form` names its container."""
    if _IMAGE.match(data[:16]):
        raise UnsuitedMediaError(f'it is an image, not {kind}; declare the field as "image"')
    av = library(kind)
    # Before version 19, a title that is not UTF-8 is an error by default.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    confined = _CONFINED | ({} if is_parsed else {"fflags": "+noparse+nofillin"})
    try:
        container = av.open(
            as_file(data), format=form, options=dict(options), container_options=confined, **lenient
        )
    except av.FFmpegError as error:
        raise BadMediaError(
            f"it is cut off, or is not {_FORMATS[kind]} or the like ({error.strerror})"
        ) from None
    with container:
        if container.format.name == "mpegts" and not has_whole_packets(data):
            raise BadMediaError(CUT_OFF)
        try:
            yield _first_stream(container, kind)
        except av.FFmpegError as error:
            raise BadMediaError(f"it is cut off or damaged ({error.strerror})") from None


def streams_of(container: Any) -> list[Any]:
    """A cover's picture is no video."""
    cover = library("video").stream.Disposition.attached_pic
    return [each for each in container.streams if not each.disposition & cover]


def _first_stream(container: Any, kind: str) -> Any:
    streams = streams_of(container)
    stream = next((each for each in streams if each.type == kind), None)
    other = "video" if kind == "audio" else "audio"
    if stream is None and any(each.type == other for each in streams):
        raise UnsuitedMediaError(
            f'it has {other} and no {kind}. To read what it has, declare the field as "{other}", '
            f"or use {other.title()}Folder"
        )
    if stream is None or stream.codec_context is None:
        raise BadMediaError(f"it has no {kind} stream that FFmpeg can decode")
    stream.codec_context.thread_count = 1
    return stream


def time_of(frame: Any, stream: Any) -> float | None:
    """In PyAV 17, a frame that a flush has given does not know its own."""
    return None if frame.pts is None else float(frame.pts * stream.time_base)


def packets_of(stream: Any) -> Iterator[Any]:
    """FFmpeg marks a packet as corrupt if the file ends inside it."""
    packet = None
    for packet in (each for each in stream.container.demux(stream) if each.size):
        yield packet
    if packet is not None and packet.is_corrupt:
        raise BadMediaError(CUT_OFF)


def sound_of(decoder: Any, packets: Iterable[Any]) -> Iterator[Any]:
    """Its frames."""
    # Otherwise a damaged frame passes as noise or silence.
    decoder.options = {"err_detect": "crccheck+explode"} if decoder.name == "flac" else {}
    for packet in packets:
        yield from decoder.decode(packet)
    yield from decoder.decode(None)


def samples_of(frame: Any) -> Array:
    """As float32, with the channels last."""
    if frame.is_corrupt:
        raise BadMediaError("it is damaged: a frame cannot be decoded whole")
    if frame.format.is_planar and frame.layout.nb_channels >= 8:
        # PyAV 17 crashes as it counts so many planes.
        (frame,) = library("audio").AudioResampler(frame.format.packed).resample(frame)
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    samples: Array = values.astype(np.float32)
    if values.dtype.kind != "f":  # A depth such as 20 bits comes in the high bits of its type.
        samples = samples / np.float32(1 << 8 * values.itemsize - 1) - (values.dtype.kind == "u")
    return samples
