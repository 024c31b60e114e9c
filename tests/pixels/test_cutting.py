"""Cuts of JPEGs, against Pillow's decoding of the whole file."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import jpegs
from feedline_server.backends.jpeg.cut import cut, marks_of
from support import encode, picture, shared


def pixels_of(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def count_cuts(data, rng, crops):
    """Compares each, made with and without marks."""
    whole, marks, count = pixels_of(data), marks_of(data), 0
    assert not len(marks) or marks.nbytes + 16 <= 0.05 * len(data)
    for _ in range(crops):
        x, y, width, height = region = jpegs.any_region(rng, *whole.shape[1::-1])
        for given in (None, marks):
            if part := cut(data, region, given):
                small, count = pixels_of(part.jpeg.tobytes()), count + 1
                assert small.shape == (part.height, part.width, 3)
                assert part.width < width + 72 and part.height < height + 34
                ours = small[part.y : part.y + height, part.x : part.x + width]
                assert (ours == whole[y : y + height, x : x + width]).all(), region
    return count


def test_any_crop_subsampling_and_restart_interval():
    rng = np.random.default_rng(0)
    assert sum(count_cuts(jpegs.any_jpeg(rng), rng, 8) for _ in range(600)) > 0.98 * 600 * 16


def test_real_photographs():
    paths = [*shared("photos").glob("*/*.jpg"), *shared("coco/images").glob("*.jpg")]
    rng = np.random.default_rng(0)
    assert sum(count_cuts(path.read_bytes(), rng, 2) for path in sorted(paths)) > 3.9 * len(paths)


def test_a_file_larger_than_a_threads_scratch():
    rng = np.random.default_rng(0)
    data = encode(rng.integers(0, 256, (1400, 1400, 3), np.uint8), quality=98)
    assert (len(data) > 2 << 20, count_cuts(data, rng, 2)) == (True, 4)


@pytest.mark.parametrize(
    "data",
    [
        encode(picture(0, 99, 99), progressive=True),
        encode(Image.fromarray(picture(0, 99, 99)).convert("CMYK")),
        encode(picture(0, 99, 99), "PNG"),
        encode(picture(0, 99, 99))[:-200] + b"\xff\xd9",
        b"",
    ],
    ids=["progressive", "cmyk", "png", "short", "empty"],
)
def test_others_are_declined(data):
    assert (len(marks_of(data)), cut(data, (90, 90, 9, 9))) == (0, None)


def test_fuzzing_with_bounds_checks(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, jpegs.__file__, os.environ.get("FUZZ_ROUNDS", "10000")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    counts = dict(word.split("=") for word in done.stdout.split())
    assert all(int(counts[name]) > 200 for name in ("cut", "declined", "marked", "kept"))
