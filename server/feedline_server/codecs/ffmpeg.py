"""Opens a file's bytes with FFmpeg, and decodes the sound that libsndfile cannot."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator, Mapping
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

DECODING = {"max_pixels": str(limits.FRAME_PIXELS), "threads": "1"}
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
def opened(data: bytes, kind: str, options: Mapping[str, str] = DECODING) -> Iterator[Any]:
    """Gives its first stream of this kind, "audio" or "video"."""
    if _IMAGE.match(data):
        raise UnsuitedMediaError(f'it is an image, not {kind}; declare the field as "image"')
    av = library(kind)
    # Before version 19, a title that is not UTF-8 is an error by default.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        container = av.open(
            io.BytesIO(data), options=dict(options), container_options=_CONFINED, **lenient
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


def _first_stream(container: Any, kind: str) -> Any:
    cover = library(kind).stream.Disposition.attached_pic
    streams = [each for each in container.streams if not each.disposition & cover]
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


def packets_of(stream: Any) -> Iterator[Any]:
    """FFmpeg marks a packet as corrupt if the file ends inside it."""
    packet = None
    for packet in (each for each in stream.container.demux(stream) if each.size):
        yield packet
    if packet is not None and packet.is_corrupt:
        raise BadMediaError(CUT_OFF)


def sound_of(stream: Any) -> Iterator[tuple[int, Array]]:
    """Each frame's rate, and its samples as float32 with the channels last."""
    decoder = stream.codec_context
    # Otherwise a damaged frame passes as noise or silence.
    decoder.options = {"err_detect": "crccheck+explode"} if decoder.name == "flac" else {}
    for packet in packets_of(stream):
        yield from map(_samples_of, decoder.decode(packet))
    yield from map(_samples_of, decoder.decode(None))


def _samples_of(frame: Any) -> tuple[int, Array]:
    if frame.is_corrupt:
        raise BadMediaError("it is damaged: a frame cannot be decoded whole")
    if frame.format.is_planar and frame.layout.nb_channels >= 8:
        # PyAV 17 crashes as it counts so many planes.
        (frame,) = library("audio").AudioResampler(frame.format.packed).resample(frame)
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    samples = values.astype(np.float32)
    if values.dtype.kind != "f":  # A depth such as 20 bits comes in the high bits of its type.
        samples = samples / np.float32(1 << 8 * values.itemsize - 1) - (values.dtype.kind == "u")
    return frame.sample_rate, samples
