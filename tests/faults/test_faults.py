import contextlib
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import feedline as fl
from support import encode, forever, image_folder, patched, picture, summary, wait_until

both_transports = pytest.mark.parametrize("transport", ["shm", "grpc"])


@pytest.mark.slow
@both_transports
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_one_of_two_workers_is_lost(servers, checked, transport, number):
    server = servers.serve("--workers", 2)
    loader, go_on = checked(server.address, transport=transport)
    wait_until(lambda: go_on(5) and len(loader.stats()["workers"]) == 2)
    server.children()[0].send_signal(number)
    go_on(150)


@pytest.mark.slow
@both_transports
def test_the_only_worker_is_restarted_with_the_coordinator_down(servers, checked, transport):
    coordinator = servers.coordinator()
    worker = servers.worker(coordinator, "w")
    _, go_on = checked(coordinator.address, transport=transport)
    go_on(3)
    coordinator.kill()
    go_on()
    worker.children()[0].kill()
    go_on()


@pytest.mark.slow
def test_a_frozen_worker_is_dropped_and_returns(servers, checked):
    server = servers.serve()
    _, go_on = checked(server.address)
    go_on(3)
    (worker,) = server.children()
    worker.suspend()
    with fl.Admin(server.address) as admin:
        wait_until(lambda: not admin.workers())
        worker.resume()
        wait_until(admin.workers)
    go_on()


@pytest.mark.slow
def test_with_no_worker_the_loader_says_what_it_waited_for(servers, load):
    coordinator = servers.coordinator()
    loader = load(26, 4, address=coordinator.address, timeout=1.5)
    with pytest.raises(fl.WaitTimeoutError, match=r"waited 1\.5 s for a worker"):
        len(loader)
    worker = servers.worker(coordinator, "only")
    len(loader)
    worker.kill()
    batches = iter(loader)
    with pytest.raises(fl.WaitTimeoutError, match="step 0 of epoch 0: worker only"):
        next(batches)
    servers.worker(coordinator, "another")
    assert list(map(summary, batches)) == list(map(summary, load(26, 4)))


@pytest.mark.parametrize("keeps_state", [True, False])
@pytest.mark.slow
def test_the_sidecar_restarts_while_the_trainer_holds_batches(
    servers, checked, tmp_path, keeps_state
):
    state = ["--state", tmp_path / "state"] if keeps_state else []
    server = servers.serve(*state, listen=f"unix:{tmp_path}/s")
    ranks = [checked(server.address, rank=rank, world_size=2, job="j")[1] for rank in range(2)]
    held = [(batch, summary(batch)) for go_on in ranks for batch in go_on(3)]
    server.kill()
    server.start()
    for go_on in ranks:
        go_on()
    assert all(summary(batch) == before for batch, before in held)


@pytest.mark.slow
def test_data_that_changed_during_a_restart_is_an_error(servers, load, tmp_path):
    server = servers.serve()
    batches = forever(load(image_folder(tmp_path, 8), 4, address=server.address))
    next(batches)
    server.kill()
    os.utime(tmp_path / "c0" / "00000.jpg", (1, 1))
    server.start()
    with pytest.raises(fl.DataChangedError):
        wait_until(lambda: not next(batches))


def live_ranks(admin):
    with contextlib.suppress(fl.UnavailableError):
        return [r["rank"] for job in admin.jobs() for r in job["ranks"] if r["progress"]["samples"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "keeps_state"),
    [("sqlite", True), ("etcd", True), ("sqlite", False)],
    indirect=["state"],
)
def test_moves_outlive_the_coordinator(servers, ranks, state, keeps_state):
    coordinator = servers.coordinator(*(["--state", state] if keeps_state else []))
    servers.workers(coordinator, "a", "b")
    options = {"address": coordinator.address, "job": "j", "num_shards": 4, "max_batch_size": 6}
    loaders = ranks(2, 26, 4, **options)
    with fl.Admin(coordinator.address) as admin:
        assert [sum(len(batch.ids) for batch in each) for each in loaders] == [13, 13]
        admin.reassign("j", 1, rank=0)
        admin.reassign("j", 3, worker="b")
        admin.drain("a")
        before = admin.assignment("j")
        coordinator.kill()
        for _ in range(3):
            assert [sum(len(batch.ids) for batch in each) for each in loaders] == [20, 6]
        coordinator.start()
        wait_until(lambda: live_ranks(admin) == [0, 1])
        after = admin.assignment("j")
        assert after == before if keeps_state else after["moves"] == before["moves"]
        admin.rebalance("j")
        assert [sum(len(batch.ids) for batch in each) for each in loaders] == [13, 13]


