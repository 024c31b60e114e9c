"""Where the trainer's thread waits for news from its links.

gRPC can only be read by blocking, so those links post from threads. A local socket is read here:
a thread in between would add a third to the trainer's cost of a batch.
"""

from __future__ import annotations

import collections
import contextlib
import select
import socket

from feedline.loader.transport.link import Event, Link


class Inbox:
    def __init__(self) -> None:
        # Bounded by the links' credit.
        self._posted: collections.deque[Event] = collections.deque()
        self._bell, self._pull = socket.socketpair()
        self._pull.setblocking(False)
        self._poll = select.poll()
        self._poll.register(self._bell, select.POLLIN)
        self._watched: dict[int, Link] = {}

    def post(self, event: Event) -> None:
        """From any thread."""
        self._posted.append(event)
        with contextlib.suppress(OSError):  # It is already ringing, or closed.
            self._pull.send(b"\0")

    def watch(self, link: Link) -> None:
        self._watched[link.fileno()] = link
        self._poll.register(link, select.POLLIN)

    def forget(self, link: Link) -> None:
        """Before the link closes, since its descriptor's number may be used again."""
        if link.fileno() in self._watched:
            with contextlib.suppress(KeyError):  # Ctrl-C cut `watch` short, or an earlier call.
                self._poll.unregister(link)
            del self._watched[link.fileno()]

    def next(self, timeout: float) -> Event | None:
        if not self._posted:
            for descriptor, _ in self._poll.poll(1000 * timeout):
                if link := self._watched.get(descriptor):
                    return link.read_local()
                self._bell.recv(4096)
        return self._posted.popleft() if self._posted else None

    def close(self) -> None:
        self._posted.clear()
        self._bell.close()
        self._pull.close()
