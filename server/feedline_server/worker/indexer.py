"""Builds a source's indexes in a child process, whose GIL and memory are not the worker's."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

import psutil

from feedline.errors import DataError, FeedlineError
from feedline.v1 import activity_pb2, pipeline_pb2, worker_pb2
from feedline.wire import status
from feedline_server import logs
from feedline_server.activity import Activity, reported
from feedline_server.helpers import ChildProcess, parent_connection

_SILENT_SECONDS = 0.5


class Access(NamedTuple):
    """What the child needs of the worker's settings."""

    data_roots: tuple[str, ...]
    log_level: str
    log_format: str


def build(source: pipeline_pb2.Source, access: Access, activity: Activity) -> None:
    """Raises what opening the source raises."""
    child = ChildProcess("feedline_server.worker.indexer", (source.SerializeToString(), access))
    try:
        with contextlib.suppress(EOFError, OSError, psutil.Error):
            process, cpu_seconds = psutil.Process(child.connection.recv()), 0.0
            while True:
                while not child.connection.poll(_SILENT_SECONDS):
                    # One call of a parser can hold the GIL, and so silence its reports, for long.
                    before, cpu_seconds = cpu_seconds, sum(process.cpu_times()[:2])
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


def _serve() -> None:
    parent = parent_connection()
    parent.send(os.getpid())
    serialized, access = parent.recv()
    logs.configure(access.log_level, access.log_format)
    # Only now, so that the parent can see it advance while they load.
    from feedline_server.readers import open_reader
    from feedline_server.readers.storage import Storage

    (activity := Activity("opening the data set")).watch_this_thread()
    try:
        with reported(activity, lambda now: parent.send(("activity", now.SerializeToString()))):
            storage = Storage(access.data_roots).for_source(activity)
            open_reader(pipeline_pb2.Source.FromString(serialized), storage)
    except FeedlineError as error:
        parent.send(("error", status.to_message(error).SerializeToString()))
    else:
        parent.send(("done", b""))


if __name__ == "__main__":
    _serve()
