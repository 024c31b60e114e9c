"""Trains with Hugging Face's Trainer, and resumes from the last checkpoint in FOLDER.

torchrun --nproc-per-node 2 examples/trainer_classifier.py PHOTOGRAPHS --checkpoints FOLDER
"""

import argparse
from pathlib import Path

import torch
import transformers

import feedline as fl
from feedline.huggingface import DataLoader, Trainer


def metrics_of(seen):
    return {"accuracy": (seen.predictions.argmax(1) == seen.label_ids).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", help="one subfolder for each class")
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=5, help="in all, resumed ones included")
    flags = parser.parse_args()

    train, held_out = fl.sources.ImageFolder(flags.photographs).split([0.8, 0.2], by="label")
    normalize = fl.ops.Normalize(0.45, 0.25)
    training = fl.Pipeline(train, [fl.ops.RandomResizedCrop(32), fl.ops.RandomFlip(), normalize])
    validation = fl.Pipeline(held_out, [fl.ops.Resize((32, 32)), normalize])

    torch.manual_seed(0)
    classes = DataLoader(training, 1).classes
    sizes = {"embedding_size": 16, "hidden_sizes": [16], "depths": [1]}
    config = transformers.ResNetConfig(id2label=dict(enumerate(classes)), **sizes)
    arguments = transformers.TrainingArguments(
        flags.checkpoints,
        num_train_epochs=flags.epochs,
        learning_rate=0.03,
        eval_strategy="epoch",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        transformers.ResNetForImageClassification(config),
        arguments,
        train_dataset=training,
        eval_dataset=validation,
        compute_metrics=metrics_of,
    )
    trainer.train(resume_from_checkpoint=any(flags.checkpoints.glob("checkpoint-*")))
    logits, _, metrics = trainer.predict(validation)
    trainer.accelerator.print(f"accuracy {metrics['test_accuracy']:.3f} of {len(logits)}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
