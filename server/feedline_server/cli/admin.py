"""`feedline admin` and `feedline top`."""

from __future__ import annotations

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from feedline import Admin
from feedline.errors import UnavailableError, WaitTimeoutError, printable
from feedline_server.cli.options import (
    DEFAULT_ADDRESS,
    flag,
    json_flag,
    tls_flags,
    tls_of,
    together,
)

Record = dict[str, Any]
_LEAST_FIRST = [
    "ADDRESS",
    "HOST",
    "BUFFERS",
    "THREADS",
    "CACHE",
    "DEVICE",
    "SKIPPED",
    "SHARED",
    "HITS",
    "STREAMS",
    "EPOCH",
]


def table(headings: str, rows: Iterable[Iterable[object]], width: int | None = None) -> Table:
    """To fit a width, it leaves out the columns that matter least."""
    lines = [headings.split(), *([printable(str(cell)) for cell in row] for row in rows)]
    columns = {heading: cells for heading, *cells in zip(*lines, strict=True)}
    for heading in _LEAST_FIRST if width else ():
        if sum(2 + max(map(len, [name, *cells])) for name, cells in columns.items()) - 2 > (
            width or 0
        ):
            columns.pop(heading, None)
    made = Table(*columns, box=None, pad_edge=False)
    for row in zip(*columns.values(), strict=True):
        made.add_row(*(Text(cell, no_wrap=True, overflow="ellipsis") for cell in row))  # No markup.
    return made


def of_jobs(jobs: Sequence[Record]) -> Table:
    def row(job: Record) -> Iterable[object]:
        live = [rank["progress"] for rank in job["ranks"] if rank["state"] == "live"]
        worst = max(live, key=lambda progress: progress["waiting_share"], default=None)
        rate = sum(progress["samples_per_second"] for progress in live)
        waits = (f"{worst['waiting_share']:.0%}", worst["bottleneck"]) if worst else ("", "")
        return job["name"], f"{len(live)}/{job['world_size']}", f"{rate:.0f}", *waits

    return table("JOB LIVE SAMPLES/S WAITING CAUSE", map(row, jobs))


def of_ranks(ranks: Iterable[tuple[Record, Record]], width: int | None = None) -> Table:
    """Each with its job."""
    return table(
        "JOB RANK HOST STATE EPOCH STEP SAMPLES/S WAITING SKIPPED CAUSE",
        (
            (
                job["name"],
                f"{rank['rank']}/{job['world_size']}",
                rank["host"],
                rank["state"],
                rank["progress"]["next"]["epoch"],
                rank["progress"]["next"]["step"],
                f"{rank['progress']['samples_per_second']:.0f}",
                f"{rank['progress']['waiting_share']:.0%}",
                rank["progress"]["skipped"],
                rank["progress"]["bottleneck"],
            )
            for job, rank in ranks
        ),
        width,
    )


def of_workers(workers: Sequence[Record], width: int | None = None) -> Table:
    return table(
        "WORKER STATE ADDRESS DEVICE THREADS STREAMS SAMPLES/S BUFFERS BUSY CACHE HITS SHARED",
        (
            (
                worker["name"],
                worker["state"],
                worker["report"]["endpoint"]["address"],
                *(worker["report"][key] for key in ("device", "threads", "streams")),
                f"{worker['report']['samples_per_second']:.0f}",
                f"{worker['report']['buffer_bytes'] / 1e6:.0f} MB",
                f"{worker['report']['busy_share']:.0%}",
                *_savings(worker["report"]),
            )
            for worker in workers
        ),
        width,
    )


def refusals_of(workers: Sequence[Record]) -> list[Text]:
    """A line for each job that a worker could not serve lately."""
    return [
        Text(printable(f"{worker['name']} cannot serve {each['job']}: {each['reason']}"))
        for worker in workers
        for each in worker["report"]["refusals"]
    ]


def _savings(report: Record) -> tuple[str, str, str]:
    """The shares are of all that it has done since it started."""
    looked_for = report["cache_hits"] + report["cache_misses"]
    return (
        f"{report['cache_bytes'] / 1e6:.0f} MB",
        f"{report['cache_hits'] / max(looked_for, 1):.0%}",
        f"{report['shared_samples'] / max(report['samples'], 1):.0%}",
    )


connection_flags = together(
    flag(
        "--address",
        "The coordinator. Commas separate replicas.",
        default=DEFAULT_ADDRESS,
        metavar="ADDR",
    ),
    flag("--token", "The admin token.", envvar="FEEDLINE_ADMIN_TOKEN"),
    flag("--timeout", "Seconds to wait for an answer.", type=click.FloatRange(0), default=30.0),
    tls_flags,
)


def connected(flags: dict[str, Any]) -> Admin:
    return Admin(flags["address"], flags["token"], tls=tls_of(flags), timeout=flags["timeout"])


@click.group()
@connection_flags
@json_flag
def admin(**flags: Any) -> None:
    """See jobs and workers, and move shards."""


def _subcommand(show: Callable[[Any], None]) -> Callable[[Callable[..., Any]], click.Command]:
    def decorate(call: Callable[..., Any]) -> click.Command:
        @functools.wraps(call)
        def run(as_json: bool, **arguments: Any) -> None:
            group = click.get_current_context().parent
            assert group is not None
            flags = group.params
            with connected(flags) as client:
                result = call(client, **arguments)
            if as_json or flags["as_json"]:
                click.echo(json.dumps(result, indent=2))
            else:
                show(result)

        return admin.command()(json_flag(run))

    return decorate


def _print(shown: RenderableType) -> None:
    Console(width=10_000).print(shown)


def _show_jobs(jobs: list[dict[str, Any]]) -> None:
    _print(of_ranks((job, rank) for job in jobs for rank in job["ranks"]))


