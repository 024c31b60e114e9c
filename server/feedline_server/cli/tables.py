"""Jobs and workers as tables, for `feedline admin` and `feedline top`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from feedline.errors import printable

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
