"""Healthy files are read or blamed on the pipeline, and what would be wrong is refused."""

import av
import numpy as np
import pytest

import feedline as fl
from direct import compiled_of, dataset, make, sound
from feedline_server.codecs import clips, sounds
from feedline_server.codecs.containers import BadMediaError, UnsuitedMediaError
from feedline_server.system.refusing import collecting
from recordings import (
    Pipe,
    audio_folder,
    clip,
    heard,
    noise,
    played,
    recording,
    seen,
    track,
    video_folder,
)
from support import shared

ops = fl.ops
BY_FFMPEG = [
    ("ipod", "aac"),
    ("ipod", "alac"),
    ("adts", "aac"),
    ("mpegts", "aac"),
    ("matroska", "flac"),
    ("matroska", "pcm_u8"),
    ("webm", "libopus"),
    ("wv", "wavpack"),
]


def at_rates(root, rates):
    return audio_folder(root, [recording(noise(0, 900), rate) for rate in rates])


@pytest.mark.parametrize(
    "op", [ops.LogMel(9), ops.Truncate(500, field="audio"), ops.PadTo(2000, field="audio")]
)
def test_an_op_that_counts_samples_refuses_mixed_rates(tmp_path, op):
    source = at_rates(tmp_path, [16000, 44100])
    for before in [], [ops.AudioCrop(0.01)], [ops.Map("users_code:same")]:
        with pytest.raises(fl.SpecError, match=r"0001.wav is at 44100 Hz.*Resample\(16000\)"):
            compiled_of(source, [*before, op])
    assert len(sound(source, [ops.Resample(16000), op])["audio"]) == 2


def test_a_rate_that_the_start_did_not_see_is_refused_in_a_batch_of_its_own(tmp_path):
    source = at_rates(tmp_path, [16000, 44100, *[16000] * 60])
    assert len(sound(source, [ops.LogMel(9)], bounds=[2, 62])["audio"]) == 60
    with pytest.raises(fl.SpecError, match=r"0001.wav is at 44100 Hz, and .*0000.wav"):
        make(source, [ops.LogMel(9)], bounds=[1, 2])
    with collecting() as refusals:
        assert not make(source, [ops.LogMel(9, f_max=9000)])[1]
    assert len(refusals) == 2


def test_mixed_rates_are_delivered_with_their_rates_and_a_bad_file_has_none(tmp_path):
    made = sound(at_rates(tmp_path / "a", [16000, 44100]), [ops.AudioCrop(0.01)])
    assert made["sample_rate"].tolist() == [16000, 44100]
    source = audio_folder(tmp_path / "b", [b"", recording(noise(0, 900))])
    assert list(make(source, [ops.LogMel(9)])[1]) == [0]


def test_a_field_with_an_entry_for_each_instant_is_not_left_behind(tmp_path):
    frames, samples = np.zeros((9, 4, 4, 3), np.uint8), np.zeros(80, np.float32)
    video = dataset(tmp_path, [{"video": frames, "steps": np.arange(9)}] * 2)
    audio = dataset(tmp_path, [{"audio": samples, "steps": samples[None], "sample_rate": 8}] * 2)
    for source, op, named in (
        (video, ops.SampleFrames(4), ops.SampleFrames(4, fields="video")),
        (video, ops.Views({"slow": [ops.SampleFrames(4)]}), None),
        (audio, ops.AudioCrop(1), ops.AudioCrop(1, fields="audio")),
        (audio, ops.Resample(4), None),
    ):
        with pytest.raises(fl.SpecError, match="would leave 'steps' as it is"):
            compiled_of(source, [op])
        assert not named or sound(source, [named])
    assert sound(video.declare({"steps": "plain"}), [ops.SampleFrames(4)])
    one_hot = [{"video": frames[:count], "label": np.eye(9)[0]} for count in (9, 8)]
    assert sound(dataset(tmp_path, one_hot), [ops.SampleFrames(4)])


