"""`feedline top`."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from feedline import Admin
from feedline.errors import UnavailableError, WaitTimeoutError, printable
from feedline_server.cli import tables
from feedline_server.cli.admin import connected, connection_flags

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
    refusals = tables.refusals_of(workers)[: height and _MOST_REFUSALS]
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
        (tables.of_jobs(jobs[:job_rows]), len(jobs), job_rows),
        (tables.of_ranks(ranks[:rank_rows], width), len(ranks), rank_rows),
        (tables.of_workers(workers[:worker_rows], width), len(workers), worker_rows),
    ):
        parts += ["", shown, *[f"and {count - rows} more"] * (count > rows)]
    return Group(*parts, *refusals)
