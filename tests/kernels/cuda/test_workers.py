"""GPU workers, through the real service."""

import itertools
import os
import re
import subprocess

import pytest

import feedline as fl
import stand_in
from feedline_server.kernels.cuda import findings
from support import COMMAND, ROOT, forever, shared, summary, tinted_folder, torchrun, wait_until

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
LARGE = [fl.ops.RandomResizedCrop(224), fl.ops.Normalize(0.5, 0.5)]


def first(count, batches):
    return list(map(summary, itertools.islice(batches, count)))


@pytest.mark.slow
@pytest.mark.usefixtures("machine")
def test_a_worker_runs_on_each_card_and_a_fatal_error_restarts_it(servers, load, tmp_path):
    variables = stand_in.environment() | {"STAND_IN_FAILS_IF": str(tmp_path / "fail")}
    server = servers.serve("--device", "auto", env=variables)
    with fl.Admin(server.address) as admin:
        wait_until(lambda: [w["report"]["device"] for w in admin.workers()] == ["cuda:0", "cuda:1"])
    before = set(server.children())
    (tmp_path / "fail").touch()
    ours, theirs = forever(load(26, 4, address=server.address)), forever(load(26, 4))
    assert first(400, ours) == first(400, theirs)
    wait_until(lambda: len(set(server.children()) - before) == 1)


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
    server = servers.serve("--device=cuda:0", "--gpu-memory", memory, env=card)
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
    printed = torchrun(1, script, data, FEEDLINE_ADDRESS=address)
    accuracies = list(map(float, re.findall(r"accuracy (\S+)", printed)))
    assert accuracies[-1] > accuracies[0] + 0.1, printed
    with fl.Admin(address) as admin:
        assert [worker["report"]["device"] for worker in admin.workers()] == ["cuda:0"]
