import contextlib
import io
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import feedline as fl
import parts
from direct import compiled_of, dataset, difference, make, reader_of, sound, source_of, upright
from feedline.v1.pipeline_pb2 import LAYOUT_BLOCKS
from feedline_server.codecs.images import FILES
from feedline_server.codecs.jpeg.marks import mark_each
from feedline_server.draws import Draws
from feedline_server.engine.mosaic import _candidates
from feedline_server.jit.background import wait_for
from feedline_server.kernels.cpu.backend import CpuBackend
from feedline_server.kernels.marking import MarkingBackend
from large_data import parquet_files
from support import ROOT, coco_file, encode, picture, shared, write_files
from yolo_files import polygons, poses, yolo_source

ops = fl.ops
RECIPE = fl.Pipeline.load(ROOT / "examples/yolo.yaml").ops
ZOOM = ops.RandomAffine(0, (0.1, 0.1), (0.5, 1.5), None, "bilinear", 114, size=32)
# It has all before it made whole, so what follows cannot be fused with that.
BARRIER = ops.Map("users_code:same")


def flat(root, count, first=0):
    """Sample n is all of the level n, and has one box of the whole picture, of the class n."""
    sides = [(32, 32), (16, 8), (40, 64)]
    levels = range(first, first + count)
    images = [encode(np.full((*sides[n % 3], 3), n, np.uint8), "PNG") for n in levels]
    yaml = "train: images/train\nnc: 100"
    return yolo_source(root, [f"{n} .5 .5 1 1" for n in levels], yaml, images)


def test_a_letterbox_is_pillows_resize_between_even_margins(tmp_path):
    files = [encode(picture(0, *size), "PNG") for size in ((100, 51), (10, 16), (300, 1))]
    images = sound(source_of(tmp_path, files), [ops.Letterbox((32, 48), (1, 2, 3))])["image"]
    for image, file, (x, y, *size) in zip(
        images, files, [(0, 4, 48, 24), (14, 0, 20, 32), (0, 15, 48, 1)], strict=True
    ):
        expected = Image.new("RGB", (48, 32), (1, 2, 3))
        expected.paste(upright(file).resize(size, Image.Resampling.BILINEAR), (x, y))
        assert difference(image, expected).max() <= 1


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_ground_truth_that_is_mapped_back_from_a_letterbox_has_an_ap_of_1(tmp_path, kind):
    coco, evaluation, masks = (
        pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval", "mask")
    )
    document = json.loads(shared("coco/instances.json").read_text())
    document["images"] = images = sorted(document["images"], key=lambda each: each["id"])[:12]
    known = {each["id"]: each for each in images}
    document["annotations"] = [
        each
        for each in document["annotations"]
        if each["image_id"] in known and not each["iscrowd"] and len(each["segmentation"]) == 1
    ]
    labels = dict.fromkeys(known, "")
    for each in document["annotations"]:
        x, y, width, height = each["bbox"]
        numbers = [x + width / 2, y + height / 2, width, height]
        points = np.reshape(numbers if kind == "bbox" else each["segmentation"], (-1, 2))
        shares = points / [known[each["image_id"]][side] for side in ("width", "height")]
        labels[each["image_id"]] += f"{each['category_id']} {' '.join(map(str, shares.ravel()))}\n"
    files = [shared(f"coco/images/{each['file_name']}").read_bytes() for each in images]
    source = yolo_source(tmp_path, [*labels.values()], "train: images/train\nnc: 91", files)
    batch, results = (
        sound(source, [ops.Letterbox(416 if kind == "bbox" else 700)], geometry=True),
        [],
    )
    for row, image_id in enumerate(known):
        matrix, (height, width) = batch["transform"][row], batch["original_size"][row]
        scale, shift = matrix.diagonal()[:2], matrix[:2, 2]
        x, y = ((np.arange(n) + 0.5) * scale[k] + shift[k] for k, n in enumerate((width, height)))
        for number, box in enumerate(batch["boxes"][row]):
            low, high = (box.reshape(2, 2) - shift) / scale
            found = {"bbox": [*low, *high - low]}
            if kind == "segm":
                mask = batch["masks"][row][number][y.astype(int)][:, x.astype(int)]
                found = {"segmentation": masks.encode(np.asfortranarray(mask))}
            label = int(batch["classes"][row][number])
            results.append({"image_id": image_id, "category_id": label, "score": 1, **found})
    with contextlib.redirect_stdout(io.StringIO()):
        (truth := coco.COCO()).dataset = document | {"info": {}}
        truth.createIndex()
        scores = evaluation.COCOeval(truth, truth.loadRes(results), kind)
        scores.evaluate(), scores.accumulate(), scores.summarize()
    assert len(results) > 30 and scores.stats[0] == pytest.approx(1)


