"""Trains a small network under Ray Train, on batches from a pool of workers on the same cluster.

python examples/ray_train.py FOLDER --storage RUNS

It saves a checkpoint every few steps. After a failure, or when it is run again with the same
--storage, it goes on from the last one. RAY_ADDRESS names the cluster; without one, Ray starts its
own.
"""

import argparse
import os
import tempfile

import ray.train
import ray.train.torch
import torch
from torch import nn, optim

import feedline as fl
from feedline.ray import WorkerPool
from feedline.torch import DataLoader


def network(outputs):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, stride=2),
        nn.GELU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, outputs),
    )


def save(parts, metrics):
    """Every rank must report. The loader's state is the same on all, so one of them saves it."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save(states, os.path.join(folder, "state.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint)


def restore(parts):
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(os.path.join(folder, "state.pt"), "cpu").items():
                parts[name].load_state_dict(state)


# Ray cannot pickle a function that uses the global `torch` beside `.classes` or `.ops`.
def train(config):
    # The loader shards by itself, so it does not go through prepare_data_loader.
    options = {"fields": ["image", "label", "weight"], "device": ray.train.torch.get_device()}
    with DataLoader(global_batch_size=16, **config["data"], **options) as loader:
        model = network(len(loader.classes))
        parallel = ray.train.torch.prepare_model(model)
        optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        parts = {"loader": loader, "model": model, "optimizer": optimizer}
        restore(parts)
        steps = 0
        while loader.epoch < config["epochs"]:
            for batch in loader:
                scores = parallel(batch["image"])
                # The weight makes the ranks' mean the global batch's, even if their batches differ.
                loss = nn.functional.cross_entropy(scores, batch["label"]) * batch["weight"]
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                steps += 1
                if steps == config["stop_after"]:
                    save(parts, {"steps": steps, "loss": loss.item()})
                    return
                if steps % config["save_every"] == 0:
                    save(parts, {"steps": steps, "loss": loss.item()})
        if steps:
            save(parts, {"steps": steps, "loss": loss.item()})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=os.path.abspath, help="one subfolder for each class")
parser.add_argument("--storage", type=os.path.abspath, required=True, help="all nodes must see it")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--ranks", type=int, default=2)
parser.add_argument("--gpu", action="store_true", help="give each rank a GPU")
parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
parser.add_argument("--stop-after", type=int, help="save and stop after this many steps")
flags = parser.parse_args()

pipeline = fl.Pipeline(
    fl.sources.ImageFolder(flags.folder),
    [fl.ops.RandomResizedCrop(32), fl.ops.RandomFlip(), fl.ops.Normalize(mean=0.45, std=0.25)],
)
with WorkerPool([flags.folder]) as pool:
    data = {"pipeline": pipeline, "address": pool.address, "token": pool.token}
    result = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={**vars(flags), "data": data},
        scaling_config=ray.train.ScalingConfig(num_workers=flags.ranks, use_gpu=flags.gpu),
        run_config=ray.train.RunConfig(
            name="classifier",
            storage_path=flags.storage,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            failure_config=ray.train.FailureConfig(max_failures=3),
        ),
    ).fit()
print(f"{result.metrics['steps']} steps, to a loss of {result.metrics['loss']:.3f}")
print(f"checkpoint: {result.checkpoint.path}")
