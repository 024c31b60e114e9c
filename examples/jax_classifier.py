"""Trains a linear classifier with JAX, with each batch spread over all the devices.

python examples/jax_classifier.py PHOTOGRAPHS
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline as fl
from feedline.jax import DataLoader


def logits_of(weights, batch):
    return batch["image"].mean(axis=(2, 3)) @ weights


@jax.jit
def improved(weights, batch):
    def loss(weights):
        chances = jax.nn.log_softmax(logits_of(weights, batch))
        losses = -jnp.take_along_axis(chances, batch["label"][:, None], 1)[:, 0]
        return losses.mean(where=batch["valid"])

    return weights - jax.grad(loss)(weights)


@jax.jit
def counts_of(weights, batch):
    is_right = logits_of(weights, batch).argmax(1) == batch["label"]
    return jnp.stack([is_right.sum(where=batch["valid"]), batch["valid"].sum()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", help="one subfolder for each class")
    parser.add_argument("--epochs", type=int, default=5)
    flags = parser.parse_args()

    train, held_out = fl.sources.ImageFolder(flags.photographs).split([0.8, 0.2], by="label")
    normalize = fl.ops.Normalize(0.45, 0.25)
    training = fl.Pipeline(train, [fl.ops.RandomResizedCrop(32), fl.ops.RandomFlip(), normalize])
    validation = fl.Pipeline(held_out, [fl.ops.Resize((32, 32)), normalize])
    rows = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
    size = 8 * jax.local_device_count()
    loader = DataLoader(training, size, out_sharding=rows)
    held_out_loader = DataLoader(validation, size, out_sharding=rows)

    weights = np.zeros((3, len(loader.classes)), np.float32)
    for epoch in range(flags.epochs):
        for batch in loader:
            weights = improved(weights, batch)
        right, count = sum(counts_of(weights, batch) for batch in held_out_loader)
        print(f"epoch {epoch}: accuracy {right / count:.3f} of {count}")


if __name__ == "__main__":
    main()
