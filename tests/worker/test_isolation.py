"""Whatever one job does on a worker, the others go on, and what it had comes back."""

import contextlib
import itertools
import logging
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline_server.system.context import Context
from feedline_server.usercode.policy import Call, Policy
from feedline_server.usercode.runner import Runner
from feedline_server.worker.service import Refusals
from support import (
    AUGMENT,
    before_each_read,
    command,
    encode,
    forever,
    has_ended,
    image_folder,
    patched,
    picture,
    summary,
    tar_file,
    totals,
    wait_until,
    write_files,
)


def troubled(folder, **arguments):
    return fl.Pipeline(fl.sources.Dataset("users_code:Troubled", folder=str(folder), **arguments))


def notes(folder, word=""):
    """The process that left each such note."""
    lines = (folder / "notes").read_text().splitlines() if (folder / "notes").exists() else []
    return [int(line.split()[1]) for line in lines if line.startswith(word)]


def all_ended(numbers):
    def is_gone(number):
        try:
            return has_ended(psutil.Process(number))
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, set(numbers)))


def timed_out(loader_with, cause, has_begun=lambda: True):
    """On a busy machine, a short wait may end before the code has come as far as its hang."""
    for timeout in (2, 5, 12, 28):
        loader = loader_with(timeout=timeout)
        with pytest.raises(fl.WaitTimeoutError) as raised:
            list(loader)
        if re.search(cause, str(raised.value)) and has_begun():
            return loader
        loader.close()
    pytest.fail(f"the error never named the cause: {raised.value}")


def epochs(loader, count=1):
    return [summary(batch) for _ in range(count) for batch in loader]


@pytest.mark.parametrize("how", ["sleeps", "holds the GIL", "stops"])
@pytest.mark.slow
def test_code_that_hangs_is_named_harms_no_other_job_and_leaves_no_process(load, tmp_path, how):
    expected = epochs(load(26, 4), 2)
    # More of them than the worker has threads.
    hanging = partial(load, troubled(tmp_path, how=how), 2, shuffle=False)
    stuck = [timed_out(hanging, r"Troubled\[1\] \(sample 1\)") for _ in range(3)]
    assert epochs(load(26, 4), 2) == expected
    assert len(epochs(load(26, 4, [*AUGMENT, fl.ops.Map("users_code:invert")]))) == 7
    assert not all_ended(notes(tmp_path, "daemon"))
    for loader in stuck:
        loader.close()
    wait_until(lambda: all_ended(notes(tmp_path)))


def test_a_map_that_hangs_names_the_file(load, folder):
    hanging = partial(load, 9, 3, [fl.ops.Map("users_code:hang_on_label_1")])
    assert timed_out(hanging, r"hang_on_label_1 .*c1/0000[345].jpg") is not None


