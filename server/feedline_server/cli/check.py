"""`feedline check`."""

from __future__ import annotations

import json
import sys
from typing import Any

import click

import feedline as fl
from feedline.errors import printable
from feedline_server.cli.options import json_flag, threads_flag
from feedline_server.cli.target import on_pipeline, progress_bar, warn
from feedline_server.system.refusing import collecting, is_guessing, refuse


class _Check(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        with collecting() as refusals:
            try:
                return super().invoke(ctx)
            except fl.FeedlineError as error:
                refuse(error)
            except KeyboardInterrupt:  # Click would make it 1.
                sys.exit(130)
            except SystemExit:
                if not refusals:
                    raise
            for refusal in refusals.values():
                click.ClickException(str(refusal)).show()
        sys.exit(2)


@click.command(cls=_Check)
@on_pipeline
@threads_flag
@json_flag
def check(pipeline: fl.Pipeline, described: bool, threads: int, as_json: bool) -> None:
    """List the bad samples of a data set, each with its cause.

    Every image, sound and video is decoded whole, and a pipeline's ops are run. For conversations
    it also gives their lengths, how many are cut, and the share of their tokens that is learnt.

    The exit status is 0 if all samples are good, 1 if any is bad or any line is malformed, and 2
    if the data set cannot be scanned or a Loader would refuse it. All such refusals are listed in
    one run.
    """
    # Slow, and only needed here.
    from feedline_server.storage.text import MOST, BadLinesError
    from feedline_server.tools import conversations, scan

    try:
        # First, as they may show why the pipeline is refused.
        figures = conversations.figures_of(pipeline.to_proto(), pipeline._attached, threads)
        for text in () if as_json else map(conversations.described, figures):
            click.echo(text)
        bench = scan.open_all(pipeline.to_proto().source, pipeline._attached)
    except BadLinesError as error:
        _list_lines(error.lines.path, sorted(error.lines.faults), MOST, as_json)
        sys.exit(1)
    compiled = bench.of_every_record().compile(pipeline.to_proto())
    kinds = {field.item.type.kind for field in compiled.schema.values()}
    if not described and (small := _shrinking(kinds)):
        # The user has asked for no ops, so what these would be refused for is no fault.
        with collecting() as refusals:
            bench.compile((shrunk := fl.Pipeline(pipeline.source, small)).to_proto())
        pipeline = pipeline if refusals else shrunk
    warn(compiled.program.warnings)
    size, bad = bench.reader.info.size, []
    with progress_bar("checking", size) as advance:
        for count, findings in scan.scan(pipeline, compiled, threads):
            bad += findings
            for each in () if as_json else findings:
                cause = printable(each.cause.strip().splitlines()[-1])
                print(f"{printable(each.sample)} (sample {each.id}): {cause}", flush=True)
            advance(count)
    named = {each.sample for each in bad}
    lost = [(name, cause) for name, cause in bench.reader.info.left_out if name not in named]
    for name, cause in () if as_json else lost:
        click.echo(printable(f"{name} is left out: {cause}"))
    if as_json:
        listed = [each._asdict() for each in bad]
        listed += [{"id": None, "sample": name, "cause": cause} for name, cause in lost]
        more = {"conversations": figures} if figures else {}
        click.echo(json.dumps({"samples": size, "bad": listed} | more, indent=2))
    else:
        samples = f"{size:,} {type(pipeline.source).__name__} samples"
        verdict = f"{len(bad):,} of {samples} are bad" if bad else f"all {samples} are good"
        if is_guessing() and not bad:
            verdict = f"{samples} were examined, and a Loader would refuse them"
        click.echo(verdict + f", and {len(lost):,} more are left out as bad" * bool(lost))
    sys.exit(1 if bad or lost else 0)


def _shrinking(kinds: set[str]) -> list[fl.ops.Op]:
    """Ops that keep a batch of large samples from taking much memory."""
    ops: list[fl.ops.Op] = [fl.ops.SampleFrames(1)] if "video" in kinds else []
    ops += [fl.ops.Resize((8, 8))] if kinds & {"image", "video"} else []
    return [*ops, fl.ops.AudioCrop(0.01)] if "audio" in kinds else ops


def _list_lines(path: str, faults: list[tuple[int, str]], most: int, as_json: bool) -> None:
    """Such a file does not open, so its samples have no ids and no count."""
    bad = [{"id": None, "sample": f"{path}, line {n}", "cause": cause} for n, cause in faults]
    if as_json:
        click.echo(json.dumps({"samples": None, "bad": bad}, indent=2))
        return
    for each in bad:
        click.echo(printable(f"{each['sample']}: {each['cause']}"))
    count = f"{len(bad):,}{' or more' * (len(bad) >= most)}"
    click.echo(f"malformed lines: {count}; mend them and check again, as no sample was examined")
