"""The name that a Loader with no `job=` makes up, which keeps unnamed runs apart."""

from __future__ import annotations

import re
import secrets
import sys
from pathlib import Path

from feedline.errors import printable

_UNNAMED = re.compile(r"(.*)-[0-9a-f]{8}-rank(\d{1,9})")


def unnamed(rank: int) -> str:
    script = printable(Path(sys.argv[0]).stem if sys.argv else "")[:40].lstrip("-")
    return f"{script or 'python'}-{secrets.token_hex(4)}-rank{rank}"


def parse_unnamed(job: str) -> tuple[str, int] | None:
    """The script and the rank, if the name was made up."""
    parts = _UNNAMED.fullmatch(job)
    return (parts[1], int(parts[2])) if parts else None
