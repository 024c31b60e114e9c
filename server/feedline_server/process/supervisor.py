"""Runs workers as child processes, so that a codec's crash spares all else, and restarts them."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import pickle
import signal
import socket
import time
from dataclasses import replace

from feedline.errors import FeedlineError
from feedline.v1.coordinator_pb2 import WorkerReport
from feedline.wire import child
from feedline_server.kernels.cuda.watchdog import CARD_FAILED
from feedline_server.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)
_STOP_SECONDS = 8.0
# Counted one by one, so that a suspended laptop does not look like a frozen worker.
_SILENT_SECONDS = 30
_LONGEST_RESTART_DELAY = 5.0
# A GPU worker that fails this often, for whatever cause, goes on with the CPU.
_GPU_FAILURES, _GPU_FAILURE_SECONDS = 3, 600.0
# In place of the status of one that had to be killed.
_FROZEN = -signal.SIGSTOP
_ENDED_FROM_OUTSIDE = (0, -signal.SIGKILL, -signal.SIGTERM)


class Supervised:
    """One worker, for as long as the supervisor runs."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._first_listen = settings.listen
        self._gpu_failures: list[float] = []
        self.ready = asyncio.Event()
        self.report = WorkerReport()
        self.restarts = 0

    async def run(self) -> None:
        """Ends only by cancellation, or by an error in the worker's settings or surroundings."""
        delay = 0.0
        while True:
            began = time.monotonic()
            status, served = await self._run_once()
            cause = _cause_of(status)
            if self._should_leave_card(status):
                _log.warning(
                    "a GPU worker ended (%s); it goes on with the CPU, which gives the same "
                    "batches. `feedline doctor` tries the card, and a restart takes it again",
                    cause,
                    extra={"event": "gpu_given_up"},
                )
                self._settings = replace(self._settings, device="cpu")
            elif status > 0 and not self.ready.is_set():
                raise FeedlineError(f"the worker could not start, and ended ({cause})")
            else:
                event = {"event": "worker_restarted"}
                _log.warning("a worker ended (%s); starting it again", cause, extra=event)
            self.restarts += 1
            delay = 0.0 if served else min(2 * delay + 0.1, _LONGEST_RESTART_DELAY)
            await asyncio.sleep(delay - (time.monotonic() - began))

    def _should_leave_card(self, status: int) -> bool:
        """Otherwise a batch that makes the card fail would do so after each restart, for ever."""
        device, now = self._settings.device, time.monotonic()
        if status == CARD_FAILED and device.startswith("auto"):
            return True
        if "cpu" in (device, self.report.device) or status in _ENDED_FROM_OUTSIDE:
            return False
        recent = [each for each in self._gpu_failures if now - each < _GPU_FAILURE_SECONDS]
        self._gpu_failures = [*recent, now]
        return len(self._gpu_failures) >= _GPU_FAILURES

    async def _run_once(self) -> tuple[int, bool]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *child.command("feedline_server.process.worker"), stdin=theirs.fileno()
            )
        reader, writer = await asyncio.open_connection(sock=ours)
        ended = asyncio.ensure_future(process.wait())
        try:
            writer.write(pickle.dumps(self._settings))
            served = await self._watch(reader)
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await asyncio.wait([ended], timeout=_STOP_SECONDS)
            raise
        finally:
            writer.close()
            is_frozen = not (await asyncio.wait([ended], timeout=0.5))[0]
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        if not (await asyncio.wait([ended], timeout=_STOP_SECONDS))[0]:
            # A process that is stuck in a driver cannot be killed, and keeps its port.
            self._settings = replace(self._settings, listen=self._first_listen)
            return _FROZEN, served
        status = ended.result()
        return _FROZEN if is_frozen and status == -signal.SIGKILL else status, served

    async def _watch(self, reader: asyncio.StreamReader) -> bool:
        """Until the worker ends or freezes. Returns whether it became ready."""
        served, silent = False, 0
        reading: asyncio.Future[bytes] | None = None
        while silent < _SILENT_SECONDS or not served:
            reading = reading or asyncio.ensure_future(_line(reader))
            # Not wait_for, which can swallow a cancellation, and with it a SIGTERM.
            if not (await asyncio.wait([reading], timeout=1.0))[0]:
                silent += 1
                continue
            line, reading = reading.result(), None
            if not line:
                break
            news, silent = json.loads(line), 0
            if "error" in news and not self.ready.is_set():
                raise FeedlineError(news["error"])
            if "error" in news:
                _log.error("a worker cannot go on: %s", news["error"])
                return False
            if "address" in news:
                # The same port next time, so that ranks find it with the coordinator down.
                self._settings = replace(self._settings, listen=news["address"], is_restart=True)
                served = True
            if "report" in news:
                self.report = WorkerReport.FromString(bytes.fromhex(news["report"]))
            if "registered" in news:
                self.ready.set()
        return served


def _cause_of(status: int) -> str:
    named = {CARD_FAILED: "its card failed", _FROZEN: "it froze"}
    return named.get(status) or (
        str(signal.strsignal(-status)) if status < 0 else f"status {status}"
    )


async def _line(reader: asyncio.StreamReader) -> bytes:
    try:
        return await reader.readline()
    except ConnectionError:
        return b""
