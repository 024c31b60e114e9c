"""Video, through FFmpeg. It runs in a job's decoding processes.

Frames are numbered as decoding from the start gives them. Where the packets' times are known to
show that order, only the packets from a key frame to a wanted frame are decoded.
"""

from __future__ import annotations

import bisect
import contextlib
import errno
import itertools
import zlib
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array
from feedline.wire import limits
from feedline_server.codecs import ffmpeg
from feedline_server.codecs.containers import (
    BadMediaError,
    UnsuitedMediaError,
    check_is_whole,
    ends_with_a_full_packet,
)

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".flv", ".wmv")
# As H.273 numbers the ways to store colours.
_UNSPECIFIED, _RESERVED = 2, 3
_COLOURS = {8: "YCgCo", 10: "BT.2020 with constant luminance", 14: "ICtCp"}
# Each packet of these is one frame, unless it is interlaced.
_FRAME_FOR_PACKET = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores", "ffv1", "mpeg2video")
_PLAIN_H264 = ("Constrained Baseline", "Baseline", "Main", "High")
# A smaller packet of MPEG-4 may say only that there is no frame.
_SMALLEST_MPEG4_FRAME = 20
_SQUEEZED = 0.1
_PROGRESSIVE_ORDERS = (0, 1)
# By the signs of a display matrix's four corner terms, the orientation as EXIF numbers it.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class Header(NamedTuple):
    # As stored.
    width: int
    height: int
    orientation: int
    frames: int
    # If not 0, its frames are the packets with the latest times, in that order.
    is_timed: int


def header(data: bytes) -> dict[str, Array]:
    with _opened(data) as (stream, packets):
        decoder = stream.codec_context
        _check_last_frame(stream, packets, data)
        times = [each.pts for each in packets]
        is_first = times and None not in times and times[0] == min(times)
        # A decoder that is given more would decode those too, before it shows the first.
        first = next(_decoded(decoder, packets[:1]), None) if is_first else None
        if (first := first or next(_decoded(decoder, packets), None)) is None:
            raise BadMediaError("it has no frame that can be decoded")
        if is_timed := _is_timed(stream, packets, first):
            count = sum(each.pts >= first.pts and not each.is_discard for each in packets)
        else:
            count = sum(1 for _ in _decoded(decoder, packets))
        found = Header(first.width, first.height, _orientation_of(first), count, is_timed)
        return {"header": np.array(found)}


def decode(
    data: bytes, found: Header, numbers: Sequence[int], region: Sequence[int]
) -> dict[str, Array]:
    """These frames, which ascend, in RGB. The region is x, y, width and height as stored."""
    x, y, width, height = region
    pixels = np.empty((len(numbers), height, width, 3), np.uint8)
    converter = _library().video.reformatter.VideoReformatter()
    with _opened(data) as (stream, packets):
        ways = (_by_time, _by_count) if found.is_timed else (_by_count,)
        for way in ways:
            made, frames = 0, way(stream.codec_context, packets, found, numbers)
            for made, frame in enumerate(frames, 1):
                _check_frame(frame)
                pixels[made - 1] = _rgb_of(frame, found, converter)[y : y + height, x : x + width]
            if made == len(numbers):
                return {"frames": pixels}
    raise BadMediaError(f"it is cut off or damaged: its frame {numbers[made]} cannot be decoded")


def verify(data: bytes) -> dict[str, Array]:
    """Decodes all of it, and keeps none."""
    found, times = Header(*header(data)["header"].tolist()), list[int]()
    with _opened(data) as (stream, packets):
        for frame in _decoded(stream.codec_context, packets):
            _check_frame(frame)
            if not times:
                _rgb_of(frame, found, _library().video.reformatter.VideoReformatter())
            times.append(frame.pts)
    if len(times) != found.frames:
        raise BadMediaError(f"it is damaged: it states {found.frames} frames, and has {len(times)}")
    if found.is_timed and times != sorted(times):
        raise BadMediaError("its frames' times are out of order; encode it again")
    return {"frames": np.array(len(times))}


