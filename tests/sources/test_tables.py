"""`Table` and `Parquet`: Arrow's types, JSON Lines, folders, and columns of files."""

import datetime
import decimal
import gzip
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import feedline as fl
from direct import compiled_of, make, reader_of, sound, values_of, warnings_of
from feedline_server.sources.base import ReadOptions
from feedline_server.sources.formats import folders
from feedline_server.sources.formats.tables import by_rows
from support import encode, npy, picture, write_files

sources = fl.sources
ROWS = [
    {"n": 1, "day": "2024-05-01", "box": {"at": [[1, 2], [3, 4]], "tags": ["a", "bc"]}},
    {"n": 2**53 + 1, "day": "2024-05-02", "box": {"at": [], "tags": []}},
]


def arrow_file(path, table):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write(table.slice(0, 1)), writer.write(table.slice(1))
    return path


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.feather", "a.arrow", "a.jsonl", "a.JSONL.gz", "a"]
)
def test_each_format_gives_the_same_fields(tmp_path, name):
    table, path = pa.Table.from_pylist(ROWS), tmp_path / name
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))
    {
        "a.parquet": lambda: pq.write_table(table, path, 1),
        "a.feather": lambda: pyarrow.feather.write_feather(table, path),
        "a.arrow": lambda: arrow_file(path, table),
        "a.JSONL.gz": lambda: path.write_bytes(gzip.compress(text.encode())),
    }.get(name, lambda: path.write_text(text))()
    assert values_of(sources.Table(path)) == {
        "n": [1, 2**53 + 1],
        "day": ["2024-05-01", "2024-05-02"],
        "box.at": [[[1, 2], [3, 4]], []],
        "box.tags": [[[97, 0], [98, 99]], []],
    }
    chosen = sources.Table([path], {"b": "box.at", "count": "n"})
    assert list(values_of(chosen)) == ["b", "count"]


def columns_of_each_type():
    lists, texts = [[1, 2], []], ["é", ""]
    tensors = np.arange(12).reshape(2, 2, 3)
    yield pa.array([1000, -5], pa.timestamp("ms", "UTC")), [1000, -5]
    yield pa.array([datetime.date(1970, 1, 3)] * 2), [2, 2]
    yield pa.array([7, 8], pa.duration("us")), [7, 8]
    yield pa.array([decimal.Decimal("1.25")] * 2), [1.25] * 2
    yield pa.array(np.float16([0.5, 2])), [0.5, 2]
    yield pa.array(texts).dictionary_encode(), texts
    yield pa.array([b"ab", b"cd"], pa.binary(2)), [[97, 98], [99, 100]]
    yield pa.RunEndEncodedArray.from_arrays([2], [9]), [9, 9]
    yield pa.array(lists, pa.large_list(pa.int8())), lists
    yield pa.array([[[1], [2]], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int8()), 2)), None
    yield pa.FixedShapeTensorArray.from_numpy_ndarray(tensors), tensors.tolist()
    if hasattr(pa, "string_view") and int(pa.__version__.split(".")[0]) >= 18:
        yield pa.array(texts, pa.string_view()), texts
        yield pa.array(lists, pa.list_view(pa.int8())), lists


@pytest.mark.parametrize(("column", "expected"), list(columns_of_each_type()))
def test_each_of_arrows_types_and_layouts(tmp_path, column, expected):
    source = sources.Table(arrow_file(tmp_path / "a.arrow", pa.table({"x": column})))
    assert values_of(source) == {"x": expected or column.to_pylist()}


def test_lists_of_structs_and_maps_give_a_field_for_each_member(tmp_path):
    pairs = pa.array([[(1, 0.5)], []], pa.map_(pa.int8(), pa.float32()))
    pq.write_table(pa.table({"m": pairs, "s": [[{"a": 1}, {"a": 2}], []]}), tmp_path / "a.parquet")
    got = values_of(sources.Parquet(tmp_path / "a.parquet"))
    assert got == {"m.key": [[1], []], "m.value": [[0.5], []], "s.a": [[1, 2], []]}


