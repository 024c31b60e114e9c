"""Turns, shears and the policies, against torchvision v2."""

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from direct import dataset, difference, images_of, make, planned, sound, source_of
from feedline_server.kernels import changes
from feedline_server.kernels.pixel_plan import PixelPlan
from feedline_server.kernels.step import BEGINS_TABLE, ENDS_TABLE
from feedline_server.transforms.plan import TransformPlan
from support import encode, picture

ops = fl.ops
RNG = np.random.default_rng(0)
# Dull enough for autocontrast to change it, and rough enough to show a misplaced pixel.
PIXELS = (0.6 * picture(0, 53, 41) + RNG.integers(10, 80, (41, 53, 3))).astype(np.uint8)
TENSOR = torch.tensor(PIXELS).permute(2, 0, 1)
MODES = {"nearest": InterpolationMode.NEAREST, "bilinear": InterpolationMode.BILINEAR}


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return source_of(tmp_path_factory.mktemp("copies"), [encode(PIXELS, "PNG")]).repeat(1400)


def fixed(angle, scale=1.0, shear=(0, 0), **more):
    """An op with one outcome, and the same by torchvision."""
    op = ops.RandomAffine((angle, angle), None, (scale, scale), np.repeat(shear, 2), **more)
    mode = MODES[more.pop("interpolation", "nearest")]
    return op, lambda x: tv.affine(x, angle, [0, 0], scale, list(shear), mode, **{"fill": 0} | more)


def turned(angle, **more):
    op, mode = ops.RandomRotation((angle, angle), **more), more.pop("interpolation", "nearest")
    return op, lambda x: tv.rotate(x, angle, MODES[mode], **{"fill": 0} | more)


def assert_alike(ours, theirs, interpolation):
    """Bilinear is within a level. Nearest is equal, but where a tie goes to the next pixel."""
    differences = difference(ours, theirs)
    if interpolation == "bilinear":
        assert differences.max() <= 1 and differences.mean() < 0.01
    else:
        assert (differences > 0).mean() < 0.002


@pytest.mark.parametrize("interpolation", MODES)
@pytest.mark.parametrize(
    ("make_pair", "arguments"),
    [
        (turned, {"angle": 33}),
        (turned, {"angle": -170, "fill": [200, 100, 7]}),
        (turned, {"angle": 20, "center": [5, 30], "fill": None}),
        *((turned, {"angle": angle, "expand": True}) for angle in (0, 12, 45, 90, 180, 251, -90)),
        (fixed, {"angle": 15, "scale": 1.37, "shear": (11, -23)}),
        (fixed, {"angle": -100, "scale": 0.43, "fill": [9, 99, 199], "center": [40, 3]}),
    ],
)
def test_images_and_rasters_have_torchvisions_pixels(
    copies, tmp_path, make_pair, arguments, interpolation
):
    op, theirs = make_pair(**arguments, interpolation=interpolation)
    (ours,) = images_of(copies, [op], bounds=[0, 1])
    assert_alike(ours, theirs(TENSOR).permute(1, 2, 0), interpolation)
    rasters = fl.sources.ImageFolder(copies._message.repeat.source.image_folder.root)
    (ours,) = images_of(rasters.declare({"image": "raster"}), [op])
    assert_alike(ours, theirs(TENSOR).permute(1, 2, 0), interpolation)


@pytest.mark.parametrize("size", [(40, 30), (41, 30), (7, 100), (1, 1)])
def test_an_expanded_turn_has_torchvisions_size(size):
    for angle in range(-180, 181, 5):
        geometry, _ = planned(turned(angle, expand=True)[0], np.array([size]))
        theirs = tv.rotate(torch.zeros(1, *size[::-1]), angle, expand=True)
        assert geometry.sizes[0].tolist() == list(theirs.shape[:0:-1]), angle


