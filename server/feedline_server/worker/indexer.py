"""Builds a source's indexes in a child process, whose GIL and memory are not the worker's."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import psutil

from feedline.errors import DataError
from feedline.fields import Array
from feedline.v1 import activity_pb2, pipeline_pb2, worker_pb2
from feedline.wire import status
from feedline_server.system.activity import Activity
from feedline_server.system.child_process import ChildProcess

_SILENT_SECONDS = 0.5


class IndexerSettings(NamedTuple):
    """What the child needs of the worker's settings."""

    data_roots: tuple[str, ...]
    log_level: str
    log_format: str


def build(
    source: pipeline_pb2.Source,
    attached: dict[str, Array],
    access: IndexerSettings,
    activity: Activity,
) -> None:
    """Raises what opening the source raises."""
    child = ChildProcess(
        "feedline_server.process.indexer", (source.SerializeToString(), attached, access)
    )
    try:
        with contextlib.suppress(EOFError, OSError, psutil.Error):
            keeper, cpu_seconds = psutil.Process(child.pid), 0.0
            while True:
                while not child.connection.poll(_SILENT_SECONDS):
                    # It is silent while it starts, and while one call of a parser holds the GIL.
                    before, cpu_seconds = cpu_seconds, _cpu_seconds_under(keeper)
                    if cpu_seconds > before:
                        activity.advance()
                kind, body = child.connection.recv()
                if kind == "done":
                    return
                if kind == "error":
                    raise status.from_message(worker_pb2.Error.FromString(body))
                activity.mirror(activity_pb2.Activity.FromString(body))
    finally:
        activity.mirror(None)
        how = child.close()
    raise DataError(
        f"the process that indexes this data set ended ({how}); if it ran out of memory, run "
        "`feedline index` where there is more, with the worker's FEEDLINE_INDEX_DIR"
    )


def _cpu_seconds_under(keeper: psutil.Process) -> float:
    """0 once they have ended, as the child's last message may still be unread."""
    with contextlib.suppress(psutil.Error):
        return sum(sum(each.cpu_times()[:2]) for each in (keeper, *keeper.children()))
    return 0.0
