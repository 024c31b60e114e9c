"""Opens any source."""

from __future__ import annotations

import feedline_server.usercode.dataset  # noqa: F401
from feedline.v1 import pipeline_pb2 as pb
from feedline.wire.arguments import member_of
from feedline_server.schema import FILE, of_kind
from feedline_server.sources.base import OPENERS, Opening, Reader
from feedline_server.storage.seeks import SeekIndex
from feedline_server.storage.storage import Storage, as_data_errors
from feedline_server.system.context import Context
from feedline_server.usercode.runner import Runner


def open_reader(
    source: pb.Source,
    storage: Storage,
    runner: Runner | None = None,
    context: Context | None = None,
) -> Reader:
    """A source that runs users' code needs the runner, and does that within the context."""
    member = member_of(source)
    with as_data_errors():
        reader = OPENERS[type(member)](member, Opening(storage, source.declared, runner, context))
    if seekable_field(reader):
        place = member.ListFields()[0][1]  # The first argument of such a source is its path.
        reader.seeks = SeekIndex(place, reader.fingerprint, reader.stamp, reader.size)
    return reader


def seekable_field(reader: Reader) -> str | None:
    """The field that a seek index is for: the source's own first field of encoded images."""
    images = of_kind(reader.schema, "image")
    return next((name for name in images if reader.schema[name].encoding == FILE), None)


def runs_code(source: pb.Source) -> bool:
    return bool(getattr(OPENERS[type(member_of(source))], "runs_code", False))
