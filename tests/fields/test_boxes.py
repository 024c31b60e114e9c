import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline as fl
from direct import difference, make, planned, reader_of, sound
from feedline.torch import DataLoader
from support import coco_file, encode, picture, record, shared, write_files

ops = fl.ops
SSD = [ops.RandomZoomOut(), ops.RandomIoUCrop(), ops.RandomFlip()]


def crop(x, y, width, height):
    return lambda *parts: [v2.functional.crop(each, y, x, height, width) for each in parts]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([], []),
        (
            [ops.Resize(200, max_size=280), ops.RandomFlip(1)],
            [v2.Resize(200, max_size=280), v2.RandomHorizontalFlip(1)],
        ),
        (
            [ops.CenterCrop((180, 201)), ops.Resize((90, 120))],
            [v2.CenterCrop((180, 201)), v2.Resize((90, 120))],
        ),
        (
            [ops.RandomFlip(1), ops.Crop(100, -50, 150, 230)],
            [v2.RandomHorizontalFlip(1), crop(100, -50, 150, 230)],
        ),
    ],
)
def test_coco_goes_through_ops_as_in_torchvision(ours, theirs):
    root = shared("coco")
    document = json.loads((root / "instances.json").read_text())
    labels = sorted(category["id"] for category in document["categories"])
    got, failures = make(fl.sources.Coco(root / "instances.json", root / "images"), ours)
    assert not failures
    for row, entry in enumerate(document["images"]):
        notes = [each for each in document["annotations"] if each["image_id"] == entry["id"]]
        image = Image.open(root / "images" / entry["file_name"]).convert("RGB")
        corners = torch.tensor([each["bbox"] for each in notes]).reshape(-1, 4).float()
        corners[:, 2:] += corners[:, :2]
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        for transform in theirs:
            image, boxes = transform(image, boxes)
        boxes = v2.functional.clamp_bounding_boxes(boxes).numpy()
        kept = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        notes = [each for each, keep in zip(notes, kept, strict=True) if keep]
        assert difference(got["image"][row], image).max() <= 1
        np.testing.assert_allclose(got["boxes"][row], boxes[kept], atol=1e-3)
        assert got["classes"][row].tolist() == [labels.index(n["category_id"]) for n in notes]
        assert got["iscrowd"][row].tolist() == [each["iscrowd"] for each in notes]
        assert got["image_id"][row] == entry["id"]
        assert got["original_size"][row].tolist() == [entry["height"], entry["width"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(ops.RandomIoUCrop(), v2.RandomIoUCrop()), (ops.RandomZoomOut(), v2.RandomZoomOut())],
)
def test_random_ops_are_drawn_as_torchvisions(ours, theirs):
    corners, count = np.array([[10, 10, 60, 70], [50, 20, 110, 50], [90, 60, 100, 75.0]]), 1500
    boxes = fl.Ragged(np.tile(corners.ravel(), count), np.tile([3, 4], (count, 1)))
    geometry, boxes = planned(ours, np.tile([120, 80], (count, 1)), boxes)
    got = np.column_stack([geometry.sizes, boxes.shapes[:, 0], [each.sum(0) for each in boxes]])
    expected = []
    torch.manual_seed(0)
    for _ in range(count):
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=(80, 120))
        image, boxes = theirs(torch.zeros(1, 80, 120, dtype=torch.uint8), boxes)
        boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]
        expected.append([image.shape[2], image.shape[1], len(boxes), *boxes.sum(0).tolist()])
    assert (np.abs(got.mean(0) - np.mean(expected, 0)) <= 0.12 * np.std(expected, 0)).all()


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    "last", [ops.RandomResizedCrop(64), ops.RandomCrop(40, 9, True), ops.Pad(multiple=32)]
)
def test_a_box_stays_on_its_pixels_through_random_ops(tmp_path, last, orientation):
    pixels = np.zeros((60, 80, 3), np.uint8)
    pixels[10:40, 20:50] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(np.rot90(pixels) if orientation == 6 else pixels, "PNG", exif=exif)
    coco_file(tmp_path, [[(20, 10, 30, 30)]] * 100, data)
    source = fl.sources.Coco(tmp_path / "instances.json", tmp_path, drawn_on="upright")
    got, _ = make(source, [*SSD, last])
    for image, boxes in zip(got["image"], got["boxes"], strict=True):
        y, x = np.nonzero(image[..., 0] > 127)
        if len(boxes) and (boxes[0, 2:] - boxes[0, :2]).min() > 4:
            np.testing.assert_allclose(
                boxes[0], [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=1.01
            )
        assert len(boxes) or not len(x)


def test_images_with_0_1_and_3_boxes_and_a_crop_that_misses(load, tmp_path):
    boxes = [[], [(-2, 5, 12, 40)], [(1, 1, 4, 4), (30, 20, 5, 5), (9, 9, -3, -3)]]
    pipeline = fl.Pipeline(coco_file(tmp_path, boxes), [ops.Crop(0, 0, 20, 30)])
    none, one, three = load(pipeline, 1, shuffle=False)
    assert (none["boxes"][0].shape, none["boxes"].values.dtype, none["classes"][0].shape) == (
        (0, 4),
        np.float32,
        (0,),
    )
    assert one["boxes"][0].tolist() == [[0, 5, 10, 30]]
    assert three["boxes"][0].tolist() == [[1, 1, 5, 5], [6, 6, 9, 9]]
    assert three["classes"][0].tolist() == [0, 2]
    (tensors,) = load(pipeline, 3, shuffle=False, kind=DataLoader)
    assert [each.shape for each in tensors["boxes"]] == [(0, 4), (1, 4), (2, 4)]
    (padded,) = load(pipeline, 3, shuffle=False, padded=True)
    assert padded["classes"].tolist() == [[-1, -1], [0, -1], [0, 2]]
    assert (padded["boxes"].shape, padded["boxes_lengths"].tolist()) == ((3, 2, 4), [0, 1, 2])
    assert next(iter(load(pipeline, 1, shuffle=False, padded="boxes")))["boxes"].shape == (1, 1, 4)


@pytest.mark.parametrize(("policy", "counts"), [("partial", [1, 2]), ("pad", [1, 0, 2])])
def test_a_skipped_image_takes_its_boxes_with_it(load, tmp_path, policy, counts):
    source = coco_file(tmp_path, [[(1, 1, 4, 4)], [(2, 2, 4, 4)] * 3, [(3, 3, 4, 4)] * 2])
    (tmp_path / "1.jpg").write_bytes(encode(picture(0), "PNG")[:300])
    (batch,) = load(fl.Pipeline(source), 3, shuffle=False, on_error="skip", last_batch=policy)
    assert [len(each) for each in batch["classes"]] == counts
    assert batch["boxes"][-1].tolist() == [[3, 3, 7, 7]] * 2


def test_pad_gives_a_size_or_a_multiple(tmp_path):
    source = coco_file(tmp_path, [[(1, 1, 4, 4)]])
    assert make(source, [ops.Pad(multiple=16)])[0]["image"].shapes.tolist() == [[32, 48, 3]]
    got, _ = make(source, [ops.Pad((35, 50), fill=7), ops.Pad(multiple=4)])
    assert (got["image"].shape, got["image"][0, 34, 49, 0], got["image"][0, 35, 51, 0]) == (
        (1, 36, 52, 3),
        7,
        0,
    )
    assert "too large to Pad" in make(source, [ops.Pad(32)])[1][0]


def edited(source, edit):
    path = source._message.coco.annotations
    with open(path, encoding="utf-8-sig") as file:
        edit(document := json.load(file))
    with open(path, "w", encoding="utf-8-sig", newline="\r\n") as file:
        json.dump(document, file, indent=1)
    return source


def test_annotations_as_tools_export_them(tmp_path):
    def edit(document):
        document["images"][0] = {"id": "100", "file_name": "0.jpg"}
        document["annotations"] += [{"image_id": 100.0, "category_id": "3", "bbox": []}]

    source = edited(coco_file(tmp_path, [[(1, 1, 4, 4)]]), edit)
    got, _ = make(source)
    assert (got["boxes"][0].tolist(), got["original_size"].tolist()) == ([[1, 1, 5, 5]], [[30, 40]])
    assert reader_of(source).info.classes == ["c3", "c10", "c17"]
    assert make(edited(source, lambda d: d.pop("annotations")))[0]["boxes"][0].shape == (0, 4)


@pytest.mark.parametrize(
    ("edit", "words", "settling", "classes"),
    [
        (
            lambda d: d["annotations"][1].update(image_id=5),
            r"annotations\[1\], are of no image.*skip_unusable",
            {"skip_unusable": True},
            [[0], []],
        ),
        (
            lambda d: d["annotations"][1].pop("bbox"),
            r"annotations\[1\], have no bbox.*skip_unusable",
            {"skip_unusable": True},
            [[0], []],
        ),
        (
            lambda d: d["annotations"][1].update(category_id=4),
            "category 4.*classes=",
            {"classes": ["4", "c3"]},
            [[1], [0]],
        ),
        (lambda d: d["images"][1].update(id=100), r"'0.jpg' and '1.jpg' are both 100", None, None),
        (lambda d: d["categories"][0].update(id=3), "'c17' and 'c3' are both 3", None, None),
    ],
)
def test_what_would_lose_or_misplace_boxes_is_refused(tmp_path, edit, words, settling, classes):
    source = edited(coco_file(tmp_path, [[(1, 1, 4, 4)]] * 2), edit)
    with pytest.raises(fl.DataError, match=words):
        reader_of(source)
    if settling:
        source = fl.sources.Coco(tmp_path / "instances.json", tmp_path, **settling)
        assert [each.tolist() for each in sound(source)["classes"]] == classes
        assert not reader_of(source).info.warnings


@pytest.mark.parametrize(
    ("edit", "classes", "bad"),
    [
        (lambda d: d["annotations"][0].update(bbox=[1, 2]), [[0]], 1),
        (lambda d: d["annotations"][0].update(bbox=[1, 2, 0, 3]), [[], [0]], 0),
        (lambda d: d["images"].append(d["images"][0]), [[0], [0]], 0),
        (lambda d: d["images"][1].pop("file_name"), [[0]], 1),
        (lambda d: d["images"][1].update(width=30, height=40), [[0]], 1),
    ],
)
def test_other_oddities_cost_at_most_their_own_image(tmp_path, edit, classes, bad):
    got, failures = make(edited(coco_file(tmp_path, [[(1, 1, 4, 4)]] * 2), edit))
    assert ([each.tolist() for each in got["classes"]], len(failures)) == (classes, bad)


@pytest.mark.parametrize("folder", ["", "val2017"])
def test_lvis_names_its_images_by_url(tmp_path, folder):
    def edit(document):
        for each in document["images"]:
            each["coco_url"] = f"http://images.example/val2017/{each.pop('file_name')}"

    edited(coco_file(tmp_path / "val2017", [[(1, 1, 4, 4)]]), edit)
    got, _ = make(fl.sources.Coco(tmp_path / "val2017/instances.json", tmp_path / folder))
    assert got["boxes"][0].tolist() == [[1, 1, 5, 5]]


def test_classes_keep_the_labels_of_a_file_that_lacks_a_category(tmp_path):
    coco_file(tmp_path, [[(1, 1, 4, 4)] * 2])
    given = tmp_path / "instances.json", tmp_path
    source = fl.sources.Coco(*given, ["other", "c10", "c3"], first_class=1)
    assert make(source)[0]["classes"][0].tolist() == [3, 2]
    assert reader_of(source).info.classes == ["other", "c10", "c3"]
    with pytest.raises(fl.DataError, match="'c10', which classes= must name"):
        reader_of(fl.sources.Coco(*given, ["c3"]))


def test_an_image_of_another_size_than_its_annotations_fails(tmp_path):
    source = edited(coco_file(tmp_path, [[]]), lambda d: d["images"][0].update(width=80, height=60))
    assert "not the size" in make(source)[1][0]


def test_mxnets_detection_labels_from_a_rec_and_from_its_list():
    root = shared("recordio")
    expected = json.loads((root / "expected.json").read_text())["files"]["detection.rec"]
    listed = fl.sources.ImageList(root / "detection.lst", shared("coco/images"), detection=True)
    for source in (fl.sources.RecordIO(root / "detection.rec", detection=True), listed):
        got, _ = make(source)
        for row, each in enumerate(expected):
            rows, (height, width, _) = (
                np.reshape(each["label"][4:], (-1, 5)),
                got["image"].shapes[row],
            )
            np.testing.assert_allclose(
                got["boxes"][row], rows[:, 1:] * ([width, height] * 2), atol=1e-3
            )
            assert got["classes"][row].tolist() == rows[:, 0].tolist()


@pytest.mark.parametrize(
    "label", [[3, 0.1, 0.1, 0.5, 0.5], [2, 5, 3, 0.1, 0.1], [2, 5, 3, 10, 10, 30, 20]]
)
def test_a_detection_label_without_its_header_is_an_error_with_its_place(tmp_path, label):
    good = [2, 5, 1, 0, 0, 1, 1, -1, -1, -1, -1, -1]
    lines = "".join("\t".join(map(str, [0, *each, "a.jpg\n"])) for each in (good, label))
    write_files(
        tmp_path, {"a.lst": lines.encode(), "a.rec": record(b"", good) + record(b"", label)}
    )
    with pytest.raises(fl.DataError, match="line 2"):
        reader_of(fl.sources.ImageList(tmp_path / "a.lst", detection=True))
    with pytest.raises(fl.DataError, match="byte 80"):
        reader_of(fl.sources.RecordIO(tmp_path / "a.rec", detection=True))