def test_nulls_and_uneven_lists_are_bad_samples(tmp_path):
    rows = [{"x": [[1], [2, 3]]}, {"x": [[4], [None]]}, {}, {"x": [[5]]}]
    path = json_lines(tmp_path / "a.jsonl", rows)
    got, failures = make(sources.Table(path))
    assert ["differ in length" in failures[0], "null" in failures[1], "null" in failures[2]] == [
        True
    ] * 3
    assert got["x"][0].tolist() == [[5]]
    filled = sources.Table(path, fill_null={"x": -1}).select([1, 2])
    assert values_of(filled) == {"x": [[[4], [-1]], []]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"x": "2", "y": 2}', "line 3: 'x' is text, and on line 1 a number"),
        ('{"x": 2, "y": ', "line 3: Expecting value"),
        ("7", "line 3: it is not a JSON object"),
    ],
)
def test_a_malformed_line_of_json_is_named(tmp_path, line, message):
    (path := tmp_path / "a.jsonl").write_text(f'{{"x": 1, "y": 1}}\n\n{line}\n')
    with pytest.raises(fl.DataError, match=message):
        reader_of(sources.Table(path))
    assert "text" not in message or values_of(sources.Table(path, ["y"])) == {"y": [1, 2]}


def test_numbers_as_pythons_json_writes_them(tmp_path):
    path = json_lines(tmp_path / "a.jsonl", [{"x": 1}, {"x": float("inf")}])
    assert values_of(sources.Table(path)) == {"x": [1, float("inf")]}
    hashes = [2**63 + 1, 5]
    assert values_of(sources.Table(json_lines(path, [{"x": x} for x in hashes]))) == {"x": hashes}
    for x in (2**64, [2**53 + 1, 0.5]):
        with pytest.raises(fl.DataError, match="too large to be exact"):
            reader_of(sources.Table(json_lines(path, [{"x": x, "y": 1}])))
        assert values_of(sources.Table(path, ["y"])) == {"y": [1]}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("order", ["01", "10"])
def test_a_file_may_have_only_empty_lists_and_nulls(tmp_path, suffix, order):
    rows = [{"links": [], "meta": None}, {"links": [{"id": 4, "to": "a"}], "meta": {"year": 1999}}]
    for name, row in zip(order, rows, strict=True):
        path = json_lines(tmp_path / f"{name}.{suffix}", [row])
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist([row]), path)
    step = 1 if order == "01" else -1
    got = values_of(sources.Table(tmp_path, fill_null={"meta.year": 0}))
    assert (got["links.id"][::step], got["meta.year"][::step]) == ([[], [4]], [0, 1999])
    assert values_of(sources.Table(tmp_path, {"to": "links.id"})) == {"to": [[], [4]][::step]}
    assert values_of(sources.Table(tmp_path, {"to": "links"}))["to.id"] == [[], [4]][::step]
    assert list(make(sources.Table(tmp_path))[1]) == [order.index("0")]


def test_a_member_that_is_not_chosen_may_change_its_type(tmp_path):
    rows = [{"m": {"a": n, "b": b}, "s": [{"a": n, "b": b}]} for n, b in enumerate([1, "x", {}])]
    source = sources.Table(json_lines(tmp_path / "a.jsonl", rows), ["m.a", "s.a"])
    assert values_of(source) == {"m.a": [0, 1, 2], "s.a": [[0], [1], [2]]}


def test_a_page_with_a_wrong_checksum_is_refused(tmp_path):
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    pq.write_table(pa.table({"x": ["sound"]}), path := tmp_path / "a.parquet", **options)
    assert values_of(sources.Table(path)) == {"x": ["sound"]}
    path.write_bytes(path.read_bytes().replace(b"sound", b"wound"))
    with pytest.raises(fl.DataError, match=r"not a sound Parquet file.*checksum"):
        reader_of(sources.Table(path))


@pytest.mark.parametrize("kind", ["image", "mask", "raster", "audio", "video"])
def test_a_list_of_paths_is_no_file(tmp_path, kind):
    source = sources.Table(json_lines(tmp_path / "a.jsonl", [{"x": ["a.png", "b.png"]}]))
    with pytest.raises(fl.SpecError, match="has a list of paths"):
        reader_of(source.declare({"x": kind}))


