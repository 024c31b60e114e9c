"""Pre-trains a small GPT-2 on a stream. Kill it, steer it, and start it on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/pretrain.py pretrain.yaml --folder run
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from gpt2 import token_losses
from transformers import GPT2Config, GPT2LMHeadModel

import feedline as fl
from feedline.torch import DataLoader


def train(flags, loader):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(loader.vocabulary), n_embd=64, n_layer=2, n_head=4)
    model = GPT2LMHeadModel(config).eval()  # With no dropout, a resumed run has the same losses.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts, checkpoint = {"model": model, "optimizer": optimizer}, flags.folder / "checkpoint.pt"
    if checkpoint.exists():
        states = torch.load(checkpoint)
        loader.load_state_dict(states["loader"], allow_changes=flags.allow_changes)
        for name, part in parts.items():
            part.load_state_dict(states[name])
    # Up to a step, and not by a count, so that the same command can be started again.
    loader.skip(max(0, flags.skip_to - loader.state_dict()["step"]))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for step, batch in zip(range(loader.state_dict()["step"], flags.steps), loader, strict=False):
        losses = token_losses(parallel, batch["tokens"], batch["segments"], batch["positions"])
        # The weight makes the ranks' mean the global batch's, even if their batches differ.
        loss = losses.mean() * batch["weight"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (step + 1) % 10 == 0 or step + 1 == flags.steps:
            dist.all_reduce(loss := loss.detach() / loader.world_size)
            if loader.rank == 0:
                save(flags.folder, parts | {"loader": loader})
                passes = {n: round(p["passes"], 2) for n, p in loader.stats()["parts"].items()}
                print(f"step {step}: loss {loss:.4f}, passes {passes}", flush=True)


def save(folder, parts):
    """A kill leaves either the old files or the new ones. `feedline trace` reads the second."""
    states = {name: part.state_dict() for name, part in parts.items()}
    folder.mkdir(exist_ok=True)
    torch.save(states, folder / "new")
    os.replace(folder / "new", folder / "checkpoint.pt")
    (folder / "new").write_text(json.dumps(states["loader"]))
    os.replace(folder / "new", folder / "loader.json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline", help="a pipeline file with a stream of packed rows")
    parser.add_argument("--folder", type=Path, required=True, help="to resume from and save to")
    parser.add_argument("--steps", type=int, default=200, help="the step to stop before")
    parser.add_argument("--skip-to", type=int, default=0, help="pass over the steps before this")
    parser.add_argument("--allow-changes", action="store_true", help="to the weights or the parts")
    flags = parser.parse_args()

    pipeline = fl.Pipeline.load(flags.pipeline)
    fields = ["tokens", "segments", "positions", "weight"]
    dist.init_process_group("gloo")
    with DataLoader(pipeline, global_batch_size=6, fields=fields) as loader:
        train(flags, loader)
    dist.destroy_process_group()
