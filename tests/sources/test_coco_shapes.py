"""COCO's masks and keypoints: what is read, and what is malformed."""

import tracemalloc

import numpy as np
import pytest

import feedline as fl
from coco_files import HEIGHT, WIDTH, coco, drawn
from direct import compiled_of, make, sound, warnings_of

ops = fl.ops
SQUARE = [[10, 10, 30, 10, 30, 30, 10, 30]]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.slow
def test_a_mask_goes_with_its_box_and_is_never_drawn_at_full_size(tmp_path):
    notes = [
        {"bbox": [x, 0, 20, 2000], "segmentation": [[x, 0, x + 20, 0, x + 20, 2000, x, 2000]]}
        for x in range(0, 2000, 20)
    ]
    source = coco(tmp_path, [notes], size=(2000, 2000), masks=True)
    steps = [ops.Resize((100, 100)), ops.Crop(10, 0, 30, 5)]
    got = sound(source, steps)
    assert (got["masks"][0] == np.eye(30)[:, None]).all()
    tracemalloc.start()
    make(source.declare({"image": "image"}), [ops.Resize((100, 100)), ops.Crop(0, 0, 30, 1)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * 2000 * 2000 / 20


@pytest.mark.parametrize(
    ("segmentation", "cause"),
    [
        ([[1, 2, 30, 4, 5]], "5 numbers"),
        ([[1, 2, 30, 4]], "three corners"),
        ([[1, 2, 30, 4, 5, "9"]], "list of numbers"),
        ([[1, 2, 30, 4, 5, None]], "list of numbers"),
        ([[1, 2, 30, 4, 5, float("nan")]], "finite|list of numbers"),
        ([[1, 2, 30, 4, 5, 10**400]], "list of numbers"),
        ([[[1, 2], [30, 4], [5, 9]]], "flat list"),
        ([*SQUARE, 7], "flat list"),
        ([], "neither"),
        (None, "neither"),
        ({"counts": [WIDTH * HEIGHT]}, "size"),
        ({"size": [HEIGHT, WIDTH]}, "counts"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 5]}, "add up to 10"),
        ({"size": [HEIGHT, WIDTH], "counts": [-1, WIDTH * HEIGHT + 1]}, "from 0"),
        ({"size": [HEIGHT, WIDTH], "counts": "5a"}, "cut short"),
        ({"size": [HEIGHT, WIDTH], "counts": ""}, "cut short"),
        ({"size": [HEIGHT, WIDTH], "counts": "5 é"}, "characters"),
        ({"size": [10, 10], "counts": [100]}, "10 by 10, for an image of 61 by 47"),
    ],
)
def test_a_malformed_segmentation_is_a_bad_sample_with_its_name(tmp_path, segmentation, cause):
    good = {"segmentation": SQUARE}
    source = coco(tmp_path, [[good], [good, {"segmentation": segmentation}], [good]], masks=True)
    got, failures = make(source, [ops.Resize((HEIGHT, WIDTH))])
    assert list(failures) == [1] and "annotations[2] (id 711)" in failures[1]
    assert any(each in failures[1] for each in cause.split("|"))
    assert got["masks"].values.tolist() == 2 * drawn(SQUARE).ravel().tolist()
    assert "malformed" in warnings_of(source)
    assert not make(fl.sources.Coco(tmp_path / "a.json", tmp_path))[1]


def test_what_other_tools_write_is_read(tmp_path):
    notes = [{"segmentation": SQUARE[0]}, {"segmentation": [[1, 2, 3, 4], [], *SQUARE]}]
    masks = sound(coco(tmp_path, [notes], masks=True, states_size=False))["masks"][0]
    assert (masks == drawn(SQUARE)).all() and len(masks) == 2


@pytest.mark.parametrize("states_size", [True, False])
def test_an_rle_with_its_sides_swapped_is_bad_for_every_crop(tmp_path, states_size):
    note = {
        "bbox": [0, 0, 2, 2],
        "segmentation": {"size": [WIDTH, HEIGHT], "counts": [WIDTH * HEIGHT]},
    }
    source = coco(tmp_path, [[note]], masks=True, states_size=states_size)
    assert "is 47 by 61, and the image 61 by 47" in make(source, [ops.CenterCrop(9)])[1][0]


@pytest.mark.parametrize("name", ["masks", "keypoints"])
def test_a_file_that_has_none_is_refused(tmp_path, name):
    with pytest.raises(fl.DataError, match=f"has no {name}"):
        compiled_of(coco(tmp_path, [[{"segmentation": []}]], **{name: True}))


