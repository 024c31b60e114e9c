import io
import pickle

import av
import numpy as np
import pytest

from feedline_server.codecs import flac
from recordings import heard, noise, recording
from support import run_python

LENGTH = 20_011
FUZZ = """
import pickle, sys
import numpy as np
from feedline_server.codecs import flac

rng = np.random.default_rng(0)
for data in pickle.load(open(sys.argv[1], "rb")):
    whole = np.frombuffer(data, np.uint8).copy()
    assert flac.decode(whole, good := np.empty(flac.header(whole)[0], "f"))
    for _ in range(int(sys.argv[2])):
        own = whole[: rng.choice([len(whole), rng.integers(42, len(whole))])].copy()
        reach = min(len(own), rng.choice([200, len(own)]))
        places = rng.integers(41, reach, rng.integers(1, 4))
        own[places] = rng.integers(0, 256, len(places))
        assert not flac.decode(own, out := np.empty_like(good)) or (out == good).all()
"""


def by_ffmpeg(samples, **options):
    """Its encoder can be made to use each kind of frame."""
    layout = ("mono", "stereo")[samples.shape[1] - 1]
    with av.open(stream := io.BytesIO(), "w", "flac") as out:
        audio = out.add_stream(
            "flac", 12345, {n: str(v) for n, v in options.items()}, layout=layout
        )
        frame = av.AudioFrame.from_ndarray(
            (samples * 32767).astype("i2").reshape(1, -1), "s16", layout
        )
        frame.sample_rate = 12345
        out.mux([*audio.encode(frame), *audio.encode()])
    return stream.getvalue()


def files():
    rng, stereo = np.random.default_rng(0), noise(1, LENGTH, 2)
    spikes = noise(2, LENGTH) / 999 + (rng.random((LENGTH, 1)) < 0.001) * 0.9
    coarse, loud = np.round(stereo * 8) / 16, rng.uniform(-1, 1, (LENGTH, 1))
    for samples in stereo, spikes, coarse, loud, 0 * loud + 0.25, noise(3, LENGTH, 6), stereo[:5]:
        yield from (
            recording(samples, 22050, "FLAC", each) for each in ("PCM_S8", "PCM_16", "PCM_24")
        )
    for mode in "indep", "left_side", "right_side", "mid_side":
        yield by_ffmpeg(stereo, ch_mode=mode)
    for order in range(5):
        yield by_ffmpeg(
            stereo, lpc_type="fixed", min_prediction_order=order, max_prediction_order=order
        )
    for order in 1, 7, 9, 32:
        yield by_ffmpeg(spikes, min_prediction_order=order, max_prediction_order=order)
    for size in 17, 192, 576, 1000:
        yield by_ffmpeg(stereo, frame_size=size)


def test_it_gives_libsndfiles_samples_and_declines_no_sound_file():
    for data in files():
        file = np.frombuffer(data, np.uint8).copy()
        out = np.empty(flac.header(file)[0], np.float32)
        assert flac.decode(file, out)
        np.testing.assert_allclose(out, heard(data), 0, 0 if file[20] >> 1 & 7 < 2 else 1e-7)


@pytest.mark.slow
def test_a_damaged_file_is_declined_within_bounds(tmp_path, monkeypatch):
    (tmp_path / "files").write_bytes(pickle.dumps(list(files())))
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert not run_python(FUZZ, tmp_path / "files", 300).stdout
