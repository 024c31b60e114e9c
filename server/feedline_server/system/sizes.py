"""Sizes as flags and environment variables give them."""

from __future__ import annotations

import humanfriendly


def size(text: str) -> int:
    try:
        return int(humanfriendly.parse_size(text))
    except humanfriendly.InvalidSize:
        raise ValueError(f"{text!r} is not a size such as 500MB or 2GiB") from None
