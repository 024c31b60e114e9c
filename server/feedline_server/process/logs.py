"""Logging, set up the same way in every process of the server."""

from __future__ import annotations

import logging

from pythonjsonlogger.json import JsonFormatter


def configure(level: str, form: str = "text") -> None:
    """As "json", each line is one object, which also has the record's `extra` fields."""
    handler = logging.StreamHandler()
    if form == "json":
        names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
        fields = "%(levelname)s %(name)s %(process)d %(message)s"
        handler.setFormatter(JsonFormatter(fields, rename_fields=names, timestamp="time"))
    logging.basicConfig(
        format="%(asctime)s feedline[%(process)d] %(levelname)s %(message)s", handlers=[handler]
    )
    logging.captureWarnings(True)
    logging.getLogger("feedline_server").setLevel(level.upper())
