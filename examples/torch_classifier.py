"""Trains a small network on several ranks. With --checkpoint it resumes, on any number of them.

torchrun --standalone --nproc-per-node 2 examples/torch_classifier.py FOLDER
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import feedline as fl
from feedline.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="one subfolder for each class")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--checkpoint", help="a file to resume from, if it exists, and to save to")
parser.add_argument("--stop-after", type=int, help="save and stop after this many steps")
parser.add_argument("--job", help="the name under which operators see the ranks, and move shards")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where it trains")
flags = parser.parse_args()
device = f"cuda:{os.environ['LOCAL_RANK']}" if flags.device == "cuda" else "cpu"


def train(loader, model, optimizer):
    steps = 0
    parallel = nn.parallel.DistributedDataParallel(model)
    while (epoch := loader.epoch) < flags.epochs:
        counts = torch.zeros(2)
        for batch in loader:
            scores = parallel(batch["image"])
            # The weight makes the ranks' mean the global batch's, even if their batches differ.
            loss = nn.functional.cross_entropy(scores, batch["label"]) * batch["weight"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            counts += torch.tensor([(scores.argmax(1) == batch["label"]).sum(), len(scores)])
            if (steps := steps + 1) == flags.stop_after:
                return
        dist.all_reduce(counts)
        if loader.rank == 0:
            print(f"epoch {epoch}: training accuracy {counts[0] / counts[1]:.2f}")


dist.init_process_group("gloo")
pipeline = fl.Pipeline(
    fl.sources.ImageFolder(flags.folder),
    [fl.ops.RandomResizedCrop(32), fl.ops.RandomFlip(), fl.ops.Normalize(mean=0.45, std=0.25)],
)
options = {"job": flags.job, "fields": ["image", "label", "weight"], "device": device}
with DataLoader(pipeline, global_batch_size=16, **options) as loader:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2),
        nn.GELU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, len(loader.classes)),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    parts = {"loader": loader, "model": model, "optimizer": optimizer}
    if flags.checkpoint and os.path.exists(flags.checkpoint):
        for name, state in torch.load(flags.checkpoint, "cpu").items():
            parts[name].load_state_dict(state)
    train(loader, model, optimizer)
    if flags.checkpoint and loader.rank == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, flags.checkpoint)
dist.destroy_process_group()
