"""GPU workers and GPU trainers, through the real service."""

import itertools
import os
import subprocess

import numpy as np
import pytest

import feedline as fl
from direct import difference
from feedline.loader import loader as loader_module
from feedline.loader.upload import Uploader
from feedline.torch import DataLoader
from feedline_server.backends.cuda import findings
from support import COMMAND, forever, patched, summary, wait_until

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
LARGE = [fl.ops.RandomResizedCrop(224), fl.ops.Normalize(0.5, 0.5)]
# Gives the server two cards, which are the shim. A kernel fails once if the file "fail" exists.
TWO_CARDS = """
import os, sys, types
if sys.orig_argv[-1].endswith("worker.process") or "serve" in sys.orig_argv:
    from feedline_server.backends.cuda import findings, lane
    import host_lane
    findings.driver, findings.first_fault = lambda: findings.Driver(13, 2), lambda driver: None

    class Lane(host_lane.HostLane):
        def launch(self, *arguments):
            try:
                os.remove(os.path.join(os.path.dirname(__file__), "fail"))
            except FileNotFoundError:
                return super().launch(*arguments)
            raise lane.DeviceFailedError("an illegal address")

    sys.modules["feedline_server.backends.cuda.device"] = types.SimpleNamespace(
        Device=lambda *arguments, **named: host_lane.Card(os.environ["SHIM"]), DeviceLane=Lane
    )
"""


def test_a_worker_runs_on_each_card_and_a_fatal_error_restarts_it(servers, load, shim, tmp_path):
    server = servers.serve("--device", "auto", env=patched(tmp_path, TWO_CARDS) | {"SHIM": shim})
    with fl.Admin(server.address) as admin:
        wait_until(lambda: [w["report"]["device"] for w in admin.workers()] == ["cuda:0", "cuda:1"])
    expected = list(itertools.islice(forever(load(26, 4, address=server.address)), 400))
    for ours, theirs in zip(expected[:7], load(26, 4), strict=True):
        assert difference(ours["image"], theirs["image"]).max() <= 1
    before = set(server.children())
    (tmp_path / "fail").touch()
    again = itertools.islice(forever(load(26, 4, address=server.address)), 400)
    assert list(map(summary, again)) == list(map(summary, expected))
    wait_until(lambda: len(set(server.children()) - before) == 1)


def test_with_no_gpu_cuda_exits_and_auto_says_so(servers, tmp_path, capfd):
    flags = ["serve", "--listen=127.0.0.1:0", "--data-root", tmp_path, "--device=cuda"]
    refused = subprocess.run([*COMMAND, *flags], env=NO_GPU, capture_output=True, text=True)
    assert refused.returncode == 1
    assert refused.stderr.startswith("Error: cannot use cuda: no ")
    servers.serve("--device=auto", "--log-level=info", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "using the CPU, not a GPU: no " in capfd.readouterr().err
    doctor = subprocess.check_output([*COMMAND, "doctor"], env=NO_GPU, text=True)
    assert "cpu            works" in doctor and "uses the CPU" in doctor


CUDA_13 = "cupy-cuda13x nvidia-nvimgcodec-cu13 nvidia-nvjpeg"
CUDA_12 = "cupy-cuda12x nvidia-nvimgcodec-cu12 nvidia-nvjpeg-cu12"


@pytest.mark.parametrize(
    ("driver", "packages", "remedy"),
    [
        ((13, 1), CUDA_13, None),
        ((13, 1), CUDA_12, None),
        ((11, 1), CUDA_12, "upgrade"),
        ((13, 0), CUDA_13, "CUDA_VISIBLE_DEVICES"),
        ((13, 1), "nvidia-nvimgcodec-cu13", '"cuda13" extra'),
        ((13, 1), "cupy-cuda13x nvidia-nvimgcodec-cu13", '"cuda13" extra'),
        ((12, 1), CUDA_13, "wrong extra: run `pip uninstall cupy-cuda13x"),
        ((12, 1), f"{CUDA_12} nvidia-nvimgcodec-cu13", 'and not "server"'),
    ],
)
def test_the_remedy_fits_the_machine(driver, packages, remedy):
    examined = findings.examine(findings.Driver(*driver), dict.fromkeys(packages.split(), "1"))
    remedies = [each.remedy for each in examined if each.remedy]
    assert remedy in remedies[0] if remedy else not remedies


def test_copying_a_step_ahead_keeps_every_rule_of_the_stream(load, monkeypatch):
    begun = []

    class HostUploader(Uploader):
        _empty_like = staticmethod(np.empty_like)

        def _mark(self):
            begun.append(None)

        def _copy(self, pairs, after):
            for target, source in pairs:
                target[...] = source

    monkeypatch.setattr(loader_module, "CupyUploader", lambda device: HostUploader())
    ahead, plain = load(26, 4, [], device="cuda"), load(26, 4, [])
    batches = forever(ahead)
    wait_until(lambda: next(batches) and len(begun) == ahead.stats()["batches"] + 1)
    for loader in (ahead, plain):
        loader.set_epoch(2, step=3)
    for _ in range(3):
        assert list(map(summary, ahead)) == list(map(summary, plain))
        assert ahead.state_dict() == plain.state_dict()


@pytest.mark.skipif(bool(findings.driver()), reason="this machine has a driver")
@pytest.mark.parametrize("kind", [fl.Loader, DataLoader])
def test_a_trainer_with_no_gpu_is_told(load, kind):
    with pytest.raises(fl.SpecError, match="needs a GPU"):
        next(iter(load(9, 4, kind=kind, device="cuda")))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("transport", "memory"), [("shm", "1GiB"), ("grpc", "1GiB"), ("shm", "8MB")]
)
def test_a_gpu_worker_gives_the_same_bytes_across_a_kill(servers, load, transport, memory):
    server = servers.serve("--device=cuda:0", "--gpu-memory", memory)
    options = {"address": server.address, "transport": transport}
    expected = list(itertools.islice(forever(load(100, 32, LARGE, **options)), 60))
    for ours, theirs in zip(expected[:4], load(100, 32, LARGE), strict=True):
        assert difference(ours["image"], theirs["image"]).mean() <= 2 / 255 / 0.5
    batches = forever(load(100, 32, LARGE, **options))
    head = [summary(next(batches))]
    server.children()[0].kill()
    assert head + list(map(summary, itertools.islice(batches, 59))) == list(map(summary, expected))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [fl.Loader, DataLoader])
@pytest.mark.parametrize("ops", [LARGE, []])
def test_a_trainer_gets_its_batches_on_the_card_even_while_it_lags(load, kind, ops):
    import torch

    busy, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in itertools.islice(forever(load(26, 4, ops, kind=kind, device="cuda")), 50):
        busy = busy @ busy / 4096  # So that the sum runs long after the batch was dropped.
        image = torch.from_dlpack(batch["image"][-1])
        assert image.is_cuda
        sums.append(image.double().sum())
    plain = itertools.islice(forever(load(26, 4, ops)), 50)
    expected = [batch["image"][-1].sum(dtype=np.float64) for batch in plain]
    np.testing.assert_allclose([each.item() for each in sums], expected, rtol=1e-9, atol=1e-6)
