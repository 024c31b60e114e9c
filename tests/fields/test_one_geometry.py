"""All of a sample's spatial fields, boxes and keypoints get the same geometry."""

import numpy as np
import pytest

import feedline as fl
from direct import compiled_of, dataset, make, sound
from support import encode, npy, picture, shared, write_files

ops = fl.ops
RANDOM = [
    ops.RandomZoomOut(side_range=(1, 2)),
    ops.RandomIoUCrop(),
    ops.RandomFlip(),
    ops.RandomResizedCrop(48, (0.5, 1)),
]
BOXES = np.array([[4, 4, 28, 24], [40, 8, 72, 28], [12, 36, 36, 56], [52, 40, 76, 58]])
KINDS = {
    "right": "image",
    "depth": "raster",
    "parts": "mask",
    "track": "per-box",
    "stack": "instance-masks",
    "joints": "keypoints",
}


def scene():
    """Object k fills its box with 50 * (k + 1). Its joints are left and right of its centre."""
    stack = np.zeros((4, 60, 80), bool)
    for mask, (x0, y0, x1, y1) in zip(stack, BOXES, strict=True):
        mask[y0:y1, x0:x1] = True
    levels = (stack * np.arange(50, 250, 50)[:, None, None]).sum(0).astype(np.uint8)
    centres = np.column_stack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, [2] * 4])
    return {
        "image": np.dstack([levels] * 3),
        "right": encode(levels, "PNG"),
        "depth": levels.astype(np.float32),
        "parts": levels.astype(np.int16),
        "boxes": BOXES,
        "track": [50, 100, 150, 200],
        "stack": stack,
        "joints": centres[:, None] + [[-3, 0, 0], [3, 0, 0]],
    }


def test_every_kind_stays_on_its_object_through_random_ops(tmp_path):
    source = dataset(tmp_path, [scene()] * 60).declare(KINDS, flip_pairs={"joints": [(0, 1)]})
    got, seen = sound(source, RANDOM), set()
    np.testing.assert_array_equal(got["right"], got["image"])
    np.testing.assert_allclose(got["depth"][..., 0], got["image"][..., 0], atol=1.01)
    for row in range(60):
        parts, objects = got["parts"][row], (got[n][row] for n in ("boxes", "track", "stack"))
        for (box, level, mask), joints in zip(
            zip(*objects, strict=True), got["joints"][row], strict=True
        ):
            np.testing.assert_array_equal(mask, parts == level)
            if mask.any():
                down, across = np.nonzero(mask)
                extent = across.min(), down.min(), across.max() + 1, down.max() + 1
                np.testing.assert_allclose(box, extent, atol=1.01)
            assert joints[0, 0] < joints[1, 0]
            for x, y, visibility in joints:
                assert bool(visibility) == (0 <= x < 48 and 0 <= y < 48)
                assert not visibility or parts[int(y), int(x)] == level
                seen.add((visibility, len(got["boxes"][row])))
    assert {(0, 2), (2, 1), (2, 4)} <= seen


def test_a_whole_multiple_keeps_its_multiple(tmp_path):
    def sample(n):
        small = picture(n, 30 + n, 20)
        large = small.repeat(3, 0).repeat(3, 1)
        return {"small": small, "large": encode(large, "PNG"), "wide": small[..., 0].repeat(2, 1)}

    samples = [sample(n) for n in range(20)]
    samples[2]["large"] = encode(picture(0), "PNG")
    source = dataset(tmp_path, samples).declare(
        {"small": "image", "large": "image", "wide": "mask"}
    )
    got, failures = make(source, [ops.RandomFlip(), ops.RandomCrop(12), ops.RandomErasing(0.3)])
    assert failures == {2: "its large cannot be used: it is 40 by 30, and the small 32 by 20"}
    np.testing.assert_array_equal(got["large"], got["small"].repeat(3, 1).repeat(3, 2))
    got = make(source, [ops.RandomFlip(), ops.RandomCrop(12)])[0]
    np.testing.assert_array_equal(got["wide"], got["small"][..., 0].repeat(2, 2))
    assert make(source, [ops.RandomResizedCrop(8)])[0]["large"].shape == (19, 24, 24, 3)


def test_multiples_that_differ_by_sample_make_the_field_ragged(tmp_path):
    samples = [{"image": picture(0), "b": picture(0, 40 * k, 30 * k)} for k in (1, 2, 4)]
    got = sound(dataset(tmp_path, samples).declare({"b": "image"}), [ops.Resize((5, 5))])
    assert got["b"].shapes[:, 0].tolist() == [5, 10, 20]


def test_unrelated_sizes_are_delivered_but_cannot_be_moved(tmp_path):
    source = dataset(tmp_path, [{"image": picture(0), "b": picture(0, 20, 15)}])
    source = source.declare({"b": "image"})
    assert sound(source, [ops.Normalize(0, 1)])["b"].shape == (1, 3, 15, 20)
    with pytest.raises(fl.SpecError, match="RandomFlip cannot give 'b' the geometry of 'image'"):
        compiled_of(source, [ops.RandomFlip()])


def test_keypoints_at_the_edges_and_without_boxes(tmp_path):
    points = [[0, 0, 1], [40, 30, 2], [20, 5, 2], [0, 0, 0], [19.5, 5, 1]]
    source = dataset(tmp_path, [{"image": picture(0), "k": points}, {"image": picture(0), "k": []}])
    source = source.declare({"k": "keypoints"})
    flipped, none = sound(source, [ops.RandomFlip(1), ops.Pad((30, 40))])["k"]
    assert flipped.tolist() == [[[40, 0, 1], [0, 30, 2], [20, 5, 2], [0, 0, 0], [20.5, 5, 1]]]
    assert (flipped.dtype, none.shape) == (np.float32, (0, 5, 3))
    assert sound(source, [ops.Crop(0, 0, 20, 30)])["k"][0][0, :, 2].tolist() == [1, 0, 0, 0, 1]
    with pytest.raises(fl.SpecError, match="flip_pairs name 5"):
        compiled_of(source.declare(flip_pairs={"k": [(0, 5)]}))


