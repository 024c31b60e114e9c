import struct

import numpy as np
import pytest
from PIL import Image, ImageFile

import feedline as fl
from direct import compiled_of, difference, images_of, make, source_of, upright
from feedline_server.codecs.libraries import open_with_pillow, rgb_of
from feedline_server.tools import scan
from support import ROOT, encode, picture, shared


def test_every_odd_image_comes_out_as_in_pillow(tmp_path):
    files = [path.read_bytes() for path in sorted(shared("odd_images").iterdir())]
    source = source_of(tmp_path, files)
    resized = images_of(source, [fl.ops.Resize((50, 70))])
    for data, whole, small in zip(files, images_of(source), resized, strict=True):
        assert difference(whole, upright(data)).max() == 0
        assert difference(small, upright(data).resize((70, 50), Image.BILINEAR)).max() <= 1


def test_photographs_are_within_a_level_of_pillow():
    paths = sorted(shared("photos").glob("*/*.jpg"))
    ours = images_of(fl.sources.ImageFolder(shared("photos")), [fl.ops.Resize((224, 224))])
    for path, image in zip(paths, ours, strict=True):
        assert difference(image, Image.open(path).resize((224, 224), Image.BILINEAR)).mean() < 0.3


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "JPEG progressive"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_crop_is_upright_on_every_path(tmp_path, form, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(picture(0, 61, 47), form.split()[0], exif=exif, progressive=" " in form)
    (crop,) = images_of(source_of(tmp_path, [data]), [fl.ops.Crop(3, 18, 29, 20)])
    assert difference(crop, upright(data).crop((3, 18, 32, 38))).max() == 0


@pytest.mark.slow
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_a_region_equals_the_crop_of_a_whole_decode(tmp_path, subsampling, progressive):
    random = np.random.default_rng(0)
    noise = random.integers(0, 256, (67, 83, 3), np.uint8)
    data = encode(noise, subsampling=subsampling, progressive=progressive)
    source, whole = source_of(tmp_path, [data]), np.asarray(upright(data))
    for _ in range(400):
        x, y = random.choice([0, 1, 15, 16, 17, 32, 63, 64, 66], 2)
        width, height = np.minimum(
            random.choice([1, 3, 4, 5, 6, 15, 16, 17, 99], 2), [83 - x, 67 - y]
        )
        (crop,) = images_of(source, [fl.ops.Crop(x, y, width, height)])
        assert difference(crop, whole[y : y + height, x : x + width]).max() == 0, (
            x,
            y,
            width,
            height,
        )


def test_every_colour_mode_becomes_rgb_whatever_the_name(tmp_path):
    red = Image.new("RGB", (16, 16), (200, 30, 30))
    files = [
        encode(red.convert("CMYK")),
        encode(red.convert("RGBA"), "PNG"),
        encode(red.quantize(), "PNG", transparency=b"\x80"),
        encode(red.quantize(), "GIF"),
        encode(red, "BMP"),
        encode(Image.new("L", (16, 16), 90)),
        encode(np.full((16, 16), 90 * 257, np.uint16), "PNG"),
    ]
    colours = [image[8, 8] for image in images_of(source_of(tmp_path, files))]
    np.testing.assert_allclose(colours, [(200, 30, 30)] * 5 + [(90, 90, 90)] * 2, atol=2)


def test_bad_images_fail_alone_even_if_the_crop_is_whole(tmp_path):
    good = encode(picture(0, 200, 200))
    frame = good.index(b"\xff\xc0") + 5
    huge = good[:frame] + struct.pack(">HH", 60_000, 60_000) + good[frame + 4 :]
    cut_png = encode(picture(0, 200, 200), "PNG")[:2000]
    files = [good, good[:-200], b"", b"<html>", huge, cut_png, good + b"trailing bytes"]
    columns, failures = make(source_of(tmp_path, files), [fl.ops.Crop(0, 0, 8, 8)])
    assert columns[".ids"].tolist() == [0, 6]
    assert difference(columns["image"][1], upright(good).crop((0, 0, 8, 8))).max() == 0
    causes = ["truncated", "empty", "not an image", "60000 by 60000", "cannot be decoded"]
    assert all(cause in failures[number] for number, cause in enumerate(causes, 1))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_headers_fail_or_decode_but_never_raise(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    good, random = np.frombuffer(encode(picture(0), exif=exif), np.uint8), np.random.default_rng(0)
    files = []
    for _ in range(400):
        damaged = good.copy()
        damaged[random.integers(2, 260, 2)] = random.integers(0, 256, 2)
        files.append(damaged.tobytes())
    columns, failures = make(source_of(tmp_path, files), [fl.ops.CenterCrop(8)])
    assert failures
    assert sorted([*failures, *columns[".ids"]]) == list(range(400))


def test_pillow_decodes_an_arithmetic_jpeg_that_is_longer_than_one_of_its_reads():
    data = (ROOT / "tests/released/02ba967/data/folder/jpeg/19.jpg").read_bytes()
    assert b"\xff\xc9" in data
    comment = bytes(ImageFile.MAXBLOCK - len(data) + 50)
    longer = data[:2] + b"\xff\xfe" + struct.pack(">H", len(comment) + 2) + comment + data[2:]
    assert difference(rgb_of(open_with_pillow(longer)), upright(data)).max() == 0


def test_a_stray_marker_has_one_outcome_for_every_crop_and_check_lists_it(tmp_path):
    good = encode(picture(0, 96, 160), quality=95)
    at = next(n for n in range(len(good) * 6 // 10, len(good)) if 0xFF not in good[n - 1 : n + 3])
    codes = range(1, 0xFF)
    source = source_of(tmp_path, [good[:at] + bytes([0xFF, n]) + good[at + 2 :] for n in codes])
    whole, failures = make(source)
    assert codes.index(0x47) in failures
    for top in (0, 72, 144):
        crops, same = make(source, [fl.ops.Crop(8, top, 16, 16)])
        assert same.keys() == failures.keys()
        for crop, image in zip(crops["image"], whole["image"], strict=True):
            assert difference(crop, image[top : top + 16, 8:24]).max() == 0
    assert len(scan._examine(compiled_of(source), range(len(codes)))) == len(codes)
