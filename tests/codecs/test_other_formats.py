"""Regions of PNGs, WebPs and progressive JPEGs, against Pillow's decoding of the whole file."""

import io
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

import feedline as fl
import jpegs
import pngs
from direct import difference, images_of, make, source_of, upright
from feedline_server.system.context import Context
from jpegs import natively
from support import encode, picture, shared

pytestmark = pytest.mark.filterwarnings("ignore:Palette images")


def any_webp(rng):
    pixels = rng.integers(0, 256, (*rng.integers(1, 70, 2), rng.choice([3, 4])), np.uint8)
    return encode(pixels, "WEBP", lossless=rng.random() < 0.3, quality=int(rng.integers(100)))


def any_progressive(rng):
    width, height = rng.integers(5, 90, 2)
    noise = rng.normal(0, rng.choice([0, 4, 30]), (height, width, 3))
    pixels = (picture(0, width, height) + noise).clip(0, 255).astype(np.uint8)
    return jpegs.progressive(rng, pixels[..., 0] if rng.random() < 0.2 else pixels)


@pytest.mark.parametrize("any_file", [pngs.any_png, any_webp, any_progressive])
def test_any_region_is_pillows(any_file):
    rng = np.random.default_rng(0)
    for _ in range(250):
        whole = np.asarray(upright(data := any_file(rng)))
        for _ in range(4):
            x, y, width, height = region = jpegs.any_region(rng, *whole.shape[1::-1])
            assert (
                difference(natively(data, region), whole[y : y + height, x : x + width]).max() == 0
            )


@pytest.mark.parametrize(
    "options", [{"form": "PNG"}, {"form": "WEBP"}, {"progressive": True, "quality": 97}]
)
def test_real_photographs(options):
    rng, form = np.random.default_rng(0), options.pop("form", "JPEG")
    for path in sorted(shared("photos").glob("*/*.jpg"))[::20]:
        whole = upright(data := encode(Image.open(path), form, **options))
        x, y, width, height = region = jpegs.any_region(rng, *whole.size)
        assert (
            difference(natively(data, region), whole.crop((x, y, x + width, y + height))).max() == 0
        )


def with_chunks(change):
    indexed = Image.fromarray(picture(0, 40, 30)).quantize(200)
    return pngs.joined(change(list(pngs.chunks_of(encode(indexed, "PNG")))))


def animated(form):
    frames = [Image.fromarray(picture(n, 40, 30)) for n in range(2)]
    frames[0].save(stream := io.BytesIO(), form, save_all=True, append_images=frames[1:])
    return stream.getvalue()


def without_last_scan(jpeg):
    return jpeg[: jpeg.rindex(b"\xff\xc4")] + b"\xff\xd9"


@pytest.mark.parametrize(
    "data",
    [
        animated("PNG"),
        animated("WEBP"),
        encode(picture(0, 40, 30)[..., 0] * np.uint16(250), "PNG"),
        with_chunks(lambda chunks: chunks[:-1]),
        with_chunks(lambda chunks: [(n, d[:30] if n == b"PLTE" else d) for n, d in chunks]),
        without_last_scan(encode(picture(0, 40, 30), progressive=True)),
    ],
    ids=["apng", "animated webp", "16 bits", "no end", "short palette", "a scan too few"],
)
def test_what_is_unusual_goes_to_pillow(tmp_path, data):
    assert natively(data, (0, 0, 40, 30)) is None
    assert difference(images_of(source_of(tmp_path, [data]))[0], upright(data)).max() == 0


@pytest.mark.parametrize("form", ["PNG", "WEBP", "JPEG"])
def test_damage_has_one_outcome_for_every_crop(tmp_path, form):
    rng = np.random.default_rng(0)
    good = encode(
        picture(0, 48, 200) ^ rng.integers(0, 9, (200, 48, 3), np.uint8), form, progressive=True
    )
    source = source_of(tmp_path, [good, *(jpegs.damaged(rng, good) for _ in range(300))])
    steps = [fl.ops.Crop(0, 0, 48, 200)]
    wholes, failures = make(source, steps)
    assert len(failures) > 20 and 0 not in failures
    for top in (0, 100):
        crops, same = make(source, [*steps, fl.ops.Crop(8, top, 16, 16)])
        assert same.keys() == failures.keys()
        np.testing.assert_array_equal(crops["image"], wholes["image"][:, top : top + 16, 8:24])


def test_a_png_is_inflated_only_down_to_the_crop():
    def cut_short(chunks):
        lines = zlib.decompress(dict(chunks)[b"IDAT"])
        return [(n, zlib.compress(lines[: 41 * 20]) if n == b"IDAT" else d) for n, d in chunks]

    whole, short = with_chunks(list), with_chunks(cut_short)
    assert (
        difference(natively(short, (0, 5, 40, 15)), upright(whole).crop((0, 5, 40, 20))).max() == 0
    )
    assert natively(short, (0, 5, 40, 16)) is None


@pytest.mark.parametrize(
    "options",
    [{"form": "PNG"}, {"form": "WEBP"}, {"form": "JPEG"}, {"form": "JPEG", "progressive": True}],
)
@pytest.mark.slow
def test_small_images_cost_no_python_and_no_task_each(tmp_path, options):
    class Counting(Context):
        def run(self, tasks):
            counts["tasks"] += len(tasks)
            super().run(tasks)

    def count_call(frame, event, argument):
        counts["calls"] += 1

    options = dict(options)
    source, found = (
        source_of(tmp_path, [encode(picture(0, 32, 32), options.pop("form"), **options)] * 200),
        [],
    )
    steps = [fl.ops.RandomCrop(32, padding=4), fl.ops.RandomFlip(), fl.ops.RandAugment()]
    for size in (50, 50, 150):
        counts = {"tasks": 0, "calls": 0}
        sys.setprofile(count_call)
        try:
            make(source, steps, bounds=[0, size], context=Counting())
        finally:
            sys.setprofile(None)
        found.append(counts)
    assert found[2]["tasks"] == 1 and found[2]["calls"] - found[1]["calls"] < 50
