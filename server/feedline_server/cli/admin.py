"""`feedline admin`."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from feedline import Admin
from feedline.errors import printable
from feedline_server.cli.options import flag, tls_flags, tls_of
from feedline_server.cli.serve import DEFAULT_ADDRESS

_json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group()
@flag("--address", "The coordinator.", default=DEFAULT_ADDRESS, metavar="ADDR")
@flag("--token", "The admin token.", envvar="FEEDLINE_ADMIN_TOKEN")
@flag("--timeout", "Seconds to wait for an answer.", type=click.FloatRange(0), default=30.0)
@tls_flags
@_json_flag
def admin(**flags: Any) -> None:
    """See jobs and workers, and move shards."""


def _subcommand(show: Callable[[Any], None]) -> Callable[[Callable[..., Any]], click.Command]:
    def decorate(call: Callable[..., Any]) -> click.Command:
        @functools.wraps(call)
        def run(as_json: bool, **arguments: Any) -> None:
            group = click.get_current_context().parent
            assert group is not None
            flags = group.params
            with Admin(
                flags["address"], flags["token"], tls=tls_of(flags), timeout=flags["timeout"]
            ) as client:
                result = call(client, **arguments)
            if as_json or flags["as_json"]:
                click.echo(json.dumps(result, indent=2))
            else:
                show(result)

        return admin.command()(_json_flag(run))

    return decorate


def _table(headings: str, rows: Iterable[Iterable[object]]) -> None:
    table = Table(*headings.split(), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))  # Names are not markup.
    Console(width=10_000).print(table)


def _show_jobs(jobs: list[dict[str, Any]]) -> None:
    _table(
        "JOB RANK HOST STATE EPOCH STEP SAMPLES/S WAITING SKIPPED",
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
            )
            for job in jobs
            for rank in job["ranks"]
        ),
    )


def _show_workers(workers: list[dict[str, Any]]) -> None:
    _table(
        "WORKER STATE ADDRESS DEVICE THREADS STREAMS SAMPLES/S BUFFERS",
        (
            (
                worker["name"],
                worker["state"],
                worker["report"]["endpoint"]["address"],
                *(worker["report"][key] for key in ("device", "threads", "streams")),
                f"{worker['report']['samples_per_second']:.0f}",
                f"{worker['report']['buffer_bytes'] / 1e6:.0f} MB",
            )
            for worker in workers
        ),
    )


def _show_assignment(assignment: dict[str, Any]) -> None:
    _table(
        "SHARD SAMPLES RANK WORKERS",
        (
            (
                *(shard[key] for key in ("shard", "samples", "rank")),
                ", ".join(shard["workers"]) + " (pinned)" * shard["pinned"],
            )
            for shard in assignment["shards"]
        ),
    )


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
