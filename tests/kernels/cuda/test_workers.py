"""GPU workers, through the real service."""

import itertools
import os
import re
import subprocess

import pytest

import feedline as fl
import stand_in
from feedline_server.kernels.cuda import findings
from support import (
    COMMAND,
    ROOT,
    forever,
    patched,
    run_python,
    shared,
    summary,
    tinted_folder,
    torchrun,
    wait_until,
)

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
LARGE = [fl.ops.RandomResizedCrop(224), fl.ops.Normalize(0.5, 0.5)]


def first(count, batches):
    return list(map(summary, itertools.islice(batches, count)))


def devices_at(address):
    with fl.Admin(address) as admin:
        return sorted(worker["report"]["device"] for worker in admin.workers())


@pytest.mark.slow
@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(("device", "after"), [("cuda", "cuda"), ("auto", "cpu")])
def test_a_worker_runs_on_each_card_and_outlives_a_fault(servers, load, tmp_path, device, after):
    variables = stand_in.environment() | {"STAND_IN_FAILS_IF": str(tmp_path / "fail")}
    server = servers.serve("--device", device, env=variables)
    wait_until(lambda: devices_at(server.address) == ["cuda:0", "cuda:1"])
    before = set(server.children())
    (tmp_path / "fail").touch()
    ours, theirs = forever(load(26, 4, address=server.address)), forever(load(26, 4))
    assert first(400, ours) == first(400, theirs)
    wait_until(lambda: len(set(server.children()) - before) == 1)
    wait_until(lambda: [e.split(":")[0] for e in devices_at(server.address)] == [after, "cuda"])


@pytest.mark.slow
@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("device", "batches", "restarts"),
    [("auto", "fail", 0), ("auto", "hang", 0), ("cuda", "fail", 2)],
)
def test_a_card_that_passes_only_its_probe_is_given_up(
    servers, load, capfd, device, batches, restarts
):
    variables = stand_in.environment() | {"STAND_IN_BATCHES": batches}
    server = servers.serve("--device", device, "--workers=1", env=variables)
    wait_until(lambda: devices_at(server.address) == ["cuda:0"])
    ours, theirs = forever(load(26, 4, address=server.address)), forever(load(26, 4))
    assert first(20, ours) == first(20, theirs)
    wait_until(lambda: devices_at(server.address) == ["cpu"])
    logged = capfd.readouterr().err
    assert (logged.count("goes on with the CPU"), logged.count("starting it again")) == (
        1,
        restarts,
    )
    assert ("has not answered for" in logged) == (batches == "hang")


@pytest.mark.slow
@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("device", "local_rank", "contexts"),
    [("", 1, []), ("cuda", 1, [1]), ("auto", 1, [1]), ("cuda", 2, [0]), ("cuda:0", 1, [0])],
)
def test_a_private_server_takes_a_card_only_when_asked_and_then_its_ranks(
    folder, tmp_path, device, local_rank, contexts
):
    script = """
import sys, feedline as fl
pipeline = fl.Pipeline(fl.sources.ImageFolder(sys.argv[1]))
next(iter(fl.Loader(pipeline, 4, rank=0, world_size=1)))
"""
    (log := tmp_path / "log").touch()
    variables = os.environ | stand_in.environment() | {"STAND_IN_LOG": str(log)}
    variables |= {"FEEDLINE_DEVICE": device, "LOCAL_RANK": str(local_rank)}
    run_python(script, folder(26), env={name: each for name, each in variables.items() if each})
    assert list(map(int, re.findall(r"context (\d)", log.read_text()))) == contexts


@pytest.mark.slow
@pytest.mark.usefixtures("machine")
def test_each_cards_worker_is_divided_by_its_own_threads(servers, tmp_path):
    cores = "import joblib; joblib.cpu_count = lambda: 18\n"
    variables = patched(
        tmp_path, f"{cores}import runpy; runpy.run_path({stand_in.SITE + '/sitecustomize.py'!r})"
    )
    with fl.Admin(servers.serve("--device=cuda", env=variables).address) as admin:
        reports = [worker["report"] for worker in admin.workers()]
    found = sorted((each["device"], each["threads"]) for each in reports)
    assert found == [("cuda:0", 4), ("cuda:0", 5), ("cuda:1", 4), ("cuda:1", 5)]


