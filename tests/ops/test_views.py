import numpy as np
import pytest

import feedline as fl
import parts
from direct import compiled_of, make, sound, source_of
from feedline_server.codecs.images import BASELINE
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.types import spatial
from support import coco_file, encode, picture

ops = fl.ops


class Watched(CpuBackend):
    def __init__(self):
        self.decoded = []

    def render(self, work, run):
        self.decoded += work.plans[0].regions[work.images.rows_of(BASELINE)].tolist()
        super().render(work, run)


def test_views_differ_and_share_one_decode(tmp_path):
    source, backend = source_of(tmp_path, [encode(picture(0)), b"", encode(picture(1))]), Watched()
    view = [ops.RandomResizedCrop(8), ops.RandomApply([ops.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)]
    steps = [ops.RandomFlip(1), ops.Views({"a": view, "b": view, "whole": []}), ops.Normalize(0, 1)]
    got, failures = make(source, steps, backend)
    assert list(got)[2:] == ["a", "b", "whole", "label"]
    assert (list(failures), len(backend.decoded)) == ([1], 2)
    assert got["a"].shape == (2, 3, 8, 8) and (got["a"] != got["b"]).any()
    np.testing.assert_array_equal(got["whole"][1], make(source, steps[::2])[0]["image"][1])


def test_only_what_the_views_need_is_decoded(tmp_path):
    views = ops.Views({"a": [ops.Crop(10, 30, 5, 5)], "b": [ops.Crop(40, 20, 8, 8)]})
    make(source_of(tmp_path, [encode(picture(0, 99, 99))]), [views], backend := Watched())
    assert backend.decoded == [[10, 20, 38, 15]]


def test_each_view_has_every_kind_as_a_pipeline_of_its_own_would(tmp_path, monkeypatch):
    source, shared = (
        parts.table_with(tmp_path, parts.KINDS),
        [ops.Crop(1, 2, 36, 27), ops.RandomFlip(1)],
    )
    views = {
        "x": [ops.Crop(12, 0, 20, 20), ops.RandomVerticalFlip(1)],
        "y": [ops.RandomRotation((30, 30)), ops.Resize((9, 14))],
        "z": [],
    }
    decodes, real = [], spatial.ArrayColumn.decode
    monkeypatch.setattr(spatial.ArrayColumn, "decode", lambda *a: decodes.append(1) or real(*a))
    compiled_of(source, [*shared, ops.Views(views)])
    at_start = len(decodes)
    got = sound(source, [*shared, ops.Views(views)])
    assert len(decodes) - 2 * at_start == 2 * parts.SIZE  # The masks and the instance masks.
    for view, own in views.items():
        for name, expected in sound(source, [*shared, *own]).items():
            ours = got[view if name == "image" else name if name in got else f"{view}_{name}"]
            assert [each.tolist() for each in ours] == [each.tolist() for each in expected], name
    assert "a boxes" not in got and len(got["x_a boxes"].values) < len(got["z_a boxes"].values)


def test_each_view_crops_by_its_own_boxes(tmp_path):
    source = coco_file(tmp_path, [[(2, 3, 20, 18), (25, 10, 14, 19), (0, 22, 6, 6)]] * 30)
    steps = [
        ops.Views({"a": [ops.RandomIoUCrop()], "b": [ops.RandomIoUCrop()]}),
        ops.Resize((9, 9)),
    ]
    got, schema = sound(source, steps), compiled_of(source, steps).schema
    assert (schema["b_classes"].follows, "image_id" in schema) == ("b_boxes", True)
    for view in "ab":
        counts = got[f"{view}_boxes"].shapes[:, 0]
        assert counts.min() > 0 and (counts == got[f"{view}_classes"].shapes[:, 0]).all()
    assert (got["a_boxes"].shapes != got["b_boxes"].shapes).any()


@pytest.mark.parametrize("fields", [["a"], ["a", "b_a image"], ["a image"]])
def test_normalize_can_name_the_views_fields(tmp_path, fields):
    steps = [ops.Views({"a": [], "b": []}), ops.Normalize(0, 1, fields=fields)]
    schema = compiled_of(parts.table_with(tmp_path, ["image"]), steps).schema
    expected = ["a_a image", "b_a image"] if fields == ["a image"] else fields
    assert [name for name, field in schema.items() if field.dtype == np.float32] == expected
