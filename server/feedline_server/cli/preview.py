"""`feedline preview`."""

from __future__ import annotations

import click
import numpy as np

import feedline as fl
from feedline.errors import DataError, printable
from feedline.wire import layout
from feedline_server.cli.target import on_pipeline, warn

_MOST_LABELS = 6
_SEEDS = click.IntRange(0, (1 << 62) - 1)


@click.command()
@on_pipeline
@click.option(
    "--output", "-o", default="preview.png", type=click.Path(dir_okay=False), help="The PNG."
)
@click.option("--count", "-n", default=16, type=click.IntRange(1, 256), help="Samples to show.")
@click.option("--tile", default=256, type=click.IntRange(16, 1024), help="A tile's long side.")
@click.option("--seed", default=0, type=_SEEDS, help="The Loader's seed.")
@click.option("--epoch", default=0, type=_SEEDS, help="The epoch whose first samples are shown.")
@click.option("--shuffle/--no-shuffle", default=True, help="As the Loader's.")
def preview(
    pipeline: fl.Pipeline,
    described: bool,
    output: str,
    count: int,
    tile: int,
    seed: int,
    epoch: int,
    shuffle: bool,
) -> None:
    """Draw what the model will see, with its labels, boxes, masks and keypoints.

    The samples, crops and colours are those that a Loader with this seed gives first.
    Conversations are printed, with what is learnt between ⟦ and ⟧.
    """
    # Slow, and only needed here.
    from feedline_server.tools import conversations, local_pipeline, sheet

    message = pipeline.to_proto()
    compiled = local_pipeline.LocalPipeline(message.source, pipeline._attached).compile(message)
    positions = range(min(count, compiled.reader.info.size))
    order = local_pipeline.order_of(compiled, message, seed, shuffle)
    response, columns = local_pipeline.make(
        compiled, positions, order, 0 if order.stream else epoch
    )
    warn(compiled.program.warnings)
    warn([f"left out {failure.sample}: {failure.reason}" for failure in response.failures])
    if not (shown := len(columns[layout.IDS])):
        raise DataError("none of those samples can be made; `feedline check` lists the bad ones")
    texts = list(conversations.marked_texts(message, compiled, columns))
    for heading, text in texts:
        click.echo(f"{click.style(f'--- {heading}', bold=True)}\n{text}\n")
    if texts and not compiled.has_images:
        return
    is_long = "label" in columns and np.size(columns["label"][0]) > _MOST_LABELS
    if is_long and not described and not message.source.HasField("table"):
        warn(["these labels are long; if they hold boxes, pass --detection"])
    try:
        sheet.contact_sheet(compiled.program, columns, tile).save(output, "PNG")
    except OSError as error:
        raise click.ClickException(f"cannot write {output!r}: {error.strerror}") from None
    click.echo(f"{shown} samples in {printable(output)}")
