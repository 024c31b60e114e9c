"""`feedline bench`."""

from __future__ import annotations

import json
import math
import os
import warnings
from typing import Any

import click

import feedline as fl
from feedline.errors import DataError, printable
from feedline_server.cli.options import flag, json_flag, parsed_by, threads_flag
from feedline_server.cli.target import on_pipeline, warn
from feedline_server.system import tuning

_ROWS = {
    "read": "reading alone",
    "decode": "with decoding",
    "augment": "with augmenting",
    "delivered": "as delivered",
}
# So that a trainer does not wait whenever the workers have a slow moment.
_HEADROOM = 1.2


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text!r} is not a positive number")
    return float(text)


@click.command()
@on_pipeline
@click.option(
    "--trainer-rate",
    type=parsed_by(_rate),
    metavar="RATE",
    multiple=True,
    default=(1000, 5000, 20000),
    help="Samples per second that your trainers take, all together.",
)
@click.option("--batch-size", default=64, type=click.IntRange(1, 1 << 20), help="As the Loader's.")
@click.option("--seconds", default=2.0, type=click.FloatRange(0.01, 3600), help="For each rate.")
@flag("--address", "A service to deliver, in place of a private one.", metavar="ADDR")
@threads_flag
@json_flag
def bench(pipeline: fl.Pipeline, described: bool, as_json: bool, **flags: Any) -> None:
    """Measure each stage, and tell how many workers a trainer needs.

    Images that no pipeline file describes get a random resized crop to 224, and a flip.
    """
    from feedline_server.tools import local_pipeline, rates  # Slow, and only needed here.

    message, threads = pipeline.to_proto(), flags["threads"]
    tuning.keep_freed_memory(threads)
    opened = local_pipeline.LocalPipeline(message.source, pipeline._attached, threads)
    compiled = opened.compile(message)
    warn(compiled.program.warnings)
    warnings.simplefilter("ignore")  # The Loader would repeat those.
    if compiled.has_images and not described:
        pipeline = fl.Pipeline(
            pipeline.source, [fl.ops.RandomResizedCrop(224), fl.ops.RandomFlip()]
        )
    say = (lambda _: None) if as_json else click.echo
    ops = ", ".join(type(op).__name__ for op in pipeline.ops) or "no ops"
    is_stream = message.source.HasField("stream")
    count = "a stream" if is_stream else f"{compiled.reader.info.size:,} samples"
    say(f"{count}, {ops}, {threads} threads\n")
    measured: dict[str, float] = {}

    def note(stage: str, rate: float) -> None:
        measured[stage] = rate
        say(f"{_ROWS[stage]:16} {rate:12,.0f} samples/s")

    for stage, rate in rates.in_process(opened, pipeline, flags["batch_size"], flags["seconds"]):
        note(stage, rate)
    os.environ["FEEDLINE_THREADS"] = str(threads)
    rate, size, stats = rates.delivered(
        pipeline, flags["batch_size"], flags["seconds"], flags["address"]
    )
    if not rate:
        raise DataError("none of the samples can be made; `feedline check` tells why")
    note("delivered", rate)
    # A private server's processes count as one worker, with all the threads.
    workers = len(stats["workers"]) if flags["address"] else 1
    kind = (
        f"like those at {printable(flags['address'])}"
        if flags["address"]
        else f"of {threads} such cores"
    )
    needs = [
        {
            "trainer_rate": wanted,
            "workers": math.ceil(_HEADROOM * wanted * workers / rate),
            "gigabits_per_second": wanted * size * 8e-9,
        }
        for wanted in flags["trainer_rate"]
    ]
    say(f"\nA sample is {size:,.0f} bytes as delivered. With {_HEADROOM - 1:.0%} to spare:")
    for need in needs:
        say(
            f"{need['trainer_rate']:12,.0f} samples/s: {need['workers']} workers {kind}, and "
            f"{need['gigabits_per_second']:.3g} Gbit/s if they are on other hosts"
        )
    if not is_stream and compiled.reader.info.size < sum(measured.values()) * flags["seconds"]:
        say("\nSamples were read more than once, so a cold disk may be slower.")
    if stats["skipped"]:
        warn(["bad samples were skipped; `feedline check` lists them"])
    if as_json:
        result = {"samples_per_second": measured, "bytes_per_sample": size, "needs": needs}
        click.echo(json.dumps({"threads": threads, **result}, indent=2))