@pytest.fixture
def scene(tmp_path):
    stack = np.zeros((3, 41, 53), np.uint8)
    boxes = np.array([[20, 15, 34, 28], [0, 0, 4, 3], [30, 8, 45, 20]], np.float32)
    for mask, (left, top, right, bottom) in zip(stack, boxes.astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    sample = {
        "image": PIXELS,
        "mask": PIXELS[..., 0] // 8,
        "twice": PIXELS.repeat(2, 0).repeat(2, 1).astype(np.float32),
        "boxes": boxes,
        "classes": np.arange(3),
        "masks": stack,
        "points": np.insert(boxes.reshape(3, 2, 2).mean(1, keepdims=True), 2, 2, axis=2),
    }
    kinds = {"image": "image", "twice": "raster", "masks": "instance-masks", "points": "keypoints"}
    return dataset(tmp_path, [sample], ragged=["boxes", "classes"]).declare(kinds), sample


def test_every_kind_follows_as_in_torchvision(scene):
    (source, sample), (op, theirs) = scene, fixed(25, 1.2, (10, 5))
    ours, size = {name: column[0] for name, column in sound(source, [op]).items()}, (41, 53)
    assert ours["classes"].tolist() == [0, 2]
    boxes = theirs(tv_tensors.BoundingBoxes(sample["boxes"], format="XYXY", canvas_size=size))
    np.testing.assert_allclose(ours["boxes"], boxes[[0, 2]], atol=1e-3)
    points = theirs(tv_tensors.KeyPoints(sample["points"][[0, 2], :, :2], canvas_size=size))
    np.testing.assert_allclose(ours["points"][..., :2], points, atol=1e-3)
    assert_alike(ours["masks"], theirs(tv_tensors.Mask(sample["masks"]))[[0, 2]], "nearest")
    # The pixels that were outside are the ignored class.
    assert_alike(ours["mask"] + np.uint8(1), theirs(tv_tensors.Mask(sample["mask"] + 1)), "nearest")
    twice = theirs(torch.tensor(sample["twice"]).permute(2, 0, 1))
    assert_alike(ours["twice"], twice.permute(1, 2, 0), "nearest")


def test_a_keypoint_that_is_turned_outside_is_invisible(tmp_path):
    points = np.array([[[26, 20, 2], [1, 1, 2], [0, 0, 0]]], np.float32)
    source = dataset(tmp_path, [{"image": PIXELS, "p": points}]).declare({"p": "keypoints"})
    ((inside, outside, unlabelled),) = sound(source, [turned(45)[0]])["p"][0]
    assert (inside[2], outside[2], unlabelled.tolist()) == (2, 0, [0, 0, 0])


@pytest.mark.parametrize(
    "op",
    [
        ops.RandomAffine(180, (0.3, 0.3), (0.5, 2), 30),
        ops.RandomRotation(180, expand=True),
        ops.RandomRotation(60, center=(0, 0)),
        ops.RandAugment(3, 20),
        ops.TrivialAugmentWide(),
    ],
)
def test_masks_boxes_and_keypoints_stay_on_their_objects(scene, op):
    steps = [ops.RandomFlip(), op, ops.RandomFlip(), ops.RandomCrop(40, pad_if_needed=True)]
    got = sound(scene[0].repeat(60), steps)
    for masks, boxes, points in zip(got["masks"], got["boxes"], got["points"], strict=True):
        for mask, box, ((x, y, is_seen),) in zip(masks, boxes, points, strict=True):
            centres = np.argwhere(mask)[:, ::-1] + 0.5
            assert (centres >= box[:2]).all() and (centres <= box[2:]).all()
            if is_seen and mask.sum() > 30 and 1 < min(x, y) <= max(x, y) < 39:
                assert mask[int(y) - 1 : int(y) + 2, int(x) - 1 : int(x) + 2].any()
    if not isinstance(op, ops.RandAugment | ops.TrivialAugmentWide):
        is_inside = got["mask"] != 255
        assert (got["mask"] == got["image"][..., 0] // 8)[is_inside].all()
        assert not got["image"][~is_inside].any()


def test_the_draws_are_distributed_as_torchvisions():
    arguments = (-20, 50), (0.3, 0.1), (0.5, 1.5), (-10, 30, 0, 15)
    geometry, _ = planned(ops.RandomAffine(*arguments), np.tile([53, 41], (3000, 1)))
    torch.manual_seed(0)
    reference, corners = v2.RandomAffine(*arguments), torch.tensor([[0.0, 0], [53, 0], [0, 41]])
    drawn = [reference.make_params([TENSOR]) for _ in range(1500)]
    theirs = np.array([tv.affine_keypoints(corners, (41, 53), **each)[0] for each in drawn])
    maps = geometry.transforms[0].maps[:, :2]
    ours = np.insert(corners.numpy(), 2, 1, axis=1) @ maps.transpose(0, 2, 1)
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-3
    geometry, _ = planned(ops.RandomRotation((-20, 50)), np.tile([53, 41], (3000, 1)))
    angles = np.degrees(np.arcsin(geometry.transforms[0].maps[:, 0, 1]))
    assert stats.kstest(angles, stats.uniform(-20, 70).cdf).pvalue > 1e-3


def outcomes_of(policy, image, bins):
    """All that one of a policy's changes can make of an image, and the chance of each."""
    found = []
    for name, (magnitudes_of, is_signed) in policy._AUGMENTATION_SPACE.items():
        magnitudes = magnitudes_of(policy.num_magnitude_bins, *image.shape[1:])
        values = [0.0] if magnitudes is None else magnitudes[bins].tolist()
        values += [-each for each in values] * is_signed
        for value in values:
            made = policy._apply_image_or_video_transform(
                image, name, value, policy.interpolation, policy._fill
            )
            found.append((name, made, 1 / 14 / len(values)))
    return found


def nearest_outcomes(images, outcomes):
    """For each image: which it is, and the share of its levels that are over one from that's."""
    stack = (
        torch.stack([made for _, made, _ in outcomes]).permute(0, 2, 3, 1).numpy().astype(np.int16)
    )
    found = {}
    for image in images:
        if (key := image.tobytes()) not in found:
            number = np.abs(stack - image).sum(axis=(1, 2, 3)).argmin()
            found[key] = number, (np.abs(stack[number] - image) > 1).mean()
    return np.array([found[image.tobytes()] for image in images]).T


@pytest.mark.parametrize(
    "arguments",
    [
        {"magnitude": 9, "interpolation": "bilinear"},
        {"magnitude": 6, "interpolation": "bilinear", "fill": [124, 116, 104]},
        {"magnitude": 10, "num_magnitude_bins": 11, "interpolation": "bilinear"},
        {"magnitude": 17},
    ],
)
def test_rand_augment_makes_torchvisions_changes_as_often(copies, arguments):
    mode = MODES[arguments.get("interpolation", "nearest")]
    theirs = v2.RandAugment(1, **arguments | {"interpolation": mode})
    outcomes = outcomes_of(theirs, TENSOR, [theirs.magnitude])
    ours = ops.RandAugment(1, **arguments | {"interpolation": mode})
    numbers, wrong = nearest_outcomes(images_of(copies, [ours]), outcomes)
    assert wrong.max() < (0.002 if mode == InterpolationMode.NEAREST else 1e-9)
    expected = [len(numbers) * chance for _, _, chance in outcomes]
    counts = np.bincount(numbers.astype(int), minlength=len(expected))
    assert stats.chisquare(counts, expected).pvalue > 1e-3


@pytest.mark.slow
def test_rand_augments_changes_follow_each_other(copies):
    theirs = v2.RandAugment(interpolation=InterpolationMode.BILINEAR)
    firsts = outcomes_of(theirs, TENSOR, [9])
    outcomes = [each for _, made, _ in firsts for each in outcomes_of(theirs, made, [9])]
    images = images_of(copies, [ops.RandAugment(interpolation="bilinear")], bounds=[0, 700])
    numbers, wrong = nearest_outcomes(images, outcomes)
    # A level's difference after the first can cross a threshold of the second.
    assert len(set(numbers)) > 300 and wrong.max() < 0.005


@pytest.mark.slow
def test_trivial_augment_makes_torchvisions_changes_at_every_magnitude(copies):
    theirs = v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR)
    outcomes = outcomes_of(theirs, TENSOR, list(range(31)))
    images = images_of(copies, [ops.TrivialAugmentWide(interpolation="bilinear")])
    assert nearest_outcomes(images, outcomes)[1].max() == 0
    chances = np.array([chance for _, _, chance in outcomes])
    drawn = np.random.default_rng(0).choice(len(outcomes), 3000, p=chances / chances.sum())
    strengths = np.array(
        [difference(PIXELS, each.permute(1, 2, 0)).mean() for _, each, _ in outcomes]
    )
    ours = np.round([difference(PIXELS, image).mean() for image in images], 1)
    assert stats.ks_2samp(ours, strengths[drawn].round(1)).pvalue > 1e-3


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (9, 2), (3, 3)])
def test_a_policy_takes_a_tiny_or_a_flat_image(tmp_path, size):
    flat = np.full((*size, 3), 77, np.uint8)
    source = source_of(tmp_path, [encode(flat, "PNG")]).repeat(200)
    images = images_of(source, [ops.RandAugment(1, 3, fill=77)])
    assert {each.shape for each in images} == {flat.shape}
    # Brightness changes it, and a blend with its grey of 76 may.
    assert set(np.unique(images)) == {70, 76, 77, 83}