def _library() -> Any:
    return ffmpeg.library("video")


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[tuple[Any, list[Any]]]:
    """Its first video stream, and that stream's packets."""
    check_is_whole(data)
    # Opening decodes a few frames, to learn what an MP4's header tells by itself.
    probing = ffmpeg.DECODING | ({"skip_frame": "all"} if data[4:8] == b"ftyp" else {})
    with ffmpeg.opened(data, "video", probing) as stream:
        duration = (stream.container.duration or 0) - (stream.container.start_time or 0)
        _check_limits(stream.codec_context, duration / _library().time_base)
        stream.codec_context.options = {"max_pixels": ffmpeg.DECODING["max_pixels"]}
        yield stream, _packets_of(stream)


def _rgb_of(frame: Any, found: Header, converter: Any) -> Array:
    if frame.colorspace == _RESERVED:  # Some encoders write that for "not stated".
        frame.colorspace = _UNSPECIFIED
    try:
        rgb = converter.reformat(frame, found.width, found.height, "rgb24", threads=1)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        colours = _COLOURS.get(frame.colorspace, f"colour space {frame.colorspace} of H.273")
        raise UnsuitedMediaError(
            f"its colours are in {colours}, which FFmpeg's scaler cannot convert to RGB. Convert "
            "them to BT.709 first, as with FFmpeg's zscale filter"
        ) from None
    return np.asarray(rgb.to_ndarray())


def _check_limits(decoder: Any, seconds: float) -> None:
    if decoder.width * decoder.height > limits.FRAME_PIXELS:
        raise BadMediaError(f"its frames are over the limit of {limits.FRAME_PIXELS} pixels")
    if seconds > limits.SECONDS:
        raise BadMediaError(f"it lasts {seconds:.0f} s, and the limit is {limits.SECONDS}")


def _packets_of(stream: Any) -> list[Any]:
    filled = ffmpeg.packets_of(stream)
    # An AVI that was written to a pipe states a number that means nothing.
    stated = 0 if stream.container.format.name == "avi" else stream.frames
    packets = [] if stated > limits.FRAMES else [*itertools.islice(filled, limits.FRAMES + 1)]
    if max(stated, len(packets)) > limits.FRAMES:
        raise BadMediaError(f"it has over {limits.FRAMES} frames, which is the limit")
    return packets


def _check_last_frame(stream: Any, packets: Sequence[Any], data: bytes) -> None:
    """MPEG-TS and MPEG-PS state no sizes, so only decoding shows a cut inside a frame."""
    decoder, form = stream.codec_context, stream.container.format.name
    if form != "mpeg" and not (form == "mpegts" and ends_with_a_full_packet(data, stream.id)):
        return
    tail = packets[max((n for n, each in enumerate(packets) if each.is_keyframe), default=0) :]
    is_cut = any(frame.is_corrupt for frame in _decoded(decoder, tail))
    if tail and decoder.codec.canonical_name == "hevc":
        # Its decoder reads on past the end unawares. A whole frame is the same whatever follows.
        longer = _library().Packet(bytes(tail[-1]) + b"\xaa" * 64)
        plain, other = (
            [zlib.crc32(_luma_of(frame)) for frame in _decoded(decoder, each)]
            for each in (tail, [*tail[:-1], longer])
        )
        is_cut |= plain != other
    if is_cut:
        raise BadMediaError("it is cut off in the middle of a frame")


def _luma_of(frame: Any) -> bytes:
    """Without the padding of its rows."""
    plane = frame.planes[0]
    width = plane.width * -(-frame.format.components[0].bits // 8)
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, :width].tobytes()


def _is_timed(stream: Any, packets: Sequence[Any], first: Any) -> bool:
    decoder, times = stream.codec_context, [each.pts for each in packets]
    if None in times or len(set(times)) < len(times) or first.pts not in times:
        return False
    # Version 17, the last for Python 3.10, does not tell the order of fields.
    if first.interlaced_frame or getattr(decoder, "field_order", 0) not in _PROGRESSIVE_ORDERS:
        return False
    # These formats keep no times of display, so FFmpeg makes them up. It may have done so for a
    # copy too, and then they ascend although the frames are out of order.
    if decoder.has_b_frames and (
        stream.container.format.name in ("avi", "asf", "mpeg") or times == sorted(times)
    ):
        return False
    if _is_joined(packets):
        return False
    if (name := decoder.codec.canonical_name) == "mpeg4":
        return bool(min(each.size for each in packets) >= _SMALLEST_MPEG4_FRAME)
    return name in _FRAME_FOR_PACKET


