"""Loaders that put their batches on the trainer's card."""

import collections
import itertools
import random
import threading

import numpy as np
import pytest
import torch

import feedline as fl
import stand_in
from feedline._frameworks.tensors import TorchUploader
from feedline.loader.device import CupyUploader
from feedline.loader.session import Session
from feedline.torch import DataLoader
from feedline_server.kernels.cuda import findings
from support import forever, summary, wait_until

LARGE = [fl.ops.RandomResizedCrop(224), fl.ops.Normalize(0.5, 0.5)]


def values_of(field):
    return getattr(field, "values", field)


def lagging_copies(loader, count):
    """The trainer's stream reads each batch only after the trainer has dropped it."""
    copies = [values_of(each["image"]).copy() for each in itertools.islice(forever(loader), count)]
    return [each.get().tobytes() if hasattr(each, "get") else each.tobytes() for each in copies]


@pytest.mark.slow
@pytest.mark.parametrize("ops", [LARGE, []])
def test_batches_are_whole_and_stay_so_while_the_card_lags(card, load, ops):
    on_card = load(26, 4, ops, device="cuda")
    assert not isinstance(values_of(next(iter(on_card))["image"]), np.ndarray)
    assert lagging_copies(on_card, 30) == lagging_copies(load(26, 4, ops), 30)


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["synchronize", "wait_event"])
def test_a_planted_missing_wait_is_caught(machine, load, monkeypatch, missing):
    def uploader(self, device):
        real(self, device)
        setattr(self._stream, missing, lambda *_: None)

    real = CupyUploader.__init__
    monkeypatch.setattr(CupyUploader, "__init__", uploader)
    ours = lagging_copies(load(26, 4, LARGE, device="cuda"), 30)
    assert ours != lagging_copies(load(26, 4, LARGE), 30)


def test_the_copying_thread_leaves_other_cards_alone(machine, load):
    machine.card = 1
    lagging_copies(load(26, 4, device="cuda:1"), 3)
    assert machine.contexts == {1}


def test_copying_a_step_ahead_keeps_every_rule_of_the_stream(card, load, monkeypatch):
    def on_host(batch):
        fields = {name: value.get() for name, value in batch.items()}
        return fl.Batch(fields, batch.ids, batch.valid, batch.epoch, batch.step, batch.weight)

    begun, begin = [], CupyUploader.begin
    monkeypatch.setattr(CupyUploader, "begin", lambda *given: begun.append(1) or begin(*given))
    ahead, plain = load(26, 4, device="cuda"), load(26, 4)
    batches = forever(ahead)
    wait_until(lambda: next(batches) and len(begun) == ahead.stats()["batches"] + 1)
    for loader in (ahead, plain):
        loader.set_epoch(2, step=3)
    for _ in range(3):
        assert [summary(on_host(batch)) for batch in ahead] == list(map(summary, plain))
        assert ahead.state_dict() == plain.state_dict()


class Parcel:
    """It moves itself, as a graph does."""

    def __init__(self, tensor):
        self.tensor, self.mover = tensor, None

    def to(self, device):
        moved = Parcel(self.tensor.to(device))
        moved.mover = threading.current_thread()
        return moved


@pytest.mark.usefixtures("torch_card")
def test_what_a_collate_fn_makes_is_copied_a_step_early_by_another_thread(load, monkeypatch):
    def collate(samples):
        images = torch.stack([each["image"] for each in samples])
        made.append(len(samples))
        return collections.UserDict(images=[images], parcel=Parcel(images), count=len(samples))

    made, copiers, copy = [], set(), TorchUploader._copy
    monkeypatch.setattr(
        TorchUploader, "_copy", lambda *given: (copiers.add(threading.get_ident()), copy(*given))
    )
    ours = load(26, 4, kind=DataLoader, collate_fn=collate, device="cuda")
    batches, plain = forever(ours), forever(load(26, 4, kind=DataLoader))

    def is_a_step_ahead():
        batch, expected = next(batches), next(plain)["image"]
        assert torch.equal(batch["images"][0].cpu(), expected) and batch["count"] == len(expected)
        assert torch.equal(batch["parcel"].tensor.cpu(), expected)
        assert batch["parcel"].mover is not threading.current_thread()
        return len(made) == ours.stats()["batches"] + 1

    wait_until(is_a_step_ahead)
    assert copiers and threading.get_ident() not in copiers


@pytest.mark.usefixtures("torch_card")
@pytest.mark.slow
def test_a_collate_fns_draws_and_errors_do_not_depend_on_when_a_batch_arrives(load, monkeypatch):
    def collate(samples):
        if len(samples) < 4:
            raise ValueError("a short batch")
        return torch.tensor([torch.rand(()), np.random.random(), random.random()])

    def draws():
        torch.manual_seed(0)
        batches = iter(load(26, 4, kind=DataLoader, collate_fn=collate, device="cuda"))
        drawn = [(*next(batches).tolist(), torch.rand(()).item()) for _ in range(6)]
        with pytest.raises(ValueError, match="a short batch"):
            next(batches)
        return drawn

    peek = Session.peek
    monkeypatch.setattr(Session, "peek", lambda session: wait_until(lambda: peek(session)))
    early = draws()
    monkeypatch.setattr(Session, "peek", lambda session: None)
    assert early == draws() and len(set(np.ravel(early))) == 24


@pytest.mark.skipif(bool(findings.driver()), reason="this machine has a driver")
@pytest.mark.parametrize("kind", [fl.Loader, DataLoader])
def test_a_trainer_with_no_gpu_is_told(load, kind):
    with pytest.raises(fl.SpecError, match="needs a GPU"):
        next(iter(load(9, 4, kind=kind, device="cuda")))


@pytest.mark.gpu
@pytest.mark.skipif(stand_in.is_active(), reason="torch's GPU calls need a card")
@pytest.mark.parametrize("kind", [fl.Loader, DataLoader])
@pytest.mark.parametrize("ops", [LARGE, []])
def test_torch_gets_its_batches_on_the_card_even_while_it_lags(load, kind, ops):
    busy, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in itertools.islice(forever(load(26, 4, ops, kind=kind, device="cuda")), 50):
        busy = busy @ busy / 4096  # So that the sum runs long after the batch was dropped.
        image = torch.from_dlpack(batch["image"][-1])
        assert image.is_cuda
        sums.append(image.double().sum())
    plain = itertools.islice(forever(load(26, 4, ops)), 50)
    expected = [batch["image"][-1].sum(dtype=np.float64) for batch in plain]
    np.testing.assert_allclose([each.item() for each in sums], expected, rtol=1e-9, atol=1e-6)
