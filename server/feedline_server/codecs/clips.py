"""Video, through FFmpeg. It runs in a job's decoding processes.

Frames are numbered as decoding from the start gives them. A file's index has each frame's time and
packet, so only the packets from a key frame to a wanted frame are read and decoded.
"""

from __future__ import annotations

import array
import contextlib
import errno
import itertools
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.fields import Array
from feedline.wire import limits
from feedline_server.codecs import ffmpeg
from feedline_server.codecs.containers import (
    BadMediaError,
    UnsuitedMediaError,
    blaming_storage,
    check_is_whole,
    ends_with_a_full_packet,
    hollowed,
)
from feedline_server.codecs.packets import Listing, Runs
from feedline_server.storage.blocks import reused
from feedline_server.storage.long_files import Data, Lazy

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".flv", ".wmv")
# As H.273 numbers the ways to store colours.
_UNSPECIFIED, _RESERVED = 2, 3
_COLOURS = {8: "YCgCo", 10: "BT.2020 with constant luminance", 14: "ICtCp"}
# Each packet of these is one frame, unless it is interlaced.
_FRAME_FOR_PACKET = ("h264", "hevc", "vp9", "av1", "mjpeg", "prores", "ffv1", "mpeg2video")
_PLAIN_H264 = ("Constrained Baseline", "Baseline", "Main", "High")
# These state in their own packets all that decides a frame's colours.
_SELF_DESCRIBING = ("h264", "hevc")
_NAMING_ENCODERS = ("mpeg4", "mpeg2video")
_CHROMA_PLACES = 7
# Of a long file: six days at 30 frames a second.
_MOST_INDEXED = 1 << 24
# An MP4 of this size is listed from its header, which may mark key frames less well than FFmpeg.
_SMALLEST_HOLLOWED = 16 << 20
# The seconds of sound after the last frame that a span may reach into.
_LONGEST_OVERHANG = 2
_NO_TIME, _USUAL_RATE = -(1 << 63), 25
# A smaller packet of MPEG-4 may say only that there is no frame.
_SMALLEST_MPEG4_FRAME = 20
_SQUEEZED, _SQUEEZED_SECONDS = 0.1, 0.0021
# In seconds. Rounded times make gaps differ this much, and a frame that lasts longer is a slide.
_UNEVEN_GAPS, _LONGEST_STEADY = 0.0021, 1.01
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


class Seek(NamedTuple):
    """How to decode some frames from their own packets."""

    runs: Runs
    # Of each frame: its packet's number, and its checksum if the index has those.
    places: list[int]
    checksums: list[int]


class _Packets(NamedTuple):
    listing: Listing
    times: Array
    is_key: Array
    is_discarded: Array
    smallest: int


def index(data: Data) -> dict[str, Array]:
    """Its Header, `seconds`, `is_steady`, and `times` from its first frame to each and the end."""
    with blaming_storage(data):
        check_is_whole(data)
        with _opened(data) as stream:
            rest = ffmpeg.packets_of(stream)
            head, first = _first_frame(stream, rest)
            packets = _from_header(stream, data) or _listed(
                stream, itertools.chain(head, rest), data
            )
            is_timed, tick = _is_timed(stream, packets, first), float(stream.time_base)
            rate = float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
            with_sound = _end_with_sound(stream, first)
            is_plain = stream.codec_context.codec.canonical_name in _SELF_DESCRIBING
            needs_first = _needs_first_packet(stream.codec_context)
        checksums = np.empty(0, np.uint32)
        if is_timed:
            shown = np.flatnonzero((packets.times >= first.pts) & ~packets.is_discarded)
            shown, order = shown[np.argsort(packets.times[shown])], packets.times
        else:
            shown, checksums = _as_decoded(data)
            order = np.full(len(packets.times), -1)
            order[shown[shown >= 0]] = np.flatnonzero(shown >= 0)
        found = Header(first.width, first.height, _orientation_of(first), len(shown))
        made = {"header": np.array(found), "times": _times_of(packets, shown, tick, rate)}
        gaps = np.diff(made["times"])
        made["is_steady"] = np.array(np.ptp(gaps) <= _UNEVEN_GAPS and gaps[0] <= _LONGEST_STEADY)
        made["seconds"] = np.array(
            max(made["times"][-1], min(with_sound, made["times"][-1] + _LONGEST_OVERHANG))
        )
        if not (is_timed or (len(checksums) and (np.diff(np.sort(shown), prepend=-1) > 0).all())):
            return made
        made |= {"shown": shown.astype(np.int32), "keys": _keys_for(shown, order, packets.is_key)}
        made |= {"checksums": checksums, "needs_first": np.array(needs_first)}
        for place in range(_CHROMA_PLACES):  # A container may state it, and PyAV does not tell.
            packets.listing.coding["options"]["chroma_sample_location"] = str(place)
            whole = made | packets.listing.index()
            if is_plain or "starts" not in whole or _gives(data, whole, first):
                return whole
        return made


