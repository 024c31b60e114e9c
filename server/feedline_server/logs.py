"""Logging, set up the same way in every process of the server."""

from __future__ import annotations

import logging


def configure(level: str) -> None:
    logging.basicConfig(format="%(asctime)s feedline[%(process)d] %(levelname)s %(message)s")
    logging.getLogger("feedline_server").setLevel(level.upper())
