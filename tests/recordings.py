"""Made-up sound and video."""

import io
import json
from fractions import Fraction

import av
import numpy as np
import soundfile

import feedline as fl
from support import picture, write_files

B_FRAMES = {"g": 12, "x264-params": "bframes=3:b-adapt=0:scenecut=0"}
UNEVEN = np.cumsum(np.arange(60) % 7 + 1).tolist()
# Each clip's options, and whether a frame can be found without decoding all before it.
CLIPS = {
    "B-frames": (B_FRAMES, True),
    "open groups": ({"g": 12, "x264-params": "bframes=3:b-adapt=0:open-gop=1"}, True),
    "refreshed in parts": ({"g": 12, "x264-params": "intra-refresh=1"}, False),
    "a variable rate": (B_FRAMES | {"times": UNEVEN}, True),
    "a late start": (B_FRAMES | {"times": range(500, 560), "form": "matroska"}, True),
    "an edit list": (B_FRAMES | {"times": range(-7, 53)}, True),
    "fragments": (B_FRAMES | {"container_options": {"movflags": "frag_keyframe+empty_moov"}}, True),
    "4:4:4": (B_FRAMES | {"pix_fmt": "yuv444p"}, True),
    "10 bits": (B_FRAMES | {"pix_fmt": "yuv420p10le"}, True),
    "interlaced": ({"g": 12, "x264-params": "interlaced=1"}, True),
    "MPEG-TS": (B_FRAMES | {"form": "mpegts"}, True),
    "H.264 in AVI": (B_FRAMES | {"form": "avi"}, True),
    "HEVC": ({"codec": "libx265", "g": 12, "x265-params": "log-level=0:b-adapt=0"}, True),
    "VP9": ({"codec": "libvpx-vp9", "form": "webm", "g": 12}, True),
    "VP8": ({"codec": "libvpx", "form": "webm", "g": 12}, True),
    "MPEG-4": ({"codec": "mpeg4", "form": "avi"}, True),
    "MPEG-4 with B-frames": ({"codec": "mpeg4", "form": "avi", "bf": 2}, True),
    "MPEG-2": ({"codec": "mpeg2video", "form": "mpegts", "bf": 2}, True),
    "FLV": (B_FRAMES | {"form": "flv"}, True),
    "WMV": ({"codec": "wmv2", "form": "asf"}, False),
    "Motion JPEG": ({"codec": "mjpeg", "form": "avi", "pix_fmt": "yuvj420p"}, True),
}


def numbers_of(frames, whole):
    return [next(n for n, each in enumerate(whole) if np.array_equal(each, f)) for f in frames]


def noise(seed, length, channels=1):
    """With a tone in it, so that lossy formats keep something."""
    hiss = np.random.default_rng(seed).normal(0, 0.05, (length, channels))
    return (hiss + 0.3 * np.sin(np.arange(length) / (3 + seed % 7))[:, None]).astype(np.float32)


def recording(samples, rate=16000, form="FLAC", subtype=None, **options):
    soundfile.write(stream := io.BytesIO(), samples, rate, subtype, format=form, **options)
    return stream.getvalue()


def heard(data):
    """What soundfile makes of a file, in mono."""
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].mean(axis=1)


class Pipe:
    """A writer cannot go back in it to state a size."""

    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += bytes(data)
        return len(data)

    def getvalue(self):
        return self.data


def track(samples, form="ipod", codec="aac", rate=16000, stream=None, **options):
    """Sound as FFmpeg writes it."""
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[samples.shape[1]]
    with av.open(stream := stream or io.BytesIO(), "w", form) as out:
        audio = out.add_stream(
            codec, rate, {n: str(each) for n, each in options.items()}, layout=layout
        )
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        out.mux([*audio.encode(frame), *audio.encode()])
    return stream.getvalue()


def played(data):
    """What FFmpeg makes of a file's sound, in mono."""
    with av.open(io.BytesIO(data)) as container:
        convert = av.AudioResampler("flt").resample
        frames = [each for frame in container.decode(audio=0) for each in convert(frame)]
        return np.concatenate([f.to_ndarray().reshape(f.samples, -1).mean(axis=1) for f in frames])


