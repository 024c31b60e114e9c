"""The way to a coordinator that has replicas. Only the leader accepts connections."""

from __future__ import annotations

import time
from typing import Any

import grpc

from feedline.wire.auth import Credentials
from feedline.wire.channel import connect

_ANSWER_SECONDS, _RETRY_SECONDS = 1.0, 0.05


def addresses_in(listed: str) -> list[str]:
    """Addresses are separated by commas, though a socket's path may hold one."""
    if not isinstance(listed, str) or listed.startswith("unix:"):
        return [listed]
    return [address.strip() for address in listed.split(",")]


class Replicas:
    """gRPC itself tries each host that one name stands for. This adds lists of names."""

    def __init__(self, listed: str, credentials: Credentials) -> None:
        self._addresses = addresses_in(listed)
        self._channels = [connect(address, credentials) for address in self._addresses]
        self._current = 0

    def __len__(self) -> int:
        return len(self._addresses)

    @property
    def address(self) -> str:
        return self._addresses[self._current]

    @property
    def channel(self) -> grpc.Channel:
        return self._channels[self._current]

    def try_next(self) -> None:
        self._current = (self._current + 1) % len(self)

    def find_listening(self, deadline: float) -> None:
        """Goes round until one answers. A frozen one would hold a call for seconds."""
        while len(self) > 1 and time.monotonic() < deadline:
            check: Any = self.channel.unary_unary("/grpc.health.v1.Health/Check")
            try:
                check(b"", _ANSWER_SECONDS)
            except grpc.RpcError:
                self.try_next()
                time.sleep(_RETRY_SECONDS)
            else:
                return

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
