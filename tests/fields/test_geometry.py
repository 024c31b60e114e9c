"""`geometry=True`: the matrix takes a point of the file to its place in the delivered image."""

import numpy as np
import pytest

import feedline as fl
from direct import compiled_of, make, sound, source_of
from support import coco_file, encode, picture, text_file

ops = fl.ops
POINT = (33, 21)


@pytest.fixture
def dotted(tmp_path):
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[POINT[1] - 1 : POINT[1] + 1, POINT[0] - 1 : POINT[0] + 1] = 255
    return source_of(tmp_path, [encode(pixels, "PNG")] * 12)


def centre_of(image):
    weights = image[..., 0] / image[..., 0].sum()
    return [(weights.sum(axis) * (np.arange(image.shape[1 - axis]) + 0.5)).sum() for axis in (0, 1)]


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [ops.RandomResizedCrop(80, scale=(0.6, 1)), ops.RandomFlip(), ops.RandomVerticalFlip()],
        [ops.RandomZoomOut(), ops.Resize((90, 70)), ops.Pad(multiple=32)],
        [ops.RandomAffine(40, (0.1, 0.1), (1, 1.5), 10, interpolation="bilinear")],
        [ops.Resize(96), ops.Map("users_code:same"), ops.RandomRotation(90, "bilinear", True)],
    ],
)
def test_the_matrix_finds_a_dot(dotted, steps):
    got = sound(dotted, steps, geometry=True)
    assert got["original_size"].tolist() == [[48, 64]] * 12
    for image, matrix in zip(got["image"], got["transform"], strict=True):
        assert np.allclose(matrix @ (*POINT, 1), (*centre_of(image), 1), atol=0.2)
    assert [*map(np.ndarray.tobytes, got["image"])] == [
        each.tobytes() for each in sound(dotted, steps)["image"]
    ]


def test_each_view_has_its_own(dotted):
    got = sound(
        dotted, [ops.Views({"a": [ops.Resize(96)], "b": [ops.RandomFlip(1)]})], geometry=True
    )
    assert got["a_transform"][0].tolist() == [[2, 0, 0], [0, 2, 0], [0, 0, 1]]
    assert got["b_transform"][0].tolist() == [[-1, 0, 64], [0, 1, 0], [0, 0, 1]]


def test_boxes_map_back_to_cocos(tmp_path):
    source = coco_file(tmp_path, [[[3, 4, 20, 25]]] * 4, encode(picture(0)))
    got = sound(source, [ops.Resize((77, 51)), ops.Pad(multiple=64)], geometry=True)
    corners = np.insert(got["boxes"][0].reshape(2, 2), 2, 1, axis=1)
    back = (corners @ np.linalg.inv(got["transform"][0]).T)[:, :2]
    assert np.allclose(back.ravel(), sound(source)["boxes"][0], atol=1e-4)


def test_a_map_that_returns_other_fields_keeps_both(dotted):
    got = sound(dotted, [ops.Map("users_code:only_the_image"), ops.RandomFlip(1)], geometry=True)
    assert (got["original_size"][0].tolist(), got["transform"][0, 0, 0]) == ([48, 64], -1)


def test_a_map_that_resizes_unseen_makes_bad_samples(dotted):
    failures = make(dotted, [ops.Map("users_code:halve")], geometry=True)[1]
    assert len(failures) == 12 and "add those to its fields=" in failures[0]


def test_it_is_saved_and_needs_an_image(dotted, tmp_path):
    fl.Pipeline(dotted, geometry=True).save(tmp_path / "p.yaml")
    assert fl.Pipeline.load(tmp_path / "p.yaml") == fl.Pipeline(dotted, geometry=True)
    assert fl.Pipeline(dotted) != fl.Pipeline(dotted, geometry=True)
    with pytest.raises(fl.SpecError, match="needs one image"):
        compiled_of(text_file(tmp_path / "a.txt", [1]), geometry=True)
