import pickle
import threading

import pytest

import feedline as fl
from support import AUGMENT, before_each_read, image_folder, patched, summary


@pytest.fixture
def damaged(tmp_path):
    """Eight images, of which 2 is truncated and 5 is empty."""
    paths = sorted(image_folder(tmp_path, 8).glob("*/*.jpg"))
    paths[2].write_bytes(paths[2].read_bytes()[:-40])
    paths[5].write_bytes(b"")
    return tmp_path


def test_the_error_names_the_file_at_its_own_step(load, damaged):
    batches = iter(load(damaged, 2, shuffle=False))
    assert next(batches).ids.tolist() == [0, 1]
    for _ in range(2):
        with pytest.raises(fl.SampleError, match=r"00002\.jpg.*truncated") as caught:
            next(batches)
    assert pickle.loads(pickle.dumps(caught.value)).sample_id == 2


@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("ops", [AUGMENT, []])
def test_skipping_keeps_the_steps_and_the_other_samples(
    ranks, damaged, folder, ops, transport, caplog
):
    loaders = ranks(2, damaged, 2, ops, shuffle=False, on_error="skip", transport=transport)
    (clean,) = ranks(1, folder(8), 8, ops, shuffle=False)
    for (whole,) in (list(clean) for _ in range(3)):
        batches = [batch for loader in loaders for batch in loader]
        assert [batch.ids.tolist() for batch in batches] == [[0], [4, 6], [1, 3], [7]]
        assert [batch.weight for batch in batches] == [0.5, 1, 1, 0.5]
        for batch in batches:
            assert batch["label"].tolist() == whole["label"][batch.ids].tolist()
            for sample, image in zip(batch.ids.tolist(), batch["image"], strict=True):
                assert (image == whole["image"][sample]).all()
    assert [loader.stats()["skipped"] for loader in loaders] == [3, 3]
    assert "00005.jpg" in caplog.text


@pytest.mark.parametrize("ops", [AUGMENT, []])
def test_under_pad_a_skipped_row_is_blank_and_not_valid(load, damaged, ops):
    (batch,) = load(damaged, 11, ops, shuffle=False, on_error="skip", last_batch="pad")
    assert batch.ids.tolist() == [*range(8), 0, 1, 2]
    assert batch.valid.nonzero()[0].tolist() == [0, 1, 3, 4, 6, 7]
    assert not batch["image"][2].any() and batch["image"][3].any()


def test_too_many_skips_raise(load, damaged):
    with pytest.raises(fl.SampleError, match="Too many"):
        list(load(damaged, 2, on_error="skip", max_skipped=1))
    for path in damaged.glob("*/*.jpg"):
        path.write_bytes(b"")
    with pytest.raises(fl.SampleError, match="Too many"):
        list(load(damaged, 2, on_error="skip"))


def test_a_changed_file_is_never_skipped(load, damaged):
    loader = load(damaged, 2, on_error="skip")
    len(loader)
    (damaged / "c0" / "00000.jpg").write_bytes(b"other")
    with pytest.raises(fl.DataChangedError, match=r"00000\.jpg"):
        list(loader)
    assert len(list(load(damaged, 2, on_error="skip"))) == 4


def test_a_name_with_control_codes_stays_text(load, damaged):
    (damaged / "c0" / "\x1b[2J\udcff.jpg").write_bytes(b"")
    with pytest.raises(fl.SampleError, match=r"\\x1b\[2J") as caught:
        list(load(damaged, 2, shuffle=False))
    assert str(caught.value).isprintable()


@pytest.mark.slow
def test_a_passing_fault_of_storage_is_retried_and_never_skipped(load, servers, tmp_path):
    # A worker whose reads fail for as long as a file exists.
    flaky_disk = before_each_read(f"os.path.exists({str(tmp_path / 'outage')!r})")
    server = servers.serve(env=patched(tmp_path, flaky_disk))
    (tmp_path / "outage").touch()
    batches = iter(load(8, 2, address=server.address, on_error="skip", timeout=2))
    with pytest.raises(fl.WaitTimeoutError, match="Input/output error"):
        next(batches)
    threading.Timer(0.1, (tmp_path / "outage").unlink).start()
    assert list(map(summary, batches)) == list(map(summary, load(8, 2)))