def test_neighbouring_changes_of_levels_share_one_table():
    geometry = TransformPlan(np.array([[9, 9]]))
    for change in ("BRIGHTNESS", "NOTHING", "EQUALIZE", "SOLARIZE", "HUE", "CONTRAST"):
        geometry.recolour(np.array([getattr(changes, change)]), np.ones(1))
    steps = np.array(
        [each.table[0] for each in PixelPlan(geometry.sizes, geometry.transforms).passes[0].steps]
    )
    assert steps[:, BEGINS_TABLE].tolist() == [1, 0, 0, 0, 0, 1]
    assert steps[:, ENDS_TABLE].tolist() == [0, 0, 0, 1, 0, 1]


EARLIER = [
    [ops.RandomRotation(180, "bilinear", expand=True, fill=9)],
    [ops.RandomAffine(40, (0.3, 0.3), (0.3, 3), 20), ops.GaussianBlur((9, 5))],
    [ops.Resize((90, 70), interpolation="bicubic"), ops.RandAugment(4, 12, fill=200)],
    [
        ops.ColorJitter(0.5, 0, 0.5, 0.2),
        ops.RandomZoomOut(7),
        ops.RandomFlip(),
        ops.ScaleJitter(60),
    ],
    [ops.RandomErasing(1, value="random"), ops.TrivialAugmentWide(interpolation="bilinear")],
]


