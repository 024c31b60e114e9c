"""Trains a small LSTM to predict the next word, on batches of sentences of like length.

python examples/gluon_language_model.py TRAIN.txt VALID.txt
"""

import argparse
import math

import mxnet as mx
from mxnet import autograd, gluon, nd

import feedline as fl
from feedline.gluon import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train")
parser.add_argument("valid")
parser.add_argument("--epochs", type=int, default=3)
flags = parser.parse_args()


def loader_of(source):
    pipeline = fl.Pipeline(source, [fl.ops.Truncate(48)])
    return DataLoader(pipeline, 32, bucket_by="tokens", padded=True)


def losses(loader, net):
    """The summed loss of each batch, and the number of words that it predicts."""
    for tokens, lengths in loader:
        if tokens.shape[1] > 1:
            predicted = (lengths - 1).astype("float32")
            each = -nd.pick(nd.log_softmax(net(tokens[:, :-1])), tokens[:, 1:])
            yield nd.SequenceMask(each, predicted, True, axis=1).sum(), predicted.sum().asscalar()


with loader_of(fl.sources.TextLines(flags.train)) as train:
    words = len(train.vocabulary)
    mx.random.seed(0)
    net = gluon.nn.Sequential()
    net.add(
        gluon.nn.Embedding(words, 32),
        gluon.rnn.LSTM(64, layout="NTC"),
        gluon.nn.Dense(words, flatten=False),
    )
    net.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.02})

    with loader_of(fl.sources.TextLines(flags.valid, vocabulary=train.vocabulary)) as valid:
        for epoch in range(flags.epochs):
            with autograd.record():
                for loss, count in losses(train, net):
                    loss.backward()
                    with autograd.pause():
                        trainer.step(count)
            sums = [(loss.asscalar(), count) for loss, count in losses(valid, net)]
            total, count = map(sum, zip(*sums, strict=True))
            print(f"epoch {epoch}: perplexity {math.exp(total / count):.1f}")
