"""Jobs and workers as tables, for `feedline admin` and `feedline top`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from rich.table import Table
from rich.text import Text

from feedline.errors import printable

Record = dict[str, Any]


def table(headings: str, rows: Iterable[Iterable[object]]) -> Table:
    made = Table(*headings.split(), box=None, pad_edge=False)
    for row in rows:
        # Names are not markup.
        made.add_row(*(Text(printable(str(c)), no_wrap=True, overflow="ellipsis") for c in row))
    return made


def of_jobs(jobs: Sequence[Record]) -> Table:
    def row(job: Record) -> Iterable[object]:
        live = [rank["progress"] for rank in job["ranks"] if rank["state"] == "live"]
        worst = max(live, key=lambda progress: progress["waiting_share"], default=None)
        rate = sum(progress["samples_per_second"] for progress in live)
        waits = (f"{worst['waiting_share']:.0%}", worst["bottleneck"]) if worst else ("", "")
        return job["name"], f"{len(live)}/{job['world_size']}", f"{rate:.0f}", *waits

    return table("JOB LIVE SAMPLES/S WAITING CAUSE", map(row, jobs))


def of_ranks(ranks: Iterable[tuple[Record, Record]]) -> Table:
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
    )


def of_workers(workers: Sequence[Record]) -> Table:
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
    )


def _savings(report: Record) -> tuple[str, str, str]:
    """The shares are of all that it has done since it started."""
    looked_for = report["cache_hits"] + report["cache_misses"]
    return (
        f"{report['cache_bytes'] / 1e6:.0f} MB",
        f"{report['cache_hits'] / max(looked_for, 1):.0%}",
        f"{report['shared_samples'] / max(report['samples'], 1):.0%}",
    )
