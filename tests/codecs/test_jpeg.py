"""Regions of JPEGs, against Pillow's decoding of the whole file."""

import collections
import io
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import jpegs
from handmade import handmade_jpeg
from jpegs import marks_in, natively
from support import encode, picture, shared


def pixels_of(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def compare(files, rng, crops):
    """Gives the shares of the crops that were decoded, cold and by marks."""
    counts = collections.Counter()
    for data in files:
        whole, marks = pixels_of(data), marks_in(data)
        assert not len(marks) or marks.nbytes + 16 <= 0.05 * len(data)
        for _ in range(crops):
            x, y, width, height = region = jpegs.any_region(rng, *whole.shape[1::-1])
            expected = whole[y : y + height, x : x + width]
            for name, given in (("cold", None), ("marked", marks)):
                if (pixels := natively(data, region, given)) is not None:
                    counts[name] += 1
                    assert (pixels == expected).all(), region
    return [counts[name] / crops / len(files) for name in ("cold", "marked")]


@pytest.mark.slow
def test_any_crop_subsampling_and_restart_interval():
    rng = np.random.default_rng(0)
    cold, marked = compare([jpegs.any_jpeg(rng) for _ in range(900)], rng, 8)
    # The rest are a few pixels wide.
    assert cold == marked > 0.9


@pytest.mark.slow
def test_any_sampling_and_huffman_tables():
    rng = np.random.default_rng(0)
    assert compare([handmade_jpeg(rng) for _ in range(300)], rng, 8) == [1, 1]


@pytest.mark.slow
def test_real_photographs():
    paths = [*shared("photos").glob("*/*.jpg"), *shared("coco/images").glob("*.jpg")]
    files = [path.read_bytes() for path in sorted(paths)]
    assert min(compare(files, np.random.default_rng(0), 3)) > 0.98


def test_a_file_larger_than_a_threads_scratch():
    rng = np.random.default_rng(0)
    data = encode(rng.integers(0, 256, (2400, 2400, 3), np.uint8), quality=80)
    assert (len(data) > 2 << 20, compare([data], rng, 4)) == (True, [1, 1])


def test_blocks_that_are_full_sparse_or_out_of_range():
    """A block's last coefficient may be either of a pair, and then no code ends the block."""
    rng = np.random.default_rng(0)
    spreads = np.geomspace(0.3, 200, 40).repeat(8)[:, None, None]
    noise = (128 + spreads * rng.normal(size=(320, 203, 3))).clip(0, 255).astype(np.uint8)
    files = [
        encode(noise, quality=quality, optimize=optimize)
        for quality in (5, 60, 90, 97, 100)
        for optimize in (False, True)
    ]
    for data in files:
        assert (natively(data, (0, 0, 203, 320)) == pixels_of(data)).all()
    at = files[-1].index(b"\xff\xdb") + 5
    assert natively(files[-1][:at] + b"\xff" * 64 + files[-1][at + 64 :], (0, 0, 203, 320)) is None


def test_every_colour():
    colours = np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8)
    data = encode(Image.fromarray(colours).convert("YCbCr"), quality=100, subsampling=0)
    assert (natively(data, (0, 0, 700, 700)) == pixels_of(data)).all()


@pytest.mark.parametrize(
    "data",
    [
        encode(Image.fromarray(picture(0, 99, 99)).convert("CMYK")),
        encode(picture(0, 99, 99), "BMP"),
        encode(picture(0, 99, 99))[:-200] + b"\xff\xd9",
        b"",
    ],
    ids=["cmyk", "bmp", "short", "empty"],
)
def test_others_are_declined(data):
    assert (len(marks_in(data)), natively(data, (90, 90, 9, 9))) == (0, None)


@pytest.mark.slow
def test_fuzzing_with_bounds_checks(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, jpegs.__file__, os.environ.get("FUZZ_ROUNDS", "10000")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    counts = dict(word.split("=") for word in done.stdout.split())
    assert all(int(counts[name]) > 200 for name in ("compared", "declined", "marked", "kept"))
