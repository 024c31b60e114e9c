"""The script of the trainer's image: it trains, and writes down each batch, until told to stop."""

import os
import sys

import torch
import torch.distributed as dist

import feedline as fl
from support import AUGMENT, forever, summary

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16 * 16 * 3, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
pipeline = fl.Pipeline(fl.sources.ImageFolder(sys.argv[1]), AUGMENT)
with (
    fl.Loader(pipeline, 4, job=sys.argv[2].removeprefix("--job=")) as loader,
    open(f"batches-{dist.get_rank()}", "w", buffering=1) as record,
):
    for batch in forever(loader):
        scores = model(torch.from_numpy(batch["image"]).flatten(1) / 255)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, torch.from_numpy(batch["label"])).backward()
        optimizer.step()
        print(summary(batch), file=record)
        dist.all_reduce(stops := torch.tensor(float(os.path.exists("stop"))))
        if stops:
            break
    print(
        *sorted(f"{name}={w['transport']}" for name, w in loader.stats()["workers"].items()),
        file=record,
    )
dist.destroy_process_group()