def test_a_wav_that_misstates_its_size_is_read_whole(tmp_path):
    def stating(whole, samples):
        sizes = [each.to_bytes(4, "little") for each in (whole, samples)]
        return wav[:4] + sizes[0] + wav[8:40] + sizes[1] + wav[44:]

    size = len(wav := recording(samples := noise(0, 4000), form="WAV"))
    streamed = 2_000_000_000, 2_000_000_000 - 36, 10**9, 2**30 - 1, 0x7FFF0000, 0
    files = [stating(size - 8, size), stating(size, size), stating(size + 36, size)]
    files += [stating(size - 8, size - 36), *(stating(n + 36, n) for n in streamed), stating(0, 0)]
    for ours in sound(audio_folder(tmp_path / "a", files))["audio"]:
        np.testing.assert_array_equal(ours, heard(wav))
    forms = {"wav": "le", "aiff": "be", "au": "be"}
    piped = [track(samples, form, f"pcm_s16{end}", stream=Pipe()) for form, end in forms.items()]
    rf64 = recording(samples, form="RF64")
    piped.append(rf64[:20] + bytes(24) + rf64[44:])
    for ours in sound(audio_folder(tmp_path / "b", piped))["audio"]:
        np.testing.assert_allclose(ours, samples[:, 0], atol=1e-4)
    cut = [wav[:-2], stating(1_234_567_036, 1_234_567_000)]
    assert len(make(audio_folder(tmp_path / "c", cut))[1]) == 2


def test_a_wav_that_counts_its_header():
    root = shared("cases/wav_sizes")
    (ours,) = sound(fl.sources.AudioFolder(root))["audio"]
    np.testing.assert_array_equal(ours, heard((root / "a/counts_its_header.wav").read_bytes()))


