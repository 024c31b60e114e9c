"""select, take, split, filter, repeat, balance, Concat and Mix."""

import collections
import itertools

import numpy as np
import pytest

import feedline as fl
from direct import compiled_of, dataset, make, reader_of, sound, warnings_of
from feedline_server.sources.base import ReadOptions, formats_in
from feedline_server.tools.indexing import build_seeks
from support import (
    AUGMENT,
    coco_file,
    command,
    encode,
    picture,
    summary,
    text_file,
    totals,
    wait_until,
    write_files,
)

sources = fl.sources


@pytest.fixture
def table(tmp_path):
    """Gives a source whose field `n` counts from `first`, with these labels."""

    def of(labels, first=0):
        rows = [f"{first + n},{label}" for n, label in enumerate(labels)]
        (path := tmp_path / f"{first}-{len(rows)}.csv").write_text("\n".join(["n,label", *rows]))
        return sources.Table(path)

    return of


def numbers(source, epoch=0, name="n"):
    return sound(source, epoch=epoch)[name].tolist()


def classed(root, names):
    return sources.ImageFolder(write_files(root, {f"{n}/0.jpg": encode(picture(0)) for n in names}))


def test_they_nest_and_count_their_ids_from_0(table):
    one, other = table([0] * 10), table([1] * 3, 100)
    assert numbers(one.select(np.array([7, 2, 2, 9], np.uint8)).take(3).repeat(2)) == [7, 2, 2] * 2
    joined = sources.Concat([one.take(2), other.repeat(2), one.select(range(9, 7, -1))])
    assert numbers(joined) == [0, 1, 100, 101, 102, 100, 101, 102, 9, 8]
    assert numbers(joined.select([9, 3]), name=".ids") == [0, 1]
    assert reader_of(joined).name(10).endswith("100-3.csv, line 2")
    assert (numbers(other.take(4)), warnings_of(other.take(4))) == ([100, 101, 102], "")


def test_each_repeat_has_draws_of_its_own(folder):
    images = sound(sources.ImageFolder(folder(1)).repeat(6), AUGMENT)["image"]
    assert len({each.tobytes() for each in images}) == 6


def test_a_split_keeps_the_shares_whatever_is_declared_later(table):
    source = table(["owl"] * 50 + ["cat"] * 10 + ["emu"] * 20)
    train, held_out = source.split([0.9, 0.1], by="label")
    assert sorted(numbers(train) + numbers(held_out)) == list(range(80))
    named = held_out.declare(classes={"label": ["emu", "owl", "cat"]})
    assert numbers(named, name="label") == [1] * 5 + [2] + [0] * 2
    assert numbers(named) == numbers(held_out) != numbers(source.split([0.9, 0.1], 1, "label")[1])
    assert numbers(source.declare({"label": "class"}).split([0.9, 0.1], by="label")[1]) == numbers(
        named
    )
    owls = source.take(5).declare({"label": "class"})
    assert compiled_of(owls).program.classes == ("cat", "emu", "owl")


def test_balance_gives_each_class_as_many_and_uses_each_up(table):
    source = table([0] * 50 + [1] * 8 + [2] * 2 + [""]).balance()
    assert len(reader_of(source).info.left_out) == 1
    assert set(np.bincount(numbers(source, name="label"))) == {20, 21}
    seen = collections.Counter(n for epoch in range(3) for n in numbers(source, epoch))
    assert {seen[n] for n in range(50)} == {1, 2}


def test_a_mixture_names_its_sources_and_uses_up_one_inside_it(table):
    inner = sources.Mix([table([0] * 6), table([0] * 6, 100)], [1, 1], 4)
    mixture = sources.Mix([inner, table([0] * 3, 200)], [4, 1], 10)
    assert numbers(mixture, name="source") == [int(n >= 200) for n in numbers(mixture)]
    seen = collections.Counter(n for epoch in range(3) for n in numbers(mixture, epoch))
    assert (len(seen), set(seen.values())) == (15, {2})
    beside = sources.Concat([inner, table([0], 300)])
    assert numbers(beside, name="source") == [0, 1, 0, 1, -1]