def seek_for(found: Mapping[str, Array], size: int, numbers: Array) -> Seek | None:
    """For these frames of a file with this index and size. None if it cannot seek."""
    if "starts" not in found:
        return None
    places, runs = found["shown"][numbers].tolist(), list[tuple[int, int]]()
    checksums = found["checksums"][numbers].tolist() if len(found["checksums"]) else []
    # An interlaced frame may have its second field in the next packet.
    stops = (min(place + 1 + bool(checksums), len(found["starts"])) for place in places)
    for start, stop in sorted(zip(found["keys"][numbers].tolist(), stops, strict=True)):
        if runs and start <= runs[-1][1]:
            start, stop = runs[-1][0], max(stop, runs.pop()[1])
        runs.append((start, stop))
    runs = [(0, 1)] * bool(found["needs_first"] and runs[0][0]) + runs
    return Seek(Runs.of(found, size, runs), places, checksums)


def decode(
    data: Data, found: Header, numbers: Sequence[int], region: Sequence[int], seek: Seek | None
) -> dict[str, Array]:
    """These frames, which ascend, in RGB. The region is x, y, width and height as stored."""
    x, y, width, height = region
    pixels = reused(len(numbers) * height * width * 3, np.uint8).reshape(-1, height, width, 3)
    converter = _library().video.reformatter.VideoReformatter()
    with blaming_storage(data):
        for frames in _by_seeking(data, seek), _by_count(data, numbers):
            made = 0
            for made, frame in enumerate(frames, 1):
                _check_frame(frame)
                pixels[made - 1] = _rgb_of(frame, found, converter)[y : y + height, x : x + width]
            if made == len(numbers):
                return {"frames": pixels}
    raise BadMediaError(f"it is cut off or damaged: its frame {numbers[made]} cannot be decoded")


def verify(data: Data) -> dict[str, Array]:
    """Decodes all of it, and keeps none."""
    made, places = index(data), list[int]()
    found = Header(*made["header"].tolist())
    with blaming_storage(data), _opened(data) as stream:
        for frame in _numbered_frames(stream):
            _check_frame(frame)
            if not places:
                _rgb_of(frame, found, _library().video.reformatter.VideoReformatter())
            places.append(frame.pts)
    if len(places) != found.frames:
        raise BadMediaError(
            f"it is damaged: it states {found.frames} frames, and has {len(places)}"
        )
    if "shown" in made and places != made["shown"].tolist():
        raise BadMediaError("its frames' times are out of order; encode it again")
    return {"frames": np.array(len(places))}


def first_time(data: Data) -> float | None:
    """Of its first frame, by the file's clock. Its stream may begin earlier."""
    with contextlib.suppress(BadMediaError), _opened(data) as stream:
        return ffmpeg.time_of(_first_frame(stream, ffmpeg.packets_of(stream))[1], stream)
    return None


def length_of(data: Data) -> tuple[int, float]:
    """About how many frames it has, and their rate."""
    with _opened(data) as stream:
        rate = float(stream.average_rate or stream.guessed_rate or 0)
        if isinstance(data, Lazy) and (duration := stream.duration):
            return round(duration * stream.time_base * rate), rate
        return sum(not each.is_discard for each in ffmpeg.packets_of(stream)), rate


