"""A child process that tells how long a recording is, for use where no job has processes yet.

It is asked with "audio" or "video" and a file. It answers with the count of samples or
frames and their rate, or with None for a bad file, which is reported when its sample is read.
"""

from __future__ import annotations

import contextlib

from feedline_server.codecs import clips, sounds
from feedline_server.storage.long_files import Data
from feedline_server.system.child_process import parent_connection


def _length_of(kind: str, data: Data) -> tuple[int, float] | None:
    with contextlib.suppress(Exception):
        if kind == "audio":
            count, rate = sounds.header(data)["header"][:2]
        else:
            count, rate = clips.length_of(data)
        return (int(count), float(rate)) if count and rate else None
    return None


def _serve() -> None:
    parent = parent_connection()
    with contextlib.suppress(EOFError, OSError):
        parent.recv()
        while True:
            parent.send(_length_of(*parent.recv()))


if __name__ == "__main__":
    _serve()
