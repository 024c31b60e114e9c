"""Trains a tiny detector on two devices from COCO annotations, fed as DALI's iterator would.

Each cell of a grid says whether a box's centre lies in it, and that box's size.

python examples/gluon_detector.py ANNOTATIONS.json IMAGES
"""

import argparse

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

import feedline as fl
from feedline.gluon import GluonIterator

SIDE, CELLS = 64, 8
DEVICES = [mx.cpu(0), mx.cpu(1)]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("annotations")
parser.add_argument("images")
parser.add_argument("--epochs", type=int, default=20)
flags = parser.parse_args()


def targets_of(each_images_boxes):
    """For each cell: whether it holds a centre, and that box's width and height."""
    targets = np.zeros((len(each_images_boxes), 3, CELLS, CELLS), np.float32)
    for target, boxes in zip(targets, each_images_boxes, strict=True):
        # An image may have no boxes, and MXNet's operators refuse an empty array.
        for x0, y0, x1, y1 in boxes.asnumpy() / SIDE if boxes.size else ():
            target[:, int((y0 + y1) / 2 * CELLS), int((x0 + x1) / 2 * CELLS)] = 1, x1 - x0, y1 - y0
    return targets


ops = [fl.ops.RandomZoomOut(side_range=(1, 1.5)), fl.ops.RandomIoUCrop(0.6), fl.ops.RandomFlip()]
ops += [fl.ops.Resize((SIDE, SIDE)), fl.ops.Normalize(0.45, 0.25)]
pipeline = fl.Pipeline(fl.sources.Coco(flags.annotations, flags.images), ops)
loaders = [fl.Loader(pipeline, 4, rank=rank, world_size=2) for rank in range(2)]
tags = [GluonIterator.DENSE_TAG, GluonIterator.SPARSE_TAG, GluonIterator.DENSE_TAG]

mx.random.seed(0)
net = gluon.nn.HybridSequential()
net.add(*(gluon.nn.Conv2D(n, 5, strides=2, padding=2, activation="relu") for n in (8, 16, 32)))
net.add(gluon.nn.Conv2D(3, 3, padding=1))
net.initialize(mx.init.Xavier(), DEVICES)
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.003})
centre_loss = gluon.loss.SigmoidBinaryCrossEntropyLoss()

with GluonIterator(loaders, tags, True, DEVICES, fields=["image", "boxes", "weight"]) as steps:
    for epoch in range(flags.epochs):
        total = 0.0
        for step in steps:
            for image, boxes, weight in step:
                target = nd.array(targets_of(boxes), image.context)
                with autograd.record():
                    output = net(image)
                    sizes = (output[:, 1:] - target[:, 1:]).square() * target[:, :1]
                    loss = (centre_loss(output[:, 0], target[:, 0]).mean() + sizes.mean()) * weight
                loss.backward()
                total += loss.asscalar()
            trainer.step(len(DEVICES))
        print(f"epoch {epoch}: loss {total / len(steps) / len(DEVICES):.4f}")
