"""Feedline's batches through whichever of its interfaces BENCH_INTERFACE names."""

import contextlib
import os

# These take ragged fields. The others need arrays of one shape.
RAGGED = "NumPy", "gRPC", "torch", "Accelerate"
INTERFACES = *RAGGED, "JAX", "Gluon"


def chosen():
    return os.environ.get("BENCH_INTERFACE", "NumPy")


def batches_of(pipeline, *size, **options):
    """For ever, as dicts."""
    import feedline as fl

    options = {"last_batch": "drop", **options}
    match interface := chosen():
        case "NumPy" | "gRPC":
            transport = "grpc" if interface == "gRPC" else "auto"
            loader = fl.Loader(pipeline, *size, transport=transport, **options)
        case "torch":
            from feedline.torch import DataLoader

            loader = DataLoader(pipeline, *size, **options)
        case "Accelerate":
            from accelerate import Accelerator

            from feedline.huggingface import DataLoader

            loader = Accelerator(cpu=True).prepare(DataLoader(pipeline, *size, **options))
        case "JAX":
            import jax

            from feedline.jax import DataLoader

            loader = DataLoader(pipeline, *size, **options)
        case "Gluon":
            from feedline.gluon import DataLoader

            with fl.Loader(pipeline, *size, **options) as plain:
                names = list(next(iter(plain)))
            loader = DataLoader(pipeline, *size, **options)
    with contextlib.closing(loader):
        while True:
            for batch in loader:
                if interface == "Gluon":
                    for each in batch:
                        each.wait_to_read()
                    yield dict(zip(names, batch, strict=True))
                else:
                    yield jax.block_until_ready(batch) if interface == "JAX" else batch
