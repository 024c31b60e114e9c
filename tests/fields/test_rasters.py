import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from direct import compiled_of, dataset, make, sound, warnings_of
from support import command, encode, npy, picture, shared, write_files

ops = fl.ops


def noise(channels, dtype, height=30, width=40):
    values = np.random.default_rng(channels).random((height, width, channels))
    return (values if np.dtype(dtype).kind == "f" else values * np.iinfo(dtype).max).astype(dtype)


def tiff(values, **options):
    tifffile.imwrite(stream := io.BytesIO(), values, **options)
    return stream.getvalue()


def deep_png(values):
    """Pillow cannot write these."""

    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    lines = values.astype(">u2").view(np.uint8).reshape(height, -1)
    # Filter 2 stores each line's difference from the one above.
    filtered = np.insert(np.diff(lines, axis=0, prepend=np.uint8(0)), 0, 2, axis=1)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(filtered.tobytes())), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks)


def folder_of(root, files, suffix="tif"):
    named = {f"a/{n}.{suffix}": data for n, data in enumerate(files)}
    return fl.sources.ImageFolder(write_files(root, named))


def rasters(root, files, suffix="tif"):
    return folder_of(root, files, suffix).declare({"image": "raster"})


def planar(values):
    return tiff(np.moveaxis(values, 2, 0), planarconfig="separate", photometric="minisblack")


def chunky(values):
    return tiff(values, planarconfig="contig", photometric="minisblack", compression="lzw")


@pytest.mark.parametrize(
    ("channels", "dtype", "suffix", "save"),
    [
        *((channels, "uint16", "png", deep_png) for channels in (1, 2, 3, 4)),
        (4, "uint8", "png", lambda values: encode(values, "PNG")),
        (13, "uint16", "npy", npy),
        (2, "int16", "NPY", lambda values: npy(np.asfortranarray(values.astype(">i2")))),
        (1, "float32", "npy", lambda values: npy(values[..., 0].astype(np.float64))),
        (1, "float32", "tif", lambda values: encode(values[..., 0], "TIFF")),
        (4, "uint16", "tif", lambda values: tiff(values, photometric="rgb", byteorder=">")),
        (13, "uint16", "tif", planar),
        (13, "float32", "tiff", chunky),
        (13, "uint16", "tif", tiff),
        (13, "uint16", "tif", lambda values: tiff(np.moveaxis(values, 2, 0))),
    ],
)
def test_a_raster_comes_whole(tmp_path, channels, dtype, suffix, save):
    values = noise(channels, dtype)
    got = sound(rasters(tmp_path, [save(values)], suffix))["image"][0]
    np.testing.assert_array_equal(got, values, strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(11, 17), (30, 13), (71, 90)])
def test_it_is_resampled_as_torchvision_does(tmp_path, dtype, interpolation, size):
    values = noise(5, dtype)
    steps = [
        ops.Crop(3, 2, 33, 25),
        ops.Resize(size, interpolation=interpolation),
        ops.RandomFlip(1),
    ]
    got = sound(rasters(tmp_path, [npy(values)], "npy"), steps)["image"][0]
    chw = torch.from_numpy(values[2:27, 3:36].astype(np.float64)).permute(2, 0, 1)
    expected = tv.resize(chw, size, tv.InterpolationMode(interpolation)).flip(2).permute(1, 2, 0)
    if dtype != "float32":
        expected = expected.clip(0, np.iinfo(dtype).max)
    assert got.dtype == dtype
    np.testing.assert_allclose(got, expected, atol=1e-5 if dtype == "float32" else 0.52)


def test_a_nan_spreads_no_further_than_the_filter(tmp_path):
    values = noise(1, "float32")
    values[10, 10] = np.nan
    got = sound(rasters(tmp_path, [npy(values)], "npy"), [ops.Resize((30, 20))])["image"]
    assert np.argwhere(np.isnan(got[0, ..., 0])).tolist() == [[10, 4], [10, 5]]


def test_normalize_and_fills_are_in_stored_units(tmp_path):
    values, mean = noise(13, "uint16"), np.arange(13) * 1000
    steps = [ops.Pad((31, 40), fill=9999), ops.Normalize(mean, 500), ops.Pad((32, 40), fill=-1)]
    got = sound(rasters(tmp_path, [planar(values)]), steps)["image"][0].transpose(1, 2, 0)
    expected = (np.pad(values, [(0, 1), (0, 0), (0, 0)], constant_values=9999) - mean) / 500
    np.testing.assert_allclose(got[:31], expected, rtol=1e-6)
    assert (got.dtype, got.shape, set(got[31].flat)) == (np.float32, (32, 40, 13), {-1})


def test_beside_an_image_each_normalize_takes_the_fields_that_it_fits(tmp_path):
    depth = noise(1, "float32")[..., 0]
    source = dataset(tmp_path, [{"image": picture(0), "depth": depth}]).declare({"depth": "raster"})
    for_image = ops.Normalize((0.1, 0.2, 0.3), 1)
    np.testing.assert_array_equal(sound(source, [for_image])["depth"][0, ..., 0], depth)
    with pytest.raises(fl.SpecError, match=r"would leave 'image'.*fields="):
        compiled_of(source, [ops.Normalize(2, 4)])
    sound(source, [ops.Normalize(2, 4), for_image])
    steps = [ops.Pad((31, 40), fill=7), for_image, ops.Normalize(2, 4)]
    assert not warnings_of(source, steps)
    got = sound(source, steps)
    np.testing.assert_allclose(got["depth"][0, 0], (np.pad(depth, [(0, 1), (0, 0)]) - 2) / 4)
    np.testing.assert_allclose(got["image"][0, 1, -1], 7 / 255 - 0.2, 1e-5)
    got = sound(source, [ops.Normalize(0.5, 1, fields=["depth"])])
    assert (got["image"].dtype, got["depth"].shape) == (np.uint8, (1, 1, 30, 40))


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (ops.Normalize((1, 2, 3), 1), "Normalize cannot act on 'image'.*3 and 1 numbers"),
        (ops.ColorJitter(0.1), "ColorJitter has nothing to act on in 'image' .raster"),
        (ops.Pad(64, fill=-1), "Pad cannot fill 'image'"),
        (ops.Pad(64, fill=(1, 2, 3)), "Pad cannot fill 'image'"),
    ],
)
def test_an_op_that_does_not_fit_is_refused_before_any_batch(tmp_path, op, message):
    with pytest.raises(fl.SpecError, match=message):
        compiled_of(rasters(tmp_path, [planar(noise(4, "uint16"))]), [op])


