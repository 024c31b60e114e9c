"""Coco against pycocotools: boxes, classes, masks and keypoints."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as rle
from pycocotools.coco import COCO

import feedline as fl
from coco_files import HEIGHT, WIDTH, coco, drawn
from direct import dataset, make, reader_of, sound
from support import encode, picture, shared

ops = fl.ops
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
JOINTS = [{"id": 1, "name": "a", "keypoints": ["nose", "tail"]}]


def assert_as_pycocotools(source):
    stated = source._message.coco
    got, theirs = sound(source), COCO(stated.annotations)
    labels = sorted(theirs.getCatIds())
    assert got["image_id"].tolist() == theirs.getImgIds()
    assert reader_of(source).info.classes == [theirs.cats[label]["name"] for label in labels]
    for row, image in enumerate(theirs.imgs.values()):
        notes = theirs.loadAnns(theirs.getAnnIds(image["id"]))
        boxes = np.reshape([each["bbox"] for each in notes], (-1, 2, 2)).cumsum(axis=1)
        boxes = boxes.clip(0, [image["width"], image["height"]]).reshape(-1, 4)
        np.testing.assert_allclose(got["boxes"][row], boxes, atol=1e-3)
        assert got["classes"][row].tolist() == [labels.index(n["category_id"]) for n in notes]
        assert got["iscrowd"][row].tolist() == [each.get("iscrowd", 0) for each in notes]
        assert got["masks"][row].shape == (len(notes), image["height"], image["width"])
        for mask, note in zip(got["masks"][row], notes, strict=True):
            assert (mask == theirs.annToMask(note)).all()
        if stated.keypoints:
            points = [each.ravel().tolist() for each in got["keypoints"][row]]
            assert points == [each["keypoints"] for each in notes]


def test_cocos_own_annotations():
    given = shared("coco/instances.json"), shared("coco/images")
    assert_as_pycocotools(fl.sources.Coco(*given, masks=True))


def test_made_up_annotations_with_keypoints(tmp_path):
    rng = np.random.default_rng(1)
    categories = [JOINTS[0] | {"id": n, "name": f"c{n}"} for n in (9, 2, 5)]

    def note():
        return {
            "category_id": int(rng.choice([9, 2, 5])),
            "iscrowd": int(rng.integers(2)),
            "bbox": rng.uniform(1, 40, 4).round(2).tolist(),
            "segmentation": any_segmentation(rng),
            "keypoints": (rng.integers(1, 40, (2, 3)) % [99, 99, 3]).ravel().tolist(),
        }

    images = [[note() for _ in range(n % 4)] for n in range(20)]
    assert_as_pycocotools(coco(tmp_path, images, categories, masks=True, keypoints=True))


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("bbox", [None, [], [0, 0, 0, 0]])
def test_an_object_with_no_box_gets_that_of_its_shape(tmp_path, masks, bbox):
    rng = np.random.default_rng(2)
    runs = [each for _ in range(40) if isinstance(each := any_segmentation(rng), dict)]
    block = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    block[5:9, 20:31] = 1
    runs.append({"size": [HEIGHT, WIDTH], "counts": rle.encode(block)["counts"].decode()})
    shapes = [[[10, 12, 30, 12, 30, 25, 10, 25], [40, 2, 44, 2, 44, 5, 40, 5]], *runs]
    shapes = [each for each in shapes if drawn(each).any()]
    notes = [{"bbox": bbox, "segmentation": each} for each in shapes]
    source = coco(tmp_path, [notes], masks=masks)
    boxes = np.array([rle.toBbox(rle.encode(np.asfortranarray(drawn(each)))) for each in shapes])
    boxes[:, 2:] += boxes[:, :2]
    np.testing.assert_array_equal(sound(source)["boxes"][0], boxes)


def turned(root, orientation, way, box, states, **options):
    """An object on a photograph that states a turn, annotated as `way` says.

    `box` is in the pixels that the annotator saw, and `states` is which size the file states.
    """
    exif = Image.Exif()
    exif[0x0112] = orientation
    places = Image.fromarray(np.arange(HEIGHT * WIDTH, dtype=np.int32).reshape(HEIGHT, WIDTH))
    places.info["exif"] = exif.tobytes()
    views = {"stored": places, "upright": ImageOps.exif_transpose(places)}
    seen, (x, y, width, height) = np.asarray(views[way]), box
    pixels = np.zeros((HEIGHT * WIDTH, 3), np.uint8)
    pixels[seen[y : y + height, x : x + width], 0] = 255
    pixels[seen[y, x], 1] = 255
    note = {
        "bbox": box,
        "segmentation": [[x, y, x + width, y, x + width, y + height, x, y + height]],
        "keypoints": [x + 0.5, y + 0.5, 2, 0, 0, 0],
    }
    data = encode(pixels.reshape(HEIGHT, WIDTH, 3), "PNG", exif=exif)
    options |= {"image": data, "masks": True, "keypoints": True, "states_size": bool(states)}
    return coco(root, [[note], []], JOINTS, views[states or "stored"].size, **options)


def assert_on_their_object(source, exif=True):
    got = sound(source, exif=exif)
    is_object, is_point = got["image"][0].transpose(2, 0, 1)[:2] > 0
    y, x = np.nonzero(is_object)
    assert got["boxes"][0].tolist() == [[x.min(), y.min(), x.max() + 1, y.max() + 1]]
    assert (got["masks"][0][0] == is_object).all()
    point = np.argwhere(is_point)[0, ::-1] + 0.5
    assert got["keypoints"][0].tolist() == [[[*point, 2], [0, 0, 0]]]
    assert got["original_size"][0].tolist() == list(is_object.shape)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_annotations_that_do_not_show_their_turn_need_drawn_on(tmp_path, orientation):
    with pytest.raises(fl.DataError, match=r"a\.png states a turn.*drawn_on="):
        make(turned(tmp_path, orientation, "stored", [3, 5, 9, 20], "stored"))
    for way in "stored", "upright":
        source = turned(tmp_path, orientation, way, [3, 5, 9, 20], "stored", drawn_on=way)
        assert_on_their_object(source)
        assert_on_their_object(source, exif=False)


@pytest.mark.parametrize(
    ("way", "box", "states"),
    [
        ("stored", [50, 5, 9, 20], "stored"),
        ("stored", [50, 5, 9, 20], None),
        ("upright", [3, 50, 20, 9], "stored"),
        ("upright", [3, 5, 9, 20], "upright"),
    ],
)
def test_annotations_that_show_their_turn_stay_on_their_objects(tmp_path, way, box, states):
    source = turned(tmp_path, 6, way, box, states)
    assert_on_their_object(source)
    assert_on_their_object(source, exif=False)
    joined = fl.sources.Concat([source], fields=["image", "boxes"])
    assert sound(joined)["boxes"][0].tolist() == sound(source)["boxes"][0].tolist()


def test_boxes_on_a_real_photographs_stored_pixels():
    root = shared("cases/coco_stored_pixels")
    source = fl.sources.Coco(root / "set.json", root)
    upright, stored = sound(source), sound(source, exif=False)
    assert stored["boxes"][0].tolist() == [[0, 0, 8, 8], [40, 16, 48, 24]]

    def insides(got):
        boxes = got["boxes"][0].astype(int)
        return [sorted(got["image"][0][y0:y1, x0:x1].flat) for x0, y0, x1, y1 in boxes]

    assert insides(upright) == insides(stored) and upright["image"][0].shape == (48, 32, 3)


def any_segmentation(rng):
    if rng.random() < 0.7:
        reach, decimals = rng.choice([0, 3, 200]), rng.choice([0, 1, 2])
        return [
            rng.uniform(-reach, np.add([WIDTH, HEIGHT], reach), (rng.integers(3, 9), 2))
            .round(decimals)
            .ravel()
            .tolist()
            for _ in range(rng.integers(1, 4))
        ]
    flat = np.cumsum(rng.random(WIDTH * HEIGHT) < rng.choice([0, 0.002, 0.05, 0.6])) + rng.integers(
        2
    )
    flat = (flat % 2).astype(np.uint8)
    counts = np.diff([0, *np.flatnonzero(np.diff(flat, prepend=np.uint8(0))), len(flat)]).tolist()
    if rng.random() < 0.5:
        counts = rle.encode(flat.reshape(WIDTH, HEIGHT).T)["counts"].decode()
    return {"size": [HEIGHT, WIDTH], "counts": counts}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Of every sort, and the same masks from pycocotools through a Dataset."""
    rng, root = np.random.default_rng(0), tmp_path_factory.mktemp("shapes")
    images = [[{"segmentation": any_segmentation(rng)} for _ in range(n % 9)] for n in range(200)]
    samples = [
        {
            "image": picture(0, WIDTH, HEIGHT),
            "boxes": np.tile(np.float32([0, 0, WIDTH, HEIGHT]), (len(own), 1)),
            "masks": np.uint8([drawn(n["segmentation"]) for n in own]).reshape(-1, HEIGHT, WIDTH),
        }
        for own in images
    ]
    return coco(root, images, masks=True), dataset(root, samples).declare(
        {"masks": "instance-masks"}
    )


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [ops.ScaleJitter(70), ops.RandomCrop(64, pad_if_needed=True), ops.RandomFlip()],
        [ops.RandomVerticalFlip(), ops.RandomZoomOut(), ops.RandomResizedCrop((9, 130))],
        [ops.RandomFlip(), ops.Resize((1, 1)), ops.Pad(3), ops.RandomVerticalFlip()],
        [
            ops.Resize(30),
            ops.RandomRotation(90, expand=True),
            ops.RandAugment(),
            ops.RandomCrop(20),
        ],
    ],
)
def test_masks_are_pycocotools_after_any_ops(shapes, steps):
    ours, theirs = (sound(source, steps)["masks"] for source in shapes)
    np.testing.assert_array_equal(ours.shapes, theirs.shapes)
    np.testing.assert_array_equal(ours.values, theirs.values, strict=True)


def test_masks_mix_with_those_of_another_source_and_go_through_a_map(shapes):
    both = fl.sources.Concat([each.take(9) for each in shapes], fields=["image", "boxes", "masks"])
    masks = sound(both, [ops.Resize(20)])["masks"]
    assert [each.tolist() for each in masks[:9]] == [each.tolist() for each in masks[9:]]
    mapped = sound(shapes[0].take(9), [ops.Map("users_code:same"), ops.Resize(20)])["masks"]
    np.testing.assert_array_equal(mapped.values, masks[:9].values)