def test_the_fingerprint_covers_the_masks_only_if_they_are_read(tmp_path):
    def fingerprint(corner, masks):
        notes = [[{"segmentation": [[corner, *SQUARE[0][1:]]]}]]
        return compiled_of(coco(tmp_path, notes, masks=masks)).reader.info.fingerprint

    assert (
        fingerprint(1, False)
        == fingerprint(2, False)
        != fingerprint(1, True)
        != fingerprint(2, True)
    )


@pytest.mark.parametrize(
    "names",
    [
        ["nose", "left_eye", "tail", "right_eye"],
        ["Nose", "LeftEye", "Tail", "RightEye"],
        ["nose", "R_Eye", "lip", "L_Eye"],
        ["nose", "eye.l", "tail", "eye.r"],
        ["Nose", "LShoulder", "Leg", "RShoulder"],
        ["lock", "eyeL", "rock", "eyeR"],
        ["nose", "left_eye_right_corner", "tail", "right_eye_left_corner"],
    ],
)
def test_keypoints_swap_by_their_names(tmp_path, names):
    points = [30, 5, 2, 20, 6, 1, 0, 0, 0, 41, 7, 2]
    categories = [{"id": 1, "name": "a", "keypoints": names}, {"id": 2, "name": "b"}]
    notes = [
        {"bbox": [0, 40, 5, 5], "keypoints": [9] * 12},
        {"keypoints": points},
        {"category_id": 2},
    ]
    source = coco(tmp_path, [[], notes], categories, keypoints=True, first_class=1)
    assert sound(source)["keypoints"][1][1].ravel().tolist() == points
    got = sound(source, [ops.RandomFlip(1), ops.Crop(0, 0, 35, 30)])
    assert got["keypoints"][0].shape == (0, 4, 3) and got["classes"][1].tolist() == [1, 2]
    assert got["keypoints"][1].reshape(2, 12).tolist() == [
        [31, 5, 2, 20, 7, 2, 0, 0, 0, 41, 6, 0],
        [0] * 12,
    ]
    mapped = sound(source, [ops.Map("users_code:same"), ops.RandomFlip(1), ops.Crop(0, 0, 35, 30)])
    np.testing.assert_array_equal(mapped["keypoints"].values, got["keypoints"].values)
    declared = source.declare({"keypoints": "keypoints"}, flip_pairs={"keypoints": [(0, 1)]})
    flipped = sound(declared, [ops.RandomFlip(1), ops.Crop(0, 0, 60, 30)])["keypoints"][1]
    assert flipped[0, :, 0].tolist() == [41, 31, 0, 20] and len(flipped) == 2


def test_categories_with_other_pairs_cannot_be_flipped(tmp_path):
    categories = [
        {"id": 1, "name": "a", "keypoints": ["left", "right"]},
        {"id": 2, "name": "b", "keypoints": ["top", "left", "right"]},
    ]
    source = coco(tmp_path, [[{"keypoints": [1, 2, 2, 3, 4, 2]}]], categories, keypoints=True)
    with pytest.raises(fl.SpecError, match=r"RandomFlip cannot swap.*flip_pairs="):
        compiled_of(source, [ops.Map("users_code:same"), ops.RandomFlip()])
    sound(source.declare(flip_pairs={"keypoints": [(0, 1)]}), [ops.RandomFlip()])
    assert sound(source)["keypoints"][0].shape == (1, 3, 3)


def test_sources_whose_joints_are_in_another_order_are_not_joined(tmp_path):
    both = [
        coco(tmp_path / names[0], [[{}]], [{"id": 1, "keypoints": names}], keypoints=True)
        for names in (["left", "right"], ["right", "left"])
    ]
    with pytest.raises(fl.SpecError, match="other joints"):
        compiled_of(fl.sources.Concat(both))


def test_masks_need_no_boxes_and_a_filter_gets_them_whole(tmp_path):
    notes = [[{"segmentation": each}] for each in (SQUARE, [[0, 0, 2, 0, 2, 2]])]
    source = coco(tmp_path, notes, masks=True)
    kept = source.filter("users_code:has_a_large_mask", ["masks"])
    got = sound(fl.sources.Concat([kept], fields=["image", "masks"]), [ops.RandomFlip(1)])
    assert got["masks"].values.tolist() == drawn(SQUARE)[:, ::-1].ravel().tolist()


@pytest.mark.parametrize("points", [[1, 2], [1, 2, 2], [1, 2, 2, 3, None, 2], "x", [[1], [2, 3]]])
def test_malformed_keypoints_are_a_bad_sample(tmp_path, points):
    categories = [{"id": 1, "name": "a", "keypoints": ["left", "right"]}]
    source = coco(tmp_path, [[{"keypoints": points}], [{}]], categories, keypoints=True)
    ((row, reason),) = make(source)[1].items()
    assert row == 0 and "(id 700) needs an x, a y and a visibility for each of 2" in reason
