"""Groups a source's samples by their class, for a split or a balance."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import Message

from feedline.errors import SpecError, printable
from feedline.fields import Array
from feedline_server.sources.base import OpenContext, Reader, ReadOptions
from feedline_server.storage import index
from feedline_server.storage.digest import digest
from feedline_server.types.base import Encoding, List, listed

_AT_ONCE, _OF_CODE_AT_ONCE = 1 << 16, 64
# Fewer take less time to choose from again than to look up.
_FEWEST_KEPT = 100_000


class Groups(NamedTuple):
    """They come in the order of their first samples, which no numbering of classes changes."""

    counts: Array
    # The ids, group after group.
    members: Array
    # The group of the samples whose class cannot be read, if there are any.
    unreadable: int | None
    # The name and the fault of each of those.
    faults: list[tuple[str, str]]


def kept_if_large(
    choice: Message,
    reader: Reader,
    opening: OpenContext,
    build: Callable[[], index.Index],
    *more: object,
) -> index.Index:
    """`more` is whatever else it depends on."""
    if reader.info.runs_code or reader.info.size < _FEWEST_KEPT:
        return build()
    identity = [choice.DESCRIPTOR.name, digest(choice.SerializeToString(deterministic=True))]
    state = [reader.info.fingerprint, reader.info.stamp, *more]
    return index.cached(identity, state, build, opening.storage.activity)


def runs_of_ids(reader: Reader, doing: str, opening: OpenContext, count: int) -> Iterator[Array]:
    """All the ids in turn, with the progress shown."""
    activity, context = opening.storage.activity, opening.context
    try:
        with activity.stage(printable(doing), reader.info.size, "samples"):
            for first in range(0, reader.info.size, count):
                context.check()
                context.activity = activity
                yield (ids := np.arange(first, min(first + count, reader.info.size)))
                activity.advance(len(ids), "samples")
    finally:
        context.activity = None


def groups_of(reader: Reader, name: str, opening: OpenContext) -> Groups:
    if (field := reader.info.schema.get(name)) is None:
        raise SpecError(f"by={name!r} is none of the source's fields, {listed(reader.info.schema)}")
    is_text = field.dtype == np.uint8 and len(field.shape) == 1 and field.encoding != Encoding.FILE
    if isinstance(field.type, List) or (not is_text and field.shape not in ((), (1,))):
        raise SpecError(f"by= needs one class for each sample, as a number or a name, not {field}")
    numbers: dict[Any, int] = {}
    faults = []
    codes = np.empty(reader.info.size, np.int32)
    options = ReadOptions(ahead=True, context=opening.context, only=[name])
    count = _OF_CODE_AT_ONCE if reader.info.runs_code else _AT_ONCE
    for ids in runs_of_ids(reader, f"grouping the samples by {name}", opening, count):
        samples = reader.read(records := reader.info.ids.records_at(ids, 0), options)
        column: Any = samples.columns[name]
        values = [bytes(row).strip() for row in column] if is_text else _whole(column, name)
        for row, reason in sorted(samples.failures.items()):
            values[row] = None
            faults.append((reader.name(int(records[row])), reason))
        codes[ids] = [numbers.setdefault(value, len(numbers)) for value in values]
    return Groups(np.bincount(codes), np.argsort(codes, kind="stable"), numbers.get(None), faults)


def _whole(column: Any, name: str) -> list[Any]:
    values = np.ravel(column)
    if values.dtype.kind == "f" and (is_odd := values != np.rint(values)).any():
        raise SpecError(
            f"by={name!r} needs classes, but it holds {values[is_odd][0]}; put such values in bins "
            "first, as a column of their own"
        )
    whole: list[Any] = values.tolist()
    return whole
