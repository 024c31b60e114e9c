"""What each framework's loader costs, against the plain Loader, on the image work."""

import argparse
import importlib.util
import subprocess
import sys
import tempfile

import feedline as fl
from common import (
    BATCH,
    EXACT,
    PHOTOS,
    image_field,
    photographs,
    race,
    sized,
    training_pipeline,
    write_list,
)


def with_torch(pipeline):
    import torch

    from feedline.torch import DataLoader

    yield "torch, Lightning and Keras", DataLoader(pipeline, BATCH)
    stacking = torch.utils.data.default_collate
    yield "torch, with a `collate_fn` that stacks", DataLoader(pipeline, BATCH, collate_fn=stacking)


def with_hugging_face(pipeline):
    import accelerate
    import transformers

    from feedline._huggingface.trainer import Trainer
    from feedline.huggingface import DataLoader

    yield "Accelerate", accelerate.Accelerator(cpu=True).prepare(DataLoader(pipeline, BATCH))
    small = transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[8] * 4)
    model = transformers.ResNetForImageClassification(small)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=BATCH, use_cpu=True, seed=0, report_to="none"
        )
        yield "Trainer", Trainer(model, arguments, train_dataset=pipeline).get_train_dataloader()


def with_jax(pipeline):
    from feedline.jax import DataLoader

    yield "JAX", DataLoader(pipeline, BATCH)


def with_gluon(pipeline):
    from feedline.gluon import DataLoader

    yield "Gluon", DataLoader(pipeline, BATCH)


ADAPTERS = {
    "torch": with_torch,
    "transformers": with_hugging_face,
    "jax": with_jax,
    "mxnet": with_gluon,
}


def images_in(batch):
    is_renamed = hasattr(batch, "keys") and "pixel_values" in batch
    return image_field(batch["pixel_values"] if is_renamed else batch)


def beside_another_rank(pipeline, folder, rounds):
    """The cost of comparing ranks. The other one only holds the group, and takes no core."""
    import torch.distributed

    from feedline.torch import DataLoader

    join = f"init_process_group('gloo', 'file://{folder}/store', rank=1, world_size=2)"
    code = f"import sys, torch.distributed as d; d.{join}; sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE):
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=2)
        with DataLoader(pipeline, BATCH) as ours, fl.Loader(pipeline, BATCH, world_size=1) as plain:
            race("torch, as one rank of a process group", ours, plain, BATCH, 32, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(5, 1))
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        source = fl.sources.ImageList(write_list(photographs(PHOTOS) * 64, folder), "/")
        pipeline = training_pipeline(source, "float32")
        print("| Loader | Images/s | `fl.Loader` | Ratio |\n" + "|---" * 4 + "|")
        for framework in filter(importlib.util.find_spec, ADAPTERS):
            for name, ours in ADAPTERS[framework](pipeline):
                with ours, fl.Loader(pipeline, BATCH) as plain:
                    race(name, ours, plain, BATCH, 32, rounds, [images_in] * 2, EXACT)
        if importlib.util.find_spec("torch"):
            beside_another_rank(pipeline, folder, rounds)


if __name__ == "__main__":
    main()
