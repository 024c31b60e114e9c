"""Tries images in a child process, to find one that crashes a decoder and live to tell.

It tries the libraries' decoders only. Feedline's own checks every bound, and loading it here would
add over a second to what each worker's death costs.
"""

from __future__ import annotations

import contextlib
import threading

from feedline.errors import UnavailableError
from feedline.wire import limits
from feedline_server.codecs.arrays import decode_array
from feedline_server.codecs.libraries import (
    TIFF_MAGICS,
    decode_sound_jpeg,
    open_with_pillow,
    rgb_of,
)
from feedline_server.system.child_process import Helper, HelperEndedError, parent_connection

_IDLE_SECONDS = 30.0
_HANG_SECONDS = 60.0


class Sandbox:
    """Each job has its own, as one image may hang it for minutes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._helper = Helper(__name__, None)

    def crash_of(self, data: bytes) -> str | None:
        """How decoding this image ends a process, if it does."""
        with self._lock:
            try:
                self._helper.ask(data, _HANG_SECONDS)
            except HelperEndedError as error:
                try:
                    self._helper.ask(b"", _HANG_SECONDS)
                except HelperEndedError:
                    raise UnavailableError("the decoder's sandbox cannot start") from None
                return f"it crashes or hangs the decoder ({error})"
        return None

    def close(self) -> None:
        """One that is still trying an image ends by itself, once it has been idle for a while."""
        if self._lock.acquire(blocking=False):
            self._helper.close()
            self._lock.release()


def _try_decoders(data: bytes) -> None:
    with contextlib.suppress(Exception):  # The worker will report any error that it survives.
        if decode_sound_jpeg(data) is None:
            with open_with_pillow(data) as image:
                if image.width * image.height <= limits.PIXELS:
                    rgb_of(image)
    if data.startswith(TIFF_MAGICS):
        with contextlib.suppress(Exception):
            decode_array(data)


def _serve() -> None:
    parent = parent_connection()
    with contextlib.suppress(EOFError, OSError):
        parent.recv()
        while parent.poll(_IDLE_SECONDS):
            _try_decoders(parent.recv())
            parent.send(None)


if __name__ == "__main__":
    _serve()