def _library() -> Any:
    return ffmpeg.library("video")


@contextlib.contextmanager
def _opened(data: Data) -> Iterator[Any]:
    """Its first video stream."""
    probing = ffmpeg.WITHOUT_FRAMES if data[4:8] == b"ftyp" else ffmpeg.DECODING
    with ffmpeg.opened(data, "video", probing) as stream:
        duration = (stream.container.duration or 0) - (stream.container.start_time or 0)
        # Of a long file only parts are decoded, and the limit is on those.
        seconds = 0 if isinstance(data, Lazy) else duration / _library().time_base
        _check_limits(stream.codec_context, seconds)
        stream.codec_context.options = {"max_pixels": ffmpeg.DECODING["max_pixels"]}
        yield stream


def _first_frame(stream: Any, packets: Iterator[Any]) -> tuple[list[Any], Any]:
    """Also gives the packets that it has taken."""

    def taken() -> Iterator[Any]:
        yield from head.copy()
        for packet in itertools.islice(packets, limits.FRAMES):
            head.append(packet)
            yield packet

    head = list(itertools.islice(packets, 32))
    times, decoder = [each.pts for each in head], stream.codec_context
    is_first = times and None not in times and times[0] == min(times)
    # A decoder that is given more would decode those too, before it shows the first.
    first = next(_decoded(decoder, head[:1]), None) if is_first else None
    if (first := first or next(_decoded(decoder, taken()), None)) is None:
        raise BadMediaError("it has no frame that can be decoded")
    return head, first


def _listed(stream: Any, packets: Iterable[Any], data: Data, is_hollow: bool = False) -> _Packets:
    listing, tail = Listing(stream, None if is_hollow else data), list[Any]()
    times, flags, smallest = array.array("q"), bytearray(), len(data)
    form, most = stream.container.format.name, limits.FRAMES
    most = _MOST_INDEXED if isinstance(data, Lazy) else most
    # An AVI that was written to a pipe states a number that means nothing.
    stated = 0 if form == "avi" else stream.frames
    for packet in () if stated > most else itertools.islice(packets, most + 1):
        listing.add(packet)
        times.append(_NO_TIME if packet.pts is None else packet.pts)
        flags += bytes([packet.is_keyframe, packet.is_discard])
        smallest = min(smallest, packet.size)
        if form in ("mpeg", "mpegts"):
            tail = [] if packet.is_keyframe else tail
            tail.append(packet)
    if max(stated, len(listing)) > most:
        raise BadMediaError(f"it has over {most} frames, which is the limit")
    _check_last_frame(stream, tail, data)
    is_key, is_discarded = np.frombuffer(flags, bool).reshape(-1, 2).T
    return _Packets(listing, np.array(times, np.int64), is_key, is_discarded, smallest)


def _from_header(stream: Any, data: Data) -> _Packets | None:
    """A long MP4's header lists its packets, so their bytes need not be fetched."""
    if not isinstance(data, Lazy) or len(data) < _SMALLEST_HOLLOWED:
        return None
    if stream.codec_context.codec.canonical_name not in _SELF_DESCRIBING:
        return None
    if (hollow := hollowed(data)) is None:
        return None
    with ffmpeg.opened(hollow, "video", ffmpeg.WITHOUT_FRAMES, is_parsed=False) as own:
        packets = _listed(stream, ffmpeg.packets_of(own), data, is_hollow=True)
    return None if packets.is_key.all() else packets  # Or the header may just mark none.


def _end_with_sound(stream: Any, first: Any) -> float:
    """Annotations go by the file's duration, and its sound may outlast its frames."""
    container, unit = stream.container, _library().time_base
    if (
        not (container.streams.audio and container.duration)
        or (time := ffmpeg.time_of(first, stream)) is None
    ):
        return 0
    # Matroska counts its duration from 0, and the others from their start.
    start = 0 if "matroska" in container.format.name else container.start_time or 0
    return float((start + container.duration) / unit - time)


def _needs_first_packet(decoder: Any) -> bool:
    """It may name an old encoder, whose faults FFmpeg then follows."""
    name = decoder.codec.canonical_name
    return decoder.profile not in _PLAIN_H264 if name == "h264" else name in _NAMING_ENCODERS


