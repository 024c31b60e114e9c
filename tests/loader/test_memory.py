import gc
import itertools
import os
import weakref
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline.loader.transport.memory import HELD_SEGMENTS, PrivateBuffers
from support import encode, forever, summary, wait_until, write_files

LARGE = [fl.ops.Resize((300, 300))]


@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("ops", [LARGE, []])
def test_batches_stay_valid_however_many_are_kept(load, ops, transport):
    loader = load(26, 2, ops, transport=transport)
    kept = [(batch, summary(batch)) for batch in itertools.islice(forever(loader), 120)]
    assert {each["transport"] for each in loader.stats()["workers"].values()} == {transport}
    loader.close()
    assert all(summary(batch) == before for batch, before in kept)
    again = itertools.islice(forever(load(26, 2, ops)), 120)
    assert list(map(summary, again)) == [before for _, before in kept]


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_one_view_keeps_its_bytes_and_can_be_written(load, transport):
    batches = forever(load(26, 2, LARGE, transport=transport))
    view = next(batches)["image"][1, 5:9].T
    view += 1
    expected = view.copy()
    for batch in itertools.islice(batches, 100):
        batch["image"][...] = 0
    np.testing.assert_array_equal(view, expected)


def test_private_memory_is_used_again_once_its_last_view_goes_and_little_is_kept():
    def memory_of(root):
        return weakref.ref(root.base.obj)

    buffers = PrivateBuffers()
    root = buffers.take(100)
    memory, view = memory_of(root), root[3:]
    del root
    other = buffers.take(100)
    assert not np.shares_memory(other, view)
    del view
    assert np.shares_memory(buffers.take(100), memory())

    roots = [buffers.take(100) for _ in range(20)]
    memories = list(map(memory_of, roots))
    del roots
    assert sum(each() is not None for each in memories) == HELD_SEGMENTS
    buffers.clear()
    assert all(each() is None for each in memories)


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_77_mb_batch_of_5_mb_samples_is_delivered(load, tmp_path, transport):
    pixels = np.random.default_rng(0).integers(0, 256, (1300, 1320, 3), np.uint8)
    write_files(tmp_path, dict.fromkeys((f"a/{n}.bmp" for n in range(15)), encode(pixels, "BMP")))
    (batch,) = load(tmp_path, 15, [], transport=transport)
    assert batch["image"].values.nbytes > 77e6
    assert all((image == pixels).all() for image in batch["image"])


@pytest.mark.slow
def test_a_small_budget_bounds_the_worker_and_changes_nothing(load, servers):
    server = servers.serve("--buffer-bytes", "2MB")
    loader = load(26, 2, LARGE, address=server.address)
    kept = list(itertools.islice(forever(loader), 40))
    assert list(map(summary, kept)) == list(
        map(summary, itertools.islice(forever(load(26, 2, LARGE)), 40))
    )
    (worker,) = server.children()
    assert sum(each.size for each in worker.memory_maps() if "memfd:feedline" in each.path) <= 3e6


def test_a_closed_loader_leaves_no_shared_memory_in_either_process(load, server):
    def segments(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memfd:feedline" in line}

    # Other tests in this process may still hold batches, so segments are told apart by inode.
    trainer, worker = os.getpid(), server.children()[0].pid
    others = segments(trainer)
    loader = load(26, 2, LARGE)
    batch = next(iter(loader))
    own = segments(trainer) - others
    assert own & segments(worker)
    loader.close()
    del batch
    gc.collect()
    assert segments(trainer) <= others
    wait_until(lambda: segments(worker) <= others)


@pytest.mark.parametrize("error", [fl.DataChangedError, fl.JobError, fl.SampleError])
def test_a_dropped_loader_is_freed_after_an_error(load, server, tmp_path, error):
    write_files(tmp_path, {"a/0.bmp": encode(np.zeros((4, 4, 3), np.uint8), "BMP")})
    if error is fl.SampleError:
        write_files(tmp_path, {"a/1.bmp": b"bad"})
    pipeline = fl.Pipeline(fl.sources.ImageFolder(tmp_path))
    loader = fl.Loader(pipeline, 1, address=server.address, job=tmp_path.name)
    len(loader)
    if error is fl.DataChangedError:
        write_files(tmp_path, {"a/0.bmp": b"other"})
    if error is fl.JobError:
        len(load(pipeline, 1, job=tmp_path.name))
    with pytest.raises(error):
        for _ in forever(loader):
            pass
    dropped = weakref.ref(loader)
    del loader
    gc.collect()
    assert dropped() is None


@pytest.mark.slow
def test_the_next_epoch_is_made_before_this_one_ends(load, servers):
    server = servers.serve()
    batches = iter(load(8, 4, address=server.address))
    next(batches)
    with fl.Admin(server.address) as admin:
        wait_until(lambda: admin.workers()[0]["report"]["samples"] > 8)


def test_a_batch_past_the_limit_is_refused(load):
    with pytest.raises(fl.SpecError, match="lower the batch size"):
        list(load(26, 26, [fl.ops.Resize((16_000, 16_000))]))
