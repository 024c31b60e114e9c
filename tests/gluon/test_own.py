import os
import signal
import subprocess

import mxnet as mx
import numpy as np
import pytest

import feedline as fl
from support import COMMAND, MAGIC, encode, image_folder, picture, summary, wait_until, write_files


def pack(*arguments):
    return subprocess.run([*COMMAND, "pack", *arguments], capture_output=True, text=True)


def test_a_gluon_dataset_is_reproducible(load):
    pipeline = fl.Pipeline(fl.sources.Dataset("users_code:gluon_arrays", size=6))
    (one,), (again,) = (load(pipeline, 6, address=None) for _ in range(2))
    assert summary(one) == summary(again)
    assert (one["data"][:, 0] // 2).tolist() == one["label"].tolist() == one.ids.tolist()


def test_mxnet_reads_a_packed_list(tmp_path):
    images = [encode(picture(n)) + MAGIC * 2 + b"x" * n + MAGIC * 2 for n in range(4)]
    lines = "".join(f"{9 - n}\t{n}\t16777217\t{n}.jpg\n" for n in range(4))
    write_files(
        tmp_path, {"a.lst": lines.encode(), **{f"{n}.jpg": data for n, data in enumerate(images)}}
    )
    assert "16777217 becomes 16777216" in pack(tmp_path / "a.lst", tmp_path / "out").stderr
    records = mx.recordio.MXIndexedRecordIO(
        str(tmp_path / "out.idx"), str(tmp_path / "out.rec"), "r"
    )
    for n, image in enumerate(images):
        header, payload = mx.recordio.unpack(records.read_idx(9 - n))
        assert (header.label.tolist(), header.id, payload) == ([n, 16777216], 9 - n, image)
    assert "--force" in pack(tmp_path / "a.lst", tmp_path / "out").stderr


def test_image_record_iter_reads_a_packed_folder(tmp_path, folder):
    assert pack(folder(9), tmp_path / "out.rec", "--resize=16", "--shuffle").returncode == 0
    (batch,) = mx.io.ImageRecordIter(
        path_imgrec=str(tmp_path / "out.rec"), data_shape=(3, 16, 16), batch_size=9
    )
    assert sorted(batch.label[0].asnumpy()) == np.repeat([0, 1, 2], 3).tolist()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_pack_leaves_no_output(tmp_path, folder, number):
    (tmp_path / "a.lst").write_text(f"0\t0\t{folder(9)}/c0/00000.jpg\n" * 20_000)
    with subprocess.Popen(
        [*COMMAND, "pack", tmp_path / "a.lst", tmp_path / "out", "--resize=500"]
    ) as process:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob(".packing-*/rec")))
        process.send_signal(number)
    assert not list(tmp_path.glob("out*"))
    assert number == signal.SIGKILL or os.listdir(tmp_path) == ["a.lst"]


def test_a_bad_image_is_named_and_nothing_is_written(tmp_path):
    (image_folder(tmp_path / "data", 3) / "c1" / "bad.jpg").write_bytes(b"")
    assert "bad.jpg" in pack(tmp_path / "data", tmp_path / "out").stderr
    assert os.listdir(tmp_path) == ["data"]