def _numbered_frames(stream: Any) -> Iterator[Any]:
    """From the start. Each has its packet's number for its time."""

    def numbered() -> Iterator[Any]:
        for number, packet in enumerate(ffmpeg.packets_of(stream)):
            packet.pts = number
            yield packet

    return _decoded(stream.codec_context, numbered())


def _as_decoded(data: Data) -> tuple[Array, Array]:
    """Each frame's packet, or -1, and its checksum, by which a seek is then known to be right."""
    places, checksums = array.array("q"), array.array("I")
    with _opened(data) as stream:
        for frame in _numbered_frames(stream):
            places.append(-1 if frame.pts is None else frame.pts)
            if frame.format.name.startswith("yuv"):
                checksums.append(_checksum_of(frame))
    has_all = len(checksums) == len(places)
    return np.array(places, np.int64), np.array(checksums if has_all else [], np.uint32)


def _times_of(packets: _Packets, shown: Array, tick: float, rate: float) -> Array:
    """Frames whose stated times make no sense are taken to come at the stated rate."""
    stated = np.sort(packets.times[shown])
    if shown.min() < 0 or stated[0] == _NO_TIME or _begins_again(packets):
        return np.arange(len(shown) + 1) / rate
    times = (stated - stated[0]) * tick
    return np.append(times, times[-1] + (np.median(np.diff(times)) if len(times) > 1 else 1 / rate))


def _keys_for(shown: Array, order: Array, is_key: Array) -> Array:
    """The packet that decoding begins at, for each frame. `order` ascends as frames are shown."""
    keys = np.union1d([0], np.flatnonzero(is_key))
    chosen = np.searchsorted(keys, shown, "right") - 1
    # A frame that is shown before its key frame is predicted from earlier ones too.
    while (is_early := (chosen > 0) & (order[keys[chosen]] > order[shown])).any():
        chosen -= is_early
    return keys[chosen].astype(np.int32)


def _gives(data: Data, found: Mapping[str, Array], first: Any) -> bool:
    """Whether a decoder that has not seen the container makes the same of the first frame."""
    header = Header(*found["header"].tolist())
    converter = _library().video.reformatter.VideoReformatter()
    with contextlib.suppress(BadMediaError):
        for own in _by_seeking(data, seek_for(found, len(data), np.array([0]))):
            return np.array_equal(
                _rgb_of(own, header, converter), _rgb_of(first, header, converter)
            )
    return False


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


def _check_last_frame(stream: Any, tail: Sequence[Any], data: Data) -> None:
    """MPEG-TS and MPEG-PS state no sizes, so only decoding shows a cut inside a frame.

    `tail` is the packets from the last key frame on.
    """
    decoder, form = stream.codec_context, stream.container.format.name
    if form != "mpeg" and not (form == "mpegts" and ends_with_a_full_packet(data, stream.id)):
        return
    is_cut = any(frame.is_corrupt for frame in _decoded(decoder, tail))
    if tail and decoder.codec.canonical_name == "hevc":
        # Its decoder reads on past the end unawares. A whole frame is the same whatever follows.
        longer = _library().Packet(bytes(tail[-1]) + b"\xaa" * 64)
        plain, other = (
            [_checksum_of(frame) for frame in _decoded(decoder, each)]
            for each in (tail, [*tail[:-1], longer])
        )
        is_cut |= plain != other
    if is_cut:
        raise BadMediaError("it is cut off in the middle of a frame")


def _checksum_of(frame: Any) -> int:
    """Of its luma, without the padding of its rows."""
    plane = frame.planes[0]
    width = plane.width * -(-frame.format.components[0].bits // 8)
    return zlib.crc32(np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, :width].tobytes())


