"""YOLO's warp and its gains against OpenCV, and perspective against torchvision and Pillow."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from direct import dataset, difference, images_of, planned, sound, source_of
from feedline_server.kernels.pixel_plan import PixelPlan
from support import encode, picture

ops = fl.ops
RNG = np.random.default_rng(0)
PIXELS = (0.6 * picture(0, 53, 41) + RNG.integers(10, 80, (41, 53, 3))).astype(np.uint8)
BOXES = np.array([[20, 15, 34, 28], [0, 0, 4, 3], [30, 8, 45, 20]], np.float32)


def warp(degrees=0, interpolation="bilinear", **more):
    return ops.RandomAffine(degrees, (0.4, 0.4), (0.4, 2), None, interpolation, 114, **more)


WARPS = [
    warp(size=(30, 36)),
    warp(size=70),
    warp(30, size=(30, 36)),
    warp(30, size=50, perspective=0.01),
    warp(30, "bicubic", perspective=0.005),
]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return source_of(tmp_path_factory.mktemp("copies"), [encode(PIXELS, "PNG")]).repeat(40)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    stack = np.zeros((3, 41, 53), np.uint8)
    for mask, (left, top, right, bottom) in zip(stack, BOXES.astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    sample = {
        "image": PIXELS,
        "mask": PIXELS[..., 0] // 8,
        "raster": PIXELS.astype(np.float32),
        "twice": PIXELS[..., 0].repeat(2, 0).repeat(2, 1) // 8,
        "boxes": BOXES,
        "classes": np.arange(3),
        "masks": stack,
        "points": np.insert(BOXES.reshape(3, 2, 2).mean(1, keepdims=True), 2, 2, axis=2),
    }
    kinds = {"image": "image", "raster": "raster", "twice": "mask", "masks": "instance-masks"}
    source = dataset(tmp_path_factory.mktemp("scene"), [sample], ragged=["boxes", "classes"])
    return source.declare(kinds | {"points": "keypoints"}).repeat(30), sample


def coefficients(matrix):
    inverse = np.linalg.inv(matrix.astype(np.float64))
    return (inverse / inverse[2, 2]).ravel()[:8].tolist()


def by_opencv(pixels, matrix, shape, flags, fill):
    """OpenCV counts from the first pixel's centre."""
    half = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    matrix = np.linalg.inv(half) @ matrix @ half
    return cv2.warpPerspective(pixels, matrix, shape[1::-1], flags=flags, borderValue=[fill] * 3)


def test_hsv_gains_are_opencvs_tables(tmp_path):
    noise = RNG.integers(0, 256, (64, 64, 3), np.uint8)
    noise[:8], noise[8:16] = noise[:8, :, :1], noise[8:16] // 32
    source = source_of(tmp_path, [encode(noise, "PNG")]).repeat(30)
    hsv, levels = cv2.cvtColor(noise, cv2.COLOR_RGB2HSV), np.arange(256)
    for op in ops.RandomHSV(), ops.RandomHSV(1, 1, 1):
        drawn = planned(op, np.full((30, 2), 64))[0].transforms[0].amounts
        for ours, (turn, *gains) in zip(images_of(source, [op]), drawn, strict=True):
            tables = [(levels + 180 * turn) % 180, *((levels * g).clip(0, 255) for g in gains)]
            changed = cv2.LUT(hsv, np.stack(tables, axis=1).astype(np.uint8)[None])
            assert difference(ours, cv2.cvtColor(changed, cv2.COLOR_HSV2RGB)).max() <= 1
    assert np.array_equal(images_of(source, [ops.RandomHSV(0, 0, 0)])[0], noise)


def test_hsv_gains_are_uniform():
    drawn = planned(ops.RandomHSV(), np.full((2000, 2), 9))[0].transforms[0].amounts
    shares = (drawn - [0, 1, 1]) / [0.015, 0.7, 0.4]
    assert stats.kstest(shares, stats.uniform(-1, 2).cdf).pvalue.min() > 1e-3


@pytest.mark.parametrize("op", WARPS)
def test_a_warp_has_pillows_pixels_at_the_stated_matrix(scenes, op):
    got = sound(scenes[0], [op], geometry=True)
    method = Image.Resampling[op._message.random_affine.interpolation.upper()]
    wrong = []
    for image, raster, matrix in zip(got["image"], got["raster"], got["transform"], strict=True):
        given = image.shape[1::-1], Image.PERSPECTIVE, coefficients(matrix), method
        theirs = Image.fromarray(PIXELS).transform(*given, fillcolor=(114,) * 3)
        is_fill = (raster == 0).all(axis=2)
        assert (image[is_fill] == 114).all()
        assert difference(image, raster.clip(0, 255))[~is_fill].max(initial=0) < 0.51
        wrong.append((difference(image, theirs) > 1).mean())
    assert np.mean(wrong) < 1e-4


@pytest.mark.parametrize("op", WARPS[:4])
def test_within_its_edge_a_warp_has_opencvs_pixels(copies, op):
    got = sound(copies, [op], geometry=True)
    for image, matrix in zip(got["image"], got["transform"], strict=True):
        given = matrix, image.shape, cv2.INTER_LINEAR
        is_within = by_opencv(np.full_like(PIXELS, 255), *given, 0) == 255
        assert difference(image, by_opencv(PIXELS, *given, 114))[is_within].max(initial=0) <= 2


