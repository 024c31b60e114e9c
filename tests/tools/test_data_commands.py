"""`feedline bench`, `preview` and `check`."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

import feedline as fl
from feedline_server.cli.main import command as feedline
from support import (
    AUGMENT,
    coco_file,
    command,
    encode,
    image_folder,
    npy,
    patched,
    picture,
    record,
    shared,
    text_file,
    write_files,
)

ops = fl.ops
# The sheet's margin.
GAP = 6


def sheet_of(pipeline, folder, *flags):
    pipeline.save(folder / "pipeline.json")
    done = command("preview", folder / "pipeline.json", "--output", folder / "p.png", *flags)
    assert done.returncode == 0, done.stderr
    return np.asarray(Image.open(folder / "p.png"))[GAP:, GAP:]


@pytest.mark.slow
def test_check_lists_each_bad_sample_with_its_cause(tmp_path):
    good = encode(picture(0, 200, 200))
    garbled = good[:1500] + good[3000:]
    bad = {"c0/a\x1b[2J.jpg": b"", "c1/cut.jpg": good[:900], "c2/x.jpg": garbled, "c2/y.png": b"no"}
    (image_folder(tmp_path, 70) / "backup.tar").touch()
    assert command("check", tmp_path).stdout == "all 70 ImageFolder samples are good\n"
    done = command("check", write_files(tmp_path, bad))
    *lines, total = done.stdout.splitlines()
    assert (done.returncode, total) == (1, "4 of 74 ImageFolder samples are bad")
    causes = [r"a\x1b[2J.jpg (sample 24): it is empty", "truncated", "is damaged", "not an image"]
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))
    assert command("check", tmp_path / "c0").returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "numbers"),
    [
        ("a.svm", b"1 1:2\nx 1:2\n\n1 3:1 2:1\n1 2:\xe9\n0 4:1\n", [2, 4, 5]),
        ("a.lst", b"0\t1\ta.jpg\r\n1\tb.jpg\r\n2\t1\t2\tc.jpg\r\n3\t\x1b[2J\td.jpg", [2, 3, 4]),
        ("a.txt", b"good\ncaf\xe9\ngood\nna\xefve\n", [2, 4]),
        ("a.txt", "one\ntwo\n".encode("utf-16"), [1]),
        ("a.txt", b"a\0b\nok\n\xff\n", [1, 3]),
        ("a.lst", b"0\t1\t2\ta.jpg\n1\t1\tb.jpg\n2\t1\tc.jpg\n", [1]),
        ("a.idx", b"0\t44\n1\t0\n2\n3\t80\n4\t9999\n5\t4\n", [1, 3, 5, 6]),
        pytest.param("a.svm", b"no\n" * 20_000, list(range(1, 10_001)), id="another format"),
    ],
)
def test_check_lists_each_malformed_line(tmp_path, name, content, numbers):
    write_files(tmp_path, {name: content, "a.rec": record(b"12345678") * 3})
    if (path := tmp_path / name).suffix == ".idx":
        source, path = fl.sources.RecordIO(tmp_path / "a.rec", path), tmp_path / "a.json"
        fl.Pipeline(source).save(path)
    done = command("check", path)
    *lines, total = done.stdout.splitlines()
    places = [f"{tmp_path / name}, line {number}" for number in numbers]
    assert (done.returncode, [line.partition(":")[0] for line in lines]) == (1, places)
    assert f"{len(numbers):,}" in total and "\x1b" not in done.stdout
    listed = json.loads(command("check", path, "--json").stdout)["bad"]
    assert [each["sample"] for each in listed] == places


@pytest.mark.slow
def test_check_runs_a_pipelines_ops_and_code(folder, tmp_path):
    fl.Pipeline(fl.sources.ImageFolder(folder(9)), [ops.RandomCrop(25)]).save(tmp_path / "a.json")
    numbers = fl.sources.Dataset("users_code:Numbers", size=40, fails=33, how="exit")
    fl.Pipeline(numbers).save(tmp_path / "b.yaml")
    for name, ids in (("a.json", [0, 7]), ("b.yaml", [33])):
        done = command("check", tmp_path / name, "--json")
        assert [each["id"] for each in json.loads(done.stdout)["bad"]] == ids
        assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_check_outlives_a_sample_that_kills_it(tmp_path):
    write_files(image_folder(tmp_path / "set", 40), {"c1/x.jpg": b"POISON"})
    hook = """