def test_files_must_have_the_same_columns_unless_those_are_filled(tmp_path):
    (
        json_lines(tmp_path / "1.jsonl", [{"x": 1}]),
        json_lines(tmp_path / "2.jsonl", [{"x": 0.5, "y": 2}]),
    )
    with pytest.raises(fl.DataError, match=r"1\.jsonl has no column 'y', as .*2\.jsonl has"):
        reader_of(sources.Table(tmp_path))
    assert values_of(sources.Table(tmp_path, fill_null={"y": 0})) == {"x": [1, 0.5], "y": [0, 2]}


def test_hives_folders_are_columns(tmp_path):
    root = tmp_path / "lr=0.1"
    table = pa.table({"x": [1, 2], "label": [0, 7], "city": ["a b", "c/d"]})
    pq.write_to_dataset(table, root, ["label", "city"])
    (root / "_SUCCESS").touch()
    pattern = root / "**" / "*.parquet"
    for each in (root, pattern, sorted(root.rglob("*.parquet"))):
        assert values_of(sources.Table(each)) == pq.read_table(root).to_pydict()
    assert values_of(sources.Parquet(pattern, ["label"])) == {"label": [0, 7]}
    assert values_of(sources.Parquet(pattern)) == pq.read_table(root).to_pydict()


def described(table, **features):
    text = json.dumps({"info": {"features": features}})
    return table.replace_schema_metadata({"huggingface": text})


def test_hugging_faces_images_by_bytes_or_by_path_are_cropped_alike(tmp_path):
    pngs = [encode(picture(n), "PNG") for n in range(2)]
    write_files(tmp_path, {"1.png": pngs[1]})
    embedded = [{"bytes": each, "path": "elsewhere.png"} for each in pngs]
    mixed = [embedded[0], {"bytes": None, "path": "1.png"}]
    pq.write_table(pa.table({"left": mixed, "right": embedded}), path := tmp_path / "a.parquet")
    got = sound(sources.Table(path), [fl.ops.RandomResizedCrop(9)])
    np.testing.assert_array_equal(got["left"], got["right"])
    again = sound(sources.Parquet(path), [fl.ops.RandomResizedCrop(9)])
    np.testing.assert_array_equal([again["left"], again["right"]], [got["left"]] * 2)
    # The samples and their order are the same, so a checkpoint holds for both.
    now, before = map(reader_of, (t := sources.Parquet(path), t.declare({"right": "image"})))
    assert now.info.fingerprint == before.info.fingerprint


@pytest.mark.parametrize("kind", [sources.Table, sources.Parquet])
def test_files_that_name_their_classes_differently_are_reconciled(tmp_path, kind):
    for number, names in enumerate([["cat", "owl"], ["emu", "owl"]]):
        table = described(pa.table({"y": [0, 1, -1]}), y={"names": names, "_type": "ClassLabel"})
        pq.write_table(table, tmp_path / f"{number}.parquet")
    source = kind(tmp_path / "*.parquet")
    assert reader_of(source).info.classes == ["cat", "emu", "owl"]
    assert values_of(source) == {"y": [0, 2, -1, 1, 2, -1]}


def test_boxes_and_their_names_follow_a_crop(tmp_path):
    write_files(tmp_path, {"0.jpg": encode(picture(0))})
    objects = [{"bbox": [1, 1, 5, 5], "name": "owl"}, {"bbox": [21, 1, 25, 5], "name": "cat"}]
    rows = [{"file": "0.jpg", "objects": objects}, {"file": "0.jpg", "objects": []}]
    source = sources.Table(json_lines(tmp_path / "a.jsonl", rows)).declare(
        {"file": "image", "objects.bbox": "boxes", "objects.name": "class"},
        follows={"objects.name": "objects.bbox"},
    )
    for each in (source, source.take(2)):
        got = sound(each, [fl.ops.Crop(0, 0, 10, 10)])
        assert [names.tolist() for names in got["objects.name"]] == [[1], []]
        assert list(compiled_of(each).program.classes) == ["cat", "owl"]