def _is_timed(stream: Any, packets: _Packets, first: Any) -> bool:
    """Whether its frames are the packets with the latest times, in that order."""
    decoder, times = stream.codec_context, packets.times
    if times.min() == _NO_TIME or len(np.unique(times)) < len(times) or first.pts not in times:
        return False
    # Version 17, the last for Python 3.10, does not tell the order of fields.
    if first.interlaced_frame or getattr(decoder, "field_order", 0) not in _PROGRESSIVE_ORDERS:
        return False
    # These formats keep no times of display, so FFmpeg makes them up. It may have done so for a
    # copy too, and then they ascend although the frames are out of order.
    if decoder.has_b_frames and (
        stream.container.format.name in ("avi", "asf", "mpeg") or (np.diff(times) > 0).all()
    ):
        return False
    # Where clips were joined, times begin again, or were squeezed to keep them ascending.
    gaps = np.diff(np.sort(times[~packets.is_discarded])) * float(stream.time_base)
    is_squeezed = len(gaps) and gaps.min() < min(_SQUEEZED * np.median(gaps), _SQUEEZED_SECONDS)
    if _begins_again(packets) or (is_squeezed and decoder.has_b_frames):
        return False
    if (name := decoder.codec.canonical_name) == "mpeg4":
        return packets.smallest >= _SMALLEST_MPEG4_FRAME
    return name in _FRAME_FOR_PACKET


def _begins_again(packets: _Packets) -> bool:
    is_key = packets.is_key & (packets.times != _NO_TIME) & ~packets.is_discarded
    latest = np.maximum.accumulate(np.where(packets.is_discarded, _NO_TIME, packets.times))
    return bool((is_key & (packets.times < latest)).any())


def _orientation_of(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    terms = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]]
    return _ORIENTATIONS.get(tuple(np.rint(terms / max(np.abs(terms).max(), 1)).tolist()), 1)


def _check_frame(frame: Any) -> None:
    if frame.is_corrupt:
        raise BadMediaError("it is damaged: a frame cannot be decoded whole")


def _decoded(decoder: Any, packets: Iterable[Any], wanted: Container[int] = ()) -> Iterator[Any]:
    """With `wanted` times, it leaves out each other frame that no frame is predicted from."""
    # Only in H.264 does that mark hold for every later frame.
    may_skip = wanted and decoder.codec.canonical_name == "h264"
    if decoder.is_open:
        decoder.flush_buffers()
    has_begun = False
    for packet in packets:
        has_begun |= packet.is_keyframe
        decoder.skip_frame = "NONREF" if may_skip and packet.pts not in wanted else "DEFAULT"
        try:
            yield from decoder.decode(packet)
        except _library().InvalidDataError:
            if has_begun:  # A recorded broadcast begins with frames that cannot be decoded.
                raise
    yield from decoder.decode(None)


def _by_count(data: Data, numbers: Sequence[int]) -> Iterator[Any]:
    if numbers[-1] >= limits.FRAMES:
        raise UnsuitedMediaError(
            f"its frame {numbers[-1]} can only be decoded from its start, and the limit is "
            f"{limits.FRAMES} frames; encode it again as H.264 in MP4"
        )
    wanted = set(numbers)
    with _opened(data) as stream:
        frames = _decoded(stream.codec_context, ffmpeg.packets_of(stream))
        for number, frame in enumerate(itertools.islice(frames, numbers[-1] + 1)):
            if number in wanted:
                yield frame


def _by_seeking(data: Data, seek: Seek | None) -> Iterator[Any]:
    """It stops early if the stream is not as its index said."""
    if seek is None:
        return
    av, wanted, made = _library(), set(seek.places), 0
    with contextlib.suppress(av.FFmpegError, BadMediaError):
        decoder = seek.runs.decoder()
        for run in seek.runs.runs:
            packets = seek.runs.packets(data, run)
            for count, frame in enumerate(
                _decoded(decoder, packets, () if seek.checksums else wanted)
            ):
                # A stream that refreshes a part of each frame has key frames that are not whole.
                is_start = not count and run.first and frame.pts == run.first
                if is_start and frame.pict_type != av.video.frame.PictureType.I:
                    return
                if frame.pts not in wanted:
                    continue
                if frame.is_corrupt or [frame.pts] != seek.places[made : made + 1]:
                    return
                if seek.checksums and _checksum_of(frame) != seek.checksums[made]:
                    return
                made += 1
                yield frame
