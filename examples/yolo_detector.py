"""Trains a small detector with the ops of yolo.yaml, and finds objects in the validation images.

python examples/yolo_detector.py data/yolo/data.yaml
"""

import argparse

import torch
from torchvision.models.detection import FCOS
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import feedline as fl
from feedline.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("yaml")
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--close-mosaic", type=int, default=1, help="the last epochs, with no mosaic")
parser.add_argument("--size", type=int, default=128, help="the recipe's own is 640")
flags = parser.parse_args()

size, closing = flags.size, max(flags.epochs - flags.close_mosaic, 0)
ops = [
    fl.ops.RandomApply([fl.ops.Mosaic(size)], p=1, epochs=range(closing)),
    fl.ops.RandomApply([fl.ops.Letterbox(size)], p=1, epochs=range(closing, flags.epochs)),
    fl.ops.RandomAffine(0, (0.1, 0.1), (0.5, 1.5), interpolation="bilinear", fill=114, size=size),
    fl.ops.FilterBoxes(min_size=2, min_visibility=0.1, max_aspect_ratio=100),
    fl.ops.RandomHSV(),
    fl.ops.RandomFlip(),
    fl.ops.Normalize(0, 1),
]
training = fl.Pipeline(fl.sources.Yolo(flags.yaml, masks=False), ops)
validation = fl.Pipeline(
    fl.sources.Yolo(flags.yaml, "val", masks=False),
    [fl.ops.Letterbox(size), fl.ops.Normalize(0, 1)],
    geometry=True,
)

with DataLoader(training, 8, last_batch="drop") as loader:
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, trainable_layers=5
    )
    model = FCOS(backbone, len(loader.classes), min_size=size, max_size=size, score_thresh=0.05)
    optimizer, names = torch.optim.AdamW(model.parameters(), 3e-4), loader.classes
    for _ in range(flags.epochs):
        for batch in loader:
            objects = zip(batch["boxes"], batch["classes"], strict=True)
            targets = [{"boxes": boxes, "labels": classes} for boxes, classes in objects]
            optimizer.zero_grad()
            (loss := sum(model(list(batch["image"]), targets).values())).backward()
            optimizer.step()
        print(f"loss {loss.item():.2f}, with {sum(map(len, batch['boxes']))} boxes in a batch")

with DataLoader(validation, 8, shuffle=False) as loader, torch.no_grad():
    for batch in loader:
        results = model.eval()(list(batch["image"]))
        for found, matrix in zip(results, batch["transform"], strict=True):
            # From the letterbox back to the pixels of the file.
            boxes = (found["boxes"].view(-1, 2, 2) - matrix[:2, 2]) / matrix.diagonal()[:2]
            for box, label in zip(boxes[:1], found["labels"], strict=False):
                print(f"{names[label]} at {box.flatten().round().tolist()}")