@pytest.mark.slow
@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("batches_in_share", [0.7, 1.3, 2.6])
def test_buffers_are_pinned_once_however_small_a_ranks_share(
    servers, load, tmp_path, transport, batches_in_share
):
    size = int(batches_in_share * 4 / 3 * 4 * 3 * 224 * 224 * 4)
    (log := tmp_path / "log").touch()
    variables = stand_in.environment() | {"STAND_IN_LOG": str(log)}
    server = servers.serve("--device=cuda:0", "--buffer-bytes", size, env=variables)
    ours = forever(load(40, 4, LARGE, address=server.address, transport=transport))
    assert first(100, ours) == first(100, forever(load(40, 4, LARGE)))
    assert log.read_text().count("pinned") <= 4


@pytest.mark.slow
def test_with_no_gpu_cuda_exits_and_auto_says_so(servers, tmp_path, capfd):
    flags = ["serve", "--listen=127.0.0.1:0", "--data-root", tmp_path, "--device=cuda"]
    refused = subprocess.run([*COMMAND, *flags], env=NO_GPU, capture_output=True, text=True)
    assert refused.returncode == 1
    assert refused.stderr.startswith("Error: cannot use cuda: no ")
    servers.serve("--device=auto", "--log-level=info", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "using the CPU, not a GPU: no " in capfd.readouterr().err
    doctor = subprocess.check_output([*COMMAND, "doctor"], env=NO_GPU, text=True)
    assert "cpu            works" in doctor and "uses the CPU" in doctor


CUDA_13, CUDA_12 = "cupy-cuda13x", "cupy-cuda12x"


@pytest.mark.parametrize(
    ("driver", "packages", "remedy"),
    [
        ((13, 1), CUDA_13, None),
        ((13, 1), CUDA_12, None),
        ((11, 1), CUDA_12, "upgrade"),
        ((13, 0), CUDA_13, "CUDA_VISIBLE_DEVICES"),
        ((13, 1), "", '"cuda13" extra'),
        ((12, 1), CUDA_13, "wrong extra: run `pip uninstall cupy-cuda13x"),
        ((13, 1), f"{CUDA_12} {CUDA_13}", "wrong extra: run `pip uninstall cupy-cuda12x"),
    ],
)
def test_the_remedy_fits_the_machine(driver, packages, remedy):
    examined = findings.examine(findings.Driver(*driver), dict.fromkeys(packages.split(), "1"))
    remedies = [each.remedy for each in examined if each.remedy]
    assert remedy in remedies[0] if remedy else not remedies


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "memory"), [("shm", "1GiB"), ("grpc", "1GiB"), ("shm", "8MB")]
)
def test_a_gpu_worker_gives_the_cpus_bytes_across_a_kill(card, servers, load, transport, memory):
    server = servers.serve("--device=cuda:0", "--workers=1", "--gpu-memory", memory, env=card)
    batches = forever(load(40, 16, LARGE, address=server.address, transport=transport))
    head = first(3, batches)
    server.children()[0].kill()
    assert head + first(17, batches) == first(20, forever(load(40, 16, LARGE)))


@pytest.mark.slow
@pytest.mark.parametrize("photographs", ["made up", "real"])
def test_the_classifier_learns_through_gpu_workers(card, servers, tmp_path, photographs):
    data = shared("photos") if photographs == "real" else tinted_folder(tmp_path)
    address = servers.serve("--device=cuda:0", "--data-root", data, env=card).address
    script = ROOT / "examples/torch_classifier.py"
    printed = torchrun(1, script, data, "--device=cuda", FEEDLINE_ADDRESS=address, **card)
    accuracies = list(map(float, re.findall(r"accuracy (\S+)", printed)))
    assert accuracies[-1] > accuracies[0] + 0.1, printed
    assert set(devices_at(address)) == {"cuda:0"}
