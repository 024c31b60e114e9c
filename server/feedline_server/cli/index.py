"""`feedline index`."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import sys
import time
from functools import partial
from typing import Any

import click
import humanfriendly

import feedline as fl
from feedline.errors import DataError, SpecError, printable
from feedline.spec.parts import sources_in
from feedline_server.cli.options import parsed_by, shared_index_flag, threads_flag
from feedline_server.cli.target import on_pipeline, progress_bar, warn
from feedline_server.system import tuning
from feedline_server.system.activity import Activity, shown

_MOST_PARTS = 100_000


def _part(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
    if not found or not int(found[1]) < int(found[2]) <= _MOST_PARTS:
        raise ValueError(f"{text!r} is not I/N, with I from 0 to N - 1 and N up to {_MOST_PARTS}")
    return int(found[1]), int(found[2])


def _age(text: str) -> float:
    # A bare number would be seconds, and so delete everything.
    with contextlib.suppress(humanfriendly.InvalidTimespan):
        if text[-1:].isalpha():
            return float(humanfriendly.parse_timespan(text))
    raise ValueError(f"{text!r} is not an age with a unit, such as 12h or 30d")


@click.command()
@partial(on_pipeline, required=False)
@shared_index_flag
@click.option(
    "--part",
    type=parsed_by(_part),
    metavar="I/N",
    help="Build only part I of N, counted from 0, as one task of an array job.",
)
@click.option("--ray", metavar="ADDRESS", help="Build the parts as tasks on this Ray cluster.")
@click.option("--list", "lists", is_flag=True, help="Build nothing, and show what the index holds.")
@click.option(
    "--prune",
    type=parsed_by(_age),
    metavar="AGE",
    help="Delete the pieces that are older than this, such as 30d, but for the pipeline's own.",
)
@threads_flag
def index(
    pipeline: fl.Pipeline | None,
    described: bool,
    part: tuple[int, int] | None,
    ray: str | None,
    lists: bool,
    prune: float | None,
    threads: int,
) -> None:
    """Index a data set, so that it opens sooner and only the crops of its JPEGs are decoded.

    For a pipeline file with Packed, prepare or Tokenize, it also tokenizes the text. For sound, it
    finds the durations.

    The data is not changed, nor are the batches. The index goes in --shared-index, or else in
    FEEDLINE_INDEX_DIR, by default ~/.cache/feedline. If this is stopped, running it again goes on.
    """
    if [part, ray, prune, lists or None].count(None) < 3:
        raise click.UsageError("give only one of --part, --ray, --list and --prune")
    if (part or ray) and not os.environ.get("FEEDLINE_SHARED_INDEX"):
        raise click.UsageError("the parts need one place for their pieces; pass --shared-index")
    if pipeline is None and not lists and prune is None:
        raise click.UsageError("give a data set or a pipeline file, or --list or --prune")
    tuning.keep_freed_memory(threads)
    os.environ["FEEDLINE_THREADS"] = str(threads)
    try:
        if pipeline is None or lists or prune is not None:
            _list() if prune is None else _prune(pipeline, prune)
        elif part:
            _build_part(pipeline, *part, threads)
        elif ray:
            _build_on_ray(pipeline, ray, threads)
        else:
            _build(pipeline, threads)
    except OSError as error:
        raise click.ClickException(
            f"cannot write the index ({error}); set FEEDLINE_INDEX_DIR to a folder with room"
        ) from None


# The imports in these are slow, and only needed there.


def _opened(pipeline: fl.Pipeline, threads: int) -> Any:
    """This also writes the catalogs, by which a worker finds all the pieces at once."""
    from feedline_server.tools.local_pipeline import LocalPipeline

    opened = LocalPipeline(pipeline.to_proto().source, pipeline._attached, threads, must_keep=True)
    warn(opened.reader.info.warnings)
    return opened


def _samples_in(reader: Any) -> str:
    """A Stream's online parts have no count."""
    from feedline_server.engine.stream import StreamReader

    return (
        "the Stream's parts"
        if isinstance(reader, StreamReader)
        else f"{reader.info.size:,} samples"
    )


def _build_part(pipeline: fl.Pipeline, part: int, count: int, threads: int) -> None:
    from feedline_server.tools.index_parts import index_part, is_last_part

    message = pipeline.to_proto().SerializeToString(deterministic=True)
    with shown(activity := Activity("opening the data set")):
        done = index_part(message, (), part, count, activity, threads)
    size = humanfriendly.format_size(done.size)
    click.echo(f"part {part} of {count} is indexed: {done.files:,} files, of {size}")
    if is_last_part(message, done, part, count):
        click.echo(f"all {_samples_in(_opened(pipeline, threads).reader)} are indexed")


