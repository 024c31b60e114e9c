"""Made-up sound and video."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile

import feedline as fl
from support import picture, write_files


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


def track(samples, form="ipod", codec="aac", rate=16000, stream=None):
    """Sound as FFmpeg writes it."""
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[samples.shape[1]]
    with av.open(stream := stream or io.BytesIO(), "w", form) as out:
        audio = out.add_stream(codec, rate, layout=layout)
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
    turn=None,
    container_options=None,
    stream=None,
    **options,
):
    """A picture that slides. `times` are in 25ths of a second, and `turn` is a display rotation."""
    stream, wide = stream or io.BytesIO(), picture(seed, width + frames, height)
    with av.open(stream, "w", form, container_options=container_options or {}) as container:
        video = container.add_stream(codec, 25, {n: str(each) for n, each in options.items()})
        encoder = video.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, pix_fmt
        if turn:
            video.set_display_rotation(turn[0], hflip=turn[1])
        for number, time in enumerate(range(frames) if times is None else times):
            frame = av.VideoFrame.from_ndarray(wide[:, number : number + width].copy())
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return stream.getvalue()


def seen(data):
    """Every frame, as decoding from the start gives them."""
    with av.open(io.BytesIO(data)) as container:
        return np.array([each.to_ndarray(format="rgb24") for each in container.decode(video=0)])


def audio_folder(root, files):
    named = {f"a/{number:04}.wav": data for number, data in enumerate(files)}
    return fl.sources.AudioFolder(write_files(root, named))


def video_folder(root, files):
    named = {f"a/{number:04}.mp4": data for number, data in enumerate(files)}
    return fl.sources.VideoFolder(write_files(root, named))
