import io
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import soxr

import feedline as fl
from direct import compiled_of, dataset, make, sound
from recordings import audio_folder, heard, noise, recording
from support import encode, picture, shared, tar_file, write_files

ops = fl.ops
FORMATS = [
    *(("WAV", each) for each in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW", "IMA_ADPCM")),
    *(("FLAC", each) for each in ("PCM_16", "PCM_24")),
    *((each, "PCM_16") for each in ("WAVEX", "RF64", "W64", "AIFF", "AU", "NIST")),
    ("OGG", "VORBIS"),
    ("OGG", "OPUS"),
    ("MP3", None),
]


def each_format(length=30_000, channels=1):
    return [recording(noise(n, length, channels), 16000, *f) for n, f in enumerate(FORMATS)]


def start_of(part, whole):
    starts = np.flatnonzero(whole[: len(whole) - len(part) + 1] == part[0])
    return next(n for n in starts if np.array_equal(whole[n : n + len(part)], part))


def mp3_without_a_tag():
    """Its bit rate varies, so a guess of its length from the first frame is wrong."""
    samples = np.concatenate([noise(0, 3000) * 2, noise(1, 90_000) / 999]).T
    with av.open(stream := io.BytesIO(), "w", "mp3", container_options={"write_xing": "0"}) as out:
        audio = out.add_stream("libmp3lame", 44100, {"abr": "1"}, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples.copy(), "fltp", "mono")
        frame.sample_rate = 44100
        out.mux([*audio.encode(frame), *audio.encode()])
    return stream.getvalue()


@pytest.mark.parametrize("channels", [1, 2])
def test_each_format_gives_soundfiles_samples_and_a_crop_is_a_run_of_them(tmp_path, channels):
    source = audio_folder(tmp_path, files := each_format(channels=channels))
    whole, crops = sound(source), [sound(source, [ops.AudioCrop(0.25)], epoch=n) for n in (0, 1)]
    assert list(whole)[2:] == ["audio", "sample_rate", "label"] and set(whole["sample_rate"]) == {
        16000
    }
    starts = set()
    for row, data in enumerate(files):
        np.testing.assert_array_equal(whole["audio"][row], heard(data))
        assert whole["audio"][row].dtype == np.float32
        assert [len(each["audio"][row]) for each in crops] == [4000] * 2
        starts |= {start_of(each["audio"][row], heard(data)) for each in crops}
    assert len(starts) > len(files) and max(starts) > 20_000


def test_real_recordings(tmp_path):
    files = [each.read_bytes() for each in sorted(shared("audio/speech").iterdir())]
    for ours, data in zip(sound(audio_folder(tmp_path, files))["audio"], files, strict=True):
        np.testing.assert_array_equal(ours, heard(data))


def test_files_that_state_no_length_are_read_whole(tmp_path):
    flac, wav = (bytearray(recording(noise(0, 9000), form=form)) for form in ("FLAC", "WAV"))
    expected = [len(heard(flac)), len(heard(wav))]
    flac[22:26], wav[4:8], wav[40:44] = bytes(4), b"\xff" * 4, b"\xff" * 4
    with av.open(io.BytesIO(mp3 := mp3_without_a_tag())) as container:
        expected += [sum(frame.samples for frame in container.decode(audio=0))] * 2
    source = audio_folder(tmp_path, [flac, wav, mp3, mp3 + b"TAG" + b"\xff\xfb" * 62 + b"x"])
    assert sound(source)["audio"].shapes[:, 0].tolist() == expected
    assert len(sound(source, [ops.AudioCrop(0.1)])["audio"]) == 4


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 96000])
def test_resampling_is_soxrs_and_a_crop_after_it_is_a_run_of_that(tmp_path, rate):
    source = audio_folder(tmp_path, [data := recording(noise(1, 2 * rate + 7, 3), rate)])
    whole = sound(source, [ops.Resample(16000)])
    expected = soxr.resample(heard(data), rate, 16000)
    np.testing.assert_allclose(whole["audio"][0], expected, atol=1e-6)
    assert whole["sample_rate"].tolist() == [16000]
    for seed in range(3):
        crop = sound(source, [ops.Resample(16000), ops.AudioCrop(0.5)], seed=seed)["audio"]
        assert crop.shape == (1, 8000) and start_of(crop[0], whole["audio"][0]) >= 0
    assert sound(source, [ops.AudioCrop(0.333), ops.Resample(16000)])["audio"].shape == (1, 5328)


