import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from direct import difference, images_of, make, planned, source_of
from feedline_server.kernels.pixel_plan import PixelPlan
from support import encode, picture

SIZES = [(1, 1), (1, 37), (90, 2), (33, 20), (21, 64), (150, 131)]
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
SIDE, CORNER = st.integers(1, 48), st.integers(-12, 30)
# Each is an op, and what torchvision does for it.
PAIRS = st.one_of(
    st.builds(lambda h, w: (fl.ops.Resize((h, w)), v2.Resize((h, w))), SIDE, SIDE),
    st.builds(lambda h, w: (fl.ops.CenterCrop((h, w)), v2.CenterCrop((h, w))), SIDE, SIDE),
    st.builds(
        lambda x, y, w, h: (fl.ops.Crop(x, y, w, h), lambda i: i.crop((x, y, x + w, y + h))),
        *(CORNER, CORNER, SIDE, SIDE),
    ),
    st.just((fl.ops.RandomFlip(1), tv.horizontal_flip)),
)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    arrays = [picture(number, *size) for number, size in enumerate(SIZES)]
    source = source_of(tmp_path_factory.mktemp("sizes"), [encode(each, "PNG") for each in arrays])
    return source, [Image.fromarray(each) for each in arrays]


def tables(op, size, count=4000):
    sizes = np.tile(size, (count, 1))
    return PixelPlan(sizes, planned(op, sizes)[0].transforms).passes[0].table


@settings(max_examples=300)
@given(st.lists(PAIRS, max_size=5))
def test_any_chain_of_ops_is_torchvisions(pictures, pairs):
    source, originals = pictures
    for ours, theirs in zip(images_of(source, [op for op, _ in pairs]), originals, strict=True):
        for _, transform in pairs:
            theirs = transform(theirs)
        resizes = sum(isinstance(op, fl.ops.Resize) for op, _ in pairs)
        assert difference(ours, theirs).max() <= resizes


@pytest.mark.parametrize(("size", "max_size"), [(20, None), (7, None), (10, 400)])
def test_a_short_side_resize_is_ragged(pictures, size, max_size):
    source, originals = pictures
    column = make(source, [fl.ops.Resize(size, max_size)])[0]["image"]
    assert isinstance(column, fl.Ragged)
    for ours, original in zip(column, originals, strict=True):
        assert difference(ours, v2.Resize(size, max_size=max_size)(original)).max() <= 1


def test_images_of_one_size_are_still_ragged_with_no_resize(tmp_path):
    column = make(source_of(tmp_path, [encode(picture(0))] * 2))[0]["image"]
    assert column.shapes.tolist() == [[30, 40, 3]] * 2
    assert column.to_padded(7).shape == (2, 30, 40, 3)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_normalize_and_padding_on_either_side_of_it(pictures, dtype, layout):
    source, _ = pictures
    before = [fl.ops.Resize((9, 13)), fl.ops.CenterCrop((11, 15))]
    after = [fl.ops.Normalize(MEAN, STD, dtype, layout), fl.ops.CenterCrop((15, 17))]
    for levels, ours in zip(
        images_of(source, before), images_of(source, before + after), strict=True
    ):
        scaled = torch.tensor(levels).permute(2, 0, 1) / 255
        theirs = tv.center_crop(tv.normalize(scaled, MEAN, STD), (15, 17)).numpy().astype(dtype)
        assert ours.dtype == dtype
        np.testing.assert_allclose(
            ours, theirs if layout == "CHW" else theirs.transpose(1, 2, 0), atol=1e-6
        )


@pytest.mark.parametrize("width", [7, 8, 9, 64])
@pytest.mark.parametrize(("mean", "std"), [(MEAN, STD), ((0.485,), (1e-3,)), ((0,), (1,))])
def test_every_level_is_normalized_to_the_bit_in_both_layouts(tmp_path, width, mean, std):
    levels = np.resize(np.arange(256, dtype=np.uint8), (256, width, 3))
    source = source_of(tmp_path, [encode(levels, "PNG")])
    expected = (levels / np.float32(255) - np.float32(mean)) / np.float32(std)
    for layout, axes in (("CHW", (2, 0, 1)), ("HWC", (0, 1, 2))):
        (ours,) = images_of(source, [fl.ops.Normalize(mean, std, "float32", layout)])
        assert ours.tobytes() == expected.transpose(axes).tobytes()


@pytest.mark.parametrize("size", [(500, 333), (40, 400), (3, 2)])
def test_random_resized_crops_are_drawn_as_torchvisions(size):
    torch.manual_seed(0)
    image = torch.empty(3, size[1], size[0])
    draws = [v2.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(4000)]
    theirs, ours = (
        np.array(draws)[:, [1, 0, 3, 2]],
        tables(fl.ops.RandomResizedCrop(8), size)[:, :4],
    )
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= size).all()
    assert (np.abs(ours.mean(0) - theirs.mean(0)) <= 0.1 * theirs.std(0) + 1e-9).all()
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.12)