def _is_joined(packets: Sequence[Any]) -> bool:
    """Where clips were joined, times begin again, or were squeezed to keep them ascending."""
    times = np.array([each.pts for each in packets])
    is_key, gaps = np.array([each.is_keyframe for each in packets]), np.diff(np.sort(times))
    begins_again = (is_key & (times < np.maximum.accumulate(times))).any()
    return bool(begins_again or (len(gaps) and gaps.min() < _SQUEEZED * np.median(gaps)))


def _orientation_of(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    terms = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]
    return _ORIENTATIONS.get(tuple(np.rint(terms / max(np.abs(terms).max(), 1)).tolist()), 1)


def _check_frame(frame: Any) -> None:
    if frame.is_corrupt:
        raise BadMediaError("it is damaged: a frame cannot be decoded whole")


def _decoded(decoder: Any, packets: Sequence[Any], wanted: Container[int] = ()) -> Iterator[Any]:
    """With `wanted` times, it leaves out each other frame that no frame is predicted from."""
    # Only in H.264 does that mark hold for every later frame.
    may_skip = wanted and decoder.codec.canonical_name == "h264"
    if decoder.is_open:
        decoder.flush_buffers()
    for packet in packets:
        decoder.skip_frame = "NONREF" if may_skip and packet.pts not in wanted else "DEFAULT"
        yield from decoder.decode(packet)
    yield from decoder.decode(None)


def _by_count(
    decoder: Any, packets: Sequence[Any], found: Header, numbers: Sequence[int]
) -> Iterator[Any]:
    wanted, frames = set(numbers), itertools.islice(_decoded(decoder, packets), numbers[-1] + 1)
    return (frame for number, frame in enumerate(frames) if number in wanted)


def _by_time(
    decoder: Any, packets: Sequence[Any], found: Header, numbers: Sequence[int]
) -> Iterator[Any]:
    """It stops early if the stream is not as its packets said."""
    shown = sorted((each.pts, place) for place, each in enumerate(packets) if not each.is_discard)
    wanted = [shown[number - found.frames] for number in numbers]
    times, due = {time for time, _ in wanted}, [time for time, _ in reversed(wanted)]
    runs = _runs_for(packets, wanted)
    is_plain = decoder.codec.canonical_name == "h264" and decoder.profile in _PLAIN_H264
    if runs[0].start and not is_plain:
        # The first packet may name an old encoder, whose faults FFmpeg then follows.
        list(_decoded(decoder, packets[:1]))
    for run in runs:
        for place, frame in enumerate(_decoded(decoder, packets[run], times)):
            # A stream that refreshes a part of each frame has key frames that are not whole.
            is_start = not place and run.start and frame.pts == packets[run.start].pts
            if (is_start and frame.pict_type != _library().video.frame.PictureType.I) or (
                frame.pts in times and (frame.is_corrupt or frame.pts != due.pop())
            ):
                return
            if frame.pts in times:
                yield frame


def _runs_for(packets: Sequence[Any], wanted: Sequence[tuple[int, int]]) -> list[slice]:
    """The runs of packets that give the frames with these times and places."""
    keys, runs = [place for place, each in enumerate(packets) if each.is_keyframe], list[slice]()
    spans = []
    for time, place in wanted:
        before = bisect.bisect_right(keys, place)
        # A frame that is shown before its key frame is predicted from earlier ones too.
        while before and packets[keys[before - 1]].pts > time:
            before -= 1
        spans.append((keys[before - 1] if before else 0, place + 1))
    for start, stop in sorted(spans):
        if runs and start <= runs[-1].stop:
            start, stop = runs[-1].start, max(stop, runs.pop().stop)
        runs.append(slice(start, stop))
    return runs
