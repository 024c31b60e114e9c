"""Knows the latest outputs again, so that an adapter's tensors can be traced like a Batch."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.batch import Batch
from feedline.errors import SpecError
from feedline.fields import Array
from feedline.loader.cursor import Order

_MOST_KEPT = 256


# A batch's order, epoch and ids.
Sent = tuple[Order, int, Array]


class Outgoing:
    """It refers to one array of each output, and weakly, so it keeps no batch's memory."""

    def __init__(self) -> None:
        self._latest: Sent | None = None
        self._known: collections.deque[tuple[weakref.ref[Any], Sent]] = collections.deque(
            maxlen=_MOST_KEPT
        )

    def add(self, output: Any, sent: Sent) -> None:
        self._latest = sent
        if type(output) is not Batch:
            with contextlib.suppress(StopIteration, TypeError):
                self._known.append((weakref.ref(next(_arrays_in(output))), sent))

    def find(self, output: Any) -> Sent:
        if isinstance(output, Batch) and output._order is not None:
            return output._order, output.epoch, output.ids
        if output is None:
            if self._latest is None:
                raise SpecError("this Loader has given no batch yet, so there are no origins")
            return self._latest
        arrays = set(map(id, _arrays_in(output)))
        known: list[Sent] = [sent for array, sent in self._known if id(array()) in arrays]
        if known:
            return known[-1]
        raise SpecError(
            f"this is none of the loader's last {_MOST_KEPT} batches as it gave them; it may have "
            "been copied or moved to a device. Call origins() with no argument for the latest"
        )


def _arrays_in(value: Any) -> Iterator[Any]:
    if hasattr(value, "shape"):
        yield value
    elif isinstance(value, dict | list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays_in(each)
