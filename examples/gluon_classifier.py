"""Trains a small Gluon network on a folder of photographs, one subfolder for each class.

python examples/gluon_classifier.py FOLDER
"""

import argparse

import mxnet as mx
from mxnet import autograd, gluon

import feedline as fl
from feedline.gluon import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=10)
flags = parser.parse_args()

source = fl.sources.ImageFolder(flags.folder)
normalize = fl.ops.Normalize(mean=0.45, std=0.25)
augmented = fl.Pipeline(source, [fl.ops.RandomResizedCrop(32), fl.ops.RandomFlip(), normalize])
centred = fl.Pipeline(source, [fl.ops.Resize(36), fl.ops.CenterCrop(32), normalize])

with DataLoader(augmented, 16) as train, DataLoader(centred, 64, shuffle=False) as evaluation:
    mx.random.seed(0)
    net = gluon.nn.HybridSequential()
    net.add(
        gluon.nn.Conv2D(16, 3, strides=2, activation="relu"),
        gluon.nn.Conv2D(32, 3, strides=2, activation="relu"),
        gluon.nn.GlobalAvgPool2D(),
        gluon.nn.Dense(len(train.classes)),
    )
    net.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01})
    loss_of = gluon.loss.SoftmaxCrossEntropyLoss()

    for epoch in range(flags.epochs):
        for image, label in train:
            with autograd.record():
                loss = loss_of(net(image), label)
            loss.backward()
            trainer.step(len(label))
        accuracy = mx.metric.Accuracy()
        for image, label in evaluation:
            accuracy.update(label, net(image))
        print(f"epoch {epoch}: training accuracy {accuracy.get()[1]:.2f}")