def test_four_different_samples_meet_at_a_centre_and_their_boxes_are_where_their_pixels_are(
    tmp_path,
):
    batch, centres = sound(flat(tmp_path, 30), [ops.Mosaic(16)]), []
    for row, image in enumerate(batch["image"]):
        boxes, classes = batch["boxes"][row].astype(int), batch["classes"][row]
        assert classes[0] == row and len(set(classes)) == 4
        centres.append(centre := boxes[0, 2:])
        expected = np.full((32, 32, 3), 114)
        for quarter, ((left, top, right, bottom), n) in enumerate(zip(boxes, classes, strict=True)):
            size = np.array([(16, 16), (8, 16), (16, 10)][n % 3])
            corner = centre - size * [quarter % 2 == 0, quarter < 2]
            assert [left, top, right, bottom] == np.clip([*corner, *corner + size], 0, 32).tolist()
            expected[top:bottom, left:right] = n
        np.testing.assert_array_equal(image, expected)
    assert (np.min(centres), np.max(centres)) == (8, 24)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_small_source_fills_all_four_quarters(tmp_path, count):
    for classes in sound(flat(tmp_path, count), [ops.Mosaic(16)])["classes"]:
        assert len(classes) == 4 and set(classes) == set(range(count))


def test_each_tile_is_its_sample_as_the_ops_before_leave_it(tmp_path):
    source = parts.table_with(tmp_path, ["image", "raster", "mask", "plain"])
    before = [ops.Resize((12, 12)), ops.RandomFlip(1)]
    alone = sound(source, before)
    for steps in [*before, ops.Mosaic(12)], [ops.RandomApply([*before, ops.Mosaic(12)], 1)]:
        batch = sound(source, steps, geometry=True)
        assert batch["a plain"].tolist() == alone["a plain"].tolist()
        for row, matrix in enumerate(batch["transform"]):
            # The sample's own corner at the centre was its bottom left.
            centre = np.rint(matrix @ [0, batch["original_size"][row, 0], 1])[:2].astype(int)
            found = set()
            for name, k, fill in (
                ("image", 1, 114),
                ("a image", 2, 114),
                ("a raster", 1, 0),
                ("a mask", 1, 255),
            ):
                (x, y), side, canvas = k * centre, 12 * k, batch[name][row]
                is_covered = np.zeros(canvas.shape[:2], bool)
                is_covered[max(y - side, 0) : y + side, max(x - side, 0) : x + side] = True
                assert (canvas[~is_covered] == fill).all()
                tile = canvas[y : y + side, x : x + side]
                shown = alone[name][:, : tile.shape[0], : tile.shape[1]]
                found.add(tuple(n for n, each in enumerate(shown) if (each == tile).all()))
            assert len(found) == 1 and len(min(found)) == 1


