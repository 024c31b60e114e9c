"""A span is that part of a decode from the start, wherever its file lies and however long it is."""

import contextlib
import io
import json
import os
import struct

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import direct
import feedline as fl
from direct import compiled_of, dataset, make, sound
from feedline_server.codecs import clips, sounds
from feedline_server.sources.formats import recording_files
from feedline_server.storage.long_files import LongFile
from feedline_server.storage.storage import Storage
from feedline_server.system.context import Context
from feedline_server.types import recordings as known
from feedline_server.usercode.policy import Policy
from feedline_server.usercode.runner import Runner
from recordings import (
    B_FRAMES,
    CLIPS,
    Pipe,
    audio_folder,
    clip,
    film,
    frame_times,
    heard,
    manifest,
    noise,
    played,
    recording,
    repeated,
    seen,
    track,
    video_folder,
)
from s3_mock import mock_store
from support import shared, tar_file, write_files

ops, RATE = fl.ops, 8000
SPANS = [(0, 0.5), (0.0001, 3), (3.217, 1.001), (7.5, 0.001), (12.25, 0.75), (14.2, 0.8)]


@pytest.fixture
def all_long(monkeypatch):
    """Small files are quick to make."""
    monkeypatch.setattr(recording_files, "LONGEST_READ", 0)


def uneven(channels=1, seconds=15):
    """Silence takes almost no bytes, so a place in it is hard to guess."""
    samples = noise(1, seconds * RATE, channels)
    samples[2 * RATE : 7 * RATE] = 0
    return samples


def check_sound(source, whole, spans=SPANS, rate=RATE):
    for ours, (start, duration) in zip(sound(source)["audio"], spans, strict=True):
        np.testing.assert_array_equal(ours, whole[round(start * rate) :][: round(duration * rate)])


def as_long(tmp_path, data):
    (path := tmp_path / "long").write_bytes(data)
    return LongFile(storage := Storage(["/"]), str(path), storage.version(str(path)), "")


@pytest.mark.parametrize("longest", [0, 10**6])
@pytest.mark.parametrize(
    ("form", "subtype", "channels"),
    [
        ("WAV", "PCM_16", 1),
        ("WAVEX", "PCM_24", 3),
        ("RF64", "PCM_32", 2),
        ("WAV", "FLOAT", 2),
        ("WAV", "ULAW", 1),
        ("WAV", "IMA_ADPCM", 1),
        ("AIFF", "PCM_16", 1),
        ("FLAC", "PCM_16", 1),
        ("FLAC", "PCM_24", 2),
    ],
)
def test_a_span_of_sound_has_the_samples_of_soundfile(
    tmp_path, monkeypatch, form, subtype, channels, longest
):
    monkeypatch.setattr(recording_files, "LONGEST_READ", longest)
    data = recording(uneven(channels), RATE, form, subtype)
    check_sound(manifest(tmp_path, data, SPANS), heard(data))


def test_wav_and_flac_need_no_library_and_no_pass(tmp_path, all_long, monkeypatch):
    data = recording(uneven(), RATE)
    table = struct.pack(">B3sQQH", 3, (18).to_bytes(3, "big"), 4096, 7, 4096)  # It is wrong.
    tagged = b"ID3\4\0\0\0\0\0\x09" + bytes(9) + data + b"TAG".ljust(128)
    streamed = track(uneven(), "flac", "flac", RATE, Pipe())
    wav = recording(uneven(), RATE, "WAV")
    monkeypatch.setattr("feedline_server.types.audio.AudioColumn._arguments_for", lambda *_: {})
    for number, (each, whole) in enumerate(
        [
            (data[:42] + table + data[42:], heard(data)),
            (tagged, heard(data)),
            (streamed, played(streamed)),
            (wav[:4] + bytes(4) + wav[8:40] + bytes(4) + wav[44:], heard(wav)),
        ]
    ):
        check_sound(manifest(tmp_path / f"{number}", each, SPANS), whole)