@pytest.mark.parametrize("earlier", EARLIER)
def test_a_crop_of_the_needed_region_is_that_of_the_whole(copies, earlier):
    wholes = images_of(copies, earlier, bounds=[0, 100])
    for x, y, side in (0, 0, 3), (17, 11, 1), (30, 20, 40):
        crops = images_of(copies, [*earlier, ops.Crop(x, y, side, side)], bounds=[0, 100])
        for whole, crop in zip(wholes, crops, strict=True):
            padded = np.pad(whole, [(0, 99), (0, 99), (0, 0)])
            assert difference(crop, padded[y : y + side, x : x + side]).max() == 0


@pytest.mark.parametrize(
    ("op", "most"),
    [
        (ops.RandomRotation(180), 32),
        (ops.ColorJitter(0.4, 0, 0.4, 0.1), 20),
        (ops.GaussianBlur(5), 24),
        (ops.ColorJitter(contrast=0.4), 1000),
    ],
)
def test_only_what_a_later_crop_needs_is_decoded(op, most):
    geometry, _ = planned(op, sizes := np.full((50, 2), 1000))
    geometry.crop_or_pad(np.array([400, 500]), np.array([20, 20]))
    assert most - 4 < PixelPlan(sizes, geometry.transforms).regions[:, 2:].max() <= most


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_random_erasing_after_normalize_is_normal_noise(copies, dtype, layout):
    normalize, options = ops.Normalize(0.5, 0.5, dtype, layout), {"bounds": [0, 50]}
    marked = np.array(images_of(copies, [normalize, ops.RandomErasing(value=9)], **options))
    noisy = np.array(images_of(copies, [normalize, ops.RandomErasing(value="random")], **options))
    assert (noisy == marked)[marked != 9].all()
    assert stats.kstest(noisy[marked == 9], "norm").pvalue > 1e-3
    red, green, _ = (
        c[h]
        for c, h in zip(
            *(np.moveaxis(a, 1 if layout == "CHW" else 3, 0) for a in (noisy, marked == 9)),
            strict=True,
        )
    )
    assert np.abs(np.corrcoef([red[1:], green[1:], red[:-1]]) - np.eye(3)).max() < 0.04


