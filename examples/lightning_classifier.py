"""Trains with Lightning on two ranks, and resumes from FOLDER/last.ckpt, even in mid-epoch.

python examples/lightning_classifier.py PHOTOGRAPHS --checkpoints FOLDER
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import feedline as fl
from feedline.torch import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        layers = [nn.Conv2d(3, 16, 3, stride=2), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.net = nn.Sequential(*layers, nn.Linear(16, classes))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])
        self.print(f"epoch {self.current_epoch}: samples {batch['ids'].tolist()}, loss {loss:.4f}")
        return loss * batch["weight"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", help="one subfolder for each class")
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=50, help="in all, resumed ones included")
    flags = parser.parse_args()

    ops = [fl.ops.RandomResizedCrop(32), fl.ops.RandomFlip(), fl.ops.Normalize(0.45, 0.25)]
    pipeline = fl.Pipeline(fl.sources.ImageFolder(flags.photographs), ops)
    # A Loader takes its rank at first use, and Lightning has not started the ranks yet.
    with fl.Loader(pipeline, 1, world_size=1) as probe:
        classes = len(probe.classes)
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=flags.steps,
        logger=False,
        enable_progress_bar=False,
        callbacks=ModelCheckpoint(flags.checkpoints, save_last=True, every_n_train_steps=1),
    )
    last = flags.checkpoints / "last.ckpt"
    with DataLoader(pipeline, 8, fields=["image", "label", "weight", "ids"]) as loader:
        trainer.fit(Classifier(classes), loader, ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    main()