def _show_workers(workers: list[dict[str, Any]]) -> None:
    _print(of_workers(workers))
    for refusal in refusals_of(workers):
        _print(refusal)


def _show_assignment(assignment: dict[str, Any]) -> None:
    shards = table(
        "SHARD SAMPLES RANK WORKERS",
        (
            (
                *(shard[key] for key in ("shard", "samples", "rank")),
                ", ".join(shard["workers"]) + " (pinned)" * shard["pinned"],
            )
            for shard in assignment["shards"]
        ),
    )
    _print(shards)


def _show_move(result: dict[str, Any]) -> None:
    start = result["start"]
    outcome = "moved" if result["changed"] else "already so"
    click.echo(f"{outcome}, from epoch {start['epoch']}, step {start['step']}")


def _show_worker(worker: dict[str, Any]) -> None:
    click.echo(f"{printable(worker['name'])}: {worker['state']}")


@_subcommand(_show_jobs)
def jobs(client: Admin) -> Any:
    """List the jobs, with each rank's progress."""
    return client.jobs()


@_subcommand(_show_workers)
def workers(client: Admin) -> Any:
    """List the workers."""
    return client.workers()


@_subcommand(_show_assignment)
@click.argument("job")
def assignment(client: Admin, job: str) -> Any:
    """Show each shard's rank and workers."""
    return client.assignment(job)


@_subcommand(_show_move)
@click.argument("job")
@click.option("--shard", type=click.IntRange(0), required=True, help="The shard to move.")
@click.option("--rank", type=click.IntRange(0), help="The rank that is to consume it.")
@click.option("--worker", help="The worker that is to serve it.")
def reassign(client: Admin, job: str, shard: int, rank: int | None, worker: str | None) -> Any:
    """Move a shard to a rank, or pin it to a worker."""
    return client.reassign(job, shard, rank=rank, worker=worker)


@_subcommand(_show_move)
@click.argument("job")
def rebalance(client: Admin, job: str) -> Any:
    """Undo a job's moves and pins."""
    return client.rebalance(job)


@_subcommand(_show_worker)
@click.argument("worker")
@click.option("--wait", is_flag=True, help="Return only once it has no streams.")
@click.option("--force", is_flag=True, help="Even if running jobs have no other worker.")
def drain(client: Admin, worker: str, wait: bool, force: bool) -> Any:
    """Take a worker's shards away."""
    return client.drain(worker, wait, force=force)


@_subcommand(_show_worker)
@click.argument("worker")
def undrain(client: Admin, worker: str) -> Any:
    """Let a drained worker serve again."""
    return client.undrain(worker)


# The title, and each table's heading and margins.
_FRAME_LINES = 10
_MOST_REFUSALS = 3


@click.command()
@connection_flags
@click.option("--interval", default=1.0, type=click.FloatRange(0.1, 3600), help="In seconds.")
@click.option("--once", is_flag=True, help="Print all of it once, as when it is not a terminal.")
def top(interval: float, once: bool, **flags: Any) -> None:
    """Watch jobs, ranks and workers. Ctrl-C ends it.

    WAITING is the share of the last seconds that a trainer spent waiting for data, and CAUSE the
    stage that starved it. Where not all fit, those that wait or work the most come first.
    """
    console, address = Console(), flags["address"]
    with connected(flags) as client, contextlib.suppress(KeyboardInterrupt):
        if once or not console.is_terminal:
            Console(width=10_000).print(_screen(client, address))
            return
        first = _screen(client, address, *console.size)
        with Live(first, console=console, screen=True, auto_refresh=False) as live:
            while True:
                live.refresh()
                time.sleep(interval)
                try:
                    live.update(_screen(client, address, *console.size))
                except (UnavailableError, WaitTimeoutError) as error:  # As while a leader changes.
                    live.update(Text(f"{printable(str(error))}\nTrying again. Training goes on."))


def _screen(
    client: Admin, address: str, width: int | None = None, height: int | None = None
) -> RenderableType:
    jobs, workers = client.jobs(), client.workers()
    ranks = [(job, rank) for job in jobs for rank in job["ranks"]]
    rate = sum(worker["report"]["samples_per_second"] for worker in workers)
    title = (
        f"{printable(address)} at {time.strftime('%H:%M:%S')}   jobs {len(jobs)}   "
        f"ranks {len(ranks)}   workers {len(workers)}   samples/s {rate:.0f}"
    )
    refusals = refusals_of(workers)[: height and _MOST_REFUSALS]
    for line in refusals if width else ():
        line.truncate(width or 0, overflow="ellipsis")
    room = len(jobs) + len(ranks) + len(workers)
    room = room if height is None else height - _FRAME_LINES - len(refusals)
    job_rows = max(room // 4, room - len(ranks) - len(workers), 1)
    room -= min(job_rows, len(jobs))
    worker_rows = max(room // 2, room - len(ranks), 1)
    rank_rows = max(room - min(worker_rows, len(workers)), 1)
    if len(ranks) > rank_rows:
        ranks.sort(key=lambda r: (r[1]["state"] == "live", -r[1]["progress"]["waiting_share"]))
    if len(workers) > worker_rows:
        workers.sort(key=lambda worker: -worker["report"]["busy_share"])
    parts: list[RenderableType] = [Text(title, "bold", no_wrap=True)]
    for shown, count, rows in (
        (of_jobs(jobs[:job_rows]), len(jobs), job_rows),
        (of_ranks(ranks[:rank_rows], width), len(ranks), rank_rows),
        (of_workers(workers[:worker_rows], width), len(workers), worker_rows),
    ):
        parts += ["", shown, *[f"and {count - rows} more"] * (count > rows)]
    return Group(*parts, *refusals)