def clip(
    frames,
    width=64,
    height=48,
    *,
    seed=0,
    form="mp4",
    codec="libx264",
    pix_fmt="yuv420p",
    times=None,
    rate=25,
    turn=None,
    container_options=None,
    stream=None,
    **options,
):
    """A picture that slides. `times` count frames at `rate`, and `turn` is a display rotation."""
    stream, wide = stream or io.BytesIO(), picture(seed, width + frames, height)
    with av.open(stream, "w", form, container_options=container_options or {}) as container:
        video = container.add_stream(codec, rate, {n: str(each) for n, each in options.items()})
        encoder = video.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, pix_fmt
        if turn:
            video.set_display_rotation(turn[0], hflip=turn[1])
        for number, time in enumerate(range(frames) if times is None else times):
            frame = av.VideoFrame.from_ndarray(wide[:, number : number + width].copy())
            frame.pts, frame.time_base = time, Fraction(1, rate)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return stream.getvalue()


def seen(data):
    """Every frame, as decoding from the start gives them."""
    with av.open(io.BytesIO(data)) as container:
        return np.array([each.to_ndarray(format="rgb24") for each in container.decode(video=0)])


def frame_times(data):
    """In seconds from the first. AVI keeps the times of packets, which may be out of order."""
    with av.open(io.BytesIO(data)) as container:
        rate, is_avi = container.streams.video[0].average_rate, container.format.name == "avi"
        frames = enumerate(container.decode(video=0))
        times = np.array([float(n / rate) if is_avi else each.time for n, each in frames])
    return times - times[0]


def repeated(data, count, form="mp4"):
    """A long video that takes no encoding."""
    with av.open(stream := io.BytesIO(), "w", form) as out:
        for number in range(count):
            with av.open(io.BytesIO(data)) as file:
                own, shift = file.streams.video[0], number * file.streams.video[0].duration
                video = out.streams[0] if number else out.add_stream_from_template(own)
                for packet in (each for each in file.demux(own) if each.size):
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = video
                    out.mux(packet)
    return stream.getvalue()


def film(frames, delay=0, shifts=None, shown=None):
    """A clip with sound at 8 kHz, which begins `delay` seconds after its first frame.

    `shifts` moves each frame's 320 samples by so many. It keeps only the frames that are `shown`.
    """
    wide, samples = picture(0, 32 + frames, 24), noise(0, 320 * frames).reshape(-1, 1, 320)
    with av.open(stream := io.BytesIO(), "w", "matroska") as out:
        video = out.add_stream("libx264", 25, {"g": "12"}, width=32, height=24)
        audio = out.add_stream("pcm_s16le", 8000, layout="mono")
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(wide[:, number : number + 32].copy())
            frame.pts, frame.time_base = 25 + number, Fraction(1, 25)
            part = av.AudioFrame.from_ndarray(samples[number], "flt", "mono")
            part.sample_rate, part.time_base = 8000, Fraction(1, 8000)
            part.pts = round(8000 * (1 + delay)) + 320 * number + (shifts[number] if shifts else 0)
            out.mux(video.encode(frame) if shown is None or number in shown else [])
            out.mux(audio.encode(part))
        out.mux([*video.encode(), *audio.encode()])
    return stream.getvalue()


def talks(folder, count):
    """Spans of a WAV, a FLAC and a film that are too long to be read whole."""
    samples = noise(0, 600_000)
    files = {form: recording(samples, 8000, form) for form in ("WAV", "FLAC")}
    rows = [
        {"film": "film", "speech": list(files)[n % 2], "start": n % 7 / 5, "end": 1.5 + n % 5 / 4}
        for n in range(count)
    ]
    files |= {"film": film(75).ljust(1 << 20, b"\0"), "a.json": json.dumps(rows).encode()}
    columns = {"video": "film", "audio": "film"} | {n: n for n in ("speech", "start", "end")}
    table = fl.sources.Table(write_files(folder, files) / "a.json", columns)
    return table.declare({"speech": "audio"}).spans(["video", "speech"], "start", "end")


def manifest(folder, data, spans, kind="audio", **options):
    """A source of these spans of one file. Each is a start and a duration."""
    rows = ({kind: "recording", "offset": start, "duration": each} for start, each in spans)
    write_files(
        folder, {"recording": data, "spans.json": "\n".join(map(json.dumps, rows)).encode()}
    )
    table = fl.sources.Table(folder / "spans.json", **options)
    return table.spans(kind, "offset", duration="duration")


def audio_folder(root, files):
    named = {f"a/{number:04}.wav": data for number, data in enumerate(files)}
    return fl.sources.AudioFolder(write_files(root, named))


def video_folder(root, files):
    named = {f"a/{number:04}.mp4": data for number, data in enumerate(files)}
    return fl.sources.VideoFolder(write_files(root, named))
