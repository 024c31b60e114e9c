import io

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import feedline as fl
from direct import sound, source_of, upright
from support import encode, picture, shared

XMP = ('<rdf:Description tiff:Orientation="{}"/>', "<tiff:Orientation>{}</tiff:Orientation>")


def by_exif(form, orientation, **options):
    (exif := Image.Exif())[0x0112] = orientation
    return encode(picture(0), form, exif=exif, **options)


def by_xmp(form, orientation):
    text = XMP[orientation % 2].format(orientation)
    if form != "PNG":
        return encode(picture(0), form, xmp=text.encode())
    (chunks := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", text)
    return encode(picture(0), form, pnginfo=chunks)


def after_the_pixels(form, orientation):
    data = by_exif(form, orientation)
    start, stop = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    return data[:start] + data[stop:-12] + data[start:stop] + data[-12:]


@pytest.mark.parametrize("kind", ["image", "raster"])
@pytest.mark.parametrize(
    ("form", "save"),
    [
        *((form, by_exif) for form in ("JPEG", "PNG", "WEBP", "TIFF")),
        *((form, by_xmp) for form in ("JPEG", "PNG", "WEBP")),
        ("PNG", after_the_pixels),
    ],
)
def test_it_is_turned_as_pillow_turns_it_or_left_as_stored(tmp_path, form, save, kind):
    files = [save(form, orientation) for orientation in range(1, 9)]
    source = source_of(tmp_path, files).declare({"image": kind})
    turned, stored = (sound(source, exif=exif)["image"] for exif in (True, False))
    for row, data in enumerate(files):
        np.testing.assert_array_equal(turned[row], upright(data))
        np.testing.assert_array_equal(stored[row], upright(files[0]))
    assert turned[5].shape == (40, 30, 3)


def test_exif_wins_over_xmp(tmp_path):
    data = by_exif("JPEG", 1, xmp=XMP[0].format(6).encode())
    assert sound(source_of(tmp_path, [data]))["image"][0].shape == (30, 40, 3)


@pytest.mark.parametrize("steps", [[], [fl.ops.RandomFlip(0)]])
def test_a_cache_keeps_the_two_ways_apart(tmp_path, load, servers, steps):
    source, address = source_of(tmp_path, [by_exif("JPEG", 3)]), servers.serve().address
    loaders = [load(fl.Pipeline(source, steps, exif), 1, address=address) for exif in (True, False)]
    for _ in range(3):
        (turned,), (stored,) = loaders
        np.testing.assert_array_equal(turned["image"][0], stored["image"][0][::-1, ::-1])


def test_real_files():
    root = shared("cases/png_orientation/set")
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO((root / "a/x.png").read_bytes())))
    got = sound(fl.sources.ImageFolder(root))["image"][0]
    np.testing.assert_array_equal(got, expected.convert("RGB"))
