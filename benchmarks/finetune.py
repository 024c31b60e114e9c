"""Fine-tunes a pretrained ResNet-18 under Lightning and Trainer, with Feedline and with torch."""

import argparse
import itertools
import statistics
import tempfile
import time

import lightning
import timm
import torch
import transformers
from torchvision import datasets
from torchvision.transforms import v2

import feedline as fl
import feedline.huggingface
import feedline.torch
from common import (
    IS_TINY,
    MEAN,
    PHOTOS,
    SIDE,
    STD,
    DifferentWorkError,
    check_close,
    check_same_work,
    sized,
    spread,
    training_pipeline,
    work_of,
)

BATCH, RATE = sized(16, 4), 5e-4
MODEL = sized("hf_hub:timm/resnet18.a1_in1k", "test_resnet")


class Network(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model(MODEL, pretrained=not IS_TINY, num_classes=5)

    def forward(self, pixel_values, labels):
        logits = self.net(pixel_values)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    def training_step(self, batch):
        return self(*batch)["loss"]

    def validation_step(self, batch):
        is_right = self(*batch)["logits"].argmax(1) == batch[1]
        self.log("accuracy", is_right.float().mean(), batch_size=len(is_right))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), RATE)


def data_of(is_ours):
    """Every third photograph is held out."""
    every = range(len(datasets.ImageFolder(PHOTOS)))
    train, held_out = [n for n in every if n % 3], every[::3]
    if is_ours:
        source = fl.sources.ImageFolder(PHOTOS)
        ops = [fl.ops.Resize(256), fl.ops.CenterCrop(SIDE), fl.ops.Normalize(MEAN, STD)]
        validation = fl.Pipeline(source.select(held_out), ops)
        return training_pipeline(source.select(train), "float32"), validation
    last = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return [
        torch.utils.data.Subset(datasets.ImageFolder(PHOTOS, v2.Compose(first + last)), ids)
        for first, ids in [
            ([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()], train),
            ([v2.Resize(256), v2.CenterCrop(SIDE)], held_out),
        ]
    ]


def check_data():
    """Both loaders must give the model the same held-out images, and like ones to train on."""
    (train, held_out), (their_train, their_held_out) = data_of(True), data_of(False)
    with fl.Loader(held_out, 1, shuffle=False) as ours:
        for batch, (image, label) in zip(ours, their_held_out, strict=True):
            check_close("a held-out label", batch["label"][0], label, 0)
            # Pillow rounds between its two passes, which moves a pixel by up to two levels.
            check_close("a held-out image", batch["image"][0], image, 2.01 / 255 / min(STD))
    theirs = torch.utils.data.DataLoader(their_train, BATCH, True, drop_last=True)
    with fl.Loader(train, BATCH, last_batch="drop") as ours:
        if len(ours) != len(theirs):
            raise DifferentWorkError(f"torch's epoch has {len(theirs)} steps, not {len(ours)}")
        streams = (itertools.chain.from_iterable(itertools.repeat(each)) for each in (ours, theirs))
        check_same_work("torch's training set", *map(work_of, streams))


def under_lightning(model, is_ours, epochs, seed):
    kind = feedline.torch.DataLoader if is_ours else torch.utils.data.DataLoader
    options = {"as_tuple": True, "seed": seed} if is_ours else {"num_workers": 2}
    train, held_out = data_of(is_ours)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, barebones=True)
    trainer.fit(model, kind(train, BATCH, True, **options))
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (metrics,) = trainer.validate(model, kind(held_out, BATCH, False, **options), verbose=False)
    return metrics["accuracy"]


def named(samples):
    return dict(
        zip(["pixel_values", "labels"], torch.utils.data.default_collate(samples), strict=True)
    )


def under_trainer(model, is_ours, epochs, seed):
    kind = feedline.huggingface.Trainer if is_ours else transformers.Trainer
    train, held_out = data_of(is_ours)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            num_train_epochs=epochs,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            save_strategy="no",
            dataloader_num_workers=2,
            seed=seed,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = kind(model, arguments, None if is_ours else named, train)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        logits, labels, _ = trainer.predict(held_out)
    return (logits.argmax(1) == labels).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=sized(4, 1))
    parser.add_argument("--seeds", type=int, default=sized(2, 1))
    flags = parser.parse_args()
    check_data()
    print("| Trainer | Loader | Mean accuracy | Range | Seconds |\n" + "|---" * 5 + "|")
    for name, fit in [("Lightning", under_lightning), ("Trainer", under_trainer)]:
        results = {True: [], False: []}
        for seed in range(flags.seeds):
            for is_ours, measured in results.items():
                torch.manual_seed(seed)
                model, began = Network(), time.perf_counter()
                accuracy = fit(model, is_ours, flags.epochs, seed)
                measured.append((accuracy, time.perf_counter() - began))
        for is_ours, measured in results.items():
            accuracies, seconds = zip(*measured, strict=True)
            print(
                f"| {name} | {'Feedline' if is_ours else 'torch'} "
                f"| {statistics.mean(accuracies):.2f} "
                f"| {min(accuracies):.2f} to {max(accuracies):.2f} | {spread(seconds, '{:.1f}')} |"
            )


if __name__ == "__main__":
    main()
