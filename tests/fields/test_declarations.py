"""Classes, text and tokens, and what happens to fields that nobody has declared."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import feedline as fl
from direct import compiled_of, dataset, make, sound, source_of, warnings_of
from support import coco_file, encode, npy, picture, tar_file

ops = fl.ops
FOLDER = fl.sources.ImageFolder("a")
TWO_BOXES = {"image": picture(0), "boxes": [[0, 0, 9, 9], [30, 0, 39, 9]]}


def table(root, metadata=None, **columns):
    pyarrow.parquet.write_table(pa.table(columns, metadata=metadata), root / "a.parquet")
    return fl.sources.Parquet(root / "a.parquet")


def classes_of(source, steps=()):
    return list(compiled_of(source, steps).program.classes)


def test_classes_count_by_sorted_name_over_the_whole_set(tmp_path, load):
    animals = ["dog"] * 500
    animals[7], animals[333] = "cat", "émeu"
    source = table(tmp_path, animal=animals, size=["s", "l"] * 250)
    loader = load(fl.Pipeline(source.declare({"size": "class", "animal": "class"})), 500)
    (batch,) = loader
    assert loader.classes == ["cat", "dog", "émeu"]
    assert [loader.classes[n] for n in batch["animal"]] == [animals[n] for n in batch.ids]
    np.testing.assert_array_equal(batch["size"], 1 - batch.ids % 2, strict=True)


def test_a_datasets_rare_class_is_found(tmp_path):
    source = dataset(tmp_path, [{"y": "rare" if n == 41 else "dog"} for n in range(99)])
    got = sound(source := source.declare({"y": "class"}))["y"]
    assert (classes_of(source), np.flatnonzero(got).tolist()) == (["dog", "rare"], [41])


def test_fixed_classes_keep_their_numbers_and_a_stranger_fails(tmp_path):
    source = table(tmp_path, y=["dog", "ant", "cat"]).declare(classes={"y": ["x", "dog", "cat"]})
    got, failures = make(source)
    assert (got["y"].tolist(), failures) == ([1, 2], {1: "its y 'ant' is not among the classes"})


def test_numbers_are_numbered_again_only_by_name(tmp_path, folder):
    features = {"info": {"features": {"named": {"names": ["b", "a"]}}}}
    source = table(tmp_path, {"huggingface": json.dumps(features)}, y=[7, 3], named=[0, 1])
    assert sound(source.declare({"y": "class"}))["y"].tolist() == [7, 3]
    got = sound(source.declare(classes={"y": [3, 7], "named": ["a", "b"]}))
    assert (got["y"].tolist(), got["named"].tolist()) == ([1, 0], [1, 0])
    assert list(make(source.declare(classes={"y": list("abcd")}))[1]) == [0]
    source = fl.sources.ImageFolder(folder(3)).declare(classes={"label": ["c2", "x", "c0", "c1"]})
    assert sound(source)["label"].tolist() == [2, 3, 0]


def test_the_classes_of_boxes_still_follow_them(tmp_path):
    source = coco_file(tmp_path, [[(0, 0, 9, 9), (30, 0, 9, 9)]])
    source = source.declare(classes={"classes": ["c17", "c3", "c10"]})
    assert sound(source, [ops.Crop(20, 0, 20, 20)])["classes"][0].tolist() == [2]


def test_text_and_tokens_are_ragged_whatever_the_first_samples_hold(tmp_path):
    samples = [{"s": "abc", "t": [1, 2]} for _ in range(99)]
    samples[1], samples[2] = {"s": "é", "t": [3] * 9}, {"s": b"\xff", "t": []}
    source = dataset(tmp_path, samples).declare({"s": "text", "t": "tokens"})
    got, failures = make(source, [ops.Truncate(4, "t")])
    assert (got["s"][1].tobytes().decode(), got["t"][1].tolist()) == ("é", [3] * 4)
    assert failures == {2: "its s is not UTF-8 at byte 0; save it as UTF-8"}


def test_an_image_declared_plain_is_its_file(tmp_path):
    source = coco_file(tmp_path, [[]], image := encode(picture(0))).declare({"image": "plain"})
    assert sound(source)["image"][0].tobytes() == image


@pytest.mark.parametrize("size", [50, 3000])
@pytest.mark.parametrize(("value", "dtype"), [(123456789, np.int64), (0.5, np.float32)])
def test_a_list_that_is_mostly_empty_keeps_its_values(tmp_path, size, value, dtype):
    samples = [{"x": [value] * (n == 37)} for n in range(size)]
    for options in ({}, {"ragged": ["x"]}):
        got = sound(dataset(tmp_path, samples, **options), bounds=[30, 40])["x"]
        assert (got.values.tolist(), got.values.dtype) == ([value], dtype)


def test_a_whole_number_beyond_the_search_is_never_rounded(tmp_path):
    source = dataset(tmp_path, [{"x": [123456789] * (n == 1)} for n in range(20_000)], ragged=["x"])
    with pytest.raises(fl.SpecError, match="'x' as int64, and before as float32"):
        make(source, bounds=[0, 2])
    assert sound(source.declare({"x": "tokens"}), bounds=[0, 2])["x"].values.tolist() == [123456789]


def test_an_attention_mask_beside_an_image_is_padded_with_0(tmp_path, load):
    source = dataset(tmp_path, [{"image": picture(0), "mask": [1] * n} for n in (1, 3)])
    (batch,) = load(fl.Pipeline(source, [ops.RandomFlip()]), 2, shuffle=False, padded=True)
    assert batch["mask"].tolist() == [[1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("depth", np.zeros((30, 40), np.float32), "raster"),
        ("flow", np.zeros((30, 40, 2), np.float32), "raster"),
        ("right", picture(1), "image"),
        ("large", picture(1, 160, 120), "image"),
        ("other", encode(picture(1)), "image"),
        ("heights", npy(np.zeros((30, 40))), "raster"),
        ("parts", np.zeros((30, 40), np.int64), "mask"),
        ("stack", np.zeros((2, 30, 40), bool), "instance-masks"),
        ("track_id", [5, 6], "per-box"),
        ("landmarks", np.zeros((5, 2)), "keypoints"),
        ("face_boxes", np.zeros((3, 4)), "boxes"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_field_that_would_be_left_behind_is_refused_until_it_is_declared(
    tmp_path, name, value, kind
):
    source, steps = dataset(tmp_path, [TWO_BOXES | {name: value}]), [ops.RandomFlip()]
    with pytest.raises(fl.SpecError, match=re.escape(f'declare({{{name!r}: "{kind}"}})')):
        compiled_of(source, steps)
    assert not warnings_of(source.declare({name: kind}), steps)
    assert not warnings_of(source.declare({name: "plain"}), steps)


@pytest.mark.parametrize("shapes", [[(1200,)], [(2, 30, 40, 3)], [(30, 40), (1, 1)]])
def test_so_is_one_in_another_layout_or_in_only_some_samples(tmp_path, shapes):
    samples = [{"image": picture(0), "x": np.zeros(shape)} for shape in shapes]
    with pytest.raises(fl.SpecError, match="'x' cannot follow RandomFlip"):
        compiled_of(dataset(tmp_path, samples), [ops.RandomFlip()])


def test_ordinary_fields_are_not_refused(tmp_path):
    others = {"label": 3, "caption": "a cat", "embedding": np.zeros(30), "pose": np.eye(4)}
    others["features"] = npy(np.zeros(512))
    samples = [TWO_BOXES | others | {"tags": [1] * n} for n in (1, 2)]
    assert not warnings_of(dataset(tmp_path, samples), [ops.RandomFlip()])
    assert not warnings_of(dataset(tmp_path, [TWO_BOXES | {"right": picture(1)}]), [])


def test_a_second_image_in_a_tar_is_not_left_behind(tmp_path):
    members = {"0.jpg": encode(picture(0)), "0.seg.png": encode(picture(0)[..., 0], "PNG")}
    source = fl.sources.WebDataset(tar_file(tmp_path / "a.tar", members))
    assert sound(source)["seg.png"][0].tobytes() == members["0.seg.png"]
    with pytest.raises(fl.SpecError, match=r"'seg\.png'.*declare"):
        compiled_of(source, [ops.RandomFlip()])
    got = sound(source.declare({"seg.png": "mask"}), [ops.RandomFlip(1)])
    np.testing.assert_array_equal(got["seg.png"][0], picture(0)[:, ::-1, 0])
    members = {"0.jpg": encode(picture(0)), "0.depth.npy": npy(np.zeros((30, 40)))}
    source = fl.sources.WebDataset(tar_file(tmp_path / "b.tar", members))
    with pytest.raises(fl.SpecError, match=r"'depth\.npy'"):
        compiled_of(source, [ops.RandomFlip()])


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"dept": "raster"}, "'dept' is declared as raster, but Dataset gives the fields depth, n"),
        ({"depth": "image"}, "'depth'.*cannot be image.*raster"),
        ({"n": "mask"}, "'n'.*cannot be mask"),
        ({"n": "boxes"}, "'n'.*cannot be boxes"),
        ({"n": "per-box"}, "no field is declared as boxes"),
        ({"depth": "tokens"}, "'depth'.*cannot be tokens"),
        ({"n": "text"}, "'n'.*cannot be text"),
        ({"depth": "keypoints"}, "'depth'.*cannot be keypoints"),
    ],
)
def test_a_declaration_that_the_data_belies_is_refused(tmp_path, kinds, message):
    source = dataset(tmp_path, [{"depth": np.zeros((3, 4)), "n": [1, 2, 3]}])
    with pytest.raises(fl.SpecError, match=message):
        compiled_of(source.declare(kinds))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kinds": {"a": "keypoint"}}, "did you mean 'keypoints'"),
        ({"kinds": ["a"]}, "must be a dict"),
        ({"classes": {"a": "cat"}}, "list of names"),
        ({"classes": {"a": ["x", "x"]}}, "twice"),
        ({"kinds": {"a": "text"}, "classes": {"a": ["x"]}}, "declared as text, not as class"),
        ({"flip_pairs": {"a": [1, 2]}}, "must be pairs"),
        ({"flip_pairs": {"a": [(1, -2)]}}, "must be pairs"),
        ({"flip_pairs": {"a": [(1, 2), (2, 3)]}}, "one pair"),
    ],
)
def test_a_wrong_declaration_is_named_at_once(arguments, message):
    with pytest.raises(fl.SpecError, match=message):
        FOLDER.declare(**arguments)


def test_declare_leaves_its_source_as_it_was():
    declared = FOLDER.declare({"a": "mask"}).declare({"b": "text"})
    assert declared == FOLDER.declare({"a": "mask", "b": "text"}) != FOLDER
    assert repr(declared) == f"{FOLDER!r}.declare(kinds={{'a': 'mask', 'b': 'text'}})"


def test_annotations_in_a_tar_may_be_arrays_or_json(tmp_path):
    def members(key, boxes, ids, animal):
        files = encode(picture(0)), npy(np.array(boxes)), json.dumps(ids).encode(), animal
        return dict(
            zip((f"{key}.{e}" for e in ("jpg", "b.npy", "json", "txt")), files, strict=True)
        )

    samples = members(0, TWO_BOXES["boxes"], [5, 123456789], b"cat\r\n") | members(
        1, [], [], b"cat"
    )
    source = fl.sources.WebDataset(
        tar_file(tmp_path / "a.tar", samples | members(2, [], {}, b"ant"))
    )
    source = source.declare({"b.npy": "boxes", "json": "per-box", "txt": "class"})
    got, failures = make(source, [ops.Crop(20, 0, 20, 20)])
    assert (got["b.npy"][0].tolist(), got["json"].values.tolist()) == (
        [[10, 0, 19, 9]],
        [123456789],
    )
    assert (got["txt"].tolist(), list(failures)) == ([1, 1], [2])
    assert make(source.declare({"json": "tokens"}))[0]["json"][0].tolist() == [5, 123456789]


def test_small_whole_numbers_are_not_taken_for_text(tmp_path):
    sample = TWO_BOXES | {"y": np.array([1, 0, 2], np.uint8), "track": np.array([4, 5], np.uint8)}
    source = dataset(tmp_path, [sample]).declare({"y": "class"})
    assert sound(source)["y"][0].tolist() == [1, 0, 2]
    with pytest.raises(fl.SpecError, match="'track'"):
        compiled_of(source, [ops.RandomFlip()])


@pytest.mark.slow
def test_torchvisions_tensors_are_brought_into_their_kinds_layout(tmp_path):
    import torch
    from torchvision import tv_tensors

    chw = torch.from_numpy(picture(0)).permute(2, 0, 1)
    sample = {
        "image": tv_tensors.Image(chw),
        "depth": tv_tensors.Image(chw[:1].float()),
        "parts": chw[:1].clone(),
        "boxes": tv_tensors.BoundingBoxes([[30, 5, 4, 2]], format="CXCYWH", canvas_size=(30, 40)),
    }
    source, flip = dataset(tmp_path, [sample]), [ops.RandomFlip(1)]
    source = source.declare({"depth": "raster", "parts": "mask", "boxes": "boxes"})
    with pytest.raises(fl.SpecError, match=r"'image' cannot follow RandomFlip.*channels last"):
        compiled_of(source, flip)
    got = sound(source.declare({"image": "image"}), flip)
    np.testing.assert_array_equal(got["image"][0], picture(0)[:, ::-1])
    np.testing.assert_array_equal(got["depth"][..., 0], got["parts"])
    assert got["boxes"][0].tolist() == [[8, 4, 12, 6]]


def test_a_raster_that_looks_channels_first_is_refused(tmp_path):
    def raster(*shape):
        return dataset(tmp_path, [{"x": np.zeros(shape)}]).declare({"x": "raster"})

    with pytest.raises(fl.SpecError, match="channels last"):
        compiled_of(raster(3, 64, 64))
    with pytest.raises(fl.SpecError, match=r"channels=\{'x': 60\}"):
        compiled_of(raster(13, 40, 60))
    assert sound(raster(13, 40, 60).declare(channels={"x": 60}))["x"].shape == (1, 13, 40, 60)
    with pytest.raises(fl.SpecError, match="states 13, and its last axis has 60"):
        compiled_of(raster(13, 40, 60).declare(channels={"x": 13}))
    assert not warnings_of(raster(9, 9, 200)) and not warnings_of(raster(30, 40, 200))


@pytest.mark.parametrize("box", [[30, 20, 5, 5], [0.1, 0.1, 0.5, 0.6]])
def test_boxes_that_are_not_corners_are_refused_once_an_op_moves_them(tmp_path, box):
    odd, flip = {"image": picture(0), "boxes": [box]}, [ops.RandomFlip()]
    source = dataset(tmp_path, [odd])
    np.testing.assert_allclose(sound(source)["boxes"][0], [box])
    for steps in flip, [*flip, ops.Map("users_code:same")], [ops.Views({"a": flip})]:
        with pytest.raises(fl.DataError, match=r"pickled\[0\].*convert them in a Map"):
            compiled_of(source, steps)
    sound(source.declare({"boxes": "plain"}), flip)
    # The start does not look at the second sample.
    rare = dataset(tmp_path, [TWO_BOXES, odd, *[TWO_BOXES] * 60])
    compiled_of(rare, flip)
    with pytest.raises(fl.DataError, match=r"pickled\[1\]"):
        make(rare, flip)


def test_boxes_that_pad_or_are_tiny_are_corners(tmp_path):
    boxes = [[-1, -1, -1, -1], [0, 0, 0, 0], [0, 0, 0.5, 0.5], [0, 0, 45, 9]]
    got = sound(dataset(tmp_path, [{"image": picture(0), "boxes": boxes}]), [ops.RandomFlip(1)])
    assert got["boxes"][0].tolist() == [[39.5, 0, 40, 0.5], [0, 0, 40, 9]]


def test_boxes_that_lie_outside_a_smaller_first_field_are_refused(tmp_path):
    def source(boxes):
        sample = {"depth": np.zeros((15, 20)), "image": picture(0), "boxes": boxes}
        return dataset(tmp_path, [sample]).declare({"depth": "raster"})

    with pytest.raises(fl.DataError, match="lie outside 'depth'"):
        compiled_of(source([[30, 0, 39, 9]]), [ops.RandomFlip()])
    got = sound(source([[15, 0, 19, 9]]), [ops.RandomFlip(1)])
    assert got["boxes"][0].tolist() == [[1, 0, 5, 9]]


@pytest.mark.parametrize("kind", ["image", "mask", "raster", "boxes", "keypoints", "tokens"])
def test_text_is_never_taken_for_numbers(tmp_path, kind):
    paths = table(tmp_path, x=[["a.pn", "b.pn"], ["c.pn"]])
    with pytest.raises(fl.FeedlineError, match="'x'"):
        compiled_of(paths.declare({"x": kind}))
    with pytest.raises(fl.SpecError, match=f"cannot be {kind}"):
        compiled_of(paths, [ops.Map("users_code:same", kinds={"x": kind})])
    with pytest.raises(fl.FeedlineError, match="'x'"):
        compiled_of(dataset(tmp_path, [{"x": "a.pn"}]).declare({"x": kind}))


def test_text_gets_no_kind_from_its_name(tmp_path):
    source = table(tmp_path, image=[encode(picture(0))], mask=[["a.png"]], tokens=[["a", "b"]])
    schema = compiled_of(source).schema
    assert (schema["mask"].type.kind, schema["tokens"].type.kind) == ("plain", "plain")


@pytest.mark.parametrize("op", [ops.Pad(4), ops.RandomCrop(99)])
def test_an_op_that_a_sound_image_does_not_suit_gets_the_blame(tmp_path, load, op):
    source = source_of(tmp_path, [encode(picture(0))])
    with pytest.raises(fl.SampleError, match="pipeline") as caught:
        list(load(fl.Pipeline(source, [op]), 1))
    assert "Repair" not in str(caught.value)
