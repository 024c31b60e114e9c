import itertools
import json
import os

import torch
import torch.distributed as dist
from torch.utils import data

import feedline as fl
from common import EVEN, PHASE, ROOT, die, evenly, pipeline, points, report, rows
from feedline.torch import DataLoader

dist.init_process_group("gloo")
rank = dist.get_rank()


def losses(loader, stops_after=None):
    """Of two epochs. At the stop, all is made anew from what was saved."""

    def made():
        torch.manual_seed(0)
        return torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 3)), loader()

    (model, batches), seen = made(), []
    while len(seen) < 2 * len(batches):
        for batch in batches:
            model.zero_grad()
            (
                loss := torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"])
            ).backward()
            torch.optim.SGD(model.parameters(), 0.5).step()
            seen.append(loss.item())
            if len(seen) == stops_after:
                break
        if len(seen) == stops_after:
            states, (model, batches) = (model.state_dict(), batches.state_dict()), made()
            model.load_state_dict(states[0]), batches.load_state_dict(states[1])
    return seen


def error_of(loader, before_epoch=lambda loader, epoch: None, epochs=2):
    """Steps together with the other rank, as training does. Gives this rank's JobError."""
    error = None
    with loader:
        for epoch in range(epochs):
            before_epoch(loader, epoch)
            batches = iter(loader)
            for _ in range(9):
                try:
                    next(batches, None)
                except fl.JobError as raised:
                    error = str(raised)
                dist.barrier()
    return error


def usual(source=None, batch_size=4, **options):
    return fl.Loader(source or points(), batch_size, **options)


def on_one_rank(action, in_epoch=0):
    return lambda loader, epoch: rank == 0 and epoch == in_epoch and action(loader)


def preview_then_name(loader, epoch):
    if rank == 0 and epoch == 0:
        list(itertools.islice(loader, 5))
    loader.set_epoch(epoch + 3)


def trained(loader, epochs=2):
    """With one collective call for each batch, as under DDP. Gives any rank's JobError."""
    errors = [None, None]
    for _ in range(epochs):
        batches = iter(loader)
        while not any(errors):
            error = None
            try:
                if next(batches, None) is None:
                    break
            except fl.JobError as raised:
                error = str(raised)
            dist.all_gather_object(errors, error)
    return next(filter(None, errors), None)


def alone(loader, use=list, waits=False):
    if rank == 0:
        use(loader)
    if waits:
        dist.barrier()
    return loader


def peek(loader):
    return next(iter(loader))


def sampled(source=None, batch_size=4, **options):
    sampler = data.DistributedSampler(range(65), **options)
    return DataLoader(source or points(), batch_size, sampler=sampler)


def in_epoch(loader, epoch):
    loader.set_epoch(epoch)
    return loader


def drawn():
    """For each fault, the words that its error must have, and the error."""
    source, ids = points().source, [*range(65)]
    packed = fl.sources.Packed(pipeline("tokens").source, 8, seed=rank)
    return [
        ("in the source's seed", trained(usual(fl.Pipeline(source.split([0.9, 0.1], rank)[0])))),
        ("in the source's seed", trained(usual(fl.Pipeline(packed)))),
        ("select", trained(usual(fl.Pipeline(source.select(ids[rank:] + ids[:rank]))))),
        ("in seed", trained(sampled(seed=rank))),
        ("has gone on from", trained(alone(sampled(), lambda each: each.set_epoch(5)))),
        ("has gone on from", trained(alone(sampled(), lambda each: each.set_epoch(0, 3)))),
        ("has gone on from", trained(alone(usual()))),
        ("has gone on from", trained(alone(usual(), waits=True))),
        ("has gone on from", trained(in_epoch(usual(batch_size=40), rank), 8)),
        ("in seed", trained(usual(batch_size=40, seed=rank), 6)),
        ("in seed", trained(in_epoch(alone(usual(seed=rank), waits=True), 0))),
    ]


def untroubled():
    found = [
        trained(sampled()),
        trained(sampled(seed=rank, shuffle=False)),
        trained(sampled(seed=rank, num_replicas=1, rank=0)),
        trained(sampled([points(), evenly()][rank], 40, seed=rank), 6),
        trained(alone(usual(shuffle=False))),
        trained(in_epoch(usual(shuffle=False), rank)),
        trained(in_epoch(alone(usual()), 0)),
        trained(in_epoch(alone(usual(batch_size=40), peek), 3), 6),
        trained(one_step := alone(usual(batch_size=40), peek), 6),
    ]
    assert one_step.epoch == 6
    # A Loader that one rank has used is not paired with the next, whichever rank gets there first.
    for waits in (False, True):
        alone(usual(), waits=waits)
        found.append(trained(in_epoch(usual(), 5)))
        alone(usual(), waits=waits)
        found.append(trained(usual(batch_size=40), 3))
    shared = usual(batch_size=40)
    if rank == 1:
        peek(shared)
    dist.barrier()
    alone(usual())
    found.append(trained(shared, 3))
    return found


def errors():
    found = {
        "seed": error_of(usual(seed=rank)),
        "global_batch_size": error_of(usual(batch_size=4 + rank)),
        "pipeline": error_of(usual([points(), evenly()][rank], job="named", address="")),
        "position": error_of(usual(), on_one_rank(lambda loader: loader.set_epoch(0, 3))),
        "late": error_of(usual(), on_one_rank(lambda loader: loader.set_epoch(9), 5), 7),
        "repeated": error_of(usual(), on_one_rank(lambda loader: loader.set_epoch(0), 1)),
        "left": error_of(usual(), on_one_rank(lambda loader: list(itertools.islice(loader, 3)))),
        "data": error_of(DataLoader(data.Subset(rows(), range(rank, EVEN, 2)), 2, True)),
    }
    harmless = [
        error_of(usual()),
        error_of(usual(), on_one_rank(lambda loader: next(iter(loader)))),
        error_of(usual(), preview_then_name),
        error_of(usual(seed=rank, world_size=1)),
        error_of(usual([points(), evenly()][rank])),
        error_of(DataLoader(points(), 4, sampler=range(rank, EVEN, 2), seed=rank)),
    ]
    if rank == 0:  # Only this rank uses this one, and it must not upset the pairs after it.
        list(usual(batch_size=7, shuffle=False))
    dist.barrier()
    return found, [*harmless, error_of(usual(seed=5))], error_of(usual(seed=6 + rank))


if PHASE != "second":
    own = rows(EVEN)
    sampler = data.DistributedSampler(own, shuffle=False)
    theirs = losses(lambda: data.DataLoader(own, 8, sampler=sampler))
    ours = losses(lambda: DataLoader(evenly(), 8, False), stops_after=3)
    report(rank, **{f"parity_{PHASE}": [ours, theirs]})
if PHASE == "first":
    del os.environ["FEEDLINE_ADDRESS"]  # Ranks check each other on private servers too.
    report(rank, errors=errors(), untroubled=untroubled(), drawn=drawn())
    if rank == 0:
        report(rank, validated=[n for b in DataLoader(rows(), 8) for n in b["ids"].tolist()])
    loader = usual()
    report(rank, before=[n for b in itertools.islice(loader, 3) for n in b.ids.tolist()])
    report(rank, saved=loader.state_dict())
    die()
else:
    (loader := usual(batch_size=5)).load_state_dict(json.loads((ROOT / "saved.0.json").read_text()))
    report(rank, after=[n for batch in loader for n in batch.ids.tolist()])
    dist.destroy_process_group()