def test_a_long_file_that_is_cut_off_or_joined_is_bad_in_every_span(tmp_path, all_long):
    flac, wav = recording(uneven(), RATE), recording(uneven(), RATE, "WAV")
    other = recording(noise(2, 15 * RATE), RATE)
    for number, data in enumerate([flac[:-99], wav[:-99], flac + other]):
        assert len(make(manifest(tmp_path / f"{number}", data, SPANS))[1]) == len(SPANS)


def test_a_wav_may_pass_4_gb_and_24_hours(tmp_path):
    wav = recording(uneven(), RATE, "WAV")
    source = manifest(tmp_path, b"", [(80 * 3600 + start, each) for start, each in SPANS])
    with open(tmp_path / "recording", "wb") as file:  # It has a hole, and takes no room.
        file.write(wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4)
        file.seek(2 * RATE * 80 * 3600, os.SEEK_CUR)
        file.write(wav[44:])
    check_sound(source, heard(wav))
    whole = fl.sources.Table(tmp_path / "spans.json", whole_files=True).declare({"audio": "audio"})
    assert sound(whole, [ops.AudioCrop(1)])["audio"][0].shape == (RATE,)
    assert "take a part of it with AudioCrop" in make(whole)[1][0]
    assert "before Resample" in make(whole, [ops.Resample(99), ops.AudioCrop(1)])[1][0]


LOSSY = {
    "MP3": lambda samples: recording(samples, RATE, "MP3"),
    "Vorbis": lambda samples: recording(samples, RATE, "OGG"),
    "Opus": lambda samples: recording(samples, RATE, "OGG", "OPUS"),
    "AAC": lambda samples: track(samples, rate=RATE, aac_pns=0, aac_coder="fast"),
    "AAC in MPEG-TS": lambda samples: track(
        samples, "mpegts", rate=RATE, aac_pns=0, aac_coder="fast"
    ),
    "AAC with noise": lambda samples: track(samples, rate=RATE, aac_coder="fast"),
    "ALAC": lambda samples: track(samples, codec="alac", rate=RATE),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSY)
def test_a_span_of_lossy_sound_is_exact_too(tmp_path, all_long, name):
    data = LOSSY[name](noise(1, 15 * RATE))
    whole = (heard if name in ("MP3", "Vorbis", "Opus") else played)(data)
    check_sound(manifest(tmp_path, data, SPANS), whole)
    found = sounds.Header(*sounds.header(file := as_long(tmp_path, data))["header"].tolist())
    seek = sounds.seek_for(
        sounds.marks(file, found), found, len(data), sounds.Step(RATE, 99_000, 9)
    )
    assert name == "AAC with noise" or sounds._sought(file, seek) is not None


@pytest.mark.parametrize(
    ("form", "noisy"), [("mp4", 0), ("mpegts", 0), ("matroska", 0), ("mp4", 1)]
)
def test_far_into_aac_only_the_decoders_noise_differs(tmp_path, monkeypatch, form, noisy):
    monkeypatch.setattr(sounds, "_NEAR_SECONDS", 3)
    sweep = np.sin(np.arange(8 * RATE)[:, None] ** 1.3 / 99).astype(np.float32)
    signal = sweep / 2 + noise(1, 8 * RATE) / 20
    data = track(signal, form, rate=RATE, aac_pns=noisy, aac_coder="fast")
    found = sounds.Header(*sounds.header(file := as_long(tmp_path, data))["header"].tolist())
    index, whole = sounds.marks(file, found), played(data)
    for start in 5 * RATE + 7, found.length - RATE:
        seek = sounds.seek_for(index, found, len(data), step := sounds.Step(RATE, start, RATE))
        assert seek.offset and sounds._sought(file, seek) is not None
        samples = sounds.decode(file, found, [step], seek)["samples"]
        assert np.abs(samples - whole[start : start + RATE]).max() <= 0.03 * noisy