@pytest.fixture
def manifest(tmp_path):
    files = {f"set/images/{n}.png": encode(picture(n), "PNG") for n in range(3)}
    files |= {f"set/{n}": npy(picture(n)[..., 0].astype(np.float32)) for n in range(3)}
    rows = [" images/0.png,0,owl", r"images\1.png,1,007", f"{tmp_path}/set/images/2.png,2,owl"]
    write_files(tmp_path, files | {"a.csv": "\n".join(["file,depth,label", *rows]).encode()})
    kinds = {"file": "image", "depth": "raster", "label": "class"}
    return sources.Table(tmp_path / "a.csv", root=tmp_path / "set").declare(kinds)


def test_columns_of_paths_and_names(manifest):
    got = sound(manifest, [fl.ops.RandomCrop(9)])
    np.testing.assert_array_equal(got["file"][..., :1], got["depth"])
    assert (got["label"].tolist(), compiled_of(manifest).program.classes) == (
        [1, 0, 1],
        ("007", "owl"),
    )


def test_missing_files_are_bad_samples_and_paths_stay_under_the_roots(manifest, tmp_path):
    with pytest.raises(fl.DataError, match=r"none of the files .* root="):
        reader_of(sources.Table(tmp_path / "a.csv").declare({"depth": "raster"}))
    (tmp_path / "set/1").unlink()
    assert not warnings_of(manifest)
    assert "there is no such file" in make(manifest)[1][1]
    (tmp_path / "set/link").symlink_to(tmp_path / "a.csv")
    for path in ("../a.csv", "link", tmp_path / "a.csv"):
        (tmp_path / "set/b.csv").write_text(f"file\n{path}\n")
        source = sources.Table(tmp_path / "set/b.csv").declare({"file": "image"})
        with pytest.raises(fl.AccessError, match="outside the worker's data roots"):
            reader_of(source, [tmp_path / "set"])


def test_what_is_kept_of_a_long_manifests_files_is_never_trusted_wrongly(
    manifest, tmp_path, monkeypatch
):
    monkeypatch.setattr(folders, "FEWEST_FILES", 1)
    monkeypatch.setattr("feedline_server.sources.formats.tables.media._SPOT_CHECKS", 1)
    path, first = tmp_path / "set/images/2.png", reader_of(manifest).info.fingerprint
    assert reader_of(manifest).info.fingerprint == first
    path.write_bytes(encode(picture(7), "PNG"))
    with pytest.raises(fl.DataChangedError):
        make(manifest)
    np.testing.assert_array_equal(sound(manifest)["file"][2], picture(7))
    os.replace(tmp_path / "set/images/1.png", path)
    assert "there is no such file" in make(manifest)[1][1]


@pytest.mark.slow
def test_a_file_with_over_2_gib_of_images(tmp_path):
    image = encode(picture(0), "PNG").ljust(1 << 20, b"\0")
    column = pa.chunked_array([pa.array([{"bytes": image, "path": "x"}] * 100)] * 21)
    pq.write_table(pa.table({"image": column}), path := tmp_path / "a.parquet")
    got = sound(sources.Parquet(path).select([2099]))
    np.testing.assert_array_equal(got["image"][0], picture(0))


def with_features(path, columns, features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), path)
    return path


def labelled(*names):
    return {"_type": "ClassLabel", "names": names}


def test_the_loaders_classes_are_those_of_the_label_and_not_of_the_tags(tmp_path):
    features = {"tags": {"feature": labelled("O", "B")}, "label": labelled("x", "y", "z")}
    path = with_features(tmp_path / "a.parquet", {"tags": [[0]], "label": [2]}, features)
    assert list(reader_of(sources.Parquet(path)).info.classes) == ["x", "y", "z"]


def test_labels_that_are_matched_by_name_outgrow_their_stored_type(tmp_path):
    for file in "ab":
        features = {"label": labelled(*(f"{file}{n:02}" for n in range(100)))}
        with_features(tmp_path / f"{file}.parquet", {"label": np.int8([0, 99])}, features)
    assert values_of(sources.Table(tmp_path)) == {"label": [0, 99, 100, 199]}


def test_a_flat_column_with_a_dotted_name_is_no_member_of_another(tmp_path):
    table = pa.table({"a": [1], "a.b": [2]})
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert values_of(sources.Parquet(path, ["a", "a.b"])) == {"a": [1], "a.b": [2]}


