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

    def validation_step(self, batch):
        is_right = self.net(batch["image"]).argmax(1) == batch["label"]
        # Lightning would round the ranks' mean of a whole number down.
        count = float(len(is_right))
        self.log("accuracy", is_right.float().mean(), batch_size=count, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", help="one subfolder for each class")
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=50, help="in all, resumed ones included")
    flags = parser.parse_args()

    train, held_out = fl.sources.ImageFolder(flags.photographs).split([0.8, 0.2], by="label")
    normalize = fl.ops.Normalize(0.45, 0.25)
    training = fl.Pipeline(train, [fl.ops.RandomResizedCrop(32), fl.ops.RandomFlip(), normalize])
    validation = fl.Pipeline(held_out, [fl.ops.Resize((32, 32)), normalize])
    loader = DataLoader(training, 8, fields=["image", "label", "weight", "ids"])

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
    model, resumed = Classifier(len(loader.classes)), last if last.exists() else None
    trainer.fit(model, loader, DataLoader(validation, 8), ckpt_path=resumed)


if __name__ == "__main__":
    main()