@pytest.mark.parametrize(
    "later",
    [
        [ZOOM, ops.RandomHSV(), ops.RandomFlip(), ops.Normalize(0.5, 0.2)],
        [ops.RandomAffine(30, None, (0.8, 2), 5, "bilinear", size=40, perspective=0.001)],
        [ops.RandomCrop(20), ops.FilterBoxes(3)],
        [ops.Views({"a": [ops.RandomResizedCrop(9)], "b": [ops.RandomIoUCrop()]})],
    ],
    ids=["recipe", "perspective", "crop", "views"],
)
@pytest.mark.parametrize("source", [polygons, poses])
def test_making_only_what_survives_gives_what_the_whole_canvas_would(tmp_path, source, later):
    source, some = source(tmp_path, 12), ops.RandomApply([ops.Mosaic(32)], 0.7)
    lazy, whole = (sound(source, [some, op, *later]) for op in (ops.RandomFlip(0), BARRIER))
    assert list(lazy) == list(whole)
    for name in lazy:
        for ours, theirs in zip(lazy[name], whole[name], strict=True):
            assert difference(ours, theirs).max(initial=0) < 1e-3, name


@pytest.mark.parametrize("mosaics", [1, 2])
def test_masks_and_keypoints_stay_with_their_boxes(tmp_path, mosaics):
    steps = [
        *[ops.Mosaic(48)] * mosaics,
        ops.RandomCrop(70),
        ops.RandomFlip(),
        ops.FilterBoxes(0, 1),
    ]
    batch = sound(polygons(tmp_path / "a", 12), steps)
    assert len(batch["classes"].values) > 12
    for masks, boxes in zip(batch["masks"], batch["boxes"], strict=True):
        for mask, box in zip(masks, boxes, strict=True):
            y, x = np.nonzero(mask)
            np.testing.assert_allclose([x.min(), y.min(), x.max() + 1, y.max() + 1], box, atol=2.6)
    batch = sound(poses(tmp_path / "b", 12), steps)
    boxes, points = (
        batch["boxes"].values.reshape(-1, 1, 4),
        batch["keypoints"].values.reshape(-1, 2, 3),
    )
    shares = (points[..., :2] - boxes[..., :2]) / (boxes[..., 2:] - boxes[..., :2])
    is_flipped = points[:, :1, 2:] == 1
    expected = np.where(is_flipped, [[0.25, 5 / 6], [0.75, 0.5]], [[0.25, 0.5], [0.75, 5 / 6]])
    assert 0 < is_flipped.mean() < 1
    np.testing.assert_allclose(shares, expected, atol=1e-4)


def test_only_the_parts_that_a_crop_keeps_are_decoded(tmp_path):
    class Counting(CpuBackend):
        def with_kept(self, work, run):
            files = work.images.rows_of(*FILES)
            areas.extend(work.plans[0].regions[files, 2:].prod(axis=1))
            return work.images

    source, areas = source_of(tmp_path, [encode(picture(n, 64, 64)) for n in range(8)]), []
    sound(source, [ops.Mosaic(64), ops.CenterCrop(20)], backend=Counting())
    assert sum(areas) == 8 * 20 * 20 and len(areas) < 8 * 4


def test_kept_marks_change_no_byte_and_stay_within_their_room(tmp_path):
    source = source_of(tmp_path, [encode(picture(n, 200, 160), quality=95) for n in range(8)])
    steps, sizes = [ops.Mosaic(200), ops.RandomCrop(90)], []
    wait_for(mark_each)
    for room in 0, 1 << 20:
        backend = MarkingBackend(1, room)
        for epoch in range(2):
            ours, plain = (sound(source, steps, backend=b, epoch=epoch) for b in (backend, None))
            np.testing.assert_array_equal(ours["image"], plain["image"])
        sizes.append(backend.kept_marks.bytes)
    assert sizes[0] == 0 and 4000 < sizes[1] < 20_000


def test_nothing_that_is_held_out_is_a_partner(tmp_path):
    source = flat(tmp_path, 24)
    for part in source.split([0.5, 0.5], 1)[0], source.take(5), source.select([3, 9, 20, 7, 11]):
        own = set(sound(part)["classes"].values)
        for epoch in range(3):
            batch = sound(part, [ops.Mosaic(8)], epoch=epoch)
            assert set(batch["classes"].values) == own == set(batch["image"].ravel()) - {114}


