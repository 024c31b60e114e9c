"""Passes connections on to a port on loopback, as a slow or faulty network would."""

import asyncio
import contextlib
import threading


class Relay:
    """While `cut` it hangs up. While `stalled` nothing passes, and neither end is told."""

    def __init__(self, target):
        self.delay, self.cut, self.requests, self.refused = 0.0, False, 0, 0
        self.bytes_per_second, self.stalled = None, False
        self._target, self._loop = target, asyncio.new_event_loop()
        server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, limit=1 << 20)
        )
        self.port = server.sockets[0].getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _serve(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            replies, onward = await asyncio.open_connection(
                "127.0.0.1", self._target, limit=1 << 20
            )
            await asyncio.gather(
                self._pass(reader, onward, True), self._pass(replies, writer, False)
            )

    async def _pass(self, reader, writer, inward):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 20):
                while self.stalled:
                    await asyncio.sleep(0.02)
                if self.cut:
                    self.refused += 1
                    return
                if inward and data.startswith((b"GET ", b"HEAD ")):
                    self.requests += 1
                    await asyncio.sleep(self.delay)
                if self.bytes_per_second:
                    await asyncio.sleep(len(data) / self.bytes_per_second)
                writer.write(data)
                await writer.drain()
