import gc
import os
import shutil

import pytest

import stand_in
from feedline_server.kernels.choose import choose_backend
from feedline_server.kernels.cuda import findings


@pytest.fixture(autouse=True)
def _needs_a_gpu(request):
    if request.node.get_closest_marker("gpu") and (
        fault := findings.first_fault(findings.driver())
    ):
        (pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip)(fault)


@pytest.fixture
def machine(monkeypatch):
    """Puts this process on a fresh stand-in with two cards."""
    from stand_in import api, machine

    if not shutil.which("g++"):
        pytest.skip("running the kernels on the CPU needs g++")
    api.install(fresh := machine.Machine(), monkeypatch.setattr)
    monkeypatch.setattr(findings, "driver", lambda: findings.Driver(13, 2))
    yield fresh
    api.forget_streams()
    gc.collect()  # So that what is pinned is unpinned by the stand-in.


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    """The same tests run on the stand-in and on a GPU. Gives the variables for other processes."""
    if request.param == "gpu":
        return {}
    request.getfixturevalue("machine")
    return stand_in.environment()


@pytest.fixture
def _sends_every_image(card, monkeypatch):
    """So that noise, which no JPEG can hold, tests the card's resizing too."""
    from feedline_server.kernels.cuda import backend

    monkeypatch.setattr(backend, "is_worth_sending", lambda work: work.images.table[:, 0] > 0)


@pytest.fixture
def torch_card(card, monkeypatch):
    from feedline._frameworks import tensors
    from stand_in import for_torch

    if card:
        for_torch.install(tensors, monkeypatch.setattr)


@pytest.fixture
def backend(card, _sends_every_image):
    yield (made := choose_backend("cuda", 4 << 30, 1 << 30))
    vars(made).clear()  # pytest holds on to it until the stand-in has gone.