@pytest.mark.parametrize("kind", ["image", "raster"])
def test_random_erasing_before_normalize_is_any_level_alike(copies, kind):
    source = copies.take(50).declare({"image": kind})
    noisy = np.array(images_of(source, [ops.RandomErasing(1, value="random")]))
    holes = np.array(images_of(source, [ops.RandomErasing(1)])) == 0
    assert (noisy == PIXELS)[~holes].all()
    assert stats.chisquare(np.bincount(noisy[holes], minlength=256)).pvalue > 1e-3


def test_an_image_too_long_to_turn_is_a_bad_sample(tmp_path):
    source = source_of(tmp_path, [encode(np.zeros((1, 70_000, 3), np.uint8), "PNG")])
    assert "70000 by 1" in make(source, [ops.RandomRotation(5)])[1][0]


@pytest.mark.parametrize(
    ("make_op", "message"),
    [
        (lambda: ops.RandomRotation(-5), "must not be negative"),
        (lambda: ops.RandomRotation((9, 3)), "degrees must be"),
        (lambda: ops.RandomRotation(9, "lanczos"), "interpolation"),
        (lambda: ops.RandomAffine(0, translate=(30, 30)), "translate"),
        (lambda: ops.RandomAffine(0, scale=(0, 1)), "scale"),
        (lambda: ops.RandomAffine(0, shear=90), "shear"),
        (lambda: ops.RandomAffine(float("nan")), "degrees"),
        (lambda: ops.RandAugment(magnitude=31), "magnitude"),
        (lambda: ops.TrivialAugmentWide(1), "num_magnitude_bins"),
        (lambda: ops.RandomErasing(value="pixel"), "random"),
    ],
)
def test_a_wrong_argument_is_named(make_op, message):
    with pytest.raises(fl.SpecError, match=message):
        make_op()


def test_these_go_through_a_pipeline_file(tmp_path):
    steps = [
        ops.RandomRotation(9, InterpolationMode.BILINEAR, True, (1, 2), None),
        ops.RandomAffine((0, 0), (0.1, 0.2), (1, 2), (1, 2, 3, 4), fill=None),
        ops.RandAugment(fill=(1, 2, 3)),
        ops.RandomErasing(value="random"),
    ]
    pipeline = fl.Pipeline(fl.sources.Coco("a.json", "b", masks=True, keypoints=True), steps)
    pipeline.save(tmp_path / "a.yaml")
    assert fl.Pipeline.load(tmp_path / "a.yaml").to_proto() == pipeline.to_proto()