@pytest.mark.parametrize("form", ["WAV", "FLAC", "MP3"])
def test_ops_give_the_same_bytes_whether_or_not_a_file_is_read_whole(tmp_path, monkeypatch, form):
    source = audio_folder(tmp_path, [recording(uneven(seconds=25), RATE, form)]).repeat(4)
    recipes = [
        [ops.AudioCrop(2), ops.Resample(5000), ops.AudioCrop(1)],
        [ops.Resample(5000), ops.AudioCrop(0.5)],
        [ops.AudioCrop(26), ops.AudioCrop(25.5)],
    ]
    before = [sound(source, steps)["audio"] for steps in recipes]
    monkeypatch.setattr(recording_files, "LONGEST_READ", 0)
    for steps, each in zip(recipes, before, strict=True):
        np.testing.assert_array_equal(list(sound(source, steps)["audio"]), list(each))


def test_ops_see_only_the_span(tmp_path, all_long):
    whole = heard(data := recording(noise(0, 15 * RATE), RATE))
    source, part = manifest(tmp_path / "a", data, [(9, 2)]), whole[9 * RATE : 11 * RATE]
    cut = dataset(tmp_path, [{"audio": part, "sample_rate": RATE}]).declare({"audio": "audio"})
    for steps in [ops.AudioCrop(1)], [ops.AudioCrop(3)], [ops.Resample(5000), ops.AudioCrop(1)]:
        np.testing.assert_array_equal(*(sound(e, steps)["audio"][0] for e in (source, cut)))


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_a_span_outside_its_recording_is_a_bad_sample(tmp_path, kind):
    data = recording(noise(0, 2 * RATE), RATE) if kind == "audio" else clip(50)
    bad = [(2, 0.05), (1.5, 0.7), (900, 1), (-1, 2), (1, 0), (1, -1), (1e300, 1e300)]
    made, failures = make(manifest(tmp_path, data, [*bad, (1, 1.04)], kind))
    assert list(failures) == list(range(len(bad)))
    assert "from 1.5 to 2.2 s, is outside its 2 s" in failures[1]
    assert len(made[kind][0]) == (RATE if kind == "audio" else 25)


def test_the_ways_to_state_a_span(tmp_path):
    whole = heard(data := recording(noise(0, 3 * RATE), RATE))
    rows = "path,from,to\na.flac,0:01.5,0:02\n"
    table = fl.sources.Table(
        write_files(tmp_path, {"a.flac": data, "a.csv": rows.encode()}) / "a.csv"
    )
    for times, part in (
        (("from", "to"), (12000, 16000)),
        (("from",), (12000, None)),
        ((None, "to"), (16000,)),
    ):
        source = table.spans("path", *times).split([1], by="to")[0].declare({"path": "audio"})
        np.testing.assert_array_equal(sound(source)["path"][0], whole[slice(*part)])
    rows = [{"audio": data, "at": 1.5}], [{"audio": whole, "sample_rate": RATE, "at": 1.5}]
    for each in rows:
        source = dataset(tmp_path, each).declare({"audio": "audio"}).spans("audio", "at")
        np.testing.assert_array_equal(sound(source)["audio"][0], whole[12000:])
    pyarrow.parquet.write_table(
        pa.table({"audio": ["a.flac"], "start": [1.5], "end": [2], "end_ms": [9]}),
        tmp_path / "a.parquet",
    )
    parquet = fl.sources.Parquet(tmp_path / "a.parquet")
    check_sound(parquet.spans("audio", "start", "end"), whole, [(1.5, 0.5)])
    declared = table.declare({"path": "audio"})
    for source, words in [
        (parquet.spans("audio", "start", "end_ms"), "takes seconds"),
        (table.spans("path", "from"), 'declared as "audio" or "video"'),
        (declared.spans("path", "start"), "start='start' to be a field of seconds"),
        (declared.spans("path", "from").spans("path", "from"), "twice"),
    ]:
        with pytest.raises(fl.SpecError, match=words):
            make(source)
    with pytest.raises(fl.SpecError, match="either end or duration"):
        table.spans("path", "from", "to", "length")


