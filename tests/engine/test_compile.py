"""What a Map is given and what stays fused around it, and pipelines that cannot work."""

import gc

import numpy as np
import pytest

import feedline as fl
import parts
from direct import compiled_of, dataset, make, sound
from feedline_server.codecs.images import BASELINE
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.storage.blobs import Blobs
from feedline_server.types.base import Scope
from support import coco_file, picture, summary

ops = fl.ops
BOXES = [[(0, 0, 9, 9), (22, 1, 9, 9), (30, 12, 9, 9)]] * 3


def code(name, **options):
    return ops.Map(f"users_code:{name}", **options)


class Counting(CpuBackend):
    def __init__(self):
        self.renders = []

    def render(self, work, run):
        if len(work.rows):
            self.renders.append((len(work.images.rows_of(BASELINE)), len(work.plans[0].passes)))
        super().render(work, run)


def test_a_map_gets_only_its_fields_and_the_image_stays_in_one_pass(tmp_path):
    source, backend = coco_file(tmp_path, BOXES), Counting()
    before, after = [ops.RandomResizedCrop(9)], [ops.RandomFlip(1), ops.Normalize(0, 1)]
    steps = [*before, code("names_seen", fields=["image_id"]), *after]
    got, plain = sound(source, steps, backend=backend), sound(source, before + after)
    assert (got.pop("seen")[0].tobytes(), backend.renders) == (b"image_id", [(3, 1)])
    assert list(got) == list(plain)
    for name, column in plain.items():
        np.testing.assert_array_equal(*(getattr(c, "values", c) for c in (got[name], column)))


def test_a_map_of_boxes_sees_them_moved_and_they_go_on_following(tmp_path):
    names = ["boxes", "classes", "iscrowd"]
    steps = [ops.Crop(20, 0, 20, 25), code("first_box", fields=names), ops.RandomFlip(1)]
    got = sound(coco_file(tmp_path, BOXES), steps, backend=(backend := Counting()))
    assert (got["boxes"][0].tolist(), got["classes"][0].tolist()) == ([[9, 1, 18, 10]], [1])
    assert backend.renders == [(3, 1)]
    failures = make(coco_file(tmp_path, BOXES), [code("first_box", fields=["boxes"])])[1]
    assert "one entry for each of its boxes" in failures[0]


def test_a_map_cannot_resize_an_image_behind_the_back_of_its_boxes(tmp_path):
    source = coco_file(tmp_path, BOXES)
    assert "add those to its fields=" in make(source, [code("halve", fields=["image"])])[1][0]
    got = sound(source, [code("halve", fields=["image", "boxes", "classes", "iscrowd"])])
    assert (got["image"][0].shape, got["original_size"][0].tolist()) == ((15, 20, 3), [30, 40])


def test_what_a_map_declares_follows_later_ops(tmp_path):
    source = coco_file(tmp_path, BOXES)
    with pytest.raises(fl.SpecError, match="'depth' cannot follow"):
        make(source, [code("add_depth"), ops.RandomFlip()])
    for fields in (None, ["image"]):
        depth = code("add_depth", fields=fields, kinds={"depth": "raster"})
        got = sound(
            source, [ops.Resize(20), depth, code("same"), ops.RandomCrop(9), ops.RandomFlip()]
        )
        np.testing.assert_array_equal(got["depth"][..., 0], got["image"][..., 0] / 2)


@pytest.mark.slow
def test_every_declared_kind_passes_through_a_map(tmp_path, load):
    source, steps = (
        parts.table_with(tmp_path, parts.KINDS),
        [ops.Crop(9, 0, 25, 25), ops.RandomFlip(1)],
    )
    plain, *mapped = (
        list(map(summary, load(fl.Pipeline(source, each), 4)))
        for each in (
            steps,
            [code("same"), *steps],
            [steps[0], code("same", fields=["a per-box"]), steps[1]],
        )
    )
    assert mapped == [plain, plain]


def test_a_maps_class_needs_its_names(folder):
    source = fl.sources.ImageFolder(folder(3))
    named = code("name_the_label", fields=["label"], classes={"label": ["odd", "even"]})
    assert sound(source, [named])["label"].tolist() == [1, 0, 1]
    assert compiled_of(source, [named]).program.classes == ("odd", "even")
    with pytest.raises(fl.SpecError, match=r"classes=\{'label'"):
        compiled_of(source, [code("name_the_label", fields=["label"], kinds={"label": "class"})])


