import hashlib
import json

import numpy as np
import pytest

import feedline as fl
from direct import images_of, reader_of
from support import encode, picture, record, shared


@pytest.mark.parametrize("with_idx", [True, False])
@pytest.mark.parametrize(
    "name", ["classification", "multilabel", "detection", "magic", "magic_raw"]
)
def test_records_are_what_mxnet_reads(name, with_idx):
    root = shared("recordio")
    expected = json.loads((root / "expected.json").read_text())["files"][f"{name}.rec"]
    source = fl.sources.RecordIO(root / f"{name}.rec", root / f"{name}.idx" if with_idx else None)
    reader = reader_of(source)
    samples = reader.read(np.arange(reader.info.size))
    hashes = [hashlib.sha256(payload).hexdigest() for payload in samples.columns["image"]]
    assert hashes == [each["payload_sha256"] for each in expected]
    for label, each in zip(samples.columns["label"], expected, strict=True):
        np.testing.assert_array_equal(label, np.float32(each["label"]))
    if name != "magic_raw":
        assert [list(i.shape) for i in images_of(source)] == [e["image_shape"] for e in expected]


@pytest.fixture
def rec(tmp_path):
    """Three records of 40 bytes."""
    (tmp_path / "a.rec").write_bytes(b"".join(record(b"payload%d" % n, n) for n in range(3)))
    return tmp_path / "a.rec"


def with_idx(rec, text):
    rec.with_suffix(".idx").write_bytes(text)
    return reader_of(fl.sources.RecordIO(rec, rec.with_suffix(".idx")))


@pytest.mark.parametrize(
    "text",
    [
        b"0\t0\n1\t40\n2\t80\n",
        b"\xef\xbb\xbf0\t0\r\n1\t40\r\n\r\n2\t80\r\n\r\n",
        b"9 80\n3  0 \n5 40",
    ],
)
def test_ids_follow_the_file_however_the_idx_was_saved(rec, text):
    assert list(with_idx(rec, text).read(np.arange(3)).columns["image"]) == [
        b"payload%d" % n for n in range(3)
    ]


@pytest.mark.parametrize(
    "line", [b"1\t18446744073709551615", b"1\t-4", b"1\t44", b"1\t0", b"1", b"1\tx"]
)
def test_a_bad_idx_line_is_refused_by_number(rec, line):
    with pytest.raises(fl.DataError, match=r"a\.idx, line 2"):
        with_idx(rec, b"0\t0\n" + line + b"\n2\t80\n")


def test_an_idx_may_choose_records_but_one_that_stops_early_must_be_meant_to(rec):
    reader = with_idx(rec, b"0\t0\n2\t80\n")
    assert (reader.info.size, reader.info.warnings) == (2, ())
    with pytest.raises(fl.DataError, match=r"last 40 bytes.*partial=True"):
        with_idx(rec, b"0\t0\n1\t40\n")
    assert reader_of(fl.sources.RecordIO(rec, rec.with_suffix(".idx"), partial=True)).info.size == 2


@pytest.mark.parametrize("kept", [83, 100, 119])
def test_a_truncated_file_is_refused(rec, kept):
    rec.write_bytes(rec.read_bytes()[:kept])
    with pytest.raises(fl.DataError, match="byte 80: the file ends"):
        reader_of(fl.sources.RecordIO(rec))


@pytest.mark.parametrize(("last", "dtype"), [(2.0, np.int64), (2.5, np.float32)])
def test_the_whole_source_decides_the_labels_type(tmp_path, last, dtype):
    (tmp_path / "a.rec").write_bytes(record(b"", 1.0) + record(b"", last))
    reader = reader_of(fl.sources.RecordIO(tmp_path / "a.rec"))
    assert reader.read(np.array([0])).columns["label"].dtype == dtype


@pytest.mark.parametrize("label_of", [float, lambda person: [person, 1.0]])
def test_insightfaces_header_and_persons_are_not_samples(load, tmp_path, label_of):
    faces = [record(encode(picture(n)), label_of(n // 2)) for n in range(4)]
    others = [record(b"", each) for each in ([5.0, 7.0], [1.0, 3.0], [3.0, 5.0])]
    (tmp_path / "a.rec").write_bytes(b"".join(faces + others))
    loader = load(fl.Pipeline(fl.sources.RecordIO(tmp_path / "a.rec")), 7, shuffle=False)
    (batch,) = loader
    assert (batch["label"].tolist(), batch["label"].dtype) == ([0, 0, 1, 1], np.int64)
    released = loader.state_dict()
    released["steps"]["size"] = 7
    with pytest.raises(fl.StateError, match=r"why: it took InsightFace's header and persons"):
        loader.load_state_dict(released)