import os, PIL.Image
original = PIL.Image.open
PIL.Image.open = lambda f, **o: os.abort() if f.getvalue() == b"POISON" else original(f, **o)
"""
    line, _ = command("check", tmp_path / "set", **patched(tmp_path, hook)).stdout.splitlines()
    assert "c1/x.jpg (sample 27): it crashes" in line


def test_preview_shows_the_loaders_own_pixels(folder, load, tmp_path):
    pipeline = fl.Pipeline(fl.sources.ImageFolder(folder(9)), [*AUGMENT, ops.Normalize(0.4, 0.2)])
    sheet = sheet_of(pipeline, tmp_path, "--tile=16", "--seed=3")
    images = next(iter(load(9, 3, seed=3)))["image"]
    for number, image in enumerate(images):
        assert (sheet[:16, number * (16 + GAP) :][:, :16] == image).all()


@pytest.mark.slow
def test_preview_draws_boxes_and_masks_where_the_ops_put_them(tmp_path):
    black = encode(np.zeros((60, 100, 3), np.uint8))
    flipped = [ops.RandomFlip(1)]
    boxes = fl.Pipeline(coco_file(tmp_path, [[(10, 20, 30, 30)]], black), flipped)
    rows, columns = sheet_of(boxes, tmp_path, "--tile=100")[:60, :100].any(axis=2).nonzero()
    assert (columns.min(), columns.max(), rows.min(), rows.max()) == (60, 90, 20, 50)
    mask = np.zeros((60, 100), np.uint8)
    mask[:, :25] = 3
    write_files(tmp_path, {"images/a.jpg": black, "masks/a.png": encode(mask, "PNG")})
    masks = fl.Pipeline(fl.sources.ImageMasks(tmp_path / "images", tmp_path / "masks"), flipped)
    tinted = sheet_of(masks, tmp_path, "--tile=100")[:60, :100].any(axis=2)
    assert (tinted == (mask[:, ::-1] > 0)).all()


@pytest.mark.slow
def test_preview_shows_every_declared_kind(tmp_path):
    stack = np.zeros((1, 60, 100), np.uint8)
    stack[0, 40:, :20] = 1
    columns = {
        "image": [encode(np.zeros((60, 100, 3), np.uint8))],
        "depth": [npy(np.tile(np.arange(200, dtype=np.uint16), (120, 1)))],
        "stack": [npy(stack)],
        "nose": pa.array([[(70, 10, 2), (50, 10, 0)]], pa.list_(pa.list_(pa.float32(), 3))),
        "animal": ["owl"],
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    kinds = {"depth": "raster", "stack": "instance-masks", "nose": "keypoints", "animal": "class"}
    source = fl.sources.Parquet(tmp_path / "a.parquet").declare(kinds)
    sheet = sheet_of(fl.Pipeline(source, [ops.RandomFlip(1)]), tmp_path, "--tile=100")
    drawn, depth = sheet[:60, :100].any(axis=2), sheet[25, 100 + GAP :][:100, 0]
    assert (drawn[20:] == stack[0, 20:, ::-1]).all()
    assert np.argwhere(drawn[:20]).mean(axis=0).tolist() == [10, 30]
    np.testing.assert_allclose(depth, np.linspace(255, 0, 100), atol=2)


@pytest.mark.slow
def test_bench_gives_each_stage_and_the_workers_needed(folder, tmp_path):
    flags = ("--seconds=0.2", "--trainer-rate=1e6", "--json")
    result = json.loads(command("bench", folder(26), *flags).stdout)
    rates, (need,) = result["samples_per_second"], result["needs"]
    assert list(rates) == ["read", "decode", "augment", "delivered"]
    assert result["bytes_per_sample"] == pytest.approx(224 * 224 * 3, abs=64)
    assert need["workers"] == math.ceil(1.2e6 / rates["delivered"])
    text_file(tmp_path / "a.txt", [3] * 50)
    assert "decode" not in command("bench", tmp_path / "a.txt", *flags).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "kind"),
    [
        ("coco", (), "Coco"),
        ("recordio/magic.rec", (), "RecordIO"),
        ("libsvm/heart_scale", ("--format=libsvm",), "LibSVM"),
    ],
)
def test_a_real_data_set_is_known_by_its_path(name, flags, kind):
    assert command("check", shared(name), *flags).stdout.endswith(f"{kind} samples are good\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench {}/none", "no file or folder"),
        ("check {}/a.dat", "does not tell its format"),
        ("preview {}/a.txt", "no image to show"),
        ("preview {}/a.yaml", "a.yaml"),
        ("preview {}/set --output {}/none/a.png", "cannot write"),
        ("preview {}/set --count 0", "--help"),
        ("top --address unix:{}/none", "no coordinator answers"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, arguments, message):
    write_files(tmp_path, {"a.dat": b"", "a.txt": b"a b", "a.yaml": b"source: ["})
    image_folder(tmp_path / "set", 2)
    done = command(*arguments.replace("{}", str(tmp_path)).split())
    (line,) = done.stderr.splitlines()
    assert done.returncode and message in line


@pytest.mark.slow
def test_flags_have_help_and_variables(folder, tmp_path):
    for each in [*feedline.commands.values(), *feedline.commands["admin"].commands.values()]:
        options = [option for option in each.params if option.param_type_name == "option"]
        assert each.help and all(o.help and (o.envvar or o.allow_from_autoenv) for o in options)
    variables = {"FEEDLINE_PREVIEW_COUNT": "2", "FEEDLINE_PREVIEW_OUTPUT": f"{tmp_path}/a.png"}
    assert command("preview", folder(9), **variables).stdout == f"2 samples in {tmp_path}/a.png\n"
