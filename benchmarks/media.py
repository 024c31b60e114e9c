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

import feedline as fl
from common import ANY_VALUES, BATCH, DATA, sized
from media_contenders import speech_pipeline
from turns import Contender, exit_if_any_failed, race_in

SPEECH, VIDEO = DATA / "audio/speech", DATA / "video/big_buck_bunny_small.mp4"
MODULE = "media_contenders"
FILES, LONGEST_SECONDS = sized((1000, 30), (16, 2))
WIDTH, HEIGHT, FRAMES = sized((854, 480, 300), (128, 96, 70))


def flacs(folder, rate, count=FILES, longest=LONGEST_SECONDS):
    """Runs of the real speech, of 1 s or more."""
    read = (soundfile.read(path) for path in sorted(SPEECH.iterdir()))
    whole = np.tile(np.concatenate([soxr.resample(*each, rate) for each in read]), 3).clip(-1, 1)
    rng = np.random.default_rng(0)
    (place := Path(folder, "speech")).mkdir(parents=True)
    for number, length in enumerate(rng.integers(rate, longest * rate, count)):
        soundfile.write(
            place / f"{number}.flac", whole[rng.integers(len(whole) - length) :][:length], rate
        )
    return folder


def clips(folder, key_interval, copies=16, size=(WIDTH, HEIGHT), count=FRAMES):
    """Ten seconds of the real clip at 480p, forwards and back, as x264 encodes by default."""
    with av.open(VIDEO) as container:
        decoded = container.decode(video=0)
        frames = [each.reformat(*size, interpolation="BICUBIC") for each in decoded]
    (place := Path(folder, "video")).mkdir(parents=True)
    with av.open(place / "0.mp4", "w") as out:
        stream = out.add_stream(
            "libx264", 30, {"g": str(key_interval)}, width=size[0], height=size[1]
        )
        for number, frame in enumerate([*frames, *frames[::-1], *frames][:count]):
            frame.pts, frame.time_base, frame.pict_type = (
                number,
                1 / stream.codec_context.framerate,
                0,
            )
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    for number in range(1, copies):
        shutil.copy(place / "0.mp4", place / f"{number}.mp4")
    return folder


def speech(scratch, rounds):
    for rate in sized([16000, 22050], [22050]):
        folder = flacs(f"{scratch}/{rate}", rate)
        contenders = {
            "Feedline": Contender("speech", (folder,)),
            "torch": Contender("speech_torch", (folder,)),
        }
        for name in "Fbank", "WhisperFbank":  # Each has filters and a scale of its own.
            peer = Contender("speech_lhotse", (folder, name), tolerance=ANY_VALUES)
            contenders[f"Lhotse, {name}"] = peer
        # A batch has files of one length, so only a whole epoch is like another.
        title, options = f"FLAC at {rate} Hz", {"unmeasured": 12, "checked_samples": FILES}
        race_in(MODULE, "Files", title, contenders, 16, rounds, "torch", "Lhotse", **options)
    with fl.Loader(speech_pipeline(folder), BATCH, bucket_by="audio", padded=True) as loader:
        lengths = np.array([each["audio_lengths"] for each in loader if len(each.ids) == BATCH])
    print(f"\nPadding at batch {BATCH}: {1 - lengths.mean() / lengths.max(axis=1).mean():.1%}")


def video(scratch, rounds):
    for key_interval, stride in sized([(250, 4), (30, 1)], [(250, 4)]):
        folder = clips(f"{scratch}/{key_interval}", key_interval)
        contenders = {"Feedline": Contender("video", (folder, stride))}
        for name in "av", "torchcodec":
            peer = Contender("video_torch", (folder, stride, name), needs_ffmpeg=name != "av")
            contenders[f"torch, {name}"] = peer
        title = f"16 frames, {stride} apart, with a key frame at least every {key_interval}"
        options = {"unmeasured": 10, "checked_samples": sized(64, 16)}
        race_in(MODULE, "Clips", title, contenders, 4, rounds, "torch", **options)


if __name__ == "__main__":
    works = {each.__name__: each for each in (speech, video)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=works, default=works)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    flags = parser.parse_args()
    for name in flags.work:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FEEDLINE_INDEX_DIR"] = f"{folder}/indexes"
            works[name](folder, flags.rounds)
    exit_if_any_failed()
