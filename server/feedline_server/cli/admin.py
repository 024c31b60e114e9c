"""`feedline admin`."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import click
from rich.console import Console, RenderableType

from feedline import Admin
from feedline.errors import printable
from feedline_server.cli import tables
from feedline_server.cli.options import (
    DEFAULT_ADDRESS,
    flag,
    json_flag,
    tls_flags,
    tls_of,
    together,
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
    _print(tables.of_ranks((job, rank) for job in jobs for rank in job["ranks"]))


def _show_workers(workers: list[dict[str, Any]]) -> None:
    _print(tables.of_workers(workers))
    for refusal in tables.refusals_of(workers):
        _print(refusal)


def _show_assignment(assignment: dict[str, Any]) -> None:
    shards = tables.table(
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