def test_partners_keep_a_mixtures_weights_and_a_streams_parts(tmp_path, load):
    rare, usual = flat(tmp_path / "a", 30), flat(tmp_path / "b", 30, first=50)
    mixed = sound(fl.sources.Mix([rare, usual], [1, 9], size=100), [ops.Mosaic(8)])["classes"]
    assert 0.04 < (mixed.values < 50).mean() < 0.16
    stream = fl.sources.Stream({"a": rare.take(9), "b": usual}, {"a": 1, "b": 3})
    classes = next(iter(load(fl.Pipeline(stream, [ops.Mosaic(8)]), 40)))["classes"].values
    assert (classes < 9).sum() == 40 and (classes >= 50).sum() == 120
    with pytest.raises(fl.SpecError, match="a Stream has no epochs"):
        compiled_of(stream, RECIPE)


def test_in_a_table_that_is_read_by_blocks_partners_are_of_the_same_block(tmp_path):
    source = fl.sources.Table(write_files(tmp_path, parquet_files(2, 200, 50))).take(370)
    message = source._message
    message.layout = LAYOUT_BLOCKS
    reader, ids = reader_of(source), np.arange(370)
    drawn = _candidates(reader, ids, Draws(0, 0, ids), False)
    blocks = np.searchsorted(reader.info.placement.blocks, drawn, "right")
    assert len(set(blocks.ravel())) > 1 and drawn.max() < 370
    assert (blocks == np.searchsorted(reader.info.placement.blocks, ids, "right")[:, None]).all()


def test_a_bad_partner_is_replaced_and_costs_only_itself(tmp_path):
    files = [encode(picture(n, 32, 32), "PNG") for n in range(10)]
    files[2], files[5] = b"no image", files[5][:200] + bytes(50) + files[5][250:]
    labels = [f"{n} .5 .5 1 1" for n in range(9)] + ["9 7 7 7 7"]
    source = yolo_source(tmp_path, labels, "train: images/train\nnc: 10", files)
    batch, failures = make(source, [ops.Mosaic(32)])
    assert set(failures) == {2, 5, 9}
    assert all(len(set(each) - {2, 5, 9}) == 4 for each in batch["classes"])
    for row, number in enumerate([0, 1, 3]):
        alone = sound(source, [ops.Mosaic(32)], bounds=[number, number + 1])
        np.testing.assert_array_equal(alone["image"][0], batch["image"][row])
    assert make(source.select([5, 2, 0]), [ops.Mosaic(32)])[0]["classes"].values.tolist() == [0] * 4


def test_partners_come_from_users_code_and_go_through_a_map_too(tmp_path):
    samples = [{"image": np.full((8, 8, 3), n, np.uint8), "label": n} for n in range(5)]
    steps = [
        ops.Map("users_code:invert", fields=["image"], kinds={"noise": "plain"}),
        ops.Mosaic(8),
    ]
    batch = sound(dataset(tmp_path, samples), steps)
    assert batch["label"].tolist() == list(range(5))
    for image in batch["image"]:
        assert len(levels := set(image.ravel()) - {114}) == 4 and min(levels) > 250


@pytest.mark.slow
def test_the_example_trains_and_validates(tmp_path):
    polygons(tmp_path, 8, yaml="train: images/train\nval: images/train\nnc: 3")
    command = [sys.executable, ROOT / "examples/yolo_detector.py", tmp_path / "data.yaml"]
    done = subprocess.run([*command, "--size=32", "--epochs=2"], capture_output=True, text=True)
    assert done.returncode == 0 and len(re.findall(r"loss \d", done.stdout)) == 2, done.stderr


def test_the_recipe_closes_its_mosaic_for_the_last_epochs(tmp_path):
    source = flat(tmp_path, 6)
    for epoch, most in (0, 4), (289, 4), (290, 1), (5000, 1):
        batch = sound(source, RECIPE, epoch=epoch)
        assert batch["image"].shape == (6, 640, 640, 3)
        assert max(map(len, batch["classes"])) == most
    closed = sound(source, RECIPE[:2], epoch=290)["image"]
    np.testing.assert_array_equal(list(closed), sound(source, [ops.Letterbox(640)])["image"])


