"""Spans of long recordings against their peers, and the bytes that one fetches from a store."""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

import feedline as fl
from common import ANY_VALUES, sized
from counting_store import served
from media import MODULE, SPEECH, clips
from media_contenders import FRAMES, RATE
from turns import Contender, exit_if_any_failed, race_in, record_lead

SOUND_SECONDS, VIDEO_SECONDS, ROWS = sized((7200, 3600, 4000), (70, 200, 16))
SOUND_SPAN, VIDEO_SPAN, STRIDE = 5, 4, 4


def long_sound(path):
    """The real speech, over and over."""
    read = (soundfile.read(each, dtype="float32") for each in sorted(SPEECH.iterdir()))
    speech = np.concatenate([soxr.resample(*each, RATE) for each in read]).clip(-1, 1)
    with soundfile.SoundFile(path, "w", RATE, 1, "PCM_16") as file:
        while rest := SOUND_SECONDS * RATE - file.frames:
            file.write(speech[:rest])
    return path


def long_video(path, key_interval):
    """The packets of media.py's clip, over and over."""
    short = Path(clips(f"{path}.clips", key_interval, copies=1), "video/0.mp4")
    with av.open(path, "w") as out:
        stream, shift, tick = None, 0, 0
        while shift * tick < VIDEO_SECONDS:
            with av.open(short) as file:
                own = file.streams.video[0]
                stream, tick = stream or out.add_stream_from_template(own), own.time_base
                for packet in (each for each in file.demux(own) if each.size):
                    packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                    packet.stream = stream
                    out.mux(packet)
                shift += own.duration
    return path


def manifest(path, kind, seconds, span):
    """As NeMo writes them."""
    starts = np.random.default_rng(0).uniform(0, seconds - span, ROWS).round(2)
    rows = ({kind: os.path.basename(path), "offset": each, "duration": span} for each in starts)
    (listed := Path(f"{path}.json")).write_text("\n".join(map(json.dumps, rows)))
    return listed


def sound(scratch, rounds):
    for suffix in "wav", "flac":
        listed = manifest(long_sound(f"{scratch}/a.{suffix}"), "audio", SOUND_SECONDS, SOUND_SPAN)
        contenders = {"Feedline": Contender("sound_spans", (listed,))}
        for name in "Fbank", "WhisperFbank":  # Each has filters and a scale of its own.
            peer = Contender("sound_spans_lhotse", (listed, name), tolerance=ANY_VALUES)
            contenders[f"Lhotse, {name}"] = peer
        title = f"{SOUND_SPAN} s of a {suffix.upper()} file of {SOUND_SECONDS} s, to log-mel"
        checked = {"checked_samples": sized(64, 16)}
        rates = race_in(MODULE, "Spans", title, contenders, 16, rounds, "Lhotse", **checked)
        record_lead("Spans to log-mel", f"Two hours of {suffix.upper()}", "NumPy", rates)


def video(scratch, rounds):
    listed = manifest(long_video(f"{scratch}/a.mp4", 250), "video", VIDEO_SECONDS, VIDEO_SPAN)
    contenders = {"Feedline": Contender("video_spans", (listed, STRIDE))}
    # With few files, a process can keep them all open. With many it cannot.
    for name, how in itertools.product(["av", "torchcodec"], ["opening", "kept open"]):
        peer = Contender(
            "video_spans_torch", (listed, STRIDE, name, how), needs_ffmpeg=name != "av"
        )
        contenders[f"{how}, {name}"] = peer
    title = f"{FRAMES} frames, {STRIDE} apart, from a span of {VIDEO_SECONDS} s of H.264"
    options = {"unmeasured": 10, "measured": 8, "checked_samples": sized(32, 16)}
    rates = race_in(
        MODULE, "Clips", title, contenders, 4, rounds, "opening", "kept open", **options
    )
    record_lead("Video spans", "An hour of H.264", "NumPy", rates)


def packet_bytes(path, rows):
    """For each span: those of its packets, and of those back to the key frame before it."""
    if not path.endswith(".mp4"):
        return [os.path.getsize(path) * SOUND_SPAN / SOUND_SECONDS] * len(rows)
    with av.open(path) as file:
        packets = (each for each in file.demux(video=0) if each.size)
        listed = [(float(p.pts * p.time_base), p.size, p.is_keyframe) for p in packets]
    times, sizes, is_key = np.array(listed).T
    starts = [times[(is_key > 0) & (times <= row["offset"])].max() for row in rows]
    pairs = zip(starts, rows, strict=True)
    return [sizes[(times >= a) & (times < row["offset"] + VIDEO_SPAN)].sum() for a, row in pairs]


def fetched(scratch):
    """Each Loader has a server of its own, so the second finds only what the first has indexed."""

    def bytes_for(name, kind, ids):
        source = fl.sources.Table(f"{scratch}/{name}.json", root="s3://bucket/")
        steps = [fl.ops.CenterCrop(8)] * (kind == "video")
        pipeline = fl.Pipeline(source.spans(kind, "offset", duration="duration").select(ids), steps)
        with fl.Loader(pipeline, 1, shuffle=False) as loader:
            assert sum(1 for _ in loader) == len(ids)
        return store.counts(0)[name]

    print("\nFrom a store, once the file is indexed: the mean for a span\n")
    print("| File | Its MB | Requests | KB fetched | KB of its packets | Of the most allowed |")
    print("|---" * 6 + "|")
    os.environ.pop("FEEDLINE_ADDRESS", None)
    with served(scratch) as store:
        store.counts(0)
        for name in sized(["a.wav", "a.flac", "a.mp4"], ["a.wav"]):
            path, kind = f"{scratch}/{name}", "video" if name.endswith("mp4") else "audio"
            ids = range(1, sized(33, 5))
            rows = [json.loads(each) for each in Path(f"{path}.json").read_text().splitlines()]
            needed = np.array(packet_bytes(path, [rows[each] for each in ids]))
            if kind == "video":  # The others have no index.
                bytes_for(name, kind, [0])
            requests, size = np.array(bytes_for(name, kind, ids)) / len(ids)
            share = size / np.maximum(2 * needed, 1e6).mean()
            figures = os.path.getsize(path) / 1e6, requests, size / 1e3, needed.mean() / 1e3
            print(f"| {name} |", *(f"{each:.1f} |" for each in figures), f"{share:.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEEDLINE_INDEX_DIR"] = f"{folder}/indexes"
        sound(folder, flags.rounds)
        video(folder, flags.rounds)
        fetched(folder)
    exit_if_any_failed()