def test_a_random_resized_crop_has_the_pixels_of_its_rectangle(tmp_path):
    original = Image.fromarray(picture(0, 300, 200))
    source, op = (
        source_of(tmp_path, [encode(original, "PNG")] * 8),
        fl.ops.RandomResizedCrop((40, 50)),
    )
    for ours, (x, y, w, h) in zip(
        images_of(source, [op]), tables(op, (300, 200), 8)[:, :4], strict=True
    ):
        assert difference(ours, tv.resized_crop(original, y, x, h, w, (40, 50))).max() <= 1


def test_a_random_crop_reaches_every_place_of_the_padded_image(tmp_path):
    pixels = picture(0, 3, 2)
    padded = np.pad(pixels, ((1, 1), (2, 2), (0, 0)), constant_values=9)
    places = {padded[y : y + 2, x : x + 4].tobytes() for y in range(3) for x in range(4)}
    source = source_of(tmp_path, [encode(pixels, "PNG")] * 150)
    crops = images_of(source, [fl.ops.RandomCrop((2, 4), padding=(2, 1), fill=9)])
    assert {crop.tobytes() for crop in crops} == places


def test_a_random_crop_larger_than_its_image_fails_unless_told_to_pad(pictures):
    assert sorted(make(pictures[0], [fl.ops.RandomCrop(20)])[1]) == [0, 1, 2]
    assert len(images_of(pictures[0], [fl.ops.RandomCrop(20, pad_if_needed=True)])) == len(SIZES)


def test_flips_have_their_probability():
    assert tables(fl.ops.RandomFlip(0.25), (4, 4))[:, 14].mean() == pytest.approx(0.25, abs=0.03)


def test_a_sample_does_not_depend_on_its_batch(pictures):
    chain = [fl.ops.RandomFlip(), fl.ops.CenterCrop(30), fl.ops.RandomResizedCrop(17)]
    for number, together in enumerate(images_of(pictures[0], chain)):
        (alone,) = images_of(pictures[0], chain, bounds=[number, number + 1])
        np.testing.assert_array_equal(alone, together)


def test_an_output_over_the_pixel_limit_fails_before_it_is_made(tmp_path):
    source = source_of(tmp_path, [encode(picture(0, 9000, 1), "PNG")])
    assert "over the limit" in make(source, [fl.ops.Resize(256)])[1][0]
    assert images_of(source, [fl.ops.Resize(256), fl.ops.CenterCrop(8)])[0].shape == (8, 8, 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.ops.Resize(0), "Resize: size must be from 1"),
        (lambda: fl.ops.Resize("big"), "size=.* is not valid"),
        (lambda: fl.ops.Resize((1, 2, 3)), "1 or 2 numbers"),
        (lambda: fl.ops.Resize((50_000, 50_000)), "over the limit"),
        (lambda: fl.ops.RandomFlip(float("nan")), "p must be"),
        (lambda: fl.ops.RandomResizedCrop(8, scale=(1, 0.5)), "smallest, largest"),
        (lambda: fl.Pipeline(fl.sources.ImageFolder("a"), [fl.ops.Normalize(123, 58)]), "divide"),
        (lambda: fl.ops.Normalize(0.5, 0), "std"),
        (lambda: fl.Pipeline(fl.sources.ImageFolder("a"), [abs]), "is not an op"),
        (
            lambda: fl.Pipeline(fl.sources.ImageFolder("a"), [fl.ops.RandomFlip()] * 257),
            "limit is 256",
        ),
    ],
)
def test_a_wrong_argument_is_named_at_once(build, message):
    with pytest.raises(fl.SpecError, match=message):
        build()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomShortestSize", (20,)),
        ("RandomShortestSize", (20, 25)),
        ("ScaleJitter", ((60, 25), (1.37, 1.37))),
    ],
)
def test_a_random_resize_with_one_choice_is_torchvisions(pictures, name, arguments):
    source, originals = pictures
    images = images_of(source, [getattr(fl.ops, name)(*arguments)])
    for ours, original in list(zip(images, originals, strict=True))[3:]:
        assert difference(ours, getattr(v2, name)(*arguments)(original)).max() <= 1


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("RandomShortestSize", ([200, 300, 400, 500], 600)), ("ScaleJitter", ((800, 300),))],
)
def test_random_resizes_are_spread_as_torchvisions_are(name, arguments):
    torch.manual_seed(0)
    transform, image = getattr(v2, name)(*arguments), [torch.empty(3, 375, 500)]
    theirs = np.array([transform.make_params(image)["size"][::-1] for _ in range(4000)])
    ours = planned(getattr(fl.ops, name)(*arguments), np.tile((500, 375), (4000, 1)))[0].sizes
    shares = [0.1, 0.35, 0.6, 0.9]
    np.testing.assert_allclose(np.quantile(ours, shares, 0), np.quantile(theirs, shares, 0), 0.08)
