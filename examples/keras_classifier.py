"""Trains with Keras on torch, and resumes from the last epoch in FOLDER.

KERAS_BACKEND=torch python examples/keras_classifier.py PHOTOGRAPHS --checkpoints FOLDER
"""

import argparse
from pathlib import Path

import keras

import feedline as fl
from feedline.torch import DataLoader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", help="one subfolder for each class")
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=5, help="in all, resumed ones included")
    flags = parser.parse_args()

    train, held_out = fl.sources.ImageFolder(flags.photographs).split([0.8, 0.2], by="label")
    normalize = fl.ops.Normalize(0.45, 0.25, layout="HWC")
    training = fl.Pipeline(train, [fl.ops.RandomResizedCrop(32), fl.ops.RandomFlip(), normalize])
    validation = fl.Pipeline(held_out, [fl.ops.Resize((32, 32)), normalize])
    loader = DataLoader(training, 8, as_tuple=True)
    held_out_loader = DataLoader(validation, 8, shuffle=False, as_tuple=True)

    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Conv2D(16, 3, 2, activation="gelu"),
        keras.layers.GlobalAveragePooling2D(),
    ]
    model = keras.Sequential(
        [keras.Input((32, 32, 3)), *layers, keras.layers.Dense(len(loader.classes))]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.03), loss, metrics=["accuracy"])

    backup = keras.callbacks.BackupAndRestore(flags.checkpoints, delete_checkpoint=False)
    model.fit(
        loader,
        epochs=flags.epochs,
        validation_data=held_out_loader,
        callbacks=[backup],
        shuffle=False,
    )
    loss, accuracy = model.evaluate(held_out_loader)
    print(f"loss {loss:.7f}, accuracy {accuracy:.3f} of {len(held_out_loader.dataset)}")


if __name__ == "__main__":
    main()
