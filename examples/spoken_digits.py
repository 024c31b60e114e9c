"""Learns to tell short recordings apart, such as those of the Free Spoken Digit Dataset.

python examples/spoken_digits.py FOLDER
"""

import argparse

import torch
from torch import nn

import feedline as fl
from feedline.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="one subfolder of recordings for each class")
parser.add_argument("--epochs", type=int, default=40)
flags = parser.parse_args()

training, held_out = fl.sources.AudioFolder(flags.folder).split([0.8, 0.2], by="label")


def loader_of(source, is_training):
    ops = [
        fl.ops.Resample(8000),
        fl.ops.AudioCrop(0.8, random=is_training),
        fl.ops.LogMel(n_mels=40, n_fft=256, hop_length=80, floor=1e-6),
    ]
    ops += [fl.ops.SpecAugment(time_mask_param=8, freq_mask_param=5)] if is_training else []
    return DataLoader(fl.Pipeline(source, ops), 16, fields=["audio", "label"], as_tuple=True)


def layer(before, after):
    return nn.Sequential(nn.Conv1d(before, after, 5, 2, 2), nn.BatchNorm1d(after), nn.ReLU())


with loader_of(training, True) as train, loader_of(held_out, False) as test:
    torch.manual_seed(0)
    layers = nn.BatchNorm1d(40), layer(40, 64), layer(64, 64), layer(64, 64)
    head = nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(64, len(train.classes))
    model = nn.Sequential(*layers, *head)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, flags.epochs * len(train))
    for _ in range(flags.epochs):
        for spectra, labels in train:
            # A spectrum is frames by bands, and a convolution takes the bands first.
            loss = nn.functional.cross_entropy(model(spectra.mT), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    model.eval()
    right = torch.cat([model(spectra.mT).argmax(1) == labels for spectra, labels in test])
    print(f"held-out accuracy {right.float().mean():.2f} of {len(right)}")
