"""The way to a coordinator that has replicas. Only the leader accepts connections."""

from __future__ import annotations

import threading
import time
from typing import Any

import grpc

from feedline.wire.auth import Credentials
from feedline.wire.channel import connect

_ANSWER_SECONDS, _RETRY_SECONDS = 1.0, 0.05
_RENEW_SECONDS = 3.0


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
        self._credentials = credentials
        self._made_at = [time.monotonic()] * len(self._addresses)
        self._current = 0
        self._lock = threading.Lock()
        self._is_closed = False

    def __len__(self) -> int:
        return len(self._addresses)

    @property
    def address(self) -> str:
        return self._addresses[self._current]

    @property
    def channel(self) -> grpc.Channel:
        return self._channels[self._current]

    def try_next(self) -> None:
        """After a failure. A channel that has failed for a while is replaced by a new one.

        gRPC backs off from a name that does not resolve for up to two minutes, and no option
        shortens that.
        """
        with self._lock:
            failed, self._current = self._current, (self._current + 1) % len(self)
            now = time.monotonic()
            if now - self._made_at[failed] >= _RENEW_SECONDS and not self._is_closed:
                # The old one closes when the last call that uses it lets it go.
                self._channels[failed] = connect(self._addresses[failed], self._credentials)
                self._made_at[failed] = now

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
        with self._lock:
            self._is_closed = True
        for channel in self._channels:
            channel.close()
