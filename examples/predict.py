"""Writes a classifier's prediction for each image in a folder, as CSV.

python examples/predict.py FOLDER predictions.csv [--weights FILE]
"""

import argparse
import csv

import torch
import torchvision

import feedline as fl
from feedline.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", help="a folder, or a pattern such as 'photos/**/*.jpg'")
parser.add_argument("output")
parser.add_argument("--weights", help="a ResNet-18's state_dict; by default it is untrained")
flags = parser.parse_args()

recipe = torchvision.models.ResNet18_Weights.DEFAULT
model = torchvision.models.resnet18().eval()
if flags.weights:
    model.load_state_dict(torch.load(flags.weights, "cpu"))
pipeline = fl.Pipeline(fl.sources.Images(flags.images), recipe.transforms())
with (
    DataLoader(pipeline, 32, shuffle=False, on_error="skip") as loader,
    open(flags.output, "w", newline="") as file,
    torch.inference_mode(),
):
    (rows := csv.writer(file)).writerow(["path", "class", "probability"])
    for batch in loader:
        shares, labels = model(batch["image"]).softmax(1).max(1)
        # A skipped file shifts the later rows, so only the loader knows whose each one is.
        for (origin,), label, share in zip(loader.origins(batch), labels, shares, strict=True):
            rows.writerow([origin.path, recipe.meta["categories"][label], f"{share:.3f}"])