def test_a_crop_takes_the_middle_or_pads_a_short_sound(tmp_path):
    source = audio_folder(tmp_path, files := [recording(noise(n, n), 1000) for n in (2000, 300)])
    long, short = sound(source, [ops.AudioCrop(1, random=False)])["audio"]
    assert long.tolist() == heard(files[0])[500:1500].tolist()
    assert short.tolist() == [*heard(files[1]), *[0] * 700]
    assert sound(source, [ops.AudioCrop(1, pad=False)])["audio"].shapes.tolist() == [[1000], [300]]


@pytest.mark.parametrize(
    "steps", [[], [ops.AudioCrop(0.01)], [ops.Resample(800), ops.AudioCrop(0.01)]]
)
def test_a_file_that_is_cut_off_is_bad_under_every_crop(tmp_path, steps):
    whole = [*each_format(), mp3_without_a_tag()]
    files = [each[: len(each) * 9 // 10 + 1] for each in whole]
    columns, failures = make(audio_folder(tmp_path, [*files, whole[0]]), steps)
    assert len(failures) == len(files) and all("cut off" in each for each in failures.values())
    assert len(columns["audio"]) == 1


def test_other_bad_files_are_named(tmp_path):
    slow, mp3, ogg = recording(noise(0, 90_000), 1, "WAV"), *each_format()[-1:-3:-1]
    cases = {
        b"": "empty",
        b"<html>Not found</html>": "not sound",
        encode(picture(0)): "an image, not audio",
        recording(noise(0, 0), form="WAV"): "no sound",
        slow: "lasts 90000 s, and the limit is 86400",
        recording(noise(0, 9) * np.nan, form="WAV", subtype="FLOAT"): "NaN",
        mp3 + mp3: "several files",
        ogg + each_format()[-2]: "several Ogg streams",
        recording(noise(0, 80_000), 1, "WAV"): "take a part of it with AudioCrop",
    }
    _, failures = make(audio_folder(tmp_path, cases), [ops.Resample(16000)])
    assert [
        words for n, words in enumerate(cases.values()) if words not in failures.get(n, "")
    ] == []


def test_tars_tables_and_hugging_faces_columns_give_the_same(tmp_path):
    files = [recording(noise(n, 500 + n), 8000 + n) for n in range(3)]
    write_files(tmp_path, named := {f"{n}.flac": data for n, data in enumerate(files)})
    write_files(
        tmp_path, {"a.csv": "\n".join(["audio,sample_rate", *(f"{n},1" for n in named)]).encode()}
    )
    features = {"info": {"features": {"audio": {"_type": "Audio"}}}}
    for name, rows in {
        "bytes": [{"bytes": data, "path": "x"} for data in files],
        "paths": [{"bytes": None if n else files[0], "path": f"{n}.flac"} for n in range(3)],
        "arrays": [{"array": heard(d), "sampling_rate": 8000 + n} for n, d in enumerate(files)],
    }.items():
        metadata = {"huggingface": json.dumps(features)} if name != "arrays" else None
        pyarrow.parquet.write_table(
            pa.table({"audio": rows}, metadata=metadata), tmp_path / f"{name}.parquet"
        )
    tar = fl.sources.WebDataset(tar_file(tmp_path / "a.tar", named), {"audio": "flac"})
    stored = [{"audio": heard(d)[None], "sample_rate": 8000 + n} for n, d in enumerate(files)]
    for source in (
        tar.declare({"audio": "audio"}),
        fl.sources.Table(tmp_path / "a.csv").declare({"audio": "audio"}),
        fl.sources.Table(tmp_path / "bytes.parquet"),
        fl.sources.Table(tmp_path / "paths.parquet"),
        fl.sources.Parquet(tmp_path / "bytes.parquet").declare({"audio": "audio"}),
        fl.sources.Table(tmp_path / "arrays.parquet").declare({"audio.array": "audio"}),
        fl.sources.Concat(
            [audio_folder(tmp_path / "f", files[:1]), tar.select([1, 2])], fields=["audio"]
        ),
        dataset(tmp_path, stored).declare({"audio": "audio"}),
    ):
        columns = sound(source)
        samples = columns.get("audio.array") or columns["audio"]
        assert [each.tolist() for each in samples] == [heard(data).tolist() for data in files]
        assert columns["sample_rate"].tolist() == [8000, 8001, 8002]
        assert sound(source, [ops.Resample(4000)])["sample_rate"].tolist() == [4000] * 3
    # Undeclared, they stay the bytes that they were, unless an op needs them as sound.
    pyarrow.parquet.write_table(pa.table({"audio": files}), tmp_path / "plain.parquet")
    for source in tar, fl.sources.Parquet(tmp_path / "plain.parquet"):
        assert [each.tobytes() for each in sound(source)["audio"]] == files
        assert sound(source, [ops.Resample(4000), ops.AudioCrop(0.01)])["audio"].shape == (3, 40)


def test_resample_leaves_no_old_rate_behind(tmp_path):
    samples = noise(0, 80)[:, 0]
    pyarrow.parquet.write_table(
        pa.table({"audio": [{"array": samples, "sampling_rate": 8000}]}), tmp_path / "a.parquet"
    )
    table = fl.sources.Table(tmp_path / "a.parquet").declare({"audio.array": "audio"})
    assert sound(table, [ops.Resample(4000)])["audio.sampling_rate"].tolist() == [4000]
    pair = dataset(tmp_path, [{"a": samples, "b": samples, "sampling_rate": np.int16(8000)}])
    pair = pair.declare({"a": "audio", "b": "audio"})
    for resampled, rate in ("a", 48000), ("b", 8000):
        made = sound(pair, [ops.Resample(48000, fields=resampled)])
        assert made["sampling_rate"].tolist() == made["sample_rate"].tolist() == [rate]


def test_a_dataset_gives_sounds_as_hugging_face_does(tmp_path):
    first, second = (
        {"path": None, "array": noise(n, 80)[:, 0], "sampling_rate": n} for n in (8, 4)
    )
    source = dataset(tmp_path, [{"audio": first, "clean": second}])
    made = sound(source.declare({"audio": "audio", "clean": "audio"}))
    assert (made["sample_rate"][0], made["clean_sample_rate"][0]) == (8, 4)
    np.testing.assert_allclose(made["clean"][0], second["array"], atol=1e-7)
    assert len(sound(source, [ops.Resample(4, fields="audio")])["audio"][0]) == 40


def test_two_sounds_get_one_crop_and_a_rate_each(tmp_path):
    clean = (noise(0, 999)[:, 0] * 32767).astype(np.int16)
    samples = [{"noisy": -clean, "clean": clean, "sample_rate": 100}]
    source = dataset(tmp_path, samples).declare({"noisy": "audio", "clean": "audio"})
    made = sound(source, [ops.AudioCrop(1)])
    assert start_of(made["clean"][0], clean / np.float32(32768)) > 0
    assert (made["noisy"][0] == -made["clean"][0]).all()
    made = sound(source, [ops.Resample(50, fields="noisy")])
    assert (made["sample_rate"][0], made["clean_sample_rate"][0]) == (50, 100)


def ramps(tmp_path, **sounds):
    """Each field has a rate and a duration, and each of its samples is its own time."""
    sample = {}
    for name, (rate, seconds) in sounds.items():
        sample[name] = np.arange(round(rate * seconds), dtype=np.float32) / rate
        sample[f"{name}_sample_rate"] = rate
    return dataset(tmp_path, [sample] * 30).declare(dict.fromkeys(sounds, "audio"))


@pytest.mark.parametrize("random", [True, False])
@pytest.mark.parametrize(
    "noisy, clean", [((80, 5.3), (80, 5)), ((80, 5), (80, 5.3)), ((80, 5), (120, 5))]
)
def test_sounds_of_unequal_lengths_or_rates_stay_aligned(tmp_path, noisy, clean, random):
    made = sound(ramps(tmp_path, noisy=noisy, clean=clean), [ops.AudioCrop(1, random)])
    starts = [[row[0] for row in made[name]] for name in ("noisy", "clean")]
    assert starts[0] == starts[1]
    assert max(starts[0]) <= 4 and (len(set(starts[0])) > 20 if random else starts[0][0] == 2)


def test_unrelated_sounds_are_refused_unless_cropped_apart_or_said_to_be_aligned(tmp_path):
    source = ramps(tmp_path, mixture=(80, 9), voice=(80, 2))
    with pytest.raises(fl.SpecError, match=r"9 s of 'mixture' and 2 s of 'voice'.* fields="):
        compiled_of(source, [ops.AudioCrop(1)])
    made = sound(source, [ops.AudioCrop(1, fields="mixture"), ops.AudioCrop(0.5, fields="voice")])
    assert max(row[0] for row in made["mixture"]) > 5 and len(made["voice"][0]) == 40
    made = sound(source, [ops.AudioCrop(1, shortest=True)])
    np.testing.assert_array_equal(made["mixture"].values, made["voice"].values)


def test_mono_among_stereo_arrays_names_the_axes(tmp_path):
    samples = [{"audio": each, "sample_rate": 80} for each in (noise(0, 99, 2), noise(0, 99)[:, 0])]
    with pytest.raises(fl.SpecError, match=r"\(99,\), and 2 axes .* channels"):
        sound(dataset(tmp_path, samples), [ops.AudioCrop(1)])


def test_a_map_gets_samples_and_ops_go_on_after_it(tmp_path):
    source = audio_folder(tmp_path, [recording(noise(n, 2000 + n)) for n in range(3)])
    first, last = [ops.Resample(8000)], [ops.AudioCrop(0.1, random=False), ops.LogMel(9)]
    for options in {}, {"fields": ["audio"]}, {"fields": ["label"]}:
        through = sound(source, [*first, ops.Map("users_code:same", **options), *last])["audio"]
        np.testing.assert_array_equal(list(through), sound(source, first + last)["audio"])


@pytest.mark.parametrize(
    "steps", [[], [ops.Resample(3000), ops.AudioCrop(2, pad=False), ops.LogMel(9)]]
)
def test_budgets_and_buckets_go_by_seconds(tmp_path, load, steps):
    seconds, rates = np.random.default_rng(0).uniform(0.2, 3, 90).round(2), [1000, 4000] * 45
    files = [
        recording(noise(0, round(s * r)), r, "WAV") for s, r in zip(seconds, rates, strict=True)
    ]
    pipeline = fl.Pipeline(audio_folder(tmp_path, [*files, b"bad"]), steps)
    options = {"bucket_by": "audio", "on_error": "skip", "world_size": 2}
    kept = seconds.clip(max=2) if steps else seconds
    for sizes in {"batch_budget": 7.5}, {"batch_size": 3}:
        ranks = [load(pipeline, rank=rank, **sizes, **options) for rank in range(2)]
        ids = [batch.ids for step in zip(*ranks, strict=True) for batch in step if len(batch.ids)]
        padded = [len(own) * kept[own].max() for own in ids]
        assert sorted(np.concatenate(ids)) == list(range(90)) and sum(padded) < 1.15 * kept.sum()
        assert "batch_size" in sizes or 7 < max(padded) <= 7.5


def test_a_sound_over_the_budget_is_bad(tmp_path, load):
    pipeline = fl.Pipeline(audio_folder(tmp_path, [recording(noise(0, 2500), 1000)]))
    with pytest.raises(fl.SampleError, match=r"0000.wav.*lasts 2.5 s, over the batch_budget of 2;"):
        list(load(pipeline, batch_budget=2, bucket_by="audio"))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda: [ops.LogMel(), ops.Resample(8000)], "needs audio, before any LogMel"),
        (lambda: [ops.SpecAugment()], "as from LogMel"),
        (lambda: [ops.Resample(8000), ops.LogMel(f_max=8000)], "within 4000 Hz"),
        (lambda: [ops.Resample(8000, fields="label")], "'label' to be audio"),
        (lambda: [ops.LogMel(n_fft=401)], "must be even"),
        (lambda: [ops.RandomApply([ops.AudioCrop(1)])], "cannot hold AudioCrop"),
        (lambda: [ops.SampleFrames(3)], "needs a video"),
    ],
)
def test_a_mistake_is_named(tmp_path, steps, message):
    with pytest.raises(fl.SpecError, match=message):
        compiled_of(audio_folder(tmp_path, [recording(noise(0, 99))]), steps())


