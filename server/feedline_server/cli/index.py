"""`feedline index`."""

from __future__ import annotations

import click
import humanfriendly

import feedline as fl
from feedline.errors import printable
from feedline_server.cli.options import threads_flag
from feedline_server.cli.target import on_pipeline, progress_bar, warn
from feedline_server.system import allocator


@click.command()
@on_pipeline
@threads_flag
def index(pipeline: fl.Pipeline, described: bool, threads: int) -> None:
    """Index a data set, so that it opens sooner and only the crops of its JPEGs are decoded.

    The data is not changed, nor are the batches. The index goes in FEEDLINE_INDEX_DIR, by default
    ~/.cache/feedline, where workers find it. If this is stopped, running it again goes on.
    """
    from feedline_server.tools import indexing, local_pipeline  # Slow, and only needed here.

    allocator.keep_freed_memory()
    source = pipeline.to_proto().source
    try:
        indexing.save_listing(source)
        reader = local_pipeline.LocalPipeline(source).reader
        warn(reader.warnings)
        if reader.seeks is None:
            click.echo(f"{reader.size:,} samples, and no image files to make a seek index of")
            return
        with progress_bar("indexing", reader.size) as advance:
            built = indexing.build_seeks(reader, reader.seeks, threads, advance)
    except OSError as error:
        raise click.ClickException(
            f"cannot write the index ({error}); set FEEDLINE_INDEX_DIR to a folder with room"
        ) from None
    size, folder = humanfriendly.format_size(built.size), printable(str(reader.seeks.folder))
    click.echo(f"{built.marked:,} of {reader.size:,} images are indexed, in {size} at {folder}")
    if built.kept:
        click.echo(f"{built.kept:,} were done before.")
    if built.marked < reader.size:
        click.echo("The others are tiny, damaged or not baseline JPEGs, and take the usual path.")