@pytest.mark.parametrize(
    ("epochs", "on"),
    [
        (range(2), [0, 1]),
        (range(3, 0, -2), [1, 3]),
        ([3, 0], [0, 3]),
        ([], []),
        ({"start": 2}, [2, 3]),
    ],
)
def test_ops_apply_in_their_epochs_alone(tmp_path, load, epochs, on):
    pipeline = fl.Pipeline(
        flat(tmp_path, 1, 1), [ops.RandomApply([ops.RandomSolarize(0, 1)], 1, epochs)]
    )
    pipeline.save(tmp_path / "p.yaml")
    assert fl.Pipeline.load(tmp_path / "p.yaml") == pipeline
    loader = load(pipeline, 1)
    assert [n for n in range(4) for batch in loader if batch["image"][0].max() == 254] == on


def test_filter_boxes_goes_by_size_shape_and_what_is_left_of_the_area(tmp_path):
    boxes = [(0, 0, 10, 10), (15, 0, 20, 10), (0, 12, 20, 1), (18, 0, 20, 30), (1, 1, 0.4, 9)]
    source, steps = coco_file(tmp_path, [boxes]), [ops.Crop(0, 0, 20, 30), ops.Resize((60, 40))]
    for op, kept in (
        (ops.FilterBoxes(), [0, 1, 2, 3]),
        (ops.FilterBoxes(4), [0, 1, 3]),
        (ops.FilterBoxes(0, 0.25), [0, 1, 2, 4]),
        (ops.FilterBoxes(0, 1), [0, 2, 4]),
        (ops.FilterBoxes(0, max_aspect_ratio=16), [0, 1, 3]),
        (ops.RandomApply([ops.FilterBoxes(99)], 0), [0, 1, 2, 3, 4]),
    ):
        every, some = sound(source, steps), sound(source, [*steps, op])
        for name in "boxes", "classes", "iscrowd":
            np.testing.assert_array_equal(some[name][0], every[name][0][kept])


def test_what_a_mosaic_cuts_off_counts_against_visibility(tmp_path):
    batch = sound(flat(tmp_path, 30), [ops.Mosaic(16), ops.FilterBoxes(0, 1)])
    sides = np.diff(batch["boxes"].values.reshape(-1, 2, 2), axis=1)[:, 0].tolist()
    assert {*map(tuple, sides)} == {(16, 16), (8, 16), (16, 10)} and len(sides) < 120


def test_a_mosaic_does_not_pad_a_binary_mask_with_foreground(tmp_path):
    mask = encode((picture(0)[..., 0] > 127) * np.uint8(255), "PNG")
    write_files(tmp_path, {"i/0.jpg": encode(picture(0)), "m/0.png": mask})
    source = fl.sources.ImageMasks(tmp_path / "i", tmp_path / "m")
    with pytest.raises(fl.DataError, match="padding would be foreground"):
        sound(source, [ops.Resize((8, 8)), ops.Mosaic(8)])


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (lambda: [ops.Normalize(0, 1), ops.Mosaic(8)], "Normalize must come after Mosaic"),
        (lambda: [ops.Views({"a": [ops.Mosaic(8)]})], "must come before Views"),
        (lambda: [ops.RandomApply([ops.Mosaic(8)] * 2)], "one Mosaic after another"),
        (lambda: [ops.Mosaic(8)] * 4, "at most 3"),
        (lambda: [ops.Mosaic(8, fill=300)], "fill"),
        (lambda: [ops.FilterBoxes()], "needs a source with boxes"),
        (lambda: [ops.RandomApply([], 1, epochs=290)], r"such as range\(290\)"),
        (lambda: [ops.RandomApply([], 1, epochs=[-1])], "an epoch"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, steps, words):
    with pytest.raises(fl.SpecError, match=words):
        compiled_of(source_of(tmp_path, [encode(picture(0))]), steps())
