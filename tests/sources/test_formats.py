import gzip
import json
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

import feedline as fl
from direct import make, reader_of
from support import encode, picture, shared, tar_file

sources = fl.sources


def check_against_the_library(pattern):
    theirs = list(webdataset.WebDataset(pattern, shardshuffle=False))
    fields = {key: key for key in theirs[0] if not key.startswith("__")}
    reader = reader_of(sources.WebDataset(pattern, fields))
    assert reader.info.size == len(theirs)
    columns = reader.read(np.arange(reader.info.size)).columns
    for row, sample in enumerate(theirs):
        assert reader.name(row).endswith(f"key {sample['__key__']}")
        for key in fields:
            assert (
                columns[key][row] == int(sample[key])
                if key == "cls"
                else columns[key][row] == sample[key]
            )


def test_keys_are_made_as_the_library_makes_them(tmp_path):
    for part in range(3):
        members = {
            f"{key}.{e}": f"{part}{key}{e}".encode()
            for key in ("a", "v1.0/b", "./c")
            for e in ("1.jpg", "TXT")
        }
        tar_file(tmp_path / f"{part:02}.tar", {"README": b"", "__meta__/x.txt": b"", **members})
    check_against_the_library(f"{tmp_path}/{{00..02}}.tar")
    assert reader_of(sources.WebDataset(tmp_path / "0[12].t*")).info.size == 6


def test_two_stars_reach_any_depth_and_macos_litter_is_left_out(tmp_path):
    (tmp_path / "x" / "y").mkdir(parents=True)
    for name in ("a.tar", "x/b.tar", "x/y/c.tar"):
        tar_file(tmp_path / name, {"t/._a.txt": b"", "t/a.txt": b"a", "t/.DS_Store": b""})
    assert reader_of(sources.WebDataset(tmp_path / "**" / "*.tar")).info.size == 3


def test_parquet_bytes_are_an_image_only_where_they_are_one(tmp_path):
    audio = {"huggingface": json.dumps({"info": {"features": {"audio": {"_type": "Audio"}}}})}
    columns = {"audio": [{"bytes": b"RIFF"}], "image": [encode(picture(0))]}
    pq.write_table(pa.table(columns, metadata=audio), tmp_path / "a.parquet")
    got, _ = make(sources.Parquet(tmp_path / "a.parquet").declare({"audio": "plain"}))
    assert (got["audio"][0].tobytes(), got["image"][0].shape) == (b"RIFF", (30, 40, 3))


def test_real_tars_and_a_compressed_one(tmp_path):
    check_against_the_library(str(shared("webdataset/mpdata.tar")))
    with pytest.raises(fl.DataError, match="gunzip"):
        reader_of(sources.WebDataset(shared("webdataset/sample.tgz")))
    (tmp_path / "a.tar").write_bytes(gzip.decompress(shared("webdataset/sample.tgz").read_bytes()))
    check_against_the_library(str(tmp_path / "a.tar"))
    got, failures = make(sources.WebDataset(tmp_path / "a.tar"), [fl.ops.CenterCrop(8)])
    assert (got["image"].shape, got["label"].dtype, failures) == ((90, 8, 8, 3), np.int64, {})


@pytest.fixture
def tar(tmp_path):
    members = {}
    for n in range(9):
        members |= {
            f"{n}.{['jpg', 'png'][n % 2]}": encode(picture(n), "PNG"),
            f"{n}.cls": b"%d\n" % n,
        }
    return tar_file(tmp_path / "a.tar", members)


def test_one_tar_is_balanced_over_two_ranks(ranks, tar):
    batches = [list(each) for each in ranks(2, fl.Pipeline(sources.WebDataset(tar)), 2)]
    assert list(map(len, batches)) == [3, 3]
    rows = [
        row for each in batches for b in each for row in zip(b["label"], b["image"], strict=True)
    ]
    assert sorted(label for label, _ in rows) == list(range(9))
    assert all((image == picture(label)).all() for label, image in rows)


def test_a_missing_field_or_a_cut_tar_is_an_error_naming_it(tar):
    with pytest.raises(fl.DataError, match=r"a\.tar, key 0 has no \.gif"):
        reader_of(sources.WebDataset(tar, {"image": "gif"}))
    whole = tar.read_bytes()
    for cut in (whole.index(b"5.png"), whole.index(b"5.png") + 700):
        tar.write_bytes(whole[:cut])
        with pytest.raises(fl.DataError, match=r"a\.tar is not a sound tar"):
            reader_of(sources.WebDataset(tar))
    with pytest.raises(fl.SpecError, match="names over"):
        reader_of(sources.WebDataset("/{0..99999999999}.tar"))


@pytest.mark.slow
def test_a_sample_over_the_limit_is_named_as_its_tar_opens(tmp_path):
    large = tarfile.TarInfo("large.bin")
    large.size = (1 << 30) + tarfile.BLOCKSIZE
    with open(tmp_path / "a.tar", "wb") as file:
        file.write(large.tobuf())
        file.seek(large.size, 1)  # A hole, which takes no room on the disk.
        file.write(tar_file(tmp_path / "rest", {"small.bin": b"1"}).read_bytes())
    reader = reader_of(sources.WebDataset(tmp_path / "a.tar", {"data": "bin"}))
    (warning,) = reader.info.warnings
    assert reader.info.size == 2
    assert warning.startswith(f"1 of the samples, such as {tmp_path}/a.tar, key large, are over")


def test_parquet_columns_across_files_and_row_groups(tmp_path):
    def rows(numbers):
        return {
            "img": [{"bytes": encode(picture(n), "PNG"), "path": "x"} for n in numbers],
            "label": list(numbers),
            "score": pa.array([n / 2 for n in numbers], pa.float32()),
            "tokens": [list(range(n)) for n in numbers],
            "point": pa.array([[n, -n] for n in numbers], pa.list_(pa.int16(), 2)),
            "text": ["é" * n for n in numbers],
        }

    features = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["a", "b"]}}}})}
    for part, numbers in enumerate([range(5), range(5, 7)]):
        pq.write_table(pa.table(rows(numbers), metadata=features), tmp_path / f"{part}.parquet", 2)
    source = sources.Parquet(tmp_path / "*.parquet")
    got, _ = make(source, [fl.ops.Crop(0, 0, 9, 8), fl.ops.Truncate(4)])
    assert reader_of(source).info.classes == ["a", "b"]
    np.testing.assert_array_equal(got["img"], [picture(n)[:8, :9] for n in range(7)])
    assert (got["label"].tolist(), got["score"][3], got["point"][6].tolist()) == (
        [*range(7)],
        1.5,
        [6, -6],
    )
    assert [each.tolist() for each in got["tokens"]] == [list(range(min(n, 4))) for n in range(7)]
    assert got["text"][6].tobytes().decode() == "é" * 6


def test_parquet_nulls_fail_and_wrong_columns_are_named(tmp_path, monkeypatch):
    path = tmp_path / "a.parquet"
    table = {"x": [1, None, 3, 4, 5], "y": [[1], [2], [None], None, [5, 6]], "z": [{"a": 1}] * 5}
    pq.write_table(pa.table(table), path)
    got, failures = make(sources.Parquet(path, ["y", "x"]))
    assert (sorted(failures), got["x"].tolist(), got["y"][1].tolist()) == (
        [1, 2, 3],
        [1, 5],
        [5, 6],
    )
    with pytest.raises(fl.DataError, match="it has x, y, z"):
        reader_of(sources.Parquet(path, ["w"]))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(fl.SpecError, match='"table" extra'):
        reader_of(sources.Parquet(path))