def test_a_stored_field_named_source_is_kept_beside_a_mixtures(tmp_path):
    (tmp_path / "a.csv").write_text("source\n7\n")
    mixture = sources.Mix([sources.Table(tmp_path / "a.csv")] * 2, [1, 1])
    assert (numbers(mixture, name="stored_source"), numbers(mixture, name="source")) == (
        [7, 7],
        [0, 1],
    )
    assert not warnings_of(mixture)


@pytest.mark.slow
def test_a_filter_sees_only_its_fields_as_a_batch_has_them(tmp_path, folder, table):
    wide = sources.ImageFolder(folder(9)).filter("users_code:is_wide", ["image"])
    assert [each.shape[1] for each in sound(wide)["image"]] == [37, 38, 39, 40]
    coco = coco_file(tmp_path, [[], [(1, 1, 4, 4)], []])
    assert numbers(coco.filter("users_code:has_boxes", "boxes"), name="image_id") == [101]
    source = table(["owl", "cat", "", "emu"]).declare({"label": "class"})
    assert numbers(kept := source.filter("users_code:is_of_class_1", ["label"])) == [3]
    assert [name[-6:] for name, _ in reader_of(kept).info.left_out] == ["line 4"]
    named = table(["owl", "cat"])
    assert reader_of(named.filter("users_code:is_named_owl", ["label"])).info.size == 1
    with pytest.raises(fl.DataError, match=r'(?s)line 2 \(sample 0\).*as "text".*Fix that code'):
        reader_of(named.declare({"label": "plain"}).filter("users_code:is_named_owl", ["label"]))
    with pytest.raises(fl.SpecError, match="keeps none of the 2"):
        reader_of(table([0, 2]).filter("users_code:is_of_class_1", ["label"]))


def test_classes_are_matched_by_name(tmp_path, table):
    one, other = classed(tmp_path / "a", ["cat", "owl"]), classed(tmp_path / "b", ["emu", "owl"])
    named = table(["owl", "ant"]).declare({"label": "class"})
    numbered = table([1, 0], 5).declare(classes={"label": ["cat", "emu"]})
    joined = sources.Concat([one, other, named, numbered], fields=["label"])
    assert list(compiled_of(joined).program.classes) == ["ant", "cat", "emu", "owl"]
    assert numbers(joined, name="label") == [1, 3, 2, 3, 3, 0, 2, 1]
    again = joined.declare(classes={"label": ["owl", "emu", "cat", "ant"]})
    assert numbers(again, name="label") == [2, 0, 1, 0, 0, 3, 1, 2]
    unnamed = sources.Concat([one, table([1])], fields="label")
    with pytest.raises(fl.SpecError, match=r"has no names for its label.*declare\(classes="):
        reader_of(unnamed)
    assert numbers(unnamed.declare(classes={"label": ["cat", "owl"]}), name="label") == [0, 1, 1]
    digits = sources.Concat([classed(tmp_path / "c", ["0", "1"]), table([1])], fields="label")
    assert numbers(digits, name="label") == [0, 1, 1]
    with pytest.raises(fl.SpecError, match=r"number 0 is 'cat' in one and 'emu'.*has no names"):
        reader_of(sources.Concat([one, other, table([0])], fields=["label"]))


def test_per_box_classes_are_matched_by_name(tmp_path):
    one = coco_file(tmp_path, [[(1, 1, 4, 4)] * 2])
    other = sources.Coco(tmp_path / "instances.json", tmp_path, ["c17", "c10", "c3"])
    got = sound(sources.Concat([one, other]), [fl.ops.RandomFlip()])
    assert [each.tolist() for each in got["classes"]] == [[0, 1]] * 2


