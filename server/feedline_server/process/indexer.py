"""The child process that worker/indexer.py starts."""

from __future__ import annotations

from feedline.errors import FeedlineError
from feedline.v1 import pipeline_pb2
from feedline.wire import status
from feedline_server.process import logs
from feedline_server.system.activity import Activity, reported
from feedline_server.system.child_process import parent_connection


def _serve() -> None:
    parent = parent_connection()
    serialized, attached, access = parent.recv()
    logs.configure(access.log_level, access.log_format)
    # Only now: the parent watches it advance once the greeting, which may be large, is sent.
    from feedline_server.engine.opening import open_reader
    from feedline_server.storage.storage import Storage

    (activity := Activity("opening the data set")).watch_this_thread()
    try:
        with reported(activity, lambda now: parent.send(("activity", now.SerializeToString()))):
            storage = Storage(access.data_roots, access.disk_cache_bytes).for_source(activity)
            open_reader(pipeline_pb2.Source.FromString(serialized), storage, attached=attached)
    except FeedlineError as error:
        parent.send(("error", status.to_message(error).SerializeToString()))
    else:
        parent.send(("done", dict(storage.objects.traffic.take())))


if __name__ == "__main__":
    _serve()
