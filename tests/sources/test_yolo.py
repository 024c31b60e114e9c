import shutil

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from direct import compiled_of, make, reader_of, sound, values_of, warnings_of
from s3_mock import mock_store
from support import encode, picture, write_files
from yolo_files import POSE, YAML, polygons, yolo_source

JPEG, BOX = encode(picture(0, 40, 20)), b"1 0.5 0.5 0.5 0.2\n"
CORNERS = [[10, 8, 30, 12]]


def boxes_of(source):
    return [each.round(3).tolist() for each in sound(source)["boxes"]]


def pairs(*stems, images="images", labels="labels"):
    return {
        stem.format(folder) + suffix: data
        for stem in stems
        for folder, suffix, data in ((images, ".jpg", JPEG), (labels, ".txt", BOX))
    }


# Each has two images in its validation split. The YAML file is set/data.yaml.
USUAL = pairs("set/{}/val/a", "set/{}/val/deep/b.c")
ROBOFLOW = pairs("set/valid/{}/a_jpg.rf.1", "set/valid/{}/b_jpg.rf.2")
LAYOUTS = {
    "folders": ("val: images/val", USUAL),
    "made on Windows": ("path: C:\\sets\\mine\nval: images\\val\\", USUAL),
    "its own folder as the path": ("path: set\nval: images/val", USUAL),
    "the path of Ultralytics' own": ("path: ../datasets/set\nval: images/val\ntest:", USUAL),
    "a path beside it": ("path: x\nval: ./images", pairs("set/x/{}/a", "set/x/{}/b", "set/{}/c")),
    "an absolute path": ("path: ROOT/x\nval: images", pairs("x/{}/a", "x/{}/b", "set/{}/c")),
    "Roboflow": ("val: ../valid/images\ntest: ../test/images", ROBOFLOW),
    "Roboflow's download": ("val: set/valid/images", ROBOFLOW),
    "Roboflow beside another": (
        "val: ../valid/images\nroboflow: {version: 1}",
        ROBOFLOW | pairs("valid/{}/c"),
    ),
    "a folder above": ("val: ../valid/images", pairs("valid/{}/a", "valid/{}/b")),
    "the key valid": ("valid: valid/images", ROBOFLOW),
    "several folders": ("val: [a/images, b/images]", pairs("set/a/{}/1", "set/b/{}/1")),
    "images twice": ("val: images/x/images", pairs("set/images/x/{}/a", "set/images/x/{}/b")),
    "labels beside": ("val: x", pairs("set/{}/a", "set/{}/b", images="x", labels="x")),
    "labels beside, under images": ("val: images", pairs("set/{}/a", "set/{}/b", labels="images")),
    "capitals": (
        "val: Images",
        pairs("set/{}/a", images="Images", labels="Labels")
        | {"set/Images/b.JPG": JPEG, "set/Labels/b.TXT": BOX},
    ),
    "a list": (
        "val: val.txt",
        USUAL
        | {"set/val.txt": b"\xef\xbb\xbf./images/val/a.jpg\r\n\r\nimages\\val\\deep\\b.c.jpg"},
    ),
    "CVAT's list": (
        "path: .\nval: val.txt",
        USUAL | {"set/val.txt": b"data/images/val/a.jpg\ndata/images/val/deep/b.c.jpg\n"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_export_is_read_as_it_was_saved(tmp_path, layout):
    keys, files = LAYOUTS[layout]
    keys = keys.replace("ROOT", str(tmp_path))
    write_files(tmp_path, files | {"set/data.yaml": f"{keys}\nnames: [a, b]\n".encode()})
    for split in "val", "valid":
        assert boxes_of(fl.sources.Yolo(tmp_path / "set/data.yaml", split)) == [CORNERS] * 2


@pytest.mark.parametrize("layout", ["Roboflow", "the path of Ultralytics' own", "a list"])
def test_a_copy_in_a_store_is_the_same_data(tmp_path, monkeypatch, layout):
    keys, files = LAYOUTS[layout]
    files = files | {"set/data.yaml": f"{keys}\nnames: [a, b]\n".encode()}
    local = reader_of(fl.sources.Yolo(write_files(tmp_path, files) / "set/data.yaml", "val"))
    with mock_store(monkeypatch) as store:
        store.objects |= files
        source = fl.sources.Yolo("s3://bucket/set/data.yaml", "val")
        remote = reader_of(source, ["s3://bucket/set"])
        assert remote.info.fingerprint == local.info.fingerprint
        assert list(remote.read(np.arange(2)).columns["image"]) == [JPEG] * 2
        store.requests.clear()
        reader_of(source, ["s3://bucket/set"])
        assert not [each for each in store.requests if "labels/" in each["key"] and each["sent"]]


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        ("nc: 3\nnames: [no, 007, 'a b']", ["no", "007", "a b"]),
        ("names:\n  1: b\n  '0': é", ["é", "b"]),
        ("names: {1: a, 3: b}", ["<0>", "a", "<2>", "b"]),
        ("nc: 2", ["0", "1"]),
    ],
)
def test_names_are_a_list_or_a_dict(tmp_path, names, classes):
    source = yolo_source(tmp_path, [BOX], f"\ufefftrain: images/train\r\n{names}")
    assert list(compiled_of(source).program.classes) == classes
    assert values_of(source)["classes"] == [[1]]


@pytest.mark.parametrize(
    ("yaml", "words"),
    [
        ("train: images/train", "it needs names"),
        (YAML + "nc: 2", "its nc is 2, and it has 3 names"),
        (YAML + "kpt_shape: [17]", "kpt_shape must be"),
        (YAML + "kpt_shape: [3, 3]\nflip_idx: [1, 2, 0]", "flip_idx must give"),
        ("- a", "it must have keys"),
        ("a: [", "is not a YOLO data set's file"),
        ("val: images/train\nnc: 2", r"split 'train'; pass one of \['val'\]"),
        ("train: nowhere\nnc: 2", "finds at none of .*nowhere"),
        ("train: labels\nnc: 2", "has no images"),
    ],
)
def test_a_wrong_yaml_file_is_refused(tmp_path, yaml, words):
    with pytest.raises(fl.FeedlineError, match=words):
        reader_of(yolo_source(tmp_path, [BOX], yaml))


def test_an_image_with_no_labels_has_no_objects_but_a_split_with_none_is_refused(tmp_path):
    source = yolo_source(tmp_path, [None, "", " \n", BOX], YAML + "test: images/train", [JPEG] * 4)
    (note := tmp_path / "images/train/00.txt").write_text("a caption")
    assert boxes_of(source) == [[], [], [], CORNERS] and not warnings_of(source)
    note.unlink()
    shutil.rmtree(tmp_path / "labels")
    with pytest.raises(fl.DataError, match=r"has a label file, such as .*labels/train/00\.txt"):
        reader_of(source)
    assert boxes_of(fl.sources.Yolo(tmp_path / "data.yaml", "test")) == [[]] * 4


def test_labels_as_people_save_them(tmp_path):
    labels = [
        b"\xef\xbb\xbf" + BOX,
        b"\r\n1.0\t.5  5e-1 0.5 0.2 \r\n\r\n",
        b"\r" + BOX[:-1],
        BOX * 2,
    ]
    assert boxes_of(yolo_source(tmp_path, labels, images=[JPEG] * 4)) == [CORNERS] * 4
    over_the_edge = yolo_source(tmp_path / "b", ["0 0.9 0.5 0.4 1.001"], images=[JPEG])
    assert boxes_of(over_the_edge) == [[[28, 0, 40, 20]]]


@pytest.mark.parametrize(
    ("yaml", "line", "words"),
    [
        (YAML, b"3 .5 .5 .2 .2", "the class 3 is out of range"),
        (YAML, b"-1 .5 .5 .2 .2", "the class -1 is out of range"),
        (YAML, b"0.5 .5 .5 .2 .2", "the class 0.5 is out of range"),
        (YAML, b"0 20 10 8 8", "20 is out of range"),
        (YAML, b"0 .5 nan .2 .2", "nan is out of range"),
        (YAML, b"0 .5 .5 -.005 .2", "-0.005 is out of range"),
        (YAML, b"0 .5 .5 .2 .2 .9", "it has 6 numbers"),
        (YAML, b"0 .1 .1 .5 .1 .5 1.2", "1.2 is out of range"),
        (YAML, b"0 0,5 0,5 0,2 0,2", "it must be numbers"),
        (YAML, b"\xff\xfe0\0", "this is not UTF-8"),
        (POSE, b"0 .5 .5 .2 .2", "it has 5 numbers, and needs 11"),
        (POSE, b"0 .5 .5 .2 .2 1.5 .5 2 0 0 0", "1.5 is out of range"),
        (POSE, b"0 .5 .5 .2 .2 .5 .5 3 0 0 0", "the visibility 3 is out of range"),
    ],
)
def test_a_bad_label_is_a_bad_sample_that_names_its_file_and_line(tmp_path, yaml, line, words):
    source = yolo_source(tmp_path, ["", b"\n\r\n" + line, None], yaml)
    columns, failures = make(source)
    assert list(failures) == [1] and len(columns["image"]) == 2
    assert f"{tmp_path}/labels/train/01.txt, line 3: {words}" in failures[1]
    assert "01.txt, line 3" in warnings_of(source)


def test_polygons_become_masks_and_a_box_among_them_a_rectangle(tmp_path):
    labels = ["2 0.25 0.2 0.75 0.2 0.75 0.8 0.5 0.8 0.5 0.5 0.25 0.5\n" + BOX.decode(), None]
    columns = sound(yolo_source(tmp_path, labels, images=[JPEG] * 2))
    expected = np.zeros((2, 20, 40), np.uint8)
    expected[0, 4:10, 10:30] = expected[0, 4:16, 20:30] = expected[1, 8:12, 10:30] = 1
    np.testing.assert_array_equal(columns["masks"][0], expected)
    np.testing.assert_allclose(columns["boxes"][0], [[10, 4, 30, 16], *CORNERS], atol=1e-4)
    assert columns["masks"][1].shape == (0, 20, 40)
    assert "masks" not in sound(fl.sources.Yolo(tmp_path / "data.yaml", masks=False))
    assert "masks" not in sound(yolo_source(tmp_path / "b", [BOX]))


def test_keypoints_swap_sides_by_flip_idx_and_without_it_a_flip_is_refused(tmp_path):
    flip, box = [fl.ops.RandomFlip(1)], "0 .5 .5 .5 .5"
    source = yolo_source(tmp_path, [f"{box} .25 .5 2 -1 7 0"], POSE, [JPEG])
    assert sound(source)["keypoints"][0].tolist() == [[[10, 10, 2], [0, 0, 0]]]
    assert sound(source, flip)["keypoints"][0].tolist() == [[[0, 0, 0], [30, 10, 2]]]
    flat = yolo_source(tmp_path, [f"{box} .25 .5 0 0"], YAML + "kpt_shape: [2, 2]", [JPEG])
    assert sound(flat)["keypoints"][0].tolist() == [[[10, 10, 1], [0, 0, 0]]]
    with pytest.raises(fl.SpecError, match="flip_idx"):
        compiled_of(flat, flip)


def test_shares_are_of_the_picture_that_is_delivered(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    turned = encode(picture(0, 40, 20), exif=exif)
    source = yolo_source(tmp_path, ["0 0 0 .5 0 .5 .25 0 .25"], images=[turned])
    for is_upright, (width, height) in (True, (20, 40)), (False, (40, 20)):
        columns = sound(source, exif=is_upright)
        assert columns["boxes"][0].tolist() == [[0, 0, width / 2, height / 4]]
        assert columns["masks"][0][0, : height // 4, : width // 2].all()
        assert columns["masks"][0].sum() == width * height // 8


def test_a_listed_image_that_is_missing_is_a_bad_sample(tmp_path):
    source = yolo_source(tmp_path, [BOX], "train: a.txt\nnc: 2")
    (tmp_path / "a.txt").write_text(f"images/train/gone.jpg\n{tmp_path}/images/train/00.jpg\n")
    assert make(source)[1] == {0: "there is no such file"}


def test_a_changed_label_is_seen_and_each_split_has_its_own_seek_index(tmp_path):
    source = polygons(tmp_path / "a", 4, yaml=YAML.replace("images/val", "images/train"))
    before = reader_of(source).info
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert (
        reader_of(fl.sources.Yolo(tmp_path / "b/data.yaml")).info.fingerprint == before.fingerprint
    )
    (tmp_path / "a/labels/train/00.txt").write_bytes(BOX)
    assert reader_of(source).info.fingerprint != before.fingerprint
    validation = reader_of(fl.sources.Yolo(tmp_path / "a/data.yaml", "val"))
    assert validation.info.seeks.folder != before.seeks.folder


@pytest.mark.parametrize("name", ["b.jpg.txt", "b.txt.txt", "B.txt"])
def test_misnamed_labels_are_refused_and_those_of_no_image_are_not(tmp_path, name):
    files = {"data.yaml": b"train: images\nnames: [x, y]", "labels/gone.txt": BOX}
    write_files(tmp_path, files | pairs("{}/a") | {"images/b.jpg": JPEG})
    source = fl.sources.Yolo(tmp_path / "data.yaml")
    assert boxes_of(source) == [CORNERS, []]
    write_files(tmp_path, {f"labels/{name}": BOX})
    with pytest.raises(fl.DataError, match=r"rename it, and any like it, to b\.txt"):
        reader_of(source)
    with pytest.raises(fl.SpecError, match=r"such as .*data\.yaml"):
        reader_of(fl.sources.Yolo(tmp_path))
    with pytest.raises(fl.SpecError, match="looks like a YOLO data set"):
        fl.Pipeline.load(tmp_path / "data.yaml")