@pytest.mark.parametrize("op", [*WARPS, ops.RandomPerspective(0.5, 0.8)])
def test_every_kind_follows_the_matrix(scenes, op):
    (source, sample), wrong = scenes, []
    got = sound(source, [ops.RandomFlip(), op, ops.RandomFlip()], geometry=True)
    for row, matrix in enumerate(got["transform"].astype(np.float64)):
        own = {name: column[row] for name, column in got.items()}
        shape, kept = own["mask"].shape, own["classes"]
        corners = cv2.perspectiveTransform(
            BOXES[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(3, 4, 2), matrix
        )
        boxes = np.hstack([corners.min(1), corners.max(1)]).clip(0, shape[::-1] * 2)
        assert kept.tolist() == np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1)).tolist()
        np.testing.assert_allclose(own["boxes"], boxes[kept], atol=1e-3)
        points = cv2.perspectiveTransform(sample["points"][..., :2].copy(), matrix)[kept]
        np.testing.assert_allclose(own["points"][..., :2], points, atol=1e-3)
        is_seen = ((points >= 0) & (points <= shape[::-1])).all(axis=2)
        assert (own["points"][..., 2] == 2 * is_seen).all()
        doubled = np.diag([2, 2, 1]) @ matrix @ np.diag([0.5, 0.5, 1])
        for ours, stored, by, fill in (
            (own["mask"], sample["mask"], matrix, 255),
            (own["twice"], sample["twice"], doubled, 255),
            *((m, sample["masks"][n], matrix, 0) for m, n in zip(own["masks"], kept, strict=True)),
        ):
            theirs = by_opencv(stored, by, ours.shape, cv2.INTER_NEAREST, fill)
            wrong.append((ours != theirs).mean())
    assert np.mean(wrong) < 1e-3


@pytest.mark.parametrize("op", [*WARPS, ops.RandomPerspective(1, 0.9)])
def test_a_crop_of_a_warp_is_that_of_the_whole(copies, op):
    earlier = [ops.RandomFlip(), ops.RandomApply([op], 0.8), ops.RandomHSV(), ops.RandomFlip()]
    wholes = images_of(copies, earlier)
    for x, y, side in (0, 0, 3), (17, 11, 1), (12, 20, 40):
        crops = images_of(copies, [*earlier, ops.Crop(x, y, side, side)])
        for whole, crop in zip(wholes, crops, strict=True):
            padded = np.pad(whole, [(0, 99), (0, 99), (0, 0)])
            assert difference(crop, padded[y : y + side, x : x + side]).max() == 0


@pytest.mark.parametrize(("perspective", "steps", "most"), [(0, 0, 643), (1e-4, 1, 690)])
def test_a_warp_needs_only_the_middle_of_a_canvas(perspective, steps, most):
    op = ops.RandomAffine(0, interpolation="bilinear", size=640, perspective=perspective)
    geometry, _ = planned(op, sizes := np.full((50, 2), 1280))
    plan = PixelPlan(sizes, geometry.transforms)
    assert len(plan.passes[0].steps) == steps and plan.regions[:, 2:].max() <= most
    assert np.allclose(geometry.transforms[0].map_points(sizes[:, None] / 2, np.arange(50)), 320)


def test_a_box_on_the_horizon_does_not_cover_the_picture():
    count, op = 400, ops.RandomAffine(0, size=640, perspective=0.001)
    boxes = fl.Ragged(np.tile([0.0, 0, 200, 200], count), np.tile([1, 4], (count, 1)))
    geometry, moved = planned(op, np.full((count, 2), 1280), boxes)
    is_beyond = geometry.transforms[0].maps[:, 2, 2] < 0
    assert is_beyond.any() and not moved.shapes[is_beyond, 0].any()


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_a_perspective_has_torchvisions_pixels_and_boxes(scenes, interpolation):
    op = ops.RandomPerspective(0.5, 1, interpolation, (9, 99, 199))
    got, wrong = sound(scenes[0], [op], geometry=True), []
    tensor, mode = torch.tensor(PIXELS).permute(2, 0, 1), InterpolationMode(interpolation)
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(41, 53))
    for image, moved, matrix in zip(got["image"], got["boxes"], got["transform"], strict=True):
        given = None, None, mode, [9, 99, 199], coefficients(matrix)
        wrong.append(difference(image, tv.perspective(tensor, *given).permute(1, 2, 0)) > 1)
        np.testing.assert_allclose(moved, tv.perspective(boxes, *given), atol=1e-2)
    assert np.mean(wrong) < (0.002 if interpolation == "nearest" else 1e-9)


def test_a_perspective_is_drawn_as_torchvisions():
    geometry, _ = planned(ops.RandomPerspective(0.4, 1), np.tile([53, 41], (2000, 1)))
    corners = np.array([[[0.0, 0], [52, 0], [52, 40], [0, 40]]])
    ours = geometry.transforms[0].map_points(corners, np.arange(2000))
    assert np.abs(ours - ours.round()).max() < 1e-9
    torch.manual_seed(0)
    theirs = [v2.RandomPerspective.get_params(53, 41, 0.4)[1] for _ in range(600)]
    assert stats.ks_2samp(ours.round(), theirs).pvalue.min() > 1e-3


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (2, 2), (3, 4)])
def test_a_tiny_image_can_be_warped(tmp_path, size):
    source = source_of(tmp_path, [encode(np.full((*size, 3), 114, np.uint8), "PNG")]).repeat(100)
    for op in (*WARPS, ops.RandomPerspective(1, 1, "pillow-bilinear", 114)):
        got = sound(source, [op], geometry=True)
        assert np.isfinite(got["transform"]).all()
        assert all((image == 114).all() for image in got["image"])