def test_a_file_that_is_unlike_the_others_fails_alone(tmp_path):
    good, huge = npy(noise(2, "uint16")), io.BytesIO()
    np.lib.format.write_array_header_1_0(
        huge, {"descr": "<u2", "fortran_order": False, "shape": (1 << 20, 1 << 20, 2)}
    )
    bad = {
        "3 channels of uint16": npy(noise(3, "uint16")),
        "2 channels of uint8": npy(noise(2, "uint8")),
        "cannot be decoded": good[:500],
        "not a type of real number": npy(np.array([[{}]])),
        "its shape is (4,)": npy(np.zeros(4)),
        "the limit": huge.getvalue(),
        "empty": b"",
    }
    failures = make(rasters(tmp_path, [*bad.values(), good, good, good], "npy"))[1]
    assert [cause in failures[n] for n, cause in enumerate(bad)] == [True] * len(failures)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (encode(noise(1, "float32")[..., 0], "TIFF"), "floats from"),
        (encode(noise(1, "uint16")[..., 0] >> 4, "PNG"), "16-bit values from"),
        (deep_png(noise(3, "uint16") >> 4), "16-bit values of up to"),
        (deep_png(noise(3, "uint16") >> 8), "16-bit values of up to"),
        (tiff(noise(4, "uint8"), photometric="rgb"), "a fourth band"),
        (tiff(noise(4, "uint16"), photometric="rgb", extrasamples=[0]), "a fourth band"),
    ],
    ids=range(6),
)
def test_an_image_of_which_little_survives_is_refused(tmp_path, data, words):
    source = folder_of(tmp_path, [encode(picture(0)), data, data])
    with pytest.raises(fl.DataError, match=rf"a/1\.tif: .*{words}.*raster"):
        make(source)
    if "band" in words:
        sound(source.declare({"image": "image"}))
    else:
        with pytest.raises(fl.DataError, match=words):
            make(source.declare({"image": "image"}))
    sound(source.select([1]).declare({"image": "raster"}))


def test_floats_are_refused_late_in_an_epoch_and_are_not_skipped(tmp_path, load):
    floats = shared("cases/float_tiff/set/a/x.tif").read_bytes()
    source = folder_of(tmp_path, [*[encode(picture(0))] * 41, floats, encode(picture(0))])
    with pytest.raises(fl.DataError, match=r"41\.tif: it holds floats.*raster"):
        list(load(fl.Pipeline(source), 1, shuffle=False, on_error="skip"))


def test_a_pil_image_of_floats_is_not_made_black(tmp_path):
    source = dataset(tmp_path, [{"image": Image.fromarray(noise(1, "float32")[..., 0])}])
    with pytest.raises(fl.DataError, match=r"holds floats.*raster"):
        make(source)
    assert sound(source.declare({"image": "raster"}))["image"].dtype == np.float32


def test_what_survives_as_an_image_is_not_refused(tmp_path):
    files = [
        encode(noise(1, "uint16")[..., 0], "PNG"),
        encode(0 * noise(1, "uint16")[..., 0], "PNG"),
        encode(255 * noise(1, "float32")[..., 0], "TIFF"),
        encode(noise(4, "uint8"), "PNG"),
        encode(Image.fromarray(picture(0)).convert("RGBA"), "TIFF"),
        deep_png(noise(3, "uint16")),
        shared("odd_images/png_16bit_gray.png").read_bytes(),
    ]
    sound(folder_of(tmp_path, files))


def test_many_bands_and_arrays_as_images_name_the_remedy(tmp_path):
    assert '"raster"' in make(folder_of(tmp_path / "a", [chunky(noise(13, "uint16"))]))[1][0]
    with pytest.raises(fl.DataError, match=r"for \.npy files, `declare`"):
        make(folder_of(tmp_path / "b", [npy(noise(1, "uint8"))], "npy"))


def test_a_real_float_tiff():
    root = shared("cases/float_tiff/set")
    got = sound(fl.sources.ImageFolder(root).declare({"image": "raster"}))["image"][0]
    np.testing.assert_array_equal(got[..., 0], Image.open(root / "a/x.tif"))


def test_a_format_that_would_be_cut_to_8_bits_fails(tmp_path):
    deep = b"P6 2 1 65535\n" + np.arange(1000, 1006).astype(">u2").tobytes()
    source = rasters(tmp_path, [deep, b"P6 1 1 255\nabc"], "ppm")
    got, failures = make(source)
    assert "cut to 8 bits" in failures[0] and got["image"][0].tobytes() == b"abc"


@pytest.mark.slow
def test_check_warns_as_a_loader_does(tmp_path):
    folder_of(tmp_path, [encode(noise(1, "float32")[..., 0], "TIFF")])
    assert '"raster"' in command("check", tmp_path).stderr
