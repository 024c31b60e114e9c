import numpy as np
import pytest

import feedline as fl
from direct import sound
from recordings import audio_folder, heard, noise, recording
from support import shared

ops = fl.ops


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:n_fft=.* is too large", "ignore:Empty filters")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_mels": 64, "n_fft": 1024, "hop_length": 256, "mel_scale": "htk", "norm": False},
        {"n_mels": 40, "n_fft": 512, "win_length": 401, "f_min": 20, "f_max": 7600},
        {"n_mels": 9, "n_fft": 2 * 3 * 7 * 11, "hop_length": 999},
        {"n_mels": 128, "mel_scale": "htk"},
    ],
)
def test_it_is_librosas_within_a_thousandth_of_the_power(tmp_path, options):
    librosa = pytest.importorskip("librosa")
    files = [recording(noise(n, n)) for n in (20_000, 1600, 37)]
    made = sound(audio_folder(tmp_path, files), [ops.LogMel(**options, log="db")])["audio"]
    theirs = {"n_mels": 80, "n_fft": 400, "hop_length": 160, "pad_mode": "reflect"} | options
    theirs |= {"htk": theirs.pop("mel_scale", "") == "htk", "fmin": theirs.pop("f_min", 0)}
    theirs |= {
        "fmax": theirs.pop("f_max", None),
        "norm": "slaney" if theirs.get("norm", 1) else None,
    }
    for ours, data in zip(made, files, strict=True):
        powers = librosa.feature.melspectrogram(y=heard(data).astype(float), sr=16000, **theirs).T
        np.testing.assert_allclose(10 ** (ours / 10), powers, 1e-3, 1e-10 * max(1, powers.max()))


@pytest.mark.slow
def test_the_manuals_settings_give_whispers_features(tmp_path):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor()
    files = [each.read_bytes() for each in shared("audio/speech").glob("*.flac")]
    files.append(recording(np.tile(heard(files[0]), 4)))
    steps = [
        ops.Resample(16000),
        ops.Truncate(480_000, field="audio"),
        ops.PadTo(480_000, field="audio"),
        ops.LogMel(log="whisper"),
    ]
    theirs = extractor([*map(heard, files)], sampling_rate=16000, return_tensors="np")
    ours = sound(audio_folder(tmp_path, files), steps)["audio"]
    np.testing.assert_allclose(ours.swapaxes(1, 2), theirs["input_features"], atol=1e-4)


def test_a_tone_is_in_its_band_and_silence_at_the_floor(tmp_path):
    tone = np.sin(2 * np.pi * 1000 * np.arange(8000) / 16000) * (np.arange(8000) < 4000)
    source = audio_folder(tmp_path, [recording(tone / 2, form="WAV", subtype="FLOAT")])
    (made,) = sound(source, [ops.LogMel()])["audio"]
    assert made.shape == (51, 80) and set(made[2:23].argmax(axis=1)) == {26}
    np.testing.assert_allclose(made[27:], np.log(1e-10), 1e-6)


@pytest.mark.parametrize("zero_masking", [False, True])
def test_spec_augment_masks_one_run_of_each_up_to_its_limit(tmp_path, zero_masking):
    source = audio_folder(tmp_path, [recording(noise(0, 16000))]).repeat(200)
    masking = ops.SpecAugment(1, 30, 1, 9, p=0.1, zero_masking=zero_masking)
    plain, masked = (sound(source, [ops.LogMel(), *more])["audio"] for more in ([], [masking]))
    widths = set()
    for before, after in zip(plain, masked, strict=True):
        is_masked = before != after
        frames, bands = is_masked.all(axis=1), is_masked.all(axis=0)
        assert (is_masked == frames[:, None] | bands).all()
        assert all(np.diff(run, prepend=False, append=False).sum() <= 2 for run in (frames, bands))
        np.testing.assert_allclose(after[is_masked], 0 if zero_masking else before.mean(), 1e-5)
        widths.add((frames.sum(), bands.sum()))
    assert [set(each) for each in zip(*widths, strict=True)] == [set(range(11)), set(range(10))]
