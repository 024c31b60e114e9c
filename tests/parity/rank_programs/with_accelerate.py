import itertools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, DataLoaderConfiguration, DistributedType
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, PartialState
from torch.distributed.device_mesh import init_device_mesh

import feedline as fl
import feedline.torch
from common import EVEN, PHASE, ROOT, SIZE, die, evenly, pipeline, points, report, rows, weights_of
from feedline.huggingface import DataLoader

EPOCHS, FIELDS = 2, ["x", "label", "ids"]


def train(name, loader, dies_at=None, resumes=False, skips=False, drops=0.5):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 8), torch.nn.Dropout(drops), torch.nn.Linear(8, 3)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(loader) // 2)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    rates, first_epoch, done = [], 0, 0
    if resumes:
        accelerator.load_state(ROOT / "state")
        first_epoch, done = 1, 2
    for epoch in range(first_epoch, EPOCHS):
        loader.set_epoch(epoch)
        batches = accelerator.skip_first_batches(loader, done) if skips else loader
        for step, batch in enumerate(batches, done):
            with accelerator.accumulate(model):
                loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"])
                accelerator.backward(loss)
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            rates.append([*schedule.get_last_lr(), accelerator.sync_gradients])
            if (epoch, step) == dies_at:
                accelerator.save_state(ROOT / "state")
                die()
    report(accelerator.process_index, **{name: weights_of(model), f"{name}_rates": rates})
    return weights_of(model), rates


def gathered(batches):
    return [n for batch in batches for n in accelerator.gather_for_metrics(batch["ids"]).tolist()]


def ours(**options):
    return DataLoader(points(), 8, fields=FIELDS, **options)


def shared_as_by_accelerate(axis, kind):
    """The state is made up, as DeepSpeed needs a GPU. Its loaders are Accelerate's own."""
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
    sizes = SimpleNamespace(**{"tp_size": 1, "cp_size": 1, "sp_size": 1, f"{axis}_size": 2})
    state = {"distributed_type": kind, "parallelism_config": sizes}
    with (
        mock.patch.dict(AcceleratorState._shared_state, state),
        mock.patch.dict(PartialState._shared_state, distributed_type=kind),
    ):
        theirs = prepare_data_loader(
            torch.utils.data.DataLoader(rows(EVEN), 8), torch_device_mesh=mesh
        )
        loaders = (
            accelerator.prepare_data_loader(DataLoader(evenly(), 8, False, fields=FIELDS)),
            theirs,
        )
        return [[batch["ids"].tolist() for batch in each] for each in loaders]


def sampled(kind, data, **options):
    """Each rank has another seed, and the samples do not fill the last step."""
    weights, generator = range(1, SIZE + 1), torch.Generator().manual_seed(rank)
    sampler = torch.utils.data.WeightedRandomSampler(weights, 37, generator=generator)
    loader = accelerator.prepare(kind(data, 8, sampler=sampler, **options))
    own = [batch["ids"].tolist() for _ in range(2) for batch in loader]
    return own, len(loader), gathered(accelerator.skip_first_batches(loader, 1))[:16]


accelerator = Accelerator(cpu=True)
rank, saved = accelerator.process_index, feedline.torch.DataLoader(points(), 8, fields=["ids"])
if PHASE != "second":
    loaders = DataLoader(evenly(), 8, False), torch.utils.data.DataLoader(rows(EVEN), 8)
    report(rank, **{f"parity_{PHASE}": [train("parity", each, drops=0) for each in loaders]})
if PHASE == "alone":
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(points(), 5, fields=FIELDS))
    accelerator.load_state(ROOT / "resized")
    report(rank, after=gathered(loader))
elif PHASE == "first":
    saving = Accelerator(cpu=True)
    report(rank, before=gathered(itertools.islice(kept := saving.prepare(ours()), 2)))
    saving.save_state(ROOT / "resized")
    kinds = [("tp", DistributedType.MULTI_CPU), ("cp", DistributedType.MULTI_CPU)]
    kinds += [("tp", DistributedType.DEEPSPEED), ("sp", DistributedType.DEEPSPEED)]
    report(rank, parallel=[shared_as_by_accelerate(*each) for each in kinds])
    with pytest.raises(fl.SpecError, match=r"feedline\.huggingface"):
        accelerator.prepare(saved)
    with mock.patch.dict(os.environ, FEEDLINE_ADDRESS=""):
        own = DataLoader(rows(), 8)
        report(rank, unprepared=[n for batch in own for n in batch["ids"].tolist()])
        report(rank, prepared=gathered(accelerator.prepare(own)), prepared_steps=len(own))
    for size in (SIZE, 64, 59, 3):
        part = DataLoader(points().source.take(size), 8, False, fields=["ids"])
        report(rank, **{f"gathered{size}": gathered(accelerator.prepare(part))})
    budgeted = accelerator.prepare(DataLoader(pipeline("tokens"), batch_budget=30, fields=["ids"]))
    report(rank, budgeted=[batch["ids"].tolist() for batch in budgeted], steps=len(budgeted))
    theirs = sampled(torch.utils.data.DataLoader, rows())
    report(rank, sampled=[sampled(DataLoader, points(), fields=FIELDS), theirs])
    listed = DataLoader(points(), batch_sampler=[[5, 1], [1, 2], [9, 8]], fields=FIELDS)
    report(rank, listed=gathered(accelerator.prepare(listed)))
    skipped = accelerator.skip_first_batches(accelerator.prepare(ours(shuffle=False)), 3)
    report(rank, skipped=gathered(skipped))
    splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    report(rank, split=[len(batch["ids"]) for batch in splitting.prepare(ours())])
    next(batches := iter(saved))
    dcp.save({"loader": saved}, checkpoint_id=ROOT / "dcp")
    report(rank, rest=[batch["ids"].tolist() for batch in batches])
    train("torchs", torch.utils.data.DataLoader(rows(), 8))
    train("unbroken", ours())
    train("killed", ours(), dies_at=(1, 1))
else:
    dcp.load({"loader": saved}, checkpoint_id=ROOT / "dcp")
    report(rank, rest_again=[batch["ids"].tolist() for batch in saved])
    train("resumed", ours(), resumes=True)
    train("skipping", ours(), resumes=True, skips=True)
