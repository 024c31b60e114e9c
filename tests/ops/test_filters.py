"""Resizing by each filter, padding by each mode, and timm's draws."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from direct import dataset, difference, images_of, make, planned, sound, source_of
from feedline_server.kernels import changes
from feedline_server.transforms import filters
from support import encode

ops = fl.ops
NOISE = np.random.default_rng(0).integers(0, 256, (42, 50, 3), np.uint8)
MODES = ["edge", "reflect", "symmetric"]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return source_of(tmp_path_factory.mktemp("copies"), [encode(NOISE, "PNG")]).repeat(20)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    sample = {
        "image": NOISE,
        "raster": NOISE.astype(np.int32) + (1 << 30),
        "mask": NOISE[..., 0],
        "masks": np.moveaxis(NOISE, 2, 0),
    }
    kinds = {"image": "image", "raster": "raster", "masks": "instance-masks"}
    return dataset(tmp_path_factory.mktemp("scene"), [sample]).declare(kinds)


def by_pillow(method):
    return lambda pixels, size: Image.fromarray(pixels).resize(size[::-1], method)


def by_torch(mode):
    def resized(pixels, size):
        return tv.resize(torch.tensor(pixels.copy()).permute(2, 0, 1), size, mode).permute(1, 2, 0)

    return resized


@pytest.mark.parametrize(
    ("name", "theirs", "most"),
    [
        ("nearest", by_pillow(Image.NEAREST), 0),
        ("nearest-exact", by_torch(InterpolationMode.NEAREST_EXACT), 0),
        ("nearest-floor", by_torch(InterpolationMode.NEAREST), 0),
        ("lanczos", by_pillow(Image.LANCZOS), 2),
        ("pillow-bicubic", by_pillow(Image.BICUBIC), 2),
    ],
)
def test_a_filter_has_its_librarys_pixels(scene, name, theirs, most):
    for size in (1, 1), (21, 35), (63, 7), (42, 175), (30, 50), (119, 45):
        flip = ops.RandomFlip(1)
        got = sound(scene, [flip, ops.Resize(size, interpolation=name), flip])
        expected = np.asarray(theirs(NOISE[:, ::-1], size))[:, ::-1]
        assert difference(got["image"][0], expected).max() <= most
        if not most:
            assert np.array_equal(got["raster"][0] - (1 << 30), expected)


def test_a_raster_has_pillows_lanczos_for_floats(tmp_path):
    values = NOISE[..., 0].astype(np.float32)
    source = dataset(tmp_path, [{"r": values}]).declare({"r": "raster"})
    (ours,) = sound(source, [ops.Resize((70, 21), interpolation="lanczos")])["r"]
    assert difference(ours[..., 0], by_pillow(Image.LANCZOS)(values, (70, 21))).max() < 1e-3


def test_a_random_filter_is_one_of_pillows_two(copies):
    theirs = [by_pillow(each)(NOISE, (60, 30)) for each in (Image.BILINEAR, Image.BICUBIC)]
    images = images_of(copies, [ops.Resize((60, 30), interpolation="random")])
    is_each = np.array([[difference(i, each).max() <= 2 for each in theirs] for i in images])
    assert (is_each.sum(axis=1) == 1).all() and is_each.any(axis=0).all()


@pytest.mark.parametrize("mode", MODES)
def test_every_kind_is_padded_as_in_torchvision(scene, mode):
    flip, margins = ops.RandomFlip(1), [1, 20, 33, 0]
    got = sound(scene, [flip, ops.Pad(padding=margins, padding_mode=mode)])
    stack = tv_tensors.Mask(np.moveaxis(NOISE, 2, 0)[..., ::-1].copy())
    theirs = tv.pad(stack, margins, padding_mode=mode).numpy()
    assert np.array_equal(got["masks"][0], theirs) and np.array_equal(got["mask"][0], theirs[0])
    assert np.array_equal(got["image"][0], np.moveaxis(theirs, 0, 2))
    assert np.array_equal(got["raster"][0] - (1 << 30), got["image"][0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(1, 1), (2, 5)])
def test_a_margin_may_be_wider_than_the_image(tmp_path, mode, size):
    source = source_of(tmp_path, [encode(pixels := NOISE[: size[0], : size[1]], "PNG")])
    (ours,) = images_of(source, [ops.Pad(padding=19, padding_mode=mode)])
    assert np.array_equal(ours, np.pad(pixels, [(19, 19), (19, 19), (0, 0)], mode))


@pytest.mark.parametrize(
    "op",
    [
        *(ops.RandomCrop(70, 60, padding_mode=mode) for mode in MODES),
        *(
            ops.RandomResizedCrop((33, 70), interpolation=name)
            for name in ("nearest", "nearest-exact", "nearest-floor", "lanczos", "random")
        ),
        ops.TimmRandAugment(4, p=0.9),
    ],
)
def test_a_crop_of_the_needed_region_is_that_of_the_whole(copies, op):
    earlier = [ops.RandomFlip(), ops.RandomApply([op], 0.9), ops.RandomFlip()]
    wholes = images_of(copies, earlier)
    for x, y, side in (0, 0, 3), (17, 11, 1), (30, 20, 45):
        crops = images_of(copies, [*earlier, ops.Crop(x, y, side, side)])
        for whole, crop in zip(wholes, crops, strict=True):
            padded = np.pad(whole, [(0, 99), (0, 99), (0, 0)])
            assert np.array_equal(crop, padded[y : y + side, x : x + side])


def test_mirrored_objects_would_lack_boxes(tmp_path):
    sample = {"image": NOISE, "boxes": np.array([[1, 2, 9, 9]], np.float32)}
    with pytest.raises(fl.SpecError, match="cannot pad beside 'boxes'"):
        make(dataset(tmp_path, [sample]), [ops.RandomCrop(32, 4, padding_mode="reflect")])


def test_a_larger_field_is_mirrored_in_line_or_refused(tmp_path):
    sample = {"image": NOISE, "twice": NOISE.repeat(2, 0).repeat(2, 1)}
    source = dataset(tmp_path, [sample]).declare({"image": "image", "twice": "image"})
    got = sound(source, [ops.RandomCrop(60, 20, padding_mode="symmetric")])
    assert np.array_equal(got["twice"][0], got["image"][0].repeat(2, 0).repeat(2, 1))
    with pytest.raises(fl.SpecError, match="cannot reflect 'twice'"):
        make(source, [ops.Pad(padding=4, padding_mode="reflect")])


@pytest.mark.parametrize("kind", ["image", "raster"])
def test_each_of_several_holes_has_a_colour_of_its_own(copies, kind):
    source, normalize = copies.declare({"image": kind}), ops.Normalize(0.5, 0.5, layout="HWC")
    plain = images_of(source, [normalize])[0]
    erasing = ops.RandomErasing(1, (0.04, 0.04), value="random-color", count=(2, 8))
    images = images_of(source, [normalize, erasing])
    holes = [image[(image != plain).any(axis=2)] for image in images]
    counts = {len(np.unique(each, axis=0)) for each in holes}
    assert min(counts) == 2 and max(counts) == 8
    assert np.mean([len(each) for each in holes]) == pytest.approx(0.04 * 42 * 50, rel=0.1)


def test_timms_magnitudes_and_filters_are_drawn_as_stated():
    def turns(**arguments):
        op = ops.TimmRandAugment(1, 6, max_magnitude=20, p=1, transforms=["Rotate"], **arguments)
        turn = planned(op, np.full((2000, 2), 9))[0].transforms[0]
        return np.degrees(np.arcsin(turn.maps[:, 0, 1])) / 3, turn.filters

    magnitudes, kinds = turns(magnitude_std=0.5)
    assert stats.kstest(np.abs(magnitudes), stats.norm(6, 0.5).cdf).pvalue > 1e-3
    assert (kinds == filters.BICUBIC).mean() == pytest.approx(0.5, abs=0.04)
    assert stats.kstest(turns(magnitude_std=np.inf)[0], stats.uniform(-6, 12).cdf).pvalue > 1e-3


def test_timms_weighted_changes_are_drawn_without_replacement():
    names, weights = ["Invert", "Equalize", "AutoContrast"], np.array([0.6, 0.3, 0.1])
    op = ops.TimmRandAugment(p=1, transforms=names, weights=weights)
    first, second = (t.changes for t in planned(op, np.full((3000, 2), 9))[0].transforms[1::2])
    known = np.array([changes.SOLARIZE, changes.EQUALIZE, changes.AUTOCONTRAST])
    counts = (first == known[:, None]).astype(int) @ (second == known[:, None]).T
    expected, differ = 3000 * np.outer(weights / (1 - weights), weights), ~np.eye(3, dtype=bool)
    assert stats.chisquare(counts[differ], expected[differ]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("make_op", "message"),
    [
        (lambda: ops.Resize(9, interpolation="box"), "interpolation"),
        (lambda: ops.Pad(9, padding_mode="wrap"), "padding_mode"),
        (lambda: ops.RandomErasing(count=9), "count"),
        (lambda: ops.RandomHSV(s=1.5), "s must be"),
        (lambda: ops.RandomAffine(0, perspective=0.5), "perspective"),
        (lambda: ops.TimmRandAugment(transforms=["Cutout"]), "Cutout"),
        (lambda: ops.TimmRandAugment(transforms=["Invert"], weights=[1]), "num_ops=2"),
        (lambda: ops.TimmRandAugment(increasing=True, transforms=["Invert"]), "either"),
    ],
)
def test_a_wrong_argument_is_named(make_op, message):
    with pytest.raises(fl.SpecError, match=message):
        make_op()


def test_these_go_through_a_pipeline_file(tmp_path):
    steps = [
        ops.RandomCrop(9, 2, padding_mode="reflect"),
        ops.RandomAffine(0, size=9, perspective=0.001),
        ops.TimmRandAugment(1, magnitude_std=np.inf, transforms=["Invert"], weights=[2]),
        ops.ColorJitter(hue=0.1, pillow=True),
        ops.RandomErasing(value="random-color", count=3),
    ]
    pipeline = fl.Pipeline(fl.sources.ImageFolder("a"), steps)
    pipeline.save(tmp_path / "a.yaml")
    assert fl.Pipeline.load(tmp_path / "a.yaml").to_proto() == pipeline.to_proto()