def test_shapes_and_types_are_widened_and_files_go_with_pixels(tmp_path, folder):
    short = dataset(tmp_path, [{"x": np.arange(2, dtype=np.int16)}])
    long = dataset(tmp_path, [{"x": np.full(3, 0.5, np.float32)}])
    joined = sources.Concat([short, long])
    assert [each.tolist() for each in sound(joined)["x"]] == [[0, 1], [0.5] * 3]
    assert isinstance(sound(joined, bounds=[0, 1])["x"], fl.Ragged)
    files, pixels = sources.ImageFolder(folder(1)), dataset(tmp_path, [(picture(5), 0)])
    pixels = pixels.declare(classes={"label": reader_of(files).info.classes})
    first, second = sound(sources.Concat([files, pixels]))["image"]
    np.testing.assert_array_equal(first, sound(files)["image"][0])
    np.testing.assert_array_equal(second, picture(5))


def test_parts_that_differ_are_refused_with_the_difference(tmp_path, table, folder):
    texts = [text_file(tmp_path / f"{n}.txt", [1] * n) for n in (1, 2)]
    for parts, message in [
        ([table([0]), sources.ImageFolder(folder(1))], r"field 'n'.*fields=\['label'\]"),
        ([table([0]), table(["owl", "cat"])], r"'label' \(int64.*'label' \(text\).*\"class\""),
        (texts, "one has 3 and the other 4; give them one vocabulary"),
    ]:
        with pytest.raises(fl.SpecError, match=message):
            reader_of(sources.Mix(parts, [1, 1]))
    with pytest.raises(fl.SpecError, match="declare 'n' as both"):
        sources.Concat([table([0]).declare({"n": kind}) for kind in ("class", "plain")])