def flac_of(values, depth, block=200):
    """Mono at 16 kHz, stored verbatim, as no encoder at hand writes every depth."""

    def checked(data, polynomial, width):
        crc = 0
        for bit in np.unpackbits(np.frombuffer(data, np.uint8)).tolist():
            crc = (crc << 1 ^ polynomial * (bit ^ crc >> width - 1)) % (1 << width)
        return data + crc.to_bytes(width // 8, "big")

    stated = 16000 << 44 | depth - 1 << 36 | len(values)
    data = b"fLaC\x80\0\0\x22" + block.to_bytes(2, "big") * 2 + bytes(6)
    data += stated.to_bytes(8, "big") + bytes(16)
    for number, own in enumerate(values.reshape(-1, block).tolist()):
        head = checked(bytes([0xFF, 0xF8, 0x60, 0, number, block - 1]), 0x07, 8)
        bits = int("".join(f"{each % (1 << depth):0{depth}b}" for each in own), 2)
        data += checked(head + b"\2" + bits.to_bytes(block * depth // 8, "big"), 0x8005, 16)
    return data


@pytest.mark.parametrize("depth", [12, 20, 32])
def test_flac_of_any_depth_is_exact_and_its_damage_is_found(tmp_path, depth):
    values = np.random.default_rng(0).integers(-(top := 1 << depth - 1), top, 1000)
    data, frame = flac_of(values, depth), 10 + 25 * depth
    damaged = data[:-500] + bytes([data[-500] ^ 1]) + data[-499:]
    source = audio_folder(tmp_path, [data, data[:-9], data[:-frame], damaged, data * 2])
    made, failures = make(source)
    np.testing.assert_array_equal(made["audio"][0], (values / top).astype(np.float32))
    assert list(failures) == list(make(source, [ops.AudioCrop(0.001)])[1]) == [1, 2, 3, 4]


def test_what_libsndfile_lacks_is_as_ffmpeg_decodes_it(tmp_path):
    files = [track(noise(n, 9000, 1 + n % 2), *each) for n, each in enumerate(BY_FFMPEG[:-1])]
    files += [track(noise(0, 9000, 8)), track(noise(0, 9000), *BY_FFMPEG[-1])]
    source = audio_folder(tmp_path, files)
    whole, middle = sound(source), sound(source, [ops.AudioCrop(0.1, random=False)])
    for data, ours, part in zip(files, whole["audio"], middle["audio"], strict=True):
        np.testing.assert_allclose(ours, played(data), atol=1e-6)
        np.testing.assert_array_equal(part, ours[(len(ours) - len(part)) // 2 :][: len(part)])
        sounds.verify(data)
    assert whole["sample_rate"].tolist() == [16000] * 6 + [48000] + [16000] * 2
    cut = [each[: len(each) * 8 // 10 + 1] for each in files]
    changing = track(noise(0, 9000), "adts") + track(noise(0, 9000), "adts", rate=8000)
    failures = make(audio_folder(tmp_path / "cut", [*cut, changing]), [ops.AudioCrop(0.01)])[1]
    assert list(failures) == list(range(len(cut) + 1)), failures


def test_an_mp3_with_padding_before_it_is_read_unless_it_is_cut_off(tmp_path):
    data = bytes(300) + recording(noise(0, 30_000), form="MP3")
    made, failures = make(audio_folder(tmp_path, [data, data[:-999]]))
    np.testing.assert_allclose(made["audio"][0], played(data), atol=1e-6)
    assert "cut off" in failures[1]


def test_the_sound_of_a_clip_is_read(tmp_path):
    data = shared("video/big_buck_bunny_small.mp4").read_bytes()
    (ours,) = sound(audio_folder(tmp_path, [data]))["audio"]
    np.testing.assert_allclose(ours, played(data), atol=1e-6)


def test_a_healthy_file_of_the_other_kind_is_blamed_on_the_pipeline(tmp_path, load):
    for source, advice in (
        (audio_folder(tmp_path / "a", [clip(3)]), 'declare the field as "video"'),
        (video_folder(tmp_path / "b", [track(noise(0, 999))]), 'declare the field as "audio"'),
    ):
        with pytest.raises(fl.SampleError, match=advice) as caught:
            list(load(fl.Pipeline(source), 1))
        assert "Repair" not in str(caught.value)


def test_colours_that_cannot_be_converted_are_named(tmp_path):
    def tagged(**tags):
        return clip(3, **{"x264-params": ":".join(f"{n}={each}" for n, each in tags.items())})

    for matrix, name in ("bt2020c", "constant luminance"), ("YCgCo", "YCgCo"):
        data = tagged(colormatrix=matrix)
        assert name in make(video_folder(tmp_path / matrix, [data]))[1][0]
        with pytest.raises(UnsuitedMediaError):
            clips.verify(data)
    files = [tagged(colormatrix="bt2020nc", transfer="smpte2084")]
    # The scaler in PyAV 17, the last for Python 3.10, refuses this one.
    files += [tagged(transfer="log100")] * (int(av.__version__.split(".")[0]) > 17)
    np.testing.assert_array_equal(
        list(sound(video_folder(tmp_path / "others", files))["video"]), [*map(seen, files)]
    )


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"form": "mpegts"}, 188),
        ({"form": "mpegts", "codec": "libx265", "x265-params": "log-level=0"}, 188),
        ({"form": "mpegts", "codec": "mpeg2video"}, 188),
        ({"form": "mpeg", "codec": "mpeg2video"}, 2048),
        ({"form": "matroska"}, 101),
    ],
)
def test_a_stream_that_states_no_size_never_ends_in_a_broken_frame(options, step, monkeypatch):
    whole = seen(data := clip(12, 160, 120, g=6, stream=Pipe(), **options))
    refused = 0
    for size in range(len(data) // 2 // step * step, len(data), step)[:20]:
        try:
            clips.index(data[:size])
        except BadMediaError as error:
            refused += "cut off" in str(error)
        else:
            assert all((whole == each).all(axis=(1, 2, 3)).any() for each in seen(data[:size]))
    # A last frame may happen to fill its packet.
    monkeypatch.setattr(clips, "ends_with_a_full_packet", lambda *_: True)
    assert refused and clips.Header(*clips.index(data)["header"]).frames == 12
