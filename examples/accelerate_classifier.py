"""Trains with Accelerate, and resumes from FOLDER, even in mid-epoch.

accelerate launch examples/accelerate_classifier.py PHOTOGRAPHS --checkpoints FOLDER
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import feedline as fl
from feedline.huggingface import DataLoader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", help="one subfolder for each class")
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=5, help="in all, resumed ones included")
    flags = parser.parse_args()

    train, held_out = fl.sources.ImageFolder(flags.photographs).split([0.8, 0.2], by="label")
    normalize = fl.ops.Normalize(0.45, 0.25)
    training = fl.Pipeline(train, [fl.ops.RandomResizedCrop(32), fl.ops.RandomFlip(), normalize])
    validation = fl.Pipeline(held_out, [fl.ops.Resize((32, 32)), normalize])
    loader, held_out_loader = DataLoader(training, 8), DataLoader(validation, 8, shuffle=False)

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, stride=2), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(16, len(loader.classes)))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.epochs * len(loader))
    model, optimizer, schedule, loader, held_out_loader = accelerator.prepare(
        model, optimizer, schedule, loader, held_out_loader
    )
    if flags.checkpoints.exists():
        accelerator.load_state(flags.checkpoints)

    for epoch in range(loader.epoch, flags.epochs):
        for batch in loader:
            accelerator.backward(nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            accelerator.save_state(flags.checkpoints)
        right = []
        for batch in held_out_loader:
            with torch.no_grad():
                guesses = model(batch["image"]).argmax(1)
            right += accelerator.gather_for_metrics(guesses == batch["label"]).tolist()
        accelerator.print(f"epoch {epoch}: accuracy {sum(right) / len(right):.3f} of {len(right)}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
