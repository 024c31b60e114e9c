"""Lists of any kind: from each source, through the ops, and to the trainer."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import feedline as fl
from direct import compiled_of, dataset, make, sound, upright
from feedline_server.tools.sheet import contact_sheet
from recordings import noise, recording
from support import encode, picture, tar_file, tokenizer_file, write_files

ops, sources = fl.ops, fl.sources
COUNTS = [2, 0, 3, 1, 11]
FILES = [
    [encode(picture(10 * row + n, 40 + n, 30 + row), ("JPEG", "PNG")[n % 2]) for n in range(count)]
    for row, count in enumerate(COUNTS)
]
PIXELS = [[np.asarray(upright(each)) for each in own] for own in FILES]
WORDS = [[f"w{row} é{'x' * n}" for n in range(count)] for row, count in enumerate(COUNTS)]


def parquet(root, **columns):
    pyarrow.parquet.write_table(pa.table(columns), root / "a.parquet", row_group_size=2)
    return sources.Table(root / "a.parquet")


def json_lines(root, **columns):
    rows = [dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True)]
    (root / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return sources.Table(root / "a.jsonl")


def paths(root):
    names = [[f"i/{row}-{n}.png" for n in range(count)] for row, count in enumerate(COUNTS)]
    write_files(root, dict(zip(flat(names), flat(FILES), strict=True)))
    return names


def tar(root, **options):
    members = {}
    for row, own in enumerate(FILES):
        members |= {f"{row}.{n}.{('jpg', 'png')[n % 2]}": data for n, data in enumerate(own)}
        members[f"{row}.words.json"] = json.dumps(WORDS[row]).encode()
    return sources.WebDataset(tar_file(root / "a.tar", members), **options)


def hugging_face(root):
    import datasets

    features = datasets.Features({"images": [datasets.Image()]})
    rows = [[{"bytes": each, "path": None} for each in own] for own in FILES]
    datasets.Dataset.from_dict({"images": rows}, features).to_parquet(root / "a.parquet")
    return sources.Parquet(root / "a.parquet")


def flat(lists):
    return [item for each in lists for item in each]


def lists_of(column):
    return [[np.asarray(item).tolist() for item in column[row]] for row in range(len(column))]


def texts_of(column):
    return [[bytes(item).decode() for item in column[row]] for row in range(len(column))]


IMAGES = {
    "bytes in Parquet": lambda root: parquet(root, images=FILES),
    "Hugging Face's images": hugging_face,
    "paths in JSON Lines": lambda root: json_lines(root, images=paths(root)),
    "a tar": tar,
    "a tar with names": lambda root: tar(root, fields=["images"]),
    "a tar with fields": lambda root: tar(root, fields={"images": "*.??g"}),
    "files from code": lambda root: dataset(root, [{"images": own} for own in FILES]),
    "PIL from code": lambda root: dataset(root, [{"images": [*map(upright, e)]} for e in FILES]),
}


@pytest.mark.parametrize("name", IMAGES)
def test_a_list_of_images_is_pillows_pixels(name, tmp_path):
    images = sound(IMAGES[name](tmp_path).declare({"images": "list[image]"}))["images"]
    assert images.counts.tolist() == COUNTS
    for ours, theirs in zip(images.items, flat(PIXELS), strict=True):
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("source_in", "name"),
    [
        (lambda root: parquet(root, words=WORDS), "words"),
        (lambda root: json_lines(root, words=WORDS), "words"),
        (lambda root: parquet(root, words=[*map(json.dumps, WORDS)]), "words"),
        (lambda root: tar(root, fields={"words": "words.json"}), "words"),
        (lambda root: dataset(root, [{"words": own} for own in WORDS]), "words"),
    ],
)
def test_a_list_of_text(source_in, name, tmp_path):
    assert texts_of(sound(source_in(tmp_path).declare({name: "list[text]"}))[name]) == WORDS


def test_lists_of_tokens_classes_json_and_sound(tmp_path):
    tokens = [[[1, 2, 3][: n + 1] for n in range(count)] for count in COUNTS]
    tags = [["owl", "cat", "ant"][:count] for count in COUNTS]
    turns = [[{"n": n} if n % 2 else [n, "é"] for n in range(count)] for count in COUNTS]
    source = json_lines(tmp_path, tokens=tokens, tags=tags, turns=turns)
    got = sound(
        source.declare({"tokens": "list[tokens]", "tags": "list[class]", "turns": "list[json]"})
    )
    assert lists_of(got["tokens"]) == tokens
    assert lists_of(got["tags"]) == [[2, 1, 0][:count] for count in COUNTS]
    assert [[*map(json.loads, own)] for own in texts_of(got["turns"])] == turns

    files = [[recording(noise(n, 800 * (n + 1)), 8000, "WAV") for n in range(c)] for c in (2, 0, 1)]
    got = sound(parquet(tmp_path, a=files).declare({"a": "list[audio]"}), [ops.Resample(4000)])
    assert got["a"].items.shapes.ravel().tolist() == [400, 800, 400]
    assert lists_of(got["a_sample_rate"]) == [[4000, 4000], [], [4000]]


@pytest.mark.parametrize(
    "source_in",
    [json_lines, parquet, lambda root, c: dataset(root, [{"c": each} for each in c])],
)
def test_a_list_of_classes_is_numbered_by_its_whole_source(source_in, tmp_path):
    tags = [["a", "b"], ["c"], [], ["e", "d"]]
    source = source_in(tmp_path, c=tags).declare({"c": "list[class]"})
    assert lists_of(sound(source.select([3, 1]))["c"]) == [[4, 3], [2]]
    named = source.declare(classes={"c": list("edcba")}).select([3])
    assert lists_of(sound(named)["c"]) == [[0, 1]]
    assert list(compiled_of(named).program.classes) == list("edcba")
    (other := tmp_path / "other").mkdir()
    more = json_lines(other, c=[["d", "z"]]).declare({"c": "list[class]"})
    assert lists_of(sound(sources.Concat([more, source.take(1)]))["c"]) == [[3, 5], [0, 1]]


@pytest.mark.parametrize("kind", ["image", "text", "tokens", "json", "audio"])
@pytest.mark.parametrize("stored", [pa.null(), pa.string()])
def test_lists_that_are_all_empty(kind, stored, tmp_path):
    empty = parquet(tmp_path, a=pa.array([[], None], pa.list_(stored)))
    got = sound(empty := empty.declare({"a": f"list[{kind}]"}))["a"]
    assert got.counts.tolist() == [0, 0] and isinstance(got.items, fl.Ragged)
    (other := tmp_path / "other").mkdir()
    sound_file = recording(noise(0, 800), 8000, "WAV")
    item = {"image": FILES[0][0], "text": "é", "tokens": [1], "json": "1", "audio": sound_file}
    full = parquet(other, a=[[item[kind]]]).declare({"a": f"list[{kind}]"})
    assert lists_of(sound(sources.Concat([empty, full]))["a"]) == [
        [],
        [],
        *lists_of(sound(full)["a"]),
    ]


def test_a_map_leaves_a_list_as_dense_or_as_ragged_as_it_was(tmp_path):
    source = parquet(tmp_path, images=[FILES[0][:1]] * 3).declare({"images": "list[image]"})
    same = ops.Map("users_code:same")
    assert sound(source, [ops.CenterCrop(8), same])["images"].items.shape == (3, 8, 8, 3)
    assert isinstance(sound(source, [same])["images"].items, fl.Ragged)


def test_each_item_has_draws_of_its_own_and_its_mask_follows_it(tmp_path):
    image = encode(np.repeat(labels := np.arange(48, dtype="u1").reshape(6, 8, 1), 3, 2), "PNG")
    mask = encode(labels[..., 0], "PNG")
    source = parquet(tmp_path, image=[image] * 4, frames=[[image] * 6] * 4, m=[[mask] * 6] * 4)
    source = source.declare({"frames": "list[image]", "m": "list[mask]"})
    steps = [ops.RandomCrop(3), ops.RandomFlip()]
    got = sound(source, steps)
    assert np.array_equal(got["frames"].items[..., 0], got["m"].items)
    assert len({each.tobytes() for each in got["m"].items}) > 12
    assert np.array_equal(got["image"], sound(parquet(tmp_path, image=[image] * 4), steps)["image"])


def test_an_op_acts_on_the_lists_that_it_names(tmp_path):
    source = parquet(tmp_path, a=FILES, b=FILES, words=WORDS)
    source = source.declare({"a": "list[image]", "b": "list[image]", "words": "list[text]"})
    steps = [
        ops.Resize((4, 5)),
        ops.Normalize(0.5, 0.5, fields=["a"]),
        ops.Tokenize(tokenizer_file(tmp_path), "words"),
        ops.Truncate(1),
    ]
    got = sound(source, steps)
    assert (got["a"].items.shape, got["b"].items.shape) == ((17, 3, 4, 5), (17, 4, 5, 3))
    assert np.allclose(got["a"].items, got["b"].items.transpose(0, 3, 1, 2) / 127.5 - 1, atol=1e-6)
    assert got["tokens"].counts.tolist() == COUNTS
    assert got["tokens"].items.shapes.ravel().tolist() == [1] * 17


def test_a_bad_item_costs_its_sample_alone(tmp_path):
    files = [FILES[0], [FILES[0][0], b"no image"], FILES[2]]
    source = parquet(tmp_path, images=files, n=[0, 1, 2]).declare({"images": "list[image]"})
    got, failures = make(source)
    assert list(failures) == [1] and "in item 1" in failures[1]
    assert got["n"].tolist() == [0, 2]
    assert lists_of(got["images"]) == [[each.tolist() for each in PIXELS[row]] for row in (0, 2)]


@pytest.mark.parametrize("bad", ["a", None, 2.5, [[1], 2], {}])
def test_a_bad_item_of_a_json_array_is_named_by_its_number(tmp_path, bad):
    arrays = [[1, 2, bad, 4] if n == 41 else [1, 2] for n in range(100)]
    members = {f"{n}.w.json": json.dumps(each).encode() for n, each in enumerate(arrays)}
    source = sources.WebDataset(tar_file(tmp_path / "a.tar", members))
    _, failures = make(source.declare({"w.json": "list[plain]"}))
    assert list(failures) == [41] and failures[41].startswith("in item 2, its w.json cannot be")


@pytest.mark.parametrize("steps", [[], [ops.RandomResizedCrop(8)]])
def test_a_batch_that_is_made_in_slices_is_the_same(steps, tmp_path, monkeypatch):
    source = parquet(tmp_path, images=FILES, words=WORDS)
    source = source.declare({"images": "list[image]", "words": "list[text]"})
    whole = sound(source, steps)
    monkeypatch.setattr("feedline_server.engine.batch.SLICE_BYTES", 1)
    sliced = sound(source, steps)
    assert all(lists_of(sliced[name]) == lists_of(whole[name]) for name in ("images", "words"))


def test_a_skipped_sample_leaves_a_row_with_no_items(tmp_path, load):
    source = parquet(tmp_path, images=[FILES[0], [b"no image"], FILES[3]])
    pipeline = fl.Pipeline(source.declare({"images": "list[image]"}), [ops.CenterCrop(30)])
    (batch,) = load(pipeline, 3, shuffle=False, on_error="skip", last_batch="pad")
    assert (batch["images_counts"].tolist(), batch.valid.tolist()) == (
        [2, 0, 1],
        [True, False, True],
    )
    assert np.array_equal(
        batch["images"][2], sound(pipeline.source, pipeline.ops, bounds=[2, 3])["images"][0][0]
    )


def test_a_collate_fn_gets_a_list_for_each_sample(tmp_path, load):
    kind = pytest.importorskip("feedline.torch").DataLoader
    source = json_lines(tmp_path, words=WORDS, notes=[{"n": n} for n in COUNTS])
    pipeline = fl.Pipeline(source.declare({"words": "list[text]", "notes": "json"}))
    (samples,) = load(pipeline, 5, kind=kind, shuffle=False, collate_fn=list)
    assert [each["words"] for each in samples] == WORDS
    assert [each["notes"] for each in samples] == [{"n": n} for n in COUNTS]


def test_a_sample_with_fewer_masks_than_images_is_bad(tmp_path):
    image, mask = FILES[0][1], encode(np.zeros((30, 41), np.uint8), "PNG")
    source = parquet(tmp_path, i=[[image] * 2] * 3, m=[[mask] * n for n in (2, 1, 2)])
    got, failures = make(source.declare({"i": "list[image]", "m": "list[mask]"}))
    assert failures == {1: "it has 1 m for its 2 i"}
    assert got["i"].counts.tolist() == got["m"].counts.tolist() == [2, 2]


def test_a_map_takes_all_or_none_of_the_lists_that_go_together(tmp_path):
    image, mask = FILES[0][1], encode(np.zeros((30, 41), np.uint8), "PNG")
    source = parquet(tmp_path, i=[[image]], m=[[mask]], n=[1])
    source = source.declare({"i": "list[image]", "m": "list[mask]"})
    with pytest.raises(fl.SpecError, match="needs 'm' too"):
        compiled_of(source, [ops.Map("users_code:same", fields=["i"])])
    for names in ["n"], ["i", "m"]:
        assert sound(source, [ops.Map("users_code:same", fields=names)])["m"].counts.tolist() == [1]


def test_users_code_gets_and_gives_python_lists(tmp_path):
    source = parquet(tmp_path, images=FILES, words=WORDS)
    source = source.declare({"images": "list[image]", "words": "list[text]"})
    steps = [
        ops.Map("users_code:types_seen", kinds={"seen": "json"}),
        ops.Map("users_code:reverse_lists"),
        ops.RandomFlip(1),
    ]
    got = sound(source, steps)
    assert json.loads(bytes(got["seen"][0])) == {"images": ["ndarray"] * 2, "words": ["str"] * 2}
    assert texts_of(got["words"]) == [own[::-1] for own in WORDS]
    assert lists_of(got["images"]) == [[e[:, ::-1].tolist() for e in own[::-1]] for own in PIXELS]


def test_the_trainer_gets_the_items_and_their_counts(tmp_path, load):
    kinds = {"images": "list[image]", "words": "list[text]"}
    one = parquet(tmp_path, images=FILES, words=WORDS).declare(kinds)
    other = json_lines(tmp_path, images=paths(tmp_path), words=WORDS).declare(kinds)
    pipeline = fl.Pipeline(sources.Concat([one, other]), [ops.CenterCrop(30)])
    batches = list(load(pipeline, 3, seed=1))
    assert list(batches[0]) == ["images", "images_counts", "words", "words_counts"]
    for batch in batches:
        rows = batch.ids % len(COUNTS)
        assert batch["images_counts"].tolist() == [COUNTS[row] for row in rows]
        assert batch["images"].shape == (batch["images_counts"].sum(), 30, 30, 3)
        assert batch.text("words") == flat(WORDS[row] for row in rows)


def test_a_preview_shows_each_item(tmp_path):
    source = parquet(tmp_path, images=FILES[:3]).declare({"images": "list[image]"})
    sheet = contact_sheet(compiled_of(source).program, sound(source), 40)
    assert sheet.width > 2 * 40 and sheet.height > 40


@pytest.mark.parametrize(
    ("kinds", "steps", "problem"),
    [
        ({"m": "list[mask]"}, [], "only one of them is a list"),
        ({"n": "list[plain]"}, [], "is not a list of plain"),
        ({"words": "list[text]"}, [], "adds the field 'words_counts'"),
        ({"m": "list[image]"}, [ops.Views({"a": []})], "Views cannot act on the list"),
        ({"m": "list[image]"}, [ops.LogMel()], "nothing to act on"),
    ],
)
def test_what_would_be_wrong_is_refused(kinds, steps, problem, tmp_path):
    png = encode(np.zeros((30, 40), np.uint8), "PNG")
    columns = {"image": [png], "m": [[png]], "n": [1], "words": [["a"]], "words_counts": [1]}
    with pytest.raises(fl.SpecError, match=problem):
        compiled_of(parquet(tmp_path, **columns).declare(kinds), steps)