def test_nemos_manifests_are_read_as_they_are(tmp_path):
    whole = heard(data := recording(noise(0, 3 * RATE), RATE))
    row = {"audio_filepath": "a.flac", "duration": 2, "text": "é"}
    lists = {"a.json": [row, row | {"offset": 0.5}, row | {"offset": None}], "b.json": [row]}
    texts = {
        name: "".join(json.dumps(r) + "\n" for r in rows).encode() for name, rows in lists.items()
    }
    write_files(tmp_path, texts | {"a.flac": data})
    for names, starts in (["a.json", "b.json"], [0, 4000, 0, 0]), (["b.json"], [0]):
        table = fl.sources.Table([tmp_path / name for name in names])
        made = sound(table.spans("audio_filepath", "offset", duration="duration"))["audio_filepath"]
        np.testing.assert_array_equal(list(made), [whole[n : n + 2 * RATE] for n in starts])
    chosen = fl.sources.Table(tmp_path / "a.json", ["audio_filepath", "duration"])
    with pytest.raises(fl.SpecError, match="start='offset'"):
        make(chosen.spans("audio_filepath", "offset", duration="duration"))


def test_the_reported_segments():
    table, whole = (
        fl.sources.Table(shared("cases/segments/train.jsonl")),
        shared("cases/segments/long.wav"),
    )
    made = sound(table.spans("audio_filepath", "offset", duration="duration"))
    rate, samples = made["sample_rate"][0], heard(whole.read_bytes())
    np.testing.assert_array_equal(made["audio_filepath"][1], samples[rate // 4 :][: rate // 5])


def test_stated_durations_are_bucketed_by_with_no_file_opened(tmp_path, monkeypatch):
    spans = [(n % 5, 0.25 * (1 + n % 7)) for n in range(40)]
    one = manifest(tmp_path, recording(noise(0, 9 * RATE), RATE), spans)
    source = fl.sources.Concat([one, one.take(3)])
    for steps, longest in ([], 2), ([ops.Truncate(RATE, field="audio")], 1):
        compiled = compiled_of(source, steps)
        with monkeypatch.context() as patch:
            patch.setattr(recording_files.RecordingFiles, "recordings", None)
            lengths = compiled.measures.lengths_of("audio", Context()).delivered(np.arange(43))
        assert lengths.tolist() == [1e6 * min(each, longest) for _, each in spans + spans[:3]]


def check_frames(source, data, spans):
    whole, times = seen(data), frame_times(data)
    for ours, (start, duration) in zip(sound(source)["video"], spans, strict=True):
        is_in = (times > start - 1e-9) & (times < start + duration - 1e-9)
        np.testing.assert_array_equal(ours, whole[is_in])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * bool(n)) for n, name in enumerate(CLIPS)]
)
def test_a_span_of_video_has_the_frames_of_pyav(tmp_path, all_long, name):
    data, spans = clip(60, **CLIPS[name][0]), [(0, 0.2), (0.44, 0.52), (0.93, 0.3), (1.6, 0.5)]
    check_frames(manifest(tmp_path, data, spans, "video"), data, spans)


@pytest.mark.parametrize("gaps", [[1, 1, 900, 1], [0.05, 1, 1]])
def test_bursts_of_frames_keep_their_times(tmp_path, all_long, gaps):
    times = np.cumsum(np.rint(np.resize(gaps, 40) * 30)).astype(int).tolist()
    data = clip(40, times=times, rate=750, form="matroska", g=9)
    spans = [(start, 0.09) for start in frame_times(data)[[0, 17, 30]].tolist()]
    check_frames(manifest(tmp_path, data, spans, "video"), data, spans)


def test_a_span_may_end_with_the_sound_that_outlasts_its_frames(tmp_path):
    spans = [(0.8, 0.6), (0.8, 0.8), (1.1, 0.2)]
    made, failures = make(manifest(tmp_path, film(25, 0.4), spans, "video"))
    assert len(made["video"][0]) == 5 and list(failures) == [1, 2]


def test_a_broadcast_may_begin_between_key_frames(tmp_path, all_long):
    data = clip(60, form="mpegts", **B_FRAMES)
    with av.open(io.BytesIO(data)) as container:
        cut = [each.pos for each in container.demux(video=0)][5]
    source = manifest(tmp_path, data[cut:], [(0, 0.2), (1, 0.2)], "video")
    np.testing.assert_array_equal(
        list(sound(source)["video"]), [seen(data)[n : n + 5] for n in (12, 37)]
    )