def test_tags_in_front_and_mp3_inside_wav_change_no_sample(tmp_path):
    tag, mp3 = b"ID3\4\0\0\0\0\0\x0d" + bytes(13), mp3_without_a_tag()
    wav = b"RIFF\0\0\0\0WAVEfmt \2\0\0\0U\0data" + len(mp3).to_bytes(4, "little") + mp3
    plain = sound(audio_folder(tmp_path / "a", [*each_format(), mp3]))["audio"]
    tagged = sound(audio_folder(tmp_path / "b", [*(tag + f for f in each_format()), wav]))["audio"]
    assert np.array_equal(tagged.values, plain.values)


def test_a_lost_page_and_joined_files_are_bad(tmp_path):
    ogg, flac = recording(noise(0, 90_000), form="OGG"), recording(noise(0, 999))
    holed = ogg[: len(ogg) // 3] + bytes(600) + ogg[len(ogg) // 3 + 600 :]
    _, failures = make(audio_folder(tmp_path, [holed, ogg * 2, flac * 2]), [ops.AudioCrop(0.01)])
    assert "checksum" in failures[0] and "several" in failures[1] and "several" in failures[2]


def test_an_array_keeps_its_stated_rate_beside_a_file(tmp_path):
    sample = {
        "audio": recording(noise(0, 441), 44100),
        "hum": np.ones(80, "f"),
        "sample_rate": 8000,
    }
    source = dataset(tmp_path, [sample]).declare({"audio": "audio", "hum": "audio"})
    made = sound(source, [ops.Resample(16000)])
    assert len(made["audio"][0]) == len(made["hum"][0]) == 160