def test_a_sparse_field_goes_past_a_map_that_leaves_it_out(tmp_path, load):
    source = parts.SOURCES["LibSVM"](tmp_path)
    steps = [code("hang_on_label_1", fields=[])]
    with pytest.raises(fl.DataError, match="KeyError"):
        compiled_of(source, steps)
    mapped = fl.Pipeline(source, [code("same", fields=["label"])])
    first, second, plain = load(mapped, 3), load(mapped, 3), load(fl.Pipeline(source), 3)
    for batches in zip(first, second, plain, strict=True):
        assert len(set(map(repr, map(summary, batches)))) == 1


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([code("same", fields=["imag"])], r"Map\(users_code:same\) asks for 'imag'"),
        ([code("same", kinds={"x": "mask"})], r"'x' is declared as mask, but Map\(users_code:same"),
        ([code("to_chw", fields=["image"]), ops.RandomFlip()], "'image' cannot follow RandomFlip"),
        ([code("to_chw"), ops.RandomFlip()], "RandomFlip has nothing to act on in 'image'"),
        ([ops.Normalize(0, 1), ops.RandomGrayscale()], "RandomGrayscale cannot act on 'image'"),
        ([ops.Normalize(0, 1)] * 2, "Normalize cannot act on 'image'.*only one"),
        ([ops.Normalize(0, 1, fields=["mask"])], "Normalize .* 'mask' to be an image"),
        ([ops.Pad(64, fill=300)], "Pad cannot act on 'image'"),
        ([ops.RandomApply([ops.RandomIoUCrop()])], "RandomIoUCrop has nothing .* boxes"),
        ([ops.Truncate(3)], "Truncate needs 'tokens'"),
        ([ops.Views({"a": [], "a_mask": []})], "the view 'a_mask' would make 'a_mask'"),
        ([ops.Normalize(0, 1), ops.RandomRotation(9)], "RandomRotation cannot act on 'image'"),
        ([ops.RandAugment(fill=256)], "RandAugment cannot act on 'image'.*0 to 255"),
    ],
)
def test_a_wrong_pipeline_names_the_op_and_the_field(tmp_path, steps, message):
    source = dataset(tmp_path, [{"image": picture(0), "mask": picture(0)[..., 0]}])
    with pytest.raises(fl.SpecError, match=message):
        compiled_of(source, steps)


DETECTED = {
    "image": picture(0, 40, 40),
    "boxes": [[0, 0, 5, 5], [22, 22, 38, 38], [10, 10, 30, 30]],
    "labels": [1, 2, 3],
}


def test_labels_follow_boxes_that_a_map_has_renamed_and_outlive_those_it_took(tmp_path):
    source, crop = dataset(tmp_path, [DETECTED]), ops.Crop(20, 20, 20, 20)
    rename = code("rename_boxes", fields=["boxes"], kinds={"targets": "boxes"})
    assert sound(source, [ops.RandomFlip(0), rename, crop])["labels"][0].tolist() == [2, 3]
    got = sound(source, [crop, code("nothing", fields=["boxes"]), ops.Crop(0, 0, 1, 1)])
    assert got["labels"][0].tolist() == [2, 3]


@pytest.mark.parametrize("fields", [["image", "labels"], ["image", "boxes"]])
def test_a_map_that_resizes_must_take_every_field_that_has_a_place(tmp_path, fields):
    source = dataset(tmp_path, [DETECTED | {"tips": np.ones((3, 1, 3))}])
    failures = make(source.declare({"tips": "keypoints"}), [code("halve", fields=fields)])[1]
    assert "add those to its fields=" in failures[0]
    assert sound(dataset(tmp_path, [DETECTED]), [code("halve", fields=["image", "boxes"])])


def test_a_map_can_give_the_first_spatial_field_but_not_take_it_from_under_others(tmp_path):
    source = dataset(tmp_path, [{"path": "a", "boxes": [[0, 0, 5, 5]]}])
    got = sound(source, [code("load_picture", fields=["path"]), ops.RandomFlip(1)])
    assert got["boxes"][0].tolist() == [[35, 0, 40, 5]]
    source = dataset(tmp_path, [{"image": picture(0), "label": 1}])
    steps = [code("add_small", fields=["image"], kinds={"small": "image"}), ops.RandomCrop(4)]
    assert sound(source, steps)["image"].shape == (1, 8, 8, 3)
    with pytest.raises(fl.SpecError, match="takes away the first spatial field"):
        compiled_of(source, [*steps, code("nothing", fields=["small"])])


def test_a_later_map_changes_no_earlier_fill(tmp_path):
    source = dataset(tmp_path, [{"depth": np.ones((29, 40)), "y": 1}]).declare({"depth": "raster"})
    got = sound(source, [ops.Pad((30, 40), fill=7), code("load_picture", fields=["y"])])
    assert set(got["depth"][0, -1].flat) == {7}


def test_a_fill_that_no_longer_fits_gives_way(tmp_path):
    parts.SOURCES["ImageMasks"](tmp_path)
    source = fl.sources.ImageMasks(tmp_path / "images", tmp_path / "masks", -1, "int32")
    got = sound(source, [code("narrow_mask"), ops.Pad(64)])
    assert set(got["mask"][:, -1].flat) == {255}


def test_a_normalize_after_views_can_name_one(folder):
    steps = [ops.Views({"a": [], "b": []}), ops.Normalize(0, 1, fields=["b"])]
    got = sound(fl.sources.ImageFolder(folder(3)), steps)
    assert (got["a"][0].dtype, got["b"][0].dtype) == (np.uint8, np.float32)


@pytest.mark.parametrize("last", [[], [code("same", fields=["a boxes"])]])
def test_a_batchs_files_are_let_go_without_the_garbage_collector(tmp_path, last):
    source = parts.table_with(tmp_path, parts.KINDS)
    gc.collect()
    gc.disable()
    try:
        sound(source, [ops.RandomIoUCrop(), *last])
        assert not [each for each in gc.get_objects() if type(each) in (Blobs, Scope)]
    finally:
        gc.enable()
