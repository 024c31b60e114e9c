"""`feedline index`."""

from __future__ import annotations

from typing import Any

import click
import humanfriendly

import feedline as fl
from feedline.errors import printable
from feedline.spec.parts import sources_in
from feedline_server.cli.options import threads_flag
from feedline_server.cli.target import on_pipeline, progress_bar, warn
from feedline_server.system import tuning


@click.command()
@on_pipeline
@threads_flag
def index(pipeline: fl.Pipeline, described: bool, threads: int) -> None:
    """Index a data set, so that it opens sooner and only the crops of its JPEGs are decoded.

    For a pipeline file with Packed or Tokenize, it also tokenizes the text. For sound, it finds
    the durations.

    The data is not changed, nor are the batches. The index goes in FEEDLINE_INDEX_DIR, by default
    ~/.cache/feedline, where workers find it. If this is stopped, running it again goes on.
    """
    # Slow, and only needed here.
    from feedline_server.sources.base import formats_in
    from feedline_server.tools import indexing, local_pipeline

    tuning.keep_freed_memory(threads)
    source = pipeline.to_proto().source
    try:
        for each in sources_in(source):
            indexing.save_listing(each)
        whole = (opened := local_pipeline.LocalPipeline(source, pipeline._attached)).reader
        warn(whole.info.warnings)
        counted = indexing.count_tokens(opened, pipeline.to_proto())
        measured = indexing.measure_sounds(opened, source)
        with_images = [
            (each, each.info.seeks) for each in formats_in(whole) if each.info.seeks is not None
        ]
        for reader, seeks in with_images:
            with progress_bar("indexing", reader.info.size) as advance:
                built = indexing.build_seeks(reader, seeks, threads, advance)
            _report(built, reader.info.size, printable(str(seeks.folder)))
    except OSError as error:
        raise click.ClickException(
            f"cannot write the index ({error}); set FEEDLINE_INDEX_DIR to a folder with room"
        ) from None
    for name, count in counted.items():
        click.echo(f"{printable(name)} has {count:,} tokens")
    for name, seconds in measured.items():
        click.echo(f"{printable(name)} lasts {humanfriendly.format_timespan(round(seconds))}")
    if not with_images:
        click.echo(
            f"{whole.info.size:,} samples are indexed, with no image files to make a seek index of"
        )


def _report(built: Any, count: int, folder: str) -> None:
    size = humanfriendly.format_size(built.size)
    click.echo(f"{built.marked:,} of {count:,} images are indexed, in {size} at {folder}")
    if built.kept:
        click.echo(f"{built.kept:,} were done before.")
    if built.marked < count:
        click.echo("The others are tiny, damaged or not baseline JPEGs, and take the usual path.")
