"""Trains torchvision's Mask R-CNN for a few steps, with the ops of mask_rcnn.yaml.

python examples/mask_rcnn.py instances.json IMAGES
"""

import argparse
import itertools

import torch
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import feedline as fl
from feedline.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("annotations")
parser.add_argument("images")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--size", type=int, default=256, help="the recipe's own is 1024")
flags = parser.parse_args()

pipeline = fl.Pipeline(
    # torchvision keeps the class 0 for the background.
    fl.sources.Coco(flags.annotations, flags.images, first_class=1, masks=True),
    [
        fl.ops.ScaleJitter(flags.size),
        fl.ops.RandomCrop(flags.size, pad_if_needed=True, fill=(124, 116, 104)),
        fl.ops.RandomFlip(),
    ],
)
with DataLoader(pipeline, 2, last_batch="drop") as loader:
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, trainable_layers=5
    )
    sizes = {"min_size": flags.size, "max_size": flags.size, "box_batch_size_per_image": 64}
    model = MaskRCNN(backbone, 1 + len(loader.classes), **sizes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    for step, batch in enumerate(itertools.islice(loader.stream(), flags.steps)):
        objects = zip(
            batch["boxes"], batch["classes"], batch["masks"], batch["iscrowd"], strict=True
        )
        targets = [
            {"boxes": boxes[crowd == 0], "labels": classes[crowd == 0], "masks": masks[crowd == 0]}
            for boxes, classes, masks, crowd in objects
        ]
        losses = model(list(batch["image"].permute(0, 3, 1, 2) / 255), targets)
        optimizer.zero_grad()
        (loss := sum(losses.values())).backward()
        optimizer.step()
        print(
            f"step {step}: loss {loss.item():.2f}, of which masks {losses['loss_mask'].item():.2f}"
        )
