"""Asks the workers how many groups an epoch has under a budget."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

from feedline.errors import DataChangedError
from feedline.loader.cursor import Order
from feedline.loader.transport.service import Service
from feedline.loader.transport.waiting import Wait
from feedline.v1 import worker_pb2 as pb
from feedline.v1.coordinator_pb2 import Endpoint


class GroupCounter:
    """`first` is the request that the Loader began with, and `described` its answer."""

    def __init__(
        self, service: Service, first: pb.DescribeRequest, described: pb.Description
    ) -> None:
        self._service, self._first, self._described = service, first, described
        self.known_workers: Callable[[], Sequence[Endpoint]] = tuple
        self._asked = functools.lru_cache(64)(self._ask)

    def __call__(self, order: Order, epoch: int) -> int:
        """Only a mixture's later epochs, and a change of budget, take a call."""
        is_as_first = not (order.earlier or (self._described.groups_vary and epoch))
        return self._described.groups if is_as_first else self._asked(order, epoch)

    def _ask(self, order: Order, epoch: int) -> int:
        first, service = self._first, self._service
        request = pb.DescribeRequest(
            pipeline=first.pipeline, caller=first.caller, order=pb.Order(**vars(order)), epoch=epoch
        )
        with contextlib.closing(Wait(first.caller.timeout)) as wait:
            found = service.describe(request, wait, self.known_workers)
        if (found.fingerprint, found.lengths_digest) != (
            self._described.fingerprint,
            order.lengths_digest,
        ):
            raise DataChangedError(
                "the data set or the tokenizer has changed since the job began; restore it, or "
                "start a new Loader on the new data"
            )
        return found.groups