@contextlib.contextmanager
def idle_rank(address, folder):
    """Rank 1 of job "j", in a process of its own, holding a batch."""
    code = """
import sys, feedline as fl
from support import AUGMENT
pipeline = fl.Pipeline(fl.sources.ImageFolder(sys.argv[2]), AUGMENT)
options = dict(rank=1, world_size=2, job="j", max_batch_size=8, address=sys.argv[1])
loader = fl.Loader(pipeline, 4, **options)
batch = next(iter(loader))
print(flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, address, folder], **pipes) as process:
        process.stdout.readline()
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("coordinator_dies", [False, True])
def test_a_move_that_is_cut_short_changes_nothing(servers, load, folder, state, coordinator_dies):
    coordinator = servers.coordinator("--state", state)
    servers.worker(coordinator, "w")
    loader = load(
        26, 4, address=coordinator.address, rank=0, world_size=2, job="j", max_batch_size=8
    )
    len(loader)
    with (
        idle_rank(coordinator.address, folder(26)) as other,
        fl.Admin(coordinator.address) as admin,
    ):
        before = admin.assignment("j")
        other.suspend()

        def kill_once_fenced():
            wait_until(lambda: loader._session._membership.ownership.fence)
            coordinator.kill()
            coordinator.start()

        killer = threading.Thread(target=kill_once_fenced if coordinator_dies else None)
        killer.start()
        with pytest.raises(fl.UnavailableError if coordinator_dies else fl.RefusedError):
            admin.reassign("j", 1, rank=0)
        assert sum(len(batch.ids) for batch in loader) == 13
        killer.join()
        wait_until(lambda: live_ranks(admin))
        assert admin.assignment("j") == before


@pytest.mark.slow
def test_a_dead_trainers_memory_and_job_are_reclaimed(servers, folder):
    server = servers.serve()
    (worker,) = server.children()

    def segments():
        return [each for each in worker.memory_maps() if "memfd:feedline" in each.path]

    with fl.Admin(server.address) as admin:
        with idle_rank(server.address, folder(26)):
            assert segments() and admin.jobs()
        wait_until(lambda: not segments() and not admin.jobs())


CRASHING_DECODER = """
import ctypes, os, resource, sys
from PIL import BmpImagePlugin

def load(image):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(os.path.join(os.path.dirname(__file__), "crashes"), "a") as log:
        print(sys.orig_argv[-1], file=log)
    ctypes.string_at(0)

BmpImagePlugin.BmpImageFile.load = load
"""


@pytest.mark.slow
def test_a_sample_that_crashes_the_decoder_is_found(servers, load, tmp_path):
    data = image_folder(tmp_path / "data", 60)
    (data / "c1" / "00030.jpg").write_bytes(encode(picture(0), "BMP"))
    server = servers.serve("--workers", 3, env=patched(tmp_path, CRASHING_DECODER))

    def workers_lost():
        return (tmp_path / "crashes").read_text().count("worker")

    with load(data, 4, address=server.address, on_error="skip") as loader:
        assert [sum(len(batch.ids) for batch in loader) for _ in range(3)] == [59] * 3
        lost = workers_lost()
        assert [sum(len(batch.ids) for batch in loader) for _ in range(20)] == [59] * 20
        # At worst each worker had already been asked for it, in an epoch of its own.
        assert workers_lost() == lost <= 3
    with pytest.raises(fl.SampleError, match=r"00030\.jpg.*crashes"):
        list(load(data, 4, address=server.address))


DIES_ONCE_IN_THE_HANDOVER = """
import os, pathlib, threading
from feedline_server.worker.handover import Handover
from feedline.wire import local
real, mark = Handover.ticket, pathlib.Path(__file__).with_name("died")

def ticket(self, attach):
    if not mark.exists():
        mark.touch()
        # As in a kill, but the Unix socket is sure to go before the gRPC connection.
        threading.Timer(0.2, os._exit, [1]).start()
        attach = local.Pipe.close
        if {before_the_connection}:
            self.address += b"gone"
    return real(self, attach)

Handover.ticket = ticket
"""


@pytest.mark.slow
@pytest.mark.parametrize("before", [True, False])
def test_a_worker_that_dies_handing_over_its_memory_is_waited_for(servers, load, tmp_path, before):
    code = DIES_ONCE_IN_THE_HANDOVER.format(before_the_connection=before)
    server = servers.serve(env=patched(tmp_path, code))
    ours = load(26, 4, address=server.address, transport="shm")
    assert list(map(summary, ours)) == list(map(summary, load(26, 4)))
    assert (tmp_path / "died").exists()


@pytest.mark.slow
def test_memory_that_stays_out_of_reach_is_an_error(servers, load, tmp_path):
    code = DIES_ONCE_IN_THE_HANDOVER.format(before_the_connection=True)
    server = servers.serve(env=patched(tmp_path, code + "os._exit = lambda status: None"))
    with pytest.raises(fl.SpecError, match="cannot reach the memory"):
        list(load(26, 4, address=server.address, transport="shm"))
