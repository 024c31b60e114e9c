"""Refuses what this worker does not understand. To ignore an argument would give wrong batches."""

from __future__ import annotations

from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

import feedline
from feedline.errors import SpecError
from feedline.v1.worker_pb2 import Caller
from feedline.wire import limits

_Message = TypeVar("_Message", bound=Message)


def parsed(kind: type[_Message], message: bytes) -> _Message:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise SpecError(
            f"the request is no {kind.__name__}, or its ops are nested over {limits.NESTING} deep"
        ) from None


def check_known(request: Message, caller: Caller) -> None:
    if unknown := _first_unknown(request):
        theirs = f"version {caller.version[:40]}" if caller.version else "no version"
        raise SpecError(
            f"this worker, of Feedline {feedline.__version__}, does not know {unknown}, which a "
            f"client that states {theirs} has sent; upgrade the worker"
        )


def _first_unknown(message: Any) -> str | None:
    if isinstance(message, Caller):  # Nothing in it can change a batch.
        return None
    if len(unknowns := UnknownFieldSet(message)):
        return f"field {unknowns[0].field_number} of {message.DESCRIPTOR.name}"
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                if unknown := _first_unknown(each):
                    return unknown
    return None
