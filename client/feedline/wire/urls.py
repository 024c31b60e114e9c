"""The URLs that may stand wherever a path does."""

from __future__ import annotations

import os
import re

from feedline.errors import SpecError

URL_STARTS = ("s3://", "gs://", "az://", "https://", "hf://")
# As data roots, these allow every file and every store.
EVERYWHERE = ("/", *URL_STARTS)


def is_url(path: str) -> bool:
    return path.startswith(URL_STARTS)


def check_scheme(path: str) -> None:
    """Or a mistyped URL would be taken for a relative path. One that exists is left alone."""
    found = re.match(r"([A-Za-z][A-Za-z0-9+]+:)/", path)
    if found and not is_url(path) and not os.path.isdir(found[1]):
        raise SpecError(
            f"{redacted(path)!r} is neither a path nor a URL that starts with one of "
            f"{', '.join(URL_STARTS)}"
        )


def split_query(path: str) -> tuple[str, str]:
    """The path, and its query from the question mark on. Only an https:// URL has one."""
    place, mark, query = path.partition("?") if path.startswith("https://") else (path, "", "")
    return place, mark + query


def redacted(text: str) -> str:
    """Without the queries and passwords of the web addresses in it, which may give access."""
    text = re.sub(r"(https?://)[^\s/?]*@", r"\1...@", text)
    return re.sub(r"""(https?://[^?\n]*?)\?[^\s"<>]*[^\s"<>.,:;')]""", r"\1?...", text)