def test_a_span_within_one_frame_is_that_frame(tmp_path):
    source = manifest(tmp_path, data := clip(9), [(0.13, 0.01)], "video")
    np.testing.assert_array_equal(sound(source)["video"][0], seen(data)[3:4])


@pytest.mark.parametrize("name", ["open groups", "an edit list", "a variable rate", "HEVC"])
def test_an_mp4_is_listed_from_its_header_alike(tmp_path, monkeypatch, name):
    plain = clips.index(data := clip(30, **CLIPS[name][0]))
    monkeypatch.setattr(clips, "_SMALLEST_HOLLOWED", 0)
    np.testing.assert_equal(clips.index(as_long(tmp_path, data)), plain)


def test_long_files_mix_with_others_in_tars_and_mixtures(tmp_path, monkeypatch):
    files = [clip(30, g=6), clip(3, seed=1)]
    tar = tar_file(tmp_path / "a.tar", {f"{n}.mp4": data for n, data in enumerate(files)})
    parts = [video_folder(tmp_path / "a", files), fl.sources.WebDataset(tar, {"video": "mp4"})]
    source = fl.sources.Concat(parts, fields=["video"]).declare({"video": "video"})
    before = sound(source, [ops.SampleFrames(3, 2)])["video"]
    monkeypatch.setattr(recording_files, "LONGEST_READ", len(files[1]))
    np.testing.assert_array_equal(
        list(sound(source, [ops.SampleFrames(3, 2)])["video"]), list(before)
    )
    assert sound(parts[0].declare({"video": "plain"}))["video"][0].tobytes() == files[0]


def test_a_file_that_changes_is_noticed_and_indexed_again(tmp_path, all_long):
    source = manifest(tmp_path, clip(20, g=5), [(0.4, 0.2)], "video")
    reader = compiled_of(source).reader
    sound(source)
    (tmp_path / "recording").write_bytes(other := clip(20, seed=1, g=7))
    with pytest.raises(fl.DataChangedError):
        reader.read(np.array([0]))
    check_frames(source, other, [(0.4, 0.2)])


@pytest.fixture
def store(monkeypatch):
    """With a process for decoders that knows the way to it."""
    with mock_store(monkeypatch) as made, contextlib.closing(Runner(Policy(()), 1)) as runner:
        monkeypatch.setattr(direct, "RUNNER", runner)
        monkeypatch.setattr(direct, "Storage", lambda roots: Storage([*roots, "s3://data"]))
        yield made


@pytest.mark.slow
@pytest.mark.parametrize("form", ["WAV", "FLAC", "MP3", "mp4", "matroska", "mpegts"])
def test_a_span_fetches_little_from_a_store(tmp_path, store, monkeypatch, form):
    kind, spans = "audio" if form.isupper() else "video", [(70.2, 1), (31, 2)]
    if kind == "audio":
        data = recording(np.tile(noise(0, 48000), (200, 1)), 48000, form)
    else:
        data = repeated(short := clip(50, 160, 120, g=25, crf=4), 100, form)
    store.objects["recording"] = data
    source = manifest(tmp_path, b"", spans, kind, root="s3://data")
    sound(source.take(1))
    monkeypatch.setattr(known.KNOWN, "_entries", type(known.KNOWN._entries)())  # As another worker.
    store.requests.clear()
    if kind == "audio":
        check_sound(source, heard(data), spans, 48000)
    else:
        for ours, (start, duration) in zip(sound(source)["video"], spans, strict=True):
            np.testing.assert_array_equal(
                ours, np.roll(seen(short), -round(25 * start), 0)[: 25 * duration]
            )
    assert sum(each["sent"] for each in store.requests) < min(10**6, len(data) / 2)


@pytest.mark.slow
def test_a_fault_of_the_store_inside_a_decoder_is_no_bad_sample(tmp_path, store):
    store.objects["recording"] = recording(np.zeros(10**6), RATE, "AIFF")
    source = manifest(tmp_path, b"", [(60, 1)], root="s3://data")
    sound(source)
    store.refusal = lambda request: request["method"] == "GET" and (403, "AccessDenied")
    with pytest.raises(fl.AccessError):
        make(source)