@pytest.mark.parametrize(
    ("choose", "remedy"),
    [
        (lambda s: s.select([]), "at least one"),
        (lambda s: s.select([True, False]), "flatnonzero"),
        (lambda s: s.select([0.5]), "whole numbers"),
        (lambda s: s.select([-1]), "from 0"),
        (lambda s: s.select(3), "take"),
        (lambda s: s.select(range(10**12)), "number of ids"),
        (lambda s: s.select([0, 3]), "at place 1 .* 0 to 2"),
        (lambda s: s.take(0.1), "split"),
        (lambda s: s.repeat(0), "stream"),
        (lambda s: s.repeat(10**14).repeat(9), "stream"),
        (lambda s: s.split([80, 20])[0], r"\[0.9, 0.1\]"),
        (lambda s: s.split(0.1)[0], r"\[0.9, 0.1\]"),
        (lambda s: s.split([float("nan"), 1])[0], "add up to 1"),
        (lambda s: s.split([0.99, 0.01])[1], "larger fraction"),
        (lambda s: s.split([0.5, 0.5], by="kind")[0], "'n'.*'label'"),
        (lambda s: s.balance(), "bins"),
        (lambda s: s.balance("n").take(2).split([1]), "Split, select or filter first"),
        (lambda s: sources.Concat([sources.Mix([s], [1])]).select([0]), "first"),
        (lambda s: sources.Mix([s, s], [1]), "one weight for each"),
        (lambda s: sources.Mix([s, s], [0, 0]), r"\[3, 1\]"),
        (lambda s: sources.Mix([s, s], [1, float("inf")]), "finite"),
        (lambda s: sources.Mix([s], [1], 0), "samples in an epoch"),
        (lambda s: sources.Concat([s, [1, 2]]), "not a source"),
        (lambda s: [s := s.take(1) for _ in range(40)][-1], "in one list"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_remedy(table, choose, remedy):
    with pytest.raises(fl.SpecError, match=remedy):
        reader_of(choose(table([0.5, 1, 2])))


@pytest.mark.slow
def test_a_long_list_travels_beside_the_pipeline_and_survives_a_restart(
    servers, load, table, tmp_path
):
    ids = np.random.default_rng(0).integers(50, size=600_000)
    fl.Pipeline(table([0] * 50).select(ids)).save(tmp_path / "p.yaml")
    assert (tmp_path / "p.yaml").stat().st_size < 1000
    server = servers.serve()
    loader = load(fl.Pipeline.load(tmp_path / "p.yaml"), 10_000, address=server.address)
    batches = list(itertools.islice(loader.stream(), 2))
    server.kill(), server.start()
    batches += loader
    assert len({n for batch in batches for n in batch.ids.tolist()}) == len(ids)
    assert all((batch["n"] == ids[batch.ids]).all() for batch in batches)


@pytest.mark.parametrize("order", [{"bucket_by": "image"}, {"shuffle_block": 2}])
def test_an_order_changes_no_sample_of_a_mixture(load, folder, order):
    parts = [sources.ImageFolder(folder(count)) for count in (7, 34)]
    pipeline = fl.Pipeline(sources.Mix([parts[0], parts[1].select(range(3, 34))], [1, 2], 18))

    def epochs(**options):
        batches = list(itertools.islice(load(pipeline, 3, **options).stream(), 12))
        spread = sum(np.ptp(np.divide(*b["image"].shapes.T[:2])) for b in batches)
        rows = ((b.epoch, n, b["image"][row]) for b in batches for row, n in enumerate(b.ids))
        return {(epoch, n): image.tobytes() for epoch, n, image in rows}, spread

    (plain, plain_spread), (ordered, spread) = epochs(), epochs(**order)
    assert ordered == plain
    assert "bucket_by" not in order or spread < plain_spread / 2


def test_parts_use_the_seek_index_of_their_own_data_set(tmp_path):
    files = {f"{n % 2}/a/{n}.jpg": encode(picture(n, 300, 200), quality=95) for n in range(4)}
    parts = [sources.ImageFolder(write_files(tmp_path, files) / name) for name in "01"]
    mixture = sources.Mix([parts[0].select([1]), parts[1]], [1, 1], 4)
    before = sound(mixture, AUGMENT)["image"]
    for each in formats_in(reader_of(mixture)):
        build_seeks(each, each.info.seeks, 1, lambda _: None)
    reader = reader_of(mixture)
    images = reader.read(reader.info.ids.records_at(np.arange(4), 0), ReadOptions()).columns[
        "image"
    ]
    assert images.marks.spans[:, 1].all()
    np.testing.assert_array_equal(sound(mixture, AUGMENT)["image"], before)


@pytest.mark.slow
def test_a_split_finds_its_sources_images_in_the_cache(servers, load, folder):
    address = servers.serve("--cache-bytes=64MiB").address
    source = sources.ImageFolder(folder(34)).split([0.5, 0.5])[0].balance()
    plain, cached = (
        load(fl.Pipeline(source, AUGMENT), 17, **o) for o in ({}, {"address": address})
    )
    for ours, theirs in itertools.islice(zip(cached.stream(), plain.stream(), strict=True), 9):
        assert summary(ours) == summary(theirs)
    wait_until(lambda: totals(address, "cache_hits") > 100)


@pytest.mark.slow
def test_check_goes_through_all_that_a_mixture_may_give(tmp_path):
    files = {f"a/{n}.jpg": encode(picture(n)) if n != 7 else b"no" for n in range(9)}
    mixture = sources.Mix([sources.ImageFolder(write_files(tmp_path / "set", files))], [1], 1)
    fl.Pipeline(mixture).save(tmp_path / "p.yaml")
    done = command("check", tmp_path / "p.yaml")
    assert (done.returncode, "a/7.jpg" in done.stdout, "1 of 9" in done.stdout) == (1, True, True)
    assert list(make(mixture)[0]) == [".ids", ".valid", "image", "label", "source"]


@pytest.mark.parametrize("by", [None, "label"])
@pytest.mark.parametrize(
    "repeated",
    [
        lambda source: source.repeat(3),
        lambda source: source.repeat(2).take(55),
        lambda source: source.select([n // 2 for n in range(79, 0, -1)]),
        lambda source: sources.Concat([source, source.take(30)]),
        lambda source: sources.Concat([source, source.declare({"n": "plain"}).take(9).repeat(2)]),
    ],
)
def test_no_stored_sample_is_in_two_parts_of_a_split(table, repeated, by):
    source = repeated(table([0, 0, 0, 1] * 10))
    train, held_out = source.split([0.8, 0.2], by=by)
    assert set(numbers(train)).isdisjoint(numbers(held_out))
    assert sorted(numbers(train) + numbers(held_out)) == sorted(numbers(source))
    assert len(set(numbers(held_out))) == 8


def test_a_split_depends_only_on_the_distinct_samples(table):
    one, other = table([0] * 20), table([0] * 20, 100)
    held_out = numbers(table([0] * 40).split([0.8, 0.2])[1])
    assert numbers(table([0] * 40).repeat(2).split([0.8, 0.2])[1]) == held_out * 2
    joined = sources.Concat([one, other]).split([0.8, 0.2])[1]
    assert numbers(joined) == [n if n < 20 else n + 80 for n in held_out]


def test_rows_that_hold_a_document_twice_cannot_be_split(tmp_path):
    text = text_file(tmp_path / "a.txt", [4] * 8)
    twice = [sources.Packed(text, 4), sources.Packed(text, 8)]
    for rows in (sources.Packed(text.repeat(2), 4), sources.Concat(twice)):
        with pytest.raises(fl.SpecError, match="call split on the documents"):
            reader_of(rows.split([0.5, 0.5])[0])
    assert reader_of(sources.Packed(text, 4).repeat(2).split([0.5, 0.5])[0]).info.size == 8


@pytest.mark.parametrize(
    ("scanned", "count"),
    [
        (lambda source: source.filter("users_code:is_of_class_1", ["label"]), 3),
        (lambda source: sources.Concat([source.balance()]).take(4), 4),
        (lambda source: sources.Concat(source.split([0.5, 0.5], by="label")), 6),
    ],
)
def test_on_error_applies_to_the_samples_that_a_scan_meets(load, table, scanned, count, caplog):
    pipeline = fl.Pipeline(scanned(table([0, 1, "", 1, 0, 1, 0])))
    with pytest.raises(fl.SampleError, match=r'line 4: its label.*on_error="skip"'):
        len(load(pipeline, 8))
    loader = load(pipeline, 8, on_error="skip")
    assert [len(batch.ids) for batch in loader] == [count]
    assert (loader.stats()["skipped"], caplog.text.count("line 4")) == (1, 1)
    with pytest.raises(fl.SampleError, match="max_skipped"):
        list(load(pipeline, 8, on_error="skip", max_skipped=0))


def test_libsvm_files_that_seem_to_count_differently_are_joined_only_once_that_is_stated(tmp_path):
    write_files(tmp_path, {"a": b"1 0:1 3:4\n", "b": b"1 1:7 3:4\n"})

    def joined(**options):
        return sources.Concat([sources.LibSVM(tmp_path / n, 4, **options) for n in "ab"])

    with pytest.raises(fl.SpecError, match="zero_based"):
        reader_of(joined())
    assert sound(joined(zero_based=True))["features"].indices.tolist() == [0, 3, 1, 3]


@pytest.mark.parametrize("ops", [[], [fl.ops.Resize((20, 30)), fl.ops.RandomFlip(1)]])
def test_boxes_of_every_origin_are_joined_and_stay_as_they_are_alone(tmp_path, ops):
    coco = coco_file(tmp_path, [[[1, 2, 500, 4], [5, 5, 2, 2]], []])
    (tmp_path / "a.lst").write_text("0\t2\t5\t1\t0.25\t0.25\t0.5\t1\t0.jpg\n")
    listed = sources.ImageList(tmp_path / "a.lst", tmp_path, detection=True)
    boxes = [[[1, 2, 3, 900]], []]
    own = [{"image": picture(1), "boxes": each, "classes": [0] * len(each)} for each in boxes]
    names = {"classes": reader_of(coco).info.classes}
    parts = [coco, *(each.declare(classes=names) for each in (listed, dataset(tmp_path, own)))]
    kept = ["image", "boxes", "classes"]
    joined = sound(
        sources.Concat([sources.Concat(parts[:2], fields=kept), parts[2]], fields=kept), ops
    )
    for name in kept[1:]:
        alone = [row.tolist() for part in parts for row in sound(part, ops)[name]]
        assert [row.tolist() for row in joined[name]] == alone
