import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from direct import difference, images_of, make, source_of
from support import encode, picture

ops = fl.ops
NOISE = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
TENSOR = torch.tensor(NOISE).permute(2, 0, 1)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return source_of(tmp_path_factory.mktemp("copies"), [encode(NOISE, "BMP")] * 300)


@pytest.mark.parametrize(
    ("op", "theirs"),
    [
        (ops.ColorJitter(brightness=(1.3, 1.3)), lambda i: tv.adjust_brightness(i, 1.3)),
        (ops.ColorJitter(contrast=(0.6, 0.6)), lambda i: tv.adjust_contrast(i, 0.6)),
        (ops.ColorJitter(saturation=(1.7, 1.7)), lambda i: tv.adjust_saturation(i, 1.7)),
        (ops.ColorJitter(hue=(-0.3, -0.3)), lambda i: tv.adjust_hue(i, -0.3)),
        (ops.ColorJitter(), lambda i: i),
        (ops.RandomSolarize(100, 1), lambda i: tv.solarize(i, 100)),
        (ops.RandomSolarize(200.5, 1), lambda i: tv.solarize(i, 200.5)),
        (ops.RandomGrayscale(1), lambda i: tv.rgb_to_grayscale(i, 3)),
        (ops.GaussianBlur((9, 3), 1.5), lambda i: tv.gaussian_blur(i, (9, 3), 1.5)),
    ],
)
def test_colours_are_torchvisions(copies, op, theirs):
    (ours,) = images_of(copies, [op, ops.RandomFlip(1)], bounds=[0, 1])
    differences = difference(ours, theirs(TENSOR).flip(2).permute(1, 2, 0))
    assert differences.max() <= 1 and differences.mean() < 0.05


def test_jitter_comes_in_every_order(copies):
    changes = [
        lambda i: tv.adjust_brightness(i, 1.8),
        lambda i: tv.adjust_contrast(i, 0.5),
        lambda i: tv.adjust_saturation(i, 2.5),
    ]
    orders = [
        v2.Compose(list(each))(TENSOR).permute(1, 2, 0) for each in itertools.permutations(changes)
    ]
    jitter = ops.ColorJitter((1.8, 1.8), (0.5, 0.5), (2.5, 2.5))
    means = np.array(
        [[difference(i, o).mean() for o in orders] for i in images_of(copies, [jitter])]
    )
    assert means.min(axis=1).max() < 0.2 and len(set(means.argmin(axis=1))) == 6


@pytest.mark.parametrize("size", [(17, 23), (90, 31), (40, 77)])
def test_bicubic_is_pillows(tmp_path, size):
    pixels = picture(0, 50, 40)
    chain = [ops.Resize(size, interpolation="bicubic"), ops.Crop(3, 4, 12, 11)]
    (ours,) = images_of(source_of(tmp_path, [encode(pixels)]), chain)
    (decoded,) = images_of(fl.sources.ImageFolder(tmp_path))
    theirs = Image.fromarray(decoded).resize(size[::-1], Image.BICUBIC).crop((3, 4, 15, 15))
    assert difference(ours, theirs).max() <= 1


def test_erasing_is_drawn_as_torchvisions(copies):
    plain = images_of(copies, [ops.Normalize(0.5, 0.5)], bounds=[0, 1])[0]
    erased = np.array(images_of(copies, [ops.Normalize(0.5, 0.5), ops.RandomErasing(0.8, value=9)]))
    holes = erased == 9
    assert (erased == plain)[~holes].all() and (holes == holes[:, :1]).all()
    torch.manual_seed(0)
    theirs = np.array(
        [v2.RandomErasing(0.8, value=9)(torch.zeros(1, 40, 50)) == 9 for _ in range(2000)]
    )
    for axis in (2, 3):
        assert holes.any(axis).mean() == pytest.approx(theirs.any(axis).mean(), abs=0.035)


def test_random_apply_is_all_or_nothing_and_decides_the_form(copies):
    inner = [ops.RandomFlip(1), ops.Resize((20, 25)), ops.RandomGrayscale(1)]
    (changed,), outputs = (
        images_of(copies, inner, bounds=[0, 1]),
        images_of(copies, [ops.RandomApply(inner, 0.3)]),
    )
    assert {each.tobytes() for each in outputs} == {NOISE.tobytes(), changed.tobytes()}
    assert np.mean([len(each) == 20 for each in outputs]) == pytest.approx(0.3, abs=0.08)
    fixed = [ops.CenterCrop(9), ops.RandomApply([ops.RandomResizedCrop(9)])]
    assert make(copies, fixed)[0]["image"].shape == (300, 9, 9, 3)


def test_an_order_that_cannot_work_is_named(copies):
    with pytest.raises(fl.SpecError, match="before Normalize"):
        make(copies, [ops.Normalize(0, 1), ops.RandomGrayscale()])


def test_random_choice_takes_one_op_by_its_weight(copies):
    choices = [ops.RandomFlip(1), ops.RandomVerticalFlip(1), ops.RandomSolarize(0, 1)]
    images = images_of(copies, [ops.RandomChoice(choices, [3, 0, 1])])
    expected = NOISE[:, ::-1], NOISE[::-1], 255 - NOISE
    counts = [sum(np.array_equal(each, image) for image in images) for each in expected]
    assert sum(counts) == 300 and counts[1] == 0 and 200 < counts[0] < 250


@pytest.mark.parametrize(("other", "form"), [(9, np.ndarray), (8, fl.Ragged)])
def test_random_choice_is_dense_if_all_its_ops_give_one_size(copies, other, form):
    choice = ops.RandomChoice([ops.CenterCrop(9), ops.RandomResizedCrop(other)])
    assert isinstance(make(copies, [choice])[0]["image"], form)