def _build_on_ray(pipeline: fl.Pipeline, address: str, threads: int) -> None:
    from feedline_server.tools.index_parts import index_part
    from feedline_server.tools.on_ray import run_parts

    work = partial(index_part, pipeline.to_proto().SerializeToString(), sys.path)
    with shown(activity := Activity()), activity.stage("indexing on Ray", unit="files"):
        run_parts(address, work, _MOST_PARTS, lambda done: activity.advance(done.files, "files"))
    click.echo(f"all {_samples_in(_opened(pipeline, threads).reader)} are indexed")


def _build(pipeline: fl.Pipeline, threads: int) -> None:
    from feedline_server.sources.base import formats_in
    from feedline_server.tools import indexing
    from feedline_server.tools.index_parts import index_part

    message = pipeline.to_proto()
    for each in sources_in(message.source):
        indexing.save_listing(each)
    # File by file, each is read only once. Opening them all tells of any fault, and better.
    with contextlib.suppress(DataError, SpecError), shown(activity := Activity()):
        index_part(message.SerializeToString(), (), 0, 1, activity, threads)
    whole = (opened := _opened(pipeline, threads)).reader
    # These are for a batch_budget or bucket_by, which keep each sample's length in memory.
    is_small = not whole.info.placement.prefers_blocks
    counted = indexing.count_tokens(opened, message) if is_small else {}
    measured = indexing.measure_sounds(opened, message.source) if is_small else {}
    indexing.measure_images(opened, message)
    # The seek index is this host's own, and would take another pass over a store.
    has_seeks = is_small and not (
        whole.info.placement.is_remote and os.environ.get("FEEDLINE_SHARED_INDEX")
    )
    with_images = [each for each in formats_in(whole) if each.info.seeks is not None and has_seeks]
    for reader in with_images:
        seeks = reader.info.seeks
        assert seeks is not None
        with progress_bar("indexing", reader.info.size) as advance:
            built = indexing.build_seeks(reader, seeks, threads, advance)
        _report(built, reader.info.size, printable(str(seeks.folder)))
    for name, count in counted.items():
        click.echo(f"{printable(name)} has {count:,} tokens")
    for name, seconds in measured.items():
        click.echo(f"{printable(name)} lasts {humanfriendly.format_timespan(round(seconds))}")
    if not with_images:
        click.echo(
            f"{_samples_in(whole)} are indexed"
            + ", with no image files to make a seek index of" * has_seeks
        )


def _folder() -> Any:
    from feedline_server.storage.piece_folders import own_folder, shared_folder
    from feedline_server.tools.local_pipeline import command_storage

    return shared_folder(command_storage(Activity())) or own_folder()


def _list() -> None:
    kinds, folder = collections.defaultdict(list), _folder()
    for piece in folder.listing():
        kinds[piece.name.partition("/")[0]].append(piece)
    click.echo(f"{printable(folder.root)} has {_amount([p for k in kinds.values() for p in k])}")
    for kind, pieces in sorted(kinds.items()):
        times = [time.gmtime(each.time) for each in pieces]
        first, last = (time.strftime("%Y-%m-%d", pick(times)) for pick in (min, max))
        click.echo(f"  {printable(kind):<16}{_amount(pieces)}, from {first} to {last}")


def _prune(pipeline: fl.Pipeline | None, age: float) -> None:
    from feedline_server.storage.pieces import recording

    with recording() as needed:
        if pipeline is not None:
            _opened(pipeline, 1)
    folder, oldest = _folder(), time.time() - age
    pieces = list(folder.listing())
    old = {each for each in pieces if each.time <= oldest and each.name not in needed}
    # A catalog would go on listing them.
    old |= {p for p in pieces if old and p.name.startswith("catalog/") and p.name not in needed}
    for piece in sorted(old, key=lambda each: not each.name.startswith("catalog/")):
        folder.delete(piece.name)
    left = _amount(list(set(pieces) - old))
    click.echo(f"deleted {_amount(list(old))}; {printable(folder.root)} has {left}")


def _amount(pieces: list[Any]) -> str:
    size = humanfriendly.format_size(sum(each.size for each in pieces))
    return f"{len(pieces):,} piece{'s' * (len(pieces) != 1)} of {size}"


def _report(built: Any, count: int, folder: str) -> None:
    size = humanfriendly.format_size(built.size)
    click.echo(f"{built.marked:,} of {count:,} images are indexed, in {size} at {folder}")
    if built.kept:
        click.echo(f"{built.kept:,} were done before.")
    if built.marked < count:
        click.echo("The others are tiny, damaged or not baseline JPEGs, and take the usual path.")
