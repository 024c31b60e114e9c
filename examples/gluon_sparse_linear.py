"""Trains logistic regression on a LibSVM file, whose rows stay sparse all the way.

python examples/gluon_sparse_linear.py FILE
"""

import argparse

from mxnet import autograd, gluon, nd

import feedline as fl
from feedline.gluon import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--epochs", type=int, default=5)
flags = parser.parse_args()

loss_of = gluon.loss.SigmoidBinaryCrossEntropyLoss()
with DataLoader(fl.Pipeline(fl.sources.LibSVM(flags.file)), 32) as loader:
    features, _ = next(iter(loader))  # A peek loses nothing.
    weights = nd.zeros((features.shape[1], 1))
    weights.attach_grad(stype="row_sparse")
    for epoch in range(flags.epochs):
        right = seen = 0
        for features, label in loader:
            positive = (label > 0).astype("float32")
            with autograd.record():
                scores = nd.sparse.dot(features, weights).reshape(-1)
                loss = loss_of(scores, positive)
            loss.backward()
            nd.sgd_update(weights, weights.grad, lr=1 / len(label), out=weights)
            right += ((scores > 0) == positive).sum().asscalar()
            seen += len(label)
        print(f"epoch {epoch}: training accuracy {right / seen:.2f}")
