"""Speech to log-mel spectra, and sampled frames of video, against their peers."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

from common import BATCH, PHOTOS, ROOT
from images import exit_if_any_failed
from media_contenders import speech_loader
from recipes import race_in

SPEECH, VIDEO = PHOTOS.parent / "audio/speech", PHOTOS.parent / "video/big_buck_bunny_small.mp4"
SCRIPT = "media_contenders.py"


def flacs(folder, rate):
    """A thousand runs of the real speech, from 1 to 30 s long."""
    read = (soundfile.read(path) for path in sorted(SPEECH.iterdir()))
    whole = np.tile(np.concatenate([soxr.resample(*each, rate) for each in read]), 3).clip(-1, 1)
    rng = np.random.default_rng(0)
    (place := Path(folder, "speech")).mkdir(parents=True)
    for number, length in enumerate(rng.integers(rate, 30 * rate, 1000)):
        soundfile.write(
            place / f"{number}.flac", whole[rng.integers(len(whole) - length) :][:length], rate
        )
    return folder


def clips(folder, key_interval):
    """Ten seconds of the real clip at 480p, forwards and back, as x264 encodes by default."""
    with av.open(VIDEO) as container:
        frames = [
            each.reformat(854, 480, interpolation="BICUBIC") for each in container.decode(video=0)
        ]
    (place := Path(folder, "video")).mkdir(parents=True)
    with av.open(place / "0.mp4", "w") as out:
        stream = out.add_stream("libx264", 30, {"g": str(key_interval)}, width=854, height=480)
        for number, frame in enumerate([*frames, *frames[::-1], *frames][:300]):
            frame.pts, frame.time_base, frame.pict_type = (
                number,
                1 / stream.codec_context.framerate,
                0,
            )
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    for number in range(1, 16):
        shutil.copy(place / "0.mp4", place / f"{number}.mp4")
    return folder


def speech(scratch, rounds):
    for rate in 16000, 22050:
        folder = flacs(f"{scratch}/{rate}", rate)
        contenders = {"Feedline": ("speech", folder), "torch": ("speech_torch", folder)}
        contenders |= {
            f"Lhotse, {n}": ("speech_lhotse", folder, n) for n in ("Fbank", "WhisperFbank")
        }
        race_in(
            SCRIPT,
            "Files",
            f"FLAC at {rate} Hz",
            contenders,
            16,
            rounds,
            "torch",
            "Lhotse",
            unmeasured=12,
        )
    with speech_loader(folder) as loader:
        lengths = np.array([batch["audio_lengths"] for batch in loader])
    print(f"\nPadding at batch {BATCH}: {1 - lengths.mean() / lengths.max(axis=1).mean():.1%}")


def video(scratch, rounds):
    os.environ["LD_LIBRARY_PATH"] = f"{ROOT}/.venvs/ffmpeg/lib"  # TorchCodec brings no FFmpeg.
    for key_interval, stride in (250, 4), (30, 1):
        folder = clips(f"{scratch}/{key_interval}", key_interval)
        contenders = {"Feedline": ("video", folder, stride)}
        contenders |= {
            f"torch, {n}": ("video_torch", folder, stride, n) for n in ("av", "torchcodec")
        }
        title = f"16 frames, {stride} apart, with a key frame at least every {key_interval}"
        race_in(SCRIPT, "Clips", title, contenders, 4, rounds, "torch", unmeasured=10)


if __name__ == "__main__":
    works = {each.__name__: each for each in (speech, video)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=works, default=works)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    for name in flags.work:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FEEDLINE_INDEX_DIR"] = f"{folder}/indexes"
            works[name](folder, flags.rounds)
    exit_if_any_failed()
