"""Regions and cuts of JPEGs, against Pillow's decoding of the whole file."""

import collections
import io
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import jpegs
from feedline_server.backends.jpeg.decoder import decode_region
from feedline_server.backends.jpeg.marks import marks_of
from feedline_server.backends.jpeg.splice import cut
from support import encode, picture, shared


def pixels_of(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def compare(files, rng, crops):
    """Gives the shares of the crops that were decoded, cold and by marks, and that were cut."""
    counts = collections.Counter()
    for data in files:
        whole, marks = pixels_of(data), marks_of(data)
        assert not len(marks) or marks.nbytes + 16 <= 0.05 * len(data)
        for _ in range(crops):
            x, y, width, height = region = jpegs.any_region(rng, *whole.shape[1::-1])
            expected = whole[y : y + height, x : x + width]
            for name, given in (("cold", None), ("marked", marks)):
                if rows := decode_region(data, region, given):
                    counts[name] += 1
                    assert (rows[0][:, rows[1] : rows[1] + width] == expected).all(), region
            if part := cut(data, region, marks):
                counts["cut"] += 1
                small = pixels_of(part.jpeg)
                assert small.shape == (part.height, part.width, 3)
                assert part.width < width + 72 and part.height < height + 34
                assert (small[part.y :, part.x :][:height, :width] == expected).all(), region
    return [counts[name] / crops / len(files) for name in ("cold", "marked", "cut")]


def test_any_crop_subsampling_and_restart_interval():
    rng = np.random.default_rng(0)
    cold, marked, was_cut = compare([jpegs.any_jpeg(rng) for _ in range(900)], rng, 8)
    # Four of the seven kinds are the decoder's, and the smallest files get no marks.
    assert cold == marked > 0.45 and was_cut > 0.8


def test_real_photographs():
    paths = [*shared("photos").glob("*/*.jpg"), *shared("coco/images").glob("*.jpg")]
    files = [path.read_bytes() for path in sorted(paths)]
    assert min(compare(files, np.random.default_rng(0), 3)) > 0.98


def test_a_file_larger_than_a_threads_scratch():
    rng = np.random.default_rng(0)
    data = encode(rng.integers(0, 256, (2400, 2400, 3), np.uint8), quality=80)
    assert (len(data) > 2 << 20, compare([data], rng, 4)) == (True, [1, 1, 1])


def test_every_colour():
    colours = np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8)
    data = encode(Image.fromarray(colours).convert("YCbCr"), quality=100, subsampling=0)
    assert (decode_region(data, (0, 0, 700, 700), None)[0][:, :700] == pixels_of(data)).all()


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
    assert (len(marks_of(data)), decode_region(data, (90, 90, 9, 9), None)) == (0, None)


def test_fuzzing_with_bounds_checks(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, jpegs.__file__, os.environ.get("FUZZ_ROUNDS", "10000")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    counts = dict(word.split("=") for word in done.stdout.split())
    assert all(int(counts[name]) > 200 for name in ("compared", "declined", "marked", "kept"))
