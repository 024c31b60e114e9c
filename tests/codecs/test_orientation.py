import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

import feedline as fl
from direct import sound, source_of, upright
from support import encode, picture, shared, write_files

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


def coco(root, orientation, width, height):
    document = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": width, "height": height}],
        "categories": [{"id": 1, "name": "thing"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}],
    }
    write_files(
        root, {"1.jpg": by_exif("JPEG", orientation), "a.json": json.dumps(document).encode()}
    )
    return fl.sources.Coco(root / "a.json", root)


@pytest.mark.parametrize(
    ("orientation", "stated", "exif", "advice"),
    [
        (6, (40, 30), True, "pass exif=False"),
        (3, (40, 30), True, "pass exif=False"),
        (6, (30, 40), False, "leave out exif=False"),
        (6, (40, 30), False, None),
        (6, (30, 40), True, None),
        (1, (40, 30), True, None),
    ],
)
def test_boxes_that_may_be_for_the_other_way_up_warn(
    tmp_path, load, recwarn, orientation, stated, exif, advice
):
    (batch,) = load(fl.Pipeline(coco(tmp_path, orientation, *stated), exif=exif), 1)
    assert batch["boxes"][0].tolist() == [[1, 2, 4, 6]]
    said = [str(each.message) for each in recwarn if each.category is UserWarning]
    assert [advice in text and "1.jpg" in text for text in said] == [True] * bool(advice)


def test_real_files():
    root = shared("cases/png_orientation/set")
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO((root / "a/x.png").read_bytes())))
    got = sound(fl.sources.ImageFolder(root))["image"][0]
    np.testing.assert_array_equal(got, expected.convert("RGB"))
    root = shared("cases/coco_stored_pixels")
    got = sound(fl.sources.Coco(root / "set.json", root), exif=False)
    assert got["boxes"][0].tolist() == [[0, 0, 8, 8], [40, 16, 48, 24]]
    np.testing.assert_array_equal(got["image"][0], Image.open(root / "1.jpg").convert("RGB"))