def test_a_factory_that_hangs_is_ended_with_its_job(load, tmp_path):
    # The error is the same while its module is still being imported, before it leaves a note.
    hanging = partial(load, troubled(tmp_path, how="never loads"), 2)
    timed_out(hanging, "Troubled has been loading", lambda: notes(tmp_path))
    wait_until(lambda: all_ended(notes(tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "cause"),
    [("crashes", "Aborted"), ("debugs", r"breakpoint\(\)"), ("reads a line", "EOFError")],
)
def test_code_that_forks_and_then_fails_is_a_bad_sample(load, tmp_path, how, cause):
    with load(troubled(tmp_path, how=how), 2, shuffle=False) as loader:
        with pytest.raises(fl.SampleError, match=cause) as raised:
            next(iter(loader))
        assert raised.value.sample_id == 1
    wait_until(lambda: all_ended(notes(tmp_path)))


@pytest.mark.parametrize("how", ["forks", "forks and raises"])
def test_a_fork_that_comes_back_from_the_code_changes_no_sample(load, tmp_path, how):
    # So large that the next epoch, which has the same sample, is never made ahead.
    loader = load(troubled(tmp_path, how=how, size=100_000), 8, shuffle=False)
    batches = list(itertools.islice(loader, 50))
    assert [n for batch in batches for n in batch["x"][:, 0]] == list(range(400))
    assert len(notes(tmp_path, "sample-2 ")) == 1


@pytest.mark.slow
def test_the_time_of_a_running_subprocess_is_its_jobs(tmp_path):
    runner, context, charges = Runner(Policy(None), 1), Context(), []
    call = Call("users_code:Troubled", f'{{"folder": "{tmp_path}", "how": "spins in a child"}}')
    runner.open(call, context)
    context.charge, context.deadline_seconds = charges.append, 1e6
    with ThreadPoolExecutor() as pool, contextlib.closing(runner):
        pool.submit(runner.map, call, [1], np.arange(1), str, context)
        assert wait_until(lambda: sum(charges) > 2)


@pytest.mark.slow
def test_a_data_set_of_large_images_is_limited_by_what_is_delivered(load):
    source = fl.sources.Dataset("users_code:large_pictures", size=64)
    (batch,) = load(fl.Pipeline(source, AUGMENT), 64)
    assert batch["image"].shape == (64, 16, 16, 3)


def test_the_operator_is_told_the_cause_of_a_traceback():
    refusals = Refusals(logging.DEBUG)
    refusals.add("a", fl.SpecError("cannot load a:b:\n" + "  a frame\n" * 99 + "No module a\n"))
    assert [each.reason for each in refusals.recent()] == ["cannot load a:b: No module a"]


@pytest.mark.slow
def test_the_deadline_ends_one_sample_and_the_others_are_made(tmp_path):
    runner, context = Runner(Policy(None), 1), Context()
    call = Call("users_code:Troubled", f'{{"folder": "{tmp_path}", "how": "sleeps"}}')
    runner.open(call, context)
    context.deadline_seconds = 3
    outcomes, _ = runner.map(call, [0, 1, 2], np.arange(3), str, context)
    assert all_ended(notes(tmp_path, "daemon"))
    runner.close()
    assert [outcomes[0]["x"], outcomes[2]["x"]] == [0, 2]
    assert "was ended after 3 s" in outcomes[1]


@pytest.mark.slow
def test_a_sample_that_hangs_can_be_skipped(load, tmp_path):
    pipeline = troubled(tmp_path, how="sleeps")
    loader = load(pipeline, 50, shuffle=False, on_error="skip", timeout=5)
    assert [n for batch in loader for n in batch.ids] == [0, *range(2, 100)]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_code_that_hangs_does_not_outlive_its_server(servers, load, tmp_path, number):
    server = servers.serve("--allow-module=users_code")
    pipeline = troubled(tmp_path, how="holds the GIL")
    timed_out(partial(load, pipeline, 2, shuffle=False, address=server.address), "sample 1")
    assert not all_ended(notes(tmp_path, "daemon"))
    server.process.send_signal(number)
    wait_until(lambda: all_ended(notes(tmp_path)))


@pytest.mark.slow
def test_storage_that_hangs_holds_up_only_its_own_jobs(servers, load, tmp_path):
    is_stuck = "'stuck' in os.readlink(f'/proc/self/fd/{arguments[0]}') and time.sleep(1e6)"
    variables = patched(tmp_path, before_each_read(is_stuck))
    address = servers.serve("--threads=1", env=variables).address
    for number in range(6):
        stuck = load(image_folder(tmp_path / f"stuck{number}", 9), 3, address=address, timeout=1)
        with pytest.raises(fl.WaitTimeoutError):
            list(stuck)
    assert epochs(load(26, 4, address=address)) == epochs(load(26, 4))


@pytest.mark.slow
def test_a_jump_cancels_what_was_prefetched_and_keeps_the_stream(load, tmp_path):
    loader = load(troubled(tmp_path, seconds=0.06, size=10_000), 8)
    for epoch in range(6):
        loader.set_epoch(epoch)
        next(iter(loader))
        if not epoch:
            (first_link,) = loader._session._fetcher.links()
    assert loader._session._fetcher.links() == [first_link]
    # With nothing cancelled, the steps after each first one would be made too.
    assert len(notes(tmp_path, "sample")) < 16 + 6 * 8 * 2


@pytest.mark.slow
def test_a_factory_runs_once_in_each_child_however_many_jobs_and_ranks(load, ranks, tmp_path):
    folders = [write_files(tmp_path / str(n), {"notes": b""}) for n in range(4)]
    jobs = [ranks(2, troubled(each), 5) for each in folders]
    for _ in range(2):
        steps = zip(*itertools.chain(*jobs), strict=True)
        assert sum(len(batch.ids) for step in steps for batch in step) == 400
    for folder, loaders in zip(folders, jobs, strict=True):
        runs = notes(folder, "factory")
        assert len(runs) == len(set(runs))
        for loader in loaders:
            loader.close()
        wait_until(lambda: all_ended(runs))  # noqa: B023


@pytest.mark.slow
def test_thousands_of_files_take_few_descriptors_and_give_them_back(servers, load, tmp_path):
    for number in range(1200):
        members = {f"{number}.jpg": encode(picture(0)), f"{number}.bin": bytes(70_000)}
        tar_file(tmp_path / f"{number}.tar", members)
    server = servers.serve(prefix=["prlimit", "--nofile=1024:1024"])
    (worker,) = server.children()
    with load(26, 4, address=server.address) as loader:
        list(loader)
    wait_until(lambda: not totals(server.address, "jobs"))
    idle = worker.num_fds()
    pipeline = fl.Pipeline(fl.sources.WebDataset(tmp_path / "*.tar"), AUGMENT)
    with load(pipeline, 50, address=server.address) as loader:
        assert max(worker.num_fds() for _ in loader) < idle + 100
    wait_until(lambda: worker.num_fds() <= idle + 2)
    wait_until(lambda: not any(each.path.endswith(".index") for each in worker.memory_maps()))


@pytest.mark.slow
def test_a_worker_that_cannot_serve_is_left_out_and_the_operator_is_told(
    servers, load, tmp_path, caplog
):
    coordinator = servers.coordinator()
    servers.worker(coordinator, "right")
    expected = epochs(load(26, 4), 3)
    batches = forever(load(26, 4, address=coordinator.address, job="resnet"))
    head = [summary(next(batches))]
    flags = ("--coordinator", coordinator.address, "--name=elsewhere", "--data-root", tmp_path)
    servers.start("worker", *flags)
    head += map(summary, itertools.islice(batches, 20))
    assert head == expected

    wait_until(lambda: next(batches) and "elsewhere cannot serve this job" in caplog.text)
    listing = ("admin", "--address", coordinator.address, "workers")
    wait_until(lambda: "resnet" in (told := command(*listing).stdout) and "--data-root" in told)
    assert epochs(load(26, 4, address=coordinator.address), 3) == expected


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_keeping_labels_keeps_no_images(load, transport):
    def memory_behind(array):
        while isinstance(array.base, np.ndarray):
            array = array.base
        return array.nbytes

    for batch in load(26, 4, [fl.ops.Resize((64, 64))], transport=transport):
        assert memory_behind(batch["image"]) >= batch["image"].nbytes
        for small in (batch["label"], batch.ids, batch.valid):
            assert memory_behind(small) < 1000