def test_a_tensor_is_delivered_in_its_logical_order(tmp_path):
    array, kind = (
        np.arange(48).reshape(2, 2, 3, 4),
        pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=[2, 1, 0]),
    )
    stored = pa.FixedSizeListArray.from_arrays(array.ravel(), 24)
    table = pa.table({"x": pa.ExtensionArray.from_storage(kind, stored)})
    source = sources.Table(arrow_file(tmp_path / "a.arrow", table))
    assert values_of(source)["x"] == array.transpose(0, 3, 2, 1).tolist()


def test_a_folder_with_tables_of_two_kinds_is_refused(tmp_path):
    write_files(tmp_path, {"a.csv": b"x\n1\n", "b.jsonl": b'{"x": 2}', "README.md": b""})
    with pytest.raises(fl.DataError, match=r"several kinds.* pattern="):
        reader_of(sources.Table(tmp_path))
    assert values_of(sources.Table(tmp_path / "*.{csv,jsonl}")) == {"x": [1, 2]}


def test_half_a_character_in_json_is_refused_with_its_line(tmp_path):
    with pytest.raises(fl.DataError, match="line 2: it has half a character"):
        reader_of(sources.Table(json_lines(tmp_path / "a.jsonl", [{"a": "x"}, {"a": "\ud83d"}])))


def test_text_may_begin_as_bzip2_does(tmp_path):
    (tmp_path / "a.csv").write_text("BZh\n1\n")
    assert values_of(sources.Table(tmp_path / "a.csv")) == {"BZh": [1]}


def test_tables_whose_numbers_would_change_their_meaning_are_not_joined_in_silence(tmp_path):
    def table(name, **columns):
        pq.write_table(pa.table(columns), tmp_path / name)
        return sources.Table(tmp_path / name)

    times = [table(unit, t=pa.array([1], pa.timestamp(unit))) for unit in ("ms", "us")]
    with pytest.raises(fl.SpecError, match="one is in ms and the other in us"):
        reader_of(sources.Concat(times))
    _, failures = make(sources.Concat([table("a", n=[2**53, 2**53 + 1]), table("b", n=[0.5])]))
    assert list(failures) == [1] and "would be rounded" in failures[1]
    labels = sources.Concat([table("c", y=[3, 10]), table("d", y=["10", "x"])])
    with pytest.raises(fl.SpecError, match="'10'"):
        reader_of(labels.declare({"y": "class"}))


def test_a_wide_table_gives_the_same_from_its_copy_by_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(by_rows, "_LEAST_BYTES", 0)
    monkeypatch.setattr(by_rows, "_ROWS_COPIED_AT_ONCE", 300)
    take, copies = by_rows.take_columns, []
    monkeypatch.setattr(by_rows, "take_columns", lambda *given: copies.append(take(*given)))
    rng, kinds = np.random.default_rng(0), ["f4", "i4", "f8", "i8", "u1"] * 10
    for _ in range(2):  # The files change, and their copy must not be used again.
        columns = {f"c{n}": rng.uniform(0, 99, 1000).astype(kind) for n, kind in enumerate(kinds)}
        table = pa.table(columns | {"c0": pa.array(columns["c0"], mask=np.arange(1000) == 700)})
        pq.write_table(table[:333], tmp_path / "a.parquet")
        pq.write_table(table[333:], tmp_path / "b.parquet")
        reader, order = reader_of(sources.Table(tmp_path / "*.parquet")), rng.permutation(1000)
        for names in None, frozenset(list(columns)[3:]):
            for records in np.array_split(order, 7):
                samples = reader.read(records, ReadOptions(only=names))
                is_null = (records == 700) & (names is None)
                assert list(samples.failures) == np.flatnonzero(is_null).tolist()
                assert list(samples.columns) == list(columns)[3 if names else 0 :]
                for name, column in samples.columns.items():
                    assert column.dtype == columns[name].dtype
                    assert (column == columns[name][records])[~is_null].all()
    # Each size of number has a copy, from the second batch on.
    assert len(copies) == 2 * 2 * 13
