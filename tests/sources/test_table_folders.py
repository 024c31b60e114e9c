"""Which of a folder's files are the table, and rows that are parts of a recording."""

import io
import json
import wave

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from direct import reader_of, values_of
from support import shared, write_files

Table = fl.sources.Table


def numbered(root, *names):
    """Parquet files of one row each, whose x is the file's place among these."""
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"x": [number]}), root / name)
    return root


def xs(*arguments, **options):
    return values_of(Table(*arguments, **options))["x"]


@pytest.mark.parametrize(
    "names",
    [
        ("train-0.parquet", "test-0.parquet"),
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
        ("Training/a.parquet", "eval_set/a.parquet"),
        ("train/a.parquet", "my_test.parquet"),
    ],
)
def test_several_splits_need_a_choice(tmp_path, names):
    for pattern in (numbered(tmp_path, *names), tmp_path / "**/*.parquet"):
        for kind in (Table, fl.sources.Parquet):
            with pytest.raises(fl.SpecError, match=r"has the splits .* split="):
                reader_of(kind(pattern))
        assert [xs(pattern, split=s) for s in ("train", "test", "train+test")] == [[0], [1], [0, 1]]
        with pytest.raises(fl.SpecError, match="has no split='dev'"):
            xs(pattern, split="dev")
    assert xs([tmp_path / name for name in names]) == [0, 1]


def test_what_names_one_split_or_spells_them_out_is_read(tmp_path):
    numbered(tmp_path, "a/train-0.parquet", "a/test-0.parquet", "b/latest.parquet", "b/r.parquet")
    assert xs(tmp_path / "a/{train,test}-*") == [0, 1]
    assert xs(tmp_path / "a/test-*") == [1]
    assert xs(tmp_path / "b") == xs(tmp_path / "b", split="train") == [2, 3]
    with pytest.raises(fl.SpecError, match="has no config='en'"):
        xs(tmp_path, config="en")
    assert xs(tmp_path, config="a", split="test") == [1]


def test_the_reported_folders():
    saved, splits = shared("cases/saved_with_cache"), shared("cases/two_splits")
    listed = values_of(Table(saved / "data-00000-of-00001.arrow"))
    assert values_of(Table(saved)) == values_of(Table(saved / "*.arrow")) == listed
    with pytest.raises(fl.SpecError, match="split="):
        reader_of(Table(splits))
    assert values_of(Table(splits, split="test")) == values_of(Table(splits / "test"))


def commit(root, number, *actions):
    text = "".join(json.dumps(each) + "\n" for each in actions)
    write_files(root, {f"_delta_log/{number:020}.json": text.encode()})


def test_a_delta_table_is_the_files_that_its_log_keeps(tmp_path):
    numbered(tmp_path, "k=a b/0.parquet", "k=a b/1.parquet", "k=c/2.parquet", "k=c/3.parquet")
    old, new = ({"path": f"k=a%20b/{n}.parquet"} for n in range(2))
    commit(tmp_path, 0, {"add": old}, {"add": {"path": "k=c/2.parquet"}})
    commit(tmp_path, 1, {"add": new}, {"remove": old})
    assert xs(tmp_path) == xs(tmp_path / "*/*.parquet") == [1, 2]
    assert xs(tmp_path / "k=c") == xs(tmp_path / "k=c/*.parquet") == [2]
    commit(tmp_path, 2, {"add": new | {"deletionVector": {"cardinality": 1}}}, {"remove": new})
    with pytest.raises(fl.DataError, match="deletion vectors"):
        xs(tmp_path)
    (tmp_path / f"_delta_log/{0:020}.json").unlink()
    with pytest.raises(fl.DataError, match=r"log has been shortened.* list"):
        xs(tmp_path)
    assert xs([tmp_path / "k=c/2.parquet"]) == [2]


@pytest.mark.parametrize("marker", ["metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
def test_other_tables_with_a_history_are_refused(tmp_path, marker):
    write_files(numbered(tmp_path, "data/0.parquet"), {marker: b"{}"})
    with pytest.raises(fl.DataError, match="Iceberg or Hudi"):
        xs(tmp_path)


def two_seconds(kind):
    out = io.BytesIO()
    if kind == "audio":
        with wave.open(out, "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(32000))
        return out.getvalue()
    with av.open(out, "w", "mp4") as file:
        stream = file.add_stream("mpeg4", 5, width=16, height=16)
        for _ in range(10):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        file.mux(stream.encode())
    return out.getvalue()


def manifest(root, kind, rows, **options):
    """Each row has a file of its own, unless it names one."""
    rows = [{"file": f"{n}.bin"} | row for n, row in enumerate(rows)]
    files = dict.fromkeys((row["file"] for row in rows), two_seconds(kind))
    write_files(root, files | {"a.jsonl": "\n".join(map(json.dumps, rows)).encode()})
    return Table(root / "a.jsonl", **options).declare({"file": kind})


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("audio", [{"file": "a", "offset": t, "duration": 0.5} for t in (0, 1)]),
        ("audio", [{"offset": 0}, {"offset": 0.5}]),
        ("audio", [{"offset": 0, "duration": d} for d in (*[2] * 30, 1, 2)]),
        ("audio", [{"start_ms": 500, "end_ms": 1500}]),
        ("video", [{"startTime": "00:00:00.5", "endTime": "00:00:01.5"}]),
    ],
)
def test_a_span_that_is_a_part_of_its_file_is_refused(tmp_path, kind, rows):
    for options in ({}, {"columns": ["file"]}):
        with pytest.raises(fl.DataError, match=r"line \d+ .* only a part .* whole_files=True"):
            reader_of(manifest(tmp_path, kind, rows, **options))
    assert reader_of(manifest(tmp_path, kind, rows, whole_files=True)).info.size == len(rows)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("audio", [{"offset": 0, "duration": 1.98}, {"offset": None, "duration": 2}]),
        ("audio", [{"start": 0, "end": 16000}, {"start": 700, "end": 2700}]),
        ("video", [{"time_start": 30, "time_end": 32}]),
    ],
)
def test_a_span_that_is_its_whole_file_is_read(tmp_path, kind, rows):
    assert reader_of(manifest(tmp_path, kind, rows)).info.size == len(rows)


def test_the_reported_segments():
    table = Table(shared("cases/segments/train.jsonl"))
    with pytest.raises(fl.DataError, match="by its offset and duration"):
        reader_of(table.declare({"audio_filepath": "audio"}))
    assert values_of(table)["offset"] == [0, 0.25]
