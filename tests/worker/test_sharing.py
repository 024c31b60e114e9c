"""Jobs with the same pipeline and seed."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.v1 import worker_pb2 as pb
from feedline.wire import layout
from feedline_server.system.context import Context
from feedline_server.worker.sharing import Sharing
from support import coco_file, forever, image_folder, summary, totals, wait_until, write_files


def in_step(loaders, steps):
    """Each one's batches. They scribble on them, which must not show in the others'."""
    streams, seen = list(map(forever, loaders)), [[] for _ in loaders]
    for _, (stream, batches) in itertools.product(range(steps), zip(streams, seen, strict=True)):
        batches.append(summary(batch := next(stream)))
        getattr(batch["image"], "values", batch["image"])[:] = 0
    return seen


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.parametrize("workers", [1, 2])
def test_a_sweep_makes_most_steps_once(servers, load, workers):
    address = servers.serve(f"--workers={workers}").address
    transports = ("shm", "shm", "grpc", "grpc")
    loaders = [load(512, 64, address=address, transport=each) for each in transports]
    assert in_step(loaders, 200) == in_step([load(512, 64)], 200) * 4
    wait_until(lambda: totals(address, "samples") >= 4 * 200 * 64)
    assert totals(address, "shared_samples") > 0.65 * totals(address, "samples")


@pytest.mark.slow
@pytest.mark.parametrize("last_batch", ["partial", "pad"])
def test_ragged_fields_and_bad_samples_are_shared_whole(servers, load, tmp_path, last_batch):
    source = coco_file(tmp_path, [[(1, 2, 20, 20)] * (n % 3) for n in range(23)])
    write_files(tmp_path, {"7.jpg": b"no"})
    pipeline, address = fl.Pipeline(source, [fl.ops.RandomIoUCrop()]), servers.serve().address
    options = {"on_error": "skip", "last_batch": last_batch}
    loaders = [load(pipeline, 4, address=address, **options) for _ in range(3)]
    assert in_step(loaders, 120) == in_step([load(pipeline, 4, **options)], 120) * 3
    assert [each.stats()["skipped"] for each in loaders] == [20] * 3
    wait_until(lambda: totals(address, "shared_samples"))


@pytest.mark.slow
def test_jobs_that_differ_in_anything_get_their_own(servers, load, tmp_path):
    address = servers.serve().address
    other = write_files(
        image_folder(tmp_path, 26), {"c0/00000.jpg": (tmp_path / "c0/00001.jpg").read_bytes()}
    )
    changes = [{}, {"seed": 1}, {"batch_size": 5}, {"last_batch": "pad"}, {"data": other}]
    changes += [{"ops": [fl.ops.RandomResizedCrop(16)]}]
    changes += [{"rank": rank, "world_size": 2, "batch_size": 2} for rank in range(2)]
    jobs = [{"data": 26, "batch_size": 4} | change for change in changes]
    together = in_step([load(**job, address=address) for job in jobs], 30)
    assert together == [in_step([load(**job)], 30)[0] for job in jobs]


@pytest.mark.slow
def test_a_dataset_that_was_loaded_from_other_data_is_not_shared(servers, load, tmp_path):
    address, streams = servers.serve("--allow-module=users_code", "--threads=1").address, []
    pipeline = fl.Pipeline(fl.sources.Dataset("users_code:table", path=f"{tmp_path}/a.npy"))
    for value in (1, 2):
        np.save(tmp_path / "a.npy", [value] * 64)
        streams.append(forever(load(pipeline, 8, address=address)))
        next(streams[-1])
    assert {tuple(next(each)["x"].max() for each in streams) for _ in range(400)} == {(1, 2)}


@pytest.mark.slow
def test_a_stalled_or_closed_job_holds_no_other_back(servers, load):
    address = servers.serve("--buffer-bytes=1MB").address
    stalled, closed, running = (load(26, 4, address=address) for _ in range(3))
    (expected,) = in_step([load(26, 4)], 700)
    in_step([stalled, closed], 7)
    closed.close()
    assert in_step([running], 700) == [expected]
    assert in_step([stalled], 693) == [expected[7:]]


def counting(made, size=1):
    def make(request, allocate, context):
        made.extend(request.bounds[:-1])
        values = np.repeat(
            np.array(request.bounds[:-1])[:, None] + 1000 * request.epoch, size, axis=1
        )
        packed = layout.pack({"x": values}, allocate)
        rows = [1] * len(values)
        return pb.BatchResponse(
            rows=rows, columns=packed.columns, size=len(packed.buffer)
        ), packed.buffer

    return make


def ask_for(make, first, count=1, epoch=0):
    request = pb.BatchRequest(epoch=epoch, bounds=range(first, first + count + 1))
    response, buffer = make(request, lambda size: np.empty(size, np.uint8), Context())
    return layout.unpack(buffer, response.columns)["x"][:, 0].tolist()


@given(st.lists(st.tuples(*map(st.integers, (0, 0, 1, 0), (2, 12, 5, 1))), max_size=40))
def test_any_order_of_asks_gets_what_it_asked_for(asks):
    sharing = Sharing(2000)
    with contextlib.ExitStack() as stack:
        makers = [stack.enter_context(sharing.among("r", counting([]))) for _ in range(3)]
        for member, first, count, epoch in asks:
            expected = [1000 * epoch + step for step in range(first, first + count)]
            assert ask_for(makers[member], first, count, epoch) == expected


def test_a_slow_job_is_owed_only_so_much_and_the_others_still_share():
    sharing, made = Sharing(100 * 8000), []
    with contextlib.ExitStack() as stack:
        slow, *fast = (
            stack.enter_context(sharing.among("r", counting(made, 1000))) for _ in range(3)
        )
        ask_for(slow, 0)
        for step, make in itertools.product(range(500), fast):
            ask_for(make, step)
        assert len(made) == 502
        for step in range(1, 500):
            ask_for(slow, step)
    assert len(made) == 502 + 499 - 75


def test_a_makers_failure_is_not_that_of_the_job_that_waits_for_it():
    sharing, making, waiting = Sharing(1 << 20), threading.Event(), threading.Event()

    def failing(request, allocate, context):
        making.set()
        waiting.wait()
        raise MemoryError

    with (
        sharing.among("r", failing) as first,
        sharing.among("r", counting([])) as second,
        ThreadPoolExecutor() as pool,
    ):
        ask_for(second, 0)
        failed = pool.submit(ask_for, first, 1, 2)
        making.wait()
        got = pool.submit(ask_for, second, 1, 3)
        wait_until(lambda: not sharing._members[1].owed)
        waiting.set()
        assert (got.result(), type(failed.exception())) == ([1, 2, 3], MemoryError)


@pytest.mark.slow
def test_replicas_cost_one_decode_from_their_first_step(servers, ranks):
    address = servers.serve().address
    streams = [each.stream() for each in ranks(3, 400, 4, replicas=3, address=address)]
    for _ in range(5):
        assert len({str(summary(next(each))) for each in streams}) == 1

    def made_once():
        shared, samples = totals(address, "shared_samples"), totals(address, "samples")
        return samples >= 60 and samples - shared < 0.45 * samples

    wait_until(made_once)
