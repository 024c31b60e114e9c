"""`feedline trace`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import click

import feedline as fl
from feedline.errors import StateError, printable
from feedline_server.cli.target import on_pipeline, warn

_COUNTS = click.IntRange(0, (1 << 62) - 1)


@click.command()
@on_pipeline
@click.option(
    "--state",
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Loader's state_dict(), as JSON, from after the steps in question.",
)
@click.option("--step", type=_COUNTS, help="List the origins of this step, as batch.step counts.")
@click.option("--epoch", type=_COUNTS, help="The step's epoch. By default, the last that had it.")
@click.option("--text", is_flag=True, help="With --step, also print each document's text.")
@click.option("--tokenizer", help="To decode tokens with, if the pipeline names none.")
@click.option("--find", metavar="PATH:ROW", help="List the steps that held this document.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def trace(
    pipeline: fl.Pipeline,
    described: bool,
    state: Path,
    step: int | None,
    epoch: int | None,
    text: bool,
    tokenizer: str | None,
    find: str | None,
    as_json: bool,
) -> None:
    """Say which documents a past step had, or which steps had a document.

    A step's rows are those of all the ranks. ROW counts a file's samples from 0, and may be left
    out for a sample that has its own file.
    """
    from feedline_server.tools.trace import Run  # Slow, and only needed here.

    if (step is None) == (find is None):
        raise click.UsageError("give either --step or --find")
    if find is not None and (text or tokenizer or epoch is not None):
        raise click.UsageError("--text, --tokenizer and --epoch go with --step")
    try:
        saved = json.loads(state.read_bytes())
    except ValueError as error:
        raise StateError(
            f"{printable(str(state))} is not JSON ({error}); save the state with "
            "json.dump(loader.state_dict(), file)"
        ) from None
    run = Run(pipeline, saved)
    if step is None:
        _find(run, find or "", as_json)
        return
    if epoch is None:
        epoch = run.last.epoch - bool(run.last.epoch and step >= run.last.step)
    tokenizer = tokenizer and (tokenizer if "://" in tokenizer else os.path.abspath(tokenizer))
    _list(run, (epoch, step), run.rows_of((epoch, step), text, tokenizer), as_json)


def _list(run: Any, point: tuple[int, int], rows: list[Any], as_json: bool) -> None:
    is_skipped = run.history.is_skipped(point)
    if as_json:
        written = [
            row._asdict() | {"origins": row.origins and [each._asdict() for each in row.origins]}
            for row in rows
        ]
        step = {"epoch": point[0], "step": point[1], "skipped": is_skipped}
        click.echo(json.dumps(step | {"rows": written}, indent=2))
        return
    lines = [f"{run.called(point)}{', which was skipped,' * is_skipped} has {len(rows):,} rows"]
    for number, (part, origins, texts) in enumerate(rows):
        of = f", of the part {part}" * (part is not None)
        lines.append(f"row {number}{of}" + ", which this pipeline lacks" * (origins is None))
        for place, (path, row, start, stop) in enumerate(origins or ()):
            lines.append(f"  {path}:{row}" + f"  tokens {start} to {stop}" * (stop is not None))
            lines += [f"    | {each}" for each in texts[place].split("\n")] if texts else []
    click.echo("\n".join(map(printable, lines)))


def _find(run: Any, document: str, as_json: bool) -> None:
    path, _, row = document.rpartition(":")
    if not (path and row.isascii() and row.isdecimal()):
        path, row = document, "0"
        if run.steps_with(path, 1) is not None:
            raise click.UsageError("that file has several samples; name one as PATH:ROW")
    document, points = printable(f"{path}:{row}"), run.steps_with(path, int(row[:30]))
    absent = ", ".join(map(repr, run.absent_parts))
    lacks = f"the run also had {absent}, which this pipeline lacks and so was not searched"
    if points is None:
        raise click.ClickException(
            f"this pipeline has no document {document}; name it as --step does"
            + printable(f". But {lacks}") * bool(absent)
        )
    warn([lacks] * bool(absent))
    found = [(point, run.history.is_skipped(point)) for point in points]
    if as_json:
        steps = [{"epoch": e, "step": s, "skipped": skipped} for (e, s), skipped in found]
        click.echo(json.dumps({"steps": steps}, indent=2))
        return
    count = sum(not is_skipped for _, is_skipped in found)
    verdict = (
        f"was trained on in {count:,} step{'s' * (count != 1)}" if count else "was not trained on"
    )
    lines = [f"  {run.called(point)}{' (skipped)' * is_skipped}" for point, is_skipped in found]
    click.echo("\n".join([f"{document} {verdict}", *lines]))