def test_each_field_follows_its_own_boxes(tmp_path):
    sample = {
        "image": picture(0, 80, 60),
        "cars": BOXES[:2],
        "faces": BOXES[[1, 0]],
        "n": BOXES[:3],
    }
    sample |= {"car": [1, 2], "face": [3, 4], "third": [[5, 5], [6, 6], [7, 7]], "told": [8, 9]}
    kinds = {"n": "boxes", "cars": "boxes", "car": "per-box", "faces": "boxes", "face": "per-box"}
    source = dataset(tmp_path, [sample]).declare(
        kinds | {"third": "per-box"}, follows={"told": "cars"}
    )
    got = sound(source, [ops.Crop(0, 0, 38, 60)])
    kept = [got[name][0].tolist() for name in ("car", "face", "third", "told")]
    assert kept == [[1], [4], [[5, 5], [7, 7]], [8]]


def test_a_sample_with_too_few_entries_fails_and_moves_no_other(tmp_path):
    samples = [scene() for _ in range(3)]
    samples[1] |= {"track": [1], "stack": samples[1]["stack"][:3]}
    got, failures = make(dataset(tmp_path, samples).declare(KINDS), [ops.Crop(40, 0, 40, 60)])
    assert list(failures) == [1] and "one entry for each of its boxes" in failures[1]
    assert [each.tolist() for each in got["track"]] == [[100, 200]] * 2
    np.testing.assert_array_equal(*got["stack"])


def test_a_sample_with_no_objects(tmp_path):
    empty = scene() | {"boxes": [], "track": [], "stack": [], "joints": []}
    got = sound(dataset(tmp_path, [empty, scene()]).declare(KINDS), [ops.Resize((6, 8))])
    shapes = [got[name][0].shape for name in ("boxes", "track", "stack", "joints")]
    assert shapes == [(0, 4), (0,), (0, 6, 8), (0, 2, 3)]


@pytest.mark.parametrize("kind", ["mask", "raster"])
def test_depth_maps_in_a_folder_beside_their_images(tmp_path, kind):
    depth = np.random.default_rng(0).random((30, 40), np.float32)
    write_files(tmp_path, {"a/0.jpg": encode(picture(0)), "b/0.npy": npy(depth)})
    source = fl.sources.ImageMasks(tmp_path / "a", tmp_path / "b").declare({"mask": kind})
    got = sound(source, [ops.RandomFlip(1), ops.Pad((31, 40))])["mask"][0].squeeze()
    np.testing.assert_array_equal(got, np.pad(depth[:, ::-1], [(0, 1), (0, 0)]), strict=True)


def test_a_second_image_of_a_real_table_is_cropped_alike():
    source = fl.sources.Parquet(shared("cases/second_image/a.parquet"))
    first, second = compiled_of(source).schema
    whole, cropped = sound(source), sound(source, [ops.Crop(3, 4, 9, 8)])
    for name in (first, second):
        np.testing.assert_array_equal(cropped[name][0], whole[name][0][4:12, 3:12])


def test_flat_keypoints_and_a_stack_with_no_pixels(tmp_path):
    flat = scene() | {"joints": scene()["joints"].reshape(4, 6)}
    samples = [flat, flat | {"stack": np.zeros((4, 0, 0), bool)}]
    got, failures = make(dataset(tmp_path, samples).declare(KINDS), [ops.Crop(40, 0, 40, 60)])
    assert list(failures) == [1]
    np.testing.assert_array_equal(got["joints"][0], scene()["joints"][[1, 3]] - [40, 0, 0])


@pytest.mark.parametrize("before", [[], [ops.Resize((45, 50)), ops.Crop(-3, 7, 40, 50)]])
def test_a_vertical_flip_mirrors_every_kind_as_often_as_asked(tmp_path, before):
    source = dataset(tmp_path, [scene()] * 200).declare(KINDS, flip_pairs={"joints": [(0, 1)]})
    plain, got = sound(source, before), sound(source, [*before, ops.RandomVerticalFlip(0.25)])
    flipped = [n for n in range(200) if (got["image"][n] != plain["image"][n]).any()]
    assert 35 < len(flipped) < 65
    row, height = flipped[0], len(plain["image"][0])
    for name, axis in {"image": 0, "right": 0, "depth": 0, "parts": 0, "stack": 1}.items():
        np.testing.assert_array_equal(got[name][row], np.flip(plain[name][row], axis))
    boxes = plain["boxes"][row][:, [0, 3, 2, 1]] * [1, -1, 1, -1] + [0, height, 0, height]
    np.testing.assert_allclose(got["boxes"][row], boxes, atol=1e-4)
    joints = plain["joints"][row][:, ::-1] * [1, -1, 1] + [0, height, 0]
    np.testing.assert_allclose(got["joints"][row], joints, atol=1e-4)


def test_a_tables_second_image_that_looks_like_a_mask_is_not_blended():
    source, resize = fl.sources.Table(shared("cases/second_image/a.parquet")), [ops.Resize(20)]
    with pytest.raises(fl.DataError, match=r"looks like a mask.*declare"):
        make(source, resize)
    assert sound(source.declare({"annotation": "mask"}), resize)["annotation"][0].shape == (20, 30)
    assert sound(source.declare({"annotation": "image"}), resize)["annotation"][0].ndim == 3
